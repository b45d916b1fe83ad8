"""Any input gives rows or an InputError, and a well-formed table comes back as written."""

import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
from hypothesis import given, settings
from hypothesis import strategies as st

from nudgeflow.config.data import Source
from nudgeflow.data.ingest import ingest_files, read_entries, read_rejects
from nudgeflow.data.layouts import LAYOUTS
from nudgeflow.data.layouts.maths import marked_answer
from nudgeflow.errors import InputError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

KEYS = ["input", "output", "inputs", "outputs", "fn_name", "testtype", "role", "content", "ground_truth", "tests"]
PIECES = [
    "####",
    "\\boxed{",
    "}",
    "\n",
    "Human:",
    "\n\nAssistant:",
    "assert ",
    "[",
    '"',
    "1",
    "f",
    "user",
    "functional",
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner) | inner.map(json.dumps),
    max_leaves=5,
)
OPTIONAL = dict.fromkeys(["solutions", "metadata", "private_test_cases", "extra_info"], values)
records = st.sampled_from(list(LAYOUTS.values())).flatmap(
    lambda layout: st.fixed_dictionaries(dict.fromkeys(sorted(layout.needs), texts | values), optional=OPTIONAL)
)


def read(content, name):
    """The kept problems, having checked that every row is accounted for."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / name).write_bytes(content)
        try:
            counts = ingest_files("out", [folder / name], Source(), folder)
        except InputError as error:
            assert name in str(error)
            return []
        kept = [entry.problem for entry in read_entries(folder, "out") if not entry.reason]
        assert len(kept) == counts["kept"] == counts["rows"] - len(list(read_rejects(folder, "out")))
        assert all(
            problem.text and (problem.gold_text or problem.tests or problem.kind == "dialogue") for problem in kept
        )
        return kept


def sound_files():
    rows = [{"question": f"Is {n}, é?", "answer": str(n)} for n in range(3)]
    parquet, xlsx, book = io.BytesIO(), io.BytesIO(), openpyxl.Workbook()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet)
    for cells in [rows[0], *(row.values() for row in rows)]:
        book.active.append(list(cells))
    book.save(xlsx)
    lines = "\n".join(map(json.dumps, rows))
    return {
        "a.jsonl": lines.encode(),
        "b.jsonl": lines.encode("utf-16"),
        "a.jsonl.gz": gzip.compress(lines.encode(), mtime=0),
        "a.json": json.dumps(rows, indent=1).encode(),
        "a.csv": b'question,answer\n"Is, it?",1\nAnd this?,2\n',
        "a.parquet": parquet.getvalue(),
        "a.xlsx": xlsx.getvalue(),
    }


FILES = sound_files()


@seeded
@given(st.sampled_from(list(FILES)), st.floats(0, 1), st.integers(0, 9) | st.just(10**6), st.binary(max_size=9))
def test_a_damaged_file_gives_rows_or_a_clear_error(name, where, cut, inserted):
    content, at = FILES[name], int(where * len(FILES[name]))
    read(content[:at] + inserted + content[at + cut :], name)
    read(content[:at] + inserted + content[at + len(inserted) :], name)


@seeded
@given(st.sampled_from(list(FILES)), st.binary() | texts.map(str.encode))
def test_any_bytes_give_rows_or_a_clear_error(name, content):
    read(content, name)


@seeded
@given(records)
def test_any_cells_give_a_problem_or_a_reject(record):
    read(json.dumps(record).encode(), "a.jsonl")


@seeded
@given(
    st.text('ab é,;|\t"\n', max_size=12), st.sampled_from(",;\t|"), st.sampled_from(["utf-8-sig", "utf-16", "utf-8"])
)
def test_a_table_comes_back_as_written(middle, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["question", "answer"], [f"Q{middle}?", "025"]])
    found = [(row.prompt, row.answer) for row in read(text.getvalue().encode(encoding), "a.csv")]
    like_two_rows = delimiter in middle.rpartition("\n")[0]  # which stray quotes would have joined
    assert found == [(f"Q{middle}?", "025")] or (like_two_rows and not found)


@seeded
@given(
    st.text("ab{} \n$"), st.recursive(st.sampled_from(["1", r"\{", "x"]), lambda inner: inner.map(r"\f{{{}}}2".format))
)
def test_the_last_box_is_found_whole(noise, answer):
    assert marked_answer(rf"\boxed{{0}}{noise}\boxed{{{answer}}}{noise}") == answer
