"""trlX's configs. The expected values are worked out by hand."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig

from onetrunk.config.importers.trlx.task import convert_trlx
from onetrunk.config.load import load_config
from onetrunk.core.errors import UsageError

METHODS = {
    "ppo": {
        "num_rollouts": 50,
        "chunk_size": 10,
        "ppo_epochs": 3,
        "init_kl_coef": 0.04,
        "target": 5,
        "horizon": 8000,
        "gamma": 0.98,
        "lam": 0.9,
        "cliprange": 0.3,
        "cliprange_value": 0.4,
        "vf_coef": 0.6,
        "scale_reward": "ref",
        "cliprange_reward": 7,
        "ref_mean": 1.0,
        "ref_std": 2.0,
    },
    "ilql": {
        "tau": 0.6,
        "gamma": 0.9,
        "cql_scale": 0.2,
        "awac_scale": 0.5,
        "alpha": 0.25,
        "beta": 0.3,
        "steps_for_target_q_sync": 2,
        "two_qs": True,
    },
    "rft": {
        "start_percentile": 0.5,
        "end_percentile": 0.9,
        "n_improve_steps": 3,
        "n_generations_per_prompt": 10,
    },
    "sft": {},
}


def trlx_config(name="ppo", **changes):
    """`train__epochs=3` sets `train.epochs`."""
    config = {
        "train": {
            "seq_length": 40,
            "epochs": 20,
            "total_steps": 100,
            "batch_size": 8,
            "checkpoint_interval": 63,
            "eval_interval": 40,
            "pipeline": "PromptPipeline",
            "trainer": f"Accelerate{name.upper()}Trainer",
        },
        "model": {"model_path": "owner/model", "num_layers_unfrozen": 2},
        "tokenizer": {"tokenizer_path": "owner/words", "truncation_side": "left"},
        "optimizer": {"name": "adamw", "kwargs": {"lr": 2e-4, "betas": [0.8, 0.9]}},
        "scheduler": {"name": "cosine_annealing", "kwargs": {"T_max": 1e12, "eta_min": 2e-4}},
        "method": {
            "name": f"{name.upper()}Config",
            "gen_kwargs": {"max_new_tokens": 12, "do_sample": True},
            **METHODS[name],
        },
    }
    return changed(config, changes)


def changed(config, changes):
    config = deepcopy(config)
    for key, value in changes.items():
        *sections, last = key.split("__")
        holder = config
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[last] = value
    return config


def checked(name="ppo", rows=None, **changes):
    """As onetrunk reads it once the marked places are filled, and the keys that have notes."""
    conversion = convert_trlx(trlx_config(name, **changes), rows)
    fills = ["--data.train=rows.jsonl", *["--rewards.0.metric=length"] * (name in ("ppo", "rft"))]
    noted = {note.partition(":")[0] for note in conversion.changes}
    return load_config(conversion.sections, fills), noted


def test_ppo_counts_rounds_where_trlx_counts_optimizer_steps():
    config, noted = checked()
    # A round has 3 epochs of 7 batches. 100 optimizer steps end in the fifth round.
    assert (config.run.steps, config.run.eval_every, config.run.save_every) == (5, 2, 3)
    assert {"train.total_steps", "train.eval_interval", "method.horizon", "method.ref_std"} == noted
    assert checked(train__epochs=4)[0].run.steps == 4


def test_ppo_keeps_its_coefficients():
    config, _ = checked()
    expected = {
        "rollouts": 50,
        "batch_size": 8,
        "update_epochs": 3,
        "kl": {"coef": 0.04, "target": 5},
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "ratio_clip": 0.3,
        "value_clip": 0.4,
        "value_coef": 0.6,
        "score_clip": 7,
        "score_scaling": "first_step",
        "critic": "shared",
    }
    assert config.method.model_dump(include=set(expected)) == expected
    assert (config.data.max_prompt_tokens, config.data.truncate) == (28, "start")
    assert (config.model.tokenizer, config.model.top_layers) == ("owner/words", 2)
    optimizer = config.optimizer
    assert (optimizer.lr, optimizer.betas, optimizer.weight_decay) == (2e-4, (0.8, 0.9), 0.01)
    assert (optimizer.max_grad_norm, optimizer.value_head_lr_scale) == (None, 1)
    assert (config.run.seed, config.trackers) == (1000, [])


def test_ilql_tells_the_two_betas_apart_and_has_its_own_top_k():
    config, noted = checked("ilql", method__gen_kwargs={"max_new_tokens": 9, "beta": [4, 8]})
    method, generation = config.method, config.generation
    assert (method.awac_beta, generation.guidance, generation.top_k) == (0.3, 4, 20)
    assert (method.expectile, method.cql_coef, method.awac_coef) == (0.6, 0.2, 0.5)
    assert (method.target_rate, method.target_sync_every, method.gamma) == (0.25, 2, 0.9)
    assert (config.run.steps, config.run.epochs, config.run.eval_every) == (100, 20, 40)
    assert noted == {"method.gen_kwargs.beta", "train.seq_length"}
    assert "method.alpha" in checked("ilql", method__alpha=0.001)[1]


def test_rft_covers_the_prompts_as_often_as_trlx():
    config, _ = checked("rft", rows=20, train__total_steps=10**6)
    method = config.method
    assert (method.rollouts, method.samples_per_prompt, method.update_epochs) == (80, 10, 3)
    # 20 epochs sample 7 times, and each time takes 3 steps to cover the prompts.
    assert (method.first_quantile, method.last_quantile, config.run.steps) == (0.5, 0.9, 21)
    config, noted = checked("rft", train__total_steps=900)  # a step has about 3 x 3 updates
    assert config.run.steps == 100 and "train.epochs" in noted
    assert checked("rft", method__n_improve_steps=1)[0].method.update_epochs == 1


def test_sft_can_read_plain_text_and_is_greedy_unless_it_samples():
    config, _ = checked("sft", method__gen_kwargs={"max_new_tokens": 5})
    assert (config.data.max_prompt_tokens, config.data.max_completion_tokens) == (None, 40)
    assert (config.generation.temperature, config.generation.top_k) == (0, None)
    assert checked("sft", model__model_arch_type="seq2seq")[0].data.max_prompt_tokens == 40


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({}, {"top_k": 50, "top_p": None, "temperature": 1}),
        ({"top_k": 0.0, "top_p": 1.0}, {"top_k": None, "top_p": None}),
        ({"max_length": 30, "min_length": 31}, {"max_new_tokens": 30, "min_new_tokens": 30}),
        ({"max_new_tokens": 6, "eos_token_id": -1}, {"min_new_tokens": 6, "stop_ids": []}),
        ({"eos_token_id": 7, "temperature": "5e-1"}, {"stop_ids": [7], "temperature": 0.5}),
    ],
)
def test_generation(kwargs, expected):
    generation = checked(method__gen_kwargs=kwargs)[0].generation
    assert generation.model_dump(include=set(expected)) == expected


def test_rollouts_and_evaluation_each_have_their_own_settings():
    experience = {"max_new_tokens": 7, "min_new_tokens": 3, "top_k": 9, "top_p": 0.5}
    config, _ = checked(method__gen_experience_kwargs=experience, method__gen_kwargs__top_k=0)
    assert config.generation.model_dump(include=set(experience)) == experience
    assert config.evaluation_generation.model_dump(include=set(experience)) == {
        "max_new_tokens": 12,
        "min_new_tokens": 0,
        "top_k": None,
        "top_p": None,
    }


@pytest.mark.parametrize("beams", [1, 3])
def test_rollouts_are_sampled_whatever_evaluation_does(beams):
    config, noted = checked(method__gen_kwargs={"do_sample": False, "num_beams": beams})
    assert (config.generation.temperature, config.generation.beams) == (1, 1)
    evaluation = config.evaluation_generation
    assert (evaluation.temperature, evaluation.beams) == (0, beams)
    assert "method.gen_kwargs.do_sample" in noted


@pytest.mark.parametrize(
    ("name", "kwargs", "schedule", "warmup", "is_exact"),
    [
        ("cosine_annealing", {"T_max": 100}, "cosine", 0, True),
        ("cosine_annealing", {"T_max": 100, "eta_min": 2e-5}, "cosine", 0, False),
        ("cosine_annealing", {"T_max": 1000}, "constant", 0, False),
        ("linear", {"start_factor": 1, "end_factor": 0, "total_iters": 100}, "linear", 0, True),
        ("linear", {"start_factor": 0.1, "total_iters": 10}, "constant", 10, False),
    ],
)
def test_the_nearest_schedule(name, kwargs, schedule, warmup, is_exact):
    config, noted = checked("sft", scheduler={"name": name, "kwargs": kwargs})
    assert (config.optimizer.schedule, config.optimizer.warmup_steps) == (schedule, warmup)
    assert any(key.startswith("scheduler") for key in noted) != is_exact


def test_a_schedule_is_fitted_to_the_steps_that_the_epochs_leave():
    scheduler = {"name": "cosine_annealing", "kwargs": {"T_max": 100}}
    config, _ = checked("sft", rows=24, train__epochs=2, scheduler=scheduler)
    assert config.optimizer.schedule == "constant"  # 6 of 100 steps
    assert "train.epochs" in checked("sft", train__epochs=2, scheduler=scheduler)[1]


def test_a_prompt_leaves_room_for_the_longer_of_the_two_responses():
    config, _ = checked(method__gen_experience_kwargs={"max_new_tokens": 5})
    assert config.data.max_prompt_tokens == 40 - 12


def test_absent_keys_have_trlxs_defaults():
    config = trlx_config()
    del config["method"]["vf_coef"], config["method"]["cliprange_reward"]
    method = convert_trlx(config).sections["method"]
    assert (method["value_coef"], method["score_clip"]) == (1, 10)
    assert checked(method__cliprange_reward=None)[0].method.score_clip is None
    assert checked("ilql", method__alpha=None)[0].method.target_rate == 0.001


@pytest.mark.parametrize("kind", [dict, LoraConfig])
def test_lora_as_a_dict_or_an_object(kind):
    adapter = kind(r=4, lora_dropout=0.1, target_modules=["q", "k"], task_type="CAUSAL_LM")
    config, noted = checked(model__peft_config=adapter)
    assert config.model.lora.model_dump(exclude={"modules"}) == {
        "rank": 4,
        "alpha": 8,
        "targets": ["k", "q"],
    }
    assert config.model.top_layers is None
    assert {key for key in noted if "peft" in key} == {"model.peft_config.lora_dropout"}


def test_keywords_for_loading_go_to_their_own_keys():
    extra = {"torch_dtype": torch.bfloat16, "attn_implementation": "eager", "token": "secret"}
    config, noted = checked(model__model_extra_configs=extra)
    assert config.model.precision == "bf16"
    assert config.model.load_kwargs == {"attn_implementation": "eager"}
    assert "model.model_extra_configs.token" in noted


def test_a_tracker_is_on_only_if_it_is_named():
    names = {"train__project_name": "mine", "train__tags": ("a",), "train__logging_dir": "logs"}
    assert checked(**names)[0].trackers == []
    (wandb,) = checked(train__tracker="wandb", **names)[0].trackers
    assert (wandb.name, wandb.project, wandb.tags) == ("wandb", "mine", ["a"])
    (board,) = checked(train__tracker="tensorboard", **names)[0].trackers
    assert (board.name, board.dir.name) == ("tensorboard", "logs")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train__trainer": "NeMoPPOTrainer"}, "train.trainer: NeMoPPOTrainer is a NeMo trainer"),
        ({"train__trainer": "MyTrainer"}, "train.trainer: MyTrainer is not supported"),
        ({"method__name": "A2CConfig"}, "method.name: 'A2CConfig' is not supported"),
        ({"optimizer__name": "sgd"}, "optimizer.name: 'sgd' is not supported"),
        (
            {"model__peft_config": PromptTuningConfig()},
            "PROMPT_TUNING is not supported. LoRA is its",
        ),
        ({"train__batch_size": 0}, "train.batch_size: should be a whole number of at least 1"),
        ({"method__gamma": "high"}, "method.gamma: should be a number"),
        ({"method__num_rollouts": None}, "method.num_rollouts: this key is required"),
        ({"optimizer": None}, "optimizer: this section is required. Early configs"),
        ({"scheduler": "cosine"}, "scheduler: should be a section"),
    ],
)
def test_refusals(changes, cause):
    with pytest.raises(UsageError, match=cause):
        convert_trlx(trlx_config(**changes))
