"""`onetrunk eval` and `onetrunk generate`."""

import io
import json
import shutil
from pathlib import Path

import pytest
import yaml

import onetrunk
import plain
import tiny
from onetrunk.cli import main

ROWS = [{"article": row["prompt"], "summary": row["completion"]} for row in tiny.DEMONSTRATIONS]
DATA = {
    "train": "rows.jsonl",
    "eval": "rows.jsonl",
    "columns": {"prompt": "article", "completion": "summary"},
    "template": "{prompt}\nTL;DR:",
    "max_prompt_tokens": 20,
}


@pytest.fixture(autouse=True)
def _files(_in_a_scratch_folder):
    for name, rows in (("rows", ROWS), ("pairs", tiny.PAIRS)):
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path("mine.py").write_text("def size(completions): return [len(c) for c in completions]")


@pytest.fixture(scope="module")
def trained():
    return {}


@pytest.fixture
def sft(make_offline, trained, tmp_path_factory):
    """A copy, in `sft/`, of a run that is trained once."""
    config = make_offline(
        "sft",
        data=DATA,
        generation={"max_new_tokens": 8, "top_k": 9},
        evaluation={"metrics": ["chrf", "perplexity"], "generation": {"temperature": 0}},
        run={"dir": tmp_path_factory.mktemp("run") / "sft", "steps": 3},
    )
    if not trained:
        trained["sft"] = onetrunk.train(config)
    shutil.copytree(trained["sft"].dir, "sft")
    return trained["sft"]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


def values(model):
    return {name: figure["value"] for name, figure in model["metrics"].items()}


def logged(line, prefix):
    names = [name for name in line if name.rpartition("/")[0] + "/" == prefix]
    return {name.removeprefix(prefix): line[name] for name in names}


def test_eval_repeats_the_runs_own_figures_beside_the_untuned_model(sft, saved_model, command):
    report = command("eval", saved_model("gpt2"), "sft", "--data", "rows.jsonl", "--json")
    before, after = report["models"]
    assert values(before) == pytest.approx(logged(sft.metrics[0], "eval/initial/"))
    assert values(after) == pytest.approx(logged(sft.metrics[-1], "eval/"))
    low, high = after["metrics"]["loss"]["interval"]
    assert low < values(after)["loss"] < high
    change = after["against_first"]["loss"]
    assert change["value"] == pytest.approx(values(after)["loss"] - values(before)["loss"])
    assert change["interval"][1] < 0


def test_win_rates_against_the_references_and_the_first_model(sft, saved_model, command):
    models = saved_model("gpt2"), "sft"
    flags = "--rewards.0.function mine.py:size --rewards.1.metric chrf --rewards.1.weight 9"
    flags += " --generation.temperature 1 --generation.stop [e,a] --samples out.jsonl"
    report = command("eval", *models, "--data=rows.jsonl", *flags.split(), "--json")
    samples = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    first, second = ([s for s in samples if s["model"] == model] for model in models)

    def wins(ours, theirs):
        return sum((a > b) + (a == b) / 2 for a, b in zip(ours, theirs, strict=True)) / len(ROWS)

    expected = wins([len(s["completion"]) for s in second], [len(row["summary"]) for row in ROWS])
    assert 0 < values(report["models"][1])["win_rate"] == expected < 1
    over_first = wins(*([s["reward"] for s in side] for side in (second, first)))
    assert report["models"][1]["against_first"]["win_rate"]["value"] == over_first


def test_the_table_has_every_figure_whole(sft, saved_model, command):
    arguments = "eval", saved_model("gpt2"), "sft", "--data", "rows.jsonl", "--metrics", "ter,bleu"
    ter = command(*arguments, "--json")["models"][1]["metrics"]["ter"]
    table = command(*arguments)
    assert "6 rows, with 95% intervals. Greedy, up to 8 new tokens" in table
    assert "{:.3f} [{:.3f}, {:.3f}]".format(ter["value"], *ter["interval"]) in table
    assert "bleu" in table and "chrf" not in table


def test_reward_models_are_compared_on_pairs(make_offline, command):
    runs = [
        onetrunk.train(make_offline("reward", family, data={"eval": "pairs.jsonl", **form}))
        for family, form in (("gpt2", {}), ("bert", {"template": "{completion}."}))
    ]
    report = command("eval", *(run.dir for run in runs), "--data", "pairs.jsonl", "--json")
    for run, model in zip(runs, report["models"], strict=True):
        assert values(model) == pytest.approx(logged(run.metrics[-1], "eval/"), abs=1e-5)


