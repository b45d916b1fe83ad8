"""The `choice` grader: which one label, or which option, does a response commit to?"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from string import ascii_uppercase

from nudgeflow.config.model import cell_text
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.labels import JOINED, MAX_CHARACTERS, REFUSAL, LabelIndex, Mention, index_of, label_key
from nudgeflow.rewards.matching import ANNOUNCEMENT, after_thinking

DENIED_BEFORE = re.compile(
    r"(?:\b(?:not|never|neither|nor|no|rather than|instead of|rule out|except)|n['\u2019]t|不是|不)"
    r"(?: (?:an?|the|be|about|really|very|option|choice|choose|say))*[ *\"'`(]*$",
    re.IGNORECASE,
)
DENIED_AFTER = re.compile(
    r"[*\"'`) ]*(?:is|are|would be) (?:wrong|incorrect|false|not\b)|[*\"'`) ]*isn['\u2019]t", re.I
)
HEDGE = re.compile(r"\b(?:or|and|maybe|perhaps|possibly|either|also|actually|wait|could be|might be)\b|[/?]|或", re.I)
REASON = re.compile(r"(?:[.!]\s|\n|,? ?\(?\b(?:because|since|as|which)\b| [-\u2013\u2014] |: )")
# `A` and `I` are words too: before another word they count only where that could not follow an article or a pronoun.
LETTER = re.compile(
    rf"(?<!{JOINED})(?<!['\u2019°-])(?:(?!I['\u2019]|[AI] (?!(?:is|or|and|because|since|as|seems)\b)[a-z\d])([A-Z])"
    rf"|(?<=\()([a-z])(?=\)))(?!{JOINED}|-\w)"
)
# A label is given, and not merely mentioned, where one of these stands before it and one of the next after it.
GIVEN_BEFORE = re.compile(
    r"(?:^\W*(?:option|choice)?|[:=是为]|\b(?:so|thus|therefore|hence),?"
    r"|(?:\b(?:is|be|choose|pick|select|say|go with|belongs (?:to|in|under)|falls under"
    r"|(?:classif|categori[sz]|label)\w*(?: \w+){0,2} as)|\b(?:it|that)['\u2019]s)"
    r"(?: (?:an?|the|about|clearly|definitely|probably|most|likely|option|choice))*"
    r"(?P<statement>))[\s*\"'`(\[$\u201c]*$",
    re.IGNORECASE,
)
GIVEN_AFTER = re.compile(
    r"[*\"'`)\]$\u201d ]*(?:$|[.!,;:(\n。]|[-\u2013\u2014] "
    r"|(?:because|since|as|is (?:the )?(?:correct|right|best|answer))\b)",
    re.IGNORECASE,
)
CLASS_NOUN = re.compile(
    r"[*\"'`]* (?:category|class|label|intent|sentiment|team|issue|question|request|ticket|review|message)\b", re.I
)
CLAUSE_END = re.compile(r"[.!?]\s|[,;\n。]|\b(?=(?:so|but|therefore)\b)", re.IGNORECASE)
DOUBT = re.compile(r"\b(?:not|cannot|unable|unsure|unclear|whether|if|what|might|may|could)\b|n['\u2019]t", re.I)
CLAUSE_CHARACTERS = 200


def grade_choice(problem: Problem, response: str) -> Grade:
    if not (gold := cell_text(problem.reference)):
        return Grade.excuse("unusable", "no gold answer")
    given = _choices(problem, gold).chosen(after_thinking(response)[-MAX_CHARACTERS:])
    if given is None:
        return Grade.of("wrong", "it gives no label, or several")
    is_right = label_key(given) == label_key(gold)
    return Grade("correct" if is_right else "wrong", float(is_right), given, label=given)


def _choices(problem: Problem, gold: str) -> "Choices":
    if problem.lettered:
        return _options(ascii_uppercase[: len(problem.choices)], tuple(problem.choices))
    labels = index_of(problem.choices)
    if re.fullmatch("[A-Ja-j]", gold) and all(re.fullmatch("[a-j]", key) for key in labels.by_key):
        last = max("e", gold.lower(), *labels.by_key).upper()  # the options stand in the question
        return _options(ascii_uppercase[: ascii_uppercase.index(last) + 1], ())
    return Choices([labels] if label_key(gold) in labels.by_key else [LabelIndex([gold]), labels])


@lru_cache(maxsize=256)
def _options(letters: str, texts: tuple[str, ...]) -> "Choices":
    letter_of = dict(zip(texts, letters, strict=False))
    spelt = [text for text in texts if len(text.strip()) > 1 or text.strip().isdigit()]
    return Choices([LabelIndex(spelt)], letters, letter_of | {letter: letter for letter in letters})


class Choices:
    """Labels, or options under `letters`. An option may be named by its letter or by its text."""

    def __init__(
        self, indexes: Sequence[LabelIndex], letters: str = "", letter_of: dict[str, str] | None = None
    ) -> None:
        self._indexes, self._letters, self._letter_of = indexes, set(letters), letter_of or {}
        self._whole_indexes = [LabelIndex(letters), LabelIndex(self._letter_of)] if letters else indexes

    def chosen(self, reply: str) -> str | None:
        reply = unicodedata.normalize("NFKC", reply)
        if label := self._whole(reply):
            return label
        announcements = [each for each in ANNOUNCEMENT.finditer(reply) if each[each.lastgroup or 0].strip()]
        for last in announcements[-1:]:
            said = last[last.lastgroup or 0]
            if (label := self._whole(said)) or any(self._mentions(said)):
                return None if DOUBT.search(_clause_before(reply, last.start())) else label or self._only(said)
        *earlier, last_line = reply.splitlines() or [""]
        # One that ends a list of labels commits to nothing.
        if (label := self._whole(last_line)) and not any(map(self._whole, earlier)):
            return None if REFUSAL.search(reply) else label
        return self._only(reply)

    def _whole(self, text: str) -> str | None:
        found = next(filter(None, (index.find(text) for index in self._whole_indexes)), None)
        return found and self._letter_of.get(found, found)

    def _only(self, text: str) -> str | None:
        """The one label that the text gives, or that it opens with before it gives its reasons."""
        mentions = list(self._mentions(text))
        if not mentions or REFUSAL.search(text):
            return None
        first, rest = mentions[0], text[mentions[0].end :]
        if len({mention.label for mention in mentions}) == 1:
            is_hedged = re.match(r"[*\"'`) ]*,? ?(?:or\b|/)", rest)
            return first.label if not is_hedged and any(_is_given(text, each) for each in mentions) else None
        other = next(mention for mention in mentions if mention.label != first.label)
        between = text[first.end : other.start]
        reason = REASON.search(between)
        explains = reason and re.search(r"\w", between[reason.start() :]) and not HEDGE.search(between)
        opens = not re.search(r"\w", text[: first.start]) and not re.search(r"(?m)^\W*[A-Z][.)] ", rest)
        stands = _is_given(text, first) and not re.search(r"(?i)\b(?:actually|wait|instead)\b", rest)
        return first.label if explains and opens and stands else None

    def _mentions(self, text: str) -> Iterator[Mention]:
        """In order, without those that the text denies."""
        found = [
            mention._replace(label=self._letter_of.get(mention.label, mention.label))
            for index in self._indexes
            for mention in index.mentions(text)
        ]
        found += [
            Mention(*each.span(), each[0].upper()) for each in LETTER.finditer(text) if each[0].upper() in self._letters
        ]
        covered = 0
        for mention in sorted(found, key=lambda each: (each.start, -each.end)):
            if mention.start < covered:
                continue
            covered, before = mention.end, text[max(0, mention.start - 40) : mention.start]
            if not DENIED_BEFORE.search(before) and not DENIED_AFTER.match(text, mention.end):
                yield mention


def _is_given(text: str, mention: Mention) -> bool:
    """As in `billing, since...` and `This is a billing issue`, but not in `billing fraud` or `Ask about billing`."""
    before = GIVEN_BEFORE.search(text[max(0, mention.start - CLAUSE_CHARACTERS) : mention.start])
    if not before or DOUBT.search(_clause_before(text, mention.start)):
        return False
    noun = CLASS_NOUN.match(text, mention.end) if before["statement"] is not None else None
    closes_a_letter = text.startswith(")", mention.end) and mention.end - mention.start == 1  # `B) zinc`
    return closes_a_letter or bool(GIVEN_AFTER.match(text, noun.end() if noun else mention.end))


def _clause_before(text: str, place: int) -> str:
    return CLAUSE_END.split(text[max(0, place - CLAUSE_CHARACTERS) : place])[-1]
