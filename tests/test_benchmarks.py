"""The benchmarks' arithmetic, verdicts and chart, on made-up measurements. Nothing is timed."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

import tiny
from benchmarks import __main__ as bench
from benchmarks import chart, long_prompts, operations, record, scaling, show, table
from benchmarks.job import Result, Step
from benchmarks.limit import step_flop
from benchmarks.long_prompts import Outcome
from benchmarks.record import Row
from benchmarks.targets import TARGETS, Verdict, all_met
from benchmarks.workloads import WORKLOADS, Workload

GIB = 2**30
SVG = "{http://www.w3.org/2000/svg}"


def result(*seconds, gib=1.0):
    return Result([Step(each, 100, 10) for each in seconds], round(gib * GIB))


def long_row(**changes):
    """4x as fast at 70% of the peak, with 25% of TRL's memory and 40% of its leanest."""
    row = Row(
        replace(WORKLOADS["long"], limit="2.2GiB"),
        "a machine",
        ours=result(1, 30, 9, 10, gib=2),
        flop=[700e9] * 3,
        rates=[80e9, 100e9],
        theirs=result(99, 40, 39, 80, gib=8),
        leanest=result(200, 200, gib=5),
    )
    return replace(row, **changes)


def status_of(command, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    with pytest.raises(SystemExit) as ending:
        command.main()
    return ending.value.code


def test_figures_come_from_the_median_of_the_timed_steps_and_the_better_rate():
    row = long_row()
    figures = row.ours.seconds, row.speed, row.share, row.gib, row.memory, row.lean_memory
    assert figures == pytest.approx((10, 4, 0.7, 2, 0.25, 0.4))
    assert result(9, 1, 2).seconds == result(9, 2).seconds == 2


def test_sampling_is_compared_in_tokens_a_second():
    ours, vllm = (Result([Step(9, 0, *pair)] * 2, GIB) for pair in ((600, 4), (500, 5)))
    assert "4.44x (≥ 2.20x); 1.50x vLLM's sampling" in table.line(
        "reason", long_row(ours=ours, flop=[1], vllm=vllm)
    )


def test_each_step_has_its_own_arithmetic_when_lengths_vary():
    assert long_row(flop=[1500e9, 540e9, 400e9]).share == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("changes", "block_passes", "head_passes"),
    [
        ({}, 3 * 8, 8),
        ({"critic": "separate"}, 3 * 15, 8),
        ({"top_layers": 1}, 2 + 8, 6),
        ({"lora_rank": 4, "kl_coef": 0}, 3 * 5, 5),
        ({"method": "dpo", "update_epochs": 1}, 3 * 4, 4),
    ],
)
def test_a_steps_arithmetic_is_as_counted_by_hand(saved_model, changes, block_passes, head_passes):
    workload = Workload(1, 100, 10, 1, model=saved_model("gpt2"), **changes)
    block, head = 12 * 32**2 + 13 * 32, 32 * tiny.VOCABULARY
    expected = 2 * (block * 110 * block_passes + head * 10 * head_passes)
    assert step_flop(workload, Step(1, 100, 10)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("figure", "target", "just_short"),
    [
        ("speed", 2.5, 2.499),
        ("share", 0.6, 0.599),
        ("memory", 0.55, 0.551),
        ("lean_memory", 0.5, 0.501),
        ("gib", 1.9, 1.901),
    ],
)
def test_a_target_is_met_at_its_value_and_not_by_rounding(figure, target, just_short):
    found = [Verdict(figure, value, target).is_met for value in (target, just_short, None)]
    assert found == [True, False, False]


def test_every_target_has_a_workload_and_the_peer_that_it_needs():
    for name, targets in TARGETS.items():
        assert WORKLOADS[name].peer or set(targets) <= {"share", "gib"}
        assert WORKLOADS[name].method == "ppo" or "lean_memory" not in targets


def test_a_line_states_the_limit_and_each_figure_beside_its_target():
    assert table.line("long", long_row()) == (
        "| `long` | 2.2GiB | 10.0 | 2.00 | 100 | 70% (≥ 65%) | 40.0 | 8.00; leanest 5.00 "
        "| 4.00x (≥ 3.30x) | 25%; 40% of leanest (≤ 50%) |"
    )