@pytest.mark.parametrize("generation", [{}, pytest.param({"top_k": 9}, marks=pytest.mark.full)])
def test_eval_repeats_a_runs_kl_and_pass_at_k(make_config, saved_model, command, generation):
    sections = {"data": {"eval": "pairs.jsonl"}, "evaluation": {"samples": 2, "pass_score": 5}}
    rewards = [{"function": "mine.py:size"}]
    run = onetrunk.train(make_config(rewards=rewards, generation=generation, **sections))
    arguments = "eval", run.dir, "--data", "pairs.jsonl", "--json"
    report = command(*arguments)
    (model,), line = report["models"], run.metrics[-1]
    for name in ("kl", "pass@2/size", "reward"):
        assert 0 != values(model)[name] == pytest.approx(line[f"eval/{name}"], abs=1e-5)
    assert model["reference"] == saved_model("gpt2") and model["rows"] == len(tiny.PAIRS)
    assert report["samples"] == 2 and "2 samples a row" in report["decoding"]
    (itself,) = command(*arguments, "--reference", run.dir)["models"]
    assert values(itself)["kl"] == pytest.approx(0, abs=1e-5)
    assert values(itself)["preference_accuracy"] == 0.5
    greedy = command(*arguments, "--generation.temperature=0", "--rewards=[]", "--reference=none")
    assert greedy["samples"] == 1 and "pass@1" not in str(greedy["models"])


def test_a_policy_is_judged_on_pairs(make_offline, saved_model, command):
    run = onetrunk.train(make_offline("dpo", data={"eval": "pairs.jsonl"}, run={"steps": 2}))
    flags = "--data", "pairs.jsonl", "--generation.max_new_tokens", 2, "--json"
    base, trained = map(values, command("eval", saved_model("gpt2"), run.dir, *flags)["models"])
    assert 0.5 < trained["preference_accuracy"] == pytest.approx(run.metrics[-1]["eval/accuracy"])
    assert not {"kl", "preference_accuracy"} & base.keys()
    model = plain.load(saved_model("gpt2"))

    def likelihood(pair, side):
        prompt, response = tiny.ids_of(pair["prompt"]), [*tiny.ids_of(pair[side]), tiny.EOS]
        logits, _ = plain.forward(model, [tiny.BOS, *prompt], response)
        return plain.chosen(logits.log_softmax(-1), response).mean()

    wins = [likelihood(pair, "chosen") > likelihood(pair, "rejected") for pair in tiny.PAIRS]
    assert base["likelihood_accuracy"] == pytest.approx(sum(wins) / len(wins))


@pytest.mark.full
def test_pairs_that_are_too_long_still_serve_as_prompts(saved_model, command, warnings):
    Path("long.jsonl").write_text(json.dumps({"prompt": "a", "chosen": "b" * 200, "rejected": "c"}))
    (model,) = command("eval", saved_model("gpt2"), "--data", "long.jsonl", "--json")["models"]
    assert "rougeL" in model["metrics"] and "no accuracy on these pairs" in warnings()[-1]


def test_eval_goes_on_without_a_reference_that_is_gone(sft, command, warnings):
    config = yaml.safe_load(Path("sft/config.yaml").read_text())
    config["model"]["name"] = "./gone"
    Path("sft/config.yaml").write_text(yaml.safe_dump(config))
    arguments = "eval", "sft", "--data", "rows.jsonl", "--generation.temperature", 1, "--json"
    for flags in ((), ("--reference", "none")):
        (model,) = command(*arguments, *flags)["models"]
        assert model["reference"] is None and "kl" not in model["metrics"]
        assert sum("sft has no reference, so no KL" in line for line in warnings()) == 1


