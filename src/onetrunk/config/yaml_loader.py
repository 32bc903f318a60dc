"""Reading YAML, from a file or a flag, by the type that each key takes.

Any version of YAML would read `revision: 1.10` as a number and `template: {prompt}` as a mapping.
So PyYAML only parses, and the schema decides what each plain scalar is.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from onetrunk.config.keys import RowValue, takes_text, types_at, types_under
from onetrunk.core.errors import UsageError
from onetrunk.data.sources.decoding import decode_lines
from onetrunk.data.sources.limits import CONFIG

PLAIN = "?"  # the tag of a scalar that has neither quotes nor a tag of its own
_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Unlike in YAML 1.1, 1e-5 is a number, while 007, 1:30 and dates are not.
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99}|0x[0-9a-fA-F]{1,99})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[0-9]+\.000")  # it would be taken for a thousandth of what it means
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)

# Text from a web page has no-break spaces in its indentation and around a key's colon.
_BEFORE_A_VALUE = re.compile(
    r"(^|(?<=[{,]))[ \xa0-]*+[a-z_][\w-]*+[ \xa0]*+:([ \xa0]+|$)|^[ \xa0]++(#|$)", re.MULTILINE
)
_LONGEST_SECTION = 2000  # characters that are searched for a section's opening brace


class _Constructor:
    """Builds values from nodes. An alias is copied, and counts towards the limits, at each use."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._characters = self._count = 0

    def construct(
        self, node: yaml.Node, types: list[Any], depth: int, in_list: bool = False
    ) -> Any:
        self._count += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        CONFIG.check_counts(self._characters, self._count, depth)
        if isinstance(node, yaml.ScalarNode):
            is_count = int in types and float not in types and not takes_text(types)
            if is_count and _THOUSANDS.fullmatch(node.value):
                raise _fault(node, f"write the count {node.value} without a point")
            return (
                _resolve_plain(node.value, types, in_list)
                if node.tag == PLAIN
                else _construct_tagged(node)
            )
        if node.tag not in (_Composer.DEFAULT_SEQUENCE_TAG, _Composer.DEFAULT_MAPPING_TAG):
            raise _fault(node, f"the tag {node.tag!r} is not read")
        if isinstance(node, yaml.SequenceNode):
            inner = types_under(types, 0)
            return [self.construct(item, inner, depth + 1, in_list=True) for item in node.value]
        written = self._source[node.start_mark.index : node.end_mark.index]
        if takes_text(types) and re.fullmatch(r"\{[^:\n]*\}", written):
            return written  # such as {prompt}, which YAML takes for a key without a value
        return self._construct_mapping(node, types, depth + 1)

    def _construct_mapping(self, node: yaml.Node, types: list[Any], depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key should be a name. Quote text that has braces in it")
            self._characters += len(key.value)
            is_number = key.tag == PLAIN and _INTEGER.fullmatch(key.value)
            name = int(key.value, 0) if is_number else key.value
            if name in own:
                raise _fault(key, f"the key {name!r} appears twice")
            if name == "<<":
                own[name] = self._merge(value, types, depth)
            else:
                own[name] = self.construct(value, types_under(types, name), depth)
        return own.pop("<<", {}) | own

    def _merge(self, node: yaml.Node, types: list[Any], depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            keys = self.construct(source, types, depth)
            if not isinstance(keys, dict):
                raise _fault(source, "<< takes a section, or a list of them")
            merged = keys | merged
        return merged


def _resolve_plain(word: str, types: list[Any], in_list: bool) -> Any:
    is_text = takes_text(types)
    if word in _NULLS:
        return word if is_text and in_list and word else None
    if _INTEGER.fullmatch(word) and (int in types or not is_text):
        return int(word, 0)
    if is_text or (RowValue in types and word.lower() in ("yes", "no", "on", "off")):
        return word
    if _FLOAT.fullmatch(word):
        return float(word)
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    return _SWITCHES.get(word.lower(), word)


def _construct_tagged(node: yaml.ScalarNode) -> Any:
    try:
        return yaml.constructor.SafeConstructor().construct_document(node)
    except (ValueError, LookupError, AttributeError) as error:
        raise _fault(node, f"{node.value!r:.40} is not what its tag says") from error


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_sections(path: Path, what: str = "the sections model, data and method") -> dict[str, Any]:
    text = ""
    try:
        with path.open("rb") as file:
            for line in decode_lines(str(path), file, CONFIG.characters, "Save it as UTF-8."):
                text += line
                if len(text) > CONFIG.characters:
                    break
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    raw = parse_yaml(str(path), text)
    if not isinstance(raw, dict):
        raise UsageError(f"{path} should hold {what}.")
    return raw


def parse_yaml(place: str, text: str, path: Sequence[str] = ()) -> Any:
    """Parse `text` as the value of the config's key at `path`. Errors name `place`."""
    try:
        CONFIG.check_counts(len(text), 0, 0)
        text = _replace_no_break_spaces(text)
        root = _Composer(text).get_single_node()
        return root and _Constructor(text).construct(root, types_at(path), len(path))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        is_cut = str(error.problem).startswith("but ")
        problem = f"{error.context}, {error.problem}" if is_cut else error.problem
        remedy = _suggest_remedy(error, text)
        raise UsageError(f"{place}{line}: not valid YAML: {problem}.{remedy}") from error
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        character = text[error.position]
        raise UsageError(f"{place}, line {number}: remove the character {character!r}.") from error
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from error


def _suggest_remedy(error: yaml.MarkedYAMLError, text: str) -> str:
    if not isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError):
        return ""
    spaces = "ordinary spaces (the file has no-break ones)" if "\xa0" in text else "spaces"
    return f" Indent with {spaces}, and quote text that has {{, # or : in it."


def _replace_no_break_spaces(text: str) -> str:
    if "\xa0" not in text:
        return text

    def repair(found: re.Match[str]) -> str:
        before = text[max(found.start() - _LONGEST_SECTION, 0) : found.start()]
        is_prose = before.endswith(",") and before.count("{") <= before.count("}")
        return found[0] if is_prose else found[0].replace("\xa0", " ")

    spaced = list(_BEFORE_A_VALUE.sub(repair, text))
    for start, end in _Composer("".join(spaced)).find_verbatim_spans():
        spaced[start:end] = text[start:end]
    return "".join(spaced)


class _Composer(yaml.SafeLoader):
    """Makes nodes within the limits, and leaves plain scalars undecided."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._nodes = self._depth = 0
        self._verbatim: list[tuple[int, int]] = []

    def find_verbatim_spans(self) -> list[tuple[int, int]]:
        """Return the start and the end of each quoted or block scalar."""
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
