"""Grades published answers and programs whose verdicts are known, and times it.

python -m benchmarks.grading [DATA] [--only math|code] [--json]
"""

import argparse
import json
import resource
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.data.inference import read_rows
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import open_grader

MATH_SETS = ("gsm8k/train.jsonl", "gsm8k/test.jsonl", "mawps", "svamp", "math500", "aime24", "aime25", "amc23")
CODE_SETS = ("mbpp/mbpp.jsonl", "mbpp/sanitized-mbpp.json", "humaneval", "deepcoder/leetcode.json")

Case = tuple[str, Problem, str, bool]  # name, problem, response, whether it is known to be correct


def timed(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    def cpu_seconds() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    wall, cpu = time.perf_counter(), cpu_seconds()
    result = work()
    return result | {"seconds": round(time.perf_counter() - wall, 2), "cpu_seconds": round(cpu_seconds() - cpu, 2)}


def agreement(cases: Sequence[Case]) -> dict[str, Any]:
    with open_grader(RewardSettings()) as grader:
        grades = grader.grade([case[1] for case in cases], [case[2] for case in cases])
    differing = {
        name: f"{grade.verdict} {grade.detail}".strip()
        for (name, _, _, correct), grade in zip(cases, grades, strict=True)
        if (grade.verdict == "correct") != correct
    }
    verdicts = Counter(grade.verdict for grade in grades)
    return {"agree": len(cases) - len(differing), "of": len(cases), "verdicts": dict(verdicts), "differing": differing}


def plain_math_verify(cases: Sequence[Case]) -> dict[str, Any]:
    from math_verify import parse, verify

    agree = sum(verify(parse(problem.answer), parse(response)) == correct for _, problem, response, correct in cases)
    return {"agree": agree, "of": len(cases)}


def gsm8k_labels(data: Path) -> list[Case]:
    cases = []
    for number, line in enumerate((data / "gsm8k/example_model_solutions.jsonl").read_text().splitlines(), 1):
        row = json.loads(line)
        problem = Problem("", row["question"], answer=row["ground_truth"].rpartition("A:")[2].strip())
        attempts = {model: attempt for model, attempt in row.items() if isinstance(attempt, dict)}
        cases += [(f"{number} {model}", problem, a["solution"], a["is_correct"]) for model, a in attempts.items()]
    return cases


def problems(path: Path) -> list[tuple[str, Problem]]:
    return [(str(row.record.get("task_id", row.place)), row.problem) for row in read_rows(path) if row.problem]


def apps_programs(data: Path) -> tuple[list[Case], list[Case]]:
    """The reference solutions, and the model programs with CodeRL's results."""
    references, generated = [], []
    for folder in sorted((data / "apps/train").iterdir()):
        [(_, problem)] = problems(folder)
        for number, code in enumerate(json.loads((folder / "solutions.json").read_text())):
            references.append((f"{folder.name}/{number}", problem, code, True))
        for number, program in enumerate(json.loads((folder / "gen_solutions.json").read_text())):
            generated.append((f"{folder.name}/{number}", problem, program["code"], program["result"] is True))
    return references, generated


def math_checks(data: Path) -> dict[str, Callable[[], dict[str, Any]]]:
    labels = gsm8k_labels(data)
    golds = [entry for name in (*MATH_SETS, "verl_math") for entry in problems(data / name)]
    worked = [(name, problem, problem.solution or "", True) for name, problem in problems(data / "math500")]
    return {
        "gsm8k labels": partial(agreement, labels),
        "gsm8k labels, plain math-verify loop": partial(plain_math_verify, labels),
        "golds equal themselves": partial(agreement, [(n, p, rf"\boxed{{{p.answer}}}", True) for n, p in golds]),
        "math500 worked solutions": partial(agreement, worked),
    }


def code_checks(data: Path) -> dict[str, Callable[[], dict[str, Any]]]:
    cases = {name: [(n, p, p.solution, True) for n, p in problems(data / name) if p.solution] for name in CODE_SETS}
    cases["apps solutions"], cases["apps model programs"] = apps_programs(data)
    return {name: partial(agreement, found) for name, found in cases.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, default=Path(__file__).resolve().parents[3] / "shared/data")
    parser.add_argument("--only", choices=("math", "code"))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder. Name the folder that holds gsm8k/, mbpp/ and the others.")
    results = {}
    for kind, checks in (("math", math_checks), ("code", code_checks)):
        for name, check in checks(arguments.data).items() if arguments.only in (None, kind) else ():
            result = results[name] = timed(check)
            if not arguments.json:
                print("{}: {agree} of {of}, {seconds} s ({cpu_seconds} s of CPU)".format(name, **result), flush=True)
                for case, verdict in result.get("differing", {}).items():
                    print(f"    {case}: {verdict}", flush=True)
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
