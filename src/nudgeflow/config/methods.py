"""The named methods. Each is a choice of four parts, and a phase may override any of them."""

from typing import Any

PARTS = ("explore", "advantage", "loss", "guidance")

_GRPO: dict[str, Any] = {"explore": "plain", "advantage": "group", "loss": "clip", "guidance": "none"}
_PPO = _GRPO | {"advantage": "gae"}
_CENTRED = _GRPO | {"advantage": {"kind": "group", "normalise": False}}
_MINTRL = _GRPO | {"explore": "intervention", "advantage": "control", "loss": "regression", "updates_per_step": 1}
_DISTILL = _GRPO | {"advantage": "none", "loss": "distill", "updates_per_step": 1}
_CLIP_HIGHER = {"kind": "clip", "clip_high": 0.28}

PRESETS: dict[str, dict[str, Any]] = {
    "mintrl": _MINTRL,
    "mintrl-proxy": _MINTRL | {"loss": {"kind": "regression", "anchor": "proxy"}},
    "rrl": _PPO | {"explore": "replay"},
    "nfpo": _CENTRED | {"loss": "nfpo", "old_logprobs": "sampler"},
    "tic-grpo": _GRPO | {"loss": "tic", "log_update_norm": True},
    "refkl": _PPO | {"guidance": "refkl"},
    "databc": _PPO | {"guidance": "databc"},
    # Ours
    "nudge": _MINTRL
    | {"explore": {"kind": "intervention", "minimal": True, "reviews": 16}, "advantage": "nudge", "loss": "nudge"}
    | {"group_size": 2, "prompts_per_step": 32},
    # Supervised phases
    "rft": _GRPO | {"advantage": "rejection", "loss": "imitation"},
    "dpo": _GRPO | {"advantage": "none", "loss": "dpo"},
    # Ablations
    "mintrl-unassisted": _MINTRL | {"explore": "plain"},
    "rrl-canonical": _PPO | {"explore": {"kind": "replay", "states": "canonical", "seed_from_judge": False}},
    "rrl-generated": _PPO | {"explore": {"kind": "replay", "states": "generated", "seed_from_judge": False}},
    "rrl-random": _PPO | {"explore": {"kind": "replay", "select": "random", "seed_from_judge": False}},
    "grpo-ub-clip": _GRPO | {"loss": {"kind": "tic", "ratio": "token"}},
    "grpo-traj-is": _GRPO | {"loss": {"kind": "tic", "clip": "ppo"}},
    # Baselines
    "grpo": _GRPO | {"loss": {"kind": "clip", "reduction": "sequence"}},
    "dr-grpo": _CENTRED | {"loss": {"kind": "clip", "reduction": "max-length"}},
    "dapo": _GRPO | {"loss": _CLIP_HIGHER, "sampling_rounds": 10, "overlong_share": 0.2},
    "gspo": _GRPO | {"loss": "gspo"},
    "dppo": _CENTRED | {"loss": "dppo", "old_logprobs": "sampler"},
    "ppo": _PPO,
    "fipo": _GRPO | {"loss": "fipo"},
    "opd": _DISTILL | {"loss": {"kind": "distill", "teacher_share": 1, "show_solution": False}},
    "opd-sampled": _GRPO | {"advantage": "teacher"},
    "opsd": _DISTILL,
    "mentor": _GRPO | {"explore": "mentor", "advantage": "mentor", "loss": _CLIP_HIGHER},
}


def as_part(value: Any) -> Any:
    """Expand the shorthands: `nfpo` for `{kind: nfpo}`, and `module:name` for a user's own part."""
    if isinstance(value, str):
        return {"kind": "custom", "path": value} if ":" in value else {"kind": value}
    if isinstance(value, dict) and "path" in value:
        return {"kind": "custom"} | value
    if isinstance(value, dict) and "judge" in value:
        return value | {"judge": as_part(value["judge"])}
    return value


def migrated(phase: dict[str, Any]) -> dict[str, Any]:
    """A stored params.yaml may name `rescue`, which `nudge` has replaced. Its phase trains as it did."""
    if phase.get("method") != "rescue":
        return phase
    former = {"kind": "intervention", "only_failed": True, "minimal": True, "reviews": 2}
    explore = _overlaid(former, phase.get("explore", {}))
    return {"name": "rescue"} | phase | {"method": "mintrl-proxy", "explore": explore}


def apply_preset(phase: dict[str, Any]) -> dict[str, Any]:
    """Lay a phase's own keys over its method's. A part of another kind replaces the preset's whole."""
    preset = PRESETS[phase["method"]]
    merged = preset | phase
    return merged | {part: _overlaid(as_part(preset[part]), merged[part]) for part in PARTS}


def _overlaid(default: dict[str, Any], given: Any) -> Any:
    chosen = as_part("none" if given is None else given)
    same_kind = isinstance(chosen, dict) and chosen.get("kind", default["kind"]) == default["kind"]
    return default | chosen if same_kind else chosen


def describe_presets() -> list[dict[str, str]]:
    return [
        {"name": name} | {part: as_part(preset[part])["kind"] for part in PARTS} for name, preset in PRESETS.items()
    ]
