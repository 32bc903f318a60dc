"""Runs that earlier versions left at step 3 of 6. These files and their figures never change."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import onetrunk
from benchmarks.soak import is_measured
from onetrunk import cli
from onetrunk.engine.checkpoint import FORMAT_VERSION

STORED = Path(__file__).with_name("stored_runs")
RUNS = sorted(str(path.parent.relative_to(STORED)) for path in STORED.glob("format-*/*/run.json"))


def test_every_format_has_its_runs():
    formats = {Path(run).parent.name for run in RUNS}
    assert formats == {f"format-{version + 1}" for version in range(FORMAT_VERSION)}


@pytest.mark.parametrize("run", RUNS)
def test_it_resumes_to_the_end_that_it_would_have_had(run, capsys):
    shutil.copytree(STORED / Path(run).parent, Path(run).parent)
    expected = json.loads(Path(f"{run}.json").read_text())
    cli.main(["export", run, "out"])
    assert list(Path("out").glob("*.safetensors"))

    metrics = onetrunk.train(run, resume=True).metrics
    assert "after step 3 of 6" in capsys.readouterr().out
    for line, known in zip(metrics, expected["metrics"], strict=True):
        names = [name for name in known if not is_measured(name)]
        # Another CPU rounds otherwise.
        near = pytest.approx({name: known[name] for name in names}, rel=1e-3, abs=1e-5)
        assert {name: line[name] for name in names} == near
    files = Path(run, "model").rglob("*.safetensors")
    sums = {k: v.abs().sum().item() for file in files for k, v in load_file(file).items()}
    assert sums == pytest.approx(expected["weights"], rel=1e-3, abs=1e-2)
