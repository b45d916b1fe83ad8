"""Row ids: when two prompts or golds are the same, and which part of a prompt decides its split."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from fractions import Fraction
from functools import lru_cache

from nudgeflow.problem import Message, Problem

# Prose punctuation is left out. Marks that change a sum stay: operators, 0.5, 5!, 3:4, f'(x).
TOKEN = re.compile(
    r"""[^\W\d_]+
    | \d+(?:[.:]\d+|,\d{3}(?!\d))*!*
    | (?<!\w)\.\d+
    | [^\s.,;:!?'"`$\-\u2018\u2019\u201c\u201d\u2026\u200b\ufeff]
    | (?<![^\W\d_]{2})- | -(?![^\W\d_]{2})
    | (?<=\))! | (?<=\b[a-z])! | '+(?=\()""",
    re.VERBOSE,
)
PLAIN_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3}){1,20}|\d{1,60})(?:\.\d{1,60})?|[-+]?\d{1,60}/[1-9]\d{0,60}")
DECIMAL_COMMA = re.compile(r"^-?(?:0,\d+|\d[\d.]*,(?:\d\d?|\d{4,}))$")
LATEX_STYLE = re.compile(r"\\left|\\right|\\[!,;]|[\s$]|(?<=\\)[dt](?=frac)")

BREAK = re.compile(
    r"""[\n"`\u201c\u201d\u00ab\u00bb\u300c\u300d]
    | [.?;]\s | (?<=!)\s | :\s | (?<!\d):
    | [\u3002\uff1f\uff01\uff1a\uff1b\u0964\u061f]
    | </?[A-Za-z_]+> | \[/?[A-Z]{3,}\] | \*\*(?!\s*\d)""",
    re.VERBOSE,
)
HEADING = re.compile(r"(?:\# ?)*(?:(?:problem|question|exercise|q) (?:\# )?\d+)?")
# Thai, Lao, Burmese, Khmer, kana and Chinese put no spaces between words, so each character counts as one.
UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")

# By the id of a prompt without its system messages, the ids that it was split under. The first decides its split.
KeptSplits = Mapping[str, Sequence[str]]

MIN_DOCUMENTS = 4


def normalise(text: str) -> str:
    """The words, numbers and symbols of a text with a space between each, without its case and punctuation."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\u2212", "-").replace("\u2013", "-")
    return " ".join(filter(None, map(_normalise_word, text.casefold().split())))


@lru_cache(maxsize=2**17)  # words recur, and a look-up is several times quicker than the pattern
def _normalise_word(word: str) -> str:
    return " ".join(TOKEN.findall(word))


def prompt_text(prompt: str | list[Message]) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)


def problem_id(prompt: str | list[Message]) -> str:
    text = prompt_text(prompt)
    return digest(normalise(text) or text)


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def plain_number(answer: str | None) -> Fraction | None:
    return Fraction(answer.replace(",", "")) if answer and PLAIN_NUMBER.fullmatch(answer) else None


def gold_key(answer: str) -> str:
    """Equal for `025`, `25` and `25.0`, and for LaTeX that differs only in style."""
    if answer.isascii() and answer.isdigit():
        return answer.lstrip("0") or "0"
    number = plain_number(answer)
    return LATEX_STYLE.sub("", answer).casefold() if number is None else str(number)


def sentences(text: str) -> list[str]:
    """Its sentences, lines, quotations and labels such as `Question:`, each normalised."""
    return list(filter(None, map(_normalise, BREAK.split(text))))


@lru_cache(maxsize=2**15)  # a template's sentences recur
def _normalise(sentence: str) -> str:
    if not sentence.isascii():
        sentence = UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", sentence).replace("\u3001", " "))
    words = normalise(sentence)
    return "" if HEADING.fullmatch(words) else words


class Questions:
    """A row's question is its prompt without the system messages, unless those hold the content.

    They do where one request, such as "Summarise this", comes with many of them: more than the square root of the
    number of rows, which no question reaches when many questions are each asked under several system prompts.
    """

    def __init__(self, read: Callable[[], Iterable[Problem]], kept: KeptSplits | None = None) -> None:
        self._kept = kept or {}
        rows, self._bare_ids = 0, dict[str, str]()
        for problem in read():
            rows += 1
            if system_text(problem):
                self._bare_ids[problem.id] = bare_id(problem)
        systems = Counter(self._bare_ids.values())
        requests = {key: count for key, count in systems.items() if count >= MIN_DOCUMENTS and count**2 > rows}
        self._boilerplate = self._shared_sentences(read(), requests) if requests else {}
        self._document_ids = {
            problem.id: problem_id(self.text(problem))
            for problem in (read() if requests else ())
            if self._bare_ids.get(problem.id) in requests
        }

    def text(self, problem: Problem) -> str:
        boilerplate = self._boilerplate.get(self._bare_ids.get(problem.id, ""))
        if boilerplate is None:
            return without_system(problem)
        document = [sentence for sentence in sentences(system_text(problem)) if sentence not in boilerplate]
        return "\n".join([*document, without_system(problem)])

    def split_key(self, key: str) -> str:
        """The hash that decides the split of the row with this id."""
        bare = self._bare_ids.get(key, key)
        kept = self._kept.get(bare, ())
        if key in self._document_ids:
            return key if key in kept else self._document_ids[key]
        return kept[0] if kept else bare

    def aliases(self, key: str) -> list[str]:
        """The other ids that the row's question has, or has had."""
        bare = self._bare_ids.get(key, key)
        found = [self._document_ids[key]] if key in self._document_ids else [bare, *self._kept.get(bare, ())]
        return [] if found == [key] else list(dict.fromkeys(found))

    def _shared_sentences(self, problems: Iterable[Problem], requests: Mapping[str, int]) -> dict[str, set[str]]:
        """For each request, what most of its system messages say: the system prompt proper, around the content."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for problem in problems:
            if (bare := self._bare_ids.get(problem.id, "")) in requests:
                counts[bare].update(set(sentences(system_text(problem))))
        return {
            bare: {sentence for sentence, count in counts[bare].items() if count > 0.9 * rows}
            for bare, rows in requests.items()
        }


def system_text(problem: Problem) -> str:
    return "".join(message["content"] + "\n" for message in problem.messages if message["role"] == "system")


def without_system(problem: Problem) -> str:
    return prompt_text([message for message in problem.messages if message["role"] != "system"])


def bare_id(problem: Problem) -> str:
    """The id that the problem would have with no system prompt."""
    return problem.id if isinstance(problem.prompt, str) else problem_id(without_system(problem))


def question_id(problem: Problem) -> str:
    """Equal for prepared problems that differ only in their system prompt."""
    return problem.aliases[0] if problem.aliases else problem.id


def known_ids(problems: Iterable[Problem]) -> set[str]:
    """Every id under which these prepared problems may be met again. A model records those of its training rows."""
    return {key for problem in problems for key in (problem.id, *problem.aliases)}


def seen_in_training(problems: Iterable[Problem], trained_on: Set[str]) -> set[str]:
    """The ids of the prepared problems that were trained on, under any system prompt or none."""
    return {problem.id for problem in problems if not trained_on.isdisjoint((problem.id, *problem.aliases))}
