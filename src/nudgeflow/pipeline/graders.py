"""Which graders a run needs for its data, and whether they can work."""

from collections.abc import Iterable, Mapping

from nudgeflow.config.rewards import entries_of
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.pipeline.store import Finished
from nudgeflow.rewards.base import usual_grader


def ingested_kinds(finished: Finished) -> dict[str, list[str]]:
    """Each dataset's kinds of problem, once they are ingested. `general:json` is one whose golds call for `json`."""
    counts = finished["ingest"].result.get("counts", {}) if "ingest" in finished else {}
    return {name: count.get("tasks") or list(count["kinds"]) for name, count in counts.items()}


def needed_graders(settings: Settings, kinds: Mapping[str, Iterable[str]]) -> list[str]:
    """`kinds` has each dataset's kinds of problem. Refuses a grader that is missing, or could grade none of them."""
    if settings.gym:
        return []
    # A user's environment may give the rewards itself.
    may_reward = bool(
        settings.environment and (settings.environment.plugins or getattr(settings.environment, "url", None))
    )
    data, needed, scored_by = settings.data, set(), set()
    uses = [("evaluation", settings.evaluation_rewards, name) for name in (*data.train_names, *data.benchmarks)]
    if any(phase.loss.kind != "dpo" for phase in settings.rl.phases):
        uses += [("rewards", settings.rewards, name) for name in data.train_names]
    for block, rewards, dataset in uses:
        tasks = [task.partition(":")[::2] for task in kinds.get(dataset, ())]
        chosen = {entry.grader for entry in entries_of(rewards.graders.get(dataset, []))}
        for name, fitting in (("math", {"math", "general"}), ("code", {"code"})):
            if name in chosen and tasks and fitting.isdisjoint(kind for kind, _ in tasks):
                key = "evaluation" if block == "evaluation" and dataset in settings.evaluation.graders else "rewards"
                raise InputError(
                    f"{key}.graders.{dataset} is {name}, but that dataset has no {name} problem, so nothing could be "
                    "graded. Remove the entry, or name a grader of your own."
                )
        graders = chosen or {usual_grader(rewards, *task) for task in tasks}
        if settings.distil and dataset in data.train_names and rewards.reward_model is None:
            graders -= {"reward-model"}  # the teacher's answers become their golds
        if "reward-model" in graders and rewards.reward_model is None and not may_reward:
            raise InputError(
                f"The dataset {dataset!r} holds prompts with no reply, which only a judge can grade. Set "
                f"rewards.reward_model.name or rewards.rubric, name another grader in rewards.graders.{dataset}, "
                "or have a teacher answer them with `distil`."
            )
        needed |= graders
        scored_by |= graders if block == "evaluation" else set()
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
