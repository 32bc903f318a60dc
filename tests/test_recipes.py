"""The bundled recipes, with tiny models, on local data in the shapes of their hub sets."""

import json
import re
from pathlib import Path

import pytest
from datasets import Dataset

import tiny
from onetrunk.cli import main

SHORT = "--run.steps 1 --data.max_prompt_tokens 40"
POSTS = [f"post: {prompt}" for prompt in tiny.PROMPTS]


def save_set(folder, rows, splits):
    Path(folder, "data").mkdir(parents=True)
    for split in splits:
        Dataset.from_list(rows).to_parquet(f"{folder}/data/{split}-00000-of-00001.parquet")


def train(recipe, flags):
    main(["train", recipe, *SHORT.split(), *flags.split()])


def last_line(run):
    return json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])


def test_the_three_stages_feed_each_other(saved_model, capsys):
    posts = [{"prompt": f"{post}\nTL;DR: ", "label": "so it is"} for post in POSTS]
    pairs = [{"prompt": p, "chosen": "TL;DR:  so it is", "rejected": "TL;DR: no"} for p in POSTS]
    save_set("posts", posts, ["train", "valid", "test"])
    save_set("comparisons", pairs, ["train", "test"])
    brief = "--generation.max_new_tokens 6"
    train("tldr-sft", f"--model.name {saved_model('gpt2')} --data.train posts {brief}")
    train("tldr-reward", "--data.train comparisons --data.held_out 0.4")
    train("tldr-ppo", f"--data.train posts {brief} --method.rollouts 4 --method.batch_size 4")
    assert "eval/rougeL" in last_line("runs/tldr-sft")
    assert "eval/reward/preference" in last_line("runs/tldr-ppo")

    # Both sets come down to the same text, though one has the cue in the prompt and one after it.
    samples = Path("runs/tldr-reward/samples.jsonl").read_text().splitlines()
    judged = json.loads(samples[-1])
    sampled = json.loads(Path("runs/tldr-ppo/samples.jsonl").read_text().splitlines()[-1])
    assert judged["chosen"] == "so it is" and {judged["prompt"], sampled["prompt"]} <= set(POSTS)
    capsys.readouterr()
    main(["eval", "runs/tldr-sft", "runs/tldr-ppo", "--data", "posts"])
    assert "win rate over the references" in capsys.readouterr().out


def test_a_stage_that_is_run_too_early_names_the_missing_run(capsys):
    save_set("comparisons", tiny.PAIRS, ["train"])
    with pytest.raises(SystemExit):
        train("tldr-reward", "--data.train comparisons")
    assert "'runs/tldr-sft': there is no such folder. If an earlier" in capsys.readouterr().err


def test_the_tutorial_shows_the_configs_that_were_measured():
    root = Path(__file__).parents[1]
    page = (root / "docs/tutorial.md").read_text()
    shown = dict(re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL))
    measured = root.glob("benchmarks/quality/defacto-*.yaml")
    assert len(shown) == 3 and shown == {file.name: file.read_text() for file in measured}


@pytest.mark.parametrize(
    ("recipe", "row", "figure"),
    [
        ("cnndm-rouge", {"article": "the cat sat", "highlights": "a cat", "id": "0"}, "rougeLsum"),
        ("translate-chrf", {"translation": {"en": "the cat", "de": "die katze"}}, "bleu"),
    ],
)
@pytest.mark.parametrize("is_hub_shape", [True, False])
def test_a_metric_recipe_takes_local_files(saved_model, recipe, row, figure, is_hub_shape):
    if is_hub_shape:
        save_set("set", [row], ["train", "validation"])
        data = "--data.train set"
    else:
        rows = [{"prompt": f"{a} {b}", "completion": a} for a in "abcde" for b in "abcd"]
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = "--data.train rows.jsonl"
    sizes = "--method.rollouts 2 --generation.max_new_tokens 4"
    train(recipe, f"--model.name {saved_model('t5')} {data} {sizes} --run.dir out")
    assert {"reward", f"eval/{figure}"} <= set(last_line("out"))
