"""Comparing the server's log-probs with the trainer's, which is how stale weights are found."""

import math

import torch

from onetrunk.core.ops.randomness import Stream, permutation
from onetrunk.core.types import Ids, Sequences
from onetrunk.engine.policy import Policy
from onetrunk.sampling.base import Request, Response
from onetrunk.sampling.vllm.client import Client, ServerError

_PROMPT_TOKENS = 160  # more than a block of vLLM's prefix cache, which may be stale by itself
_NEW_TOKENS = 16
_TEMPERATURE = 0.9  # not 1, so that log-probs from before the temperature show
_COMMON_TOKENS = 2000
_TOLERANCES = 5  # of the precision's, as the mean gap in nats: 0.001 in fp32 and 0.3 in bf16
_MOVED = 1e-4  # nats
_UNMOVED_SYNCS = 3  # in 16 bits, where a small step can be rounded away on one side only


class Probe:
    """The same request after every sync. Its tokens are arbitrary, so that the model is unsure."""

    def __init__(self, policy: Policy) -> None:
        source, added = policy.source, policy.tokenizer.added_tokens_decoder
        self.limit = _NEW_TOKENS
        self.settings = {"temperature": _TEMPERATURE, "top_k": 0, "top_p": 1, "ignore_eos": True}
        self.length = min(_PROMPT_TOKENS + _NEW_TOKENS, source.context or 2**31)
        shuffled = permutation(min(source.vocabulary, _COMMON_TOKENS), 0, Stream.PROBE)
        tokens = [token for token in shuffled if token not in added]
        prompt: Ids = [tokens[at % len(tokens)] for at in range(self.length - self.limit)]
        self.request = Request(prompt, 0)
        self.gap = 0.0  # the largest at the last sync
        self._policy = policy
        self._last: tuple[Response, torch.Tensor] | None = None
        self._unmoved = 0

    async def check_mode(self, client: Client) -> None:
        """Refuse log-probs from before top-k, which in 16 bits could pass for rounding."""
        certain = await client.complete(self.request, 1, self.settings | {"top_k": 1})
        # A few of the likeliest tokens may be tied.
        if not any(
            math.isclose(math.exp(-certain.logprobs[0]), tied, rel_tol=1e-3) for tied in (1, 2, 3)
        ):
            raise ServerError("gives log-probs that do not follow top-k and the temperature.")

    def score(self, served: Response) -> torch.Tensor:
        """Compute the trainer's log-probs of the server's answer, in all processes together."""
        policy = self._policy
        sequences = Sequences.of([self.request.prompt], [served.ids], policy.device)
        return policy.score(sequences, _TEMPERATURE).logprobs[0].cpu()

    def compare(self, served: Response, own: torch.Tensor) -> None:
        """Refuse a gap beyond rounding, and an answer that stays the same as the policy moves."""
        numerics, gaps = self._policy.numerics, (torch.tensor(served.logprobs) - own).abs()
        self.gap = gaps.max().item()
        if not gaps.mean() <= _TOLERANCES * numerics.tolerance:
            raise ServerError(
                f"gives log-probs that differ from the trainer's by {gaps.mean():.2g} nats a "
                "token, so its weights are stale, or it runs this model in another way."
            )
        last, self._last = self._last, (served, own)
        if last is None or last[0] != served:
            self._unmoved = 0
        elif (own - last[1]).abs().max() > _MOVED:
            self._unmoved += 1
        if self._unmoved >= (_UNMOVED_SYNCS if numerics.is_mixed else 1):
            raise ServerError(
                "gives the same log-probs as before, while the trainer's have changed, so its "
                "weights are stale."
            )
