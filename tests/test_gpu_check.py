"""`make gpu-check` at its tiny size on the CPU, and what it does when a check goes wrong."""

import json
import math
import os
import time
from pathlib import Path

import psutil
import pytest
import torch

import warm_python
from benchmarks.gpu import schedule
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.checks import attention
from benchmarks.gpu.checks.workloads import WORKLOADS
from benchmarks.gpu.models import SHAPES, TINY, built
from benchmarks.gpu.records import Check, Findings, Lane

ONE_OF_EACH_KIND = (
    *("placement/t5", "precision/fp16", "offload/adamw", "engine/2/fsdp/fp16"),
    *("cuda_graphs", "shared_cache/fp32", "compile", "recovery", "planner/lora", "planner/limit"),
    *("workload/group", "workload/pairs", "workload/seq2seq-nlpo", "cudnn_attention"),
)


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def run(*arguments):
    with warm_python.as_executable():
        status = main(["--tiny", *arguments])
    return status, json.loads(Path("runs/gpu-check.json").read_text())["checks"]


def run_own(monkeypatch, checks, *arguments):
    monkeypatch.setattr(schedule, "scheduled", lambda *_: [Lane(checks)])
    return run(*arguments)


def test_it_skips_without_a_gpu(capsys):
    assert main([]) == 0
    assert "skipped, since torch sees no GPU" in capsys.readouterr().out
    assert not Path("runs").exists()


@pytest.mark.full
@pytest.mark.parametrize(
    "chosen", [ONE_OF_EACH_KIND, pytest.param((), marks=pytest.mark.full)], ids=["some", "all"]
)
def test_the_tiny_size_passes(chosen):
    status, results = run(*chosen, "--seconds", "3000")
    others = {name: r["reason"] for name, r in results.items() if r["status"] != "passed"}
    assert {name: why for name, why in others.items() if why != "it needs a GPU"} == {}
    assert status == 0 and all(name.startswith(("cuda", "compile", "offload/l")) for name in others)
    assert results["engine/2/fsdp/fp16"]["figures"]["running"] == ["fsdp", 2]
    for name in [name for name in WORKLOADS if not chosen or f"workload/{name}" in chosen]:
        figures = results[f"workload/{name}/tiny"]["figures"]
        assert figures["step"]["seconds"] > figures["step"]["seconds/update"] > 0
    figures = results["cudnn_attention"]["figures"]
    assert figures["gradient_error"] == pytest.approx(0, abs=1e-5)
    for side in (figures["without_cudnn"], figures["with_cudnn"]):
        assert side["finite"] and side["kernels"] and side["steps"][0]["seconds"] > 0


def test_a_fault_that_only_cudnn_has_is_recorded_and_fails_nothing(monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention

    def fail_with_cudnn(*arguments, **options):
        if torch.backends.cuda.cudnn_sdp_enabled() and torch.is_grad_enabled():
            raise RuntimeError("cuDNN found no plan")
        return attend(*arguments, **options)

    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", fail_with_cudnn)
    monkeypatch.setattr(attention, "_STEPS", 1)
    attention.compare(TINY, findings := Findings())
    assert findings.problems == [] and findings.figures["without_cudnn"]["finite"]
    assert "cuDNN found no plan" in findings.figures["with_cudnn"]["problems"][0]


@pytest.mark.full
def test_a_failure_loses_no_other_result(monkeypatch):
    def measures(findings):
        findings.at_most("gap", math.nan, 1)
        findings.note(later=2)

    def crashes(_findings):
        os.write(2, b"last words")
        os._exit(7)

    class Hasty(Check):
        limit = 0.5

    checks = [
        Check("measures", measures, 1),
        Check("raises", lambda _: 1 / 0, 1),
        Check("crashes", crashes, 1),
        Hasty("hangs", lambda _: time.sleep(600), 1),
        Check("cannot", crashes, 1, "it needs a moon"),
        Check("passes", lambda findings: findings.at_most("gap", 0.5, 1), 1),
    ]
    status, results = run_own(monkeypatch, checks)
    assert status == 1
    assert [r["status"] for r in results.values()] == [*["failed"] * 4, "skipped", "passed"]
    assert results["measures"]["figures"] == {"gap": "NaN", "later": 2}
    said = {"raises": "ZeroDivisionError", "crashes": "last words", "hangs": "in <lambda>"}
    assert all(words in results[name]["reason"] for name, words in said.items())


@pytest.mark.full
def test_what_does_not_fit_in_the_time_is_left_out_and_named(monkeypatch):
    checks = [Check("slow", print, 100), Check("late", lambda _: time.sleep(600), 0)]
    with warm_python.as_executable():  # its server stays
        before = set(psutil.Process().children())
    status, results = run_own(monkeypatch, checks, "--seconds", "2")
    assert status == 3 and set(psutil.Process().children()) <= before
    assert "it needs about 100 s" in results["slow"]["reason"]
    assert "still running when the time was up" in results["late"]["reason"]


def test_one_gpu_leaves_out_only_what_needs_two_and_the_rest_fits_in_the_time(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    lanes = schedule.scheduled(False, [])
    for lane in lanes:
        expected = "it needs 2 GPUs, and there is 1" if lane.processes == 2 else None
        assert {check.obstacle for check in lane.checks} == {expected}
    *untimed, timed = (sum(check.seconds for check in lane.checks) for lane in lanes)
    assert max(untimed) + timed < 570


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_sizes_are_what_their_names_say(family):
    for name, shape in SHAPES.items():
        weights = built(family, shape, torch.device("meta")).num_parameters()
        assert weights / 1e9 == pytest.approx(float(name.removesuffix("B")), rel=0.15)


def test_an_unknown_check_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        run("engine/3")
    assert "there is no check 'engine/3'" in capsys.readouterr().err
