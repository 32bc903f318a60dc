"""Writes docs/reference.md from the config's schema."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from onetrunk.config.save import SECTIONS
from onetrunk.config.schema import METHODS, Config
from onetrunk.core.config_base import Section
from tools import fields

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_OPENING = """\
# Config reference

<!-- `make reference` writes this page from the docstrings of the config's fields. -->

Every key, by section. [Config](config.md) says how files and flags are read. A key with no default
is off, unless its meaning says otherwise. In a flag, an entry of a list has a number, as in
`--rewards.0.weight 2`. Where a list takes several kinds of entry, each kind has a table."""
_COLUMNS = ("Key", "Takes", "Default", "Meaning")
_REPEATS = ("eval", "generation")  # they have the keys of `data.train` and of `generation`

Row = tuple[str, str, str, str]


def page() -> str:
    parts = [_OPENING]
    for name in sorted(Config.model_fields, key=SECTIONS.index):
        kinds = fields.sections_in(Config.model_fields[name].annotation)
        parts += [f"## `{name}`", fields.meaning(Config, name)]
        parts += _methods() if name == "method" else [_table(_COLUMNS, _rows(k)) for k in kinds]
        if name == "optimizer":
            parts.append(_rates())
    return "\n\n".join(parts) + "\n"


def _rows(section: type[Section], prefix: str = "") -> Iterator[Row]:
    for key, field in sorted(section.model_fields.items(), key=lambda f: not f[1].is_required()):
        name = prefix + key
        yield f"`{name}`", fields.takes(field), fields.default(field), fields.meaning(section, key)
        if name not in _REPEATS:
            inner = f"{name}.N." if fields.takes(field).startswith("list") else f"{name}."
            kinds = fields.sections_in(field.annotation)
            yield from dict.fromkeys(row for kind in kinds for row in _rows(kind, inner))


def _methods() -> list[str]:
    """One table for each set of methods that have keys in common."""
    defaults: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for name, method in METHODS.items():
        for key, takes, default, meaning in _rows(method):
            defaults[key, "text" if key == "`name`" else takes, meaning][name] = default
    tables: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for (key, takes, meaning), by_method in defaults.items():
        tables[tuple(by_method)].append((key, takes, _summary(by_method), meaning))
    return [
        f"For {_names(methods)}:\n\n{_table(_COLUMNS, tables[methods])}"
        for methods in sorted(tables, key=len, reverse=True)
    ]


def _summary(by_method: dict[str, str]) -> str:
    usual, *others = sorted(_grouped(by_method).items(), key=lambda item: -len(item[1]))
    return "; ".join([usual[0], *(f"{value} for {_names(names)}" for value, names in others)])


def _rates() -> str:
    ways = ("full", "top_layers", "lora")
    rows = {
        name: (*(f"{method.default_lr[way]:g}" for way in ways), f"`{method.default_schedule}`")
        for name, method in METHODS.items()
    }
    columns = ("Method", "`lr`, whole model", "With `top_layers`", "With `lora`", "`schedule`")
    return _table(columns, [(_names(names), *row) for row, names in _grouped(rows).items()])


def _grouped(by_method: dict) -> dict:
    groups = defaultdict(list)
    for name, value in by_method.items():
        groups[value].append(name)
    return groups


def _names(methods: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in methods)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
