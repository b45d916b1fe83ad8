"""Compares numbers, sums, words and dates as people type them, so that most answers need no sympy and no worker."""

import ast
import operator
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from string import ascii_lowercase
from typing import Any, NamedTuple

OTHER_SCRIPTS = "\u0400-\u1cff\u3040-\ud7af"  # Cyrillic to Hangul: letters that formulas do not use
FULL_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
PUNCTUATION = {"\N{MINUS SIGN}": "-", "\N{IDEOGRAPHIC FULL STOP}": ".\n", "\N{DEVANAGARI DANDA}": ".\n", "\r": ""}
PUNCTUATION |= {"\N{IDEOGRAPHIC COMMA}": ", ", "\N{ARABIC COMMA}": ", ", "\N{IDEOGRAPHIC SPACE}": " "}
PUNCTUATION |= {"\N{ARABIC DECIMAL SEPARATOR}": ".", "\N{ARABIC THOUSANDS SEPARATOR}": ",", "\N{NO-BREAK SPACE}": " "}
ASCII = FULL_WIDTH | str.maketrans(PUNCTUATION)
LIST_COMMA = re.compile("(?<![\uff10-\uff19])\N{FULLWIDTH COMMA}")  # only among full-width digits does it group them
MYRIADS = dict.fromkeys("万萬만", 10**4) | dict.fromkeys("亿億억", 10**8)
IN_MYRIADS = re.compile(rf"(?<![\d.,])(?:\d{{1,4}}(?:\.\d{{1,8}})?[{''.join(MYRIADS)}]){{1,2}}(?:\d{{4}}(?!\d))?")
BOLD_COMMAND = re.compile(r"\\(?:mathbf|boldsymbol|bm|pmb)\s?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
BOLD_MARKS = re.compile(r"(?<![\w)}])\*\*([^*\n]+)\*\*(?![\d(])")  # `2**3` is a power

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp"
MATHS_NAMES = rf"{FUNCTIONS}|sqrt|pi"
DATE = r"\d{4}-\d\d?-\d\d?|\d{4}/\d\d?/\d\d?|\d\d?(?:-\d\d?-|/\d\d?/|\.\d\d?\.)\d{4}"
UNAMBIGUOUS_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y")
SHORT_WORDS = ("no", "on", "up", "in")

DECIMALS = 6  # math-verify's rounding
RELATIVE_TOLERANCE = 1e-4  # rounding alone would make all tiny values equal

SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
DECORATION = re.compile(r"(?<!\\)\\(?:(?:left|right|displaystyle)(?![a-z])|[()\[\]!$])|[$€£¥₹]")
STYLED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|mbox|boxed)\s*\{([^{}]*)\}")
DEGREES = re.compile(r"(?:\^\s?\\circ|\^\{\\circ\}|\\degree|°) ?[CF]?")
UNIT_SYMBOL = r"[ckmnµμ]m|[kmµμ]g|m[lLs]|[kMG]?Hz|[kM]?Pa|[kM]?eV|k[JWN]|ft|lbs?|mph"
UNIT_LETTER = "[mgsLhVNJWKAΩ]"  # only after a space, as `2m` is a product
UNIT = re.compile(
    rf"(?<=[\d}}])(?: ?(?:{UNIT_SYMBOL}|m(?=/s)|st|nd|rd|th|[{OTHER_SCRIPTS}][{OTHER_SCRIPTS} ]{{0,20}})| {UNIT_LETTER}"
    r"|(?: [A-Za-zÀ-ÖØ-öø-ž]{2,}){1,4})(?: ?/ ?(?:[A-Za-z]{2,6}|[smhgLK]))?(?: ?\^\{?(?:[23]|-[123])\}?|[²³])?$"
)
NOT_A_UNIT = re.compile(
    r"\b(?:pi|or|and|not|more|less|fewer|least|most|squared|cubed|factorial|hundred|dozen|thousand|\w+illion)\b"
    r"|以[上下]|[多或万萬亿億百]|千(?![克米瓦])|이[상하]|\b(?:или|более|менее|тыс|млн|млрд|миллион|миллиард)"
)
WITH_BRACKETS = re.compile(
    r"(?<![^\s;=])(?P<number>-?[\d.,/:]{0,30}\d|-?\\[dt]?frac\{\d+\}\{\d+\})"
    r" ?[(\[](?P<unit>(?:[^\W\d_]|[ /.'°%]|(?<=\w)-(?=[^\W\d]{2}))*(?:(?<=[a-z])\^?[23])?)[)\]]"
)
POWER_OF_TEN = re.compile(r"(?<![\d.^])10 ?(?:\^|\*\*) ?(?:[{(] ?([-+]?\d{1,3}) ?[})]|([-+]?\d{1,3})(?![\d.]))")
SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
NEEDS_ALGEBRA = re.compile(rf"\\[A-Za-z]|[\^!|√π²³{{]|\*\*|{MATHS_NAMES}|[\d)] ?\(")


