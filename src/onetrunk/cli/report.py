"""`onetrunk report`."""

from pathlib import Path

from onetrunk.core.errors import UsageError


def report(*runs: Path, output: Path | None = None) -> None:
    """Write one offline HTML page with the curves and samples of runs, finished or not.

    Parameters
    ----------
    runs
        Run folders. Several are drawn over each other.
    output
        The file to write; by default `report.html`, in the run folder if there is only one.
    """
    if not runs:
        raise UsageError("Name a run folder: onetrunk report RUN...")
    from onetrunk.monitoring.report.writing import write_report

    print(f"Wrote {write_report(runs, output)}")
