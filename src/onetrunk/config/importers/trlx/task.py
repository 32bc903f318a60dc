"""A trlX config, as `TRLConfig.to_dict()` gives it."""

from collections.abc import Mapping
from typing import Any

from onetrunk.config.importers import generation
from onetrunk.config.importers.conversion import Conversion, Keys, drop_empty, mark_place
from onetrunk.config.importers.trlx.methods import METHODS, Pace
from onetrunk.config.importers.trlx.model import convert_model
from onetrunk.config.importers.trlx.optimizer import convert_optimizer

_ROWS = {
    "ppo": "the prompts",
    "rft": "the prompts",
    "ilql": "the samples and their rewards",
    "sft": "the samples",
}
_WANDB_KEYS = {
    "project_name": "project",
    "entity_name": "entity",
    "run_name": "run_name",
    "group_name": "group",
    "tags": "tags",
}


def convert_trlx(sections: Mapping[str, Any], rows: int | None = None) -> Conversion:
    """Convert a trlX config. Only a script knows its `rows`, and so how long an epoch is."""
    keys = Keys(sections)
    train = keys.section("train")
    name = _read_method_name(keys)
    keys.require("model")
    if "optimizer" not in keys:
        keys.refuse(
            "optimizer",
            "this section is required. Early configs, which have the learning rate under train, "
            "are not supported, so move it to optimizer.kwargs.lr",
        )
    train.require("seq_length", "epochs", "total_steps", "batch_size")
    method, pace = METHODS[name](keys.section("method"), train, rows)
    is_online = name in ("ppo", "rft")
    rollouts, evaluation = _convert_generation(keys.section("method"), name, is_online)
    reward = mark_place(
        "the reward_fn that the script gave to trlx.train, rewritten to take `prompts` and "
        "`completions` in place of `samples` and `outputs`"
    )
    new_tokens = max(rollouts["max_new_tokens"], evaluation["max_new_tokens"])
    return keys.conversion(
        drop_empty(
            model=convert_model(keys.section("model"), keys.section("tokenizer")),
            data={
                "chat": False,  # trlX sends text as it is
                "train": mark_place(f"{_ROWS[name]} that the script gave to trlx.train"),
                **_convert_limits(keys, new_tokens, is_online, has_rows=rows is not None),
            },
            method={"name": name, **method},
            generation=rollouts,
            rewards=[reward] if is_online else None,
            evaluation=drop_empty(generation=generation.diff_evaluation(rollouts, evaluation)),
            optimizer=convert_optimizer(keys, pace, has_heads=name in ("ppo", "ilql")),
            run=_convert_run(train, pace),
            trackers=_convert_trackers(train),
        )
    )


def _read_method_name(keys: Keys) -> str:
    train, method = keys.section("train"), keys.section("method")
    trainer = train.text("trainer", "")
    if "nemo" in trainer.lower():
        train.refuse(
            "trainer",
            f"{trainer} is a NeMo trainer, which onetrunk does not support. Name the Accelerate "
            "trainer and a Hugging Face model instead",
        )
    method.require("name")
    name = method.choice("name", {f"{name}config": name for name in METHODS}, "")
    if trainer and trainer.lower() != f"accelerate{name}trainer":
        train.refuse(
            "trainer",
            f"{trainer} is not supported. For method.name {method.peek('name')}, the trainer "
            f"that converts is Accelerate{name.upper()}Trainer",
        )
    train.section("trainer_kwargs")
    train.needless("orchestrator", "the method decides it")
    is_custom = train.peek("pipeline") != "PromptPipeline"
    train.leave_out("pipeline", "the data section says how rows are read", is_custom)
    train.needless("minibatch_size", "onetrunk splits each batch to fit the memory")
    return name


