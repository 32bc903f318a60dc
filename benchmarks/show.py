"""Prints the table and draws the chart from the files of earlier runs, measuring nothing.

Exits with 1 unless every target of these rows is met.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import record, table
from benchmarks.chart import chart
from benchmarks.targets import all_met


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.show", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a later row replaces an earlier whole")
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    options = parser.parse_args()
    rows: dict[str, record.Row] = {}
    for file in options.files:
        try:
            rows |= record.load(file)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            parser.error(f"cannot read {file} as the results of `python -m benchmarks`: {error}")
    print(table.HEADER, *(table.line(name, row) for name, row in rows.items()), sep="\n")
    print(f"\n{table.summary(rows)}")
    if options.chart:
        try:
            options.chart.write_text(chart(rows), encoding="utf-8")
        except (OSError, ValueError) as error:
            parser.error(f"--chart: {error}")
    sys.exit(0 if all_met(rows) else 1)


if __name__ == "__main__":
    main()
