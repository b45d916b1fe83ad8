"""Headers that no list knows, stray quotes, empty cells, and files that carry a schema."""

import json

import pandas as pd
import pytest

from nudgeflow.config.data import Source
from nudgeflow.data.readers import read_file
from nudgeflow.data.readers.folders import files_read, find_files, unread_names
from nudgeflow.errors import InputError

TROUBLES = {"billing": "was charged twice", "shipping": "never arrived", "quality": "broke at once"}
THINGS = ["kettle", "ladder", "lamp", "sofa", "drill", "tent"]
TICKETS = [(f"The {thing} {trouble}", team) for thing in THINGS for team, trouble in TROUBLES.items()]
BODY = "".join(f"{text},{team}\n" for text, team in TICKETS)


def rows(path):
    return [row for file in find_files(path) for row in read_file(file, Source(), lambda names: 0)]


def records(path):
    return [row.record for row in rows(path)]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="a.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "above", ["", "Weekly report\n\n", "Values,\n", "# Exported: 2023-06-12\n# By: Ann\n", "Exported by,Ann\n,\n"]
)
def test_an_unknown_header_is_found_by_its_shape(saved, above, delimiter):
    path = saved(f"{above}foo,bar\n{BODY}".replace(",", delimiter))
    assert records(path) == [{"foo": text, "bar": team} for text, team in TICKETS]


def test_commas_in_every_text_do_not_make_the_delimiter(saved):
    path = saved("foo\tbar\n" + "".join(f"Hello, {text}\t{team}\n" for text, team in TICKETS))
    assert records(path) == [{"foo": f"Hello, {text}", "bar": team} for text, team in TICKETS]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BODY, "has no header"),
        (f"Weekly report\n{BODY}", "has no header"),
        (f"Hi,billing\n{BODY}", "has no header"),
        ("What is 1 and 1?,2\nWhat is 2 and 2?,4\nAnd 3?,6\n", "has no header"),
        (f"Exported by,Ann\nfoo,bar\n{BODY}", "may be line 1 or line 2"),
        ("a,b;c\nx,1;2\ny,3;4\n", "`delimiter`"),
    ],
)
def test_a_table_without_one_clear_header_is_refused(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        rows(saved(text))


def test_a_workbook_needs_no_known_names(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"Read me": ["These are the tickets of May."]}).to_excel(book, sheet_name="notes", index=False)
        pd.DataFrame(TICKETS, columns=["foo", "bar"]).to_excel(book, sheet_name="rows", startrow=2)
    assert records(tmp_path / "a.xlsx") == [{"foo": text, "bar": team} for text, team in TICKETS]


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t"])
@pytest.mark.parametrize("last", [3, 15])
def test_stray_quotes_that_swallow_rows_are_refused(saved, separator, last):
    lines = [[text, team] for text, team in TICKETS]
    lines[2][0], lines[last][0] = '"Broken screen', 'It is 27"'
    text = "".join(separator.join(cells) + "\n" for cells in [["foo", "bar"], *lines])
    with pytest.raises(InputError, match=f"line 4 to line {last + 2}: stray quotes"):
        rows(saved(text))


@pytest.mark.parametrize(
    "cell",
    [
        "Hi, it broke\nPlease help",
        "Dear Ann,\n\nIt broke,\nBob",
        "\nWhy?",
        "Find (a,b)\nif a>1",
        "It is 1,000 kg\nWhy?",
    ],
)
def test_a_cell_may_have_several_lines(saved, cell):
    assert records(saved(f'foo,bar\n{BODY}"{cell}",quality\n'))[-1] == {"foo": cell, "bar": "quality"}


def test_among_cells_of_several_lines_only_the_classes_give_rows_away(saved):
    start = f'foo,bar\n"Dear Ann\nIt broke",quality\n{BODY}'
    assert records(saved(f'{start}"Swap a,b\nplease",quality\n'))[-1]["foo"] == "Swap a,b\nplease"
    with pytest.raises(InputError, match="line 22 to line 23: stray quotes"):
        rows(saved(f'{start}"Too small,billing\nIt is 27",quality\n'))


def test_undoubled_quotes_cost_one_row(saved):
    read = rows(saved(f'foo,bar\n{BODY}"A "big" box",quality\n{BODY}'))
    assert len(read) == 2 * len(TICKETS) + 1
    assert [(row.position, row.fault.reason) for row in read if row.fault] == [("line 20", "broken quoting")]


def test_an_empty_cell_is_none_in_every_format(saved, tmp_path):
    given = [{"foo": "It is late"}, *({"foo": text, "bar": team} for text, team in TICKETS)]
    given += [
        {"foo": f"Case {cell} again", "bar": cell} for cell in (None, float("nan"), "", " ", "nan", "<NA>", "#N/A")
    ]
    kept = [{"foo": "nan", "bar": label} for label in ("None", "N/A", "null", "NA")]
    frame = pd.DataFrame(given + kept)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    saved(frame.to_csv())
    saved("\n".join(map(json.dumps, given + kept)), "a.jsonl")
    expected = [row if row.get("bar") in TROUBLES else row | {"bar": None} for row in given] + kept
    for name in ("a.parquet", "a.xlsx", "a.csv", "a.jsonl"):
        assert records(tmp_path / name) == expected, name


def test_a_prompt_of_one_word_may_be_nan(saved):
    given = [{"id": f"T{n}", "word": word, "language": "en"} for n, word in enumerate([*THINGS, "nan"])]
    assert records(saved(json.dumps(given), "a.json")) == given


def test_the_datasets_library_names_its_classes(tmp_path):
    import datasets

    teams = datasets.ClassLabel(names=["billing", "shipping"])
    features = datasets.Features(label=teams, tags=datasets.Sequence(teams), more={"team": teams})
    columns = {"label": [1, -1], "tags": [[0, 1], []], "more": [{"team": 0}, {"team": None}]}
    dataset = datasets.Dataset.from_dict(columns, features=features)
    dataset.to_parquet(tmp_path / "a.parquet")
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(
        tmp_path / "saved", num_shards={"train": 2, "test": 1}
    )
    train = tmp_path / "saved/train"
    datasets.load_from_disk(train).map(lambda row: {"label": 0})  # leaves a cache in the folder
    expected = [
        {"label": "shipping", "tags": ["billing", "shipping"], "more": {"team": "billing"}},
        {"label": None, "tags": [], "more": {}},
    ]
    assert records(tmp_path / "a.parquet") == records(train) == expected
    assert [name[:6] for name in unread_names(train)] == ["cache-"]
    assert train / "state.json" in files_read(train)
    with pytest.raises(InputError, match=r"splits test, train.*saved/train"):
        rows(tmp_path / "saved")
    find_files(train)[0].unlink()
    with pytest.raises(InputError, match="lacks data-00000"):
        rows(train)


def test_structs_lose_their_padding(tmp_path):
    given = [{"calls": [{"arguments": {"room": "hall"}}]}, {"calls": [{"arguments": {"minutes": 0}}]}]
    pd.DataFrame(given).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame(given).to_feather(tmp_path / "a.arrow")
    assert records(tmp_path / "a.parquet") == records(tmp_path / "a.arrow") == given
