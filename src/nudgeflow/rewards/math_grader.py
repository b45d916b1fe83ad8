"""The `math` grader: finds the one answer that a response commits to, and compares it with the gold."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.arithmetic import (
    DATE,
    MATHS_NAMES,
    OTHER_SCRIPTS,
    compare_plainly,
    in_ascii,
    undecorate,
    without_bold,
)
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.matching import after_thinking
from nudgeflow.rewards.pool import Pool

MAX_ANSWER_CHARS = 1000
MAX_ANSWER_WORDS = 3  # more words and no number make a remark: "the answer is found by adding them"
MAX_GAP_CHARS = 80  # answers further apart than this are not offered together
TAIL_CHARS = 2000  # how far from the end an unmarked answer is looked for

BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox)\s{0,3}\{)|\\boxed +([^\s${}]+)|\\.|[{}]", re.DOTALL)
MARKER = re.compile(
    r"(?P<hashes>####)(?!#)|^A:|<answer>|(?i:\banswers?\b[*_ ]{0,4}(?:"
    r"(?:to [^.\n:]{1,40} )?(?:is|are|(?:would|will|must|should) be)\b[*_ ]{0,4}:?|[:=]|$))"
    r"|(?:答案|答え|정답)[*_ ]{0,4}(?:[是为為は은] ?:?|[:=])|[答답]:"
    r"|(?i:\b(?:ответ|respuesta|réponse|antwort|resposta|risposta|उत्तर|الجواب|الإجابة)[*_ ]{0,4}:)",
    re.MULTILINE,
)
HEADING = re.compile(r"[ *]*(?:\d+[.)] +\**)?[A-Za-z]{2}[^\n]*\n\s*\S")
HEDGE = (
    r"(?:\b(?:or|maybe|perhaps|possibly|alternatively|either|(?:could|might|may) (?:also )?be|или|oder)\b"
    r"|或者?|还是|または|또는)"
)
STATEMENT_END = re.compile(rf"</answer>|(?:\n|(?<=[.!?])\s+(?=[A-Z]))(?!\s*(?i:{HEDGE}))")
EXPLANATION = re.compile(r",? \(?(?:because|since|which|as shown|i\.e\.|not)\b")
LATEX_WORDS = re.compile(r"\\(?:text\w*|math\w+|mbox|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+")
PROSE_WORD = re.compile(
    rf"\b(?!(?:{MATHS_NAMES})\b)(?:[A-Za-zÀ-ÖØ-öø-ž\u0370-\u03ff]{{3,}}|is|or|of|in|to|so|it)\b|[{OTHER_SCRIPTS}]"
)
NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?|\.\d+"
ACCOUNTANTS_NEGATIVE = re.compile(rf"\( ?((?:{NUMBER})%?) ?\)|((?:{NUMBER})%?) ?-")
COUNTED = rf"({NUMBER}) [A-Za-z]+"
COUNTS = re.compile(rf"(?:{COUNTED}, )*{COUNTED},? and {COUNTED}")  # `12 hens and 8 goats`
BOLD_TERM = re.compile(r"[+/^] ?\*\*|(?<![\w)])\*\*[^*\n]+\*\*(?:[a-z\\^/]| [-+/] )")  # only a part of a formula
ALTERNATIVE = re.compile(
    rf"[$ ,(]{{0,5}}(?:{HEDGE}[ $]{{1,3}}){{1,2}}(-?(?:{NUMBER})(?:/\d+|%)?)(?![\d\\^]| ?[A-Za-z])"
)
QUANTITY = re.compile(
    r"\$\$(?P<display>[^$]{1,500})\$\$|\\\[(?P<bracket>.{1,500}?)\\\]|\\\((?P<round>.{1,500}?)\\\)"
    r"|(?<![\\\d])\$(?P<inline>[^\s$](?:[^$\n]{0,300}[^\s$\\])?)\$(?!\d)"
    r"|(?P<fraction>-?\d*\\[dt]?frac\{\d+\}\{\d+\})"
    rf"|(?<![\d/.-])(?P<date>{DATE})(?!\d)"
    rf"|(?<![^\W{OTHER_SCRIPTS}])(?<![.^{{/\\])"
    rf"(?P<number>(?:(?<![)\d])-)?[$€£]?(?:\d+ (?=\d+/\d))?(?:{NUMBER})(?:[/:^]\d+)?"
    r"(?: ?(?:[x*\N{MULTIPLICATION SIGN}]|\\times) ?10(?:\^(?:-?\d+|\{-?\d+\})|⁻?[⁰¹²³⁴-⁹]+))?"
    r"(?: ?%| (?:percent|thousand|million|billion|trillion)\b)?)(?![\d^{\\])",
    re.DOTALL,
)

AnswerPair = tuple[str, str]  # gold, answer


class AnswerSpan(NamedTuple):
    """A possible final answer, and where it stands in the response."""

    start: int
    end: int
    text: str


def extract_answer(response: str) -> str | None:
    """The last boxed answer, else the last marked one (`####`, `Answer:`, ...), else the last quantity."""
    reply = in_ascii(after_thinking(response))
    offers, marked = _boxes(reply), _marked(reply)
    if not offers:
        offers = marked
    elif marked and marked[-1].start >= offers[-1].end and _is_bare_number(reply[marked[-1].start : marked[-1].end]):
        offers.append(marked[-1])  # announced after the last box, it is the response's last word
    elif alternative := ALTERNATIVE.match(reply, offers[-1].end):
        offers.append(AnswerSpan(alternative.start(1), alternative.end(), alternative[1]))
    answer = _last_offer(reply, offers) if offers else _unmarked(reply[-TAIL_CHARS:].strip())
    return answer if 0 < len(answer) <= MAX_ANSWER_CHARS else None


def _is_bare_number(announcement: str) -> bool:
    return bool(re.fullmatch(rf"[\s*$]*-?(?:{NUMBER})[\s*$.]*", MARKER.sub("", announcement)))


def _boxes(reply: str) -> list[AnswerSpan]:
    boxes: list[AnswerSpan] = []
    opening, depth = None, 0
    for token in BOX_OR_BRACE.finditer(reply):
        if opening is None:
            if token[1]:
                opening, depth = token, 1
            elif token[2]:
                boxes.append(AnswerSpan(token.start(), token.end(), token[2].rstrip(".")))
            continue
        depth += (token[0] == "{" or bool(token[1])) - (token[0] == "}")
        if depth == 0:
            boxes.append(AnswerSpan(opening.start(), token.end(), reply[opening.end() : token.start()].strip()))
            opening = None
    if opening is not None:  # cut off inside its last box, the response has no answer, or a malformed one
        boxes.append(AnswerSpan(opening.start(), len(reply), reply[opening.end() :].rpartition("}")[0]))
    return boxes


def _marked(reply: str) -> list[AnswerSpan]:
    """The last few announced answers. Those with something to compare outrank remarks like "the answer is right"."""
    candidates = []
    for marker in list(MARKER.finditer(reply))[-20:]:
        following = reply[marker.end() : marker.end() + 2 * MAX_ANSWER_CHARS]
        if marker["hashes"] and HEADING.match(following):
            continue
        body = following.lstrip("*_: \t\n")
        display = QUANTITY.match(body) if body.startswith(("$$", "\\[")) else None
        statement = display[0] if display else STATEMENT_END.split(body, maxsplit=1)[0]
        end = marker.end() + len(following) - len(body) + len(statement)
        if reply[: end - len(statement)].endswith(" **") and BOLD_TERM.match(f"**{statement}"):
            statement = f"**{statement}"
        if statement.strip():
            candidates.append(AnswerSpan(marker.start(), end, _stated(statement)))
    values = [candidate for candidate in candidates if not _is_prose(candidate.text)]
    return values or [candidate for candidate in candidates if len(candidate.text.split()) <= MAX_ANSWER_WORDS]


def _stated(statement: str) -> str:
    """The answer within what follows a marker: `**58**`, `x + 1`, `18 dollars a day`, `She has 18.`"""
    bold = re.findall(r"(?<![A-Za-z\d)])\*\*([^*\n]*\d[^*\n]*)\*\*", statement)
    if BOLD_TERM.search(statement) and not _is_prose(statement):
        statement = without_bold(statement)
    elif len(bold) == 1 and not re.search(rf"{HEDGE}|\bnot\b", statement, re.IGNORECASE):
        statement = bold[0]
    statement = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])|__|`", "", statement).strip().removesuffix(".").strip("*_ ")
    if not _is_prose(statement):
        return statement
    if not re.search(HEDGE, statement, re.IGNORECASE):
        statement = EXPLANATION.split(statement, maxsplit=1)[0]
    quantities = _quantities(statement)
    if not quantities:
        return statement
    if COUNTS.fullmatch(statement):
        return ", ".join(quantity.text for quantity in quantities)
    if quantities[0].start == 0 and "=" not in statement:
        while len(quantities) > 1 and not _offered_together(statement, *quantities[-2:]):
            quantities.pop()
    return _last_offer(statement, quantities)


def _unmarked(tail: str) -> str:
    if "\n" not in tail and not _is_prose(tail):
        return _stated(tail)
    quantities = _quantities(tail)
    last_line = tail.rpartition("\n")[2]
    if re.search(r"\*\*\$?-?\d[^*]*\*\*", last_line):
        return _stated(last_line)
    return _last_offer(tail, quantities) if quantities else _stated(tail)


def _is_prose(text: str) -> bool:
    return bool(PROSE_WORD.search(LATEX_WORDS.sub(" ", text)))


def _quantities(text: str) -> list[AnswerSpan]:
    return [
        AnswerSpan(found.start(), found.end(), found[found.lastgroup or 0].strip()) for found in QUANTITY.finditer(text)
    ]


def _last_offer(text: str, candidates: list[AnswerSpan]) -> str:
    """The last candidate, joined with those offered together with it. Empty if it is denied: `not 3`."""
    first = len(candidates) - 1
    while first > 0 and _offered_together(text, candidates[first - 1], candidates[first]):
        first -= 1
    start = candidates[first].start
    if re.search(r"(?:\bnot|n't|不是|\b\u043d\u0435)(?: be)?[ $*]*$", text[max(0, start - 12) : start]):
        return ""
    return ", ".join(dict.fromkeys(candidate.text for candidate in candidates[first:]))


def _offered_together(text: str, left: AnswerSpan, right: AnswerSpan) -> bool:
    """Whether two answers are alternatives or items of a list, as against a step and a result, or a correction."""
    gap = text[left.end : right.start].lower()
    if len(gap) > MAX_GAP_CHARS:
        return False
    if re.search(HEDGE, gap):
        return True
    gap = re.sub(r"\\(?:text|q?quad|[\[\](),; ])|\b[a-z](?:_\d)? ?=|</answer>", "", gap)
    return bool(re.fullmatch(r"(?:[\s.,;$*{}]|\b(?:and|the|final|и)\b|[和と와과])*", gap))


class MathGrader(Pool):
    """The `math` grader: a response is correct when its final answer equals the gold."""

    def __init__(self, settings: RewardSettings) -> None:
        super().__init__("nudgeflow.rewards.algebra:grade_algebra", settings, calls_services=False)

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        results = [_grade_plainly(*pair) for pair in zip(problems, responses, strict=True)]
        hard = list(dict.fromkeys(result for result in results if not isinstance(result, Grade)))
        grades = dict(zip(hard, self.map(hard), strict=True))
        return [result if isinstance(result, Grade) else grades[result] for result in results]


def _grade_plainly(problem: Problem, response: str) -> Grade | AnswerPair:
    gold = undecorate(problem.answer or "")
    if not gold:
        return Grade.excuse("unusable", "no gold answer")
    answer = undecorate(extract_answer(response) or "")
    if not answer:
        return Grade.of("wrong", "no answer found")
    if ACCOUNTANTS_NEGATIVE.fullmatch(gold):  # beside any other gold, an answer's brackets are only brackets
        gold, answer = _with_minus(gold), _with_minus(answer)
    equal = compare_plainly(gold, answer)
    return (gold, answer) if equal is None else Grade.of("correct" if equal else "wrong", answer)


def _with_minus(text: str) -> str:
    return f"-{found[1] or found[2]}" if (found := ACCOUNTANTS_NEGATIVE.fullmatch(text)) else text
