from nudgeflow.evaluation.breakdown import LENGTH, assign_slices, compare_slices
from nudgeflow.problem import Problem

PROBLEMS = [
    Problem(str(row), "x" * length, dataset="one", meta={"row_id": str(row), "split": "test", **level})
    for row, (length, level) in enumerate(
        zip([1, 5, 5, 7, 7, 7, 9, 20], [{"level": "10"}] * 4 + [{"level": "9"}] * 3 + [{}], strict=True)
    )
]


def column(name, columns=None):
    return [slices.get(name) for slices in assign_slices(PROBLEMS, columns).values()]


def test_only_columns_with_a_few_values_are_chosen_unasked():
    assert list(assign_slices(PROBLEMS, None)["0"]) == ["level", LENGTH]
    assert column("level") == ["10"] * 4 + ["9"] * 3 + ["(none)"]


def test_a_column_may_be_named_as_the_file_spells_it():
    assert column("row_id", ["Row ID", "absent"]) == list("01234567")
    assert list(assign_slices(PROBLEMS, [])["0"]) == [LENGTH]


def test_equal_lengths_share_a_band():
    assert column(LENGTH) == ["1-5 characters"] * 3 + ["7-7 characters"] * 3 + ["9-20 characters"] * 2


def test_each_slice_has_its_own_paired_gain():
    def results(solved):
        return [
            {"id": name, "score": float(name in solved), "tokens": 3, "truncated": name == "7", "slices": slices}
            for name, slices in assign_slices(PROBLEMS, None).items()
        ]

    levels = compare_slices({"base": results("456"), "final": results("0145")})["level"]
    assert list(levels) == ["9", "10", "(none)"]
    assert [each["final_minus"]["base"]["delta"] for each in levels.values()] == [-1 / 3, 0.5, 0]
    assert [each["models"]["final"]["truncated"] for each in levels.values()] == [0, 0, 1]
