import csv
import datetime
import gzip
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from nudgeflow.config.data import Source
from nudgeflow.data.readers import json_files
from nudgeflow.data.rows import read_rows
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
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


def test_another_script_is_not_guessed(tmp_path):
    (tmp_path / "a.csv").write_bytes("question,answer\nСколько?,4\n".encode("cp1251"))  # noqa: RUF001
    with pytest.raises(InputError, match="`encoding`"):
        pairs(tmp_path / "a.csv")
    assert pairs(tmp_path / "a.csv", encoding="cp1251") == [("Сколько?", "4")]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_rows_appended_in_windows_1252_leave_the_utf_8_ones_alone(tmp_path, mark):
    (tmp_path / "a.csv").write_bytes(f"{mark}question,answer\nZoë has 5 €?,5\n".encode() + b"A caf\xe9?,1\n")
    assert pairs(tmp_path / "a.csv") == [("Zoë has 5 €?", "5"), ("A café?", "1")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_late_in_a_file(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("question,answer\n" + f"{'Q' * 1000}?,1\n" * 300 + "£5?,5\n", encoding)
    assert pairs(tmp_path / "a.csv")[-1] == ("£5?", "5")


def test_one_row_of_another_script_among_english_ones_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n" + "How many?,1\n" * 100 + "还剩几个苹果,2\n", "gbk")
    with pytest.raises(InputError, match="`encoding`"):
        pairs(tmp_path / "a.csv")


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
