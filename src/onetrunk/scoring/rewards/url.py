"""A reward that a server computes."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Row
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.scoring.rewards.config import RewardConfig, UrlRewardConfig, entry_names
from onetrunk.scoring.rewards.connection import Connection, NoAnswer
from onetrunk.scoring.rewards.protocol import HEALTH, SCORE, TOKEN_VARIABLE, check_token
from onetrunk.scoring.rewards.references import require_references
from onetrunk.scoring.rewards.samples import LARGEST_SCORE, Samples

_OPENING, _CLOSING = b'{"samples":[', b"]}"
_USUAL_REQUEST_BYTES = 2**20  # for a server that states no limit; many proxies allow as much
_TRIAL_COMPLETION = "a test"


class _Terms(NamedTuple):
    """What a server asks of requests."""

    max_request_bytes: int | None
    columns: list[str]


class UrlReward:
    """Holds no connection and no state, so any thread may call it and the server may restart."""

    runs_elsewhere = True

    def __init__(self, key: str, name: str, config: UrlRewardConfig) -> None:
        self._key = key
        self._name = name
        self._config = config

    def __call__(self, samples: Samples) -> list[float]:
        with self._connection() as server:
            return _scores(server, _terms(server), samples.rows, samples.completions)

    def check(self, datasets: Sequence[Rows]) -> None:
        """Scores one text, which tries the address, the token and the form of the answer."""
        try:
            with self._connection() as server:
                terms = _terms(server)
                for rows in datasets:
                    self._require_columns(terms.columns, rows)
                _scores(server, terms, [datasets[0][0]], [_TRIAL_COMPLETION])
        except NoAnswer as error:
            raise UsageError(str(error)) from None

    def _require_columns(self, columns: list[str], rows: Rows) -> None:
        if "references" in columns:
            require_references(self._key, rows)
        if absent := set(columns) - {"references"} - rows.columns:
            raise UsageError(
                f"{self._key}: its server needs a column {min(absent)!r}, which {rows.key} lacks."
            )

    def _connection(self) -> Connection:
        named = self._config.token_env
        variable = named or TOKEN_VARIABLE
        token = os.environ.get(variable)
        if named and not token:
            raise UsageError(f"{self._key}.token_env: {named} is not set. Put the token in it.")
        token = check_token(variable, token) if token else None
        return Connection(self._key, self._name, self._config, token)


def check_servers(configs: Sequence[RewardConfig], datasets: Sequence[Rows]) -> None:
    """For the rows that the rewards will read. Planning needs no server, so it is a step apart."""
    names = entry_names("rewards", configs)
    for index, (name, config) in enumerate(zip(names, configs, strict=True)):
        if isinstance(config, UrlRewardConfig) and datasets:
            UrlReward(f"rewards.{index}", name, config).check(datasets)


def _terms(server: Connection) -> _Terms:
    answer = server.ask(HEALTH)
    if isinstance(answer, dict):
        limit, columns = answer.get("max_request_bytes"), answer.get("columns", [])
        are_names = isinstance(columns, list) and all(isinstance(name, str) for name in columns)
        if are_names and (limit is None or (type(limit) is int and limit > 0)):
            return _Terms(limit, columns)
    raise server.fault(
        f"got {server.shown(repr(answer))} from {HEALTH}. It should be an object, in which "
        "'max_request_bytes' is a positive integer and 'columns' a list of names, if it has them."
    )


def _scores(
    server: Connection, terms: _Terms, rows: Sequence[Row], completions: Sequence[str]
) -> list[float]:
    samples = [_encoded(*sample, terms.columns) for sample in zip(rows, completions, strict=True)]
    limit, frame = terms.max_request_bytes, len(_OPENING + _CLOSING)
    for sample, completion in zip(samples, completions, strict=True):
        if limit and (size := len(sample) + frame) > limit:
            raise server.fault(
                f"cannot send the completion {completion!r:.80}: with its row it takes {size} "
                f"bytes, and the server takes {limit}. Raise the server's --max-request-size."
            )
    scores: list[float] = []
    for batch in _batches(samples, (limit or _USUAL_REQUEST_BYTES) - frame):
        answer = server.ask(SCORE, _OPENING + b",".join(batch) + _CLOSING)
        scores += _numbers(server, answer, completions[len(scores) : len(scores) + len(batch)])
    return scores


def _encoded(row: Row, completion: str, columns: list[str]) -> bytes:
    values = {
        name: references_of(row) if name == "references" else _as_json(row.get(name))
        for name in columns
    }
    sample = {"prompt": row["prompt"], "completion": completion, "columns": values}
    return json.dumps(sample, separators=(",", ":"), default=str).encode()


def _as_json(value: Any) -> Any:
    """A value that JSON would change goes as the text that a template makes of it."""
    with suppress(TypeError, ValueError):
        if str(json.loads(json.dumps(value, allow_nan=False))) == str(value):
            return value
    return str(value)


def _batches(samples: list[bytes], room: int) -> Iterator[list[bytes]]:
    """Runs of samples that fit in `room` with commas between them."""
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


def _numbers(server: Connection, answer: Any, completions: Sequence[str]) -> list[float]:
    scores = answer.get("scores") if isinstance(answer, dict) else None
    if not isinstance(scores, list):
        raise server.fault(
            f"returned {server.shown(repr(answer))}. It should return an object with a list "
            "of 'scores'."
        )
    if len(scores) != len(completions):
        raise server.fault(f"returned {len(scores)} scores for {len(completions)} samples.")
    for score, completion in zip(scores, completions, strict=True):
        if type(score) not in (int, float) or not abs(score) <= LARGEST_SCORE:
            raise server.fault(
                f"returned {server.shown(json.dumps(score))} for the completion "
                f"{completion!r:.80}. Scores must be finite numbers."
            )
    return list(map(float, scores))
