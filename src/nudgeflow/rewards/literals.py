"""Words and dates as answers to maths problems. As algebra, `Amy` would equal `May`, and a date be a subtraction."""

import re
from contextlib import suppress
from datetime import datetime
from string import ascii_lowercase

FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp"
MATHS_NAMES = rf"{FUNCTIONS}|sqrt|pi"
DATE = r"\d{4}-\d\d?-\d\d?|\d{4}/\d\d?/\d\d?|\d\d?(?:-\d\d?-|/\d\d?/|\.\d\d?\.)\d{4}"
UNAMBIGUOUS_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y")
SHORT_WORDS = ("no", "on", "up", "in")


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
