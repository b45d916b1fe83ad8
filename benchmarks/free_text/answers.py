"""Answers by models whose order of quality is known. Each set lists its models from the best to the worst."""

import json
import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NotRequired, TypedDict

import torch

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.data.rows import read_rows
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import load_model
from nudgeflow.problem import Problem
from nudgeflow.sampling import respond

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
MODELS = [(LARGE, 0.0), (SMALL, 0.0), (SMALL, 0.1), (SMALL, 0.2), (SMALL, 0.3)]  # with the noise in their weights
TOKENS = 64


class Answer(TypedDict):
    reference: str
    text: str
    truncated: NotRequired[bool]
    likelihood: NotRequired[float]  # the geometric mean of the probabilities of the reference's tokens


Answers = dict[str, list[Answer]]  # by model


def gsm8k(data: Path) -> Answers:
    rows = [json.loads(line) for line in (data / "gsm8k/example_model_solutions.jsonl").read_text().splitlines()]
    models = [name for name, cell in rows[0].items() if isinstance(cell, dict)]
    models.sort(key=lambda name: -sum(row[name]["is_correct"] for row in rows))
    return {
        name: [{"reference": row["ground_truth"], "text": row[name]["solution"]} for row in rows] for name in models
    }


def alpaca(data: Path, rows: int) -> Answers:
    """The first rows whose reply is at least a sentence, and fits the limit on length."""
    chat = Chat(ModelSettings(name=SMALL))
    problems = (row.problem for row in read_rows(data / "instruction/alpaca_en_demo.json") if row.problem)
    chosen = list(islice((each for each in problems if 16 <= len(chat.response(each.solution or "")) <= TOKENS), rows))
    return {
        name.split("-")[1] + (f", noise {noise}" if noise else ""): _answer(name, noise, chosen)
        for name, noise in MODELS
    }


@torch.no_grad()
def _answer(name: str, noise: float, problems: list[Problem]) -> list[Answer]:
    print(f"{name}, noise {noise}", file=sys.stderr)
    settings = ModelSettings(name=name)
    chat, model = Chat(settings), load_model(settings, torch.float32)
    torch.manual_seed(0)
    for weight in model.get_decoder().layers.parameters():
        if noise and weight.ndim == 2:
            weight += noise * weight.std() * torch.randn_like(weight)
    likelihoods = []
    for problem, prompt in zip(problems, chat.prompts_of(problems), strict=True):
        reply = chat.response(problem.solution or "")
        logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        likelihoods.append(torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).neg().exp().item())
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        chat.save(Path(folder))
        responses = respond(settings, ComputeSettings(), Path(folder), problems, max_new_tokens=TOKENS)
    return [
        {"reference": problem.solution or "", "text": each.text, "truncated": each.truncated, "likelihood": likelihood}
        for problem, [each], likelihood in zip(problems, responses, likelihoods, strict=True)
    ]


def rambling(answers: list[Answer]) -> Answers:
    """The same answers, and then those to the next question as well."""
    following = [*answers[1:], answers[0]]
    padded: list[Answer] = [
        {"reference": own["reference"], "text": f"{own['text']}\n{other['text']}"}
        for own, other in zip(answers, following, strict=True)
    ]
    return {"plain": [{"reference": each["reference"], "text": each["text"]} for each in answers], "rambling": padded}
