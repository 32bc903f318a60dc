"""How processes divide the work, and that they all end when one fails."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import jobs
import onetrunk
import tiny
import warm_python
from onetrunk import TrainingError, UsageError
from onetrunk.data.tokens import tokenise
from onetrunk.engine import checkpoint, ranks
from onetrunk.engine.backends.fsdp import FsdpShards
from onetrunk.engine.policy import Policy
from onetrunk.engine.ranks.watchdog import Stalls
from onetrunk.engine.ranks.world import Report
from onetrunk.engine.splitting import Piece, assign, equalise_passes
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.network.passes import DecodePass, LogProbPass
from servers import lengths, save_judge, serving, wait_until
from together import assert_same_run, in_new_processes, in_processes, job, on, train_each

SIZES = st.lists(st.integers(1, 50), min_size=1, max_size=30)


@given(SIZES, st.integers(1, 5), st.integers(1, 200), st.randoms())
def test_each_row_is_dealt_once_and_all_make_as_many_passes(sizes, count, budget, random):
    shares = assign(sizes, count, [random.randrange(count) for _ in sizes])
    assert max(sum(sizes[i] for i in share) for share in shares) <= sum(sizes) / count + max(sizes)
    (passes,) = equalise_passes(list(map(Piece, sizes)), shares, budget)
    assert len({len(own) for own in passes}) == 1
    assert sorted(i for own in passes for batch in own for i in batch) == list(range(len(sizes)))
    for share, own in zip(shares, passes, strict=True):
        assert sum(not batch for batch in own) == max(len(own) - len(share), 0)
        assert all(len(b) < 2 or len(b) * max(sizes[i] for i in b) <= budget for b in own)


def test_rows_stay_at_home_unless_that_leaves_a_process_idle():
    assert assign([5, 5, 5, 5], 2, [1, 0, 0, 1]) == [[1, 2], [0, 3]]
    assert assign([5, 5, 5, 5], 2, [0, 0, 0, 0]) == [[0, 1], [2, 3]]


def verdict(seconds, *processes):
    """Each process is a function from the second to its beat, passes, meetings and activity."""
    reports = ([Report(*at(now), "x.py:1") for at in processes] for now in range(seconds + 1))
    stalls = Stalls(next(reports))
    for later in reports:
        stalls.observe(later, 1)
    return stalls.diagnose(timeout=100)


def test_a_stall_is_told_from_slow_work():
    def waiting(now):
        return now, 3, 8, "waiting"

    assert verdict(999, waiting, lambda now: (now, 3, 7, "away")) is None
    assert verdict(999, waiting, lambda now: (now, now // 90, 7, "working")) is None
    assert verdict(99, waiting, lambda now: (now, 3, 7, "working")) is None
    stalled = verdict(100, waiting, lambda now: (now, 3, 7, "working"))
    assert stalled.startswith("Process 1 has stalled at x.py:1. Nothing")
    assert "Process 1 has not answered" in verdict(40, waiting, lambda now: (0, 3, 7, "working"))
    assert verdict(99, waiting, lambda now: (0, 3, 7, "away")) is None
    assert "Process 1 has not answered" in verdict(100, waiting, lambda now: (0, 3, 7, "away"))


def counting(owner, name, work):
    with patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as calls:
        work()
    return ranks.all_gather(calls.call_count)


def done_once(config, judge):
    def start(**changes):
        return lambda: onetrunk.Trainer(jobs.changed(config, **changes))

    fsdp = {"engine": "fsdp"}
    return {
        "tokenised": counting(tokenise, "_encode_rows", start()),
        "tokenised again": counting(tokenise, "_encode_rows", start()),
        "without a cache": counting(tokenise, "_encode_rows", start(data={"cache": False})),
        "loaded": counting(ModelSource, "load_as", start(rewards=[judge])),
        "on its device": counting(
            ModelSource, "load_as", start(rewards=[judge | {"device": "cpu"}])
        ),
        "sharded": counting(ModelSource, "load_as", start(rewards=[judge], distributed=fsdp)),
    }


@pytest.mark.full
def test_what_one_process_can_do_for_all_is_done_once(saved_model):
    counts = in_processes(2, done_once, job("ppo", saved_model("gpt2")), {"model": save_judge("j")})
    assert counts == {
        "tokenised": [2, 0],  # the training rows, and the held-out ones
        "tokenised again": [0, 0],
        "without a cache": [2, 0],
        "loaded": [2, 2],
        "on its device": [2, 1],
        "sharded": [2, 0],
    }


def own_loop(config):
    # It is found to be elsewhere, as `cuda:1` is by all but the second process. It loads here.
    elsewhere = iter([torch.device("meta")] * (ranks.world.rank != 1))
    with patch("onetrunk.engine.frozen.device_named", lambda _, own: next(elsewhere, own)):
        trainer = onetrunk.Trainer(config)
    lines = []
    while trainer.step < trainer.steps:
        rollouts = trainer.generate()
        metrics = trainer.update(rollouts, trainer.score(rollouts))
        lines.append((rollouts.completions, pytest.approx(metrics["grad_norm"], rel=1e-4)))
    trainer.save(f"saved-{trainer.processes}")
    return ranks.all_gather([(texts, norm.expected) for texts, norm in lines]), lines


def test_a_hand_written_loop_gets_the_whole_step_in_every_process(saved_model):
    judge = {"model": save_judge("judge"), "device": "cpu"}
    with serving() as url:
        config = job("ppo", saved_model("t5"), "top_layers", rewards=[judge, {"url": url}])
        (first, second), _ = in_processes(2, own_loop, on("fsdp", config))
        assert first == second == own_loop(config)[1]
    assert Path("saved-2/model.safetensors").exists()


def test_a_server_scores_during_the_reference_pass(saved_model):
    has_begun, seen = threading.Event(), []

    def waiting_for_it(samples):
        if len(samples) > 1:  # not the check at the start
            seen.append(has_begun.wait(20))
        return lengths(samples)

    def reference(*args, original=Policy.reference_logprobs, **options):
        has_begun.set()
        return original(*args, **options)

    with serving(waiting_for_it) as url, patch.object(Policy, "reference_logprobs", reference):
        onetrunk.Trainer(job("ppo", saved_model("gpt2"), rewards=[{"url": url}])).update()
    assert seen == [True]


def mistakes(config):
    def error_of(**changes):
        with pytest.raises(UsageError) as caught:
            onetrunk.train(jobs.changed(config, **changes))
        return ranks.all_gather(str(caught.value))

    def saving_alone():
        trainer = onetrunk.Trainer(config)
        with pytest.raises(UsageError) as caught:
            trainer.save() if trainer.rank == 0 else trainer.update()
        return ranks.all_gather(str(caught.value))

    own_rows = {"train": tiny.PROMPTS[ranks.world.rank :]}
    with patch.object(logging.getLogger("onetrunk.training.run_folder.checkpointer"), "warning"):
        return (
            error_of(data=own_rows),
            error_of(distributed={"processes": 3}),
            error_of(rewards=[lambda completions: [1.0] * 11]),
            saving_alone(),
        )


def test_every_process_gets_a_mistake_and_can_go_on(saved_model):
    causes = (
        "different rows",
        "launcher has started 2",
        "11 scores for 3 samples",
        "called save()",
    )
    found = in_processes(2, mistakes, job("ppo", saved_model("gpt2")))
    for (first, second), cause in zip(found, causes, strict=True):
        assert first == second and cause in first
    assert not Path("run").exists()


def unshared(config):
    """Each process has a folder of its own, as on machines that share no disk."""
    Path(str(ranks.world.rank)).mkdir()
    os.chdir(str(ranks.world.rank))
    train_each({"job": jobs.changed(config, run={"steps": 2})})
    train_each({"job": config}, resume=True)


@pytest.mark.full
def test_only_the_first_process_needs_the_run_folder(saved_model):
    changes = {"optimizer": {"schedule": "constant"}, "run": {"steps": 4, "eval_every": 2}}
    config = job("ppo", saved_model("gpt2"), **changes)
    in_processes(2, unshared, on("fsdp", config))
    train_each({"one": config})
    assert_same_run("0/job", "one")
    assert not list(Path("1/job").iterdir())


def with_a_fault(config, owner, fault):
    """In the second process, in its first such pass after the first step."""
    run = owner.run

    def faulty(*args):
        is_due = ranks.world.rank == 1 and Path("run/checkpoints/step-000001").exists()
        if is_due and (owner is DecodePass or torch.is_grad_enabled()):
            fault()
        return run(*args)

    with patch.object(owner, "run", faulty):
        onetrunk.train(jobs.changed(config, run={"save_every": 1}))


def crash():
    raise ZeroDivisionError("the first error")


def hang():
    time.sleep(600)


FAULTS = {
    "killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "Process 1 was killed by SIGKILL"),
    "raises": (crash, "Process 1 failed with ZeroDivisionError: the first error"),
    "hangs": (hang, r"^Process 1 has stalled at \S+test_ranks.py"),
    "frozen": (lambda: os.kill(os.getpid(), signal.SIGSTOP), "Process 1 has not answered"),
}
QUICK = [
    ("ddp", LogProbPass, "killed"),
    ("fsdp", LogProbPass, "raises"),
    ("fsdp", DecodePass, "hangs"),
]
SLOW = [
    ("zero3", DecodePass, "raises"),
    ("ddp", LogProbPass, "hangs"),
    ("zero2", LogProbPass, "frozen"),
]


@pytest.mark.full
@pytest.mark.parametrize(
    ("engine", "owner", "kind"), [*QUICK, *(pytest.param(*c, marks=pytest.mark.full) for c in SLOW)]
)
def test_a_fault_in_one_process_ends_all_and_is_named(saved_model, capfd, engine, owner, kind):
    fault, message = FAULTS[kind]
    config = job("ppo", saved_model("gpt2"), distributed={"timeout": 8})
    before = set(psutil.Process().children())
    with pytest.raises(TrainingError, match=message):
        in_new_processes(2, with_a_fault, on(engine, config), owner, fault)
    assert not [c for c in set(psutil.Process().children()) - before if "serve" in str(c.cmdline())]
    assert capfd.readouterr().err.count("Traceback") == (kind == "raises")
    assert len(onetrunk.train(config, resume=True).metrics) == 3


def failing_to_gather(config):
    @contextmanager
    def failing(*_):
        yield crash()

    if ranks.world.rank == 1:
        FsdpShards._gathering_block = failing
    onetrunk.train(config)


@pytest.mark.full
def test_an_error_while_gathering_weights_is_what_the_user_reads(saved_model):
    config = job("ppo", saved_model("gpt2"), distributed={"timeout": 60})
    with pytest.raises(TrainingError, match="Process 1 failed with ZeroDivisionError"):
        in_new_processes(2, failing_to_gather, on("fsdp", config))


def slowly(config):
    def later(function):
        return lambda *args, **options: (time.sleep(5), function(*args, **options))[1]

    def reward(completions):
        return later(jobs.noisy_vowels)(completions)

    once = {"run": {"steps": 1}, "evaluation": {"before_training": False}}
    with patch.object(checkpoint, "_write_manifest", later(checkpoint._write_manifest)):
        return onetrunk.train(jobs.changed(config, rewards=[reward], **once))


@pytest.mark.full
def test_a_slow_reward_evaluation_or_save_is_no_stall(saved_model):
    config = job("ppo", saved_model("gpt2"), distributed={"timeout": 3})
    assert "eval/reward" in in_processes(2, slowly, config).metrics[0]


@pytest.mark.full
def test_a_stopped_command_saves_and_resumes_as_if_unbroken(saved_model):
    """Its processes are real interpreters, each with its own imports and hash seed."""
    config = job("sft", saved_model("gpt2"), run={"steps": 40, "eval_every": 40})
    Path("job.yaml").write_text(yaml.dump(on("fsdp", config)))
    Path("many").mkdir()
    program = f"import sys; sys.executable = {sys.executable!r}; import onetrunk.__main__"
    with warm_python.as_executable():  # for the launcher alone
        command = [sys.executable, "-c", program, "train", "../job.yaml"]
    command.append("--distributed.processes=2")
    with subprocess.Popen(command, cwd="many", stdout=subprocess.PIPE, text=True) as process:
        assert "on 2 cpu processes with FSDP2, in fp32" in process.stdout.readline()
        wait_until(Path("many/run/metrics.jsonl").exists)
        process.terminate()
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert 0 < jobs.checkpoints("many/run")[-1] == len(jobs.lines("many/run/metrics.jsonl")) < 40
    train_each({"many": config, "one": config}, resume=True)
    assert_same_run("many", "one", tolerance=1e-4)


def test_a_trainer_says_how_to_get_processes(make_config):
    with pytest.raises(UsageError, match="torchrun --nproc-per-node 2"):
        onetrunk.Trainer(make_config(distributed={"processes": 2}))


def test_several_gpus_are_pointed_out_and_too_few_are_refused(make_config, caplog):
    with patch.object(torch.cuda, "device_count", lambda: 4):
        onetrunk.Trainer(make_config())
        with pytest.raises(UsageError, match="this machine has 4, not 8"):
            onetrunk.train(make_config(distributed={"processes": 8}))
    assert "Using one of 4 GPUs. For all, set --distributed.processes 4." in caplog.text
