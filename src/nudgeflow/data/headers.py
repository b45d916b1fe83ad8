"""What a file's headers suggest: a role for each column of a usual name, and the layout that follows.

This is only a first guess, which `inference` checks against the cells. Earlier releases read files by it alone.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from string import ascii_lowercase

from nudgeflow.config.data import ColumnRole, LayoutName
from nudgeflow.data.layouts import LAYOUTS, PUBLISHED, WITH_GOLDS, first_recognising
from nudgeflow.data.layouts.choices import namings
from nudgeflow.data.layouts.golds import shape_of
from nudgeflow.data.layouts.maths import has_marked_reply, is_bare_answer
from nudgeflow.data.layouts.messages import tools_of
from nudgeflow.data.records import Record, UnusableRowError, column_name
from nudgeflow.data.roles import Arrangement, Roles, is_conversation

# In each list, the first that a row has counts.
PROMPTS = ("prompt", "problem", "question", "messages", "conversations", "instruction", "query", "text")
BODIES = (  # the prompt of a row that has none of those
    *("input", "sentence", "utterance", "premise", "message", "body", "content", "description", "ticket", "review"),
    *("comment", "tweet", "email", "document", "article", "conversation"),
)
TITLES = ("subject", "title")
CONTEXTS = (  # each of these joins the prompt
    *("input", "hypothesis", "context", "passage", "paragraph", "story", "article", "document", "table", "schema"),
    *("body", "instructions"),
)
ANSWERS = ("answer", "final_answer", "expected_answer", "ground_truth", "gold")
LABELS = ("label_text", "label_name", "label", "labels")
CLASSES = ("class", "intent", "sentiment")
TARGETS = ("output", "target", "expected", "expected_output")
STRUCTURES = ("record", "json", "sql", "query", "summary")
TOPICS = ("category", "topic", "tag", "tags", "team", "queue", "department", "priority")
GOLDS = (*ANSWERS, *LABELS, *CLASSES, *TARGETS, *STRUCTURES, *TOPICS)
REPLIES = ("solution", "completion")
CHATS = ("prompt", "messages", "conversations", "conversation")
OPTION_LISTS = ("choices", "options", "endings")
OPTION = re.compile(r"(option|choice|op|)_?([a-j]|\d)")
OPTION_GOLDS = (*ANSWERS, "answer_key", "answer_index", "correct_answer", "correct_option", "correct", "label")
KNOWN_COLUMNS = frozenset({*PROMPTS, *BODIES, *GOLDS, *REPLIES}).union(*(layout.needs for layout in PUBLISHED))


def roles_by_headers(records: Sequence[Record], given: Roles, shown: Sequence[str]) -> dict[ColumnRole, list[str]]:
    """`given` has the roles that the user named, and `shown` the columns of their prompt template."""
    taken = {column_name(column) for named in given.values() for column in named}
    rows = [{column: cell for column, cell in record.items() if column not in taken} for record in records]
    columns = {column for row in rows for column in row}
    roles: dict[ColumnRole, list[str]] = {
        "prompt": _in_order([_prompt_column(row) for row in rows], (*PROMPTS, *BODIES)),
        "system": _in_order(columns, ["system"]),
        "tools": _in_order(map(_tools_column, rows), ["tools", "functions"]),
        "solution": _in_order(columns, REPLIES),
        **{role: list(named) for role, named in given.items()},
    }
    is_own = "prompt" not in given
    cells = list(map(Arrangement(roles).cells, records))
    published = Counter(first_recognising(PUBLISHED, row) for row in cells).most_common(1)[0][0] if cells else None
    if not published:
        found = _option_roles(records, columns, given) or _gold_roles(rows, cells, roles, shown, is_own)
        roles |= {role: named for role, named in found.items() if role not in given}
    used = {column for role, named in roles.items() if role != "prompt" for column in named}
    if is_own:  # where a row's prompt is empty, its gold must not stand in
        roles["prompt"] = [column for column in roles["prompt"] if column not in used]
    is_text = bool(roles["prompt"]) and not any(is_conversation(row.get("prompt")) for row in cells[:1])
    free = columns - used - set(roles["prompt"][:1])
    if is_text and (not published or published.name in ("preference", "verl")):
        roles["context"] = [*_in_order(free, CONTEXTS), *given.get("context", ())]
        if is_own and roles["prompt"][0] in BODIES:
            roles.setdefault("title", _in_order(free, TITLES))
    if "history" in free and (roles["prompt"] == ["instruction"] or (published and published.name == "preference")):
        roles.setdefault("history", ["history"])
    return {role: named for role, named in roles.items() if named}


def layouts_of(records: Sequence[Record], roles: Roles, shown: Sequence[str], given: Roles) -> list[LayoutName]:
    """That of most rows, so that a row with a cell missing is reported and not taken for another kind. Then any
    that other rows plainly have.
    """
    rows = [cells | ({"prompt": ""} if shown else {}) for cells in map(Arrangement(roles).cells, records)]
    found = [_layout_of(cells, roles, is_named=bool(shown or "prompt" in given), given=given) for cells in rows]
    votes = Counter(name for name in found if name)
    if len(votes) > 1 and votes["chat"] < 0.8 * votes.total():  # a prompt alone is what is left without the gold
        del votes["chat"]
    if not votes:
        return []
    [(usual, _)] = votes.most_common(1)
    others = {
        name
        for name, cells in zip(found, rows, strict=True)
        if name not in (None, "math", "chat") and (usual == "chat" or not LAYOUTS[usual].fits(cells))
    }
    return [name for name in LAYOUTS if name == usual or name in others]


def _layout_of(cells: Record, roles: Roles, is_named: bool, given: Roles) -> LayoutName | None:
    if layout := first_recognising((*PUBLISHED, *WITH_GOLDS), cells):
        # Numbers under a name such as `label` are no maths.
        may_be_maths = "answer" in given or not set(roles.get("answer", ())).isdisjoint(ANSWERS)
        return "general" if layout.name in ("gsm8k", "problem-answer") and not may_be_maths else layout.name
    if "prompt" not in cells:
        return None
    replies = roles.get("solution", ()) if "solution" in cells else ()
    if replies and replies[0] in ("output", "response"):
        return "alpaca"
    if has_marked_reply(cells):
        return "math"
    if "solution" in replies or (replies and "solution" in given):
        return "math" if is_bare_answer(str(cells["solution"] or "")) else "alpaca"
    return "chat" if is_named or replies or not set(roles["prompt"]).isdisjoint(CHATS) else None


def _gold_roles(
    rows: Sequence[Record], cells: Sequence[Record], roles: Roles, shown: Sequence[str], is_own: bool
) -> dict[ColumnRole, list[str]]:
    """The gold, or an instruction's reply. `rows` have the columns that the user did not name."""
    columns = {column for row in rows for column in row}
    found = [_gold_column(row, own, shown, is_own) for row, own in zip(rows, cells, strict=True)]
    votes, rows_with = Counter(found), Counter(column for row in rows for column in row)
    answers = [name for name in (*GOLDS, "solution") if votes[name] > (0 if name in ANSWERS else rows_with[name] / 2)]
    if answers or "answer" in roles:
        return {"answer": answers, "solution": [name for name in roles["solution"] if name not in answers]}
    is_instruction = "instruction" in columns and columns.isdisjoint(("messages", "conversations"))
    if is_instruction and not roles["solution"] and (reply := _in_order(columns, ("output", "response"))):
        return {"solution": reply[:1]}
    # Rather than read such rows as having no gold, refuse the template that shows it.
    return {"answer": [] if roles["solution"] else _in_order(set(shown) - {*roles["prompt"]}, GOLDS)[:1]}


