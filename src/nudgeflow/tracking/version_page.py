"""The Markdown on a version's page in the MLflow UI, from which every part of its lineage is a click away."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from nudgeflow.report.dataset_page import dataset_page
from nudgeflow.report.formats import REPORT
from nudgeflow.report.markdown import escape
from nudgeflow.tracking.lineage import REPRODUCTION, ROLLOUTS
from nudgeflow.tracking.registry import LINEAGE
from nudgeflow.tracking.tracker import run_link

MAX_LENGTH = 5000  # MLflow's limit
REASON_LENGTH = 1500  # of that
OVERFLOW = "- The rest is in the full lineage."


def describe(lineage: dict[str, Any], reason: str) -> str:
    links = {
        stage["name"]: run_link(stage["mlflow_experiment_id"], stage["mlflow_run_id"]) for stage in lineage["stages"]
    }
    lines = [
        f"{' · '.join(_main_links(lineage, links))}\n",
        *(_dataset(dataset, links) for dataset in lineage["datasets"]),
        f"- Stages: {' → '.join(_stage(stage, links) for stage in lineage['stages'])}",
        *(f"- {fact}" for fact in _facts(lineage)),
    ]
    while len("\n".join(lines)) > MAX_LENGTH - REASON_LENGTH:
        lines[-2:] = [OVERFLOW]
    return with_reason("\n\n" + "\n".join(lines), reason)


def with_reason(page: str, reason: str) -> str:
    """In place of the page's first paragraph."""
    rest = page.partition("\n\n")[2]
    words, room = escape(reason), MAX_LENGTH - len(rest) - 4
    return f"{words if len(words) <= room else words[:room].rpartition(' ')[0] + ' …'}\n\n{rest}"


def _main_links(lineage: dict[str, Any], links: dict[str, str]) -> Iterator[str]:
    files = f"{links['register']}/artifacts"
    yield f"**[Report]({files}/{REPORT})**"
    if any(name.startswith("rl:") for name in links):
        yield f"[Rollouts]({files}/{ROLLOUTS})"
    yield f"[Settings and how to reproduce]({files}/{REPRODUCTION})"
    yield f"[Full lineage]({files}/{LINEAGE})"
    if lineage["mlflow_run_id"]:
        yield f"[Pipeline run]({run_link(lineage['stages'][-1]['mlflow_experiment_id'], lineage['mlflow_run_id'])})"
    if lineage["prefect_flow_run_url"]:
        yield f"[Prefect run]({quote(lineage['prefect_flow_run_url'], safe=':/%[]')})"


def _dataset(dataset: dict[str, Any], links: dict[str, str]) -> str:
    name, versions = dataset["name"], {"DVC hash": dataset["dvc_hash"], "revision": dataset["revision"]}
    known = ", ".join(f"{label} `{value}`" for label, value in versions.items() if value)
    checks = f"[validation report]({links['validate']}/artifacts/{quote(dataset['validation_report'])})"
    page = f"{links['ingest']}/artifacts/{quote(dataset_page(name))}"
    return f"- Dataset [{escape(name)}]({page}) ({dataset['role']}): {known}, {checks}"


def _stage(stage: dict[str, Any], links: dict[str, str]) -> str:
    return f"[{escape(stage['name'])}]({links[stage['name']]}){' (cached)' if stage['cached'] else ''}"


def _facts(lineage: dict[str, Any]) -> Iterator[str]:
    yield f"Base model: {_model(lineage['base_model'])}"
    if "shipped" in lineage:
        yield f"Weights: those of {escape(lineage['shipped'])}, scored and served in {lineage['precision']}"
    if start := lineage["started_from"]:
        name = lineage["settings"]["tracking"]["model_name"]
        yield f"Started from: [version {start['version']}](#/models/{quote(name)}/versions/{start['version']})"
    yield from (f"Other model: {_model(model)}" for model in lineage["other_models"])
    changes = ", with uncommitted changes" if lineage["git_dirty"] else ""
    yield f"Git commit: `{lineage['git_commit'] or 'none'}`{changes}"
    for image in dict.fromkeys(stage["image"] for stage in lineage["stages"] if stage["image"]):
        yield f"Image: {escape(image)}"
    yield f"nudgeflow {escape(lineage['nudgeflow_version'])}"


def _model(model: dict[str, str]) -> str:
    name, fingerprint = model["name"], model["fingerprint"]
    if len(fingerprint) == 40:  # a commit on the hub; a folder has a SHA-256
        return f"[{escape(name)}](https://huggingface.co/{quote(name)}/tree/{fingerprint}) at `{fingerprint}`"
    return escape(name) + ("" if fingerprint == name else f" at `{fingerprint}`")
