"""A reward that a server computes, asked over HTTP with a time-out and retries."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import httpx2

from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.core.types import Row
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.scoring.rewards.config import RewardConfig, UrlRewardConfig, entry_names
from onetrunk.scoring.rewards.protocol import (
    HEALTH,
    SCORE,
    TOKEN_VARIABLE,
    check_token,
    is_loopback,
)
from onetrunk.scoring.rewards.samples import LARGEST_SCORE, Samples, require_references

logger = logging.getLogger(__name__)

_OPENING, _CLOSING = b'{"samples":[', b"]}"
_USUAL_REQUEST_BYTES = 2**20  # for a server that states no limit; many proxies allow as much
_TRIAL_COMPLETION = "a test"

_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_CONNECTING = 1.0, 30.0, 10.0  # seconds
_LARGEST_ANSWER = 64 * 2**20
_CHARACTERS_SHOWN = 300

_tls_context = cache(httpx2.create_ssl_context)  # reading certificates takes longer than a request


class NoAnswer(TrainingError):
    """The retries are used up."""


class _Passing(Exception):
    """A failure that another try may not meet."""

    def __init__(self, cause: str, asked_pause: float = 0) -> None:
        super().__init__(cause)
        self.asked_pause = asked_pause


def start_in_background(work: Callable[[], Any]) -> Callable[..., Any]:
    """Start the work, and return a function that waits for it, for at most the given seconds.

    It runs in a daemon thread, so that a silent server cannot keep the process alive.
    """
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result


class Connection:
    """An HTTP client for one reward server, with its token, time-out and retries."""

    def __init__(self, key: str, name: str, config: UrlRewardConfig) -> None:
        self._key, self._name, self._config = key, name, config
        self._variable = config.token_env or TOKEN_VARIABLE
        token = os.environ.get(self._variable)
        if config.token_env and not token:
            raise UsageError(f"{key}.token_env: {self._variable} is not set. Put the token in it.")
        self._token = check_token(self._variable, token) if token else None
        connecting = min(config.timeout, _LONGEST_CONNECTING)
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            timeout=httpx2.Timeout(config.timeout, connect=connecting),
            verify=_tls_context(),
            # A proxy from the environment would reach its own loopback, and see the token.
            trust_env=not is_loopback(httpx2.URL(config.url).host),
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, route: str, body: bytes | None = None) -> Any:
        """Send a GET, or with a body a POST, retrying passing failures, and parse the answer."""
        url, retries, pause = self._config.url + route, self._config.retries, _FIRST_PAUSE
        tries = 0
        while True:
            tries += 1
            try:
                return self._ask_once(url, body)
            except _Passing as failure:
                cause, pause = str(failure), min(max(pause, failure.asked_pause), _LONGEST_PAUSE)
            if tries > retries:
                raise NoAnswer(
                    f"The reward {self._name!r} gave up on {url} after {tries} "
                    f"{'tries' if retries else 'try'}: {cause}. Check the server and "
                    f"{self._key}.url, or raise {self._key}.timeout or {self._key}.retries."
                )
            logger.warning(
                f"The reward {self._name!r} failed at {url}: {cause}. "
                f"Retry {tries} of {retries} in {pause:g} s."
            )
            time.sleep(pause)
            pause *= 2

    def fault(self, what: str) -> UsageError:
        return UsageError(f"The reward {self._name!r} {what}")

    def sanitise(self, said: Any) -> str:
        """Shorten what a server said, and remove the token and any terminal codes from it."""
        text = said if isinstance(said, str) else repr(said)
        for spelling in (self._token, self._token.replace("/", r"\/")) if self._token else ():
            text = text.replace(spelling, "***")
        start = text[:_CHARACTERS_SHOWN]
        return " ".join("".join(c if c.isprintable() else " " for c in start).split())

    def _ask_once(self, url: str, body: bytes | None) -> Any:
        timeout = self._config.timeout
        try:  # the client itself times each read, and not the whole answer
            response, text = start_in_background(partial(self._exchange, url, body))(timeout)
        except (TimeoutError, httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise _Passing(f"no answer within {timeout:g} s") from None
        status = response.status_code
        if status == httpx2.codes.OK:
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise self.fault(
                    f"got an answer from {url} that is not JSON: {self.sanitise(text)!r}."
                ) from None
        said = self.sanitise(_detail(text)).rstrip(".")
        cause = f"status {status} ({said})" if said else f"status {status}"
        if response.is_server_error or status == httpx2.codes.TOO_MANY_REQUESTS:
            asked = response.headers.get("Retry-After", "")
            raise _Passing(cause, float(asked) if asked.isdecimal() else 0)
        raise self.fault(f"was refused by {url} with {cause}.{self._remedy(status)}")

    def _exchange(self, url: str, body: bytes | None) -> tuple[httpx2.Response, str]:
        """Send a request and read its answer, until nobody waits for it any more."""
        deadline, content = time.monotonic() + self._config.timeout, bytearray()
        method, headers = ("POST", {"Content-Type": "application/json"}) if body else ("GET", {})
        try:
            with self._client.stream(method, url, content=body, headers=headers) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > _LARGEST_ANSWER:
                        raise self.fault(f"got an answer from {url} that is far too long.")
                    if time.monotonic() > deadline:
                        raise TimeoutError
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise
        except httpx2.TransportError as error:
            raise _Passing(self.sanitise(str(error)).rstrip(".") or type(error).__name__) from None
        except httpx2.DecodingError:
            raise self.fault(f"got an answer from {url} that cannot be decompressed.") from None
        return response, content.decode(errors="replace")

    def _remedy(self, status: int) -> str:
        if status in (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN):
            return f" Put the server's token in the environment variable {self._variable}."
        if status in (httpx2.codes.NOT_FOUND, httpx2.codes.METHOD_NOT_ALLOWED, *range(300, 400)):
            return f" {self._key}.url should be a reward server's own address, without a route."
        return ""


def _detail(text: str) -> Any:
    try:
        return json.loads(text)["detail"]
    except (ValueError, RecursionError, KeyError, TypeError):
        return text


class _Terms(NamedTuple):
    """What a server asks of requests."""

    max_request_bytes: int | None
    columns: list[str]
    optional_columns: list[str]


class UrlReward:
    """A reward that a server computes. It holds no connection, so any thread may call it."""

    runs_elsewhere = True

    def __init__(self, key: str, name: str, config: UrlRewardConfig) -> None:
        self._key, self._name, self._config = key, name, config

    def __call__(self, samples: Samples) -> list[float]:
        with closing(Connection(self._key, self._name, self._config)) as server:
            return _fetch_scores(server, _fetch_terms(server), samples.rows, samples.completions)

    def check(self, datasets: Sequence[Rows]) -> None:
        """Score one text, which tries the address, the token and the form of the answer."""
        try:
            with closing(Connection(self._key, self._name, self._config)) as server:
                terms = _fetch_terms(server)
                for rows in datasets:
                    self._require_columns(terms.columns, rows)
                _fetch_scores(server, terms, [datasets[0][0]], [_TRIAL_COMPLETION])
        except NoAnswer as error:
            raise UsageError(str(error)) from None

    def _require_columns(self, columns: list[str], rows: Rows) -> None:
        if "references" in columns:
            require_references(self._key, rows)
        if absent := set(columns) - {"references"} - rows.columns:
            raise UsageError(
                f"{self._key}: its server needs a column {min(absent)!r}, which {rows.key} lacks."
            )


def check_servers(configs: Sequence[RewardConfig], datasets: Sequence[Rows]) -> None:
    """Try each reward server on the run's rows. Planning skips this, as it needs no server."""
    names = entry_names("rewards", configs)
    for index, (name, config) in enumerate(zip(names, configs, strict=True)):
        if isinstance(config, UrlRewardConfig) and datasets:
            UrlReward(f"rewards.{index}", name, config).check(datasets)


