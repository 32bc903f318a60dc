"""Tools, TRL's environments and text environments, behind one interface."""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import get_json_schema

from onetrunk.core.coroutines import call_interruptibly, run_coroutine
from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.ops.randomness import Stream, seeded_globals
from onetrunk.core.types import Row
from onetrunk.core.user_code import import_object, instantiate, keywords_of
from onetrunk.data.columns.table import Rows
from onetrunk.sampling.episodes.config import EnvironmentConfig
from onetrunk.sampling.episodes.worker import Outcome, Worker, finish

_NO_TOOLS = ("reset", "get_reward")  # of the public methods of TRL's environments
_SECONDS_TO_CLOSE = 10


class Broken(Exception):
    """An environment has failed or hangs, through no fault that the policy should learn from."""


class Step(NamedTuple):
    observation: str
    reward: float
    terminated: bool
    truncated: bool


class Environment:
    """One instance with its thread. It serves one episode at a time."""

    def __init__(self, kind: "Kind") -> None:
        self.kind = kind
        self.instance: Any = None
        self._is_hung = False
        self._worker = Worker()
        self._timeout = kind.config.timeout
        if kind.make is not None:
            self.instance = self._wait_for("the factory", self._worker.start(kind.make))

    def start_reset(self, row: Row, seed: int) -> Future[Outcome]:
        """Begin an episode. A sync `reset` ends before this returns, under seeded generators."""
        if self.instance is None:
            return self._worker.start(lambda: None)
        reset = self.instance.reset
        named, takes_all = keywords_of(reset)
        takes_seed = "seed" in named or (takes_all and hasattr(self.instance, "step"))
        given = {k: v for k, v in deepcopy(row).items() if takes_all or k in named}
        if isinstance(self.kind.config.factory, dict):
            given.pop("environment", None)  # it has chosen the factory
        with seeded_globals(seed, Stream.ENVIRONMENTS):
            started = self._worker.start(
                partial(reset, **({"seed": seed} if takes_seed else {}) | given)
            )
            call_interruptibly(partial(wait, [started], self._timeout))
        if not started.done():
            raise self._hang("reset")
        return started

    async def finish_reset(self, started: Future[Outcome]) -> str | None:
        """Return the first observation."""
        returned = await self._finish("reset", started)
        if self.kind.is_text and not _is_pair(returned):
            raise Broken(f"reset returned {returned!r:.80}, not an observation and its info")
        if self.kind.is_text:
            return _join_suffix(*returned)
        return None if returned is None else str(returned)

    async def call_tool(self, name: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """Return a call's result as text, and whether that is an error."""
        if name not in self.kind.tool_names:
            return describe_error(f"There is no tool {name}."), True
        tool = self.kind.functions.get(name) or getattr(self.instance, name)
        outcome = await finish(
            self._worker.start(partial(tool, **deepcopy(arguments))), self._timeout
        )
        if outcome is None:
            raise self._hang(name)
        if outcome.error is not None:
            return describe_error(str(outcome.error) or type(outcome.error).__name__), True
        return str(outcome.value), False

    async def step(self, text: str) -> Step:
        returned = await self._finish("step", self._worker.start(partial(self.instance.step, text)))
        if not (isinstance(returned, tuple | list) and len(returned) == 5):
            raise Broken(
                f"step returned {returned!r:.80}, not observation, reward, terminated, truncated "
                "and info"
            )
        observation, reward, terminated, truncated, info = returned
        said = _join_suffix(observation, None if terminated or truncated else info)
        return Step(said, _as_reward("step", reward), bool(terminated), bool(truncated))

    async def get_reward(self) -> float | None:
        if not self.kind.has_get_reward:
            return None
        reward = await self._finish("get_reward", self._worker.start(self.instance.get_reward))
        return None if reward is None else _as_reward("get_reward", reward)

    def returns_pairs(self, row: Row) -> bool:
        """Tell a text environment from one of TRL's that has a tool named `step`."""
        return _is_pair(self._wait_for("reset", self.start_reset(row, 0)))

    def start_closing(self) -> Future[Outcome | None] | None:
        """Close a text environment. In one of TRL's, a method of that name is a tool."""
        if self._is_hung or not (self.kind.is_text and hasattr(self.instance, "close")):
            return None
        return run_coroutine(
            finish(self._worker.start(self.instance.close), self._timeout), "sampling"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # it stays in its process

    def _wait_for(self, name: str, started: Future[Outcome]) -> Any:
        return call_interruptibly(run_coroutine(self._finish(name, started), "sampling").result)

    async def _finish(self, name: str, started: Future[Outcome]) -> Any:
        if (outcome := await finish(started, self._timeout)) is None:
            raise self._hang(name)
        if isinstance(error := outcome.error, UsageError):
            raise error
        if error is not None:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            raise Broken(f"{name} raised {type(error).__name__}: {error!s:.300} ({place})")
        return outcome.value

    def _hang(self, name: str) -> Broken:
        self._is_hung = True
        return Broken(f"{name} took more than {self._timeout:g} s, which is environment.timeout")


class Kind:
    """What one factory makes, and the pool of its instances."""

    def __init__(self, key: str, factory: Any, config: EnvironmentConfig, row: Row) -> None:
        """Make one instance, which shows the tools. `row` is one that it may be reset with."""
        self.config = config
        self._idle: list[Environment] = []
        self._lent: set[Environment] = set()
        self.make = factory and partial(
            instantiate, "environment", _resolve(key, factory), config.args
        )
        tools = [_resolve(f"environment.tools.{at}", tool) for at, tool in enumerate(config.tools)]
        self.functions = {getattr(tool, "__name__", ""): tool for tool in tools}
        try:
            self.give_back(first := self.borrow())
            if factory and not callable(getattr(first.instance, "reset", None)):
                raise Broken(f"a {type(first.instance).__name__} has no method reset")
            self.is_text = hasattr(first.instance, "step") and first.returns_pairs(row)
        except Broken as error:
            raise UsageError(f"{key}: {error}.") from None
        self.has_get_reward = hasattr(first.instance, "get_reward") and not self.is_text
        if factory and not self.is_text:
            tools += _list_public_methods(first.instance)
            if not tools:
                raise UsageError(f"{key}: it has neither `step` nor a method to be a tool.")
        self.schemas = list(map(_describe_tool, tools))
        self.tool_names = [schema["function"]["name"] for schema in self.schemas]
        if twice := [name for name in self.tool_names if self.tool_names.count(name) > 1]:
            raise UsageError(f"environment: two tools have the name {twice[0]!r}. Rename one.")

    def borrow(self) -> Environment:
        self._lent.add(environment := self._idle.pop() if self._idle else Environment(self))
        return environment

    def give_back(self, environment: Environment, is_broken: bool = False) -> None:
        self._lent.discard(environment)
        if is_broken:
            environment.start_closing()
        else:
            self._idle.append(environment)

    def close(self) -> None:
        every, self._idle, self._lent = [*self._idle, *self._lent], [], set()
        wait([*filter(None, map(Environment.start_closing, every))], _SECONDS_TO_CLOSE)


class Environments:
    """All the kinds of a run, among which each row has one."""

    def __init__(self, config: EnvironmentConfig, datasets: Sequence[Rows]) -> None:
        self.config = config
        self.are_read = False  # by a reward, so that an instance stays with its episode until then
        self._kinds: dict[str, Kind] = {}
        for rows in datasets:
            for index, row in enumerate(rows if isinstance(config.factory, dict) else rows[:1]):
                name = self._name_kind(row)
                if name not in config.factories:
                    raise UsageError(
                        f"{rows.place(index)}: its column 'environment' is {name!r}. "
                        f"{suggest(name, config.factories)}"
                    )
                if name not in self._kinds:
                    key = "environment.factory" + (f".{name}" if name else "")
                    self._kinds[name] = Kind(key, config.factories[name], config, row)

    @property
    def kinds(self) -> list[Kind]:
        return list(self._kinds.values())

    @property
    def give_rewards(self) -> bool:
        return any(kind.is_text or kind.has_get_reward for kind in self.kinds)

    def get_kind(self, row: Row) -> Kind:
        if (name := self._name_kind(row)) not in self._kinds:
            raise UsageError(f"no row of the run's data has the environment {name!r}.")
        return self._kinds[name]

    def close(self) -> None:
        for kind in self.kinds:
            kind.close()

    def _name_kind(self, row: Row) -> str:
        return str(row.get("environment")) if isinstance(self.config.factory, dict) else ""


def describe_error(message: str) -> str:
    """Write an error for the model to read, in TRL's form."""
    return str({"error": message})


def _resolve(key: str, code: Any) -> Callable[..., Any]:
    return import_object(key, code) if isinstance(code, str) else code


def _list_public_methods(instance: Any) -> list[Callable[..., Any]]:
    """List them from the class, as TRL does, so that no property runs."""
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
    return [getattr(instance, name) for name in names if name[0] != "_" and name not in _NO_TOOLS]


def _describe_tool(tool: Callable[..., Any]) -> Row:
    try:
        return get_json_schema(tool)
    except Exception as error:  # it has several types for a docstring that it cannot read
        raise UsageError(
            f"environment: the tool {getattr(tool, '__name__', tool)!r} should be a function with "
            f"type hints, and a docstring that describes each argument under 'Args:'. {error}"
        ) from None


def _join_suffix(observation: Any, info: Any) -> str:
    """GEM keeps part of an observation, such as a game's board, in the info's `suffix`."""
    said = "" if observation is None else str(observation)
    suffix = info.get("suffix") if isinstance(info, Mapping) else None
    return f"{said}\n{suffix}" if isinstance(suffix, str) and suffix not in said else said


def _is_pair(returned: Any) -> bool:
    return isinstance(returned, tuple) and len(returned) == 2


def _as_reward(name: str, given: Any) -> float:
    try:
        if not isinstance(given, str) and math.isfinite(reward := float(given)):
            return reward
    except (TypeError, ValueError):
        pass
    raise Broken(f"{name} gave the reward {given!r:.80}, which is no finite number")