def test_a_miss_and_a_missing_side_are_named_and_fail():
    rows = {"long": long_row(theirs=result(1, 30), leanest=None)}
    line = table.line("long", rows["long"])
    assert "3.00x (≥ 3.30x, **missed**)" in line
    assert "not measured (≤ 50%)" in line
    assert "Targets met: 1 of 3." in table.summary(rows)
    assert "`long`, speed against TRL: 3, for a target of 3.3" in table.summary(rows)
    assert not all_met(rows)
    assert all_met({"long": long_row(), "long-top2": long_row(theirs=None)})


@pytest.fixture
def launched(monkeypatch):
    """Answers for every side, and notes what was asked for."""
    calls = []

    def launch(_python, side, workload, _prompts, steps):
        calls.append((side, workload.lean, steps))
        is_ours = side == "onetrunk_side"
        return result(*[10 if is_ours else 40] * steps, gib=2 if is_ours else 8 - 3 * workload.lean)

    monkeypatch.setattr(bench, "launch", launch)
    monkeypatch.setattr(bench, "machine", lambda: "a machine")
    monkeypatch.setattr(bench, "matrix_product_rate", lambda: 100e9)
    monkeypatch.setattr(bench, "step_flop", lambda *_: 700e9)
    return calls


PEERS = ("--trl-python", "a", "--trl-ppo-python", "b", "--out", "out.json")


def test_a_run_asks_for_each_side_once_and_its_file_gives_the_same_table(
    launched, monkeypatch, capsys
):
    assert status_of(bench, monkeypatch, "long", "long-critic", *PEERS) == 0
    ours, theirs = ("onetrunk_side", False, 4), ("trl_ppo_side", False, 4)
    assert launched == [ours, theirs, ("trl_ppo_side", True, 2), ours]
    printed = capsys.readouterr().out
    assert status_of(show, monkeypatch, "out.json", "--chart", "out.svg") == 0
    assert printed.endswith(capsys.readouterr().out)
    assert Path("out.svg").read_text() == chart.chart(record.load(Path("out.json")))


def test_a_miss_ends_with_1_and_results_are_never_overwritten(launched, monkeypatch):
    assert status_of(bench, monkeypatch, "group", *PEERS) == 1
    assert status_of(show, monkeypatch, "out.json") == 1
    assert status_of(bench, monkeypatch, "short", *PEERS) == 2
    assert list(record.load(Path("out.json"))) == ["group"]


@pytest.mark.parametrize("finished", [1, 2, 3])
def test_a_run_that_is_cut_off_keeps_each_finished_side(launched, monkeypatch, finished):
    launch = bench.launch
    monkeypatch.setattr(
        bench, "launch", lambda *given: launch(*given) if len(launched) < finished else sys.exit(9)
    )
    assert status_of(bench, monkeypatch, "long", "short", *PEERS) == 9
    (row,) = record.load(Path("out.json")).values()
    assert sum(side is not None for side in (row.ours, row.theirs, row.leanest)) == finished


def test_a_later_file_replaces_a_row_whole(monkeypatch, capsys):
    record.save({"long": long_row()}, Path("first.json"))
    record.save({"long": long_row(theirs=None)}, Path("second.json"))
    assert record.load(Path("first.json")) == {"long": long_row()}
    assert status_of(show, monkeypatch, "first.json", "second.json") == 1
    assert "not measured (≥ 3.30x)" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "[]", '{"long": {}}'])
def test_a_file_of_something_else_is_refused(monkeypatch, text):
    Path("other.json").write_text(text)
    assert status_of(show, monkeypatch, "other.json") == 2


