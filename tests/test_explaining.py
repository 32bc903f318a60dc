"""What a run shows of itself: in the terminal, the report, the card and its plan."""

import re
from pathlib import Path

import pytest

import onetrunk
import tiny
from onetrunk.config.load import load_config
from onetrunk.config.save import plain
from onetrunk.monitoring.terminal import Display, show_plan
from onetrunk.scoring.evaluation.decoding import decoding_of_run, describe_decoding
from onetrunk.training.setup import plan_training
from report_pages import Page

COSTS = {"step": 1, "seconds": 1, "tokens_per_second": 9, "peak_memory_bytes": 0}
SAMPLED = {"entropy": 1.5, "response_tokens": 12.25, "truncated": 0.25}
REWARDS = {"reward": 1, "reward/correct_answer": 0.25, "reward/follows_the_format": 0.75}


@pytest.mark.parametrize(
    ("metrics", "shown"),
    [
        (
            REWARDS | SAMPLED | {"kl": 2, "tied_groups": 0.5, "loss": 7},
            "reward 1.000  reward/correct_answer 0.250  reward/follows_the_format 0.750  kl 2.000  "
            "entropy 1.50  length 12.2  cut off 25%  tied 50%",
        ),
        (SAMPLED | {"teacher_kl": 0.5}, "teacher_kl 0.500  entropy 1.50  length 12.2  cut off 25%"),
        (
            SAMPLED | {"reward": 1, "reward/only": 1},
            "reward 1.000  entropy 1.50  length 12.2  cut off 25%",
        ),
        ({"loss": 2, "accuracy": 0.5}, "loss 2.000  accuracy 0.500"),
    ],
)
def test_a_step_is_one_line_in_a_log_and_fits_a_terminal(metrics, shown, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    Display(9).stepped(COSTS | metrics)
    assert capsys.readouterr().out == f"step 1/9  {shown}  9 tokens/s  0.00 GiB  0:00:08 left\n"
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    Display(9).stepped(COSTS | metrics)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80 and "".join(lines) == f"step 1/9  {shown}"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "sampled at temperature 0.7, top_p 0.9, up to 48 new tokens"),
        ({"top_p": None, "top_k": 5}, "sampled at temperature 0.7, top_k 5, up to 48 new tokens"),
        ({"temperature": 0, "max_new_tokens": 9}, "greedy, up to 9 new tokens"),
        ({"beams": 4}, "4 beams, up to 48 new tokens"),
    ],
)
def test_a_stored_config_tells_of_the_same_decoding_as_the_run(changes, words):
    sections = {"model": "a/b", "data": {"train": "a/b"}, "method": {"name": "sft"}}
    sections |= {"generation": {"temperature": 0.7, "top_p": 0.9}}
    config = load_config(sections | {"evaluation": {"generation": changes}})
    assert decoding_of_run(plain(config)) == words
    assert describe_decoding(dict(config.evaluation_generation), {}) == words


def test_the_baseline_and_the_decoding_are_shown_also_after_a_resume(make_config, capsys):
    def train(steps):
        sections = {"data": {"eval": tiny.PROMPTS}, "evaluation": {"samples": 2}}
        config = make_config(**sections, run={"dir": "run", "steps": steps})
        return onetrunk.train(config, resume=True).metrics, capsys.readouterr().out

    decoding = "Sampled at temperature 1, 2 samples a row, up to 10 new tokens."
    (_, first), (lines, resumed) = train(1), train(2)
    before, after = lines[0]["eval/initial/reward"], lines[-1]["eval/reward"]
    baseline = f"Held out, before training. {decoding}  reward {before:.3f}"
    assert first.index(baseline) < first.index("step 1/1") and baseline in resumed
    assert f"\n{decoding}\n" in resumed
    assert re.search(rf"\n reward +{before:.3f} +{after:.3f}", resumed)
    earlier, later = (re.findall(r"\n  before .*", text) for text in (first, resumed))
    assert earlier == later and len(later) == 5

    page = Page("run/report.html")
    assert page.texts("p[@class='quiet decoding']") == [f"Held out: {decoding}", decoding]
    assert [case[0] for case in page.cases] == tiny.PROMPTS
    assert decoding in Path("run/model/README.md").read_text()
    assert "kv_cache" in "".join(page.figure("fast paths").itertext()) and "kv_cache" not in first


@pytest.mark.rotated(at_most=3)
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("way", ["full", "top_layers", "lora"])
@pytest.mark.parametrize(
    "sections",
    [
        {"method": {"name": "nlpo", "mask": {"top_k": 5}}},
        {"method": {"name": "grpo", "samples_per_prompt": 3}, "memory": {"cache_frozen": False}},
        {"memory": {"sampling_tokens": 40}},
    ],
    ids=["masked", "groups", "waiting"],
)
def test_the_plan_names_the_fast_paths_of_the_run(make_config, family, way, sections, capsys):
    config = make_config(family, way, **sections)
    plan = plan_training(load_config(config), None)
    active = [name for name, is_on in onetrunk.Trainer(config).fast_paths.items() if is_on]
    assert plan.report()["fast_paths"] == active
    show_plan(plan)
    assert f"Fast paths to try: {', '.join(active)}." in capsys.readouterr().out
