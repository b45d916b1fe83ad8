import dataclasses
import json

import numpy as np
import pytest
import torch
from explore.scripted import SUM, WRONG, ScriptedEngine, phase, play, segments
from seeds import seed

from nudgeflow.explore.intervention import ACCEPTED_PREFIXES
from nudgeflow.explore.replay import Replay, ReplayBuffer

OTHER = dataclasses.replace(SUM, id="other")


@pytest.fixture
def rng():
    return np.random.default_rng(seed())


def tries(buffer):
    return {entry["tokens"][0]: entry["tries"] for entry in buffer.entries["p"]}


def filled(size):
    buffer = ReplayBuffer({}, size)
    for token in range(size):
        buffer.add("p", [token])
    return buffer


def test_the_least_tried_draw_gives_every_prefix_a_turn_and_the_uniform_one_does_not(rng):
    fair, uniform = filled(5), filled(5)
    for _ in range(50):
        fair.draw("p", True, rng)
        uniform.draw("p", False, rng)
    assert list(tries(fair).values()) == [10] * 5 != list(tries(uniform).values())
    assert sum(tries(uniform).values()) == 50


def test_a_full_buffer_evicts_the_most_tried_and_then_the_oldest():
    buffer = filled(3)
    buffer.entries["p"][1]["tries"] = 2
    buffer.add("p", [1])  # a duplicate changes nothing
    assert tries(buffer) == {0: 0, 1: 2, 2: 0}
    buffer.add("p", [3])
    assert list(tries(buffer)) == [0, 2, 3]
    buffer.add("p", [4])
    buffer.add("q", [5])
    assert (list(tries(buffer)), len(buffer)) == ([2, 3, 4], 4)


def make(chat, method="rrl", position=11, problems=(SUM, OTHER), script=WRONG, **explore):
    """Its critic's value is highest before the token at `position`, or as near as it can get. None makes it flat."""
    settings = phase(method, explore={"probability": 1, "ramp_steps": 0, "warmup_steps": 0} | explore)
    explorer = Replay(settings, chat, settings.explore, problems)
    explorer.engine, explorer.peak = ScriptedEngine(chat, script), position
    return explorer


def step(explorer, rng, *correct, number=0, problem=SUM):
    groups = play(explorer, explorer.engine, [problem], number, rng, correct)
    metrics, candidates = explorer.observe(groups, number), explorer.candidates(groups, number)
    slope = explorer.peak is not None
    values = {
        each: -slope * (torch.arange(each.length) - (explorer.peak or 0)).abs()
        for group in candidates
        for each in group
    }
    return groups[0], metrics | explorer.store(candidates, values, rng)


def stored(explorer):
    return [explorer.chat.text(entry["tokens"]) for entry in explorer.state.get(SUM.id, [])]


@pytest.mark.parametrize(
    ("method", "prefixes"),
    [
        ("rrl", ["2+3=5\n5+4=8", "2+3=5\n5+4=9"]),
        ("rrl-generated", ["2+3=5\n5+4=8"]),
        ("rrl-canonical", ["2+3=5\n5+4=9"]),
    ],
)
def test_a_failure_stores_the_prefixes_of_highest_value(chat, rng, method, prefixes):
    explorer = make(chat, method)
    _, metrics = step(explorer, rng, False)
    assert stored(explorer) == prefixes
    assert metrics == {"scratch_accuracy": 0, "replays": 0, "stored_prefixes": len(prefixes), "replay_probability": 1}
    assert json.loads(json.dumps(explorer.state)) == explorer.state


def test_nothing_is_stored_on_success_nor_during_the_warm_up(chat, rng):
    explorer = make(chat, warmup_steps=3)
    step(explorer, rng, False, number=2)
    step(explorer, rng, True, number=3)
    assert not stored(explorer)
    step(explorer, rng, False, number=3)
    assert stored(explorer)


@pytest.mark.parametrize(
    ("script", "position", "prefixes"),
    [
        (WRONG, 99, ["2+3=5\n5+4=8\n"]),
        (WRONG, 0, ["2"]),
        ("a\nThe answer is 8.\nAnd so on and on.", 99, ["a\n"]),
        ("#### Step 1\nb\n#### 8", 99, ["#### Step 1\nb\n"]),
        ("#### 8", 99, []),
        ("", 99, []),
    ],
)
def test_a_prefix_is_never_empty_and_stops_before_the_final_answer(chat, rng, script, position, prefixes):
    explorer = make(chat, "rrl-generated", position, script=script)
    step(explorer, rng, False)
    assert stored(explorer) == prefixes


