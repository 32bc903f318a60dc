"""The bundled recipes, with tiny models, on local data in the shapes of their hub sets."""

import json
import re
import socket
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from transformers import AutoTokenizer

import chatting
import tiny
from benchmarks import agents
from benchmarks.recipes import __main__ as benchmark
from benchmarks.recipes import word_problems
from benchmarks.recipes.gains import Gain, Run
from benchmarks.recipes.sizes import TRIALS
from onetrunk import recipes
from onetrunk.cli import main
from onetrunk.recipes import password, rooms, walks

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


@pytest.mark.full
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
    sizes = "--method.rollouts 8 --generation.max_new_tokens 4"
    train(recipe, f"--model.name {saved_model('t5')} {data} {sizes} --run.dir out")
    assert {"reward", f"eval/{figure}"} <= set(last_line("out"))


def test_the_bundled_walks_are_those_of_the_graph():
    folder = Path(walks.__file__).parent / "data"
    assert (folder / "walks.csv").read_text() == f"{walks.random_walks()}\n"
    tokenizer = AutoTokenizer.from_pretrained(folder / "walker")
    assert tokenizer.encode(walks.NODES) == list(range(21)) and tokenizer.eos_token_id == 21


def test_a_walk_is_rated_by_its_detour(monkeypatch):
    monkeypatch.setattr(walks, "_graph", lambda: ([[], [0, 2], [1]], {0: 0, 1: 1, 2: 2}))
    starts, moves = ["b", "b", "c", "c", "c"], [[0], [2, 1, 0], [0], [1, 2], [1, 21]]
    assert walks.optimality(starts, moves) == [1, 7 / 9, 0, 0, 0]
    assert walks.jumps(starts, moves)[2:] == [[1], [0, 0], [0, 0.5]]


@pytest.mark.parametrize(
    ("recipe", "least"),
    [pytest.param("randomwalks", 0.95, marks=pytest.mark.full), ("randomwalks-ilql", 0.9)],
)
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_random_walks_are_learned_offline(monkeypatch, recipe, least, whole):
    monkeypatch.setattr(socket.socket, "connect", None)
    main(["train", recipe, "--run.dir", "out", *([] if whole else ["--run.steps", "20"])])
    assert last_line("out")["eval/reward/optimality"] >= (least if whole else 0.25)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize(
    ("recipe", "method", "idle"),
    [
        ("randomwalks", "grpo", "optimizer.value_head_lr_scale"),
        ("randomwalks-ilql", "ppo", "evaluation.generation.guidance"),
    ],
)
def test_a_recipe_takes_another_method_section(capsys, caplog, recipe, method, idle):
    main(["recipes", recipe])
    config = yaml.safe_load(capsys.readouterr().out) | {"method": {"name": method}}
    Path("job.yaml").write_text(yaml.safe_dump(config))
    main(["train", "job.yaml", "--run.steps=1", "--run.dir=out"])
    assert f"{idle} has no effect: {method} does not" in caplog.text
    main(["train", "job.yaml", "--run.steps=2", "--run.dir=out", "--resume"])
    main(["train", "out", "--run.steps=3", "--resume"])
    assert last_line("out")["step"] == 3


@pytest.mark.parametrize("is_hub_shape", [True, False])
def test_the_arithmetic_recipe_rewards_the_last_number(is_hub_shape):
    tokens = [*tiny.TOKENS[:-10], *"0123456789"]
    tiny.model("qwen2").save_pretrained("model")
    tiny.tokenizer(tokens=tokens).save_pretrained("model")
    row = {"question": "two and five", "answer": "2 + 5 = <<2+5=7>>7\n#### 7"}
    if not is_hub_shape:
        row = {"prompt": "two and five", "completion": "2 + 5, so 7"}
    save_set("set", [row], ["train", "validation"])
    sizes = "--method.rollouts 128 --generation.max_new_tokens 4 --data.max_prompt_tokens 200"
    main(
        [
            "train",
            "gsm8k-grpo",
            *f"--model.name model --data.train set {sizes}".split(),
            "--run.steps=1",
            "--run.dir=out",
        ]
    )
    assert 0 < last_line("out")["reward"] < 0.3


def test_no_guest_is_in_two_splits_and_most_demonstrations_guess():
    splits = [rooms.questions(split) for split in ("demonstrations", "train", "validation")]
    rows = [row for split in splits for row in split]
    assert len({row["prompt"] for row in rows}) == len(rows) == 256
    assert all(row["completion"] == f"Room {rooms.find_room(row['guest'])}" for row in rows)
    calls = 0
    for row, chat in zip(splits[0], rooms.demonstrations(), strict=True):
        question, *between, answer = chat["messages"]
        assert question["content"] == row["prompt"]
        assert (answer["content"] == row["completion"]) == bool(between)
        calls += bool(between)
    assert 0.25 < calls / len(splits[0]) < 0.5


def test_the_game_is_won_only_by_the_greeting_and_then_the_password_alone():
    def play(*moves):
        (game := password.Game()).reset(3)
        steps = [game.step(move.format(**vars(game))) for move in moves]
        assert [step[2] for step in steps] == [False] * (len(moves) - 1) + [True]
        return sum(step[1] for step in steps)

    assert play("{greeting}!", 'It is "{password}".') == 1
    assert play("{password}") == play("{greeting} {password}") == 0
    for wrong in ("{greeting}", "{expired}", "{expired} {password}"):
        assert play("{greeting}", wrong) == 0
    for game, is_told in ((password.Game(), True), (agents.ScrambledGame(), False)):
        game.reset(3)
        assert (game.password in game.step(game.greeting)[0]) == is_told


