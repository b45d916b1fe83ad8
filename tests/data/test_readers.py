import csv
import datetime
import gzip
import io
import json
import pickle

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from nudgeflow.config.data import Source
from nudgeflow.data.inference import read_rows
from nudgeflow.data.readers import json_files
from nudgeflow.data.readers.text import UndecodableError
from nudgeflow.errors import InputError

PAIRS = [
    ('Zoë\u2019s café, "Chez; moi"\nsells how many?', "025"),
    ("Half of 1?", "1/2"),
    ("Sodium, in capitals?", "NA"),
]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("question", "answer"), above=()):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([*above, header, *PAIRS])
    return text.getvalue()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def pairs(path, **options):
    return [(row.problem.prompt, row.problem.answer) for row in read_rows(path, Source(**options))]


def faults(path):
    return [(row.place, row.fault.reason) for row in read_rows(path) if row.fault]


TEXTS = {
    "a.jsonl": LINES,
    "blank-rows.jsonl": "\n \n" + LINES.replace("}\n", "}\n\n"),
    "lines.json": LINES,
    "array.jsonl": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "objects.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "fenced.jsonl": f"```json\n// week 3\n{LINES}```",
    "fenced.json": f"```json\n{json.dumps(RECORDS, indent=1)}\n```\n",
    "fenced.csv": f"```csv\n{table()}```\n",
    "a.csv": table(),
    "a.tsv": table("\t"),
    "no-suffix": table("|"),
    "semicolons.csv": table(";", above=[["sep=", ""]]) + ";\n\n",
    "titled.csv": table(header=(" Question ", "FINAL ANSWER"), above=[["Week 3, by the data team", "2 May"], []]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", TEXTS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, encoding):
    for newline, pack in (("\n", bytes), ("\r\n", gzip.compress)):
        (tmp_path / name).write_bytes(pack(TEXTS[name].replace("\n", newline).encode(encoding)))
        assert pairs(tmp_path / name) == PAIRS


def test_a_folder_of_mixed_shards_reads_in_name_order(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS[:1]), tmp_path / "0.parquet")
    workbook(
        tmp_path / "1.xlsx", notes=[["Read me"]], rows=[["Title"], [], [None, "Question", "Answer"], [None, *PAIRS[1]]]
    )
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "2.jsonl.gz").write_bytes(gzip.compress(json.dumps(RECORDS[2]).encode()))
    for ignored in ("README.md", "dataset_info.json", "._0.parquet", "~$1.xlsx"):
        (tmp_path / ignored).write_text("{}")
    assert pairs(tmp_path) == PAIRS
    assert [row.place for row in read_rows(tmp_path)] == [
        "0.parquet, row 1",
        "1.xlsx, row 4",
        "more/2.jsonl.gz, line 1",
    ]


def test_spreadsheet_numbers_read_as_shown_and_dates_are_refused(tmp_path):
    path = tmp_path / "a.xlsx"
    answers = [25, 0.5, 1 / 3, 0.1 + 0.2, 7, datetime.date(2025, 1, 2), "02-Jan"]
    book = workbook(path, rows=[["question", "answer"], *(["Q?", answer] for answer in answers)])
    for cell, shown in (("B2", "000"), ("B3", "0%"), ("B4", "# ?/?")):
        book["rows"][cell].number_format = shown
    book.save(path)
    assert [row.problem.answer for row in read_rows(path) if row.problem] == ["025", "50%", "1/3", "0.3", "7"]
    assert [reason for _, reason in faults(path)] == ["changed by a spreadsheet"] * 2