def test_generate_answers_as_the_run_was_evaluated(sft, command, monkeypatch):
    samples = [json.loads(line) for line in (sft.dir / "samples.jsonl").read_text().splitlines()]
    expected = [sample["completion"].strip() for sample in samples[-len(ROWS) :]]
    assert command("generate", "sft", *tiny.PROMPTS) == "\n\n".join(expected) + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{tiny.PROMPTS[1]}\n"))
    assert command("generate", "sft/best") == f"{expected[1]}\n"
    sampled = [
        command("generate", "sft", *tiny.PROMPTS, "--generation.temperature", 2, "--run.seed", seed)
        for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_a_model_with_a_chat_template_is_chatted_with(saved_model, command):
    greedy = "generate", saved_model("gpt2", chats=True), "--generation.temperature=0"
    by_hand = command(*greedy, "<user>hi</s><assistant>", "--no-chat")
    assert command(*greedy, "hi") == by_hand != command(*greedy, "hi", "--no-chat")


def test_a_model_folder_alone_is_prompted_as_in_its_training(make_offline, command):
    greedy = "--generation.temperature=0"
    onetrunk.Trainer(make_offline("sft")).save("text")
    assert command("generate", "text", "hi", greedy) == command(
        "generate", "text", "hi", greedy, "--no-chat"
    )
    onetrunk.Trainer(make_offline("sft", data={"template": "{prompt} so:"})).save("cued")
    assert command("generate", "cued", "hi", greedy) == command(
        "generate", "text", "hi so:", greedy
    )


def test_naming_a_reward_replaces_those_of_the_run(make_config, command):
    data = {"train": tiny.DEMONSTRATIONS}
    run = onetrunk.train(make_config(data=data, rewards=["chrf", "length"], run={"steps": 1}))
    flags = "--data", "pairs.jsonl", "--rewards.0.function", "mine.py:size", "--json"
    (model,) = command("eval", run.dir, *flags)["models"]
    assert [name for name in model["metrics"] if name.startswith("reward/")] == ["reward/size"]


def test_checkpoint_chooses_the_best_model(make_offline, command):
    evaluation = {"best": "loss", "best_is": "highest"}
    config = make_offline(
        "sft", data=DATA, evaluation=evaluation, run={"steps": 2, "eval_every": 1}
    )
    run = onetrunk.train(config)
    arguments = "eval", run.dir, "--data", "rows.jsonl", "--metrics", "perplexity", "--json"
    for flags, line in zip((["--checkpoint", "best"], []), run.metrics, strict=True):
        (model,) = command(*arguments, *flags)["models"]
        assert values(model)["loss"] == pytest.approx(line["eval/loss"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval --data rows.jsonl", "Name a run or a model"),
        ("eval sft", "--data"),
        ("eval sft --data absent.jsonl", "absent.jsonl"),
        ("eval sft ./absent --data rows.jsonl", "cannot load"),
        ("eval sft --data rows.jsonl --metrics rogueL", "Did you mean 'rougeL'"),
        ("eval sft --data rows.jsonl --optimizer.lr 1", "--optimizer.lr is not a setting"),
        ("eval sft --data rows.jsonl --samples mine.py", "should be a new file"),
        ("eval sft --data rows.jsonl --checkpoint bset", "Did you mean 'best'"),
        ("eval sft/model --data rows.jsonl --checkpoint best", "none is named"),
        ("eval sft --data rows.jsonl --samples 8", "use --evaluation.samples"),
        ("eval sft --data rows.jsonl --evaluation.samples 8", "all 8 would be the same"),
        ("eval sft --data rows.jsonl --reference sft", "none are sampled"),
        (
            "eval sft --data pairs.jsonl --metrics length --reference ./absent",
            "--reference: cannot",
        ),
        ("generate sft a --rewards []", "--rewards is not a setting"),
        ("generate sft a --generation.top_k", "needs a value"),
        ("generate sft a --generation.top_k 3", "temperature 0 does not sample"),
    ],
)
def test_a_mistake_gives_status_2_and_its_cause(sft, arguments, cause, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    assert stop.value.code == 2 and cause in capsys.readouterr().err


def test_rewards_get_a_data_source_if_the_runs_rows_had_one(sft, command):
    Path("label.py").write_text("def size(data_source): return [len(one) for one in data_source]")
    asked = ("eval", "sft", "--data", "rows.jsonl", "--rewards.0.function", "label.py:size")
    assert values(command(*asked, "--label", "abc", "--json")["models"][0])["reward"] == 3
    config = yaml.safe_load(Path("sft/config.yaml").read_text())
    config["data"]["train"] = [config["data"]["train"]]
    Path("sft/config.yaml").write_text(yaml.safe_dump(config))
    assert values(command(*asked, "--json")["models"][0])["reward"] == len("rows.jsonl")
