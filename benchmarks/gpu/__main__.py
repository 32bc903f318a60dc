"""Tests onetrunk on a GPU and times its workloads, with random weights and no downloads."""

import argparse
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

_UNTIMED_SHARE = 0.4  # the most, so that a hang in those checks leaves time for the rest


def main(arguments: list[str] | None = None) -> int:
    start, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    import torch  # after the clock has started, since imports can take a minute on a cold disk

    if not (options.tiny or torch.cuda.is_available()):
        print("gpu-check: skipped, since torch sees no GPU. --tiny runs a small size on the CPU.")
        return 0
    from benchmarks.gpu.records import Lane
    from benchmarks.gpu.report import Report
    from benchmarks.gpu.schedule import scheduled
    from benchmarks.gpu.supervisor import results_of

    try:
        *untimed, timed = lanes = scheduled(options.tiny, options.checks)
    except LookupError as error:
        parser.error(str(error))
    report = Report(options.out, [check for lane in lanes for check in lane.checks], start)
    share, stop = _UNTIMED_SHARE if timed.checks else 1, Event()

    def run(lane: Lane, share: float) -> None:
        for check, result in results_of(lane, start + share * options.seconds, stop):
            report.add(check, result)

    with ThreadPoolExecutor() as pool:
        try:
            list(pool.map(lambda lane: run(lane, share), untimed))
            pool.submit(run, timed, 1).result()
        finally:
            stop.set()  # after an interrupt, each lane ends its worker
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items())
    print(f"gpu-check: {counts}, in {time.monotonic() - start:.0f} s. See {options.out}.")
    return report.exit_status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("checks", nargs="*", help="names or their first parts, as engine/fsdp")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=570, help="for the whole run")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, which need no GPU")
    return parser


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
