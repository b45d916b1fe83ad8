from pathlib import Path

import pytest
from explore.scripted import phase
from pydantic import ValidationError

from nudgeflow.config import parts
from nudgeflow.config.methods import PRESETS, describe_presets
from nudgeflow.config.training import Phase, RlSettings

DOCS = Path(__file__).parents[2] / "docs/methods"


@pytest.mark.parametrize("preset", describe_presets(), ids=PRESETS)
def test_each_preset_loads_as_listed_and_as_documented(preset):
    loaded = phase(preset["name"])
    kinds = [getattr(loaded, part).kind for part in ("explore", "advantage", "loss", "guidance")]
    assert [loaded.name, *kinds] == list(preset.values())
    assert f"| `{loaded.name}` | {' | '.join(kinds)} |" in (DOCS / "README.md").read_text(encoding="utf-8")
    assert type(loaded).model_validate(loaded.model_dump()) == loaded
    assert (loaded.updates_per_step > 1) == (loaded.loss.kind not in ("regression", "nudge", "distill"))


def test_an_override_keeps_the_rest_of_the_presets_part():
    assert phase("mintrl-proxy", loss={"beta": 0.1}).loss == parts.RegressionLoss(anchor="proxy", beta=0.1)
    assert phase("dapo", loss="clip").loss.clip_high == 0.28


def test_a_part_of_another_kind_replaces_the_presets():
    assert phase("dapo", loss="tic").loss == parts.TicLoss()
    assert phase("grpo", loss={"kind": "nfpo", "horizon": 4}).loss == parts.NfpoLoss(horizon=4)
    assert phase("refkl", guidance=None).guidance == parts.NoGuidance()


def test_shorthands_for_judges_and_users_parts():
    assert phase("mintrl", explore={"judge": "self"}).judge == parts.SelfJudgeSettings()
    mine = phase("mintrl", loss="mine:loss", explore={"judge": {"path": "mine:Judge", "options": {"a": 1}}})
    assert (mine.plugins, mine.judge.options) == (["mine:loss", "mine:Judge"], {"a": 1})


def test_a_phase_outranks_rl_which_outranks_the_preset():
    phases = [{"method": "mintrl", "steps": 1}, {"method": "mintrl", "steps": 1, "updates_per_step": 3}]
    assert [each.updates_per_step for each in RlSettings(phases=phases).phases] == [1, 3]
    shared = RlSettings(phases=phases, updates_per_step=2)
    assert [(each.name, each.updates_per_step) for each in shared.phases] == [("mintrl", 2), ("mintrl-2", 3)]


@pytest.mark.parametrize("method", [name for name in PRESETS if name != "dpo"])
@pytest.mark.parametrize("guidance", ["refkl", "databc"])
def test_either_guidance_attaches_to_any_method_that_samples(method, guidance):
    assert phase(method, guidance=guidance).guidance.coefficient == 0.6


@pytest.mark.parametrize(
    ("method", "settings", "reason"),
    [
        ("mintrl", {"loss": "clip"}, "assumes that the policy sampled every token"),
        ("nfpo", {"explore": "intervention"}, "assumes that the policy sampled every token"),
        ("rrl", {"loss": "tic"}, "one advantage a response"),
        ("ppo", {"loss": "gspo"}, "one advantage a response"),
        ("nudge", {"loss": "regression"}, "set both, or neither"),
        ("opd-sampled", {"loss": "regression"}, "one advantage a response"),
        ("grpo", {"explore": "mentor"}, "both explore and advantage"),
        ("grpo", {"advantage": "mentor"}, "both explore and advantage"),
        ("grpo", {"loss": "distill"}, "reads no advantage"),
        ("grpo", {"advantage": "none"}, "reads no advantage"),
        ("grpo", {"group_size": 1}, "its own baseline"),
        ("mintrl", {"explore": {"mixed_share": 0.1}}, "no rollout of a group would get help"),
        ("ppo", {"group_size": 1, "sampling_rounds": 2}, "always has equal rewards"),
        ("ppo", {"group_size": 1, "skip_unvaried": 0.5}, "always has equal rewards"),
        ("mintrl", {"sampling_rounds": 2, "explore": {"only_failed": True}}, "replaces the very groups"),
        ("grpo", {"patience": 2}, "no validations to count"),
        ("mintrl", {"explore": {"share_band": [0.04, 0.02]}}, "swap them"),
        ("nfpo", {"loss": {"trace_clip": [1.2, 0.8]}}, "swap them"),
        ("refkl", {"guidance": {"hold_until": 0.5}}, "swap them"),
        ("mintrl", {"explore": {"judge": {"kind": "llm", "url": "http://localhost/v1"}}}, "set model"),
        ("tic_grpo", {}, "did you mean 'tic-grpo'"),
    ],
)
def test_what_is_unsound_is_refused_with_its_reason(method, settings, reason):
    with pytest.raises(ValidationError, match=reason):
        phase(method, **settings)


def test_replay_needs_a_critic_only_to_choose_its_cuts():
    assert phase("nfpo", explore="replay").needs("critic")
    assert not phase("nfpo", explore={"kind": "replay", "select": "random"}).needs("critic")


def test_a_stored_phase_of_rescue_keeps_its_name_and_its_settings():
    stored = Phase.model_validate({"method": "rescue", "steps": 1, "explore": {"reviews": 3}})
    explore = {"only_failed": True, "minimal": True, "reviews": 3}
    assert stored == Phase.model_validate({"method": "mintrl-proxy", "name": "rescue", "steps": 1, "explore": explore})
