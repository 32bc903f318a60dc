"""A task that a tiny model learns in seconds: writing vowels."""

from statistics import fmean

import tiny

HELD_OUT = [f"{word} {other}" for word in ("we", "go on", "not") for other in tiny.PROMPTS]
SHORT = {"max_new_tokens": 6, "min_new_tokens": 6, "stop_ids": []}
VOWELS = set(tiny.ids_of("aeiou"))


def share_of_vowels(completion_ids):
    return [fmean(token in VOWELS for token in ids) for ids in completion_ids]


def task(lr, seed=0, **method):
    """Sections for `make_trainer`."""
    return {
        "data": {"eval": HELD_OUT},
        "method": {"rollouts": 32, "batch_size": 16, "kl": {"coef": 0.005}, **method},
        "generation": SHORT,
        "optimizer": {"lr": lr},
        "run": {"seed": seed},
    }


def gap_closed(trainer, steps):
    """The share of the way to the best reward, on held-out prompts."""
    before = trainer.evaluate().metrics["eval/reward"]
    for _ in range(steps):
        trainer.update()
    return (trainer.evaluate().metrics["eval/reward"] - before) / (1 - before)
