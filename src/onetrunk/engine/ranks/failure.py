"""An error of one process, in the form in which the others learn of it."""

import json
from typing import NamedTuple, Self

from torch.distributed import Store

from onetrunk.core.errors import TrainingError, UsageError


class Failure(NamedTuple):
    rank: int
    kind: str
    message: str

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Self:
        if isinstance(error, SystemExit):
            return cls(rank, "exit", str(error.code if isinstance(error.code, int) else 1))
        if isinstance(error, KeyboardInterrupt):
            return cls(rank, "interrupt", "")
        if isinstance(error, UsageError | TrainingError):
            return cls(rank, "usage" if isinstance(error, UsageError) else "training", str(error))
        return cls(rank, "crash", f"Process {rank} failed with {type(error).__name__}: {error}")

    @classmethod
    def parsed(cls, stored: bytes) -> Self:
        return cls(*json.loads(stored))

    def post(self, store: Store, key: str) -> Self:
        """Returns the failure that came first."""
        return self.parsed(store.compare_set(key, "", json.dumps(self)))

    def as_error(self) -> BaseException:
        if self.kind == "exit":
            return SystemExit(int(self.message))
        if self.kind == "interrupt":
            return KeyboardInterrupt()
        return (UsageError if self.kind == "usage" else TrainingError)(self.message)


def failure_key(earlier_failures: int = 0) -> str:
    """A script may catch an error that all its processes had, and go on."""
    return f"failure/{earlier_failures}"
