"""The program behind the metric `math`. It answers each line of JSON with one."""

import json
import logging
import re
import signal
import sys
from functools import lru_cache
from importlib import import_module
from typing import Any, NoReturn

import math_verify
from latex2sympy2_extended import latex2sympy
from sympy import Float, Integer
from sympy.parsing import sympy_parser

_DELIMITED = re.compile(r"\\boxed|\\fbox|(?<!\\)\$[^$]+\$|\\\(|\\\[")
_COMMAND = re.compile(r"\\(text\w*|mathrm|mbox|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_POWER = re.compile(r"\*\*\s*(-?[\d.]+|\([^()]*\))")
_WORDS = re.compile(r"[^\W\d_]{2,}:?\s|\s[^\W\d_]{3,}")


def main(cpu_seconds: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    _forbid_evaluating()
    _compare("1/2", [r"\frac{1}{2}"])  # builds the parsers, which is no completion's time
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        # Without a handler the signal ends the process, even within one long multiplication.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(_compare(*json.loads(line))), file=replies, flush=True)


def _forbid_evaluating() -> None:
    """Close the one place where sympy hands text to `eval`.

    math-verify gets there with every numeral, and with plain arithmetic such as 1/2, so these
    are read in other ways.
    """

    def refuse(*_: Any) -> NoReturn:
        raise ValueError("text is not evaluated")

    def read_numeral(text: str, **_: Any) -> Any:
        return Integer(int(text)) if text.strip().lstrip("+-").isdecimal() else Float(text)

    def read_arithmetic(text: str, **_: Any) -> Any:
        return latex2sympy(_POWER.sub(r"^{\1}", text.rstrip(". ")))

    import_module("sympy.physics.units")  # `simplify` needs it, and it evaluates its own names
    sympy_parser.eval_expr = refuse
    sympy_parser.parse_expr = read_numeral
    math_verify.parser.parse_expr = read_arithmetic


def _compare(completion: str, references: list[str]) -> bool | None:
    if not (expected := [answer for text in references if (answer := _parse(text))]):
        return None
    found = _parse(completion)
    return any(math_verify.verify(answer, found, timeout_seconds=None) for answer in expected)


@lru_cache(maxsize=1024)
def _parse(text: str) -> list[Any]:
    """Find a text's answer. math-verify would read only the 2 of a bare formula such as 2\\pi."""
    text = text.rpartition("####")[2] if re.search(r"####[^\n]*\d\W*\Z", text) else text
    is_formula = not (_DELIMITED.search(text) or _WORDS.search(_COMMAND.sub("", text).strip()))
    marked = rf"\boxed{{{text.strip()}}}" if is_formula else text
    return math_verify.parse(marked, parsing_timeout=None)


if __name__ == "__main__":
    main(float(sys.argv[1]))
