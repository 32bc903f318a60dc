"""Asking a reward server, with a time-out and retries. Messages go on from "The reward ..."."""

import json
import logging
import time
from functools import cache
from typing import Any, Self

import httpx2

from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.scoring.rewards.config import UrlRewardConfig
from onetrunk.scoring.rewards.protocol import TOKEN_VARIABLE, is_loopback

logger = logging.getLogger(__name__)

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


class Connection:
    def __init__(self, key: str, name: str, config: UrlRewardConfig, token: str | None) -> None:
        self._key = key
        self._name = name
        self._config = config
        self._token = token

    def __enter__(self) -> Self:
        config = self._config
        self._client = httpx2.Client(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            timeout=httpx2.Timeout(
                config.timeout, connect=min(config.timeout, _LONGEST_CONNECTING)
            ),
            verify=_tls_context(),
            # A proxy from the environment would reach its own loopback, and see the token.
            trust_env=not is_loopback(httpx2.URL(config.url).host),
        )
        return self

    def __exit__(self, *_error: object) -> None:
        self._client.close()

    def ask(self, route: str, body: bytes | None = None) -> Any:
        """The parsed answer to a GET, or with a body to a POST."""
        url, retries, pause = self._config.url + route, self._config.retries, _FIRST_PAUSE
        tries = 0
        while True:
            tries += 1
            try:
                return self._answer(url, body)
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

    def shown(self, said: Any) -> str:
        """What a server says may repeat the token, or hold codes that a terminal would obey."""
        text = said if isinstance(said, str) else repr(said)
        for spelling in (self._token, self._token.replace("/", r"\/")) if self._token else ():
            text = text.replace(spelling, "***")
        start = text[:_CHARACTERS_SHOWN]
        return " ".join("".join(c if c.isprintable() else " " for c in start).split())

    def _answer(self, url: str, body: bytes | None) -> Any:
        response, text = self._exchange(url, body)
        status = response.status_code
        if status == httpx2.codes.OK:
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise self.fault(
                    f"got an answer from {url} that is not JSON: {self.shown(text)!r}."
                ) from None
        said = self.shown(_detail(text)).rstrip(".")
        cause = f"status {status} ({said})" if said else f"status {status}"
        if response.is_server_error or status == httpx2.codes.TOO_MANY_REQUESTS:
            asked = response.headers.get("Retry-After", "")
            raise _Passing(cause, float(asked) if asked.isdecimal() else 0)
        raise self.fault(f"was refused by {url} with {cause}.{self._remedy(status)}")

    def _exchange(self, url: str, body: bytes | None) -> tuple[httpx2.Response, str]:
        """The client's time-out is for each read, so an answer that trickles needs a deadline."""
        late = _Passing(f"no answer within {self._config.timeout:g} s")
        deadline, content = time.monotonic() + self._config.timeout, bytearray()
        method, headers = ("POST", {"Content-Type": "application/json"}) if body else ("GET", {})
        try:
            with self._client.stream(method, url, content=body, headers=headers) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > _LARGEST_ANSWER:
                        raise self.fault(f"got an answer from {url} that is far too long.")
                    if time.monotonic() > deadline:
                        raise late
        except (httpx2.ReadTimeout, httpx2.WriteTimeout):
            raise late from None
        except httpx2.TransportError as error:
            raise _Passing(self.shown(str(error)).rstrip(".") or type(error).__name__) from None
        except httpx2.DecodingError:
            raise self.fault(f"got an answer from {url} that cannot be decompressed.") from None
        return response, content.decode(errors="replace")

    def _remedy(self, status: int) -> str:
        if status in (httpx2.codes.UNAUTHORIZED, httpx2.codes.FORBIDDEN):
            variable = self._config.token_env or TOKEN_VARIABLE
            return f" Put the server's token in the environment variable {variable}."
        if (
            status in (httpx2.codes.NOT_FOUND, httpx2.codes.METHOD_NOT_ALLOWED)
            or status // 100 == 3
        ):
            return f" {self._key}.url should be a reward server's own address, without a route."
        return ""


def _detail(text: str) -> Any:
    try:
        return json.loads(text)["detail"]
    except (ValueError, RecursionError, KeyError, TypeError):
        return text