def in_ascii(text: str) -> str:
    """Digits and punctuation only. Unicode's own folding would also turn `2²` into `22`."""
    text = LIST_COMMA.sub(", ", text).translate(ASCII)
    if text.isascii():
        return text
    text = re.sub(r"[^\D0-9]", lambda digit: str(unicodedata.decimal(digit[0])), text)
    text = re.sub("[¼-¾⅐-⅞]", lambda fraction: " " + unicodedata.normalize("NFKD", fraction[0]), text)
    return IN_MYRIADS.sub(_sum_of_myriads, text.replace("\N{FRACTION SLASH}", "/"))


def without_bold(formula: str) -> str:
    return re.sub(r"\\bf\b ?", "", BOLD_MARKS.sub(r"\1", BOLD_COMMAND.sub(r" \1", formula)))


def _sum_of_myriads(number: re.Match[str]) -> str:
    terms = re.findall(r"([\d.]+)(\D?)", number[0])
    total = sum((Decimal(count) * MYRIADS.get(scale, 1) for count, scale in terms), Decimal())
    return f"{total.normalize():f}"


def compare_literals(gold: str, answer: str) -> bool | None:
    """Whether the two are equal, or None if neither is a date and the gold is not words. Both are without styles."""
    dates = _read_date(gold), _read_date(answer)
    if any(dates):
        return dates[0] == dates[1]
    expected, given = (_items(text) for text in (gold, answer.rpartition("=")[2]))
    if not all(
        any(map(_is_word, item.split())) and re.fullmatch(r"[^\W\d_](?:[^\W\d_]|[ '-])*", item) for item in expected
    ):
        return None
    order = list if gold.startswith(("(", "[")) else sorted
    return order(map(str.casefold, expected)) == order(map(str.casefold, given))


def _items(text: str) -> list[str]:
    return [item.strip() for item in re.split(r", ?(?:and )?| and ", text.strip("()[] "))]


def _is_word(letters: str) -> bool:
    """As against a product of variables, such as `ab`, `xyz`, `mgh` or `kT`."""
    if re.fullmatch(rf"(?:{MATHS_NAMES})[a-z]?|inf(?:ty|inity)?|oo", letters) or re.fullmatch(
        "[\u0370-\u03ff]{1,2}", letters
    ):
        return False
    if not letters.isascii() or letters.casefold() in SHORT_WORDS or (letters.isupper() and len(letters) > 1):
        return True
    has_one_case = letters.islower() or letters.istitle()
    return (
        len(letters) > 2
        and has_one_case
        and letters not in ascii_lowercase
        and bool(re.search("(?i)[aeiouy]", letters))
    )


def _read_date(text: str) -> tuple[int, ...] | None:
    """Year, month and day; or, where day and month could be either way round, the numbers as they stand."""
    plain = re.sub(r"(?<=\d)(?:st|nd|rd|th)\b|,", "", text)
    if not re.search(r"\d{4}", plain):
        return None
    for layout in UNAMBIGUOUS_DATES:
        with suppress(ValueError):
            return datetime.strptime(plain, layout).timetuple()[:3]
    if re.fullmatch(DATE, text) and sorted(numbers := tuple(map(int, re.findall(r"\d+", text))))[1] <= 31:
        return numbers
    return None


class Number(NamedTuple):
    value: Fraction  # as written: 25 for `25%`
    rounded: bool  # written with a decimal point
    percent: bool
    unit: str = ""  # only a symbol, such as `km`: words have too many spellings to compare


def undecorate(text: str) -> str:
    """Drop what does not bear on a value: math delimiters, currency signs, spacing, a full stop."""
    text = re.sub(r",\\! ?|\{,\}", ",", without_bold(in_ascii(text)))
    text = re.sub(r"(?<!\\)\\[,;: ]|~", " ", text)
    text = WITH_BRACKETS.sub(_without_brackets, DECORATION.sub("", text))
    return " ".join(text.split()).removesuffix(".").strip()


def _without_brackets(found: re.Match[str]) -> str:
    """`8 (jars)` is 8, and `8 (km)` is 8 km. In `2 (xy)` the brackets hold a factor, and stay."""
    number, unit = found["number"], found["unit"].strip()
    if re.fullmatch(rf"(?:{UNIT_SYMBOL}|{UNIT_LETTER})(?:/\w+)?(?:\^?[23²³])?|°[CF]?|%|percent", unit):
        return f"{number} {re.sub('(?<=[a-z])(?=[23])', '^', unit)}"
    if NOT_A_UNIT.search(unit):
        return f"{number} {unit}"
    words = re.findall(r"[^\W\d_]+", unit)
    is_unit = any(_is_word(word) or re.fullmatch(UNIT_SYMBOL, word) for word in words)
    return number if not unit or (is_unit and not re.search(rf"\b(?:{MATHS_NAMES}) ", unit)) else found[0]


