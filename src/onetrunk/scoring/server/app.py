"""The routes."""

import asyncio
import json
import logging
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from hashlib import sha256
from hmac import compare_digest
from http import HTTPStatus
from queue import Full
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request

from onetrunk.core.errors import UsageError, is_out_of_memory
from onetrunk.scoring.rewards.protocol import HEALTH, SCORE
from onetrunk.scoring.server.batching import Batcher, Sample, Score, parse_samples

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 30  # for open requests, once the server is told to stop


def server_for(
    score: Score,
    columns: Sequence[str],
    token: str | None,
    max_request_bytes: int,
    optional_columns: Sequence[str] = (),
) -> uvicorn.Server:
    batcher = Batcher(score)

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with batcher:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    @app.get(HEALTH)
    async def health() -> dict[str, Any]:
        optional = {"optional_columns": optional_columns} if optional_columns else {}
        return {"max_request_bytes": max_request_bytes, "columns": columns} | optional

    @app.post(SCORE)
    async def scores(request: Request) -> dict[str, list[float]]:
        if token is not None:
            _require_token(request, token)
        body = await _read_body(request, max_request_bytes)
        samples = await asyncio.to_thread(_parse_body, body, columns)
        return {"scores": await _score(request, batcher, samples) if samples else []}

    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_graceful_shutdown=_SECONDS_TO_FINISH
    )
    return uvicorn.Server(config)


def _refusal(status: HTTPStatus, cause: object, **headers: str) -> HTTPException:
    # The cause may quote half of a surrogate pair, which no response could encode.
    return HTTPException(status, str(cause).encode(errors="backslashreplace").decode(), headers)


def _require_token(request: Request, token: str) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    # Digests have one length, so the time tells nothing of the token's.
    theirs, ours = (sha256(text.encode()).digest() for text in (given.strip(), token))
    if not compare_digest(theirs, ours) or scheme.lower() != "bearer":
        cause = "The token is wrong." if given else "Send the header 'Authorization: Bearer TOKEN'."
        raise _refusal(HTTPStatus.UNAUTHORIZED, cause, **{"WWW-Authenticate": "Bearer"})


async def _read_body(request: Request, limit: int) -> bytearray:
    """Read the body, counting it as it comes, since a chunked one states no length."""
    stated, body, is_open = int(request.headers.get("Content-Length", 0)), bytearray(), True
    while max(stated, len(body)) <= limit:
        if not is_open:
            return body
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise _refusal(HTTPStatus.BAD_REQUEST, "The body broke off.")
        body += message.get("body", b"")
        is_open = message.get("more_body", False)
    raise _refusal(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"The body has more than {limit} bytes. Send fewer samples, or raise --max-request-size.",
    )


def _parse_body(body: bytearray, columns: Sequence[str]) -> list[Sample]:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise _refusal(HTTPStatus.BAD_REQUEST, f"The body is not JSON: {error}.") from None
    try:
        return parse_samples(parsed, columns)
    except UsageError as error:
        raise _refusal(HTTPStatus.UNPROCESSABLE_ENTITY, error) from None


async def _score(request: Request, batcher: Batcher, samples: list[Sample]) -> list[float]:
    try:
        work = asyncio.wrap_future(batcher.submit(samples))
    except Full:
        raise _refusal(HTTPStatus.TOO_MANY_REQUESTS, "Too many requests are waiting.") from None
    # A client that timed out will ask again, and should not then wait behind its own request.
    departure: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
    finally:
        departure.cancel()
        work.cancel()
    if work.cancelled():
        raise _refusal(HTTPStatus.REQUEST_TIMEOUT, "The client has left.")
    if error := work.exception():
        raise _failure(error)
    for index, score in enumerate(work.result()):
        if not math.isfinite(score):  # not a 5xx, since another try would give the same
            raise _refusal(
                HTTPStatus.UNPROCESSABLE_ENTITY,
                f"samples.{index}: the model's score is {score}. Try another --precision.",
            )
    return work.result()


def _failure(error: BaseException) -> HTTPException:
    if is_out_of_memory(error.__cause__ or error):
        logger.warning(error)
        return _refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The model ran out of memory.")
    if isinstance(error, UsageError):
        return _refusal(HTTPStatus.UNPROCESSABLE_ENTITY, error)
    logger.error("The model failed.", exc_info=error)
    cause = f"The model failed with {type(error).__name__}. See the server's log."
    return _refusal(HTTPStatus.INTERNAL_SERVER_ERROR, cause)
