"""Decides, from the stored per-problem results, whether the export deserves the alias."""

from pathlib import Path
from typing import Any

from nudgeflow.evaluation.gate import HOLDOUT, Pair, decide
from nudgeflow.evaluation.scores import results_file, scores_by_id
from nudgeflow.files import read_json, read_json_lines, write_json
from nudgeflow.stages.context import Context


def run(context: Context) -> dict[str, Any]:
    evaluated, settings = context.pipeline.folder("evaluate"), context.settings.gate
    standing = read_json(evaluated / "standing.json")
    champion = standing["champion"]
    trained_on = {problem.id for split in ("train", "sft") for problem in context.problems(split)}
    write_json(context.output / "trained_on.json", sorted(trained_on))
    if champion:
        trained_on.update(context.registry.read(champion["run_id"], "trained_on.json"))
    incumbent = "champion" if champion else "base"
    withdrawn = context.pipeline.finished["export"].result["weights_sha256"] in standing["rolled_back"]
    decision = decide(
        settings,
        _pair(evaluated, HOLDOUT, incumbent),
        {name: _pair(evaluated, name, incumbent) for name in settings.guards},
        trained_on,
        f"the champion (version {champion['version']})" if champion else "the base model",
        veto="these same weights were rolled back" if withdrawn else None,
    )
    if seen := decision["seen_in_training"]:
        context.notes.append(f"The gate left out {seen} holdout problems that one of the two models was trained on.")
    write_json(context.output / "gate.json", {**decision, "standing": standing, "key": context.entry.key})
    context.run.attach(context.output / "gate.json")
    return {**decision, "incumbent_version": champion["version"] if champion else None}


def _pair(evaluated: Path, set_name: str, incumbent: str) -> Pair:
    def scores(model: str) -> dict[str, float]:
        path = results_file(evaluated, set_name, model)
        return scores_by_id(read_json_lines(path)) if path.exists() else {}

    return {"candidate": scores("final"), "incumbent": scores(incumbent)}
