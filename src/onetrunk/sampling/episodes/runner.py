"""Episodes in place of single responses: their prompts, their lengths, and a batch of them."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, get_args

import cloudpickle

from onetrunk.core.errors import TrainingError, UsageError, harmless
from onetrunk.core.types import Ending, Episode, Example, Extent, Prompt, Row, Text
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import tokenise
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.turns import TurnWriter
from onetrunk.engine import ranks
from onetrunk.engine.memory.job import Sampling
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.sampling.base import Generations, Request, Sampler, Script
from onetrunk.sampling.episodes.environments import Environments
from onetrunk.sampling.episodes.play import Play, Played
from onetrunk.sampling.rollouts import pad_logprobs

logger = logging.getLogger(__name__)

_CUT_OFF = ("max_turns", "max_tokens")
_LEAST_JUDGED = 32  # episodes, so that one bad group in a small batch does not stop the run


class EpisodeRunner(PromptEncoder):
    """Plays episodes. As an encoder it gives each row's prompt with its tools, before any reset."""

    def __init__(
        self, environments: Environments, form: TextFormat, source: GeneratorSource, new_tokens: int
    ) -> None:
        super().__init__(form, source, new_tokens)
        self.environments = environments
        self._config = config = environments.config
        self._writer = TurnWriter(PromptEncoder(form, source), config.max_result_tokens)
        for kind in environments.kinds:
            self._writer.check(kind.schemas)
            if kind.is_text:
                self._writer.check([])
        self._were_broken = [False] * _LEAST_JUDGED
        self._allowance = config.max_turns * (new_tokens + config.max_result_tokens)
        self._most = min(config.max_tokens or 2**31, source.context or 2**31)
        if config.max_tokens and config.max_tokens > self._most:
            raise UsageError(f"environment.max_tokens: the model's context is {self._most} tokens.")

    @property
    def settings(self) -> object:
        return super().settings, [kind.schemas for kind in self.environments.kinds]

    def content(self, row: Row) -> object:
        return super().content(row), row.get("environment")

    def foresee(self, row: Row) -> list[tokenise.Request]:
        return []

    def encode(self, row: Row, notes: tokenise.Notes) -> Example:
        tools = self.environments.get_kind(row).schemas
        return [Text(self._writer.open(row, tools, None if "prompt" in row else "")[1], [], [])]

    def check(self, text: Text) -> None:
        super().check(text)
        if len(text.prompt) >= self._most:
            raise UsageError(f"a prompt of {len(text.prompt)} tokens fills environment.max_tokens.")

    def describe(self, sampling: Sampling) -> Sampling:
        """Turn the planner's view of single responses into that of episodes."""
        prompts, turn = sampling.prompts, sampling.texts.extent.response
        response = max(
            self._limit(length) - length for length in (prompts.shortest, prompts.longest)
        )
        extent = Extent(
            prompts.prompt, response, self._limit(prompts.longest), prompts.shortest + 1
        )
        return sampling._replace(texts=sampling.texts._replace(extent=extent), turn_tokens=turn)

    def start(
        self, sampler: Sampler, rows: Sequence[Row], requests: Sequence[Request], seeds: list[int]
    ) -> Callable[[], Generations]:
        """Start an episode for each row, and return a function that waits for them all."""
        prompts = [request.prompt for request in requests]

        tolerated = self._config.max_broken * max(len(prompts), _LEAST_JUDGED)

        def prepare(indices: list[int]) -> list[Script[Played]]:
            plays, faults = [], dict[int, str | None]()
            for at in indices:
                prompt, limit = Prompt(rows[at], prompts[at]), self._limit(len(prompts[at]))
                plays.append(
                    play := Play(prompt, requests[at].key, limit, self._writer, sampler.reader)
                )
                # Resets run one after another, so a group does not wait for the same hang again.
                play.fault = faults.get(seeds[at])
                if play.fault is None:
                    play.reset(
                        self.environments.get_kind(rows[at]), seeds[at], self.environments.are_read
                    )
                    faults[seeds[at]] = play.fault
                if play.fault and sum(own.fault is not None for own in plays) > tolerated:
                    faults = dict.fromkeys(seeds, play.fault)  # the run will stop, so try no more
            return list(plays)

        wait = sampler.start_scripts(prompts, self._limit(max(map(len, prompts))), prepare)
        return lambda: self._collect(wait(), len(set(seeds)))

    @property
    def most_sampled(self) -> int:
        return self._config.max_turns * self._new_tokens

    def _limit(self, prompt_tokens: int) -> int:
        return self._config.max_tokens or min(prompt_tokens + self._allowance, self._most)

    def _collect(self, played: list[Played], groups: int) -> Generations:
        ids, logprobs, is_sampled, episodes = map(list, zip(*played, strict=True))
        ranks.on_rank_zero(partial(self._report_faults, episodes, groups))
        finished = [episode.ending not in _CUT_OFF for episode in episodes]
        return Generations(ids, finished, pad_logprobs(logprobs), is_sampled, episodes=episodes)

    def _report_faults(self, episodes: list[Episode], groups: int) -> None:
        recent = [*self._were_broken, *(episode.fault is not None for episode in episodes)]
        self._were_broken = recent = recent[-max(len(episodes), _LEAST_JUDGED) :]
        if not (faults := Counter(episode.fault for episode in episodes if episode.fault)):
            return
        count = f"{faults.total()} of {len(episodes)} episodes are broken"
        cause = f"Most often, {harmless(faults.most_common(1)[0][0])}."
        is_total = groups > 1 and faults.total() == len(episodes)
        if is_total or fmean(recent) > self._config.max_broken:
            raise TrainingError(f"{count}, which is more than environment.max_broken. {cause}")
        logger.warning(f"{count}, and are left out. {cause}")