def _option_roles(records: Sequence[Record], columns: set[str], given: Roles) -> dict[ColumnRole, list[str]]:
    """The options and the gold, if most golds name one of their row's options."""
    options = list(given.get("choices") or _option_columns(columns))
    gold = list(given.get("answer") or _in_order(columns, OPTION_GOLDS)[:1])
    if not options or not gold:
        return {}
    roles: dict[ColumnRole, list[str]] = {"choices": options, "answer": gold}
    ways = map(namings, map(Arrangement(roles).cells, records))
    fitting = ["letter" in each if options[0] == "a" else bool(each) for each in ways]  # a, b and c may be a sum's
    return roles if sum(fitting) >= len(fitting) / 2 else {}


def _gold_column(row: Record, cells: Record, shown: Sequence[str], is_own: bool) -> str | None:
    """By the columns that the row has, so that an empty cell never makes another column the gold."""
    if not row.keys().isdisjoint(ANSWERS):
        return _first_filled(row, ANSWERS) or _in_order(row, ANSWERS)[0]
    prompt = _in_order(row, PROMPTS)[:1] if is_own and not shown else []
    if not (named := _in_order(row.keys() - {*prompt, *shown}, (*GOLDS, "solution"))):
        return None
    column = named[0]
    if column == "solution":
        return column if _is_bare_gold(row[column]) else None
    if has_marked_reply(cells) or "solution" in cells or not row.keys().isdisjoint(("messages", "conversations")):
        return None
    if "instruction" in row and column not in (*LABELS, *CLASSES) and not row.keys().isdisjoint(("output", "response")):
        return None  # Alpaca's and Dolly's
    return None if column in TOPICS and "prompt" in row and not shown else column


