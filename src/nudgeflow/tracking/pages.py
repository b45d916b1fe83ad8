"""The Markdown that describes a version: its page in the MLflow UI, and the README.md of its export."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import yaml

from nudgeflow.report.dataset_page import dataset_page
from nudgeflow.report.formats import REPORT, score_with_interval
from nudgeflow.report.markdown import escape
from nudgeflow.tracking.lineage import REPRODUCTION, ROLLOUTS
from nudgeflow.tracking.registry import LINEAGE
from nudgeflow.tracking.tracker import run_link

MAX_LENGTH = 5000  # MLflow's limit
REASON_LENGTH = 1500  # of that
OVERFLOW = "- The rest is in the full lineage."

WHOLE_MODEL = """\
from transformers import pipeline

chat = pipeline("text-generation", ".")
print(chat([{"role": "user", "content": "..."}], do_sample=False)[0]["generated_text"][-1]["content"])"""
ADAPTER = """\
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

model, tokenizer = AutoPeftModelForCausalLM.from_pretrained("."), AutoTokenizer.from_pretrained(".")
model.base_model.model.generation_config = GenerationConfig.from_pretrained(".")  # where an answer ends"""

ACTIONS = """\
import mlflow

policy = mlflow.pyfunc.load_model("models:/{name}/{version}")
[action] = policy.predict([{{"image": frame, "instruction": "..."}}])"""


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
    """The page, with the reason in place of its first paragraph."""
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
    if dataset["role"] == "feedback":  # users' requests are not copied to MLflow
        return f"- Dataset [{escape(name)}]({links['ratings']}) (feedback): {known}"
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
    if taught := describe_traffic(lineage):
        yield f"Learnt from: {taught}"
    if labelled := describe_teacher(lineage):
        yield f"Model-labelled: {escape(labelled)}"
    yield from (f"Other model: {_model(model)}" for model in lineage["other_models"])
    changes = ", with uncommitted changes" if lineage["git_dirty"] else ""
    yield f"Git commit: `{lineage['git_commit'] or 'none'}`{changes}"
    for image in dict.fromkeys(stage["image"] for stage in lineage["stages"] if stage["image"]):
        yield f"Image: {escape(image)}"
    yield f"nudgeflow {escape(lineage['nudgeflow_version'])}"


def describe_traffic(lineage: Mapping[str, Any]) -> str:
    """Whose rated answers were new to a version."""
    sources = {
        f"version {each['version']}" if each["version"] else "other servers": each
        for each in lineage.get("taught_by", ())
    }
    return ", ".join(f"{each['ratings']:,} rated answers of {name}" for name, each in sources.items())


def describe_teacher(lineage: Mapping[str, Any], with_url: bool = True) -> str:
    if not (teacher := lineage.get("teacher")) or not teacher["rows"]:
        return ""
    place = f" at {teacher['url']}" if teacher["url"] and with_url else ""
    return f"{teacher['rows']:,} rows, by {teacher['model']}{place}"


def _model(model: dict[str, str]) -> str:
    name, fingerprint = model["name"], model["fingerprint"]
    if len(fingerprint) == 40:  # a commit on the hub; a folder has a SHA-256
        return f"[{escape(name)}](https://huggingface.co/{quote(name)}/tree/{fingerprint}) at `{fingerprint}`"
    return escape(name) + ("" if fingerprint == name else f" at `{fingerprint}`")


def model_card(lineage: Mapping[str, Any], scores: Mapping[str, Any], template: str | None, adapter: bool) -> str:
    """`scores` is the summary of the evaluate stage, and `template` the prompt template that the model keeps."""
    model, base = lineage["model"], lineage["base_model"]
    acts = (lineage["settings"].get("environment") or {}).get("kind") == "gymnasium"
    usage = ACTIONS.format(**model) if acts else ADAPTER if adapter else WHOLE_MODEL
    header = {"library_name": "peft" if adapter else "transformers"}
    header["pipeline_tag"] = "robotics" if acts else "text-generation"
    header |= {"base_model": base["name"]} if len(base["fingerprint"]) == 40 else {}  # the hub takes only its own names
    paragraphs = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {escape(model['name'])}, version {model['version']}",
        escape(model["reason"]) + " It was rolled back later." * model["rolled_back"],
        *_scores(scores, "Episodes on unseen seeds" if acts else "Greedy answers"),
        "## Use",
        _quoted(usage, "python"),
        *_prompting(template),
        "## Origin",
        "\n".join(f"- {fact}" for fact in _card_facts(lineage)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _scores(scores: Mapping[str, Any], scored_on: str) -> Iterator[str]:
    if not scores:
        return
    rows = ["| Set | Metric | This model | Base model | Problems |", "|---|---|---|---|---|"]
    for name, scored in scores.items():
        if "base" not in scored["models"]:  # the champion's earlier rows
            continue
        final, base = scored["models"]["final"], scored["models"]["base"]
        cells = [
            escape(name),
            scored["metric"],
            score_with_interval(final),
            score_with_interval(base),
            final["problems"],
        ]
        rows.append(f"| {' | '.join(map(str, cells))} |")
    yield from ("## Scores", f"{scored_on}, in percent, with 95% intervals.", "\n".join(rows))


def _prompting(template: str | None) -> Iterator[str]:
    if template:
        yield (
            "It was trained on user messages of this form. Fill in the braces. Its chat template adds the text before "
            "the first brace and after the last, if you leave that out."
        )
        yield _quoted(template, "text")


def _card_facts(lineage: Mapping[str, Any]) -> Iterator[str]:
    base = lineage["base_model"]
    yield f"Base model: {escape(base['name'])} at `{base['fingerprint']}`. Its licence applies."
    for dataset in lineage["datasets"]:
        yield f"Dataset {escape(dataset['name'])} ({dataset['role']}): `{dataset['dvc_hash'] or dataset['revision']}`"
    if labelled := describe_teacher(lineage, with_url=False):
        yield f"Model-labelled: {escape(labelled)}. That model's terms may apply."
    yield f"SHA-256 of the whole model's weights: `{lineage['model']['weights_sha256']}`"
    yield f"nudgeflow {escape(lineage['nudgeflow_version'])}, MLflow run `{lineage['mlflow_run_id']}`"


def _quoted(text: str, language: str) -> str:
    fence = "``" + max(re.findall("`+", text), key=len, default="`") + "`" * ("`" in text)
    return f"{fence}{language}\n{text}\n{fence}"
