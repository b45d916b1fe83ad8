"""Decides, from the stored per-problem results, whether the export deserves the alias."""

from typing import Any

from nudgeflow.data.questions import known_ids, seen_in_training
from nudgeflow.evaluation.gate import HOLDOUT, Pair, decide, pair_results
from nudgeflow.evaluation.scores import results_file
from nudgeflow.pipeline.context import Context
from nudgeflow.system.files import read_json, read_json_lines, write_json

TRAINED_ON = "trained_on.json"


def run(context: Context) -> dict[str, Any]:
    settings = context.settings.gate
    standing = read_json(context.inputs["evaluate"].folder / "standing.json")
    champion = standing["champion"]
    trained_on = _trained_on(context)
    write_json(context.output / TRAINED_ON, sorted(trained_on))
    if champion:
        trained_on.update(context.registry.read(champion["run_id"], TRAINED_ON))
    incumbent = "champion" if champion else "base"
    pairs = {name: _pair(context, name, incumbent) for name in context.inputs["evaluate"].result}
    for name in pairs:  # a problem may have been trained on under another system prompt
        trained_on |= seen_in_training(context.evaluation_set(name), trained_on)
    decision = decide(
        settings,
        pairs[HOLDOUT],
        {name: pairs[name] for name in settings.guards},
        trained_on,
        f"the champion (version {champion['version']})" if champion else "the base model",
        veto=_veto(context, standing["rolled_back"]),
    )
    for name, pair in pairs.items():
        if seen := len(trained_on.intersection(pair["candidate"])):
            context.notes.append(
                f"The new model or the champion was trained on {seen} problems of {name}. "
                "The reported scores include them, but the gate leaves them out."
            )
    write_json(context.output / "gate.json", {**decision, "standing": standing, "key": context.entry.key})
    context.run.attach(context.output / "gate.json")
    return {**decision, "incumbent_version": champion["version"] if champion else None}


def _trained_on(context: Context) -> set[str]:
    """The ids of the problems that the candidate or any of its ancestors was trained on."""
    own = known_ids([*context.problems("train"), *context.problems("sft")])
    start = context.trained("start")
    return own.union(read_json(start / TRAINED_ON) if start else ())


def _veto(context: Context, rolled_back: list[str]) -> str | None:
    inputs = context.inputs
    if inputs["export"].result["weights_sha256"] in rolled_back:
        return "these same weights were rolled back"
    if context.trained("start") and inputs["start"].result["weights_sha256"] in rolled_back:
        return f"it continues version {inputs['start'].result['version']}, which was rolled back"
    return None


def _pair(context: Context, set_name: str, incumbent: str) -> Pair:
    files = (results_file(context.inputs["evaluate"].folder, set_name, model) for model in ("final", incumbent))
    return pair_results(*map(read_json_lines, files))
