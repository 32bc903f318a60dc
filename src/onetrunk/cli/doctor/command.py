"""The checks in their order, and their report."""

import json
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from threading import Event

from onetrunk.cli.doctor import machine
from onetrunk.cli.doctor.children import run_checks
from onetrunk.cli.doctor.findings import Finding, failures, format_report
from onetrunk.cli.doctor.trials import ENGINES, PRECISIONS, REINSTALL, run_trials, try_vllm
from onetrunk.core import versions


def doctor(as_json: bool, quick: bool, vllm: str | None = None) -> bool:
    """Prints the findings and returns whether nothing failed. `quick` leaves the training out."""
    findings = {
        title: [finding.redact() for finding in section]
        for title, section in _examine(quick, vllm).items()
    }
    is_well = not failures(findings)
    if as_json:
        sections = {title: list(map(asdict, section)) for title, section in findings.items()}
        print(json.dumps({"ok": is_well, **sections}, indent=2))
    else:
        print("\n".join(format_report(findings)).encode("ascii", "backslashreplace").decode())
    return is_well


def _examine(quick: bool, vllm: str | None) -> dict[str, Iterable[Finding]]:
    sections: dict[str, Iterable[Finding]] = {
        "system": machine.check_system(),
        "libraries": machine.check_libraries(),
        "extras": map(machine.check_extra, versions.extras()),
        "settings": machine.check_settings(),
    }
    [(_, seen)] = run_checks("onetrunk.cli.doctor.devices:describe", ["devices"])
    if seen.error is not None:
        return sections | {"devices": [Finding("torch", seen.error, "failed", REINSTALL)]}
    sections["devices"] = machine.check_devices(seen.value)
    if quick:
        return sections
    return sections | _try_training(len(seen.value["gpus"])) | {"samplers": [try_vllm(vllm)]}


def _try_training(gpus: int) -> dict[str, Iterable[Finding]]:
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
