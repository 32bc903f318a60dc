"""Asking a reward server or a judge over HTTP, with a token, a time-out and retries."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, TypeVar

import httpx2

from onetrunk.core.addresses import is_loopback
from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.scoring.rewards.config import ServerConfig
from onetrunk.scoring.rewards.protocol import check_token

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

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


def start_in_background(work: Callable[[], Result]) -> Future[Result]:
    """Start the work in a daemon thread, so that a silent server cannot keep the process alive."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()  # a thread cannot be cancelled

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Connection:
    """An HTTP client for one server. Several threads may ask at once."""

    def __init__(self, key: str, name: str, config: ServerConfig) -> None:
        self._key, self._config = key, config
        self._subject = f"The {'reward' if key.startswith('rewards') else 'metric'} {name!r}"
        self._address: str = getattr(config, config.address_key)
        self._variable = config.token_env or config.token_variable
        token = os.environ.get(self._variable)
        if config.token_env and not token:
            raise UsageError(f"{key}.token_env: {self._variable} is not set. Put the token in it.")
        self._token = check_token(self._variable, token) if token else None
        connecting = min(config.timeout, _LONGEST_CONNECTING)
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            timeout=httpx2.Timeout(config.timeout, connect=connecting),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            verify=_tls_context(),
            # A proxy from the environment would reach its own loopback, and see the token.
            trust_env=not is_loopback(httpx2.URL(self._address).host),
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, route: str, body: bytes | None = None) -> Any:
        """Send a GET, or with a body a POST, retrying passing failures, and parse the answer."""
        url, retries, pause = self._address + route, self._config.retries, _FIRST_PAUSE
        tries = 0
        while True:
            tries += 1
            try:
                return self._ask_once(url, body)
            except _Passing as failure:
                cause, pause = str(failure), min(max(pause, failure.asked_pause), _LONGEST_PAUSE)
            if tries > retries or self._client.is_closed:
                raise NoAnswer(
                    f"{self._subject} gave up on {url} after {tries} "
                    f"{'tries' if retries else 'try'}: {cause}. Check the server and "
                    f"{self._key}.{self._config.address_key}, or raise {self._key}.timeout or "
                    f"{self._key}.retries."
                )
            logger.warning(
                f"{self._subject} failed at {url}: {cause}. "
                f"Retry {tries} of {retries} in {pause:g} s."
            )
            time.sleep(pause)
            pause *= 2

    def fault(self, what: str) -> UsageError:
        return UsageError(f"{self._subject} {what}")

    def sanitise(self, said: Any, keep_end: bool = False) -> str:
        """Shorten what a server said, and remove the token and any terminal codes from it."""
        text = said if isinstance(said, str) else repr(said)
        for spelling in (self._token, self._token.replace("/", r"\/")) if self._token else ():
            text = text.replace(spelling, "***")
        part = text[-_CHARACTERS_SHOWN:] if keep_end else text[:_CHARACTERS_SHOWN]
        return " ".join("".join(c if c.isprintable() else " " for c in part).split())

    def _ask_once(self, url: str, body: bytes | None) -> Any:
        timeout = self._config.timeout
        try:  # the client itself times each read, and not the whole answer
            response, text = start_in_background(partial(self._exchange, url, body)).result(timeout)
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
            return f" {self._key}.{self._config.address_key} should be {self._config.address_hint}."
        return ""


def _detail(text: str) -> Any:
    try:
        answer = json.loads(text)
        return answer["detail"] if "detail" in answer else answer["error"]["message"]
    except (ValueError, RecursionError, KeyError, TypeError):
        return text
