"""The metric `math`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from measuring import build, texts_of

CASES = [
    (r"So the answer is $\boxed{\frac{1}{2}}$.", ["0.5"], 1),
    ("The answer is 1/2.", [r"\frac{1}{2}"], 1),
    ("She has 3 left, so 1,018 in all.", ["It is 2 * 509 = <<2*509=1018>>1018\n#### 1,018"], 1),
    (r"\boxed{\sqrt{8}}", [r"2\sqrt{2}"], 1),
    ("It is 2", [r"2\sqrt{2}"], 0),
    (r"2\pi", ["2"], 0),
    (r"$(x+1)^2$", ["7", "x^2 + 2x + 1"], 1),
    (r"\boxed{[1, 2)}", ["[1, 2]"], 0),
    ("So the answer is 2^(1+2) - 2^-1", ["7.5"], 1),
    ("", ["3"], 0),
    ("3", ["It cannot be known"], None),
]


def test_equal_answers_match_in_any_form_and_from_any_thread(warnings):
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(build("math"), texts_of([case[:2] for case in CASES])).result()
    assert found.per_sample == [case[2] for case in CASES]
    assert "no answer in the reference 'It cannot be known'" in warnings()[0]


@pytest.mark.full
def test_an_endless_answer_scores_0_and_the_next_is_read(monkeypatch, warnings):
    monkeypatch.setattr("onetrunk.scoring.metrics.math_match._CPU_SECONDS", 1)
    rows = [(r"\boxed{9^{9^{9^9}} - 1}", ["1"]), ("1", ["1"])]
    assert build("math")(texts_of(rows)).per_sample == [0, 1]
    assert "gave up" in warnings()[0]


@pytest.mark.full
def test_the_worker_evaluates_no_text():
    program = """
import pytest, sympy
from onetrunk.scoring.metrics import math_worker
math_worker._forbid_evaluating()
for read in (sympy.sympify, sympy.parse_expr, sympy.Number):
    with pytest.raises((ValueError, TypeError)):
        read("len('text')")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
