"""Reading YAML, from a file or a flag."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import yaml

from onetrunk.config.keys import types_at
from onetrunk.config.yaml_values import PLAIN, Values
from onetrunk.errors import UsageError
from onetrunk.rows.decoding import decoded
from onetrunk.rows.limits import CONFIG

# Text from a web page has no-break spaces in its indentation and around a key's colon.
_BEFORE_A_VALUE = re.compile(
    r"(^|(?<=[{,]))[ \xa0-]*+[a-z_][\w-]*+[ \xa0]*+:([ \xa0]+|$)|^[ \xa0]++(#|$)", re.MULTILINE
)
_LONGEST_SECTION = 2000  # characters that are searched for a section's opening brace


def read_sections(path: Path) -> dict[str, Any]:
    text = ""
    try:
        with path.open("rb") as file, closing(decoded(str(path), file, CONFIG.characters)) as lines:
            for line in lines:
                text += line
                if len(text) > CONFIG.characters:
                    break
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    raw = parse_yaml(str(path), text)
    if not isinstance(raw, dict):
        raise UsageError(f"{path} should hold the sections model, data and method.")
    return raw


def parse_yaml(place: str, text: str, path: Sequence[str] = ()) -> Any:
    """The value of the config's key at `path`."""
    try:
        CONFIG.check_counts(len(text), 0, 0)
        text = _with_ordinary_spaces(text)
        root = _Composer(text).get_single_node()
        return root and Values(text).of(root, types_at(path), len(path))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        is_cut = str(error.problem).startswith("but ")
        problem = f"{error.context}, {error.problem}" if is_cut else error.problem
        remedy = _remedy(error, text)
        raise UsageError(f"{place}{line}: not valid YAML: {problem}.{remedy}") from error
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        character = text[error.position]
        raise UsageError(f"{place}, line {number}: remove the character {character!r}.") from error
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error


def _remedy(error: yaml.MarkedYAMLError, text: str) -> str:
    if not isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError):
        return ""
    spaces = "ordinary spaces (the file has no-break ones)" if "\xa0" in text else "spaces"
    return f" Indent with {spaces}, and quote text that has {{, # or : in it."


def _with_ordinary_spaces(text: str) -> str:
    if "\xa0" not in text:
        return text

    def repaired(found: re.Match[str]) -> str:
        before = text[max(found.start() - _LONGEST_SECTION, 0) : found.start()]
        is_prose = before.endswith(",") and before.count("{") <= before.count("}")
        return found[0] if is_prose else found[0].replace("\xa0", " ")

    spaced = list(_BEFORE_A_VALUE.sub(repaired, text))
    for start, end in _Composer("".join(spaced)).verbatim_spans():
        spaced[start:end] = text[start:end]
    return "".join(spaced)


class _Composer(yaml.SafeLoader):
    """Makes nodes within the limits, and leaves plain scalars undecided."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._nodes = self._depth = 0
        self._verbatim: list[tuple[int, int]] = []

    def verbatim_spans(self) -> list[tuple[int, int]]:
        """Where text is in quotes or in a block."""
        self.get_single_node()
        return self._verbatim

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        CONFIG.check_counts(0, self._nodes // 2, self._depth)  # keys are nodes too
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_scalar_node(self, anchor: Any) -> Any:
        node = super().compose_scalar_node(anchor)
        if node.style:
            self._verbatim.append((node.start_mark.index, node.end_mark.index))
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_plain = kind is yaml.ScalarNode and implicit[0]
        return PLAIN if is_plain else super().resolve(kind, value, implicit)
