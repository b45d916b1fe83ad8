"""The registered versions that a new model is scored beside, and the evaluation sets that their history adds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from nudgeflow.config.pipeline import SAMPLE_DATASET
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.data.asking import CannotAskError, ask_as
from nudgeflow.data.identity import known_ids, seen_in_training
from nudgeflow.errors import InputError
from nudgeflow.evaluation.evaluator import Evaluator, SavedModel
from nudgeflow.evaluation.sets import EARLIER_ROWS, HOLDOUT, NEW_ROWS, in_fixed_order, unmet_rows
from nudgeflow.evaluation.succession import Ledger
from nudgeflow.pipeline.champion import REGISTRY_STATE
from nudgeflow.pipeline.context import Context
from nudgeflow.problem import Problem
from nudgeflow.rewards.metric import is_agreement
from nudgeflow.system.files import digest_value, read_json
from nudgeflow.tracking.registry_state import LEDGER, Entry, RegistryState
from nudgeflow.tracking.version_rows import TRAINED_ON, VersionRows, gold_hashes, learnt_ratings, rated_prompts

EXAM = "exam.json"
CHAMPION = "champion"
MOST_NEW_ROWS = 2000  # for a challenger. Any more wait for the next run
MOST_REVIEWED_ROWS = 500  # with no challenger, the champion answers new rows only for the report


@dataclass(frozen=True)
class _Baseline:
    name: str
    entry: Entry
    folder: Path
    task: TaskRecord
    rows: VersionRows
    own_ids: Mapping[str, str]  # each present row's id under its prompt template
    unasked: set[str]  # the rows whose cells for that template are empty

    def seen(self, rows: Sequence[Problem], everything: Sequence[Problem]) -> set[str]:
        """The rows that cannot test it: its training rows, their near-duplicates, and those it cannot be asked."""
        trained_on = self.rows.seen
        direct = [row for row in everything if self.own_ids.get(row.id, row.id) in trained_on]
        return seen_in_training(rows, trained_on | known_ids(direct)) | self.unasked

    def met(self) -> set[str]:
        """The present ids of the rows that the data had when it was trained."""
        then = self.rows.seen.union(self.rows.golds or ())
        return then | self.unasked | {row for row, own in self.own_ids.items() if own in then}


class Baselines:
    """The champion and its challengers. If `obstacle` says why the comparison would be unfair, none is scored."""

    def __init__(
        self, context: Context, evaluator: Evaluator, sets: Mapping[str, Sequence[Problem]], downloads: ExitStack
    ) -> None:
        self._context, self._evaluator, self._downloads = context, evaluator, downloads
        self._registry_state: RegistryState = context.key_inputs[REGISTRY_STATE]
        self._task, self._holdout = TaskRecord.of(context.settings), sets[HOLDOUT]
        self._trained = [*context.problems("train"), *context.problems("sft")]
        self._outside_holdout = list({row.id: row for row in (*sets["validation"], *self._trained)}.values())
        self._present, self._sets = [*self._outside_holdout, *self._holdout], sets
        self._golds = gold_hashes([*sets["validation"], *self._trained, *self._holdout])
        by_teacher = {row.id for row in self._present if row.model_labelled}  # another teacher is no broken file
        self._real_golds = {row: gold for row, gold in self._golds.items() if row not in by_teacher}
        self._asked = [*self._outside_holdout, *(row for name in sets if name != "validation" for row in sets[name])]
        run_id = self._registry_state["ledger_run"]
        self._ledger = Ledger.model_validate(context.registry.read(run_id, LEDGER)) if run_id else Ledger()
        if challenge := self._ledger.challenge:
            self._ledger = self._ledger.model_copy(update={"challenge": challenge.as_of(self._golds, self._scoring)})
        self.obstacle: str | None = None
        self._champion = self._fetch_champion()
        self._challengers = [] if self.obstacle else list(self._fetch_challengers())
        found = {} if context.settings.gym else {EARLIER_ROWS: self._earlier_rows(), NEW_ROWS: self._new_rows()}
        self.sets = {name: rows for name, rows in found.items() if rows}

    @property
    def incumbent(self) -> str:
        return CHAMPION if self._champion else "base"

    @property
    def challengers(self) -> list[str]:
        return [each.name for each in self._challengers]

    @property
    def saved_models(self) -> list[SavedModel]:
        def saved_model(baseline: _Baseline) -> SavedModel:
            return SavedModel(baseline.name, baseline.entry["model_digest"], lambda: baseline.folder, exported=True)

        return list(map(saved_model, self._all))

    def needs(self, model: str, set_name: str) -> bool:
        """Whether the model answers the set, where the model is a challenger or the set is one of `self.sets`."""
        if model in self.challengers:
            return set_name != "validation"
        return model == self.incumbent or (model, set_name) == ("final", EARLIER_ROWS)

    def record(self, scored: Mapping[str, Sequence[Problem]]) -> dict[str, Any]:
        """All that the gate needs to know of the registry."""
        rows, champion = list(chain.from_iterable(scored.values())), self._champion
        start = self._context.trained("start")
        own = known_ids(self._trained).union(read_json(start / TRAINED_ON) if start else ())
        own |= rated_prompts(learnt_ratings(start, self._context.shipped_feedback))
        own |= known_ids(row for row in self._present if row.id in own)
        models: dict[str, Any] = {"final": {"seen": sorted(seen_in_training(rows, own))}}
        for baseline in self._all:
            seen, labels = sorted(baseline.seen(rows, [*self._asked, *rows])), self._labels_to_keep(baseline)
            ids = {row.id for row in baseline.rows.judged}
            judged = [row.id for row in scored[HOLDOUT] if baseline.own_ids.get(row.id, row.id) in ids]
            models[baseline.name] = {**baseline.entry, "seen": seen, "labels": labels, "judged": judged}
        corrected = champion.rows.corrected(self._real_golds) if champion else set()
        return {
            REGISTRY_STATE: self._registry_state,
            "ledger": self._ledger.model_dump(mode="json"),
            "scoring": self._scoring,
            "models": models,
            "obstacle": self.obstacle or self._object_to_corrections(corrected),
            "corrected_rows": len(corrected),
        }

    @property
    def _scoring(self) -> str:
        key_inputs, evaluation = self._context.key_inputs, self._context.settings.evaluation
        graders = [key_inputs["settings"]["evaluation_rewards"], key_inputs["plugins"], key_inputs.get("databases")]
        return digest_value([*graders, evaluation.pass_mark, evaluation.truncated])

    @property
    def _all(self) -> list[_Baseline]:
        return [*filter(None, [self._champion]), *self._challengers]

    def _fetch_champion(self) -> _Baseline | None:
        try:
            return self._fetch(CHAMPION, entry) if (entry := self._registry_state["champion"]) else None
        except CannotAskError as error:
            self.obstacle = str(error)
            return None

    def _fetch_challengers(self) -> Iterator[_Baseline]:
        for entry in self._registry_state["challengers"]:
            try:
                if entry["model_digest"] != self._context.inputs["export"].manifest.digest():
                    yield self._fetch(f"version {entry['version']}", entry)
            except InputError as error:  # a challenger must not hold up the new model
                self._context.notes.append(f"Version {entry['version']} can no longer challenge: {error}")

    def _fetch(self, name: str, entry: Entry) -> _Baseline:
        registry = self._context.registry
        folder = self._downloads.enter_context(registry.weights(entry["version"]))
        task = TaskRecord.read(folder)
        assert task
        self._evaluator.environment_for(task)
        own: dict[str, Problem] = {}
        for rows in (*self._sets.values(), self._present):  # each set by itself, as it must be able to answer each
            own |= ask_as(task, rows, self._task, self._context.settings.data)
        ids = {row: its.id for row, its in own.items() if row != its.id}
        unasked = {row.id for row in self._asked} - own.keys()
        return _Baseline(name, entry, folder, task, VersionRows.fetch(registry, entry["run_id"]), ids, unasked)

    def _earlier_rows(self) -> list[Problem]:
        """The rows that the champion was judged on, and that the data no longer has."""
        if (champion := self._champion) is None:
            return []
        settings, present = self._context.settings, {row.id for row in self._asked} | set(champion.own_ids.values())
        judged = self._with_real_golds(champion.rows.judged)
        gone = [row for row in judged if row.id not in present and not self._is_dropped_sample(row.dataset)]
        rows = []
        for row in gone:
            with suppress(CannotAskError):
                asked = ask_as(self._task, [row], champion.task, settings.data)[row.id]
                ask_as(champion.task, [asked], self._task, settings.data)
                rows.append(asked)
        if unasked := len(gone) - len(rows):
            self._context.notes.append(
                f"{unasked:,} rows that the champion was judged on lack a column of the prompt, and are left out."
            )
        return rows

    def _new_rows(self) -> list[Problem]:
        """The rows outside holdout that were added after these versions were trained."""
        tested = self._challengers or [each for each in self._all if each.rows.golds]
        if not tested:
            return []
        met = set().union(*(each.met() for each in self._all))
        challenge = self._ledger.challenge
        met.update(challenge.counted if challenge and self._challengers else ())
        most = MOST_NEW_ROWS if self._challengers else MOST_REVIEWED_ROWS
        return in_fixed_order(unmet_rows(self._with_real_golds(self._outside_holdout), met))[:most]

    def _with_real_golds(self, rows: Sequence[Problem]) -> Sequence[Problem]:
        """What a teacher wrote counts as evidence only where holdout has its golds too."""
        if is_agreement(self._holdout):
            return rows
        return [_as_given(row) for row in rows if row.model_labelled != "gold"]

    def _is_dropped_sample(self, dataset: str) -> bool:
        """Replacing the generated sample with real data does not count as forgetting."""
        return dataset == SAMPLE_DATASET and dataset not in self._context.settings.data.names

    def _labels_to_keep(self, baseline: _Baseline) -> Mapping[str, int]:
        is_sample = bool(baseline.task.roles) and all(map(self._is_dropped_sample, baseline.task.roles))
        # An earlier format took the letters of options for labels.
        are_letters = baseline.task.columns is None and any(row.lettered for row in self._holdout)
        return {} if is_sample or are_letters else baseline.task.labels

    def _object_to_corrections(self, corrected: set[str]) -> str | None:
        """If most golds have changed, the newest file is probably broken, and would misjudge the champion."""
        shared = self._real_golds.keys() & (self._champion.rows.golds or {} if self._champion else {})
        if 2 * len(corrected) <= len(shared):
            return None
        return (
            f"{len(corrected):,} of the {len(shared):,} rows that it knows have another gold now. "
            "Check the newest file with `nudgeflow data diff`"
        )


def _as_given(row: Problem) -> Problem:
    """Without a teacher's solution, which a rubric would take for the reference."""
    return replace(row, solution=None, model_labelled="") if row.model_labelled else row
