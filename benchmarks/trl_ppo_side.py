"""A workload in TRL's PPO. It runs in the environment of requirements-trl-ppo.txt."""

from pathlib import Path

from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from trl.experimental.ppo import PPOConfig, PPOTrainer

from benchmarks.job import LEARNING_RATE, Step, serve
from benchmarks.trl_clock import Clock
from benchmarks.workloads import Workload


def run(workload: Workload, prompts: list[str], steps: int, folder: Path) -> list[Step]:
    tokenizer = AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    # TRL masks by token value, so the pad id must be one that the model all but never samples.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(tokenizer.encode("\0"))[0]
    ids = tokenizer(prompts, truncation=True, max_length=workload.prompt_tokens)["input_ids"]
    batches = workload.rollouts // workload.batch_size
    micro_batch = 1 if workload.lean else workload.batch_size
    arguments = PPOConfig(
        output_dir=str(folder),
        total_episodes=workload.rollouts * steps,
        per_device_train_batch_size=micro_batch,
        local_rollout_forward_batch_size=1 if workload.lean else workload.rollouts,
        gradient_accumulation_steps=workload.rollouts // micro_batch,
        num_mini_batches=batches,
        num_ppo_epochs=workload.update_epochs,
        response_length=workload.new_tokens,
        stop_token="eos" if workload.articles else None,
        temperature=1.0,
        kl_coef=workload.kl_coef,
        learning_rate=LEARNING_RATE,
        bf16=False,
        gradient_checkpointing=workload.lean,
        num_sample_generations=0,
        save_strategy="no",
        report_to="none",
    )
    # TRL takes its reward from a model. One of this size costs nothing.
    tiny = AutoConfig.from_pretrained(workload.model, n_layer=1, n_embd=4, n_head=1, num_labels=1)
    policy = AutoModelForCausalLM.from_pretrained(workload.model)
    critic = AutoModelForSequenceClassification.from_pretrained(workload.model, num_labels=1)
    if workload.lean:  # TRL's option alone does nothing
        policy.gradient_checkpointing_enable()
        critic.gradient_checkpointing_enable()
    clock = Clock()
    trainer = PPOTrainer(
        args=arguments,
        processing_class=tokenizer,
        model=policy,
        ref_model=None,
        reward_model=AutoModelForSequenceClassification.from_config(tiny),
        value_model=critic,
        train_dataset=Dataset.from_dict({"input_ids": ids}),
        callbacks=[clock],
    )
    # Otherwise it would take one optimizer step an epoch, not one a batch.
    trainer.accelerator.gradient_accumulation_steps = workload.batch_size // micro_batch
    # Or one a micro-batch, since every step is at the end of the data.
    trainer.accelerator.gradient_state.plugin_kwargs["sync_with_dataloader"] = False
    trainer.train()
    return clock.steps()


if __name__ == "__main__":
    serve(run)
