"""YAML nodes to values. What a plain word stands for depends on the key that it is given to."""

import re
from typing import Any

import yaml

from onetrunk.config.keys import RowValue, takes_text, types_under
from onetrunk.rows.limits import CONFIG

PLAIN = "?"  # the tag of a scalar that has neither quotes nor a tag of its own
_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Unlike in YAML 1.1, 1e-5 is a number, while 007, 1:30 and dates are not.
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99}|0x[0-9a-fA-F]{1,99})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[0-9]+\.000")  # it would be taken for a thousandth of what it means
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)


class Values:
    """An alias is expanded wherever it is used, and counts towards the limits each time."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._characters = self._count = 0

    def of(self, node: yaml.Node, types: list[Any], depth: int, in_list: bool = False) -> Any:
        self._count += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        CONFIG.check_counts(self._characters, self._count, depth)
        if isinstance(node, yaml.ScalarNode):
            is_count = int in types and float not in types and not takes_text(types)
            if is_count and _THOUSANDS.fullmatch(node.value):
                raise _fault(node, f"write the count {node.value} without a point")
            return _plain(node.value, types, in_list) if node.tag == PLAIN else _tagged(node)
        if node.tag not in (
            yaml.SafeLoader.DEFAULT_SEQUENCE_TAG,
            yaml.SafeLoader.DEFAULT_MAPPING_TAG,
        ):
            raise _fault(node, f"the tag {node.tag!r} is not read")
        if isinstance(node, yaml.SequenceNode):
            inner = types_under(types, 0)
            return [self.of(item, inner, depth + 1, in_list=True) for item in node.value]
        written = self._source[node.start_mark.index : node.end_mark.index]
        if takes_text(types) and re.fullmatch(r"\{[^:\n]*\}", written):
            return written  # such as {prompt}, which YAML takes for a key without a value
        return self._mapping(node, types, depth + 1)

    def _mapping(self, node: yaml.Node, types: list[Any], depth: int) -> dict[Any, Any]:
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
                own[name] = self._merged(value, types, depth)
            else:
                own[name] = self.of(value, types_under(types, name), depth)
        return own.pop("<<", {}) | own

    def _merged(self, node: yaml.Node, types: list[Any], depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            keys = self.of(source, types, depth)
            if not isinstance(keys, dict):
                raise _fault(source, "<< takes a section, or a list of them")
            merged = keys | merged
        return merged


def _plain(word: str, types: list[Any], in_list: bool) -> Any:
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


def _tagged(node: yaml.ScalarNode) -> Any:
    try:
        return yaml.constructor.SafeConstructor().construct_document(node)
    except (ValueError, LookupError, AttributeError) as error:
        raise _fault(node, f"{node.value!r:.40} is not what its tag says") from error


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
