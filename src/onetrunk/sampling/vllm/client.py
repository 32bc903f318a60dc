"""vLLM's HTTP interface: ids go in, and ids and log-probs come out."""

import asyncio
import json
import math
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

import httpx2

from onetrunk.core.addresses import is_loopback
from onetrunk.core.errors import TrainingError, harmless
from onetrunk.sampling.base import Request, Response

_MOST_CONNECTIONS = 512
_SEEDS = 2**63
_CHARACTERS_SHOWN = 300

_tls_context = cache(httpx2.create_ssl_context)  # reading certificates takes longer than a request


class ServerError(TrainingError):
    """What the server did, as the rest of a sentence about it."""


class Client:
    """All calls run on one event loop."""

    def __init__(self, url: str, token: str | None, timeout: float, vocabulary: int) -> None:
        self.url = url
        self.model = ""  # the name under which the server has the policy
        self._token = token
        self._timeout = timeout
        self._vocabulary = vocabulary
        self._connections = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._heard_at = 0.0

    async def complete(self, request: Request, limit: int, settings: Mapping[str, Any]) -> Response:
        """Draw one response. Asked for several, vLLM would give them consecutive seeds."""
        body = {
            "model": self.model,
            "prompt": request.prompt,
            "seed": request.key % _SEEDS,
            "max_tokens": limit,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            **settings,
        }
        answer = await self.ask("/v1/completions", body)
        try:
            (choice,) = answer["choices"]
            ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            reason = choice["finish_reason"]
            is_whole = reason == "stop" or (reason == "length" and len(ids) == limit)
            is_valid = all(
                type(token) is int and 0 <= token < self._vocabulary and math.isfinite(logprob)
                for token, logprob in zip(ids, logprobs, strict=True)
            )
        except (KeyError, TypeError, ValueError):
            is_whole = is_valid = False
        if not (is_whole and is_valid and 0 < len(ids) <= limit):
            raise ServerError(
                f"did not answer with a whole response, its ids and their log-probs: "
                f"{self._abridge(json.dumps(answer))}."
            )
        return Response(ids, logprobs, reason == "stop")

    async def list_models(self) -> list[str]:
        """Return the names of the server's model, and then of its adapters."""
        answer = await self.ask("/v1/models")
        try:
            first, *others = (str(model["id"]) for model in answer["data"])
        except (KeyError, TypeError, ValueError):
            raise ServerError(f"lists no model: {self._abridge(json.dumps(answer))}.") from None
        return [first, *others]

    async def ask(self, route: str, body: Any = None) -> Any:
        """Send a GET, or with a body a POST. It may wait for as long as other calls get answers."""
        async with self._connections:
            asked_at, call = time.monotonic(), asyncio.create_task(self._send(route, body))
            try:
                while not call.done():
                    left = max(asked_at, self._heard_at) + self._timeout - time.monotonic()
                    if left <= 0:
                        raise ServerError(
                            f"has answered nothing for {self._timeout:g} s, which is "
                            "sampler.timeout."
                        )
                    await asyncio.wait([call], timeout=left)
            finally:
                call.cancel()
        self._heard_at = time.monotonic()
        return call.result()

    async def _send(self, route: str, body: Any) -> Any:
        # A client for each call, since a pool's bookkeeping is quadratic in its connections.
        async with httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            timeout=None,
            verify=_tls_context(),
            trust_env=not is_loopback(httpx2.URL(self.url).host),
        ) as http:
            try:
                answer = await http.request(
                    "GET" if body is None else "POST", self.url + route, json=body
                )
            except httpx2.RequestError as error:
                cause = self._abridge(str(error) or type(error).__name__)
                raise ServerError(f"cannot be reached: {cause}.") from None
        if not answer.is_success:
            said = f"{route} with status {answer.status_code}: {self._abridge(answer.text)}"
            raise ServerError(f"answered {said}.")
        try:
            return answer.json()
        except ValueError:
            return answer.text

    def _abridge(self, text: str) -> str:
        text = text.replace(self._token, "***") if self._token else text
        return " ".join(harmless(text[:_CHARACTERS_SHOWN]).split()).rstrip(".")
