"""What is logged about a step's rollouts."""

from collections.abc import Sequence
from statistics import fmean

from nudgeflow.explore.rollout import Group, Source, graded, rewards_differ


def means(**values: Sequence[float]) -> dict[str, float]:
    """Metrics that have no cases in this step are left out."""
    return {name: fmean(cases) for name, cases in values.items() if cases}


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    rollouts, usable = [rollout for group in groups for rollout in group], graded(groups)
    lengths = [len(rollout.tokens) - rollout.replayed for rollout in rollouts]
    metrics = means(
        # Unaided rollouts only, so that phases can be compared.
        reward=[each.reward for group in usable for each in group if not each.assisted and not each.replayed],
        varied_group_share=[rewards_differ(group) for group in usable],
        truncated_share=[not rollout.finished for rollout in rollouts],
        response_length=lengths,
    )
    metrics["tokens"] = sum(lengths)
    metrics["rollouts"] = len(rollouts)
    metrics["ungraded_rollouts"] = len(rollouts) - sum(map(len, usable))
    if revised := [rollout for rollout in rollouts if rollout.cuts]:
        metrics["corrected_tokens"] = sum(rollout.sources.count(Source.CORRECTOR) for rollout in revised)
        metrics["cut_tokens"] = sum(len(removed) for rollout in revised for _, removed in rollout.cuts)
    return metrics


def rescue_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Whether help solves what the policy alone cannot."""
    hopeless = [group for group in groups if not any(rollout.correct and not rollout.assisted for rollout in group)]
    rollouts = [rollout for group in groups for rollout in group]
    return means(
        rescue_rate=[any(rollout.correct for rollout in group) for group in hopeless],
        mixed_accuracy=[rollout.correct for rollout in rollouts if rollout.assisted],
    )
