"""Measures what the agent recipes learn, and how long a step waits for slow environments.

Exits with 1 if a target is missed. All parts together take about half an hour on one thread.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import time
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks import markdown
from onetrunk.recipes import password, rooms

_LEAST_RISE, _MOST_LEFT, _MOST_SECONDS, _MOST_WAIT = 0.4, 0.1, 900, 1.3
_EPISODES, _LONGEST, _TURNS = 32, 160, 3

_ROOT = Path(__file__).parents[1]


class Recipe(NamedTuple):
    earlier_stages: list[str]
    scrambling: list[str]  # flags for `onetrunk eval`


RECIPES = {
    "rooms-grpo": Recipe(
        ["rooms-sft"],
        [
            f"--data={rooms.__file__}:questions",
            "--environment.tools=[benchmarks.agents:find_wrong_room]",
        ],
    ),
    "password": Recipe([], ["--environment.factory=benchmarks.agents:ScrambledGame"]),
}


@wraps(rooms.find_room)  # the model sees the same schema
def find_wrong_room(guest: str) -> int:
    rooms.find_room(guest)  # an unknown name is still an error
    return rooms.find_room(random.Random(guest).choice(rooms.questions("train"))["guest"])


class ScrambledGame(password.Game):
    """The guard says what that of another game would."""

    def tell(self) -> str:
        other = password.Game()
        other.reset(random.Random(super().tell()).getrandbits(31))
        return other.tell()


class Timed(NamedTuple):
    output: str
    seconds: float
    cpu_seconds: float

    @property
    def cells(self) -> list[str]:
        return [f"{self.seconds:.0f}", f"{self.cpu_seconds:.0f}"]


class Learned(NamedTuple):
    """Shares of the held-out episodes that succeed, and the seconds of all stages of training."""

    before: float
    after: float
    scrambled: float
    seconds: float

    @property
    def is_met(self) -> bool:
        return (
            round(self.after - self.before, 6) >= _LEAST_RISE
            and round(self.scrambled - self.before, 6) <= _MOST_LEFT
            and self.seconds < _MOST_SECONDS
        )


def run_command(folder: Path, *arguments: str) -> Timed:
    paths = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    start = os.times()
    output = subprocess.check_output(
        [sys.executable, "-m", "onetrunk", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths},
        text=True,
    )
    end = os.times()
    user = end.children_user - start.children_user
    system = end.children_system - start.children_system
    return Timed(output, end.elapsed - start.elapsed, user + system)


def measure_learning(recipe: str, seeds: list[int], folder: Path, by_cpu: bool) -> bool:
    """Print a row for each seed, and tell whether all meet the targets."""
    earlier_stages, scrambling = RECIPES[recipe]
    stages, verdicts = [], []
    for stage in earlier_stages:
        stages.append(trained := run_command(folder, "train", stage))
        print(markdown.row([f"`{stage}`", "0", "", "", "", *trained.cells]), flush=True)
    for seed in seeds:
        run = f"runs/{recipe}-{seed}"
        trained = run_command(folder, "train", recipe, f"--run.seed={seed}", f"--run.dir={run}")
        first, *_, last = map(json.loads, (folder / run / "metrics.jsonl").read_text().splitlines())
        report = json.loads(run_command(folder, "eval", run, "--json", *scrambling).output)
        learned = Learned(
            first["eval/initial/reward"],
            last["eval/reward"],
            report["models"][0]["metrics"]["reward"]["value"],
            sum(each.cpu_seconds if by_cpu else each.seconds for each in [*stages, trained]),
        )
        shares = [f"{share:.1%}" for share in learned[:3]]
        print(markdown.row([f"`{recipe}`", str(seed), *shares, *trained.cells]), flush=True)
        verdicts.append(learned.is_met)
    return all(verdicts)


class Sleeper:
    """One of an episode's steps sleeps for 1 to 3 seconds, and the others for up to 0.5."""

    def __init__(self, record: Any) -> None:
        self._record = record

    def reset(self, seed: int) -> tuple[str, dict[str, Any]]:
        draw = random.Random(seed)
        self._left = [draw.uniform(1, 3), *(draw.uniform(0, 0.5) for _ in range(_TURNS - 1))]
        draw.shuffle(self._left)
        self._record(self._left.copy())
        return "Go.", {}

    def step(self, text: str) -> Any:
        time.sleep(self._left.pop(0))
        return self._answer(text)

    def _answer(self, text: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return "On.", len(text), not self._left, False, {}


class AsyncSleeper(Sleeper):
    async def step(self, text: str) -> Any:
        await asyncio.sleep(self._left.pop(0))
        return self._answer(text)


def measure_waiting(factory: type[Sleeper], slots: int) -> bool:
    """Print three steps' ratios and the worst one's times, and tell whether it meets the target."""
    from onetrunk import Trainer

    sleeps: list[list[float]] = []
    trainer, steps = Trainer(_make_config(lambda: factory(sleeps.append), slots)), []
    for _ in range(3):
        sleeps.clear()
        start, cpu_start = time.perf_counter(), time.process_time()
        rollouts = trainer.generate()
        waited, slowest = time.perf_counter() - start, max(map(sum, sleeps))
        cpu_seconds = time.process_time() - cpu_start
        assert trainer.update(rollouts, trainer.score(rollouts))["turns"] == _TURNS
        in_lockstep = sum(map(max, zip(*sleeps, strict=True)))
        steps.append((waited / slowest, waited, slowest, in_lockstep, cpu_seconds))
    ratio, *seconds = max(steps)
    kind = "Async" if factory is AsyncSleeper else "Sync"
    each = ", ".join(f"{step[0]:.2f}" for step in steps)
    print(markdown.row([kind, str(slots), each, *(f"{s:.2f}" for s in seconds)]), flush=True)
    return ratio <= _MOST_WAIT


def _make_config(factory: Any, slots: int) -> dict[str, Any]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    tokens = ["<|im_end|>", "<|im_start|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tokens[:2])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(
            "llama", vocab_size=len(tokens), num_hidden_layers=1, eos_token_id=0, **sizes
        )
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokens[0])
    return {
        "model": {"name": model, "tokenizer": tokenizer, "precision": "fp32"},
        "data": {"chat_template": "chatml-tools"},
        "environment": {"factory": factory, "max_turns": _TURNS, "max_tokens": _LONGEST},
        "method": {"name": "ppo", "rollouts": _EPISODES},  # each episode has a seed of its own
        "generation": {"max_new_tokens": 8},
        "memory": {"sampling_tokens": slots * _LONGEST},
    }


def main() -> None:
    parts = ["waiting", *RECIPES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--dir", type=Path, help="keep the runs in this folder")
    parser.add_argument("--cpu-time", action="store_true", help="judge by CPU seconds")
    given, verdicts = parser.parse_args(), []
    if "waiting" in given.parts:
        seconds = ["Waited, s", "Slowest episode, s", "In lockstep, s", "CPU, s"]
        print(markdown.header(["`step`", "Slots", "Each step's ratio", *seconds]))
        for factory in (Sleeper, AsyncSleeper):
            verdicts += [measure_waiting(factory, slots) for slots in (_EPISODES, 4)]
    if recipes := [part for part in given.parts if part in RECIPES]:
        columns = ["Recipe", "Seed", "Before", "After", "Scrambled", "Seconds", "CPU seconds"]
        print(f"\n{markdown.header(columns)}", flush=True)
        with TemporaryDirectory() as temporary:
            (folder := given.dir or Path(temporary)).mkdir(exist_ok=True)
            verdicts += [measure_learning(r, given.seeds, folder, given.cpu_time) for r in recipes]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
