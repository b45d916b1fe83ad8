"""The study's design: its arms, and which of them each question compares."""

from dataclasses import dataclass, field
from typing import Any

Phase = dict[str, Any]

STEPS, UPDATES = 20, 4
TUNING_SEEDS, SEEDS = range(100, 102), range(5)
# The only setting that is tuned. It is the sum over a batch's updates, so that one grid suits MInTRL's single update
# and the others' four.
RATES = (1e-4, 2e-4, 4e-4, 8e-4)


@dataclass(frozen=True)
class Arm:
    phases: list[tuple[float, Phase]]  # each with its share of the steps
    rate_of: str | None = None  # a variant of that arm, which is not tuned again

    def at(self, rate: float, steps: int) -> list[Phase]:
        return [
            phase
            | {"steps": max(1, round(share * steps)), "learning_rate": rate / phase.get("updates_per_step", UPDATES)}
            for share, phase in self.phases
        ]


@dataclass(frozen=True)
class Question:
    arms: list[str]  # the first is the baseline
    contrasts: list[tuple[str, str]] = field(default_factory=list)  # further paired differences


def alone(method: str, **settings: Any) -> Arm:
    return Arm([(1, {"method": method, **settings})])


def mintrl_helping(share: float) -> Arm:
    return Arm([(1, {"method": "mintrl", **REGRESSION, "explore": {"mixed_share": share}})], rate_of="mintrl")


REGRESSION = {"updates_per_step": 1, "loss": {"beta": 0.01}}
# A run is a fraction of an epoch, so no problem would come round again to be replayed.
REPLAY = {"explore": {"probability": 0.25, "revisit": True, "ramp_steps": 2}}
ARMS = {
    **{name: alone(name) for name in ("grpo", "ppo", "dppo", "gspo", "nfpo", "tic-grpo", "refkl", "databc")},
    **{name: alone(name, **REGRESSION) for name in ("mintrl", "mintrl-proxy", "mintrl-unassisted")},
    **{name: alone(name, **REPLAY) for name in ("rrl", "rrl-random")},
    "mintrl-same-rate": Arm([(1, {"method": "mintrl", **REGRESSION})], rate_of="mintrl-unassisted"),
    **{f"mintrl-{count}of8": mintrl_helping(count / 8) for count in (1, 7)},
    **{f"{name}-half": Arm([(0.5, {"method": name})], rate_of=name) for name in ("ppo", "refkl", "databc")},
    "four-phase": Arm(
        [
            (0.2, {"method": "refkl", "guidance": {"hold_until": 0.3, "off_at": 0.9}}),
            (0.4, {"method": "mintrl", **REGRESSION}),
            (0.2, {"method": "rrl", **REPLAY}),
            (0.2, {"method": "nfpo"}),
        ]
    ),
    "two-phase": Arm([(0.4, {"method": "mintrl", **REGRESSION}), (0.6, {"method": "nfpo"})]),
}
SINGLE_METHODS = [name for name, arm in ARMS.items() if len(arm.phases) == 1 and not arm.rate_of]

QUESTIONS = {
    "1": Question(
        ["grpo", "mintrl-unassisted", "mintrl-1of8", "mintrl", "mintrl-7of8", "mintrl-proxy", "mintrl-same-rate"],
        [
            *(("mintrl", other) for other in ("mintrl-unassisted", "mintrl-proxy", "mintrl-1of8", "mintrl-7of8")),
            ("mintrl-same-rate", "mintrl-unassisted"),
        ],
    ),
    "2": Question(["ppo", "rrl", "rrl-random"], [("rrl", "rrl-random")]),
    "3": Question(
        ["grpo", "dppo", "gspo", "nfpo", "tic-grpo"],
        [(ours, other) for ours in ("nfpo", "tic-grpo") for other in ("dppo", "gspo")],
    ),
    "4": Question(
        ["ppo", "refkl", "databc", "ppo-half", "refkl-half", "databc-half"],
        [("refkl-half", "ppo-half"), ("databc-half", "ppo-half")],
    ),
}
SCHEDULES = ["four-phase", "two-phase"]  # question 5 sets these against GRPO and the best single method

MAWPS_SEEDS, MAWPS_TUNING_STEPS, MAWPS_RATES = range(3), 12, (5e-6, 1e-5, 2e-5)
MAWPS_GRPO = {"method": "grpo", "prompts_per_step": 16, "warmup_steps": 2, "decay": "linear"}
# As many as take the schedule's time. The tuning runs cannot tell, since GRPO's later steps are a quarter cheaper.
MAWPS_GRPO_STEPS = 85
MAWPS_SETTINGS = [
    "data.benchmarks=[mawps-test, svamp]",
    "evaluation.out_of_distribution=[svamp]",
    "evaluation.max_problems={svamp: 300}",
    "compute.threads=1",
    "rl.validate_every=22",
]
