"""A prompt without its reference numbers and its opening. Only the row itself decides, so new rows change nothing."""

import re
from collections.abc import Iterator

from nudgeflow.data.sentences import sentences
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
DIGIT = re.compile(r"\d")
WORD = re.compile(r"[^\W\d_]+")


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
