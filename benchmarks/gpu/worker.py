"""The process that runs a lane's checks, and appends each result to a file as soon as it has it."""

import faulthandler
import json
import logging
import pickle
import sys
import time
import traceback
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.records import Check, Findings, Result
from onetrunk.engine import ranks
from onetrunk.engine.ranks.launch import launch

ORDER, RESULTS = Path("order.pickle"), Path("results.jsonl")
_STALL_SECONDS = 90
_MOST_LEFT_BEHIND = 2**29


class _Listener(logging.Handler):
    def __init__(self, findings: Findings) -> None:
        super().__init__(logging.WARNING)
        self._findings = findings

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self._findings.warnings:
            self._findings.warnings.append(record.getMessage())


def serve() -> None:
    processes, deadline = int(sys.argv[1]), float(sys.argv[2])
    if processes == 1:
        _work(deadline)
    else:
        launch(processes, _STALL_SECONDS, partial(_work, deadline))


def _work(deadline: float) -> None:
    faulthandler.enable()
    for check in pickle.loads(ORDER.read_bytes()):
        # It prints where each thread stands, and works even while one waits for the driver.
        faulthandler.dump_traceback_later(check.limit, exit=True)
        left = min(ranks.all_gather(deadline - time.monotonic()))
        result = _result_of(check) if check.seconds <= left else Result.too_late(check, left)
        if ranks.world.is_first:
            with RESULTS.open("a") as file:
                file.write(f"{json.dumps(asdict(result))}\n")
        if result.status != "out of time" and not all(ranks.all_gather(_is_as_new())):
            return


def _result_of(check: Check) -> Result:
    findings, start = Findings(), time.monotonic()
    logger, listener = logging.getLogger("onetrunk"), _Listener(findings)
    logger.addHandler(listener)
    try:
        check.run(findings)
    except Exception:
        if not ranks.world.is_alone:  # the others may be waiting for this one in a collective
            raise
        findings.problems.append(traceback.format_exc())
    finally:
        logger.removeHandler(listener)
    problems = dict.fromkeys(each for own in ranks.all_gather(findings.problems) for each in own)
    status, seconds = "failed" if problems else "passed", time.monotonic() - start
    return Result(status, "\n".join(problems), seconds, findings.figures, findings.warnings)


def _is_as_new() -> bool:
    """Whether the next check can run here. After some errors, every CUDA call fails."""
    if not torch.cuda.is_initialized():
        return True
    from onetrunk.engine.memory.hardware import default_device, release_unused

    try:
        device = default_device()
        torch.cuda.synchronize(device)
        release_unused(device)
        torch.cuda.set_per_process_memory_fraction(1.0, device)  # memory.limit has capped it
        torch.rand(1, device=device).item()  # a failed graph capture can break the generator
        return torch.cuda.memory_allocated(device) <= _MOST_LEFT_BEHIND
    except RuntimeError:
        return False
