"""Rounds of the gate on scripted answers."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gate.seasons import first_promotion
from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.sets import EARLIER_ROWS, HOLDOUT, NEW_ROWS
from nudgeflow.evaluation.succession import Contender, Ledger, ScoredSets, judge_round
from nudgeflow.problem import Problem

DEFAULT = GateSettings()
CHAMPION, OLDER, NEWER = (Contender(name, name) for name in ("champion", "older", "newer"))


def scored_sets(**sets):
    """A set is (its rows' labels, {model: which rows it gets right})."""
    names = {"holdout": HOLDOUT, "new": NEW_ROWS, "earlier": EARLIER_ROWS}
    problems, results = {}, {}
    for key, (labels, models) in sets.items():
        rows = [Problem(f"{key}{n}", "", "general", label, choices=[label]) for n, label in enumerate(labels)]
        problems[names[key]] = rows
        results[names[key]] = {
            model: [{"id": row.id, "score": float(n in right)} for n, row in enumerate(rows)]
            for model, right in models.items()
        }
    return ScoredSets(problems, results)


def plain(rows, **right):
    return ["a"] * rows, {model: range(count) for model, count in right.items()}


@pytest.fixture
def ledger():
    """`older` is three rows ahead on holdout, and is the challenger."""
    held = judge_round(DEFAULT, scored_sets(holdout=plain(50, champion=40, older=43)), Ledger(), CHAMPION, [], OLDER)
    assert (held.candidate.judgement.outcome, held.ledger.challenge.model) == ("undecided", "older")
    return held.ledger


def test_holdout_is_counted_once_however_often_it_is_looked_at(ledger):
    for attempt in range(2, 6):
        same = scored_sets(holdout=plain(50, champion=40, older=43, newer=40))
        ledger = judge_round(DEFAULT, same, ledger, CHAMPION, [OLDER], NEWER).ledger
        assert (ledger.attempts, ledger.challenge.evidence.over_incumbent.rows) == (attempt, 50)


def test_new_rows_promote_the_challenger_and_the_new_model_then_faces_it(ledger):
    week = scored_sets(holdout=plain(50, champion=40, older=43, newer=44), new=plain(200, champion=160, older=170))
    held = judge_round(DEFAULT, week, ledger, CHAMPION, [OLDER], NEWER)
    assert (held.winner, held.candidate.against, held.candidate.judgement.gain["delta"]) == (OLDER, OLDER, 0.02)
    assert (held.ledger.champion, held.ledger.attempts, held.ledger.challenge.model) == ("older", 1, "newer")
    waiting = judge_round(DEFAULT, week, ledger, CHAMPION, [OLDER], NEWER, may_promote=False)
    assert (waiting.winner, waiting.ledger.champion) == (None, "champion")
    assert waiting.challengers[0].judgement.outcome == "better"


def test_a_challenger_that_falls_behind_gives_way(ledger):
    week = scored_sets(holdout=plain(50, champion=40, older=43, newer=41), new=plain(200, champion=170, older=155))
    held = judge_round(DEFAULT, week, ledger, CHAMPION, [OLDER], NEWER)
    assert (held.challengers[0].judgement.outcome, held.ledger.challenge.model) == ("worse", "newer")


def test_evidence_against_one_champion_does_not_count_against_the_next(ledger):
    week = scored_sets(holdout=plain(50, other=42, older=43, newer=30))
    held = judge_round(DEFAULT, week, ledger, Contender("other", "other"), [OLDER], NEWER)
    assert held.ledger.challenge.evidence.over_incumbent.total_gain == 1


def test_a_lost_class_outweighs_any_gain_until_it_is_retired():
    labels = ["old"] * 4 + ["kept"] * 40 + ["fresh"] * 56
    week = scored_sets(holdout=(labels, {"champion": range(44), "newer": range(4, 100)}))
    verdict = judge_round(DEFAULT, week, Ledger(), CHAMPION, [], NEWER).candidate
    assert (verdict.judgement.outcome, verdict.classes) == ("worse", (["fresh"], ["old"]))
    assert "'old'" in verdict.judgement.objection and "gate.retired_labels" in verdict.judgement.objection
    retired = judge_round(GateSettings(retired_labels=["Old"]), week, Ledger(), CHAMPION, [], NEWER)
    assert retired.candidate.judgement.outcome == "better"


def test_a_label_without_training_rows_is_lost_though_no_scored_row_has_it():
    champion = Contender("champion", "champion", labels={"a": 50, "rare": 3, "mistyped": 1})
    week = scored_sets(holdout=plain(100, champion=50, newer=90))
    verdict = judge_round(DEFAULT, week, Ledger(), champion, [], Contender("newer", "newer", labels={"A": 9})).candidate
    assert (verdict.judgement.outcome, verdict.classes.lost) == ("worse", ["rare"])


def test_gains_on_new_rows_do_not_hide_losses_on_the_rows_that_the_champion_was_judged_on():
    labels = [str(n) for n in range(200)]  # no class is large enough to be missed
    champion = Contender("champion", "champion", judged={f"holdout{n}" for n in range(100)})
    week = scored_sets(holdout=(labels, {"champion": range(100), "newer": range(20, 200)}))
    judgement = judge_round(DEFAULT, week, Ledger(), champion, [], NEWER).candidate.judgement
    assert (judgement.outcome, judgement.gain["delta"]) == ("worse", 0.4)
    assert "-20.0" in judgement.objection


@pytest.mark.parametrize(("lost", "outcome"), [(30, "better"), (90, "worse")])
def test_a_small_loss_on_many_old_rows_does_not_strand_a_model_that_knows_more(lost, outcome):
    champion = Contender("champion", "champion", judged={f"holdout{n}" for n in range(3000)})
    week = scored_sets(holdout=([str(n) for n in range(3300)], {"champion": range(3000), "newer": range(lost, 3300)}))
    assert judge_round(DEFAULT, week, Ledger(), champion, [], NEWER).candidate.judgement.outcome == outcome


def test_over_many_workspaces_a_gain_is_found_and_a_loss_is_not():
    """Far from the benchmark's figures on either side, so that no draw decides it."""
    rng = np.random.default_rng(0)
    assert sum(first_promotion(rng, lambda week: 0.05, 5) is not None for _ in range(60)) >= 42
    assert sum(first_promotion(rng, lambda week: -0.01, 10) is not None for _ in range(40)) <= 4


def test_twins_do_not_make_one_missed_ticket_a_lost_class():
    week = scored_sets(holdout=(["rare"] * 3 + ["a"] * 97, {"champion": range(60), "newer": range(3, 100)}))
    assert judge_round(DEFAULT, week, Ledger(), CHAMPION, [], NEWER).candidate.classes.lost == ["rare"]
    week.problems[HOLDOUT][:3] = [replace(row, group="one ticket") for row in week.problems[HOLDOUT][:3]]
    judgement = judge_round(DEFAULT, week, Ledger(), CHAMPION, [], NEWER).candidate.judgement
    assert (judgement.outcome, judgement.gain["problems"]) == ("better", 98)


def test_evidence_is_weighed_anew_when_its_golds_or_its_grader_change(ledger):
    golds = dict.fromkeys(ledger.challenge.counted, "a")
    challenge = ledger.challenge.resting_on(golds, "exact")
    assert challenge.as_of(golds | {"later": "b"}, "exact") == challenge
    for changed in ((golds | {"holdout41": "b"}, "exact"), (dict(list(golds.items())[1:]), "exact"), (golds, "choice")):
        anew = challenge.as_of(*changed)
        assert (anew.counted, anew.evidence.over_incumbent.rows, anew.evidence.error) == (
            [],
            0,
            challenge.evidence.error,
        )


def test_a_challenger_that_answers_as_the_champion_does_keeps_no_other_out():
    week = scored_sets(holdout=plain(50, champion=40, older=40, newer=40))
    ledger = judge_round(DEFAULT, week, Ledger(), CHAMPION, [], OLDER).ledger
    assert judge_round(DEFAULT, week, ledger, CHAMPION, [OLDER], NEWER).ledger.challenge.model == "newer"
