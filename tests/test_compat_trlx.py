"""trlX's conventions. That its scripts learn is in test_examples.py."""

from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoConfig, GPT2Config

import jobs
import tiny
from onetrunk import UsageError
from onetrunk.compat import trlx
from onetrunk.compat.trlx import training
from onetrunk.compat.trlx.rows import Cutter, sample_rows
from onetrunk.compat.trlx.scoring import ScriptsFunction, Texts
from onetrunk.config.load import load_config

DEFAULTS = {
    "ppo": trlx.default_ppo_config,
    "ilql": trlx.default_ilql_config,
    "sft": trlx.default_sft_config,
}


@pytest.fixture
def small(saved_model):
    def make(method="ppo", family="gpt2", **train):
        config = DEFAULTS[method]()
        config.model.model_path = config.tokenizer.tokenizer_path = saved_model(family)
        config.method.gen_kwargs["max_new_tokens"] = 5
        if method == "ppo":
            config.method.num_rollouts, config.method.ppo_epochs = 4, 1
        sizes = {"batch_size": 4, "total_steps": 2, "seq_length": 64}
        return config.evolve(train=sizes | train)

    return make


def called(function, completions, ids, *, is_rollout=True, prompt="p", seq2seq=False, stops=()):
    texts = Texts(tiny.tokenizer(), seq2seq, list(stops), max_new_tokens=3)
    count = len(ids)
    reward = ScriptsFunction(function, texts, is_reward=True)
    return reward([prompt] * count, completions, ids, [{}] * count, [is_rollout] * count)


def test_only_a_finished_rollout_ends_in_the_eos_text():
    ids = [[*tiny.ids_of("ab"), tiny.EOS], tiny.ids_of("ab "), tiny.ids_of("a ;")]
    given = ["ab", "ab ", "a "], ids

    def outputs(outputs):
        return outputs

    assert called(outputs, *given, stops=[";"]) == ["ab</s>", "ab ", "a</s>"]
    assert called(outputs, *given, stops=[";"], is_rollout=False) == ["ab", "ab ", "a"]


def test_a_sample_is_the_prompt_and_the_output():
    given = lambda samples: samples, ["abc"], [tiny.ids_of("abc")]
    assert called(*given) == ["pabc"]
    assert called(*given, seq2seq=True) == ["p<sep>abc"]
    assert called(*given, prompt="<s>") == ["abc"]


def test_scores_for_tokens_start_at_the_first_and_keep_their_sum():
    scores = [[1, 2], [1, 2, 3], [1, 2, 3, 4], [5], 6]
    found = called(lambda **_: scores, ["abc"] * 5, [tiny.ids_of("abc")] * 5)
    assert found == [[1, 2, 0], [1, 2, 3], [1, 2, 7], 5, 6]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_both_functions_get_a_prompts_other_keys(small, family):
    calls = {}

    def reward_fn(samples, **kwargs):
        calls["reward"] = kwargs
        return [1.0] * len(samples)

    def metric_fn(**kwargs):
        calls["metric"] = kwargs
        return {"each": kwargs["reward"], "all": 0.5}

    prompts = [{"prompt": "so", "reward": 1, "completion": None}, {"prompt": "no", "reward": 3}]
    trainer = trlx.train(
        reward_fn=reward_fn, metric_fn=metric_fn, prompts=prompts, config=small(family=family)
    )
    assert set(calls["reward"]) == {"prompts", "outputs", "tokenizer", "reward", "completion"}
    assert set(calls["metric"]) == {"samples", "prompts", "outputs", "reward", "completion"}
    assert ("<sep>" in calls["metric"]["samples"][0]) == (family == "t5")
    last = trainer.run.metrics[-1]
    assert (last["step"], last["eval/metrics/each"], last["eval/metrics/all"]) == (2, 2, 0.5)


def test_samples_become_rows(caplog):
    assert sample_rows(["a", ("p", "o")], None, "<s>") == [
        {"text": "a"},
        {"prompt": "p", "completion": "o"},
    ]
    assert sample_rows(["a", ["p", "o", "q", "r"]], [1, 2], "<s>") == [
        {"prompt": "<s>", "completion": "a", "reward": 1},
        {"prompt": "p", "completion": "o", "reward": 2},
        {"prompt": "poq", "completion": "r", "reward": 2},
    ]
    assert "Each output of a dialogue" in caplog.text


@pytest.mark.parametrize(
    ("keeps_end", "row", "expected"),
    [
        (False, ("abc", "defgh"), ("abc", "de")),
        (True, ("abc", "defg"), ("c", "defg")),
        (False, ("abcdefg", "hi"), ("abcd", "h")),
        (True, ("ab", "cde"), ("ab", "cde")),
    ],
)
def test_seq_length_limits_a_whole_sample_with_its_eos(keeps_end, row, expected):
    tokenizer = tiny.tokenizer()
    length = 6 + tokenizer.num_special_tokens_to_add()
    rows = sample_rows([row], None, None)
    assert Cutter(tokenizer, keeps_end).cut_rows("", rows, length) == sample_rows(
        [expected], None, None
    )


@pytest.mark.parametrize(
    "side, method",
    [
        ("left", "sft"),
        ("right", "ilql"),
        pytest.param("left", "ilql", marks=pytest.mark.full),
        pytest.param("right", "sft", marks=pytest.mark.full),
    ],
)
def test_long_and_empty_texts_train_at_the_models_whole_context(small, method, side):
    config = small(method).evolve(tokenizer={"truncation_side": side})
    context = AutoConfig.from_pretrained(config.model.model_path).max_position_embeddings
    config.train.seq_length, long = context, "a" * (context + 9)
    samples = [(long[:-30], long[:-30]), (long, "b"), long, ("", "c")]
    rewards = [1, 2, 3, 4] if method == "ilql" else None
    run = trlx.train(samples=samples, rewards=rewards, eval_prompts=[long, ""], config=config).run
    assert run.metrics[-1]["step"] == 2 and "eval/response_tokens" in run.metrics[-1]


