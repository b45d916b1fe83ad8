"""One run's round of the gate: the challengers on the new rows, then the new model on holdout.

A ledger carries the evidence and the error budget from one run to the next.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from statistics import fmean

from pydantic import BaseModel

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.evaluation.canary import LiveEvidence, Ratings
from nudgeflow.evaluation.forgetting import (
    ClassChanges,
    class_changes,
    labels_missing,
    object_to_lost_labels,
    object_to_lost_rows,
)
from nudgeflow.evaluation.gate import Evidence, Judgement, Pair, Trial, decide, error_share, pair_results
from nudgeflow.evaluation.scores import Result, scores_by_id
from nudgeflow.evaluation.sets import COMMONEST, EARLIER_ROWS, HOLDOUT, NEW_ROWS
from nudgeflow.feedback.records import trial_name
from nudgeflow.problem import Problem
from nudgeflow.rewards.labels import label_key
from nudgeflow.system.files import digest_value


class Challenge(BaseModel, frozen=True):
    model: str  # the digest of its files
    min_gain: float  # the margin that the evidence was gathered against
    evidence: Evidence
    counted: list[str] = []  # the rows and groups that it rests on
    basis: str = ""  # a hash of their golds, and of how they were scored
    has_had_extension: bool = False

    def resting_on(self, golds: Mapping[str, str], scoring: str) -> "Challenge":
        return self.model_copy(update={"basis": digest_value([scoring, list(map(golds.get, self.counted))])})

    def as_of(self, golds: Mapping[str, str], scoring: str) -> "Challenge":
        """Discards the evidence if one of its rows has been corrected or withdrawn, or is now scored differently."""
        if self.resting_on(golds, scoring) == self:
            return self
        return Challenge(model=self.model, min_gain=self.min_gain, evidence=Evidence(error=self.evidence.error))


class Ledger(BaseModel, frozen=True):
    champion: str = ""  # the digest of its files; empty for the base model
    attempts: int = 0  # the models that have tried to replace it
    challenge: Challenge | None = None


@dataclass(frozen=True)
class Contender:
    name: str  # in the results
    digest: str
    trained_on: Set[str] = frozenset()  # the scored rows that it was trained on, or near-duplicates of those
    labels: Mapping[str, int] = field(default_factory=dict)  # the training rows of each
    judged: Set[str] = frozenset()  # the rows of holdout that it was judged on
    veto: str | None = None


@dataclass(frozen=True)
class ScoredSets:
    """One run's problems, and each model's results on them."""

    problems: Mapping[str, Sequence[Problem]]  # by set
    results: Mapping[str, Mapping[str, Sequence[Result]]]  # by set, then by model
    trials: Mapping[str, Ratings] = field(default_factory=dict)  # the live ratings of each canary

    def pair(self, candidate: Contender, incumbent: Contender, *sets: str) -> Pair:
        return pair_results(self._answers(candidate.name, sets), self._answers(incumbent.name, sets))

    def scores(self, model: str, *sets: str) -> dict[str, float]:
        return scores_by_id(self._answers(model, sets))

    def rows(self, *sets: str) -> list[Problem]:
        return [problem for name in sets for problem in self.problems.get(name, ())]

    def _answers(self, model: str, sets: Sequence[str]) -> list[Result]:
        return [result for name in sets for result in self.results.get(name, {}).get(model, ())]


@dataclass(frozen=True)
class Verdict:
    contender: Contender
    against: Contender
    judgement: Judgement
    classes: ClassChanges
    challenge: Challenge


@dataclass(frozen=True)
class Round:
    challengers: list[Verdict]
    candidate: Verdict
    winner: Contender | None  # the challenger that takes the alias before the candidate is judged
    ledger: Ledger


def judge_round(
    settings: GateSettings,
    scored: ScoredSets,
    ledger: Ledger,
    champion: Contender,
    challengers: Sequence[Contender],
    candidate: Contender,
    may_promote: bool = True,
) -> Round:
    """Without `may_promote`, the champion stays whoever wins."""
    ledger = ledger if ledger.champion == champion.digest else Ledger(champion=champion.digest)
    attempts, verdicts = ledger.attempts, []
    for challenger in challengers:
        challenge = ledger.challenge
        if challenge is None or (challenge.model, challenge.min_gain) != (challenger.digest, settings.min_gain):
            challenge = _new_challenge(settings, challenger, attempts := attempts + 1)
        verdicts.append(_judge(settings, scored, challenger, champion, challenge, (HOLDOUT, NEW_ROWS)))
    challenge = _new_challenge(settings, candidate, attempts := attempts + 1)
    own = _judge(settings, scored, candidate, champion, challenge, (HOLDOUT,))
    passed = [each for each in (own, *verdicts) if each.judgement.outcome == "better" and may_promote]
    best = max(
        passed, key=lambda each: fmean(scored.scores(each.contender.name, HOLDOUT).values() or [0]), default=None
    )
    winner, contenders = None, [own, *verdicts]
    if best and best is not own:
        winner = champion = best.contender
        own = _judge(
            settings, scored, candidate, champion, _new_challenge(settings, candidate, attempts := 1), (HOLDOUT,)
        )
        contenders = [own]
    if may_promote and own.judgement.outcome == "better":
        return Round(verdicts, own, winner, Ledger(champion=candidate.digest))
    undecided = [each.challenge for each in contenders if each.judgement.outcome == "undecided"]
    undecided = [each for each in undecided if each.model != champion.digest]
    goes_on = _next_challenge(settings, scored, undecided, candidate)
    return Round(verdicts, own, winner, Ledger(champion=champion.digest, attempts=attempts, challenge=goes_on))


def _next_challenge(
    settings: GateSettings, scored: ScoredSets, undecided: Sequence[Challenge], candidate: Contender
) -> Challenge | None:
    """Of those that are ahead, the one that is nearest to passing. If none is, the newest."""
    if ahead := [each for each in undecided if each.evidence.is_ahead]:
        return max(ahead, key=lambda each: each.evidence.progress)
    # Ratings are read when a run starts. Where runs follow each other closely, a canary has then had next to none.
    for each in undecided if scored.trials else ():
        is_untried = each.model != candidate.digest and each.evidence.live.rows < settings.min_problems
        if is_untried and not each.has_had_extension:
            return each.model_copy(update={"has_had_extension": True})
    return next(iter(undecided), None)


def _new_challenge(settings: GateSettings, contender: Contender, attempt: int) -> Challenge:
    evidence = Evidence(error=error_share(settings.confidence, attempt))
    return Challenge(model=contender.digest, min_gain=settings.min_gain, evidence=evidence)


def _judge(
    settings: GateSettings,
    scored: ScoredSets,
    contender: Contender,
    champion: Contender,
    challenge: Challenge,
    sets: Sequence[str],
) -> Verdict:
    trained_on, counted = contender.trained_on | champion.trained_on, set(challenge.counted)
    rows = scored.rows(*sets)
    # A group counts once, so its later rows add no evidence.
    spent = {problem.id for problem in rows if not counted.isdisjoint((problem.id, problem.group))}
    classes, forgetting = _check_forgetting(settings, scored, contender, champion, trained_on)
    trial = Trial(
        rows=scored.pair(contender, champion, *sets),
        guards={name: scored.pair(contender, champion, name) for name in settings.guards},
        trained_on=trained_on | spent,
        groups={problem.id: problem.group for problem in rows if problem.group},
        commonest=scored.scores(COMMONEST, *sets),
        veto=contender.veto or forgetting,
        live=LiveEvidence.of(scored.trials.get(trial_name(champion.digest, contender.digest), ()), settings.min_gain),
    )
    judgement = decide(settings, trial, challenge.evidence)
    counted.update(key for problem in rows for key in (problem.id, problem.group) if key)
    challenge = challenge.model_copy(update={"evidence": judgement.evidence, "counted": sorted(counted)})
    return Verdict(contender, champion, judgement, classes, challenge)


def _check_forgetting(
    settings: GateSettings, scored: ScoredSets, contender: Contender, champion: Contender, trained_on: Set[str]
) -> tuple[ClassChanges, str | None]:
    retired = set(map(label_key, settings.retired_labels))

    def usable(*sets: str) -> list[Problem]:
        """One row of each group and class, as near-duplicates are right or wrong together."""
        rows = [
            each for each in scored.rows(*sets) if each.id not in trained_on and label_key(each.label) not in retired
        ]
        return list({(each.group or each.id, each.label): each for each in rows}.values())

    ours, theirs = (scored.scores(each.name, HOLDOUT, EARLIER_ROWS) for each in (contender, champion))
    holdout, earlier = usable(HOLDOUT), usable(EARLIER_ROWS)
    classes = class_changes(usable(HOLDOUT, EARLIER_ROWS) if earlier else holdout, ours, theirs)
    if not champion.digest:  # the base model has learnt nothing that could be forgotten
        return classes, None
    missing = labels_missing(champion.labels, [*contender.labels, *settings.retired_labels])
    classes = classes._replace(lost=sorted({*classes.lost, *missing}))
    judged = [*(each for each in holdout if each.id in champion.judged), *earlier]
    objection = object_to_lost_labels(missing, classes.lost)
    if earlier or len(judged) < len(holdout):  # otherwise this is the comparison on holdout
        objection = objection or object_to_lost_rows(judged, ours, theirs, settings.confidence, bool(earlier))
    return classes, objection