def _convert_generation(
    method: Keys, name: str, is_online: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the generation settings for training, and those for evaluation."""
    kwargs = method.section("gen_kwargs")
    rollouts = evaluation = _convert_kwargs(kwargs, name)
    if is_online and method.value("gen_experience_kwargs"):
        kwargs = method.section("gen_experience_kwargs")
        rollouts = _convert_kwargs(kwargs, name, evaluation["max_new_tokens"])
    return generation.force_sampling(kwargs, rollouts) if is_online else rollouts, evaluation


def find_sweeps(gen_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that are lists of values to try."""
    keys = ("beta", "temperature", "top_k", "top_p", "max_new_tokens", "num_beams")
    return {k: v for k, v in gen_kwargs.items() if k in keys and isinstance(v, list | tuple) and v}


def _convert_kwargs(kwargs: Keys, name: str, new_tokens: int = 20) -> dict[str, Any]:
    for key, values in find_sweeps({key: kwargs.peek(key) for key in kwargs}).items():
        kwargs.replace(key, values[0])
        kwargs.note(key, f"only {values[0]} is used. Try the others with onetrunk eval")
    if name == "ilql":  # which has a sampler of its own
        settings = generation.convert_decoding(kwargs, new_tokens=32, samples=True, top_k=20)
        return settings | {"guidance": kwargs.number("beta", 1.0)}
    settings = generation.convert_decoding(kwargs, new_tokens=new_tokens, samples=name == "ppo")
    if "min_new_tokens" in settings and "min_length" in kwargs and "min_new_tokens" not in kwargs:
        kwargs.note("min_length", "became min_new_tokens, which counts no prompt")
    return settings


def _convert_limits(keys: Keys, new_tokens: int, is_online: bool, has_rows: bool) -> dict[str, Any]:
    train, tokenizer = keys.section("train"), keys.section("tokenizer")
    tokenizer.needless("padding_side", "padding does not change a result in onetrunk")
    whole = train.count("seq_length", 0)
    limits: dict[str, Any] = {"max_completion_tokens": whole}
    if is_online and whole > new_tokens:
        limits = {"max_prompt_tokens": whole - new_tokens}
    elif is_online:
        limits = {"max_prompt_tokens": whole}
        train.note("seq_length", f"it limits the prompt alone, and {new_tokens} tokens follow")
    elif keys.section("model").peek("model_arch_type") == "seq2seq":
        limits["max_prompt_tokens"] = whole
        train.note("seq_length", "it limits the prompt and the completion, each on its own")
    elif not has_rows:  # samples may be plain text, which has no prompt to limit
        train.note(
            "seq_length",
            "it limits a completion or a plain text. To limit prompts, set data.max_prompt_tokens",
        )
    return limits | {"truncate": tokenizer.choice("truncation_side", generation.SIDES, "right")}


def _convert_run(train: Keys, pace: Pace) -> dict[str, Any]:
    folder = train.value("checkpoint_dir")
    if folder == "ckpts":  # trlX's default, in which a second run would meet the first
        train.needless("checkpoint_dir", "each run gets a new folder under runs/")
    for name, what in (("save_best", "the best model"), ("save_optimizer", "the optimizer")):
        train.leave_out(name, f"onetrunk always saves {what}", is_loss=not train.switch(name, True))
    train.lost("resume_from_checkpoint", "--resume continues only onetrunk's own runs")
    train.lost("rollout_logging_dir", "samples go to samples.jsonl in the run folder")
    return drop_empty(
        dir=None if folder == "ckpts" else folder,
        steps=pace.steps,
        epochs=pace.epochs,
        seed=train.count("seed", 1000, least=0),
        eval_every=pace.interval(train, "eval_interval"),
        save_every=pace.interval(train, "checkpoint_interval"),
    )


def _convert_trackers(train: Keys) -> list[dict[str, Any]]:
    kind = train.text("tracker", None)
    options = {"wandb": _WANDB_KEYS, "tensorboard": {"logging_dir": "dir"}}.get(kind or "", {})
    for name in (*_WANDB_KEYS, "logging_dir"):
        if name not in options:
            train.needless(name, "train.tracker names no tracker that reads it")
    if not options:
        train.lost("tracker", "only wandb and tensorboard convert")
        return []
    values = {ours: train.value(theirs) for theirs, ours in options.items()}
    if isinstance(values.get("tags"), tuple):
        values["tags"] = list(values["tags"])
    return [drop_empty(name=kind, **values)]
