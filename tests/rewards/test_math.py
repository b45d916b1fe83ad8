import subprocess
import sys
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.arithmetic import compare_plainly, undecorate
from nudgeflow.rewards.math_grader import MAX_ANSWER_CHARS, extract_answer
from nudgeflow.rewards.pool import Pool

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def verdict(grader, gold, response):
    return grader.grade([Problem("", "", answer=gold)], [response])[0].verdict


@pytest.mark.parametrize(
    "response",
    [
        "8 + 4 = 12\n#### 12",
        "#### 12\n#### 12",
        "A: 12",
        "Answer: `12`",
        "**Answer:** 12",
        "**Final Answer: 12**",
        "The answer is __12__.",
        "The answer is *12*.",
        "## Answer\n\n12",
        "#### Final Answer\n12 apples",
        "#### 1. Add them up\nThat makes 12.",
        "<answer>12</answer>",
        "<think>\\boxed{7}</think> It is 12.",
        "The answer is 12 apples in 3 bags.",
        "The answer is 12, because 3 * 4 is not 7.",
        "The answer is 12 (3 rows of 4).",
        "The answer is 12, not 13.",
        "The answer is 3 * 4 = 12.",
        "Answer: After 3 days she has 12 left.",
        "Answer: she makes **$12** in 3 days.",
        "The answer is 12. Check step 2.",
        "The answer is 12. I hope the answer is correct.",
        "The final answer is $12$. I hope it is correct.",
        "The answer is:\n$$\n12\n$$",
        "She pays $5 and $7, so she spends $12.",
        "In 3 days he reads **12** pages of the 40.",
        "\\boxed 12",
        "The answer is found by adding them.\n8 + 4 = 12",
        "\\boxed{12}, or 12.0",
        "\\fbox{12}",
        "\\boxed{\\boxed{12}}",
        "\\boxed{\\textbf{12}}",
        "\\boxed{12} so \\boxed{12}",
        "First $x=\\boxed{3}$, so the total is $\\boxed{12}$.",
        "\\boxed{7}\nWait, I miscounted. The total is \\boxed{12}.",
        "\\boxed{12}. This answer is consistent with step 2.",
        "12",
    ],
)
def test_the_answer_is_found(grader, response):
    assert verdict(grader, "12", response) == "correct"


