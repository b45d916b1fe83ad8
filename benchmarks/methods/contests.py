"""Which arms meet on each task, how each is tuned, and which differences are reported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from benchmarks.methods.chains import MAX_NEW_TOKENS, chains
from benchmarks.methods.race import Settings, Task
from benchmarks.methods.walks import long_walks, pitted_walks, short_walks


@dataclass(frozen=True)
class Like:
    """An arm that is not tuned, but takes another's best settings with some changes."""

    arm: str
    changes: Settings = field(default_factory=dict)
    teacher_tokens_of: str | None = None  # its teacher may write only as many as this arm's did
    seconds: float | None = None


@dataclass(frozen=True)
class Contest:
    task: Callable[[Path], Task]
    seconds: float
    first_rate: float
    arms: Mapping[str, Sequence[Settings] | Like]  # each with the variants that it tries
    pairs: Sequence[tuple[str, str]]
    tuned_on: str | None = None  # another contest, whose best settings these arms keep


# These teachers write in the policy's own style, so a token a third as likely as their best is a mistake.
JUDGED = {"judge": {"kind": "teacher", "min_ratio": 0.3}, "chunk_tokens": MAX_NEW_TOKENS, "reviews": 16}
ONLY_FAILED = JUDGED | {"only_failed": True, "minimal": True}
WIDE = {"prompts_per_step": 64, "updates_per_step": 8}
PAIRED = WIDE | {"group_size": 2}
TAUGHT: dict[str, Sequence[Settings]] = {
    "mintrl": [{"method": "mintrl", "explore": JUDGED, "loss": {"beta": 0.03}} | shape for shape in ({}, PAIRED)],
    "nudge": [{"method": "nudge", "explore": JUDGED} | shape for shape in ({}, PAIRED)],
    "opd": [{"method": "opd", "loss": {"teacher_share": share}, "group_size": 1, **WIDE} for share in (0, 1)],
    "distil": [{"batch_size": 8}, {"batch_size": 16}],
}
RIVALS = ("mintrl", "opd", "distil")
# The same 64 rollouts from a policy that does not change, for the time of a step.
TIMED = {"prompts_per_step": 8, "group_size": 8, "updates_per_step": 1, "learning_rate": 1e-12}
REPLAYED = {"probability": 0.5, "warmup_steps": 3}


def stale(methods: Sequence[str], rollouts: int = 128, **shared: bool) -> dict[str, Sequence[Settings]]:
    """With 16 updates on each batch."""
    shapes = [{"prompts_per_step": rollouts // 8}, {"prompts_per_step": rollouts // 4, "group_size": 4}]
    return {name: [{"method": name, "updates_per_step": 16, **shape, **shared} for shape in shapes] for name in methods}


def of_nfpo(rollouts: int, seconds: float, first_rate: float) -> Contest:
    horizons = {f"nfpo-{n}": Like("nfpo", {"loss": {"horizon": n}}) for n in (1, 2, 4, 16)}
    pairs = [("nfpo", arm) for arm in ("grpo", "dppo", "nfpo-1")]
    return Contest(short_walks, seconds, first_rate, stale(["grpo", "dppo", "nfpo"], rollouts) | horizons, pairs)


def with_critic(method: str, **parts: Settings) -> Sequence[Settings]:
    shared = {"method": method, "prompts_per_step": 16, "group_size": 4, **parts}
    return [shared | {"advantage": {"lam": lam}} for lam in (1.0, 0.9)]


OF_RRL = Contest(
    pitted_walks,
    15,
    3e-4,
    {"ppo": with_critic("ppo")} | {name: with_critic(name, explore=REPLAYED) for name in ("rrl", "rrl-random")},
    [("rrl", "ppo"), ("rrl", "rrl-random"), ("rrl-random", "ppo")],
)
CONTESTS = {
    "chains": Contest(
        chains,
        24,
        1e-4,
        {
            "grpo": [{"method": "grpo", "updates_per_step": 1}, {"method": "grpo", "prompts_per_step": 16}],
            **TAUGHT,
            "mintrl-default-beta": Like("mintrl", {"loss": {}}),
            "mintrl-only-failed": Like("mintrl", {"method": "mintrl-proxy", "explore": ONLY_FAILED}),
            "distil-same-tokens": Like("distil", teacher_tokens_of="nudge"),
            **{f"mintrl-{n}-reviews": Like("mintrl", {"explore": JUDGED | {"reviews": n}}) for n in (2, 4)},
            "mintrl-3-of-4": Like("mintrl", {"explore": JUDGED | {"mixed_share": 0.75}, "group_size": 4}),
            **{f"{arm}-step": Like(arm, TIMED, seconds=2) for arm in ("grpo", "mintrl", "nudge")},
        },
        [
            ("mintrl", "grpo"),
            *(("nudge", arm) for arm in (*RIVALS, "mintrl-default-beta", "mintrl-only-failed", "distil-same-tokens")),
        ],
    ),
    "wrong-teacher": Contest(
        partial(chains, wrong_teacher=True), 24, 1e-4, TAUGHT, [("nudge", arm) for arm in RIVALS], "chains"
    ),
    "pitted-walks": OF_RRL,
    "pitted-walks-30s": replace(OF_RRL, seconds=30, tuned_on="pitted-walks"),
    "short-walks": of_nfpo(128, 4, 4e-4),
    "short-walks-1024": of_nfpo(1024, 5, 8e-4),
    "long-walks": Contest(
        long_walks,
        6,
        4e-4,
        stale(["grpo", "gspo", "tic-grpo", "grpo-ub-clip", "grpo-traj-is"], log_update_norm=True)
        | {f"{arm}-same-rate": Like("tic-grpo", {"method": arm}) for arm in ("grpo", "gspo")},
        [("tic-grpo", arm) for arm in ("grpo", "gspo", "grpo-ub-clip", "grpo-traj-is")],
    ),
}
