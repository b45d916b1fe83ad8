from collections import defaultdict
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from nudgeflow.evaluation.breakdown import compare_slices
from nudgeflow.evaluation.intervals import paired_difference
from nudgeflow.evaluation.scores import compare_models, scores_by_id
from nudgeflow.problem import Problem
from nudgeflow.report.page import MAX_POINTS, Axis, Evidence, StageRecord, charts, find_changes, render_report

AWKWARD = '</div><script>x</script><img src="y"> &amp; {{ 7 * 7 }} 3<4 é 猫'


class Page(HTMLParser):
    """The elements of a report, and the texts directly inside each kind of them."""

    def __init__(self, evidence):
        super().__init__()
        self.elements, self.texts, self._inside = [], defaultdict(list), None
        self.html = render_report(evidence).decode()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, sorted(dict(attributes))))
        self._inside = dict(attributes).get("class") or tag

    def handle_endtag(self, tag):
        self._inside = None

    def handle_data(self, data):
        self.texts[self._inside].append(data)


def results(scores, text):
    same = {"verdict": "wrong", "reward": 0.0, "text": text, "tokens": 3, "truncated": False, "slices": {text: text}}
    return [{"id": str(row), "score": score, "sample_scores": [0.0, 1.0], **same} for row, score in enumerate(scores)]


def rollout(step, text, *segments):
    runs = [{"source": source, "text": said} for source, said in segments]
    return {"policy_version": step, "prompt": text, "answer": text, "segments": runs, "reward": 1.0, "correct": True}


def evidence(text="plain", base=(0, 0, 1, 1, None), final=(1, 1, 0, 1, 1)):
    """A run with `text` wherever users' or models' words can be."""
    scored = {"base": results(base, text), "final": results(final, text)}
    problems = {str(row): Problem(str(row), text, answer=text) for row in range(len(base))}
    gain = paired_difference(scores_by_id(scored["final"]), scores_by_id(scored["base"]))
    gate = gain | {"decision": "kept", "outcome": "undecided", "awaiting_approval": False, "incumbent_version": None}
    gate |= {"reason": text, "guards": {text: gain}, "challengers": [{"version": 1, "reason": text}]}
    summary = {"metric": "accuracy", "distribution": "in", "slices": compare_slices(scored), **compare_models(scored)}
    rollouts = [rollout(0, text, ("replay", text), ("cut", text), ("corrector", text), ("policy", text))]
    lineage = {
        "model": {"name": text, "version": 1, "weights_sha256": "0" * 64},
        "base_model": {"name": text, "fingerprint": text},
        "datasets": [{"name": text, "role": "train", "dvc_hash": None, "revision": text}],
        "started_from": None,
        "git_commit": None,
        "git_dirty": False,
        "nudgeflow_version": "0",
    }
    phase = StageRecord(f"rl:{text}", True, 4000, {"steps": 1}, text, {"reward": [(1, 0.5)]}, rollouts)
    changes = find_changes(problems, scored["base"], scored["final"])
    made = Evidence(lineage, gate, {text: summary}, {text: changes}, [phase], [text])
    history = [{"version": n, "status": "worse", "score": score, "gain": None} for n, score in enumerate((None, 0.5))]
    return replace(made, history=history, disputed=[(problems["0"], {"text": text, "confidence": 0.99})])


def with_rollouts(rollouts):
    plain = evidence()
    return replace(plain, stages=[replace(plain.stages[0], rollouts=rollouts)])


def test_awkward_text_changes_no_element_and_is_shown_as_it_is():
    plain, awkward = Page(evidence()), Page(evidence(AWKWARD))
    assert awkward.elements == plain.elements
    for place in ("prompt", "response", "policy", "corrector", "replay", "del", "li"):
        assert AWKWARD in awkward.texts[place]


def test_the_page_refers_to_nothing_outside_itself():
    page = Page(evidence())
    assert not {tag for tag, _ in page.elements} & {"script", "link", "img", "iframe"}
    assert not {name for _, names in page.elements for name in names} & {"src", "href"}
    assert not any(word in page.html for word in ("url(", "@import", "http:", "https:"))


def test_half_a_surrogate_pair_does_not_stop_the_report():
    assert "a?b" in Page(evidence("a\ud83db")).texts["prompt"]


def test_changes_leave_out_what_the_grader_failed_on():
    (changes,) = evidence().changes.values()
    assert [change.problem.id for change in changes.solved] == ["0", "1"]
    assert [change.problem.id for change in changes.broken] == ["2"]
    assert {"2 newly solved", "1 newly broken"} <= set(Page(evidence()).texts["b"])


def test_a_run_with_nothing_graded_and_no_rl_still_has_a_report():
    empty = replace(evidence(base=[None], final=[None]), stages=[StageRecord("sft", False, 0, {"skipped": True})])
    page = Page(empty)
    assert "none graded" in page.texts["number"]
    assert not {"Rollouts", "Curves across phases"} & set(page.texts["h2"])


def test_the_viewer_keeps_the_order_of_authors_and_folds_repeats():
    helped = rollout(0, "2+3+4?", ("policy", "2+3=5\n"), ("cut", "5+4=8"), ("corrector", "5+4=9\n"), ("policy", "9"))
    page = Page(with_rollouts([rollout(0, "2+3+4?", ("policy", "alone")), helped, helped]))
    marked = '<span class="policy">2+3=5\n</span><del>5+4=8</del><br><span class="corrector">5+4=9\n</span>'
    assert page.html.count(marked) == 1
    assert page.html.index(marked) < page.html.index("alone")
    assert "&times; 2" in page.html


def test_a_long_run_makes_a_small_page():
    text = "word " * 10_000
    rollouts = [rollout(step, text, ("policy", f"{text}end {n}")) for step in range(20) for n in range(16)]
    page = Page(with_rollouts(rollouts))
    assert len(page.html) < 200_000
    assert {"Step 1", "Step 20"} <= set(page.texts["b"])
    assert page.texts["policy"][1].endswith("end 0")


def test_phases_lie_end_to_end_and_long_curves_are_thinned():
    first = StageRecord("rl:a", False, 1, {"steps": 3000}, curves={"reward": [(n + 1, n % 2) for n in range(3000)]})
    second = StageRecord("rl:b", False, 1, {"steps": 1000}, curves={"reward": [(2, float("nan")), (1, 1.0)]})
    (chart,) = charts([first, second])
    assert [(line.left, line.right, len(line.points)) for line in chart.lines] == [(0, 75, MAX_POINTS), (75, 100, 1)]
    assert {y for _, y in chart.lines[0].points} == {50}


@pytest.mark.parametrize("values", [[0], [1], [0.003], [-0.4, 0.02], [-7, -2], [12_345.6]])
def test_an_axis_spans_its_values_and_zero(values):
    axis = Axis.covering(values)
    assert 0 in axis.ticks and 2 <= len(axis.ticks) <= 7
    assert all(0 <= axis.place(value) <= 100 for value in values)
