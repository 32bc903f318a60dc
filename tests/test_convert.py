"""`onetrunk convert`, and training on another library's file."""

import io
import json
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import yaml

import tiny
from onetrunk.cli import main
from onetrunk.config.importers.detect import convert_file
from onetrunk.config.importers.rl4lms.task import convert_rl4lms
from onetrunk.config.importers.trlx.task import convert_trlx
from onetrunk.config.load import load_config
from onetrunk.core.errors import UsageError
from test_convert_rl4lms import task
from test_convert_trlx import trlx_config

FILES = {
    **{f"rl4lms-{name}": task(name) for name in ("ppo", "nlpo", "a2c", "supervised")},
    **{f"trlx-{name}": trlx_config(name) for name in ("ppo", "ilql", "sft", "rft")},
    "rl4lms-marked": task(
        reward_fn={"id": "spider", "args": {"cider_coeff": 0.5, "shaping_fn": "chrf"}},
        datapool={"id": "crd3", "args": {"max_context_size": 5}},
        train_evaluation__metrics=[{"id": "bleurt", "args": {"config_name": "large"}}],
    ),
}


def saved(config, name="theirs.yml"):
    Path(name).write_text(yaml.safe_dump(config))
    return name


def convert(name, config):
    return (convert_rl4lms if name.startswith("rl4lms") else convert_trlx)(config)


def places(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, part))


def with_value(config, path, value):
    config = deepcopy(config)
    reduce(getitem, path[:-1], config)[path[-1]] = value
    return config


def dotted(path):
    return ".".join(map(str, path))


@pytest.mark.parametrize("name", FILES)
def test_an_unknown_key_is_named_at_any_depth(name):
    for path, value in places(FILES[name]):
        if isinstance(value, dict):
            config = with_value(FILES[name], (*path, "novel"), {"inner": 1})
            notes = convert(name, config).notes
            assert any(note.startswith(dotted((*path, "novel"))) for note in notes), path


@pytest.mark.parametrize("name", FILES)
def test_every_key_has_an_effect_or_a_note(name):
    conversion = convert(name, FILES[name])
    noted = {note.partition(":")[0] for note in conversion.notes}
    for path, value in places(FILES[name]):
        if isinstance(value, dict | list) or dotted(path) in noted:
            continue
        other = not value if isinstance(value, bool) else value * 2
        with suppress(UsageError):  # a refusal is an effect too
            assert convert(name, with_value(FILES[name], path, other)) != conversion, path


@pytest.mark.parametrize("name", ["rl4lms-nlpo", "rl4lms-supervised", "trlx-ppo", "trlx-ilql"])
def test_a_value_of_the_wrong_kind_is_refused_or_noted_and_never_crashes(name):
    refused = 0
    for path, _ in list(places(FILES[name]))[1:]:
        for value in (None, "word", -1, 0, [[]], {"a": None}):
            try:
                convert(name, with_value(FILES[name], path, value))
            except UsageError:
                refused += 1
    assert refused > 50


@pytest.mark.parametrize("name", FILES)
def test_the_printed_config_is_the_one_that_train_reads(name):
    Path("ours.yaml").write_text(printed := convert_file(saved(FILES[name])))
    fills = ["--data.train=rows.jsonl"]
    fills += ["--rewards.0.function=mine.py:reward"] * ("- fill_in" in printed)
    assert load_config("ours.yaml", fills) == load_config("theirs.yml", fills)


@pytest.mark.parametrize("prefix", ["1e-5", "no", "a\xa0b: {x}\n", "007"])
def test_text_survives_printing(prefix):
    pool = {"id": "dummy_pool", "args": {"prompt": prefix}}
    Path("theirs.yml").write_text(json.dumps(task(datapool=pool)))
    Path("ours.yaml").write_text(convert_file("theirs.yml"), "utf-8")
    assert load_config("ours.yaml").data.train.args["prompt"] == prefix


def test_output_that_is_not_utf8_gets_escapes(monkeypatch):
    pool = {"id": "dummy_pool", "args": {"prompt": "Zoë"}}
    assert "Zoë" in convert_file(saved(task(datapool=pool)))
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert r"Zo\xEB" in convert_file("theirs.yml")


def test_convert_warns_of_marked_places_and_train_refuses_them(capsys, caplog):
    main(["convert", saved(FILES["rl4lms-marked"])])
    Path("ours.yaml").write_text(capsys.readouterr().out)
    assert "rewards.0: this place is marked" in caplog.text
    assert "the metric bleurt is not supported" in caplog.text
    for file in ("theirs.yml", "ours.yaml"):
        with pytest.raises(SystemExit, match="2"):
            main(["train", file])
        error = capsys.readouterr().err
        assert "for the rows of the pool crd3" in error and "--data.train FILE" in error
        assert "spider (cider_coeff=0.5)" in error and "--rewards.0.function" in error
    with pytest.raises(UsageError, match=r"rewards\.0: this place is marked"):
        load_config("ours.yaml", ["--data.train.name=a/b", "--rewards.0.name=mine"])
    config = load_config("ours.yaml", ["--data.train.name=a/b", "--rewards.0.model=c/d"])
    assert (config.data.train.name, config.rewards[0].model) == ("a/b", "c/d")
    assert config.rewards[1].metric == "chrf"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (trlx_config(train__trainer="NeMoPPOTrainer"), "NeMoPPOTrainer is a NeMo trainer"),
        ({"trainer": {"devices": 8}, "exp_manager": {}}, "NeMo trainers are not supported"),
        ({"tune_config": {"mode": "max"}}, "a trlX sweep"),
        ({"compute_environment": "LOCAL_MACHINE"}, "for Accelerate"),
        (trlx_config(method__gamma=2), "method.gamma: should be less than or equal to 1"),
        ({"model": "a/b", "data": {}, "method": {}}, "already an onetrunk config"),
        ({"other": 1}, "neither an RL4LMs task file"),
    ],
)
def test_refusals_exit_with_2_and_print_no_config(config, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", saved(config)])
    printed = capsys.readouterr()
    assert cause in printed.err and not printed.out


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize(
    ("name", "family", "rows"),
    [
        ("rl4lms-ppo", "t5", [{"article": p, "highlights": "a b"} for p in tiny.PROMPTS]),
        pytest.param("rl4lms-nlpo", "gpt2", tiny.DEMONSTRATIONS, marks=pytest.mark.full),
        ("rl4lms-a2c", "gpt2", tiny.DEMONSTRATIONS),
        ("rl4lms-supervised", "t5", tiny.DEMONSTRATIONS),
        ("trlx-ppo", "gpt2", tiny.PROMPTS),
        pytest.param("trlx-rft", "gpt2", tiny.PROMPTS, marks=pytest.mark.full),
        ("trlx-ilql", "gpt2", tiny.REWARDED),
        ("trlx-sft", "gpt2", tiny.PROMPTS),
    ],
)
def test_each_kind_of_file_trains_a_step(name, family, rows, saved_model):
    Path("rows.json").write_text(json.dumps(rows))
    Path("mine.py").write_text("def length(completions): return list(map(len, completions))")
    flags = ["--model.name", saved_model(family), "--model.tokenizer=null", "--run.steps=1"]
    flags += ["--rewards.0.function=mine.py:length"] * (name in ("trlx-ppo", "trlx-rft"))
    main(["train", saved(FILES[name]), *flags, "--data.train=rows.json", "--run.dir=out"])
    last = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 1 and last["grad_norm"] > 0
