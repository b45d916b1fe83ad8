"""Compares a response with its gold as text, SQL included. These are the `exact` and `regex` graders."""

import re
import unicodedata
from itertools import combinations, islice, pairwise

from nudgeflow.config.model import cell_text
from nudgeflow.config.rewards import GraderOptions
from nudgeflow.models.templates import THINKING_TAGS
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade

FENCE = re.compile(r"```[ \t]*(?:([\w+-]*)[ \t]*\n)?(.*?)```", re.DOTALL)
WRAPPED = re.compile(
    r"\*\*(.+)\*\*|`(.+)`|\"(.+)\"|'(.+)'|\u201c(.+)\u201d|\$(.+)\$|<answer>(.+)</answer>"
    r"|\\(?:boxed|text|textbf|mathrm|mathbf)\{(.+)\}",
    re.DOTALL,
)
MAX_WRAPPERS = 6
ANNOUNCEMENT = re.compile(
    r"(?:\b(?:answer|label|category|class|intent|sentiment|classification|option|choice|prediction)\b[*\"' ]{0,4}"
    r"(?:[:=]|\b(?:is|would be|should be)\b[* ]{0,3}:?)|####|答案[是为:\uff1a]+)[*\s]*(?P<said>[^\n]*)"
    r"|\\boxed\{(?P<boxed>(?:[^{}]|\{[^{}]*\})*)\}|<answer>(?P<tagged>[^<]*)</answer>",
    re.IGNORECASE,
)
SHOWN = 200  # characters of an answer, in a grade's detail

SQL_QUOTED = r"'(?:[^']|'')*'|\"[^\"]*\"|`[^`]*`"
SQL_COMMENT = r"--[^\n]*|/\*.*?\*/"
SQL_TOKEN = re.compile(rf"{SQL_QUOTED}|{SQL_COMMENT}|\w+|\S", re.DOTALL)
SQL_BRACES = re.compile(rf"{SQL_QUOTED}|\{{([^{{}}]*)\}}")
QUERY_START = re.compile(r"(?im)^\s*\(?(?:select|with)\b|\b(?-i:SELECT|WITH)\b")
QUERY_IN_TAGS = re.compile(
    r"<(?P<tag>answer|sql|query|sql_query|solution|code)>(?P<angled>(?:(?!<(?:answer|sql|query)>).)+?)</(?P=tag)>"
    r"|\[SQL\](?P<squared>.+?)\[/SQL\]",
    re.DOTALL | re.IGNORECASE,
)
MAX_ALTERNATIVES = 64


def past_thinking(response: str) -> str:
    """With its indentation, and any opening tag: a program may spell one."""
    for _, closing in THINKING_TAGS:
        response = response.rpartition(closing)[2]
    return response


def after_thinking(response: str) -> str:
    response = past_thinking(response)
    for opening, _ in THINKING_TAGS:
        response = response.partition(opening)[0]
    return response.strip()


def last_fenced(reply: str, language: str = "") -> str | None:
    """The last code block in this language, or else the last of any."""
    blocks = FENCE.findall(reply)
    found = [code for marked, code in blocks if marked.lower() == language] or [code for _, code in blocks]
    return found[-1].strip() if found else None


def unwrappings(text: str) -> list[str]:
    """The text, then the text without each layer of quotes, bold, code fence or final full stop."""
    layers = [text.strip()]
    for _ in range(MAX_WRAPPERS):
        text = layers[-1]
        if fenced := FENCE.fullmatch(text):
            layers.append(fenced[2].strip())
        elif wrapped := WRAPPED.fullmatch(text):
            layers.append(wrapped[wrapped.lastindex or 0].strip())
        elif text.endswith((".", "。")):
            layers.append(text[:-1].strip())
    return layers


def announced(reply: str) -> str | None:
    """What the last `Answer:`, box or the like gives."""
    found = [each[each.lastgroup or 0] for each in ANNOUNCEMENT.finditer(reply)]
    return next((said for said in reversed(found) if said.strip()), None)


def text_key(text: str, ignore_case: bool) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return text.casefold() if ignore_case else text