def test_the_trainer_generates_with_the_first_of_a_sweep(small):
    config = small("sft").evolve(method={"gen_kwargs": {"max_new_tokens": [2, 9]}})
    trainer = trlx.train(samples=tiny.PROMPTS, config=config)
    assert trainer.generate(torch.tensor([tiny.ids_of("a")]), min_new_tokens=2).shape == (1, 3)


def test_sft_on_plain_texts_answers_the_eval_prompts(small):
    run = trlx.train(samples=tiny.PROMPTS, eval_prompts=["so"], config=small("sft")).run
    assert [line["prompt"] for line in jobs.lines(run.dir / "samples.jsonl")] == ["so", "so"]


def test_the_old_dataset_argument_and_a_model_path(small, saved_model):
    config = small("ilql").evolve(model={"model_path": "./absent"})
    trainer = trlx.train(saved_model("gpt2"), dataset=(["ab", "cd"], [0, 1]), config=config)
    assert "q_loss" in trainer.run.metrics[-1]
    with pytest.raises(UsageError, match="Q heads"):
        trainer.generate(None)


def test_rft_without_prompts_starts_from_bos_and_saves_an_adapter(small):
    sections = small().to_dict()
    sections["method"] = {
        "name": "RFTConfig",
        "n_generations_per_prompt": 4,
        "gen_kwargs": {"max_new_tokens": 4, "do_sample": True},
    }
    sections["model"]["peft_config"] = {"peft_type": "LORA", "r": 2}
    config = trlx.TRLConfig.from_dict(sections)
    trainer = trlx.train(reward_fn=lambda samples: list(map(len, samples)), config=config)
    assert "kept" in trainer.run.metrics[0]
    assert trainer.model.peft_config["default"].r == 2


def test_a_run_goes_on_only_when_asked(small):
    def train(**changes):
        return trlx.train(
            samples=tiny.PROMPTS, config=small("sft", checkpoint_dir="out", **changes)
        )

    first = train().run.metrics
    with pytest.raises(UsageError, match="out already holds a run"):
        train()
    with pytest.raises(UsageError, match="should be a run folder"):
        train(resume_from_checkpoint="out/model")
    longer = train(resume_from_checkpoint="out", total_steps=3).run.metrics
    assert longer[:2] == first and len(longer) == 3


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("ppo", {"prompts": ["a"]}, "needs reward_fn"),
        ("ppo", {"reward_fn": len, "samples": ["a"]}, "no use for samples"),
        ("ppo", {"reward_fn": lambda answer: 0}, "reward_fn needs 'answer'"),
        ("ppo", {"reward_fn": len, "prompts": [{"text": "a"}]}, r"prompts\[0\] should be"),
        ("sft", {"samples": ["a"], "model_path": GPT2Config()}, "but is a GPT2Config"),
        ("ilql", {"samples": ["a"]}, "needs rewards"),
        ("ilql", {"samples": ["a"], "rewards": [1, 2]}, "1 samples and 2 rewards"),
        ("sft", {"samples": ["a", ["b"]]}, r"samples\[1\] should be"),
        ("sft", {"samples": ["a"], "rewards": [1]}, "no use for rewards"),
    ],
)
def test_wrong_arguments_are_named(small, method, arguments, message):
    with pytest.raises(UsageError, match=message):
        trlx.train(config=small(method), **arguments)


@pytest.mark.parametrize("method", DEFAULTS)
def test_a_default_config_is_valid_and_is_chosen_by_the_arguments(method):
    chosen = training._default_config(len if method == "ppo" else None, {"ilql": [1]}.get(method))
    assert chosen == DEFAULTS[method]()
    sections, _ = training._convert_config(chosen, 1)
    config = load_config(sections | {"data": {"train": ["a"]}, "rewards": [len]})
    assert (config.method.name, config.run.seed, config.trackers) == (method, 1000, [])
    assert config.optimizer.schedule == "constant"


def test_sizes_are_those_of_one_process(monkeypatch):
    monkeypatch.setattr(training, "launched_count", lambda: 2)
    method = training._convert_config(trlx.default_ppo_config(), 1)[0]["method"]
    assert (method["rollouts"], method["batch_size"]) == (256, 64)


def test_changes_are_nested_or_dotted_and_leave_the_original():
    base = trlx.default_ppo_config()
    changed = trlx.TRLConfig.update(base, {"train.seed": 1, "method": {"gen_kwargs.top_k": 5}})
    assert changed.train.seed == 1
    assert changed.method.gen_kwargs == base.method.gen_kwargs | {"top_k": 5}
    assert base == trlx.default_ppo_config()
    with pytest.raises(UsageError, match=r"train.sed: .* Did you mean 'seed'"):
        base.evolve(train={"sed": 1})


def test_a_file_loads_and_its_unknown_keys_are_listed(caplog):
    sections = trlx.default_ppo_config().to_dict()
    sections["train"]["novelty"] = 1
    Path("trlx.yml").write_text(yaml.safe_dump(sections).replace("3.0e-05", "3e-5"))
    config = trlx.TRLConfig.load_yaml("trlx.yml")
    assert config.optimizer.kwargs["lr"] == 3e-5
    training._convert_config(config, 1)
    assert "train.novelty: left out" in caplog.text
