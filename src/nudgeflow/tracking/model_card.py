"""The README.md of an exported model: what it is, what it scored, and how to prompt it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from nudgeflow.report.formats import score_with_interval
from nudgeflow.report.markdown import escape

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
        "\n".join(f"- {fact}" for fact in _facts(lineage)),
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


def _facts(lineage: Mapping[str, Any]) -> Iterator[str]:
    base = lineage["base_model"]
    yield f"Base model: {escape(base['name'])} at `{base['fingerprint']}`. Its licence applies."
    for dataset in lineage["datasets"]:
        yield f"Dataset {escape(dataset['name'])} ({dataset['role']}): `{dataset['dvc_hash'] or dataset['revision']}`"
    yield f"SHA-256 of the whole model's weights: `{lineage['model']['weights_sha256']}`"
    yield f"nudgeflow {escape(lineage['nudgeflow_version'])}, MLflow run `{lineage['mlflow_run_id']}`"


def _quoted(text: str, language: str) -> str:
    fence = "``" + max(re.findall("`+", text), key=len, default="`") + "`" * ("`" in text)
    return f"{fence}{language}\n{text}\n{fence}"
