"""What may change between a checkpoint and its resume, and what is refused."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers.utils.hub import cached_file

import onetrunk
import tiny
from jobs import changed, job, killed_after, noisy_vowels, snapshot
from onetrunk import UsageError, cli
from onetrunk.config.load import load_config
from onetrunk.model.loading.identity import COMMIT, ModelFiles, differing
from onetrunk.training.run_folder.experiment import Experiment


def write_rows(path, prompts, end="\n"):
    Path(path).write_bytes("".join(json.dumps({"prompt": p}) + end for p in prompts).encode())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tmp_path_factory.mktemp("experiment") / "original"


@pytest.fixture
def config(saved_model, original):
    """Of a run that has a checkpoint at step 2. It is trained once, and each test gets a copy."""
    config = job("ppo", "base", "lora", data={"train": "train.jsonl"}, run={"steps": 4})
    if original.exists():
        shutil.copytree(original, ".", dirs_exist_ok=True)
        return config
    shutil.copytree(saved_model("gpt2"), "base")
    write_rows("train.jsonl", tiny.PROMPTS)
    killed_after(2, config)
    shutil.copytree(".", original)
    return config


def refusal(config):
    files = snapshot("run")
    with pytest.raises(UsageError, match="the experiment has changed") as caught:
        onetrunk.train(config, resume=True)
    assert snapshot("run") == files
    return [line.strip() for line in str(caught.value).splitlines()[1:-1]]


def test_each_changed_key_is_shown(config):
    changes = {
        "optimizer": {"lr": 0.5},
        "method": {"kl": {}},
        "model": {"lora": {"rank": 2}, "precision": "bf16", "load_kwargs": {"n_layer": 2}},
        "generation": {"stop": ["q"]},
        "rewards": [config["rewards"][0] | {"weight": 2}],
        "run": {"seed": 1},
    }
    assert sorted(refusal(changed(config, **changes))) == [
        "generation.stop: was [], and is now ['q']",
        "method.kl.target: was 0.05, and is now not set",
        "model.load_kwargs.n_layer: was not set, and is now 2",
        "model.lora.rank: was 4, and is now 2",
        "model.precision: was 'fp32', and is now 'bf16'",
        "optimizer.lr: was 0.003, and is now 0.5",
        "rewards.0.weight: was 1.0, and is now 2.0",
        "run.seed: was 0, and is now 1",
    ]


@pytest.mark.parametrize(
    "changes, key",
    [
        ({"method": {"name": "nlpo"}}, "method.name"),
        ({"model": {"lora": None}}, "model.lora"),
        ({"model": {"tokenizer": "base"}}, "model.tokenizer"),
        ({"rewards": [noisy_vowels, {"metric": "repetition"}]}, "rewards.1"),
        ({"rewards": [{"metric": "repetition"}]}, "rewards.0"),
        ({"rewards": [lambda prompts: [0] * len(prompts)]}, "rewards.0.function"),
        ({"evaluation": {"metrics": ["distinct2"]}}, "evaluation.metrics"),
        ({"data": {"eval": None, "held_out": 0}}, "data.eval"),
        ({"data": {"eval": ["ab", "cd", "eg"]}}, "data.eval"),
    ],
)
def test_a_change_of_shape_names_its_key(config, changes, key):
    assert any(line.startswith(key) for line in refusal(changed(config, **changes)))


def test_an_edited_data_file_is_refused_at_its_line(config):
    write_rows("train.jsonl", [*tiny.PROMPTS[:3], "other", *tiny.PROMPTS[4:]])
    assert refusal(config) == [f"data.train: first differs at {Path.cwd()}/train.jsonl, line 4"]
    write_rows("train.jsonl", [*tiny.PROMPTS, "more"])
    assert refusal(config) == ["data.train: had 6 rows, and has 7"]


def test_in_a_large_file_the_edit_is_placed_in_a_block(saved_model):
    prompts = ["a" * (1 + number % 7) for number in range(1000)]
    config = job("ppo", saved_model("gpt2"), data={"train": prompts}, run={"steps": 1})
    onetrunk.train(config)
    edited = changed(config, data={"train": [*prompts[:502], "b", *prompts[503:]]})
    assert refusal(edited) == ["data.train: first differs in the 4 rows from data.train, row 501"]


def test_a_base_with_one_other_weight_is_refused(config):
    weights = load_file("base/model.safetensors")
    weights["transformer.ln_f.bias"][0] += 1
    save_file(weights, "edited", {"format": "pt"})
    Path("edited").replace("base/model.safetensors")
    assert refusal(config) == ["model.name: is another model, which differs in model.safetensors"]


def test_the_base_of_an_adapter_counts_too(config):
    onetrunk.train(config, resume=True)
    before = ModelFiles("run").identity()
    Path("base/generation_config.json").write_text("{}")
    assert differing(before, ModelFiles("run").identity()) == ["its base's generation_config.json"]


def test_a_model_object_has_to_be_as_it_was_loaded():
    def given(model):
        return changed(job("sft", model), model={"tokenizer": tiny.tokenizer()})

    trained = tiny.model("gpt2")
    killed_after(2, given(trained))
    assert "Load it anew" in refusal(given(trained))[0]
    assert len(onetrunk.train(given(tiny.model("gpt2")), resume=True).metrics) == 6


def test_moved_inputs_and_the_free_keys_are_accepted(config):
    Path("base").rename("elsewhere")
    Path("elsewhere/README.md").write_text("A card.")
    write_rows("resaved.jsonl", tiny.PROMPTS, end="\r\n")
    changes = {
        "model": {"name": "elsewhere", "precision": "fp32"},
        "data": {"train": "resaved.jsonl", "cache": False},
        "rewards": [noisy_vowels],
        "memory": {"limit": "12GiB"},
        "run": {"save_every": 1, "eval_every": 1, "keep_checkpoints": 1},
    }
    assert len(onetrunk.train(changed(config, **changes), resume=True).metrics) == 4


def test_a_key_that_the_checkpoint_does_not_know_may_have_its_default(saved_model):
    def experiment(**changes):
        return Experiment(load_config(job("ppo", saved_model("gpt2"), **changes)), {})

    record = experiment().record()
    del record["settings"]["method"]["gamma"], record["settings"]["evaluation"]
    assert experiment().differences(record) == []
    assert experiment(method={"gamma": 0.5}).differences(record) == [
        "method.gamma: was 1.0, and is now 0.5"
    ]


@pytest.mark.hub
def test_a_hub_model_is_the_same_as_its_copy():
    name = "distilbert/distilgpt2"
    online = ModelFiles(name).identity()
    copy = Path(cached_file(name, "config.json")).parent
    assert online[COMMIT] == copy.name and "model.safetensors" in online
    assert differing(online, ModelFiles(str(copy)).identity()) == []


def test_a_model_that_is_saved_again_or_in_shards_is_told_by_its_weights(config):
    onetrunk.train(config, resume=True)
    cli.main(["export", "run", "again", "--checkpoint", "last"])
    settings = json.loads(Path("again/adapter_config.json").read_text())
    settings["target_modules"].reverse()
    settings["base_model_name_or_path"] = shutil.copytree("base", "copy")
    Path("again/adapter_config.json").write_text(json.dumps(settings))
    assert differing(ModelFiles("run").identity(), ModelFiles("again").identity()) == []
    tiny.model("gpt2").save_pretrained("shards", max_shard_size="80KB")
    assert (
        len(ModelFiles("shards").weights()) == len(list(Path("shards").glob("*.safetensors"))) > 1
    )


def test_the_order_of_a_rows_keys_is_no_change(saved_model):
    config = job("sft", saved_model("gpt2"), run={"steps": 1})
    onetrunk.train(config)
    turned = [dict(reversed(row.items())) for row in tiny.DEMONSTRATIONS]
    assert onetrunk.train(changed(config, data={"train": turned}), resume=True).metrics
