"""Environments and a scripted sampler for the tests of episodes."""

import asyncio
import random
from typing import ClassVar

import tiny
from onetrunk.core.coroutines import gather, run_coroutine
from onetrunk.sampling.base import Response


class Echo:
    """Three turns, each rewarded for its vowels, with replies whose length depends on the text."""

    def reset(self, seed=None):
        self.turns, self.seed = 0, seed
        return "say " + random.choice(["a", "some more", "it all, and soon"]), {}

    def step(self, text):
        self.turns += 1
        reward = sum(letter in "aeiou" for letter in text) / 2 + len(text) / 10
        return "ok" + " so" * (len(text) % 3), reward, self.turns == 3, False, {}


class Counter:
    """An environment in TRL's form."""

    made: ClassVar[list] = []

    def __init__(self):
        self.made.append(self)

    def reset(self, start=0, **_):
        self.total = start
        return f" It is {start}."

    async def step(self, by: int) -> int:
        """Count on.

        Args:
            by: How far.
        """
        await asyncio.sleep(0)
        self.total += by
        return self.total

    def get_reward(self):
        return self.total


def divide(a: int, b: int) -> float:
    """Divide two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a / b


def job(base, **method):
    return {
        "model": {"name": base},
        "environment": {"factory": Echo, "max_turns": 4, "max_tokens": 80},
        "method": {"name": "ppo", "rollouts": 6, "batch_size": 6, "update_epochs": 1} | method,
        "generation": {"max_new_tokens": 7, "stop_ids": tiny.ids_of("xyz.")},
        "evaluation": {"max_rows": 3},
        "optimizer": {"lr": 1e-3},
        "run": {"steps": 2, "dir": "run"},
    }


class Scripted:
    """A sampler whose episodes say the given texts, a list of turns for each."""

    def __init__(self, trainer, *episodes):
        self.reader, self.requests = trainer._training.sampler.reader, []
        self._encode, self._episodes = trainer.tokenizer.encode, episodes
        trainer._training.sampler = self

    def sync_weights(self):
        pass

    def start_scripts(self, prompts, longest, prepare):
        scripts = zip(prepare(list(range(len(prompts)))), self._episodes, strict=True)
        playing = [script(self._make_draw(iter(turns))) for script, turns in scripts]
        return run_coroutine(gather(playing), "sampling").result

    def _make_draw(self, turns):
        async def draw(request, limit):
            self.requests.append(request)
            ids = self._encode(next(turns), add_special_tokens=False)[:limit]
            return Response(ids, [0.0] * len(ids), self.reader.has_ended(ids))

        return draw
