"""A small job for each method, with all that has state switched on, and ways to break one off."""

import json
import random
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import onetrunk
import tiny
from benchmarks.soak import differences
from onetrunk.config.schema import METHODS
from onetrunk.training.run_folder.checkpointer import Checkpointer


def _online(**method):
    return {
        "data": {"train": tiny.PROMPTS, "eval": ["ab", "cd", "ef"]},
        "method": {"rollouts": 4, "batch_size": 2, **method},
        "generation": {"max_new_tokens": 6, "stop_ids": tiny.ids_of("xyz.")},
        "rewards": [{"function": f"{__file__}:noisy_vowels"}],
    }


def _offline(rows, **method):
    return {"data": {"train": rows, "eval": rows[:2]}, "method": {"batch_size": 4, **method}}


_ADAPTING = {"kl": {"target": 0.05}, "score_scaling": "running"}
_MASK = {"top_p": 0.7, "min_tokens": 1, "refresh_every": 2}
_SECTIONS = {
    "ppo": _online(**_ADAPTING),
    "nlpo": _online(**_ADAPTING, mask=_MASK),
    "a2c": _online(**_ADAPTING, samples_per_prompt=2, critic="separate"),
    "trpo": _online(**_ADAPTING, update_epochs=2, cg_steps=2),
    "grpo": _online(**_ADAPTING, samples_per_prompt=2),
    "rloo": _online(**_ADAPTING, samples_per_prompt=2),
    "reinforce_pp": _online(**_ADAPTING, samples_per_prompt=2, group_baseline=True),
    "rft": _online(samples_per_prompt=4, first_quantile=0.2),
    "distill": _online(),
    "sft": _offline(tiny.DEMONSTRATIONS),
    "reward": _offline(tiny.PAIRS),
    "dpo": _offline(tiny.PAIRS),
    "kto": _offline(tiny.LABELLED[:4] + tiny.PAIRS[4:]),
    "ilql": _offline(tiny.REWARDED[:4] + tiny.PAIRS[:2], target_sync_every=2),
}
assert _SECTIONS.keys() == METHODS.keys(), "every method has to be resumed"
# For slow tests. test_matrix.py resumes and exports the other methods too.
EACH_METHOD = [
    pytest.param(name, marks=() if name in ("ppo", "nlpo", "reward", "ilql") else pytest.mark.full)
    for name in METHODS
]


def noisy_vowels(completions):
    """It draws from each global generator, as users' functions do."""
    noise = [random.random() + np.random.rand() + torch.rand(()).item() for _ in completions]
    return [sum(map(text.count, "aeiou")) + n for text, n in zip(completions, noise, strict=True)]


def job(name, base, way="full", **changes):
    sections = {
        "model": {"name": base, **tiny.WAYS[way]},
        "optimizer": {"lr": 3e-3, "schedule": "cosine"},
        "run": {"steps": 6, "eval_every": 2, "dir": "run"},
        **_SECTIONS[name],
    }
    sections["method"] = sections["method"] | {"name": name}
    if name == "distill":
        sections["method"]["teacher"] = tiny.teacher_for(base)
    return changed(sections, **changes)


def changed(config, **changes):
    return config | {
        key: config.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in changes.items()
    }


def in_folder(config, folder):
    return changed(config, run={"dir": folder})


class Killed(BaseException):
    pass


@contextmanager
def dying_in(owner, method, when):
    """Like SIGKILL before a call: nothing more is saved."""
    original = getattr(owner, method)

    def deadly(*args, **options):
        if when(*args):
            raise Killed
        return original(*args, **options)

    with (
        patch.object(owner, method, deadly),
        patch.object(Checkpointer, "save_what_it_can"),
        pytest.raises(Killed),
    ):
        yield


def killed_after(step, config, **options):
    with dying_in(
        Checkpointer, "complete_step", lambda checkpointer, _: checkpointer.training.step > step
    ):
        onetrunk.train(config, **options)


def assert_resumes(config, after=3):
    config = changed(config, run={"save_every": after, "eval_every": after})
    whole = onetrunk.train(in_folder(config, "whole"))
    killed_after(after + 1, config)
    assert checkpoints() == [after]
    assert onetrunk.train(config, resume=True).metrics[after]["step"] == after + 1
    assert differences(Path("run"), whole.dir) == []
    assert all(line["grad_norm"] > 0 for line in whole.metrics)
    return whole


def checkpoints(run="run"):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step-*"))


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
