"""Twins, and the rows of one `group_by` value, never stand on both sides of a split."""

import json
import random
from collections import defaultdict

import pytest

from nudgeflow.config.data import DataSettings
from nudgeflow.data.identity import known_ids, normalise, question_id, seen_in_training
from nudgeflow.data.prepare import split_of
from nudgeflow.data.readers.folders import write_order
from nudgeflow.data.twins import twin_text
from nudgeflow.errors import InputError
from nudgeflow.problem import Problem, read_problems

SPLITS = ("train", "validation", "holdout")
TEXT = "The courier left my radio in the rain."
KNOWN_FORMS = ["{text} ref {n}7.", "Any news? {text}", "Hi, any update on this?\n{text} My reference is AB-{n}."]


def words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghiklmnoprstu", k=6)) for _ in range(count))


def tickets(form="{text}", numbers=range(300)):
    return [
        {"text": form.format(text=f"{words(n, 12)}.", n=n, own=words(f"{form}{n}", 3)), "label": "abc"[n % 3], "n": n}
        for n in numbers
    ]


def rows_of(output, *splits):
    return [problem for split in splits or SPLITS for problem in read_problems(output / f"{split}.jsonl")]


def placed(output, column="n"):
    found = defaultdict(set)
    for split in SPLITS:
        for problem in rows_of(output, split):
            found[problem.meta.get(column)].add(split)
    return found


def shared(text, **fields):
    return normalise(twin_text(Problem("", text, **{"kind": "general"} | fields), text))


@pytest.mark.parametrize(
    "form",
    [
        *("{} Order 36296.", "{} (ticket #12)", "[#48213] {}", "{} Ref: X9", "{} Case no. 17", "{} ORD-20931"),
        *("{} My order number is 1234-5678.", "48213\n{}", "Re: Fwd: {}", "Good morning, just following up - {}"),
    ],
)
def test_references_and_stock_openings_are_set_aside(form):
    assert shared(form.format(TEXT)) == normalise(TEXT)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("Please order 500 boxes and transfer 250000 to the shop by 2024.", {}),
        ("The invoice 1200.50 that you sent to me is too high.", {}),
        ("Hello Kitty stickers were missing from the box again. Thanks.", {}),
        ("Any news about my refund would be most welcome.", {}),
        ("Can you refer me to the refund desk for 2 items?", {}),
        ("Help\n\ninvoice order 12345", {}),
        ("n aaa bbb 123456", {}),
        ("How many groups of order 1024 are there in all?", {"kind": "math"}),
        ("How many groups of order 1024 are there in all?", {"lettered": True}),
        (f"{TEXT} Order 36296.", {"answer": {"order": "36296"}}),
    ],
)
def test_content_stays(text, fields):
    assert shared(text, **fields) == normalise(text)


def test_the_thing_that_a_number_names_stays():
    order, other, invoice = (
        f"My {what} has still not come to me." for what in ("order 1234", "order 98765", "invoice 1234")
    )
    assert shared(order) == shared(other) != shared(invoice)


def test_twins_join_the_plain_row_which_keeps_its_split(prepared):
    _, plain = prepared({"a": tickets()})
    for split in SPLITS:
        assert {(split_of(row.id, DataSettings()), row.group) for row in rows_of(plain, split)} == {(split, "")}
    counts, output = prepared({"a": [row for form in ["{text}", *KNOWN_FORMS] for row in tickets(form)]})
    assert placed(output) == placed(plain) == placed(prepared({"a": tickets(KNOWN_FORMS[0])})[1])
    assert counts["dropped"]["a"] == {}
    rows = rows_of(output)
    assert {(row.meta["n"], row.group) for row in rows} == {(row.meta["n"], row.id) for row in rows_of(plain)}
    assert all(question_id(row) == row.id for row in rows)


def test_a_twin_with_any_other_opening_is_kept_out_of_training(prepared):
    forms = ["{text}", *(f"{{own}}{mark} {{text}}" for mark in (".", "!", "?", "!!", ":"))]
    rows = [row for form in forms for row in tickets(form)]
    _, output = prepared({"a": rows})
    assert not [splits for splits in placed(output).values() if len(splits) > 1]
    assert 0.08 < len(rows_of(output, "holdout")) / len(rows) < 0.12
    groups = {(row.meta["n"], row.group) for row in rows_of(output)}
    assert len(groups) == len({group for _, group in groups} - {""}) == 300


