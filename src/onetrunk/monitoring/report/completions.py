"""What the runs made of the same prompts, early and late."""

import json
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile, zip_longest
from typing import Any, BinaryIO, NamedTuple

from onetrunk.core.files import SAMPLES_LOG
from onetrunk.monitoring.report.numbers import figure
from onetrunk.monitoring.report.reading import LoggedRun
from onetrunk.monitoring.transcript import Turn, as_text, list_turns

Sample = dict[str, Any]

_BYTES_AT_AN_END = 2**20


_MOST_PROMPTS = 20
_MOST_CHARACTERS = 3000
_NOT_SCORES = ("step", "finished", "draw")


class SampleLog:
    """samples.jsonl, which can be gigabytes, and so is searched and never read through."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, os.SEEK_END)

    def held_out(self, step: int, most: int) -> list[Sample]:
        """Read the first sample of each of an evaluation's first rows."""
        own = takewhile(
            lambda sample: sample["step"] == step, self._read_from(self._start_of(step))
        )
        firsts = (s for s in own if s.get("split") == "eval" and not s.get("draw"))
        return list(islice(firsts, most))

    def earliest_rollouts(self) -> list[Sample]:
        return self._rollouts(self._start_of(1))

    def latest_rollouts(self, step: int) -> list[Sample]:
        """Read the rollouts of `step` and of the steps just before it."""
        start = max(self._start_of(step) - _BYTES_AT_AN_END // 2, 0)
        return [sample for sample in self._rollouts(start) if sample["step"] <= step]

    def _rollouts(self, start: int) -> list[Sample]:
        found = []
        for sample in self._read_from(start):
            if sample.get("split") == "train":
                found.append(sample)
            if self._file.tell() > start + _BYTES_AT_AN_END:
                break
        return found

    def _start_of(self, step: int) -> int:
        """Find the offset of a step's first line by bisection."""

        def step_at(offset: int) -> int:
            return next((sample["step"] for sample in self._read_from(offset)), step)

        return bisect_left(range(self._size), step, key=step_at)

    def _read_from(self, offset: int) -> Iterator[Sample]:
        """Parse the whole lines that start at this byte or later."""
        self._file.seek(max(offset - 1, 0))
        if offset:
            self._file.readline()
        while line := self._file.readline():
            sample = None
            with suppress(ValueError):
                sample = json.loads(line)
            if isinstance(sample, dict) and isinstance(sample.get("step"), int):
                yield sample


class Answer(NamedTuple):
    step: int
    turns: list[Turn]  # a completion, an episode, or the two sides of a pair
    ending: str  # of an episode, or of a completion that was cut off
    scores: dict[str, float | None]


class Change(NamedTuple):
    run: LoggedRun
    before: Answer | None
    after: Answer | None


@dataclass
class Case:
    prompt: list[Turn]
    changes: list[Change] = field(default_factory=list)


class Completions(NamedTuple):
    held_out: list[Case]
    training: list[Case]  # of the runs that have no two evaluations to compare


class _Pair(NamedTuple):
    key: tuple[str, int]  # the prompt, and how many rows before it had the same
    before: Sample | None
    after: Sample | None


def completions(runs: list[LoggedRun]) -> Completions:
    held_out, training = [], []
    for run in runs:
        with suppress(FileNotFoundError), (run.folder / SAMPLES_LOG).open("rb") as file:
            log = SampleLog(file)
            pairs = _held_out_pairs(log, run.evaluated_steps)
            held_out.append((run, pairs))
            if not any(pair.before and pair.after for pair in pairs):
                training.append((run, _training_pairs(log, run.step)))
    return Completions(_cases(held_out), _cases(training))


def _held_out_pairs(log: SampleLog, steps: list[int]) -> list[_Pair]:
    """Pair the first evaluation's samples with the last's. Those of logged steps are whole."""
    first, last = steps[0] if steps else 0, steps[-1] if steps else 0
    before = _key_by_prompt(log.held_out(first, _MOST_PROMPTS)) if first < last or not first else {}
    after = _key_by_prompt(log.held_out(last, _MOST_PROMPTS)) if last else {}
    return [_Pair(key, before.get(key), after.get(key)) for key in after | before]


def _training_pairs(log: SampleLog, step: int) -> list[_Pair]:
    """Pair the samples of prompts from the run's first and last thirds, furthest apart first.

    If no prompt came up in both, pair the first step's samples with the last step's.
    """
    early = [sample for sample in log.earliest_rollouts() if sample["step"] <= max(step // 3, 1)]
    late = [s for s in log.latest_rollouts(step) if s["step"] > max(step - max(step // 3, 1), 1)]
    first = {_prompt_key(sample): sample for sample in reversed(early)}
    last = {_prompt_key(sample): sample for sample in late}
    both = [key for key in first if key in last]
    both.sort(key=lambda key: (first[key]["step"] - last[key]["step"], first[key]["step"]))
    if both:
        return [_Pair((key, 0), first[key], last[key]) for key in both[:_MOST_PROMPTS]]
    opening = _key_by_prompt([sample for sample in early if sample["step"] == early[0]["step"]])
    closing = _key_by_prompt([sample for sample in late if sample["step"] == late[-1]["step"]])
    return [_Pair(key, opening.get(key), closing.get(key)) for key in opening | closing]


def _prompt_key(sample: Sample) -> str:
    return json.dumps(sample.get("prompt"), sort_keys=True)


def _key_by_prompt(samples: list[Sample]) -> dict[tuple[str, int], Sample]:
    seen, keyed = Counter[str](), {}
    for sample in samples:
        prompt = _prompt_key(sample)
        keyed[prompt, seen[prompt]] = sample
        seen[prompt] += 1
    return keyed


def _cases(found: list[tuple[LoggedRun, list[_Pair]]]) -> list[Case]:
    """Gather the runs' pairs by prompt. Runs with different prompts take turns."""
    keys = chain.from_iterable(zip_longest(*([pair.key for pair in own] for _, own in found)))
    shown = list(dict.fromkeys(filter(None, keys)))[: max(_MOST_PROMPTS, len(found))]
    cases = {key: Case(_turns(json.loads(key[0]))) for key in shown}
    for run, pairs in found:
        for key, before, after in pairs:
            if key in cases:
                cases[key].changes.append(Change(run, _answer(before), _answer(after)))
    return list(cases.values())


def _answer(sample: Sample | None) -> Answer | None:
    if sample is None:
        return None
    sides = [side for side in ("chosen", "rejected") if side in sample]
    turns = [Turn(side, turn.text) for side in sides for turn in _turns(sample[side])]
    scores = {
        name: value
        for name, value in sample.items()
        if name not in _NOT_SCORES and isinstance(value, int | float | None)
    }
    parts = [name for name in scores if name.startswith("reward/")]
    if len(parts) == 1 and figure(scores[parts[0]]) == figure(scores.get("reward")):
        del scores[parts[0]]  # it would say the same twice
    if _is_chat(sample.get("transcript")):
        turns = list(list_turns(sample["transcript"]))
    ending = "cut off" if sample.get("finished") is False else ""
    ending = f"ended: {sample['ending']}" if sample.get("ending") else ending
    return Answer(sample["step"], turns or _turns(sample.get("completion")), ending, scores)


def _turns(text: Any) -> list[Turn]:
    turns = list_turns(text) if _is_chat(text) else [Turn("", as_text(text))]
    return [Turn(turn.role, _shorten(turn.text)) for turn in turns]


def _is_chat(text: Any) -> bool:
    return isinstance(text, list) and all(isinstance(message, dict) for message in text)


def _shorten(text: str) -> str:
    """Cut out a long text's middle, since a question or an answer is often at the end."""
    if (excess := len(text) - _MOST_CHARACTERS) <= 100:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[… {excess:,} characters left out …]\n{text[-half:]}"