def _is_bare_gold(cell: object) -> bool:
    shape = shape_of(cell)
    is_word = isinstance(cell, str) and bool(cell) and shape == "text" and is_bare_answer(cell)
    return is_word or shape == "sql" or (shape == "json" and "role" not in str(cell)[:40])


def _prompt_column(row: Record) -> str | None:
    if row.keys().isdisjoint(PROMPTS):
        return next((name for name in BODIES if name in row), None)
    return _first_filled(row, PROMPTS) or _in_order(row, PROMPTS)[0]


def _tools_column(row: Record) -> str | None:
    """A column of such a name that describes no functions is a column like any other."""
    column = _first_filled(row, ("tools", "functions"))
    try:
        return column if column and tools_of({"tools": row[column]}) else None
    except UnusableRowError:  # the row will be reported
        return column


def _option_columns(columns: set[str]) -> list[str]:
    """A list of options, or columns such as A, B, C or option_1, option_2. A column that is only a number is none."""
    if lists := _in_order(columns, OPTION_LISTS):
        return lists[:1]
    found = sorted(name for name in columns if OPTION.fullmatch(name) and not name.strip("_").isdigit())
    named = [name for name in found if len(name.strip("_")) > 1]
    options = named or (found if "".join(found) == ascii_lowercase[: len(found)] else [])
    return options if len(options) > 1 else []


def _first_filled(row: Record, names: Sequence[str]) -> str | None:
    return next((name for name in names if row.get(name) not in (None, "")), None)


def _in_order(columns: Iterable[str | None], names: Sequence[str]) -> list[str]:
    present = set(columns)
    return [name for name in dict.fromkeys(names) if name in present]


# By role, the usual columns of a file of feedback or of rated answers.
RATED_COLUMNS = {
    "id": ("id", "answer_id"),
    "user": ("user", "user_id"),
    "prompt": ("prompt", "messages", "conversations", "instruction", "question"),
    "context": ("input",),
    "answer": ("answer", "completion", "response", "output"),
    "score": ("score", "label", "kto_tag", "rating", "thumb"),
    "correction": ("correction",),
}
THUMBS = {
    **dict.fromkeys(("true", "up", "thumbs_up", "yes", "good", "👍"), 1.0),
    **dict.fromkeys(("false", "down", "thumbs_down", "no", "bad", "👎"), 0.0),
}
