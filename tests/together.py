"""Jobs for several real processes, and their comparison with those of one."""

import atexit
import json
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cloudpickle
import psutil
import pytest
import torch
from safetensors.torch import load_file

import jobs
import onetrunk
import warm_python
from benchmarks.soak import is_measured
from onetrunk.engine import ranks
from onetrunk.engine.backends.load import LoadedModel
from onetrunk.engine.checkpoint import Checkpoint
from onetrunk.engine.ranks.launch import launch

ENGINES = {
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp"},
    **{f"zero{stage}": {"engine": "deepspeed", "zero_stage": stage} for stage in (1, 2, 3)},
}


def in_processes(count, work, *args, timeout=600):
    """Returns the first one's result. One pair of processes serves all calls until one fails."""
    if (count, timeout) != (2, 600):
        return in_new_processes(count, work, *args, timeout=timeout)
    pair = _start_pair()
    try:
        pair.send((Path.cwd(), dict(os.environ), sys.path, cloudpickle.dumps(partial(work, *args))))
        result, error = pair.recv()
        if error:
            raise error
    except BaseException:
        _start_pair.cache_clear()
        pair.close()
        raise
    return result


def in_new_processes(count, work, *args, timeout=600):
    """Does the same in processes of its own, for work that kills them or changes them for good."""
    with warm_python.as_executable() as pid:
        server = psutil.Process(pid)
        before = set(server.children(recursive=True))
        try:
            return launch(count, timeout, partial(work, *args))
        finally:  # a fork outlives its killed script by a moment, and holds the run folder's lock
            forks = set(server.children(recursive=True)) - before - set(server.children())
            psutil.wait_procs(forks, timeout=30)


@cache
def _start_pair():
    ours, theirs = Pipe()
    with theirs, warm_python.as_executable():
        command = [sys.executable, "-c", "import together; together._launch_pair()"]
        launcher = subprocess.Popen(command, stdin=theirs.fileno())
    atexit.register(launcher.wait)
    atexit.register(ours.close)
    return ours


def _launch_pair():
    try:
        launch(2, 600, partial(_serve_calls, dict(os.environ)))
    except Exception as error:
        Connection(0).send((None, error))


def _serve_calls(inherited):
    tests = Connection(os.dup(0))
    placement = dict(os.environ.items() - inherited.items())

    def receive():
        with suppress(EOFError):
            return tests.recv()

    while call := ranks.on_rank_zero(receive):
        folder, variables, sys.path[:], work = call
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables | placement)
        result = pickle.loads(work)()
        ranks.all_gather_int(0)  # the test may read what the second has written
        if ranks.world.is_first:
            tests.send_bytes(cloudpickle.dumps((result, None)))


def recorded_vowels(completions, completion_ids):
    """It notes every rollout in the working directory."""
    with Path("rollouts.jsonl").open("a") as file:
        file.write(f"{json.dumps(completion_ids)}\n")
    return jobs.noisy_vowels(completions)


def job(name, base, way="full", **changes):
    """No size divides by 2, batches cut through groups, and every gradient is clipped."""
    config = jobs.job(
        name,
        base,
        way,
        method={"batch_size": 5},
        # Adam would blow up the rounding noise in a gradient that is really 0.
        optimizer={"eps": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.3, "lr": 1e-2},
        memory={"micro_batch_tokens": 60},
        run={"steps": 3, "eval_every": 3},
    )
    if "rewards" in config:
        grouped = (
            {"rollouts": 15, "samples_per_prompt": 3}
            if "samples_per_prompt" in config["method"]
            else {}
        )
        config = jobs.changed(
            config,
            method={"rollouts": 11, "update_epochs": 1, **grouped},
            memory={"sampling_tokens": 110, "head_tokens": 7},
            rewards=[recorded_vowels],
        )
    return jobs.changed(config, **changes)


def on(engine, config):
    return jobs.changed(config, distributed=ENGINES[engine])


def train_each(configs, **options):
    """Each in the folder of its name. Returns what each process's engine says that it is."""
    running, start, home = {}, LoadedModel.engine, Path.cwd()
    with pytest.MonkeyPatch.context() as changes:
        for name, config in configs.items():

            def noting(*args, name=name):
                engine = start(*args)
                running[name] = ranks.all_gather(engine.running)
                return engine

            (home / name).mkdir(parents=True, exist_ok=True)
            changes.chdir(home / name)
            changes.setattr(LoadedModel, "engine", noting)
            onetrunk.train(deepcopy(config), **options)  # it may hold a model
    return running


def state_of(run, step=None):
    folders = sorted(Path(run).glob(f"checkpoints/step-*{step or ''}"))
    return Checkpoint.verified(folders[-1]).state


def saved_weights(folder):
    files = Path(folder).rglob("*.safetensors")
    return {f"{file.name}/{k}": v for file in files for k, v in load_file(file).items()}


def assert_same_run(found, expected, tolerance=1e-5):
    """Of two folders that `train_each` made."""
    found, expected = Path(found), Path(expected)

    def close(actual, wanted, **tolerances):
        torch.testing.assert_close(actual, wanted, **tolerances, msg=lambda m: f"{found}: {m}")

    if (expected / "rollouts.jsonl").exists():
        assert jobs.lines(found / "rollouts.jsonl") == jobs.lines(expected / "rollouts.jsonl"), (
            found
        )
    runs = found / "run", expected / "run"
    for line, wanted in zip(*(jobs.lines(run / "metrics.jsonl") for run in runs), strict=True):
        assert line["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=10 * tolerance), found
        for key in [*filter(is_measured, line | wanted), "sampler_gap"]:
            line.pop(key, None), wanted.pop(key, None)
        assert line == pytest.approx(wanted, rel=100 * tolerance, abs=10 * tolerance), found
    tensors, wanted = (state_of(run).tensors for run in runs)
    close(dict(tensors["weights"]), dict(wanted["weights"]), atol=tolerance, rtol=0)
    moments = {name: tensors["optimizer"][name] for name in wanted["optimizer"]}
    close(moments, dict(wanted["optimizer"]), atol=tolerance, rtol=100 * tolerance)
    close(*(saved_weights(run / "model") for run in runs), atol=10 * tolerance, rtol=0)


def assert_moved(config, folder):
    before = dict(onetrunk.Trainer(deepcopy(config))._training.unstored_weights())
    after = state_of(Path(folder, "run")).tensors["weights"]
    trunk = [name for name in before if name.startswith(("policy.", "model."))]
    assert max((after[name] - before[name]).abs().max() for name in trunk) >= 1e-3, folder


def assert_as_alone(engines, configs, count=2, tolerance=1e-5):
    many = {f"{e}/{name}": on(e, config) for e in engines for name, config in configs.items()}
    running = in_processes(count, train_each, many)
    alone = {name: config | {"memory": {}} for name, config in configs.items()}
    train_each({f"one/{name}": config for name, config in alone.items()})
    for name, config in alone.items():
        assert_moved(config, f"one/{name}")
        for engine in engines:
            assert running[f"{engine}/{name}"] == [(engine, count)] * count
            assert_same_run(f"{engine}/{name}", f"one/{name}", tolerance)
