"""Configs with the values that trlX starts from."""

from typing import Any

from onetrunk.compat.trlx.configs import TRLConfig

_SAMPLING = {"max_new_tokens": 40, "do_sample": True, "top_k": 0, "top_p": 1.0}


def default_ppo_config() -> TRLConfig:
    config = _config("PPO", 3e-5, _SAMPLING, batch_size=32, total_steps=10_000)
    return config.evolve(model={"model_path": "lvwerra/gpt2-imdb", "num_layers_unfrozen": 2})


def default_ilql_config() -> TRLConfig:
    guided = {"max_new_tokens": 56, "top_k": 20, "beta": 1, "temperature": 1.0}
    return _config("ILQL", 5e-5, guided, batch_size=128, seq_length=64, checkpoint_interval=1000)


def default_sft_config() -> TRLConfig:
    return _config("SFT", 1e-4, _SAMPLING, batch_size=8)


def _config(method: str, lr: float, generation: dict[str, Any], **train: int) -> TRLConfig:
    adam = {"lr": lr, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 1e-6}
    lengths = {"seq_length": 1024, "epochs": 100, "total_steps": 1000}
    intervals = {"eval_interval": 100, "checkpoint_interval": 10_000}
    return TRLConfig.from_dict(
        {
            "method": {"name": f"{method}Config", "gen_kwargs": dict(generation)},
            "model": {"model_path": "gpt2"},
            "tokenizer": {"tokenizer_path": "gpt2"},
            "optimizer": {"name": "adamw", "kwargs": adam},
            "scheduler": {"name": "cosine_annealing", "kwargs": {"T_max": 1e12, "eta_min": lr}},
            "train": lengths | intervals | train,
        }
    )
