"""Decides, from the stored per-problem results, which model deserves the alias and which is tested further."""

from collections.abc import Mapping, Sequence
from typing import Any

from nudgeflow.config.task_record import TaskRecord
from nudgeflow.data.identity import known_ids
from nudgeflow.evaluation.forgetting import labels_missing
from nudgeflow.evaluation.scores import read_results
from nudgeflow.evaluation.sets import EARLIER_ROWS, HOLDOUT, NEW_ROWS
from nudgeflow.evaluation.succession import Contender, Ledger, Round, ScoredSets, Verdict, judge_round
from nudgeflow.evaluation.verdict import Changes, Decision, Status, describe_verdict, no_verdict
from nudgeflow.feedback.records import TRIALS
from nudgeflow.pipeline.baselines import CHAMPION, EXAM
from nudgeflow.pipeline.champion import REGISTRY_STATE
from nudgeflow.pipeline.context import Context
from nudgeflow.problem import Problem
from nudgeflow.system.files import read_json, write_json
from nudgeflow.tracking.registry_state import LEDGER
from nudgeflow.tracking.version_rows import ROWS, TRAINED_ON, VersionRows, gold_hashes, learnt_ratings, prepared_rows

ON_HOLD = "After a rollback, only a person promotes: `nudgeflow approve` does, and lets the gate promote again."


def run(context: Context) -> dict[str, Any]:
    settings, record = context.settings.gate, read_json(context.inputs["evaluate"].folder / EXAM)
    registry_state, models, scored = record[REGISTRY_STATE], record["models"], _scored_sets(context)
    rivals = {name: _rival(name, model) for name, model in models.items() if name != "final"}
    champion, candidate = rivals.pop(CHAMPION, Contender("base", "")), _candidate(context, record)
    ledger = Ledger.model_validate(record["ledger"])
    if record["obstacle"]:
        decision: Decision = no_verdict(record["obstacle"], _changes(record, candidate, champion))
        against, challengers = champion, []
    else:
        may_promote = not (settings.require_approval or registry_state["on_hold"])
        held = judge_round(settings, scored, ledger, champion, list(rivals.values()), candidate, may_promote)
        ledger, against, decision = (
            held.ledger,
            held.candidate.against,
            _describe(context, record, held, held.candidate),
        )
        challengers = [
            {"version": models[each.contender.name]["version"], **_describe(context, record, held, each)}
            for each in held.challengers
        ]
    seen = candidate.trained_on | against.trained_on
    for name, problems in scored.problems.items():
        if name != NEW_ROWS and (count := sum(problem.id in seen for problem in problems)):
            context.notes.append(
                f"The new model or the champion was trained on {count} problems of {name}, or on their twins. "
                "The reported scores include them, but the gate leaves them out."
            )
    golds = gold_hashes(prepared_rows(context.prepared))
    _own_rows(context, scored, decision, golds).write(context.output)
    if ledger.challenge:
        ledger = ledger.model_copy(update={"challenge": ledger.challenge.resting_on(golds, record["scoring"])})
    write_json(context.output / LEDGER, ledger.model_dump(mode="json"))
    result = {
        **decision,
        "seen_in_training": sum(problem.id in seen for problem in scored.problems[HOLDOUT]),
        "incumbent": against.name,
        "incumbent_version": models.get(against.name, {}).get("version"),
        "challengers": challengers,
    }
    has_obstacle = {"has_obstacle": bool(record["obstacle"])}
    write_json(
        context.output / "gate.json",
        {**result, **has_obstacle, REGISTRY_STATE: registry_state, "key": context.entry.key},
    )
    context.run.attach(context.output / "gate.json")
    return result


def _scored_sets(context: Context) -> ScoredSets:
    results = read_results(context.inputs["evaluate"].folder)
    problems = {}
    for name, by_model in results.items():
        rows = {problem.id: problem for problem in context.scored_set(name)}
        problems[name] = [rows[result["id"]] for result in next(iter(by_model.values()))]
    ratings = context.inputs.get("ratings")
    return ScoredSets(problems, results, read_json(ratings.folder / TRIALS) if ratings else {})


def _rival(name: str, model: Mapping[str, Any]) -> Contender:
    return Contender(name, model["model_digest"], set(model["seen"]), model["labels"], set(model["judged"]))


def _candidate(context: Context, record: Mapping[str, Any]) -> Contender:
    export, rolled_back, veto = context.inputs["export"], record[REGISTRY_STATE]["rolled_back"], None
    if export.result["weights_sha256"] in rolled_back:
        veto = "these same weights were rolled back"
    elif context.trained("start") and (start := context.inputs["start"].result)["weights_sha256"] in rolled_back:
        veto = f"it continues version {start['version']}, which was rolled back"
    task = TaskRecord.read(export.folder)
    assert task
    return Contender("final", export.manifest.digest(), set(record["models"]["final"]["seen"]), task.labels, veto=veto)


def _describe(context: Context, record: Mapping[str, Any], held: Round, verdict: Verdict) -> Decision:
    settings, contender, is_new = context.settings.gate, verdict.contender, verdict is held.candidate
    number = record["models"].get(verdict.against.name, {}).get("version")
    needs_person = settings.require_approval or record[REGISTRY_STATE]["on_hold"]
    passes = verdict.judgement.outcome == "better"
    status = Status(
        rival=f"the champion (version {number})" if number else "the base model",
        is_promoted=passes and not needs_person and (is_new or contender == held.winner),
        is_challenger=held.ledger.challenge is not None and held.ledger.challenge.model == contender.digest,
        is_awaiting=passes and needs_person,
        remark=ON_HOLD if passes and record[REGISTRY_STATE]["on_hold"] else "",
        is_agreement=context.inputs["evaluate"].result[HOLDOUT]["metric"] == "agreement",
    )
    changes = _changes(record if is_new else {}, contender, verdict.against, *verdict.classes)
    return describe_verdict(settings, verdict, changes, status, is_new)


def _changes(
    record: Mapping[str, Any],
    contender: Contender,
    against: Contender,
    won: Sequence[str] = (),
    lost: Sequence[str] = (),
) -> Changes:
    return {
        "new_labels": labels_missing(contender.labels, against.labels) if against.labels else [],
        "corrected_rows": record.get("corrected_rows", 0),
        "classes_won": list(won) if against.digest else [],
        "classes_lost": list(lost),
    }


def _own_rows(context: Context, scored: ScoredSets, decision: Decision, golds: dict[str, str]) -> VersionRows:
    """The new model's rows, with those of the versions that it continues."""
    trained_on = known_ids([*context.problems("train"), *context.problems("sft")])
    if start := context.trained("start"):
        trained_on.update(read_json(start / TRAINED_ON))
        golds = (read_json(start / ROWS)["golds"] or {}) | golds
    # If a person promotes a model that has forgotten the earlier rows, later models are not tested on them.
    kept = (HOLDOUT,) if decision["outcome"] == "worse" else (HOLDOUT, EARLIER_ROWS)
    judged: list[Problem] = [] if context.settings.gym else scored.rows(*kept)
    return VersionRows(trained_on, golds, judged, learnt_ratings(start, context.shipped_feedback))