@pytest.mark.parametrize("then", ["{text}", KNOWN_FORMS[0], "{own}. {text}"])
@pytest.mark.parametrize("now", ["{text}", "{text} Ticket #{n}", "Any news? {text}", "{own}! {text}"])
def test_a_twin_of_a_trained_row_is_known_after_that_row_has_left(prepared, then, now):
    trained = rows_of(prepared({"a": tickets(then, range(100))})[1], "train")
    later = rows_of(prepared({"a": tickets(now, range(50, 150))})[1])
    twins = {row.id for row in later if row.meta["n"] in {each.meta["n"] for each in trained}}
    assert twins and seen_in_training(later, known_ids(trained)) == twins


def test_a_closing_that_many_share_makes_no_twins(prepared):
    form = "{own}. Please answer me as soon as you possibly can, and thank you."
    counts, output = prepared({"a": [row | {"label": "a"} for row in tickets(form)]})
    assert counts["dropped"]["a"] == {} and not any(row.group for row in rows_of(output))
    assert not seen_in_training(rows_of(output, "holdout"), known_ids(rows_of(output, "train")))


def test_short_rows_from_a_few_templates_are_split_one_by_one(prepared):
    rows = [
        {"subject": "Help", "body": f"{'ab'[n % 2] * 3} order {10000 + n}", "team": "ab"[n % 2]} for n in range(500)
    ]
    counts, output = prepared({"a": rows})
    assert 35 < counts["holdout"] < 65 and not any(row.group for row in rows_of(output))
    assert not seen_in_training(rows_of(output, "holdout"), known_ids(rows_of(output, "train")))


def test_a_twin_of_a_benchmark_row_is_not_trained_on(prepared):
    datasets = {"a": tickets("{text} ref 1{n}"), "b": tickets("{text} ref 2{n}", range(100))}
    assert set(placed(prepared(datasets, benchmarks=["b"])[1])) == set(map(str, range(100, 300)))


def customers(numbers):
    return [row | {"Customer ID": f"c{row['n'] % 100}"} for row in tickets(numbers=numbers)]


def test_a_customers_rows_share_a_split_and_a_group(prepared):
    test = customers(range(900, 1000))
    counts, output = prepared({"a": customers(range(300)), "b": test}, group_by="Customer ID", benchmarks=["b"])
    assert counts["dropped"]["a"] == {}
    assert {len(splits) for splits in placed(output, "customer_id").values()} == {1}
    groups = {(row.meta["customer_id"], row.group) for row in rows_of(output)}
    assert len(groups) == len({group for _, group in groups}) == 100
    trained = known_ids(rows_of(output, "train"))
    assert not seen_in_training(read_problems(output / "benchmarks/b.jsonl"), trained)

    _, later = prepared({"a": customers(range(300, 400))}, group_by="Customer ID")
    assert placed(later, "customer_id") == placed(output, "customer_id")
    assert seen_in_training(rows_of(later), trained) == {row.id for row in rows_of(later, "train")}
    assert not any(row.group for row in rows_of(later))


def test_a_correction_without_the_column_stays_with_its_customer(prepared, tmp_path):
    (folder := tmp_path / "a").mkdir()
    for name, rows in (("old", customers(range(300))), ("new", [row | {"label": "z"} for row in tickets()])):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_order(folder, [["old.jsonl"], ["new.jsonl"]])
    before, after = (prepared({"a": rows}, group_by="customer_id")[1] for rows in (folder / "old.jsonl", folder))
    assert placed(after) == placed(before)


def test_twins_of_two_customers_do_not_cross_a_split(prepared):
    rows = [row | {"who": f"{k}-{row['n']}"} for k, form in enumerate(KNOWN_FORMS) for row in tickets(form)]
    assert {len(splits) for splits in placed(prepared({"a": rows}, group_by="who")[1]).values()} == {1}


def test_a_missing_or_empty_group_column_is_refused(prepared):
    with pytest.raises(InputError, match=r"a\.jsonl of the dataset 'a' has no such column.*'customer_id'"):
        prepared({"a": customers(range(100))}, group_by="customer")
    with pytest.raises(InputError, match="empty in all of 'a'"):
        prepared({"a": [row | {"who": ""} for row in tickets()]}, group_by="who")
