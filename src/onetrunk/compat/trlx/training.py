"""`trlx.train`, and what it returns in place of trlX's trainer."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import transformers

from onetrunk.compat.trlx.configs import (
    ILQLConfig,
    TRLConfig,
    default_ilql_config,
    default_ppo_config,
    default_sft_config,
)
from onetrunk.compat.trlx.rows import Cutter, prompt_rows, sample_rows
from onetrunk.compat.trlx.scoring import ScriptsFunction, Texts
from onetrunk.config.importers.trlx.task import convert_trlx, find_sweeps
from onetrunk.config.load import load_sections
from onetrunk.core.errors import UsageError
from onetrunk.core.files import holds_adapter, is_run
from onetrunk.core.types import Row
from onetrunk.engine.memory.hardware import default_device
from onetrunk.engine.ranks.join import launched_count
from onetrunk.model.loading.hub import NO_HUB_KERNELS
from onetrunk.model.loading.source import ModelSource
from onetrunk.training import loop
from onetrunk.training.loop import Run
from onetrunk.training.run_folder.rebuild import Base

logger = logging.getLogger(__name__)

Function = Callable[..., Any]


@dataclass
class Trained:
    config: TRLConfig
    run: Run
    tokenizer: Any
    is_seq2seq: bool

    @cached_property
    def model(self) -> Any:
        """The saved model, loaded on first use."""
        folder, task = self.run.dir / "model", "Seq2SeqLM" if self.is_seq2seq else "CausalLM"
        if holds_adapter(folder):
            kind = getattr(peft, f"AutoPeftModelFor{task}")
        else:
            kind = getattr(transformers, f"AutoModelFor{task}")
        return kind.from_pretrained(folder, **NO_HUB_KERNELS).to(default_device())

    def generate(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        if isinstance(self.config.method, ILQLConfig):
            raise UsageError(
                f"ILQL decodes with its Q heads. Run: onetrunk generate {self.run.dir} PROMPT"
            )
        device = self.model.device
        mask = None if attention_mask is None else attention_mask.to(device)
        settings = dict(self.config.method.gen_kwargs)
        settings |= {key: values[0] for key, values in find_sweeps(settings).items()} | kwargs
        return self.model.generate(input_ids=input_ids.to(device), attention_mask=mask, **settings)

    generate_eval = generate

    def save_pretrained(self, directory: str | os.PathLike[str] | None = None) -> None:
        """Copy the model to `directory`, if one is given. The run folder has it already."""
        if directory is not None:
            shutil.copytree(self.run.dir / "model", directory, dirs_exist_ok=True)


def train(
    model_path: str | None = None,
    reward_fn: Function | None = None,
    dataset: tuple[Any, Any] | None = None,
    samples: Iterable[Any] | None = None,
    rewards: Any = None,
    prompts: Iterable[Any] | None = None,
    eval_prompts: Iterable[Any] | None = None,
    metric_fn: Function | None = None,
    config: TRLConfig | None = None,
    stop_sequences: list[str] | None = None,
) -> Trained:
    if dataset is not None:
        samples, rewards = dataset
    config = config or _default_config(reward_fn, rewards)
    config = _set_model(config, model_path or config.model.model_path)
    samples, prompts = (None if given is None else list(given) for given in (samples, prompts))
    sections, resume = _convert_config(config, len(samples or prompts or [None]))
    _require_arguments(sections["method"]["name"], reward_fn, prompts, samples, rewards)

    source = ModelSource(load_sections(Base, {"model": sections["model"]}, ()).model)
    tokenizer, is_seq2seq = source.tokenizer, source.config.is_encoder_decoder
    opening = tokenizer.bos_token or tokenizer.eos_token
    openings = [opening] * sections["method"]["batch_size"]
    if samples is None:
        prompts = openings if prompts is None else prompts
        rows = prompt_rows("prompts", prompts, opening, is_rollout=True)
        eval_prompts = prompts[: len(openings)] if eval_prompts is None else eval_prompts
    else:
        rows = sample_rows(samples, rewards, opening)
        is_judged = reward_fn is not None or metric_fn is not None
        eval_prompts = openings if eval_prompts is None and is_judged else eval_prompts
    eval_prompts = () if eval_prompts is None else eval_prompts
    held_out = prompt_rows("eval_prompts", eval_prompts, opening, is_rollout=False)
    generation = sections["generation"]
    if samples is not None and not is_seq2seq:
        cutter = Cutter(tokenizer, keeps_end=sections["data"]["truncate"] == "start")
        whole = sections["data"]["max_completion_tokens"]
        room = whole - generation["max_new_tokens"]
        rows = cutter.cut_rows("samples", rows, whole)
        held_out = cutter.cut_rows("eval_prompts", held_out, room if room > 0 else whole)
    sections["data"] |= {"train": rows, **({"eval": held_out} if held_out else {"held_out": 0})}

    generation["stop"] = list(stop_sequences or [])
    texts = Texts(tokenizer, is_seq2seq, generation["stop"], generation["max_new_tokens"])
    _add_functions(sections, reward_fn, metric_fn, texts, rows if samples is None else [], held_out)
    return Trained(config, loop.train(sections, resume=resume), tokenizer, is_seq2seq)


def _default_config(reward_fn: Function | None, rewards: Any) -> TRLConfig:
    if reward_fn is not None:
        return default_ppo_config()
    return default_sft_config() if rewards is None else default_ilql_config()


def _set_model(config: TRLConfig, path: Any) -> TRLConfig:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"model_path should be a hub id or a folder, but is a {type(path).__name__}. Build the "
            "model, and save it to a folder with save_pretrained."
        )
    return config.evolve(model={"model_path": os.fspath(path)})


def _convert_config(config: TRLConfig, rows: int) -> tuple[dict[str, Any], bool]:
    """Return onetrunk's sections, and whether they resume a run."""
    given, processes = config.to_dict(), launched_count() or 1
    for section, size in (("train", "batch_size"), ("method", "num_rollouts")):
        if isinstance(given[section].get(size), int):  # trlX's sizes are those of one process
            given[section][size] *= processes
    if earlier := given["train"].pop("resume_from_checkpoint", None):
        if not is_run(Path(earlier)):
            raise UsageError(
                f"train.resume_from_checkpoint: {earlier} should be a run folder of onetrunk's. To "
                "start from a model that trlX saved, name that in model.model_path."
            )
        given["train"]["checkpoint_dir"] = None
    conversion = convert_trlx(given, rows)
    for note in conversion.changes:
        logger.warning(note)
    run = conversion.sections["run"]
    if earlier:
        run["dir"] = earlier
    elif "dir" in run and processes == 1 and is_run(Path(run["dir"])):
        raise UsageError(
            f"train.checkpoint_dir: {run['dir']} already holds a run. Choose another folder, or "
            "continue it with train.resume_from_checkpoint."
        )
    return conversion.sections, bool(earlier)