def test_a_programs_prefix_is_bounded_by_its_share(chat, rng):
    explorer = make(chat, position=99, script="0123456789abcdefghi", max_prefix_share=0.5)
    step(explorer, rng, False, problem=dataclasses.replace(SUM, kind="code", solution=None))
    assert stored(explorer) == ["0123456789"]


@pytest.mark.parametrize(("method", "position"), [("rrl-random", 11), ("rrl", None)])
def test_the_random_control_and_a_critic_that_knows_nothing_cut_anywhere_within_the_guard(chat, rng, method, position):
    explorer = make(chat, method, position, probability=0, buffer_size=99, states="generated")
    for _ in range(200):
        step(explorer, rng, False)
    assert sorted(map(len, stored(explorer))) == list(range(1, WRONG.index("#") + 1))


def test_a_group_shares_a_prefix_which_leaves_once_any_rollout_solves_it(chat, rng):
    explorer = make(chat)
    explorer.buffer.add(SUM.id, chat.continuation("2+3=5\n"))
    group, metrics = step(explorer, rng, False)
    for rollout in group:
        assert segments(rollout, chat) == [("replay", "2+3=5\n"), ("policy", "5+4=8\n#### 8")]
        assert rollout.samples[0].trained[0] == len(rollout.turns[0].prompt) + 6
    assert explorer.engine.batches[0][0].max_tokens == 60 - 6
    assert (metrics["replay_accuracy"], "scratch_accuracy" in metrics) == (0, False)
    assert [entry["tries"] for entry in explorer.state[SUM.id]] == [1]  # and the failure stored nothing new

    explorer.buffer.add(SUM.id, chat.continuation("2+"))
    _, metrics = step(explorer, rng, False, True)
    assert (stored(explorer), metrics["replay_accuracy"]) == (["2+3=5\n"], 0.5)
    step(explorer, rng, True)
    assert not explorer.state


def test_the_chance_of_a_replay_rises_over_the_first_epoch(chat, rng):
    problems = [SUM, *(dataclasses.replace(SUM, id=str(index)) for index in range(31))]
    explorer = make(chat, problems=problems, probability=0.4, ramp_steps=None)
    assert [explorer.probability(number) for number in (0, 1, 4, 99)] == pytest.approx([0, 0.1, 0.4, 0.4])
    explorer.buffer.add(SUM.id, chat.continuation("2"))
    replayed = sum(group[0].replayed for group in play(explorer, explorer.engine, [SUM] * 1600, 2, rng))
    assert replayed / 1600 == pytest.approx(0.2, abs=0.05)  # five standard errors


@pytest.mark.parametrize(("revisit", "expected"), [(False, ("other", 0)), (True, ("sum", 1))])
def test_revisit_swaps_in_a_problem_that_has_a_prefix(chat, rng, revisit, expected):
    explorer = make(chat, revisit=revisit)
    explorer.buffer.add(SUM.id, chat.continuation("2"))
    [[rollout, _]] = play(explorer, explorer.engine, [OTHER], 0, rng)
    assert (rollout.problem.id, rollout.replayed) == expected


@pytest.mark.parametrize(
    ("method", "accepted", "seeded"),
    [
        ("rrl", "2+3=5\n", True),
        ("rrl", "2+3=5\n#### 9\n", False),
        ("rrl", "x" * 55, False),
        ("rrl-random", "2\n", False),
    ],
)
def test_seeding_from_the_judge(chat, tmp_path, method, accepted, seeded):
    explorer = make(chat, method)
    explorer.load_previous(tmp_path)  # the phase before had no judge
    (tmp_path / ACCEPTED_PREFIXES).write_text(json.dumps({SUM.id: chat.continuation(accepted), "unknown": [5]}))
    explorer.load_previous(tmp_path)
    assert (stored(explorer), len(explorer.buffer)) == ([accepted] * seeded, seeded)