def test_bars_are_to_scale_with_the_line_for_trl_and_stay_in_the_picture():
    slow = long_row(theirs=result(5, 5, gib=1))
    rows = {"long": long_row(), "a<b": slow, "alone": long_row(theirs=None)}
    picture = ElementTree.fromstring(chart.chart(rows))
    bars = [(float(bar.get("x")), float(bar.get("width"))) for bar in picture.iter(f"{SVG}rect")]
    lines = [float(line.get("x1")) for line in picture.iter(f"{SVG}line") for _ in range(2)]
    ratios = [width / (line - left) for (left, width), line in zip(bars, lines, strict=True)]
    assert ratios == pytest.approx([4, 0.5, 0.25, 2], rel=0.01)
    assert max(map(sum, bars)) < float(picture.get("width"))
    words = {text.text for text in picture.iter(f"{SVG}text")}
    assert words >= {"long", "a<b", "4.00x", "0.50x", "25%", "200%"}
    assert "alone" not in words
    with pytest.raises(ValueError, match="no row has a TRL side"):
        chart.chart({"alone": rows["alone"]})


@pytest.mark.parametrize("page", ["#ffffff", "#0d1117"])
@pytest.mark.parametrize("colour", [chart.INK, chart.SPEED, chart.MEMORY])
def test_the_chart_stands_out_on_light_and_dark_pages(colour, page):
    def luminance(code):
        parts = [part / 255 for part in bytes.fromhex(code[1:])]
        r, g, b = (p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts)
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05

    darker, lighter = sorted(map(luminance, (colour, page)))
    assert lighter / darker >= (4 if colour == chart.INK else 3)


@pytest.mark.parametrize(("seconds", "status"), [(22, 0), (22.1, 1)])
def test_ten_times_the_rollouts_may_take_eleven_times_as_long(monkeypatch, seconds, status):
    def launch(_python, _side, _workload, prompts, steps):
        return result(*[{32: 2, 320: seconds}[len(prompts)]] * steps)

    monkeypatch.setattr(scaling, "launch", launch)
    assert status_of(scaling, monkeypatch, "short") == status


def test_whatever_the_plan_accepts_must_train_two_steps_within_the_limit():
    fits, refused = {"fits": True, "limit_bytes": 100}, Outcome({"fits": False})
    trained = Outcome(fits, 100, 2)
    assert long_prompts.holds([trained, refused])
    assert not long_prompts.holds([refused])
    for bad in (Outcome(fits, 101, 2), Outcome(fits, 100, 1), Outcome(fits)):
        assert not long_prompts.holds([trained, bad])
    assert {case.prompt_tokens for case in long_prompts.CASES.values()} == {2048}


def test_an_events_time_counts_once_and_for_what_it_is_part_of():
    events = []

    def event(name, seconds, *inside, shapes=()):
        made = SimpleNamespace(name=name, self_cpu_time_total=seconds * 1e6, input_shapes=shapes)
        made.cpu_parent, made.cpu_children = None, inside
        for child in inside:
            child.cpu_parent = made
        events.append(made)
        return made

    product = event("aten::addmm", 2, event("aten::copy_", 4))
    optimizer = event(operations.OPTIMIZER, 0, event("aten::mul_", 8, shapes=[[77, 4]]))
    event("phase/update", 1, product, optimizer, event("phase/rewards", 16))
    assert operations.seconds_by_kind(events, 77) == {
        ("update", operations.OUTSIDE): 1,
        ("update", operations.BLOCKS): 6,
        ("update", operations.OPTIMIZER): 8,
        ("rewards", operations.OUTSIDE): 16,
    }


def test_torchs_own_operations_are_sorted_into_their_kinds():
    states, block, head = torch.ones(1, 2, 3, 4), torch.ones(4, 4), torch.ones(77, 4)
    work = {
        operations.BLOCKS: lambda: torch.nn.functional.linear(states, block),
        operations.HEAD: lambda: torch.nn.functional.linear(states, head),
        operations.ATTENTION: lambda: torch.nn.functional.scaled_dot_product_attention(
            states, states, states
        ),
        operations.WIDE: lambda: head.softmax(0),
        operations.ELEMENTWISE: states.tanh,
        operations.COPIES: lambda: states.fill_(1),
    }
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        for kind, operation in work.items():
            with record_function(operations.PHASE + kind):
                operation()
    found = operations.seconds_by_kind(profiler.events(), 77)
    assert {key for key in found if key[1] != operations.OUTSIDE} == {(k, k) for k in work}