@pytest.mark.full
def test_the_agent_recipes_train_and_can_be_scrambled(capsys):
    model = f"--model.name {chatting.save_model('chat')}"
    # The tokens are bytes, so an episode has several times as many.
    brief = "--environment.max_tokens 600 --generation.max_new_tokens 2 --evaluation.max_rows 2"
    main(["train", "rooms-sft", *model.split(), "--run.steps=1"])
    for recipe, start in (("rooms-grpo", ""), ("password", model)):
        main(["train", recipe, *f"{start} {brief} --run.steps 1 --run.dir {recipe}-run".split()])
        assert last_line(f"{recipe}-run")["eval/reward"] == 0
        capsys.readouterr()
        main(["eval", f"{recipe}-run", "--json", *agents.RECIPES[recipe].scrambling])
        assert json.loads(capsys.readouterr().out)["models"][0]["metrics"]["reward"]["value"] == 0


def test_a_recipe_has_to_rise_fall_back_and_be_quick():
    met = agents.Learned(before=0.2, after=0.6, scrambled=0.3, seconds=899)
    misses = ({"after": 0.575}, {"scrambled": 0.325}, {"seconds": 900})
    assert met.is_met and not any(met._replace(**miss).is_met for miss in misses)


def test_the_benchmark_and_the_manual_cover_every_recipe():
    page = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
    assert sorted(TRIALS) == recipes.names()
    assert [name for name in TRIALS if f"| `{name}` |" not in page] == []


def test_the_benchmark_trains_an_earlier_stage_only_if_it_is_missing():
    asked = ["tldr-ppo", "password"]
    Path("runs/tldr-sft/model").mkdir(parents=True)
    assert benchmark.choose_recipes(asked, Path()) == ["password", "tldr-reward", "tldr-ppo"]
    assert benchmark.choose_recipes(["tldr-sft"], Path()) == ["tldr-sft"]


@pytest.mark.parametrize("data", [[], ["."]])
def test_the_benchmark_names_a_missing_data_set_before_it_trains(capsys, data):
    with pytest.raises(SystemExit, match="2"):
        benchmark.main([*data, "--only", "randomwalks", "cnndm-rouge"])
    assert "holds scitldr/" in capsys.readouterr().err and not Path("runs").exists()


def write_run(before, after, losses=(1, 1)):
    metrics = [{"step": 0, "eval/initial/loss": losses[0]}, {"step": 5, "eval/loss": losses[1]}]
    samples = [
        {"step": step, "split": split} | row
        for step, split, rows in [(0, "eval", before), (5, "train", before), (5, "eval", after)]
        for row in rows
    ]
    for name, lines in (("metrics", metrics), ("samples", samples)):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return Run(Path())


def test_a_recipe_learns_only_if_its_gain_is_outside_the_noise():
    before = [{"steady": row, "lucky": 0} for row in range(10)]
    after = [{"steady": row + 0.5, "lucky": 5 * (row == 0)} for row in range(10)]
    run = write_run(before, after, losses=(4, 1.9))
    assert run.measure("steady") == Gain(4.5, 5, pytest.approx((0.5, 0.5)))
    assert run.has_learned("steady")
    assert run.measure("lucky")[:2] == (0, 0.5) and not run.has_learned("lucky")
    assert run.has_learned("loss") and not write_run([], [], (4, 2.1)).has_learned("loss")


def test_a_reward_model_is_set_beside_length_alone():
    def pairs(*leads):
        texts = [("a", "bb"), ("a", "bb"), ("a", "b"), ("aa", "b")]
        return [
            {"chosen": chosen, "rejected": rejected, "chosen_score": lead, "rejected_score": 0}
            for (chosen, rejected), lead in zip(texts, leads, strict=True)
        ]

    run = write_run(pairs(0, 0, 1, -1), pairs(1, 1, 1, -1))
    assert run.measure("accuracy")[:2] == (0.5, 0.75)
    assert run.measure("accuracy over length")[:2] == (0.625, 0.75)


@pytest.mark.parametrize(("rate", "status"), [(4e-3, 0), (0, 1)])
def test_the_benchmark_fails_a_recipe_that_does_not_learn(monkeypatch, capsys, rate, status):
    def run_here(folder, *arguments):
        with chdir(folder):
            main([*arguments, "--run.steps=20", f"--optimizer.lr={rate}"])
        return agents.Timed("", 0, 0)

    monkeypatch.setattr(benchmark, "run_command", run_here)
    with pytest.raises(SystemExit, match=str(status)):
        benchmark.main(["--only", "randomwalks-ilql"])
    assert f"| {'NO' if status else 'yes'} |" in capsys.readouterr().out


def test_the_held_out_word_problems_have_numbers_of_their_own():
    train, held_out = (
        {frozenset(re.findall(r"\d+", row["question"])) for row in word_problems.problems(split)}
        for split in ("train", "validation")
    )
    assert train and held_out and not train & held_out
    answers = [["12 - 5 = 7\n#### 7"]] * 3
    assert word_problems.anywhere(["So 7. Then 9", "17", "no"], answers) == [1, 0, 0]
