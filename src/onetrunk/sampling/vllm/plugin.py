"""What runs inside the server. That has another environment, so this imports nothing of ours."""

import os
from hmac import compare_digest
from typing import Any


class RequireToken:
    """Guards every route. vLLM's own key leaves out those that call into its workers."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['ONETRUNK_VLLM_TOKEN']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body"})


class Worker:
    model_runner: Any

    def repack_heads(self) -> None:
        """On a CPU the head reads a packed copy, which a reload of tied weights leaves stale."""
        for layer in self.model_runner.get_model().modules():
            if type(layer).__name__ in ("ParallelLMHead", "VocabParallelEmbedding"):
                layer.quant_method.process_weights_after_loading(layer)
