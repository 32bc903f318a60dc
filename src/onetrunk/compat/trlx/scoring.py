"""trlX's `reward_fn` and `metric_fn` as onetrunk's reward and metric."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Ids, Row
from onetrunk.core.user_code import keywords_of
from onetrunk.scoring.rewards.scorer import as_plain


@dataclass(frozen=True)
class Texts:
    """How trlX writes a sample out."""

    tokenizer: Any
    is_seq2seq: bool
    stops: list[str]
    max_new_tokens: int

    def arguments(self, prompts: list[str], outputs: list[str]) -> dict[str, Any]:
        prompts = ["" if prompt == self.tokenizer.bos_token else prompt for prompt in prompts]
        between = "<sep>" if self.is_seq2seq else ""
        samples = [between.join(pair) for pair in zip(prompts, outputs, strict=True)]
        return {"samples": samples, "prompts": prompts, "outputs": outputs}

    def output(self, completion: str, ids: Ids, is_rollout: bool) -> str:
        for token in self.tokenizer.all_special_tokens:  # trlX decodes without them
            completion = completion.replace(token, "")
        met_eos = ids[-1] == self.tokenizer.eos_token_id
        met_stop = not met_eos and bool(self.stops) and self._has_stop(ids)
        text = completion.rstrip() if met_stop else completion
        has_ended = met_eos or met_stop or len(ids) < self.max_new_tokens
        return text + (self.tokenizer.eos_token or "") if is_rollout and has_ended else text

    def _has_stop(self, ids: Ids) -> bool:
        text = self.tokenizer.decode(ids)
        return any(stop in text for stop in self.stops)


@dataclass(frozen=True)
class ScriptsFunction:
    """Calls a script's function as trlX does. `extra` and `is_rollout` come from `prompt_rows`."""

    function: Callable[..., Any]
    texts: Texts
    is_reward: bool

    def __call__(
        self,
        prompts: list[str],
        completions: list[str],
        completion_ids: list[Ids],
        extra: list[dict[str, Any]],
        is_rollout: list[bool],
    ) -> Any:
        outputs = list(map(self.texts.output, completions, completion_ids, is_rollout))
        names = dict.fromkeys(name for row in extra for name in row)
        arguments = {name: [row.get(name) for row in extra] for name in names}
        arguments |= self.texts.arguments(prompts, outputs)
        if self.is_reward:
            arguments["tokenizer"] = self.texts.tokenizer
        named, takes_all = keywords_of(self.function)
        found = self.function(**{n: v for n, v in arguments.items() if takes_all or n in named})
        if not self.is_reward:
            return found
        scores = as_plain(found)
        if not isinstance(scores, list) or len(scores) != len(completion_ids):
            return found  # the scorer says what is wrong
        return [_align_scores(s, len(ids)) for s, ids in zip(scores, completion_ids, strict=True)]

    def check(self, key: str, rows: list[Row]) -> None:
        given = {"samples", "prompts", "outputs", *(name for row in rows for name in row["extra"])}
        given |= {"tokenizer"} if self.is_reward else set()
        for name, parameter in keywords_of(self.function)[0].items():
            if parameter.default is parameter.empty and name not in given:
                raise UsageError(f"{key} needs {name!r}, and gets: {', '.join(sorted(given))}.")


def _align_scores(score: Any, length: int) -> Any:
    """Fit per-token scores to the response's length, keeping their sum.

    A script counts tokens by encoding the text again, so its list may have another length.
    """
    if not isinstance(score, list) or not score or len(score) == length:
        return score
    if len(score) == 1:
        return score[0]
    return [*(score + [0.0] * length)[: length - 1], sum(score[length - 1 :])]
