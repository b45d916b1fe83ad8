"""One pass of SFT or DPO over the same rows, by us and by TRL."""

import csv
import random
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.speed.sides import Figures, compare, in_micro_batches, trl_step_seconds
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.training import Phase, SftSettings
from nudgeflow.explore.stream import Stream
from nudgeflow.problem import Problem
from nudgeflow.system.files import read_json
from nudgeflow.training import Job, PhaseInputs
from nudgeflow.training.dpo import DpoTrainer
from nudgeflow.training.sft import SftTrainer

LONGEST_PAIR = 2000  # characters. Neither side then cuts one


def sft_short(data: Path) -> Figures:
    with (data / "banking77/train.csv").open(newline="") as file:
        rows = [Problem(row["text"], row["text"], solution=row["category"]) for row in csv.DictReader(file)]
    return _pass("SFT", rows, steps=20, step_rows=16, micro_batches=[16])


def sft_long(data: Path) -> Figures:
    return _pass("SFT", workloads.problems_of(data, "gsm8k"), steps=8, step_rows=8, micro_batches=[8, 2])


def dpo(data: Path) -> Figures:
    rows = []
    for row in read_json(data / "instruction/dpo_en_demo.json"):
        texts = [turn["value"] for turn in (*row["conversations"], row["chosen"], row["rejected"])]
        if len(texts) == 3 and sum(map(len, texts)) < LONGEST_PAIR:
            rows.append(Problem(texts[0], texts[0], solution=texts[1], rejected=texts[2]))
    return _pass("DPO", rows, steps=4, step_rows=8, micro_batches=[2, 1])


def _pass(kind: str, rows: list[Problem], steps: int, step_rows: int, micro_batches: list[int]) -> Figures:
    model, rows = str(workloads.smollm()), random.Random(0).sample(rows, steps * step_rows)
    order = {"train_sampling_strategy": "group_by_length"} if kind == "SFT" else {}
    peers = {
        f"TRL, micro-batches of {size}": partial(_trl, kind, model, rows, in_micro_batches(step_rows, size) | order)
        for size in micro_batches
    }
    return compare(partial(_ours, kind, model, rows, steps), peers)


def _ours(kind: str, model: str, rows: list[Problem], steps: int) -> Figures:
    job, step_rows = Job(model=ModelSettings(name=model), output=Path()), len(rows) // steps
    if kind == "SFT":
        trainer: Any = SftTrainer(job, SftSettings(batch_size=step_rows), Stream(rows, 0), steps)
    else:
        trainer = DpoTrainer(job, Phase(method="dpo", steps=steps, prompts_per_step=step_rows), rows, PhaseInputs())
    started = workloads.now()
    for step in range(steps):
        trainer.step(step)
    return {"seconds": workloads.now() - started}


def _trl(kind: str, model: str, rows: list[Problem], options: dict[str, Any]) -> Figures:
    def replies(row: Problem) -> dict[str, Any]:
        texts = {"completion": row.solution} if kind == "SFT" else {"chosen": row.solution, "rejected": row.rejected}
        return {name: [{"role": "assistant", "content": text}] for name, text in texts.items()}

    table = [{"prompt": row.messages, **replies(row)} for row in rows]
    return {"seconds": sum(trl_step_seconds(kind, model, table, {"learning_rate": 1e-5} | options))}
