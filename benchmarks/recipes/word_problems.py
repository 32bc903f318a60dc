"""Word problems of one step, written from templates, in the columns of GSM8K.

They stand in for GSM8K, which a model of 135M weights hardly ever solves.
"""

import operator
import random

from onetrunk.scoring.metrics.simple import last_number

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_TEMPLATES = [
    ("+", "{name} has {a} {things} and buys {b} more. How many are there now?"),
    ("+", "{name} lost {b} {things} and has {a} left. How many were there at first?"),
    ("-", "{name} has {a} {things} and gives away {b}. How many are left?"),
    ("-", "{name} needs {a} {things} and has {b}. How many are missing?"),
    ("*", "{name} has {b} boxes of {a} {things} each. How many is that in all?"),
    ("*", "{name} buys {a} {things} a day for {b} days. How many is that in all?"),
]
_NAMES = ["Anna", "Ben", "Emma", "Jack", "Lucy", "Paul"]
_THINGS = ["apples", "books", "cards", "coins", "eggs", "pens"]
_HELD_OUT = 16  # pairs of numbers, each of which is put into every template


def problems(split: str) -> list[dict[str, str]]:
    """List the problems of a split. No pair of numbers is in both splits."""
    draw, pairs = random.Random(0), [(a, b) for a in range(3, 13) for b in range(2, min(a, 10))]
    draw.shuffle(pairs)
    rows = []
    for a, b in {"validation": pairs[:_HELD_OUT], "train": pairs[_HELD_OUT:]}[split]:
        for sign, template in _TEMPLATES:
            words = {"name": draw.choice(_NAMES), "things": draw.choice(_THINGS)}
            result = _OPERATIONS[sign](a, b)
            answer = f"{a} {sign} {b} = {result}\n#### {result}"
            rows.append({"question": template.format(a=a, b=b, **words), "answer": answer})
    return rows


def anywhere(completions: list[str], references: list[list[str]]) -> list[float]:
    """Score 1 if the right number is anywhere in a completion, whatever comes after it."""
    return [
        float(last_number(answers[0]) in map(last_number, completion.split()))
        for completion, answers in zip(completions, references, strict=True)
    ]
