"""RL4LMs' supervised training, whose `training_args` and their defaults are transformers'."""

import math
from typing import Any

from onetrunk.config.importers import generation
from onetrunk.config.importers.conversion import Keys, drop_empty

_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
}
_TRACKERS = ("tensorboard", "wandb")
# T5's usual length, and half of GPT-2's context. RL4LMs asks the tokenizer.
_USUAL_TOKENS = 512


def convert_supervised(keys: Keys) -> dict[str, Any]:
    alg = keys.section("alg")
    alg.require("model_name")
    alg.needless("model_type", "the model says what kind it is")
    args, kwargs = alg.section("training_args"), alg.section("generation_kwargs")
    kwargs.lost("post_processing_fn", "metrics read completions as they are generated")
    args.needless("per_device_eval_batch_size", "onetrunk splits evaluation to fit the memory")
    args.needless("output_dir", "each run gets a new folder under runs/")
    for name in ("fsdp", "deepspeed"):
        args.lost(name, "the distributed section chooses an engine")
    for name in ("reward_fn", "env"):
        keys.section(name).lose_the_rest("supervised training does not read it")
    batch_size = args.count("per_device_train_batch_size", 8)
    batch_size *= args.count("gradient_accumulation_steps", 1)
    precisions = [name for name in ("bf16", "fp16") if args.switch(name, False)]
    run = _convert_run(args)
    return {
        "model": drop_empty(
            name=alg.text("model_name", ""), precision=next(iter(precisions), None)
        ),
        "data": _convert_limits(keys.section("tokenizer")),
        "method": {"name": "sft", "batch_size": batch_size},
        "generation": generation.convert_decoding(kwargs, new_tokens=20),
        "evaluation": {},
        "optimizer": _convert_optimizer(args, run.get("steps")),
        "memory": drop_empty(checkpointing=args.switch("gradient_checkpointing", False) or None),
        "run": run,
        "trackers": _convert_trackers(args),
    }


def _convert_limits(tokenizer: Keys) -> dict[str, Any]:
    prompt = tokenizer.count("max_length", _USUAL_TOKENS)
    tokenizer.note(
        "max_length",
        f"prompts are cut to {prompt} tokens and completions to {_USUAL_TOKENS}, where RL4LMs "
        "cuts a training text to the model's context",
    )
    return {
        "max_prompt_tokens": prompt,
        "max_completion_tokens": _USUAL_TOKENS,
        "truncate": tokenizer.choice("truncation_side", generation.SIDES, "left"),
    }


def _convert_run(args: Keys) -> dict[str, Any]:
    steps = args.count("max_steps", -1, least=-1)
    if steps > 0:
        args.needless("num_train_epochs", "max_steps takes its place")
    return drop_empty(
        steps=steps if steps > 0 else None,
        epochs=None if steps > 0 else args.number("num_train_epochs", 3),
        seed=args.count("seed", None, least=0),
        eval_every=args.count("logging_steps", 500),  # RL4LMs evaluates whenever it logs
        save_every=args.count("save_steps", None),
        keep_checkpoints=args.count("save_total_limit", None, least=0) or None,
    )


def _convert_optimizer(args: Keys, steps: int | None) -> dict[str, Any]:
    kind = args.text("lr_scheduler_type", "linear")
    if kind not in _SCHEDULES:
        args.note("lr_scheduler_type", f"onetrunk has no {kind}, so the schedule is linear")
    warmup = args.count("warmup_steps", 0, least=0)
    if kind == "constant":
        warmup = 0
        for name in ("warmup_steps", "warmup_ratio"):
            args.needless(name, "a constant schedule has no warm-up")
    elif steps and not warmup:
        warmup = math.ceil(args.number("warmup_ratio", 0) * steps)
    else:
        args.lost("warmup_ratio", "warm-up is counted in optimizer.warmup_steps")
    return {
        "lr": args.number("learning_rate", 5e-5),
        "betas": [args.number("adam_beta1", 0.9), args.number("adam_beta2", 0.999)],
        "weight_decay": args.number("weight_decay", 0.0),
        "max_grad_norm": args.number("max_grad_norm", 1.0) or None,
        "schedule": _SCHEDULES.get(kind, "linear"),
        **drop_empty(eps=args.number("adam_epsilon", None), warmup_steps=warmup or None),
    }


def _convert_trackers(args: Keys) -> list[dict[str, Any]]:
    names = args.value("report_to", [])
    names = names if isinstance(names, list) else [names]
    if others := [str(name) for name in names if name not in (*_TRACKERS, "none")]:
        args.note("report_to", f"{', '.join(others)} is left out. See the trackers section")
    return [{"name": name} for name in _TRACKERS if name in names]
