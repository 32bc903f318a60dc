"""A reward that a reward server computes, and the check of a run's servers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Row
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.scoring.rewards.config import JudgeConfig, UrlRewardConfig, entry_names
from onetrunk.scoring.rewards.connection import Connection, NoAnswer
from onetrunk.scoring.rewards.judge import Judge
from onetrunk.scoring.rewards.protocol import HEALTH, SCORE
from onetrunk.scoring.rewards.samples import LARGEST_SCORE, Samples, require_references

_OPENING, _CLOSING = b'{"samples":[', b"]}"
_USUAL_REQUEST_BYTES = 2**20  # for a server that states no limit; many proxies allow as much
_TRIAL_COMPLETION = "a test"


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
        with closing(Connection(self._key, self._name, self._config)) as server:
            terms = _fetch_terms(server)
            for rows in datasets:
                self._require_columns(terms.columns, rows)
            _fetch_scores(server, terms, [datasets[0][0]], [_TRIAL_COMPLETION])

    def _require_columns(self, columns: list[str], rows: Rows) -> None:
        if "references" in columns:
            require_references(self._key, rows)
        if absent := set(columns) - {"references"} - rows.columns:
            raise UsageError(
                f"{self._key}: its server needs a column {min(absent)!r}, which {rows.key} lacks."
            )


def check_servers(configs: Sequence[Any], datasets: Sequence[Rows], key: str = "rewards") -> None:
    """Try each server and judge on the run's rows. Planning skips this, as it needs neither."""
    entries = zip(entry_names(key, configs), configs, strict=True) if datasets else ()
    try:
        for index, (name, config) in enumerate(entries):
            if isinstance(config, UrlRewardConfig):
                UrlReward(f"{key}.{index}", name, config).check(datasets)
            elif isinstance(config, JudgeConfig):
                Judge(f"{key}.{index}", name, config, []).check(datasets[0][0], _TRIAL_COMPLETION)
    except NoAnswer as error:
        raise UsageError(str(error)) from None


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