@pytest.mark.parametrize(
    "response",
    [
        "\\boxed{11} or \\boxed{12}",
        "\\boxed{12} or \\boxed{11}",
        "\\boxed{11}\n\\boxed{12}",
        "$\\boxed{11}$, $\\boxed{12}$",
        "\\boxed{11}. Or maybe it is \\boxed{12}.",
        "\\boxed{11 \\text{ or } 12}",
        "\\boxed{x=11, x=12}",
        "\\boxed{12} or 13",
        "#### 11\n#### 12",
        "#### 11 12",
        "#### 11 or 12",
        "\\boxed{12}\n#### 11",
        "The answer is 12 or 13.",
        "The answer is **11** or **12**.",
        "The answer is 12. Or perhaps 13.",
        "The answer is 11. The answer is 12.",
        "The answer is either 12 apples or 13 apples.",
        "The answer is between 11 and 12.",
        "The answer is not 12.",
        "It could be 11, 13 or 12.",
        "The answer is 12 million.",
        "The answer is -12.",
        "The answer is 12x.",
        "\\boxed{12",
        "\\boxed{}",
        "\\boxed{x > 12}",
        "<think>The answer is 12",
    ],
)
def test_hedges_and_near_misses_are_wrong(grader, response):
    assert verdict(grader, "12", response) == "wrong"


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("1,200", "1200"),
        ("10,\\!080", "10{,}080"),
        ("\\$18.90", "18.9"),
        ("336^\\circ", "336"),
        ("15\\mbox{ cm}^2", "15"),
        ("25\\%", "0.25"),
        ("25", "25\\%"),
        ("1800000", "1.8 \\text{ million}"),
        ("0.00003", "3e-5"),
        ("0.00003", "3 \\times 10^{-5}"),
        ("1\\frac{4}{5}", "9/5"),
        ("-1\\frac{1}{2}", "-1.5"),
        ("\\frac13", "0.3333333"),
        ("x=5", "5"),
        ("5", "x = 5"),
        ("1024", "2^{10}"),
        ("\\frac{1}{3^{60}}", "3^{-60}"),
        ("6\\sqrt{5}", "6\\sqrt(5)"),
        ("2\\sqrt{5}", "\\sqrt{20}"),
        ("\\sqrt{2}", "1.41421356"),
        ("\\frac{\\sqrt{3}}{3}", "\\frac{1}{\\sqrt3}"),
        ("12\\pi", "12π \\text{ cm}^2"),
        ("0", "\\sin \\pi"),
        ("6-5i", "-5i+6"),
        ("(a+5)(b+2)", "ab+2a+5b+10"),
        ("y = 2x + 3", "2x - y + 3 = 0"),
        ("x^2+y^2=4", "2x^2+2y^2-8=0"),
        ("\\pm 7", "7, -7"),
        ("1 \\pm \\sqrt{19}", "1+\\sqrt{19}, 1-\\sqrt{19}"),
        ("k=3, 5, 8", "8, 3, 5"),
        ("k=3, 5, 8", "k=5, 8, 3"),
        ("1, 2", "x=2 \\text{ or } x=1"),
        ("x=1, y=2", "y=2, x=1"),
        ("(3, \\frac{\\pi}{2})", "\\left(3,\\pi/2\\right)"),
        ("(2,\\infty)", "x > 2"),
        ("x \\in [-2,7]", "[-2, 7]"),
        ("\\begin{pmatrix} 1/5 \\\\ -2 \\end{pmatrix}", "\\begin{pmatrix}0.2\\\\-2\\end{pmatrix}"),
        ("\\text{Evelyn}", "evelyn"),
        ("\\text{(C)}", "C"),
        ("52_8", "52_{8}"),
    ],
)
def test_equal_values(grader, gold, answer):
    assert verdict(grader, gold, f"\\boxed{{{answer}}}") == "correct"


@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        ("0.0000001", "0.0000002"),
        ("0", "0.0000001"),
        ("0", "10^{-30}"),
        ("2^{-100}", "2^{-99}"),
        ("\\frac{\\pi}{10^{40}}", "\\frac{\\pi}{10^{41}}"),
        ("(1, 2^{-100})", "(1, 2^{-99})"),
        ("x = 2^{-100}", "x = 2^{-99}"),
        ("2^{200}", "2^{200}+1"),
        ("100000000000000000000", "100000000000000000001"),
        ("\\frac13", "0.33"),
        ("x^2+y^2=4", "x^2+y^2=9"),
        ("x+y=5", "5"),
        ("x+2y-5=0", "0"),
        ("x+y=5", "x-y=5"),
        ("x=5", "y=5"),
        ("x > 2", "x \\ge 2"),
        ("x > 2^{-100}", "x > 2^{-99}"),
        ("\\sqrt2", "\\sqrt2 \\text{ or less}"),
        ("x + y > 2", "x - y > 7"),
        ("(3,4]", "[3,4]"),
        ("(1, 2)", "(2, 1)"),
        ("x=1, y=2", "x=2, y=1"),
        ("1, 2", "1, 2, 3"),
        ("k=3, 5, 8", "8"),
        ("7", "\\pm 7"),
        ("2", "2ab"),
        ("2", "2\\pi"),
        ("2", "2 pi"),
        ("5", "5!"),
        ("6", "6\\sqrt"),
        ("6", "6 + \\frac{1}"),
        ("2k", "2"),
        ("2 m", "2 n"),
        ("52_8", "52_9"),
        ("3:4", "3:5"),
        ("4:30 \\text{ p.m.}", "4:30 \\text{ a.m.}"),
        ("\\text{east}", "\\text{seat}"),
        ("east", "seat"),
        ("1", "\\frac{1}{0}"),
    ],
)
def test_different_values(grader, gold, answer):
    assert verdict(grader, gold, f"\\boxed{{{answer}}}") == "wrong"


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("8 (jars)", "8 jars", "7"),
        ("2.5 (sq. feet)", "5/2", "25"),
        ("3/4 [t-shirts]", "0.75", "3"),
        ("8 (km)", "8", "8 cm"),
        ("12 (cm2)", "12", "24"),
        ("3 ($)", "3", "4"),
        ("20 (%)", "0.2", "2"),
        ("3 (million)", "3000000", "3"),
        ("2 (xy)", "2xy", "2"),
        ("\uff17", "7", "1"),
        ("(3)", "-3", "3"),
        ("$(1,200.50)", "(1200.5)", "1200.5"),
        ("3-", "-3", "3"),
        ("3", "(3)", "-3"),
    ],
)
def test_a_gold_counts_as_it_was_typed(grader, gold, right, wrong):
    grades = grader.grade([Problem("", "", answer=gold)] * 2, [rf"\boxed{{{each}}}" for each in (right, wrong)])
    assert [grade.verdict for grade in grades] == ["correct", "wrong"]


