"""A workload in TRL's GRPO or DPO. It runs in the environment of requirements-trl.txt."""

from pathlib import Path
from typing import Any

import trl.trainer.utils
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.job import LEARNING_RATE, Step, serve
from benchmarks.trl_clock import Clock
from benchmarks.workloads import Workload


def run(workload: Workload, given: list[Any], steps: int, folder: Path) -> list[Step]:
    if workload.compact:
        assert hasattr(trl.trainer.utils, "_use_triton")
        trl.trainer.utils._use_triton = lambda _device: True  # the kernels ask for themselves
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [dict(row) if isinstance(row, dict) else {"prompt": row} for row in given]
    for row in rows if workload.request is None else ():
        row["prompt"] = tokenizer.decode(tokenizer.encode(row["prompt"])[: workload.prompt_tokens])
    micro_batch = workload.peer_batch_size or workload.batch_size
    updates, clock = workload.rollouts // workload.batch_size, Clock()
    options = {
        "output_dir": str(folder),
        "max_steps": steps * updates,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.batch_size // micro_batch,
        "beta": workload.kl_coef,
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
    if rank := workload.lora_rank:
        parts["peft_config"] = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    if workload.method == "dpo":
        DPOTrainer(args=DPOConfig(**options), **parts).train()
    else:
        tokenizer.padding_side = "left"
        arguments = GRPOConfig(
            num_generations=workload.samples_per_prompt,
            max_completion_length=workload.new_tokens,
            generation_kwargs={"min_new_tokens": 0 if workload.articles else workload.new_tokens},
            **options,
        )
        GRPOTrainer(args=arguments, reward_funcs=workload.make_reward(given), **parts).train()
    return clock.steps(updates)


if __name__ == "__main__":
    serve(run)