def _require_arguments(
    method: str, reward_fn: Function | None, prompts: Any, samples: Any, rewards: Any
) -> None:
    given = {"reward_fn": reward_fn, "prompts": prompts, "samples": samples, "rewards": rewards}
    needed, refused = {
        "sft": (["samples"], ["prompts", "rewards"]),
        "ilql": (["samples", "rewards"], ["prompts"]),
    }.get(method, (["reward_fn"], ["samples", "rewards"]))
    for name in needed:
        if given[name] is None:
            raise UsageError(f"train() needs {name}, since the config is one for {method}.")
    for name in refused:
        if given[name] is not None:
            raise UsageError(f"train() has no use for {name}, since the config is for {method}.")


def _add_functions(
    sections: dict[str, Any],
    reward_fn: Function | None,
    metric_fn: Function | None,
    texts: Texts,
    prompts: list[Row],
    held_out: list[Row],
) -> None:
    if metric_fn is not None and not held_out:
        raise UsageError("metric_fn has nothing to read, since eval_prompts is empty.")
    if not held_out:
        sections.pop("evaluation", None)
        sections["run"].pop("eval_every", None)
    if reward_fn is not None:
        reward = ScriptsFunction(reward_fn, texts, is_reward=True)
        for rows in filter(None, (prompts, held_out)):
            reward.check("reward_fn", rows)
        sections["rewards"] = [{"function": reward, "name": "reward_fn"}]
    elif held_out and metric_fn is None:  # then responses are sampled only to be read
        metric_fn = _lengths
    if metric_fn is not None:
        metric = ScriptsFunction(metric_fn, texts, is_reward=False)
        metric.check("metric_fn", held_out)
        entry = {"function": metric, "name": "metrics"}
        sections["evaluation"] = sections.get("evaluation", {}) | {"metrics": [entry]}


def _lengths(outputs: list[str]) -> dict[str, list[int]]:
    return {"characters": list(map(len, outputs))}
