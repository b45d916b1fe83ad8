import dataclasses
import json
import math

import numpy as np
import pytest
from explore.scripted import SUM, WRONG, ScriptedEngine, ScriptedJudge, ScriptedModel, phase, play, segments
from seeds import seed

from nudgeflow.errors import InputError
from nudgeflow.explore.exploration import Mentor
from nudgeflow.explore.intervention import ACCEPTED_PREFIXES, Intervention
from nudgeflow.explore.judges import Verdict
from nudgeflow.explore.judges.language_model import LanguageModelJudge
from nudgeflow.explore.judges.reference import ReferenceJudge
from nudgeflow.explore.steps import first_word, step_ends
from nudgeflow.models.sample import Author


def make(chat, judge, scripts=(WRONG, SUM.solution), group_size=2, **explore):
    settings = phase("mintrl", explore=explore, group_size=group_size)
    explorer = Intervention(settings, chat, settings.explore, judge)
    explorer.engine = ScriptedEngine(chat, *scripts)
    return explorer


def run(explorer, problems=(SUM,), correct=(False,), number=0):
    rng = np.random.default_rng(seed(number))
    groups = play(explorer, explorer.engine, problems, 7, rng, correct)
    return groups[0], explorer.observe(groups, 7)


def test_a_mixed_rollout_is_cut_corrected_and_resumed_and_the_control_is_not(chat, grader, tmp_path):
    explorer = make(chat, ReferenceJudge(grader))
    (control, mixed), metrics = run(explorer, correct=(False, True))
    assert segments(control, chat) == [("policy", WRONG)]
    assert segments(mixed, chat) == [
        ("policy", "2+3=5\n"),
        ("cut", "5+4=8\n#### 8"),
        ("corrector", "5+4=9\n"),
        ("policy", "#### 9"),
    ]
    assert [math.isnan(each) for each in mixed.turns[0].logprobs] == [
        each is Author.CORRECTOR for each in mixed.turns[0].authors
    ]
    assert (mixed.turns[0].policy_version, mixed.turns[0].finished) == (7, True)
    assert metrics == {
        "reviews": 2,
        "interventions": 1,
        "unparsable_verdicts": 0,
        "intervention_share": 6 / 38,
        "rescue_rate": 1,
        "mixed_accuracy": 1,
        "review_rate": 1,
    }
    explorer.save_output(tmp_path)
    assert chat.text(json.loads((tmp_path / ACCEPTED_PREFIXES).read_text())[SUM.id]) == "2+3=5\n"


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        ("2+3=5\n5-4=1\n#### 1", [("policy", "2+3=5\n5"), ("cut", "-4=1\n#### 1"), ("corrector", "+")]),
        (WRONG, [("policy", "2+3=5\n5+4="), ("cut", "8\n#### 8"), ("corrector", "9")]),
    ],
)
def test_a_minimal_correction_writes_only_what_differs(chat, grader, wrong, expected):
    (_, mixed), metrics = run(make(chat, ReferenceJudge(grader), (wrong, SUM.solution), minimal=True))
    assert segments(mixed, chat)[:3] == expected
    assert (chat.text(mixed.turns[0].tokens), metrics["interventions"]) == (SUM.solution, 1)


@pytest.mark.parametrize(
    ("text", "word"), [("270\n", "270"), (" - 2", " -"), ("\n5", "\n"), (" żółw.", " żółw"), ("7", "7"), ("", "")]
)
def test_the_first_word_is_never_split(chat, text, word):
    assert chat.text(first_word(chat.continuation(text), chat)) == word


def test_the_rescue_rate_counts_only_groups_whose_controls_all_failed(chat):
    _, metrics = run(make(chat, ScriptedJudge()), [SUM] * 3, correct=(True, True, False, True, False, False))
    assert metrics["rescue_rate"] == 0.5


def test_a_keep_spends_a_review_and_then_the_policy_finishes_unaided(chat):
    judge = ScriptedJudge()
    explorer = make(chat, judge, ["a1\nb2\nc3\nd4\ne5\nf6"], chunk_tokens=4, reviews=2)
    (_, mixed), metrics = run(explorer)
    assert [(case.steps, case.first_new, case.complete) for [case] in judge.batches] == [
        (("a1\n",), 0, False),
        (("a1\n", "b2\n"), 1, False),
    ]
    assert [batch[-1].max_tokens for batch in explorer.engine.batches] == [4, 4, 52]
    assert (chat.text(mixed.turns[0].tokens), metrics["reviews"]) == ("a1\nb2\nc3\nd4\ne5\nf6", 2)


def test_a_chunk_without_a_whole_step_costs_no_review(chat):
    judge = ScriptedJudge()
    run(make(chat, judge, ["a long first line\nb"], chunk_tokens=3, reviews=1))
    assert [case.steps for [case] in judge.batches] == [("a long first line\n",)]


def test_all_rollouts_share_each_batch_and_equal_cases_are_reviewed_once(chat):
    judge = ScriptedJudge()
    explorer = make(chat, judge, group_size=8)
    _, metrics = run(explorer, [SUM, dataclasses.replace(SUM, id="other")])
    assert ([len(each) for each in explorer.engine.batches], [len(each) for each in judge.batches]) == ([16], [2])
    assert metrics["reviews"] == 8