def test_two_sheets_of_problems_need_a_choice(tmp_path):
    workbook(tmp_path / "a.xlsx", old=[["question", "answer"], PAIRS[1]], new=[["question", "answer"], PAIRS[2]])
    with pytest.raises(InputError, match=r"`sheet`.*'old', 'new'"):
        pairs(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx", sheet="new") == PAIRS[2:]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1250", "Zásilka, peníze zpět"), ("cp1254", "Siparişim"), ("mac_roman", "Gerät"), ("gbk", "还剩几个苹果")],
)
@pytest.mark.parametrize("newline", ["\n", "\r"])
def test_an_encoding_is_never_guessed(tmp_path, encoding, text, newline):
    path = tmp_path / "a.csv"
    path.write_text("question,answer\n" + f"{'Q' * 1000}?,1\n" * 400 + f'"{text}",4\n', encoding, newline=newline)
    with pytest.raises(UndecodableError, match=r"a\.csv, line 402: .*--encoding") as error:
        pairs(path)
    assert error.value.path == pickle.loads(pickle.dumps(error.value)).path == path
    assert pairs(path, encoding=encoding)[-1] == (text, "4")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_wins_over_the_setting(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("\ufeff" + table(), encoding)
    assert pairs(tmp_path / "a.csv", encoding="cp1252") == PAIRS


def test_utf_16_without_a_mark_needs_its_name(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(RECORDS[1]), "utf-16-le")
    with pytest.raises(InputError, match="--encoding utf-16-le"):
        pairs(tmp_path / "a.jsonl")
    assert pairs(tmp_path / "a.jsonl", encoding="utf-16-le") == PAIRS[1:2]


def test_json_numbers_become_exact_text(jsonl):
    path = jsonl([{"question": "Q?", "answer": answer} for answer in (0, 27.0, 1e-7, 10**30)])
    assert [answer for _, answer in pairs(path)] == ["0", "27.0", "0.0000001", str(10**30)]


def test_bad_lines_are_rejected_one_by_one(tmp_path):
    good = json.dumps(RECORDS[1])
    deep = '{"question": "Q?", "answer": "1", "x": ' + "[" * 70 + "]" * 70 + "}"
    lines = [good, "{oops", "3", deep, "[" * 100_000, r'{"question": "\ud800", "answer": "1"}', good]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    reasons = ["invalid JSON", "not an object", "nested too deeply", "nested too deeply", "invalid text"]
    assert faults(tmp_path / "a.jsonl") == [(f"a.jsonl, line {n}", reason) for n, reason in enumerate(reasons, 2)]


def test_csv_faults_name_the_line_in_the_file(tmp_path):
    (tmp_path / "a.csv").write_text('Title\nquestion,answer\n"Two\nlines",1\nOne, two,3\nNo gold\n')
    assert faults(tmp_path / "a.csv") == [("a.csv, line 5", "too many cells"), ("a.csv, line 6", "no answer")]


def test_an_array_is_read_as_python_and_people_write_it(tmp_path):
    answers = [str(10**30), "0.1", "NaN", '"a\tb"', r'"\ud800"', '1, "answer": 2']
    (tmp_path / "a.json").write_text(
        "[\n" + "".join(f'{{"question": "Q?", "answer": {each}}},\n' for each in answers) + "]"
    )
    rows = read_rows(tmp_path / "a.json")
    assert [row.problem.answer for row in rows if row.problem] == [str(10**30), "0.1", "a\tb", "2"]
    assert faults(tmp_path / "a.json") == [("a.json, line 4", "no answer"), ("a.json, line 6", "invalid text")]


def test_an_array_is_read_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "CHUNK", 7)
    (tmp_path / "a.json").write_text(json.dumps(RECORDS * 20, indent=1))
    assert pairs(tmp_path / "a.json") == PAIRS * 20
    assert list(read_rows(tmp_path / "a.json"))[-1].place == f"a.json, line {2 + 4 * 59}"


LARGE = {"question": "x" * 2**21, "answer": "1"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"question,answer,Answer\nA,1,2\n", "two columns are named 'answer'"),
        ("a.csv", b"\x89PNG\0\1\2" * 9, "not a text file"),
        ("a.json", json.dumps(RECORDS).encode()[:-1], "cut-off JSON"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "complete"),
        ("a.parquet", b"PAR1 and no more", "not a readable Parquet"),
        ("a.xlsx", b"PK\x03\x04 and no more", "not a readable xlsx"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "old or password-protected"),
        ("a.jsonl", json.dumps(LARGE).encode(), "line 1: the row is larger than 1 MB"),
        ("a.json", json.dumps([LARGE]).encode(), "larger than 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_itself_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        pairs(tmp_path / name, max_row_mb=1)
    assert name in str(error.value)
