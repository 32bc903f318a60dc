"""A workload in TRL's GRPO or DPO. It runs in the environment of requirements-trl.txt."""

from pathlib import Path
from typing import Any

import trl.trainer.utils
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.job import KL_COEF, LEARNING_RATE, Step, serve
from benchmarks.trl_clock import Clock
from benchmarks.workloads import Workload


def distinct_tokens(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def run(workload: Workload, given: list[Any], steps: int, folder: Path) -> list[Step]:
    if workload.compact:
        assert hasattr(trl.trainer.utils, "_use_triton")
        trl.trainer.utils._use_triton = lambda _device: True  # the kernels ask for themselves
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [
        row
        | {"prompt": tokenizer.decode(tokenizer.encode(row["prompt"])[: workload.prompt_tokens])}
        for row in (row if isinstance(row, dict) else {"prompt": row} for row in given)
    ]
    updates, clock = workload.rollouts // workload.batch_size, Clock()
    options = {
        "output_dir": str(folder),
        "max_steps": steps * updates,
        "per_device_train_batch_size": workload.batch_size,
        "beta": KL_COEF,
        "learning_rate": LEARNING_RATE,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_dropout": True,
        "pad_to_multiple_of": None,
        "save_strategy": "no",
        "report_to": "none",
    }
    parts = {
        "model": workload.model,
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list(rows),
        "callbacks": [clock],
    }
    if workload.method == "dpo":
        DPOTrainer(args=DPOConfig(**options), **parts).train()
    else:
        tokenizer.padding_side = "left"
        arguments = GRPOConfig(
            num_generations=workload.samples_per_prompt,
            max_completion_length=workload.new_tokens,
            generation_kwargs={"min_new_tokens": workload.new_tokens},
            **options,
        )
        GRPOTrainer(args=arguments, reward_funcs=distinct_tokens, **parts).train()
    return clock.steps(updates)


if __name__ == "__main__":
    serve(run)