def test_a_correction_is_cut_to_length_and_its_line_is_reviewed_whole(chat, grader):
    judge = ScriptedJudge(lambda case: ReferenceJudge(grader).review([case])[0])
    (_, mixed), _ = run(make(chat, judge, correction_tokens=3))
    assert [case.steps[case.first_new] for [case] in judge.batches] == ["2+3=5\n"] + ["5+4=8\n"] * 3
    assert (chat.text(mixed.turns[0].tokens), mixed.turns[0].authors.count(Author.CORRECTOR)) == (WRONG, 3)


def test_a_correction_counts_towards_the_length_limit_and_stays_text(chat):
    (_, mixed), _ = run(make(chat, ScriptedJudge(lambda case: Verdict(1, "<|end|>" * 9 + "\n"))))
    assert len(mixed.turns[0].tokens) == len(mixed.turns[0].authors) == len(mixed.turns[0].logprobs) == 60
    assert chat.end_of_turn not in mixed.turns[0].tokens


@pytest.mark.parametrize("verdict", [Verdict(parsed=False), Verdict(99, "x\n"), Verdict(-1, "x\n")])
def test_an_unusable_verdict_is_keep_and_is_counted(chat, verdict):
    (_, mixed), metrics = run(make(chat, ScriptedJudge(lambda case: verdict)))
    assert (chat.text(mixed.turns[0].tokens), metrics["unparsable_verdicts"], metrics["interventions"]) == (WRONG, 1, 0)


def test_a_judge_that_returns_no_verdicts_is_refused(chat):
    with pytest.raises(InputError, match="0 Verdicts for 1 cases"):
        run(make(chat, ScriptedJudge(lambda case: "keep")))


@pytest.mark.parametrize("controlled", [True, False])
def test_the_controller_brings_the_share_into_its_band(chat, grader, controlled):
    explorer = make(chat, ReferenceJudge(grader), group_size=64, control_share=controlled)
    shares = [run(explorer, [SUM] * 2, number=n)[1]["intervention_share"] for n in range(16)]
    assert shares[0] > 0.15
    assert (0.02 <= np.mean(shares[8:]) <= 0.04) == controlled


def test_the_controller_recovers_when_the_judge_falls_silent(chat):
    explorer = make(chat, ScriptedJudge(), control_share=True)
    explorer.state["review_rate"] = 0.5
    assert [run(explorer)[1]["review_rate"] for _ in range(4)] == [0.5, 0.75, 1, 1]


@pytest.mark.parametrize(
    ("reply", "inserted"),
    [("Add the first two.", "Add the first two.\n"), (slice(None), ""), (slice(-1, None), "")],
    ids=["a step", "the whole plan", "its last line"],
)
def test_the_private_plan_reaches_the_judge_and_no_rollout(chat, reply, inserted):
    problem = dataclasses.replace(SUM, solution="SECRET 2+3=5\n#### 9")
    model = ScriptedModel("REVISE 1")
    explorer = make(chat, LanguageModelJudge(model, 8, 64, with_plan=True), reviews=1)
    run(explorer, [problem])
    plan = next(block for block in model.questions[0].split("\n\n") if "SECRET" in block)
    model.correction = reply if isinstance(reply, str) else "\n".join(plan.splitlines()[reply])
    (control, mixed), _ = run(explorer, [problem])
    assert mixed.turns[0].prompt == control.turns[0].prompt and chat.text(mixed.turns[0].prompt) == problem.text
    assert "".join(text for source, text in segments(mixed, chat) if source == "corrector") == inserted
    assert "SECRET" not in chat.text(mixed.samples[0].tokens)


@pytest.mark.parametrize(
    ("unit", "complete", "steps"),
    [
        ("line", False, ["é\n", "b\n", "\n```py\n", "c\n", "```\n"]),
        ("paragraph", True, ["é\nb\n\n", "```py\n", "c\n```\n", "d"]),
    ],
)
def test_steps(chat, unit, complete, steps):
    tokens = chat.continuation("é\nb\n\n```py\nc\n```\nd")
    ends = step_ends(tokens, chat, unit, complete)
    assert [chat.text(tokens[start:end]) for start, end in zip([0, *ends], ends, strict=False)] == steps


@pytest.mark.parametrize(("entropies", "threshold"), [(list(range(101)), 95), ([0.1, 0.2], 1.5)])
def test_mentors_threshold_comes_from_the_mixed_rollouts_of_the_step_before(chat, entropies, threshold):
    settings, engine, used = phase("mentor"), ScriptedEngine(chat, WRONG), []

    def mix(requests, temperature, threshold):
        used.append(threshold)
        return engine.generate(requests, temperature), entropies

    explorer = Mentor(settings, settings.explore, mix)
    explorer.engine = engine
    run(explorer)
    group, _ = run(explorer)
    assert used == [999, threshold]
    assert [set(rollout.turns[0].authors) for rollout in group] == [{Author.POLICY}, {Author.MIXTURE}]
