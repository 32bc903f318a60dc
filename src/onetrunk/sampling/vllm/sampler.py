"""The sampler that asks a vLLM server, with generation settings that mean what ours do."""

from collections.abc import Callable, Sequence
from functools import partial

from onetrunk.core.types import Ids
from onetrunk.engine.policy import Policy
from onetrunk.sampling.base import Generations, Request, Response, Result, Script
from onetrunk.sampling.config import GenerationConfig
from onetrunk.sampling.rollouts import make_reader, pad_logprobs
from onetrunk.sampling.vllm.client import Client, ServerError
from onetrunk.sampling.vllm.server import Server

_MOST_STOP_STRINGS = 4  # that vLLM takes. Our reader finds the others in what it has sent.


class VllmSampler:
    def __init__(self, server: Server, policy: Policy, generation: GenerationConfig) -> None:
        self.reader = reader = make_reader(policy, generation)
        self._server = server
        # All are stated, so that no default of the server's or the model's applies.
        self._settings = {
            "temperature": generation.temperature,
            "top_k": generation.top_k or 0,
            "top_p": generation.top_p or 1,
            "min_p": 0,
            "repetition_penalty": 1,
            "ignore_eos": True,
            "stop_token_ids": reader.stop_ids,
            "stop": reader.stop_strings[:_MOST_STOP_STRINGS],
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }

    def sync_weights(self) -> None:
        self._server.sync()

    def start(self, requests: Sequence[Request]) -> Callable[[], Generations]:
        limit = self.reader.config.max_new_tokens
        wait = self._server.submit(lambda client: [self._draw(client, r, limit) for r in requests])

        def finish() -> Generations:
            ids, logprobs, finished = map(list, zip(*wait(), strict=True))
            return Generations(ids, finished, pad_logprobs(logprobs))

        return finish

    def start_scripts(
        self,
        prompts: Sequence[Ids],
        longest: int,
        prepare: Callable[[list[int]], list[Script[Result]]],
    ) -> Callable[[], list[Result]]:
        every = list(range(len(prompts)))
        return self._server.submit(
            lambda client: [script(partial(self._draw, client)) for script in prepare(every)]
        )

    async def _draw(self, client: Client, request: Request, limit: int) -> Response:
        """Draw a response, of whose end our own reader is the judge.

        vLLM decodes in its own way to find stop strings, so it may stop early or late.
        """
        reader, ids, logprobs = self.reader, Ids(), list[float]()
        while (left := limit - len(ids)) > 0:
            least = min(max(reader.config.min_new_tokens - len(ids), 0), left)
            rest = Request(request.prompt + ids, request.key + len(ids))
            part = await client.complete(rest, left, self._settings | {"min_tokens": least})
            for token, logprob in zip(part.ids, part.logprobs, strict=True):
                ids.append(token)
                logprobs.append(logprob)
                if reader.has_ended(ids):
                    return Response(ids, logprobs, True)
            if part.finished and not reader.stop_strings:
                raise ServerError(f"ended a response at token {ids[-1]}, which is no stop.")
        return Response(ids, logprobs, False)
