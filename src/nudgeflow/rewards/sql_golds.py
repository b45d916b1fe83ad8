"""Reads SQL as text: the queries that a gold allows, and when two are spelt alike."""

import re
from itertools import combinations, islice, pairwise

QUOTED = r"'(?:[^']|'')*'|\"[^\"]*\"|`[^`]*`"
COMMENT = r"--[^\n]*|/\*.*?\*/"
TOKEN = re.compile(rf"{QUOTED}|{COMMENT}|\w+|\S", re.DOTALL)
BRACES = re.compile(rf"{QUOTED}|\{{([^{{}}]*)\}}")
MAX_ALTERNATIVES = 64


def gold_queries(gold: str) -> list[str]:
    """A gold may list queries with `;` between them. `{a, b}` allows a, b or both, and `{}` repeats that choice.

    The first is the first query with all its columns, or the gold as written where it offers no choice.
    """
    cuts = [-1, *(token.start() for token in TOKEN.finditer(gold) if token[0] == ";"), len(gold)]
    queries = [query for start, end in pairwise(cuts) if query_key(query := gold[start + 1 : end].strip())]
    expanded = [each for query in queries for each in _with_each_choice(query)]
    return expanded if len(expanded) > 1 else [gold]


def query_key(query: str) -> tuple[str, ...]:
    """Its tokens, without spacing, comments, a closing `;` and the case of what is not quoted."""
    tokens = [token for token in TOKEN.findall(query) if not token.startswith(("--", "/*"))]
    while tokens[-1:] == [";"]:
        tokens.pop()
    return tuple(token if token[0] in "'\"" else token.casefold() for token in tokens)


def orders_its_rows(query: str) -> bool:
    depth, tokens = 0, query_key(query)
    for token, following in pairwise(tokens):
        depth += (token == "(") - (token == ")")
        if depth == 0 and (token, following) == ("order", "by"):
            return True
    return False


def _with_each_choice(query: str) -> list[str]:
    listed = next((found[1] for found in BRACES.finditer(query) if found[1]), None)
    if listed is None:
        return [query]
    columns = [column.strip() for column in listed.split(",")]
    choices = (", ".join(some) for size in range(len(columns), 0, -1) for some in combinations(columns, size))

    def filled(choice: str) -> str:
        return BRACES.sub(lambda found: choice if found[1] in (listed, "") else found[1] or found[0], query)

    return [filled(choice) for choice in islice(choices, MAX_ALTERNATIVES)]
