"""The tables of `onetrunk eval`."""

from typing import Any

from rich.console import Console
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from onetrunk.monitoring.terminal.console import plain_console, print_line


def show_comparison(report: dict[str, Any]) -> None:
    console, (first, *others) = plain_console(), report["models"]
    heading = f"{first['rows']} rows, with 95% intervals"
    if report["generation"] is not None:
        heading += f". {_decoding(report['generation'])}"
    print_line(console, f"{heading}.\n")
    _table(console, "", report["models"], "metrics", "win rate over the references")
    if others:
        print_line(console, "")
        _table(console, f"less {first['model']}", others, "against_first", "win rate over it")


def _table(console: Console, title: str, models: list[Any], part: str, wins: str) -> None:
    table = Table(box=None)
    table.add_column(Text(title))
    for model in models:
        table.add_column(Text(model["model"]), justify="right")
    for name in models[0][part]:
        sign = "+" if part == "against_first" and name != "win_rate" else ""
        cells = (_cell(model[part].get(name), sign) for model in models)
        table.add_row(Text(wins if name == "win_rate" else name), *map(Text, cells))
    # A figure that is cut to fit the terminal would be worse than a long line.
    console.width = Measurement.get(console, console.options.update_width(10_000), table).maximum
    console.print(table)


def _cell(figure: dict[str, Any] | None, sign: str) -> str:
    if figure is None:
        return ""
    digits = f"{sign}z.{3 if abs(figure['value']) < 10 else 1}f"
    ends = ", ".join(format(end, digits) for end in figure["interval"] or ())
    return format(figure["value"], digits) + (f" [{ends}]" if ends else "")


def _decoding(generation: dict[str, Any]) -> str:
    way = f"Sampled at temperature {generation['temperature']:g}"
    if generation["temperature"] == 0:
        way = f"{generation['beams']} beams" if generation["beams"] > 1 else "Greedy"
    return f"{way}, up to {generation['max_new_tokens']} new tokens"
