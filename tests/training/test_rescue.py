"""Where rollouts and the judge's help are spent: `explore.only_failed`, `skip_unvaried` and the `teacher` judge."""

from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
import sums
import torch
from seeds import seed
from transformers import AutoModelForCausalLM

from nudgeflow.config.model import ModelSettings
from nudgeflow.explore.judges import Case, Verdict
from nudgeflow.explore.judges.teacher import TeacherJudge
from nudgeflow.explore.steps import states_answer
from nudgeflow.models.chat import Chat
from nudgeflow.models.sample import Author
from nudgeflow.rewards.base import Grade
from nudgeflow.sampling.builtin.engine import BuiltinEngine
from nudgeflow.training import PhaseInputs
from nudgeflow.training.rl import RlTrainer


def test_only_groups_that_failed_whole_get_corrected_copies(tmp_path, sft, problems):
    phase = sums.phase("rescue", prompts_per_step=24)
    with ExitStack() as resources:
        inputs = PhaseInputs(start=sft, reference=sft)
        trainer = RlTrainer(sums.job(tmp_path), phase, problems, sums.LastLineGrader(), resources, inputs)
        groups = trainer.rollouts.collect(0, np.random.default_rng(seed()))
    failed = [group for group in groups if not any(each.correct for each in group[:4])]
    assert 0 < len(failed) < len(groups)
    assert all(not each.assisted for group in groups for each in group[:4])
    assert [len(group) > 4 for group in groups] == [group in failed for group in groups]
    assert any(each.correct for group in failed for each in group[4:])
    for group in failed:
        for [turn] in (each.turns for each in group[4:]):
            own = turn.cuts[0][0] if turn.cuts else len(turn.tokens)
            drafts = {(each.turns[0].tokens[:own], each.turns[0].logprobs[:own]) for each in group[:4]}
            assert (turn.tokens[:own], turn.logprobs[:own]) in drafts
            assert turn.authors.count(Author.CORRECTOR) <= 2 * phase.explore.reviews


@pytest.mark.parametrize(("chance", "least", "most"), [(0, 0.5, 0.5), (0.9, 0.75, 0.95)])
def test_problems_that_taught_nothing_come_up_less_but_are_not_dropped(tmp_path, sft, problems, chance, least, most):
    varied, met = {problem.id for problem in problems[:4]}, Counter()

    class Grader:
        def grade(self, graded, responses):
            met.update(problem.id for problem in graded)
            return [Grade("wrong", at / 100 * (problem.id in varied)) for at, problem in enumerate(graded)]

    phase = sums.phase("grpo", 20, skip_unvaried=chance, max_new_tokens=6, truncated="grade", temperature=5.0)
    sums.run_phase(sums.job(tmp_path), phase, problems[:8], sft, Grader())
    assert least <= sum(met[name] for name in varied) / met.total() <= most
    assert sum(count for name, count in met.items() if name not in varied) > 4 * phase.group_size


def test_the_teacher_cuts_where_plain_transformers_says_and_never_gives_the_answer(sft, problems):
    chat = Chat(model := ModelSettings(name=str(sft / "model")))
    judge = TeacherJudge(BuiltinEngine(model, sums.EXACT, chat.stop_ids), chat, min_ratio=0.1)
    plain = AutoModelForCausalLM.from_pretrained(model.name)

    def expected(case):
        tokens = list(*chat.prompts_of([case.problem]))
        for index, step in enumerate(case.steps):
            for offset, token in enumerate(own := chat.continuation(step)):
                best, choice = (chances := plain(torch.tensor([tokens])).logits[0, -1].softmax(0)).max(0)
                if index >= case.first_new and chances[token] < 0.1 * best:
                    line = chat.text([*own[:offset], choice])
                    return Verdict(index, "" if states_answer(line) else line)
                tokens.append(token)
        return Verdict()

    cases = [
        Case(problem, tuple(text.splitlines(keepends=True)), first_new, True)
        for problem in problems[:8]
        for text in (problem.solution, problem.solution.replace("=", "=x"), f"{problem.solution[:-1]}x")
        for first_new in (0, 1)
    ]
    verdicts = judge.review(cases)
    assert verdicts == list(map(expected, cases))
    judge.forget()
    for count in (1, 2, 3):  # as a response grows, its earlier steps come from the cache
        growing = [Case(each.problem, each.steps[:count], min(count, len(each.steps)) - 1, False) for each in cases]
        assert judge.review(growing) == list(map(expected, growing))
    judge.engine.takes_tree = lambda request: False
    assert judge.review(cases) == verdicts
    assert {None, 0, 1} <= {each.bad_step for each in verdicts}
    assert any(each.bad_step and not each.correction for each in verdicts)
    assert judge.review([Case(problems[0], ("",), 0, True)]) == [Verdict()]


def test_a_phase_trains_with_the_teacher_as_its_judge(tmp_path, sft, problems):
    phase = sums.phase("rescue", prompts_per_step=12, explore={"judge": {"kind": "teacher", "min_ratio": 0.5}})
    totals = sums.run_phase(sums.job(tmp_path), phase, problems, sft)
    assert totals["interventions"] > 0 and totals["updates"] > 0
