"""Keeps related rows in one split: twins, which differ only in a reference number or an opening, and groups.

A twin key is the id that the shared text has as a prompt of its own, so a row without either keeps its id and split.
Reference numbers and stock openings are known from the row alone, and that key decides the split. Any other opening is
known only by the rest being rare in the data. That may change as rows are added, so such a key moves no row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nudgeflow.config.data import DataSettings
from nudgeflow.config.loading import suggest
from nudgeflow.data.corpus import DIGIT, Corpus, word_pairs
from nudgeflow.data.identity import digest, gold_key, problem_id, question_id, sentences
from nudgeflow.data.ingest import IngestedRow, read_entries
from nudgeflow.data.layouts.golds import label_text
from nudgeflow.data.overlap import FEW_ROWS, MANY_ROWS, MIN_RARE_PAIRS
from nudgeflow.data.records import column_name
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem

MIN_WORDS = 6  # a shorter text recurs by chance, as in "invoice order 12345"
MAX_OPENING_WORDS, MAX_OPENINGS = 10, 2  # a subject line may come before the opening
MIN_WORDS_AFTER_OPENING = 8

_STOCK_OPENING = r"""
    (?:hi|hello|hey|greetings|good\ (?:morning|afternoon|evening|day))(?:\ (?:there|again|all|team|support))?
    | dear\ (?:team|support|sir|madam|sir\ or\ madam|customer\ (?:service|support))
    | (?:is\ there\ )?any\ (?:news|updates?|progress|word|answer|reply)(?:\ (?:on|about)\ (?:this|it))?(?:\ yet)?
    | (?:just\ )?(?:following\ up|checking\ in|chasing)(?:(?:\ on)?\ this)?(?:\ again)? | follow[-\ ]?up
    | (?:a\ )?(?:(?:friendly|gentle|kind)\ )?reminder | (?:second|third|2nd|3rd)\ (?:request|attempt|time)
    | still\ (?:waiting|no\ (?:answer|reply|response|news)) | (?:asking|trying|me|once)\ again
    | resending(?:\ this)? | bump | re | fwd?