def make_runner(
    environments: Environments | None, form: TextFormat, source: GeneratorSource, new_tokens: int
) -> EpisodeRunner | None:
    return None if environments is None else EpisodeRunner(environments, form, source, new_tokens)


def release(episodes: Sequence[Episode] | None) -> None:
    """Let later episodes use these ones' environments, once the rewards have read them."""
    for episode in episodes or ():
        if (environment := episode.environment) is not None:
            episode.environment = None
            environment.kind.give_back(environment)


class _Unsent:
    """Stands for an environment of another process that could not be copied."""

    def __init__(self, reason: str) -> None:
        self.__dict__["_reason"] = reason

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UsageError(
            f"A reward reads `environments`, and those of the other processes cannot be copied to "
            f"it: {self._reason}. Give the environment a `get_reward` method, or sample with "
            "vLLM, under which all episodes run in the first process."
        )


def gather_instances(episodes: Sequence[Episode]) -> list[Any]:
    """Give the first process every episode's environment: its own, and copies of the others'."""
    instances = [episode.environment and episode.environment.instance for episode in episodes]

    def pack(instance: Any) -> bytes:
        try:
            return cloudpickle.dumps(instance)
        except Exception as error:  # a user's object may refuse in any way
            return cloudpickle.dumps(_Unsent(str(error)))

    own = () if ranks.world.is_first else enumerate(instances)
    sent = ranks.all_gather({at: pack(instance) for at, instance in own if instance is not None})
    for at, packed in (item for part in sent for item in part.items() if ranks.world.is_first):
        try:
            instances[at] = cloudpickle.loads(packed)
        except Exception as error:
            instances[at] = _Unsent(str(error))
    return instances


def measure_episodes(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    """List each episode's counts, and a flag for each way of ending."""
    return {
        "turns": [episode.turns for episode in episodes],
        "tool_calls": [episode.calls for episode in episodes],
        "tool_errors": [episode.errors for episode in episodes],
        **{
            f"ended/{ending}": [episode.ending == ending for episode in episodes]
            for ending in get_args(Ending)
        },
    }


def summarise_episodes(episodes: Sequence[Episode] | None) -> dict[str, float]:
    return {k: fmean(v) for k, v in measure_episodes(episodes).items()} if episodes else {}


def list_transcripts(episodes: Sequence[Episode] | None) -> dict[str, list[Any]]:
    """List the columns that episodes add to samples.jsonl."""
    if not episodes:
        return {}
    return {"transcript": [e.messages for e in episodes], "ending": [e.ending for e in episodes]}