def grade_exact(problem: Problem, response: str, options: GraderOptions) -> Grade:
    if not (gold := cell_text(problem.reference)):
        return Grade.excuse("unusable", "no gold answer")
    reply = after_thinking(response)
    if problem.grader == "sql":
        is_right = any(
            query_key(each) in (query_key(reply), query_key(find_query(reply))) for each in gold_queries(gold)
        )
    else:
        offers = [*unwrappings(reply), *unwrappings(announced(reply) or reply)]
        is_right = text_key(gold, options.ignore_case) in {text_key(offer, options.ignore_case) for offer in offers}
    return Grade.of("correct" if is_right else "wrong", reply[:SHOWN])


def grade_regex(problem: Problem, response: str, options: GraderOptions) -> Grade:
    """It runs in the pool, because a pattern may backtrack for ever."""
    gold, reply = cell_text(problem.reference), after_thinking(response)
    try:
        pattern = re.compile(options.pattern or gold, re.IGNORECASE if options.ignore_case else 0)
    except re.error as error:
        return Grade.excuse("unusable", f"the gold is no regular expression ({error})")
    compares = bool(options.pattern and pattern.groups)
    if not gold and (compares or not options.pattern):
        return Grade.excuse("unusable", "no gold answer")
    found = [pattern.fullmatch(reply)] if pattern.fullmatch(reply) else list(pattern.finditer(reply))
    if not (matches := [match for match in found if match and not _splits_a_word(match)]):
        return Grade.of("wrong", "the pattern is not found")
    if not compares:
        return Grade.of("correct", matches[-1][0][:SHOWN])
    given = next(filter(None, matches[-1].groups()), "")
    is_right = text_key(given, options.ignore_case) == text_key(gold, options.ignore_case)
    return Grade.of("correct" if is_right else "wrong", given[:SHOWN])


def _splits_a_word(match: re.Match[str]) -> bool:
    r"""So that `\d{3}` is not found in 12345, nor `a*` in everything."""
    ends = (match.string[max(at - 1, 0) : at + 1] for at in match.span())
    return not match[0] or any(re.fullmatch(r"\w\w", pair, re.ASCII) for pair in ends)


def gold_queries(gold: str) -> list[str]:
    """A gold may list queries with `;` between them. `{a, b}` allows a, b or both, and `{}` repeats that choice.

    The first is the first query with all its columns, or the gold as written where it offers no choice.
    """
    cuts = [-1, *(token.start() for token in SQL_TOKEN.finditer(gold) if token[0] == ";"), len(gold)]
    queries = [query for start, end in pairwise(cuts) if query_key(query := gold[start + 1 : end].strip())]
    expanded = [each for query in queries for each in _with_each_choice(query)]
    return expanded if len(expanded) > 1 else [gold]


def query_key(query: str) -> tuple[str, ...]:
    """Its tokens, without spacing, comments, a closing `;` and the case of what is not quoted."""
    tokens = [token for token in SQL_TOKEN.findall(query) if not token.startswith(("--", "/*"))]
    while tokens[-1:] == [";"]:
        tokens.pop()
    return tuple(token if token[0] in "'\"" else token.casefold() for token in tokens)


def find_query(response: str) -> str:
    reply = after_thinking(response)
    tagged = [found["angled"] or found["squared"] for found in QUERY_IN_TAGS.finditer(reply)]
    reply = next((text.strip() for text in reversed(tagged) if re.search(r"(?i)\bselect\b", text)), reply)
    if fenced := last_fenced(reply, "sql"):
        return fenced
    if re.match(
        r"(?i)\s*(?:\(?select|with|insert|update|delete|drop|create|alter|attach|pragma|replace|--|/\*)", reply
    ):
        return re.split(r"(?<=;)\s*\n\s*\n", reply)[0]  # an explanation may follow
    inline = re.findall(r"(?i)`((?:select|with)\b[^`]+)`", reply)
    start = QUERY_START.search(reply)
    return inline[-1] if inline else reply[start.start() :].split("\n\n")[0].removesuffix(".") if start else reply


def _with_each_choice(query: str) -> list[str]:
    listed = next((found[1] for found in SQL_BRACES.finditer(query) if found[1]), None)
    if listed is None:
        return [query]
    columns = [column.strip() for column in listed.split(",")]
    choices = (", ".join(some) for size in range(len(columns), 0, -1) for some in combinations(columns, size))

    def filled(choice: str) -> str:
        return SQL_BRACES.sub(lambda found: choice if found[1] in (listed, "") else found[1] or found[0], query)

    return [filled(choice) for choice in islice(choices, MAX_ALTERNATIVES)]