"""
STOCK_OPENINGS = re.compile(
    rf"^(?:[ \t]*(?:{_STOCK_OPENING})(?:[ \t]*[,.:;!?]+|[ \t]+-\s|[ \t]*$))+", re.I | re.M | re.X
)

_MARK = r"(?:\ (?:number|no\.?|nr\.?|id|code))"
_THING = r"(?:order|invoice|ticket|case|booking|tracking|transaction|account|customer|confirmation|claim|parcel)"
_LINK = r"(?:\ is)?[\ :\#]{0,3}"
_CODE = r"(?:[a-z]{1,5}-?)?\d[a-z\d]{0,30}(?:-[a-z]{0,5}\d[a-z\d]{0,30}){0,6}"
_WHOLE = r"(?![\w%]|[.,:/]\d)"  # and not the start of an amount, a time or a date
REFERENCE = re.compile(
    rf"""
    (?P<bracket>[(\[])?(?<![\w\#$€£-])(?:
        (?:(?:my|our|your|the)\ )?(?:{_THING}\ )?ref(?:erence|\.)?{_MARK}?{_LINK}(?P<labelled>{_CODE})
        | (?P<thing>(?:(?:my|our|your|the)\ )?{_THING})
          (?:{_MARK}{_LINK}|\ ?\#\ ?|{_LINK}(?=[a-z-]{{0,6}}\d{{4}}))(?P<named>{_CODE})
        | (?P<alone>\#\d{{4,}}|(?-i:[A-Z]{{2,5}})-\d{{5,}}|(?:^|(?<=[.!?]\ ))\d{{5,}}(?=[.:]?[\ \t]*$))
    ){_WHOLE}(?(bracket)[)\]])""",
    re.I | re.M | re.X,
)
CLAUSE_START, CLAUSE_END = re.compile(r"(?:^|[.,:;!?\n])\s*\Z"), re.compile(r"[ \t]*(?:[.,:;!?\n]|\Z)")
SENTENCE_END = re.compile(r"[.!?:]+\s+|\n\s*|[\u3002\uff1f\uff01]")
WORD = re.compile(r"[^\W\d_]+")

TEMPLATE_SHARE = 0.02  # of all rows. A text that more of them end with is a template


def twin_text(problem: Problem, question: str) -> str:
    """What the row has in common with its twins. That is the question itself if too little would be left."""
    if problem.kind == "code":
        return question
    text = question
    if _is_prose(problem) and DIGIT.search(text):
        text = REFERENCE.sub(lambda found: _without_reference(found, problem.gold_text), text)
    text = STOCK_OPENINGS.sub(" ", text)
    return text if text == question or _word_count(text) >= MIN_WORDS else question


def after_openings(problem: Problem, text: str) -> Iterator[str]:
    """The text without its first short sentence, and without its second. These may only be an opening."""
    start = found = 0
    for end in SENTENCE_END.finditer(text) if _is_prose(problem) else ():
        opening, start = text[start : end.start()], end.end()
        if DIGIT.search(opening) or (words := _word_count(opening)) > MAX_OPENING_WORDS:
            return
        if words:
            if found == MAX_OPENINGS or _word_count(text[start:]) < max(MIN_WORDS_AFTER_OPENING, words):
                return
            found += 1
            yield text[start:]


def _is_prose(problem: Problem) -> bool:
    """In maths, code and exam questions, every number and sentence is content."""
    return problem.kind in ("general", "dialogue") and not problem.lettered


def _without_reference(found: re.Match[str], gold: str) -> str:
    number = (found["labelled"] or found["named"] or found["alone"]).lstrip("#")
    if len(number) > 2 and number.casefold() in gold.casefold():  # the task is to find it
        return found[0]
    before = found.string[max(found.start() - 8, 0) : found.start()]
    is_clause = CLAUSE_START.search(before) and CLAUSE_END.match(found.string, found.end())
    # "Order 123." says nothing else, but "my order 123 is late" is about an order.
    return " " if is_clause or found["bracket"] else f"{found['thing'] or ''} "


def _word_count(text: str) -> int:
    return len(WORD.findall(text if text.isascii() else " ".join(sentences(text))))


class _Keys(NamedTuple):
    split_key: str  # of the text without references and stock openings, if it has any
    endings: tuple[str, ...]  # of what follows each sentence that may be an opening


class Twins:
    """The twin keys of every dataset's rows."""

    def __init__(self, corpora: Mapping[str, Corpus]) -> None:
        self._corpora = corpora
        self._keys: dict[tuple[str, str], _Keys] = {}
        for corpus, problem in self._rows():
            question = corpus.questions.text(problem)
            text = twin_text(problem, question)
            endings = tuple(map(problem_id, after_openings(problem, text)))
            if text != question or endings:
                self._keys[problem.dataset, problem.id] = _Keys(problem_id(text) if text != question else "", endings)
        self._questions = Counter[str]()  # by key, how many have it
        self._stock_endings = self._find_stock_endings() if self._keys else set()

    def split_key(self, dataset: str, row_id: str) -> str:
        return keys.split_key if (keys := self._keys.get((dataset, row_id))) else ""

    def keys(self, problem: Problem) -> list[str]:
        """The key of the shortest text comes last."""
        if (keys := self._keys.get((problem.dataset, problem.id))) is None:
            return []
        return [
            key for key in (keys.split_key, *(key for key in keys.endings if key not in self._stock_endings)) if key
        ]

    def shared_key(self, problem: Problem, question_id: str) -> str:
        """The key that its twins have too. Empty if it has no twin."""
        if not self._keys:
            return ""
        return next((key for key in reversed([question_id, *self.keys(problem)]) if self._questions[key] > 1), "")

    def _rows(self) -> Iterator[tuple[Corpus, Problem]]:
        return ((corpus, problem) for corpus in self._corpora.values() for problem in corpus.problems())

    def _find_stock_endings(self) -> set[str]:
        """The endings that make no twins, as their rows' golds differ or their wording is common. Counts the keys."""
        endings = {key for keys in self._keys.values() for key in keys.endings}
        wanted = endings | {keys.split_key for keys in self._keys.values()}
        whole, ending = defaultdict(set), defaultdict(set)
        golds: dict[str, set[str]] = defaultdict(set)
        for corpus, problem in self._rows():
            keys = self._keys.get((problem.dataset, problem.id), _Keys("", ()))
            question = next(iter(corpus.questions.aliases(problem.id)), problem.id)
            if (own := keys.split_key or question) in wanted:
                whole[own].add(question)
            for key in keys.endings:
                ending[key].add(question)
            for key in endings.intersection((own, *keys.endings)):
                golds[key].add(gold_key(problem.gold_text))
        rows = sum(corpus.rows for corpus in self._corpora.values())
        most = max(FEW_ROWS, min(MANY_ROWS, rows * TEMPLATE_SHARE))
        sizes = {key: len(questions | whole.get(key, set())) for key, questions in ending.items()}
        stock = {key for key, size in sizes.items() if size > most or len(golds[key]) > 1}
        stock |= self._commonly_worded({key: size for key, size in sizes.items() if size > 1 and key not in stock})
        self._questions.update(
            {key: len(questions) for key, questions in whole.items() if key in stock or key not in sizes}
        )
        self._questions.update({key: size for key, size in sizes.items() if key not in stock})
        return stock

    def _commonly_worded(self, sizes: Mapping[str, int]) -> set[str]:
        """Those of these endings that have too few word pairs of their own, as a filled template has."""
        common = set()
        for corpus in self._corpora.values() if sizes else ():
            texts = self._endings_in(corpus, sizes)
            while batch := dict(islice(texts, 5000)):
                pairs = word_pairs([corpus.wording(Problem("", text)) for text in batch.values()])
                for row, key in enumerate(batch):
                    rows_with = corpus.rows_with_pair[pairs.indices[pairs.indptr[row] : pairs.indptr[row + 1]]]
                    if ((rows_with > 0) & (rows_with <= max(sizes[key], FEW_ROWS))).sum() < MIN_RARE_PAIRS:
                        common.add(key)
        return common

    def _endings_in(self, corpus: Corpus, wanted: Mapping[str, int]) -> Iterator[tuple[str, str]]:
        for problem in corpus.problems():
            keys = self._keys.get((problem.dataset, problem.id))
            if keys and any(key in wanted for key in keys.endings):
                texts = after_openings(problem, twin_text(problem, corpus.questions.text(problem)))
                yield from (pair for pair in zip(keys.endings, texts, strict=True) if pair[0] in wanted)


def group_keys(entries: Iterable[IngestedRow], group_by: str, name: str, is_required: bool) -> dict[str, str]:
    """By row id, empty where the cell is. A prompt's first row decides, so a repeat or a correction moves nothing."""
    column, keys = column_name(group_by), dict[str, str]()
    columns_by_file: dict[str, dict[str, None]] = {}
    for problem, _, place, _, _ in entries:
        if problem.id not in keys:
            cells = problem.cells | problem.columns
            columns_by_file.setdefault(place.rpartition(", ")[0], {}).update(dict.fromkeys(cells))
            value = "" if cells.get(column) is None else gold_key(label_text(cells[column]))
            keys[problem.id] = value and digest(f"group\n{value}")
    for file, columns in columns_by_file.items() if is_required else ():
        if column not in columns:
            raise InputError(
                f"`data.group_by` names {group_by!r}, but {file} of the dataset {name!r} has no such column. "
                f"Add it, empty where it is not known, or change the setting. {suggest(column, columns)}"
            )
    if is_required and keys and not any(keys.values()):
        raise InputError(f"`data.group_by` names {group_by!r}, which is empty in all of {name!r}. Name another column.")
    return keys


class Relatives:
    """Rows are relatives if they are twins, or have the same value in the `data.group_by` column."""

    def __init__(self, settings: DataSettings, ingested: Path, corpora: Mapping[str, Corpus]) -> None:
        self._corpora, self._twins = corpora, Twins(corpora)
        # A benchmark is not split, and may well have the same customers.
        self._groups = {
            name: group_keys(read_entries(ingested, name), settings.group_by, name, name in settings.train_names)
            for name in settings.names
            if settings.group_by and name not in settings.benchmarks
        }
        self._group_sizes = Counter(key for keys in self._groups.values() for key in keys.values() if key)

    def split_key(self, dataset: str, row_id: str) -> str:
        """The hash that decides the row's split."""
        twin_key = self._twins.split_key(dataset, row_id)
        return self._group(dataset, row_id) or self._corpora[dataset].questions.split_key(twin_key or row_id)

    def keys(self, problem: Problem) -> list[str]:
        """The keys that a relative would have too, besides the id of the question."""
        group = self._group(problem.dataset, problem.id)
        return [*self._twins.keys(problem), *([group] if group else [])]

    def with_aliases(self, problem: Problem) -> Problem:
        """With its `aliases` and its `group`. The same object if it has neither."""
        aliases = self._corpora[problem.dataset].aliases(problem)
        if keys := self.keys(problem):
            aliases = list(dict.fromkeys([*(aliases or [problem.id]), *keys]))
        group = self._group(problem.dataset, problem.id)
        if self._group_sizes[group] < 2:
            group = self._twins.shared_key(problem, aliases[0] if aliases else problem.id)
        return replace(problem, aliases=aliases, group=group) if aliases or group else problem

    def _group(self, dataset: str, row_id: str) -> str:
        return self._groups[dataset].get(row_id, "") if dataset in self._groups else ""


class RelativesOfSet:
    """Finds the relatives of an evaluation set's rows that were placed elsewhere, or are in another dataset."""

    def __init__(self, problems: Sequence[Problem], relatives: Relatives) -> None:
        self._relatives = relatives
        self._by_key = {key: problem for problem in problems for key in relatives.keys(problem)}
        self._by_question = {question_id(problem): problem for problem in problems}

    def matches(self, problems: Sequence[Problem]) -> dict[int, Problem]:
        """For each of the problems that has a relative here, by its index, that relative."""
        found = {}
        for row, problem in enumerate(problems):
            match = self._by_key.get(question_id(problem))
            for key in self._relatives.keys(problem):
                match = match or self._by_key.get(key) or self._by_question.get(key)
            if match:
                found[row] = match
        return found
