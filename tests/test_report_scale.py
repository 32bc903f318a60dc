"""Reports of long runs, large logs and extreme numbers."""

import json
import math
import tracemalloc
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from onetrunk.monitoring.report import reading
from onetrunk.monitoring.report.completions import SampleLog
from onetrunk.monitoring.report.numbers import linear_axis
from onetrunk.monitoring.report.writing import write_report
from report_pages import Page, logged, page_of, sample, words


def test_a_long_run_is_thinned_and_keeps_its_spikes():
    spikes = {31_234: 501, 77_777: -499, 50_001: None}
    run = logged("run", [{"step": step, "kl": spikes.get(step, 1)} for step in range(1, 100_001)])
    page = page_of(run)
    assert Path("page.html").stat().st_size < 40_000
    assert [hint[2:] for hint in page.hints("kl") if hint[3:] != ["1", ""]] == [
        ["31,001-31,500", "2", "1 to 501"],
        ["77,501-78,000", "0", "-499 to 1"],
    ]
    band = page.figure("kl").find(".//path[@class='band']").get("d").strip("Mz")
    heights = [int(place.partition(",")[2]) for place in band.split()]
    assert 0 < min(heights) < 100 and 900 < max(heights) < 1000


def test_a_growing_log_is_parsed_once_and_a_rewritten_one_again(monkeypatch):
    path, parsed = logged("run") / "metrics.jsonl", []
    monkeypatch.setattr(reading, "from_json", lambda line: parsed.append(line) or json.loads(line))

    def shown(losses, cut=0):
        text = "".join(f'{{"step": {at + 1}, "loss": {x}}}\n' for at, x in enumerate(losses))
        path.write_text(text[: len(text) - cut])
        return "".join(hint[3] for hint in page_of("run").hints("loss"))

    assert (shown("987", cut=5), shown("9876"), len(parsed)) == ("98", "9876", 4)
    assert (shown("9176"), shown("91")) == ("9176", "91")


def test_a_large_sample_log_is_neither_read_through_nor_held(monkeypatch):
    steps, padding = range(1, 3001), "x" * 10_000
    samples = [sample(step, "train", str(step % 7), f"{step}{padding}end") for step in steps]
    run = logged("run", [{"step": step, "reward": 0} for step in steps], samples)
    write_report([run])  # compiles the templates
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(len(text)) or loads(text))
    tracemalloc.start()
    write_report([run])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, sum(parsed)) < (run / "samples.jsonl").stat().st_size / 5
    _, before, after = Page(run / "report.html").cases[0]
    assert before.startswith("1x") and after.startswith("2997x") and after.endswith("end")
    assert "7,007 characters left out" in after


@given(st.lists(st.tuples(st.integers(0, 5), st.text('a\né"\u2028', max_size=30)), max_size=20))
def test_the_search_finds_every_sample_of_a_step(tmp_path_factory, rows):
    samples = [sample(step, "eval", text, "") for step, text in sorted(rows)]
    path = tmp_path_factory.getbasetemp() / "searched.jsonl"
    path.write_bytes("".join(f"{json.dumps(s, ensure_ascii=False)}\n" for s in samples).encode())
    with path.open("rb") as file:
        found = [SampleLog(file).held_out(step, 99) for step in range(7)]
    assert found == [[own for own in samples if own["step"] == step] for step in range(7)]


@given(st.floats(-1e300, 1e300), st.floats(-1e300, 1e300))
def test_an_axis_holds_its_values_and_its_labels_are_true(one, other):
    axis = linear_axis(min(one, other), max(one, other))
    assert 0 < axis.share(one) < 1 and 0 < axis.share(other) < 1
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7
    for value, label in axis.ticks.items():
        read = float(label.replace(",", "").replace("k", "e3").replace("M", "e6"))
        assert math.isclose(axis.share(read), axis.share(value), abs_tol=1e-4)


def test_an_exploding_loss_gets_a_log_scale():
    metrics = [{"step": at + 1, "loss": x, "kl": x} for at, x in enumerate((1, 1e3, 1e6))]
    page = page_of(logged("run", metrics))
    assert page.hints("loss")[1][1] == 500 and "log scale" in words(page.figure("loss"))
    assert page.hints("kl")[1][1] > 900
