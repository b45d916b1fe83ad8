"""What is logged about a step's episodes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch

from nudgeflow.explore.episode import Group, graded, rewards_differ
from nudgeflow.models.sample import Author

MAX_PART_CURVES = 32  # only the commonest parts of a reward are logged, as a JSON gold may have any keys


def means(**values: Sequence[float]) -> dict[str, float]:
    """Metrics that have no cases in this step are left out."""
    return {name: fmean(cases) for name, cases in values.items() if cases}


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    episodes, usable = [episode for group in groups for episode in group], graded(groups)
    lengths = [episode.length for episode in episodes]
    # Rewards are those of unaided episodes, so that phases can be compared.
    unaided = [each for group in usable for each in group if not each.assisted and not each.replayed]
    metrics = means(
        reward=[each.reward for each in unaided],
        varied_group_share=[rewards_differ(group) for group in usable],
        failed_group_share=[not any(each.correct and not each.assisted for each in group) for group in usable],
        truncated_share=[any(turn.truncated or not turn.finished for turn in each.turns) for each in episodes],
        response_length=lengths,
    )
    parts = defaultdict(list)
    for grade in (each.grade for each in unaided):
        for name, score in grade.parts.items() if grade else ():
            parts[f"reward/{name}"].append(score)
    metrics |= means(**dict(sorted(parts.items(), key=lambda part: -len(part[1]))[:MAX_PART_CURVES]))
    if any(len(each.turns) > 1 for each in episodes):
        turns = [turn for each in episodes for turn in each.turns]
        metrics |= means(
            turns=[len(each.turns) for each in episodes],
            success_rate=[each.correct for each in unaided],
            # Neither a call nor an answer. These grow before a policy collapses.
            empty_turn_share=[not (turn.feedback or (turn.response and turn.response.text.strip())) for turn in turns],
        ) | {"env_steps": len(turns)}
    metrics["tokens"] = sum(lengths)
    metrics["rollouts"] = len(episodes)
    metrics["ungraded_rollouts"] = len(episodes) - sum(map(len, usable))
    if revised := [turn for episode in episodes for turn in episode.turns if turn.cuts]:
        metrics["corrected_tokens"] = sum(turn.authors.count(Author.CORRECTOR) for turn in revised)
        metrics["cut_tokens"] = sum(len(removed) for turn in revised for _, removed in turn.cuts)
    return metrics


def entropy_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """The mean negative log-probability of the policy's own samples estimates its entropy, with no forward pass."""
    unaided = [sample.sampled_T for group in groups for each in group if not each.assisted for sample in each.samples]
    return {"entropy": -torch.cat(unaided).nanmean().item()} if unaided else {}


def rescue_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Whether help solves what the policy alone cannot."""
    unsolved = [group for group in groups if not any(episode.correct and not episode.assisted for episode in group)]
    episodes = [episode for group in groups for episode in group]
    return means(
        rescue_rate=[any(episode.correct for episode in group) for group in unsolved],
        mixed_accuracy=[episode.correct for episode in episodes if episode.assisted],
    )