def test_several_boxes_answer_a_question_with_several_roots(grader):
    assert verdict(grader, "-2, 5", "So $x = \\boxed{5}$ or $x = \\boxed{-2}$.") == "correct"


def test_plain_numbers_need_no_sympy_and_no_worker():
    script = """
import subprocess, sys
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import open_grader
del subprocess.Popen
with open_grader(RewardSettings()) as grader:
    responses = ["8 - 2 = 6\\n#### 6", "#### 6 - = #2", "8 - 2 = 5\\n###", "\\ufffdq7x", ""]
    print([grade.reward for grade in grader.grade([Problem("", "", answer="6")] * 5, responses)])
print(sorted({"sympy", "torch"} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.splitlines() == ["[1.0, 0.0, 0.0, 0.0, 0.0]", "[]"]


def test_the_plain_comparison_agrees_with_algebra():
    numbers = [
        "0",
        "-3",
        "25",
        "25\\%",
        "0.25",
        "\\frac{1}{4}",
        "1/3",
        "0.333333",
        "0.33",
        "20+5",
        "0.0000001",
        "1,200",
    ]
    pairs = [(gold, answer) for gold in numbers for answer in numbers]
    pool = Pool("nudgeflow.rewards.algebra:grade_algebra", RewardSettings(workers=1))
    try:
        symbolic = {pair: grade.verdict == "correct" for pair, grade in zip(pairs, pool.map(pairs), strict=True)}
    finally:
        pool.close()
    assert {pair: compare_plainly(*pair) for pair in pairs} == symbolic


PIECES = ["\\boxed{", "}", "{", "####", "Answer:", "$", "**", "\n", " ", "or", "\\frac", "\\", "=", "(", ")", ",", "."]
PIECES += ["1", "07", "-", "/", "%", "e", "x", "million", "\\text{", "\x00", "٣", "\ud800"]
garbage = st.one_of(st.text(), st.lists(st.sampled_from(PIECES), max_size=25).map("".join))


@seeded
@given(garbage, garbage)
def test_any_text_gives_a_bounded_answer_or_none(response, gold):
    answer = extract_answer(response)
    assert answer is None or 0 < len(answer) <= MAX_ANSWER_CHARS
    gold, answer = undecorate(gold), undecorate(answer or "")
    assert compare_plainly(answer, answer) is True
    assert not compare_plainly("9973", answer)
    assert not compare_plainly(gold, "9973")
    assert not (compare_plainly(gold, answer) and compare_plainly(gold, f"{answer}, 9973"))  # a hedge earns nothing


@seeded
@given(response=garbage)
def test_garbage_is_wrong_and_never_an_error(grader, response):
    assert verdict(grader, "\\sqrt{9973}", response) == "wrong"


@seeded
@given(
    st.lists(st.sampled_from(["we", "add", "17", "or", "so", "é", "٣", "\n"])).map(" ".join),
    st.fractions(max_denominator=50),
    st.sampled_from(["\\boxed{{{}}}", "#### {}", "The answer is {}.", "Answer: **{}**", "So we get ${}$."]),
)
def test_a_stated_number_is_read_back_whatever_precedes_it(reasoning, number, form):
    answer = undecorate(extract_answer(f"{reasoning}\nThat is all there is to it. {'-' * 80}\n{form.format(number)}"))
    assert Fraction(answer) == number


@pytest.mark.parametrize(
    "piece", ["\\boxed{", "\\boxed{1}", "{", "1", "1,", "$", "\\(", "**1", " ", "answer is ", "(1"]
)
def test_a_huge_repetitive_response_is_wrong(grader, piece):
    assert verdict(grader, "12", piece * 100_000) == "wrong"


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("4.5e33", r"\boxed{4.5 \times 10^{33}}"),
        ("4.5e33", r"\boxed{4.5\cdot10^{33} \mathrm{~erg/s}}"),
        ("4.5e33", "So the star gives off 4.5 x 10^33 in all."),
        ("3e-7", "The answer is 3\u00d710⁻⁷"),
        (r"2.5\times10^3", r"\boxed{2.5e3}"),
        (r"\frac{1}{2}\times10^3", r"\boxed{500}"),
        ("9.8", r"\boxed{9.8 m/s^2}"),
        ("12", r"\boxed{12 V}"),
        ("1200", "答案是\uff11\uff0c\uff12\uff10\uff10。"),
        ("36", "الجواب: ٣٦"),
        ("36", "所以答案是36。"),
        ("36", r"\boxed{36个}"),
        ("36", "答えは36です。"),
        ("36", "정답은 36입니다."),
        ("36", "Ответ: 36 рублей"),
        ("35000", "答案是3万5000。"),
        ("2.5", r"\boxed{2½}"),
        ("12, 8", "The answer is 12 hens and 8 goats."),
        (r"\arcsin(x)", r"\boxed{arcsin(x)}"),
        (r"e^{2x}", r"\boxed{exp(2x)}"),
        (r"\sqrt{2(x+1)}", "The answer is sqrt(2*(x+1))"),
        (r"\frac{\sqrt3}{2}", r"\boxed{\mathbf{\frac{\sqrt{3}}{2}}}"),
        ("5", r"\boxed{**5**}"),
        ("2x+1", "The answer is **2**x + 1"),
        ("x^2+y^2", "The answer is x**2 + y**2"),
        ("xyz", r"\boxed{zyx}"),
        ("mgh", r"\boxed{g h m}"),
        ("Amy", r"\boxed{\text{amy}}"),
        ("Amy, Bob", r"\boxed{Bob and Amy}"),
        ("2024-03-05", "It falls on 2024-03-05 that year."),
        ("2024-03-05", r"\boxed{March 5th, 2024}"),
    ],
)
def test_an_answer_counts_as_people_type_it(grader, gold, response):
    assert verdict(grader, gold, response) == "correct"


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("6.1e23", r"\boxed{6.1 \times 10^{22}}"),
        ("3e-17", r"\boxed{4 \times 10^{-17}}"),
        ("5 m", r"\boxed{5 km}"),
        ("36", "4 * 9 = 36\n再减去6\uff0c答案是30。"),
        ("36", "答案是30或36。"),
        ("36", "答案不是36"),
        ("36", r"\boxed{36以上}"),
        ("3", r"\boxed{3万}"),
        ("22", r"\boxed{2²}"),
        ("12", "The answer is 12 hens and 8 goats."),
        ("2", "The answer is **2**x + 1"),
        ("BAC", r"\boxed{ABC}"),
        ("Amy", r"\boxed{May}"),
        ("tea", r"\boxed{eat}"),
        ("no", r"\boxed{on}"),
        ("Amy, Bob", r"\boxed{May, Bob}"),
        ("2024-03-05", r"\boxed{2024-05-03}"),
        ("2024-03-05", r"\boxed{2016}"),
        ("2016", r"\boxed{2024-03-05}"),
        ("3/5/2024", r"\boxed{6/10/2024}"),
    ],
)
def test_what_only_looks_alike_is_wrong(grader, gold, response):
    assert verdict(grader, gold, response) == "wrong"
