"""What the runs made of the same prompts, early and late."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from onetrunk.core.files import SAMPLES_LOG
from onetrunk.monitoring.report.numbers import figure
from onetrunk.monitoring.report.reading import LoggedRun
from onetrunk.monitoring.report.sample_log import Sample, SampleLog

_MOST_PROMPTS = 20
_MOST_CHARACTERS = 3000
_NOT_SCORES = ("step", "finished")


class Turn(NamedTuple):
    role: str  # empty for plain text
    text: str


class Answer(NamedTuple):
    step: int
    turns: list[Turn]  # a completion, or the two sides of a pair
    is_cut_off: bool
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
    """A step's line comes after its samples, so an evaluation that has one is whole."""
    first, last = steps[0] if steps else 0, steps[-1] if steps else 0
    before = _keyed(log.evaluated(first, _MOST_PROMPTS)) if first < last or not first else {}
    after = _keyed(log.evaluated(last, _MOST_PROMPTS)) if last else {}
    return [_Pair(key, before.get(key), after.get(key)) for key in after | before]


def _training_pairs(log: SampleLog, step: int) -> list[_Pair]:
    """Prompts that came up in the run's first third and again in its last, the furthest apart
    first. If none did, the first step's samples and the last step's."""
    early = [sample for sample in log.earliest_rollouts() if sample["step"] <= max(step // 3, 1)]
    late = [s for s in log.latest_rollouts(step) if s["step"] > max(step - max(step // 3, 1), 1)]
    first = {_prompt_key(sample): sample for sample in reversed(early)}
    last = {_prompt_key(sample): sample for sample in late}
    both = [key for key in first if key in last]
    both.sort(key=lambda key: (first[key]["step"] - last[key]["step"], first[key]["step"]))
    if both:
        return [_Pair((key, 0), first[key], last[key]) for key in both[:_MOST_PROMPTS]]
    opening = _keyed([sample for sample in early if sample["step"] == early[0]["step"]])
    closing = _keyed([sample for sample in late if sample["step"] == late[-1]["step"]])
    return [_Pair(key, opening.get(key), closing.get(key)) for key in opening | closing]


def _prompt_key(sample: Sample) -> str:
    return json.dumps(sample.get("prompt"), sort_keys=True)


def _keyed(samples: list[Sample]) -> dict[tuple[str, int], Sample]:
    seen, keyed = Counter[str](), {}
    for sample in samples:
        prompt = _prompt_key(sample)
        keyed[prompt, seen[prompt]] = sample
        seen[prompt] += 1
    return keyed


def _cases(found: list[tuple[LoggedRun, list[_Pair]]]) -> list[Case]:
    """Runs with the same prompt share a case. Runs with different prompts take turns."""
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
    turns = turns or _turns(sample.get("completion"))
    return Answer(sample["step"], turns, sample.get("finished") is False, scores)


def _turns(text: Any) -> list[Turn]:
    if isinstance(text, list) and all(isinstance(message, dict) for message in text):
        return [Turn(str(m.get("role", "")), _shortened(m.get("content"))) for m in text]
    return [Turn("", _shortened(text))]


def _shortened(content: Any) -> str:
    """Without its middle: a prompt's question, and a completion's answer, are often at the end."""
    text = content or ""
    if not isinstance(text, str):
        text = json.dumps(text, ensure_ascii=False)
    if (excess := len(text) - _MOST_CHARACTERS) <= 100:
        return text
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]}\n[… {excess:,} characters left out …]\n{text[-half:]}"