def unstyle(text: str) -> str:
    return " ".join(STYLED.sub(r" \1", text).split())


def read_number(text: str) -> Number | None:
    """The value of `1,200`, `25%`, `\\frac{1}{3}`, `18 dollars`, `x = 2 + 3` and the like; else None."""
    text = DEGREES.sub("", unstyle(text)).strip()
    text = re.sub(r"(?<![\d.,])[1-9]\d{0,2}(?:[, ]\d{3})+(?![\d,/])", lambda n: re.sub("[, ]", "", n[0]), text)
    if re.search(r"[,;<>]|!=|\b(?:or|and)\b|\\(?:ne|le|ge|pm|lor|quad)", text):
        return None
    text = text.rpartition("=")[2].strip()
    text, percent = re.subn(r" ?(?:\\?%|percent)$", "", text)
    text = re.sub("|".join(SCALES), lambda word: f"*{SCALES[word[0]]}", text)
    symbol = ""
    if (unit := UNIT.search(text)) and not NOT_A_UNIT.search(unit[0]):
        text, written = text[: unit.start()], unit[0].strip()
        symbol = (
            written.casefold().replace("lbs", "lb") if re.fullmatch(f"{UNIT_SYMBOL}|{UNIT_LETTER}", written) else ""
        )
    text = re.sub("(?<=10)⁻?[⁰¹²³⁴-⁹]+", lambda power: "^" + power[0].translate(SUPERSCRIPTS), text)
    text = re.sub(r"(?<=\d) ?x ?(?=1e)", "*", POWER_OF_TEN.sub(r"1e\1\2", text))
    text = re.sub(r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))", r" (\1\2/\3\4)", text)
    text = re.sub(r"(?<![\d.])(\d+) +(?:\((\d+/\d+)\)|(\d+/\d+))", r"(\1+\2\3)", text)  # a mixed number
    text = re.sub(r"\\times|\\cdot|\N{MULTIPLICATION SIGN}", "*", text)
    text = re.sub(r"(?<![\d.])0+(?=\d)", "", text).strip()
    if not re.fullmatch(r"(?:[-+*/(). 0-9]|(?<=\d)[eE](?=[-+]?\d{1,3}(?!\d)))+", text):
        return None
    value = evaluate(text)
    return None if value is None else Number(value, "." in text, bool(percent), symbol)


def evaluate(expression: str) -> Fraction | None:
    """The exact value of one line of numbers, brackets and + - * /. Nothing is passed to `eval`."""
    try:
        return _evaluate(ast.parse(expression, mode="eval").body, expression)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return None


def _evaluate(node: ast.expr, source: str) -> Fraction:
    if isinstance(node, ast.Constant):
        return Fraction(source[node.col_offset : node.end_col_offset])
    if isinstance(node, ast.UnaryOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_evaluate(node.operand, source))
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_evaluate(node.left, source), _evaluate(node.right, source))
    raise ValueError("not arithmetic")


def compare_plainly(gold: str, answer: str) -> bool | None:
    """Whether two undecorated answers are equal, or None where that takes algebra."""
    if gold == answer:
        return True
    if (same := compare_literals(unstyle(gold), unstyle(answer))) is not None:
        return same
    if "=" not in gold and (expected := read_number(gold)):
        # Alternatives are right only if each is: `1/2, 0.5`.
        offers = [read_number(offer) for offer in answer.split(", ")]
        if all(offers) or not NEEDS_ALGEBRA.search(answer):
            return all(given and _same_number(expected, given) for given in offers)
    words = [unstyle(text).strip("() ").casefold() for text in (gold, answer)]
    if words[0] == words[1] and re.fullmatch(r"[^\W\d_]{2,}[\w '-]*|[a-e]", words[0]):  # a name, a word, a choice
        return True
    if all(re.fullmatch(r"[^\W\d_]{4,}", word) for word in words):  # as products, `east` and `node_rank` would be equal
        return False
    return None


def _same_number(expected: Number, given: Number) -> bool:
    if expected.unit and given.unit and expected.unit != given.unit:
        return False
    pairs = [(expected.value, given.value)]
    if expected.percent != given.percent:  # `25%` is both 25 and 0.25
        pairs.append((expected.value / 100**expected.percent, given.value / 100**given.percent))
    rounded = expected.rounded or given.rounded
    return any(a == b or (rounded and round(a, DECIMALS) == round(b, DECIMALS) and close(a, b)) for a, b in pairs)


def close(a: Any, b: Any, tolerance: float = RELATIVE_TOLERANCE) -> bool:
    return bool(abs(a - b) * round(1 / tolerance) <= max(abs(a), abs(b)))
