"""The checks in their order, and their report."""

import json
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from threading import Event

from onetrunk.cli.doctor import machine
from onetrunk.cli.doctor.children import run_checks
from onetrunk.cli.doctor.findings import Finding, failures, lines
from onetrunk.cli.doctor.trials import ENGINES, PRECISIONS, REINSTALL, run_trials
from onetrunk.core import versions


def doctor(as_json: bool, quick: bool) -> bool:
    """Whether nothing failed. `quick` leaves the training out."""
    findings = {
        title: [finding.shareable() for finding in section]
        for title, section in _examined(quick).items()
    }
    is_well = not failures(findings)
    if as_json:
        sections = {title: list(map(asdict, section)) for title, section in findings.items()}
        print(json.dumps({"ok": is_well, **sections}, indent=2))
    else:
        print("\n".join(lines(findings)).encode("ascii", "backslashreplace").decode())
    return is_well


def _examined(quick: bool) -> dict[str, Iterable[Finding]]:
    sections: dict[str, Iterable[Finding]] = {
        "system": machine.system(),
        "libraries": machine.libraries(),
        "extras": map(machine.extra, versions.extras()),
        "settings": machine.settings(),
    }
    [(_, seen)] = run_checks("onetrunk.cli.doctor.devices:describe", ["devices"])
    if seen.error is not None:
        return sections | {"devices": [Finding("torch", seen.error, "failed", REINSTALL)]}
    sections["devices"] = machine.devices(seen.value)
    return sections if quick else sections | _trained(len(seen.value["gpus"]))


def _trained(gpus: int) -> dict[str, Iterable[Finding]]:
    print("Training a tiny model in each precision and on each engine...", file=sys.stderr)
    stop, processes = Event(), 1 if gpus == 1 else 2
    # A GPU may admit only one process at a time.
    with ThreadPoolExecutor(1 if gpus else 2) as pool:
        try:
            precisions = pool.submit(run_trials, PRECISIONS, 1, stop)
            engines = pool.submit(run_trials, ENGINES, processes, stop)
            return {"precisions": precisions.result(), "engines": engines.result()}
        finally:
            stop.set()  # on Ctrl-C, or the pool would wait for every trial
