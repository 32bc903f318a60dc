"""Kills a real run at random moments, resumes it each time, and compares it with a whole one."""

import argparse
import json
import multiprocessing
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import partial
from io import StringIO
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import deserialize
from xxhash import xxh3_128_hexdigest

from onetrunk import cli
from onetrunk.core.files import find_unfinished

_MEASURED = ("seconds", "tokens_per_second", "peak_memory_bytes", "planned_memory_bytes")

# NLPO with all that has state switched on. `sentiment` gives the models and the prompts.
_JOB = """sentiment --model.lora null --model.top_layers 2 --optimizer.lr 3e-5
--method.name nlpo --method.mask.refresh_every 4 --method.rollouts 8 --method.batch_size 4
--method.kl.target 1 --method.score_scaling running --generation.max_new_tokens 8
--evaluation.max_rows 8 --run.eval_every 5 --run.save_every 2 --run.steps 64"""
_MOMENTS = ("step", "save", "step", "save", "start")
_SAVE_SECONDS = 0.5  # how long after a save has begun the kill may come


def is_measured(name: str) -> bool:
    """Whether a logged figure depends on the machine."""
    return name.partition("/")[0] in _MEASURED


def soak(job: list[str], kills: int, seed: int, work: Path, context: Any) -> Counter[str]:
    """Trains `work/whole` and `work/broken`. Returns how many kills fell where."""
    whole, broken, draw = work / "whole", work / "broken", random.Random(seed)
    began = time.monotonic()
    process = _started(context, job, whole)
    _wait(process, (whole / "config.yaml").exists)
    start_seconds = time.monotonic() - began
    _finish(process)
    steps = _logged(whole)
    step_seconds = (time.monotonic() - began - start_seconds) / steps
    longest_save = min(_SAVE_SECONDS, step_seconds / 4)

    found: Counter[str] = Counter()
    for number, step in enumerate(sorted(draw.choices(range(1, steps - 2), k=kills))):
        moment, described = _MOMENTS[number % len(_MOMENTS)], _changed_at(broken)
        process = _started(context, job, broken)
        if moment != "start":
            _wait(process, partial(_is_past, broken, described, step))
        if moment == "save":
            _wait(process, partial(_is_saving, broken))
        spans = {"start": start_seconds, "step": step_seconds, "save": longest_save}
        time.sleep(spans[moment] * draw.random() ** (3 if moment == "save" else 1))
        process.kill()
        process.join()
        if process.exitcode >= 0:
            raise RuntimeError(f"The run ended before its kill, with status {process.exitcode}.")
        is_under_way = _changed_at(broken) != described
        found[
            "starting" if not is_under_way else "saving" if _is_saving(broken) else "training"
        ] += 1
    _finish(_started(context, job, broken))
    return found


def differences(first: Path, second: Path) -> list[str]:
    """The files of two runs that are not equal bit for bit, time and memory aside."""
    ours, theirs = _contents(first), _contents(second)
    return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))


def _contents(run: Path) -> dict[str, Any]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    metrics = [{name: v for name, v in line.items() if not is_measured(name)} for line in lines]
    texts = {
        file: file.read_text()
        for file in (*run.glob("best/evaluation.json"), run / "samples.jsonl")
    }
    files = texts | {file: _bits(file) for file in run.rglob("*.safetensors")}
    files |= {file: _learned(file) for file in run.glob("checkpoints/*/state.json")}
    return {"metrics.jsonl": metrics} | {str(file.relative_to(run)): v for file, v in files.items()}


def _learned(file: Path) -> list[Any]:
    state = json.loads(file.read_text())
    return [state[part] for part in ("engine", "method", "best")]


def _bits(file: Path) -> dict[str, str]:
    """Tensor by tensor, since safetensors writes a header's metadata in no fixed order."""
    return {name: xxh3_128_hexdigest(t["data"]) for name, t in deserialize(file.read_bytes())}


def _train(arguments: list[str]) -> None:
    with redirect_stdout(StringIO()):
        cli.main(arguments)


def _started(context: BaseContext, job: list[str], run: Path) -> BaseProcess:
    process = context.Process(target=_train, args=[["train", *job, f"--run.dir={run}", "--resume"]])
    process.start()
    return process


def _finish(process: BaseProcess) -> None:
    process.join()
    if process.exitcode:
        raise RuntimeError(f"The run failed with status {process.exitcode}.")


def _wait(process: BaseProcess, has_happened: Callable[[], bool]) -> None:
    while process.is_alive() and not has_happened():
        time.sleep(0.001)


def _is_past(run: Path, described: int, step: int) -> bool:
    return _changed_at(run) != described and _logged(run) >= step


def _changed_at(run: Path) -> int:
    """Each start writes the config again, once the folder is back at its checkpoint."""
    with suppress(FileNotFoundError):
        return (run / "config.yaml").stat().st_mtime_ns
    return 0


def _logged(run: Path) -> int:
    with suppress(FileNotFoundError):
        return (run / "metrics.jsonl").read_bytes().count(b"\n")
    return 0


def _is_saving(run: Path) -> bool:
    return bool(find_unfinished(run / "checkpoints")) or (run / "best/.saving").exists()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("job", nargs="*", help="after --, a config and flags to train instead")
    options = parser.parse_args()
    with TemporaryDirectory() as work:
        context, job = multiprocessing.get_context("spawn"), options.job or _JOB.split()
        found = soak(job, options.kills, options.seed, Path(work), context)
        unequal = differences(Path(work, "whole"), Path(work, "broken"))
        compared = len(_contents(Path(work, "whole")))
    print(f"Kills: {', '.join(f'{count} while {doing}' for doing, count in found.items())}.")
    print(
        f"Of {compared} files, these differ from the whole run's: {', '.join(unequal) or 'none'}."
    )
    sys.exit(bool(unequal))


if __name__ == "__main__":
    main()
