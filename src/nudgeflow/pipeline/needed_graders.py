"""Which graders a run's data calls for, known long before the first response is graded."""

from collections.abc import Iterable, Mapping

from nudgeflow.config.settings import Settings
from nudgeflow.pipeline.store import Manifest
from nudgeflow.rewards.base import GRADER_OF_KIND
from nudgeflow.system.errors import InputError


def ingested_kinds(finished: Mapping[str, Manifest]) -> dict[str, list[str]]:
    """Each dataset's kinds of problem, once they are ingested."""
    counts = finished["ingest"].result.get("counts", {}) if "ingest" in finished else {}
    return {name: list(count["kinds"]) for name, count in counts.items()}


def needed_graders(settings: Settings, kinds: Mapping[str, Iterable[str]]) -> list[str]:
    """`kinds` has each dataset's kinds of problem. Refuses a grader that is missing, or could grade none of them."""
    data, needed, scored_by = settings.data, set(), set()
    uses = [("evaluation", settings.evaluation_rewards, name) for name in (*data.train_names, *data.benchmarks)]
    uses += [("rewards", settings.rewards, name) for name in data.train_names if settings.rl.phases]
    for section, rewards, dataset in uses:
        usual = {GRADER_OF_KIND[kind] for kind in kinds.get(dataset, ())}
        chosen = rewards.graders.get(dataset)
        if chosen in ("math", "code") and usual and chosen not in usual:
            key = "evaluation" if section == "evaluation" and dataset in settings.evaluation.graders else "rewards"
            raise InputError(
                f"{key}.graders.{dataset} is {chosen}, but that dataset has no {chosen} problem, so nothing could be "
                "graded. Remove the entry, or name a grader of your own."
            )
        graders = {chosen} if chosen else usual
        if "reward-model" in graders and rewards.reward_model is None:
            raise InputError(
                f"The dataset {dataset!r} holds dialogue, which is graded by a reward model. "
                f"Set rewards.reward_model.name, or name a grader of your own in rewards.graders.{dataset}."
            )
        needed |= graders
        scored_by |= graders if section == "evaluation" else set()
    all_known = all(kinds.get(dataset) for _, _, dataset in uses)
    if settings.evaluation.reward_model and all_known and "reward-model" not in scored_by:
        raise InputError(
            "evaluation.reward_model would score nothing, as no dataset is graded by a reward model. "
            "Set evaluation.graders.DATASET to reward-model, or remove it."
        )
    return sorted(needed)


def check_sandbox(settings: Settings, graders: Iterable[str]) -> None:
    if "code" in graders:
        from nudgeflow.rewards.sandbox import Sandbox

        Sandbox(settings.rewards)
