"""Runs a real model as the `llm` judge, and counts how often its verdicts parse and agree with `reference`.

python benchmarks/judge.py [FILE] [--model NAME] [--cases N] [--json]

The cases are worked solutions without their final line. In every second one, a synthetic fault is planted: one
step gets a wrong result, or a wrong operation.
"""

import argparse
import json
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.parts import LlmJudgeSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.data.rows import read_rows
from nudgeflow.explore.judges import Case, Verdict
from nudgeflow.explore.judges.chat_models import LocalChat
from nudgeflow.explore.judges.language_model import LanguageModelJudge, Question
from nudgeflow.explore.judges.reference import ReferenceJudge
from nudgeflow.explore.steps import working_lines
from nudgeflow.models.chat import Chat
from nudgeflow.rewards.graders import open_grader
from nudgeflow.sampling import open_engine

MAWPS = Path(__file__).resolve().parents[2] / "shared/data/mawps/train.jsonl"
STEP = re.compile(r"(\d+) ([-+*/]) (\d+) = (\d+)")
CORRECTION_TOKENS = 16  # the corrections are not scored


class RecordingChat(LocalChat):
    verdict_replies: list[str] | None = None

    def ask(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        replies = super().ask(questions, max_tokens)
        self.verdict_replies = self.verdict_replies or replies
        return replies


def spoil(step: str, rng: random.Random) -> str:
    """A wrong result; or a wrong operation, which may well be computed rightly."""
    left, sign, right, result = step.replace("=", "").split()
    if rng.random() < 0.5:
        return f"{left} {sign} {right} = {int(result) + rng.randint(1, 9)}"
    return (
        f"{left} * {right} = {int(left) * int(right)}"
        if sign == "+"
        else f"{left} + {right} = {int(left) + int(right)}"
    )


def make_cases(path: Path, count: int) -> list[tuple[Case, int | None]]:
    """Each with the index of its planted fault."""
    rng = random.Random(0)
    problems = {row.problem.id: row.problem for row in read_rows(path) if row.problem}
    worked = [(problem, working_lines(problem.solution or "")) for problem in problems.values()]
    usable = [(problem, steps) for problem, steps in worked if steps and all(map(STEP.fullmatch, steps))]
    cases = []
    for index, (problem, steps) in enumerate(rng.sample(usable, min(count, len(usable)))):
        planted = rng.randrange(len(steps)) if index % 2 else None
        if planted is not None:
            steps = [*steps[:planted], spoil(steps[planted], rng)]
        cases.append((Case(problem, tuple(f"{step}\n" for step in steps), 0, complete=False), planted))
    return cases


def measure(labelled: list[tuple[Case, int | None]], model: ModelSettings) -> dict[str, Any]:
    cases, planted = [case for case, _ in labelled], [step for _, step in labelled]
    with open_grader(RewardSettings()) as grader:
        reference = [verdict.bad_step for verdict in ReferenceJudge(grader).review(cases)]
    chat = Chat(model)
    with closing(RecordingChat(open_engine(model, ComputeSettings(), chat.stop_ids), chat)) as local:
        started, cpu_started = time.monotonic(), time.process_time()
        judge = LanguageModelJudge(local, LlmJudgeSettings().verdict_tokens, CORRECTION_TOKENS, with_plan=False)
        verdicts = judge.review(cases)

    def agreeing(found: Sequence[Verdict], steps: Sequence[int | None]) -> int:
        return sum(verdict.bad_step == step for verdict, step in zip(found, steps, strict=True))

    return {
        "cases": len(cases),
        "planted_faults": sum(step is not None for step in planted),
        "parsed": sum(verdict.parsed for verdict in verdicts),
        "revised": sum(verdict.bad_step is not None for verdict in verdicts),
        "agrees_with_reference": agreeing(verdicts, reference),
        "always_keep_agrees_with_reference": reference.count(None),
        "agrees_with_planted": agreeing(verdicts, planted),
        "reference_agrees_with_planted": agreeing([Verdict(step) for step in reference], planted),
        "commonest_replies": dict(Counter(local.verdict_replies).most_common(5)),
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(time.process_time() - cpu_started, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, default=MAWPS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--cases", type=int, default=40)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not arguments.file.is_file() or not (cases := make_cases(arguments.file, max(arguments.cases, 0))):
        parser.error(f"{arguments.file} gives no cases. Name a file whose solutions have steps such as `8 - 2 = 6`.")
    results = measure(cases, ModelSettings(name=arguments.model))
    print(json.dumps(results) if arguments.json else "\n".join(f"{name}: {value}" for name, value in results.items()))


if __name__ == "__main__":
    main()
