"""Models' answers, kept by content, so that a model is asked each set of problems only once."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypedDict

from nudgeflow.pipeline.code import code_digest
from nudgeflow.pipeline.context import Context
from nudgeflow.pipeline.libraries import MODELLING
from nudgeflow.problem import Problem
from nudgeflow.sampling import respond
from nudgeflow.system.files import digest_value, read_json, read_json_lines, write_json_lines


class Answer(TypedDict):
    text: str
    tokens: int
    truncated: bool
    unfinished_thinking: bool


@dataclass(frozen=True)
class Contestant:
    name: str
    digest: str  # of its files
    folder: Callable[[], Path | None]  # a function, because the champion is downloaded only if it must answer
    exported: bool = False  # it is served in the precision of its files; any other would be, in export.dtype


def answers(
    context: Context, model: Contestant, set_name: str, problems: Sequence[Problem], sampled: bool = False
) -> list[list[Answer]]:
    """For each problem, its greedy answer or its sampled ones."""
    settings, read = context.settings, context.ingredients["settings"]
    sampling = settings.evaluation.sampling if sampled else None
    samples, temperature, seed = (sampling.k, sampling.temperature, settings.seed) if sampling else (1, 0.0, 0)
    limit = settings.evaluation.max_new_tokens
    asked = [[problem.messages for problem in problems], limit, samples, temperature, seed]
    precision = None if model.exported else settings.export.dtype
    code = [code_digest(__name__), *map(context.ingredients["libraries"].get, (*MODELLING, "vllm"))]
    key = digest_value([model.digest, precision, asked, read["model"], read["compute"], code])
    path = context.workspace.state("answers") / f"{key}.jsonl"
    if not path.exists():
        folder = model.folder()
        served = stored_precision(folder) if folder and model.exported else precision
        responses = respond(
            settings.model,
            settings.compute.model_copy(update={"precision": served, "processes": 1}),
            folder,
            problems,
            max_new_tokens=limit,
            samples=samples,
            temperature=temperature,
            seed=seed,
            progress=lambda done, total: context.progress.update(done, total, {}, f"{model.name} on {set_name}"),
        )
        write_json_lines(path, ([asdict(response) for response in group] for group in responses))
    return read_json_lines(path)


def stored_precision(export: Path) -> str:
    return str(read_json(export / "config.json")["dtype"])
