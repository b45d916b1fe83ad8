"""How often a judge cuts at or just before a planted mistake, and how often it leaves a correct response alone.

python -m benchmarks.judge [FILE] [--judge reference|teacher|llm] [--model NAME] [--cases N] [--json]

FILE has solutions with steps such as `8 - 2 = 6`. Tune on MAWPS's train.jsonl; the default is its test file.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.judge.cases import Labelled, correct, planted, published
from benchmarks.workloads import DATA
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.parts import LlmJudgeSettings, TeacherJudgeSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.explore.judges import Judge
from nudgeflow.explore.judges.language_model import LanguageModelJudge, LocalChat
from nudgeflow.explore.judges.reference import ReferenceJudge
from nudgeflow.explore.judges.teacher import TeacherJudge
from nudgeflow.models.chat import Chat
from nudgeflow.rewards.graders import open_grader
from nudgeflow.sampling import open_engine
from nudgeflow.sampling.builtin.engine import BuiltinEngine

TEST, PROSE = DATA / "mawps/test.jsonl", DATA / "gsm8k/example_model_solutions.jsonl"
TUNING_QUESTIONS = 1000  # of GSM8K's published solutions; the rest go with the test file
CORRECTION_TOKENS = 16  # the corrections are not scored


def open_judge(arguments: argparse.Namespace, resources: ExitStack) -> Judge:
    if arguments.judge == "reference":
        return ReferenceJudge(resources.enter_context(open_grader(RewardSettings())))
    chat = Chat(model := ModelSettings(name=arguments.model))
    if arguments.judge == "teacher":
        return TeacherJudge(BuiltinEngine(model, ComputeSettings(), chat.stop_ids), chat, arguments.min_ratio)
    local = resources.enter_context(closing(LocalChat(open_engine(model, ComputeSettings(), chat.stop_ids), chat)))
    return LanguageModelJudge(local, LlmJudgeSettings().verdict_tokens, CORRECTION_TOKENS, with_plan=False)


def measure(judge: Judge, labelled: Iterable[Labelled], count: int) -> dict[str, Any]:
    cases, started = list(islice(labelled, count)), time.process_time()
    verdicts, right = judge.review([each.case for each in cases]), Counter()
    for (_, mistake, kind), verdict in zip(cases, verdicts, strict=True):
        right[kind] += verdict.bad_step in ((None,) if mistake is None else (mistake, mistake - 1))
    return {
        "cases": len(cases),
        "right": right.total(),
        "by_kind": {kind: f"{right[kind]} of {total}" for kind, total in Counter(each.kind for each in cases).items()},
        "unparsable": sum(not verdict.parsed for verdict in verdicts),
        "cpu_seconds": round(time.process_time() - started, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, default=TEST)
    parser.add_argument("--judge", choices=("reference", "teacher", "llm"), help="`llm` if a model is named")
    parser.add_argument("--model", help="by default SmolLM2-360M-Instruct")
    parser.add_argument("--min-ratio", type=float, default=TeacherJudgeSettings().min_ratio)
    parser.add_argument("--cases", type=int, default=200, help="of each set")
    parser.add_argument("--finished", action="store_true", help="only the finished responses")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    arguments.judge = arguments.judge or ("llm" if arguments.model else "reference")
    arguments.model = arguments.model or "HuggingFaceTB/SmolLM2-360M-Instruct"
    if arguments.cases < 1 or not arguments.file.is_file() or not any(planted(arguments.file, True)):
        parser.error(f"{arguments.file} gives no cases. Name a file whose solutions have steps such as `8 - 2 = 6`.")
    sets = {
        f"{make.__name__}_{'finished' if finished else 'unfinished'}": make(arguments.file, finished)
        for finished in ((True,) if arguments.finished else (True, False))
        for make in (planted, correct)
    }
    if arguments.judge == "reference" and PROSE.exists():
        sets["correct_prose"] = published(PROSE, skip=TUNING_QUESTIONS * (arguments.file == TEST))
    with ExitStack() as resources:
        judge = open_judge(arguments, resources)
        results = {name: measure(judge, cases, arguments.cases) for name, cases in sets.items()}
    print(json.dumps(results) if arguments.json else "\n".join(f"{name}: {value}" for name, value in results.items()))


if __name__ == "__main__":
    main()
