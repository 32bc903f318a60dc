"""Putting the page together, and on the disk."""

import os
import re
from base64 import b64encode
from collections.abc import Sequence
from datetime import datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from onetrunk.core.errors import UsageError
from onetrunk.core.files import REPORT, write_text
from onetrunk.monitoring.report import numbers, tables
from onetrunk.monitoring.report.charts import charts_by_section
from onetrunk.monitoring.report.completions import completions
from onetrunk.monitoring.report.ranking import Ranking
from onetrunk.monitoring.report.reading import LoggedRun, read_runs, run_folders

_MARK = '<meta name="generator" content="onetrunk report">'
_MARK_WITHIN = 256  # bytes from the start
# Chosen to stay apart on both backgrounds, and the first few for colour-blind eyes too.
_COLOURS = ("#3d7ff0", "#e8820e", "#13a383", "#d8508f", "#9468e0", "#a39a14", "#22a7cc", "#a56a4d")
_GOLDEN_ANGLE = 137.5
# Control characters, which a browser would drop, and halves of pairs, which UTF-8 cannot hold.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")


def write_report(
    runs: Sequence[str | Path], destination: Path | None = None, ranking: Ranking | None = None
) -> Path:
    """Write the page, by default into the run's folder, or for several into the working one."""
    folders = run_folders(runs)
    if destination is None:
        destination = folders[0] / REPORT if len(folders) == 1 else Path(REPORT)
    _require_free(destination)
    try:
        page = _render_page(read_runs(folders), ranking)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    write_text(destination, page)
    return destination


def _is_report(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return _MARK.encode() in file.read(_MARK_WITHIN)
    except OSError:
        return False


def _require_free(path: Path) -> None:
    remedy = "name another file with `onetrunk report --output`"
    home = next(
        folder for folder in (path.parent, *path.absolute().parents) if os.path.lexists(folder)
    )
    if not (os.access(home, os.W_OK | os.X_OK) and home.is_dir()):
        raise UsageError(f"Cannot write in {home}. Make it a writable folder, or {remedy}.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file, such as {path / REPORT}.")
    if os.path.lexists(path) and not _is_report(path):
        raise UsageError(f"{path} exists, and is not a report of onetrunk's. Move it, or {remedy}.")


def _render_page(runs: list[LoggedRun], ranking: Ranking | None) -> str:
    folder = files(__package__) / "page"
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    page = _template().render(
        mark=_MARK,
        style=style,
        script=script,
        script_digest=b64encode(sha256(script.encode()).digest()).decode(),
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        runs=runs,
        ranking=ranking,
        colours=[_colour(run.index) for run in runs],
        summaries=[tables.summary(run) for run in runs],
        charts=charts_by_section(runs),
        evaluations=tables.evaluations(runs),
        completions=completions(runs),
        settings=tables.settings(runs),
    )
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], page)


def _colour(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    return f"hsl({index * _GOLDEN_ANGLE % 360:.0f} 55% {42 + 16 * (index % 2)}%)"


@cache
def _template() -> Template:
    templates = Environment(
        loader=PackageLoader("onetrunk.monitoring.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for form in (numbers.figure, numbers.signed, numbers.duration, numbers.size):
        templates.filters[form.__name__] = form
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template("page.html")