def _fetch_terms(server: Connection) -> _Terms:
    answer = server.ask(HEALTH)
    if isinstance(answer, dict):
        limit, columns = answer.get("max_request_bytes"), answer.get("columns", [])
        optional = answer.get("optional_columns", [])
        are_names = all(
            isinstance(names, list) and all(isinstance(name, str) for name in names)
            for names in (columns, optional)
        )
        if are_names and (limit is None or (type(limit) is int and limit > 0)):
            return _Terms(limit, columns, optional)
    raise server.fault(
        f"got {server.sanitise(repr(answer))} from {HEALTH}. It should be an object, in which "
        "'max_request_bytes' is a positive integer and 'columns' a list of names, if it has them."
    )


def _fetch_scores(
    server: Connection, terms: _Terms, rows: Sequence[Row], completions: Sequence[str]
) -> list[float]:
    samples = [_encode_sample(*sample, terms) for sample in zip(rows, completions, strict=True)]
    limit, frame = terms.max_request_bytes, len(_OPENING + _CLOSING)
    for sample, completion in zip(samples, completions, strict=True):
        if limit and (size := len(sample) + frame) > limit:
            raise server.fault(
                f"cannot send the completion {completion!r:.80}: with its row it takes {size} "
                f"bytes, and the server takes {limit}. Raise the server's --max-request-size."
            )
    scores: list[float] = []
    for batch in _split_requests(samples, (limit or _USUAL_REQUEST_BYTES) - frame):
        answer = server.ask(SCORE, _OPENING + b",".join(batch) + _CLOSING)
        scores += _parse_scores(server, answer, completions[len(scores) : len(scores) + len(batch)])
    return scores


def _encode_sample(row: Row, completion: str, terms: _Terms) -> bytes:
    present = [name for name in terms.optional_columns if row.get(name) is not None]
    values = {
        name: references_of(row) if name == "references" else _as_json(row.get(name))
        for name in (*terms.columns, *present)
    }
    sample = {"prompt": row["prompt"], "completion": completion, "columns": values}
    return json.dumps(sample, separators=(",", ":"), default=str).encode()


def _as_json(value: Any) -> Any:
    """Return the value, or the text that a template makes of it if JSON would change it."""
    with suppress(TypeError, ValueError):
        if str(json.loads(json.dumps(value, allow_nan=False))) == str(value):
            return value
    return str(value)


def _split_requests(samples: list[bytes], room: int) -> Iterator[list[bytes]]:
    """Group the samples into runs that fit in `room` with commas between them."""
    batch: list[bytes] = []
    size = 0
    for sample in samples:
        if batch and size + len(sample) > room:
            yield batch
            batch, size = [], 0
        batch.append(sample)
        size += len(sample) + 1
    if batch:
        yield batch


def _parse_scores(server: Connection, answer: Any, completions: Sequence[str]) -> list[float]:
    scores = answer.get("scores") if isinstance(answer, dict) else None
    if not isinstance(scores, list):
        raise server.fault(
            f"returned {server.sanitise(repr(answer))}. It should return an object with a list "
            "of 'scores'."
        )
    if len(scores) != len(completions):
        raise server.fault(f"returned {len(scores)} scores for {len(completions)} samples.")
    for score, completion in zip(scores, completions, strict=True):
        if type(score) not in (int, float) or not abs(score) <= LARGEST_SCORE:
            raise server.fault(
                f"returned {server.sanitise(json.dumps(score))} for the completion "
                f"{completion!r:.80}. Scores must be finite numbers."
            )
    return list(map(float, scores))
