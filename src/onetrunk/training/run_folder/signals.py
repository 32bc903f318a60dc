"""SIGINT, SIGTERM and SIGHUP as a request to stop, at a moment when the run can be saved."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch

from onetrunk.core.coroutines import call_interruptibly, obey_stop
from onetrunk.engine import ranks
from onetrunk.engine.ranks.launch import stop_signals
from onetrunk.training.base import Training

# Launchers pass a signal on, so that one press of Ctrl-C can arrive twice.
_ECHO_SECONDS = 1.0
_SECONDS_TO_CLEAN_UP = 2.0  # for an interrupted reward, before it is interrupted again

_replaced: dict[int, Any] = {}  # the handlers from before the run
_forking = threading.local()


class StopRequest:
    def __init__(self) -> None:
        self._signal: int | None = None
        self._since = 0.0

    def obey(self) -> None:
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signal is not None:
            raise SystemExit(128 + self._signal)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record the signals during the block, which only the main thread can do."""
        listens = threading.current_thread() is threading.main_thread() and not _replaced
        _install_fork_hooks()
        try:
            for number in stop_signals() if listens else ():
                _replaced[number] = signal.signal(number, self._note) or signal.SIG_DFL
            with self._insisting():
                yield
        finally:
            if listens:
                _restore_handlers()
        ranks.on_every_rank(self.obey)

    @contextmanager
    def interrupting(self, training: Training) -> Iterator[None]:
        """Obey a stop before any forward pass outside an update, as pre-emption will not wait."""

        def before_pass(*_: object) -> None:
            # Several processes cannot leave a backward pass together.
            if training.is_between_steps and (ranks.world.is_alone or not torch.is_grad_enabled()):
                self.obey()

        with training.runner.network.register_forward_pre_hook(before_pass, prepend=True):
            yield

    @contextmanager
    def _insisting(self) -> Iterator[None]:
        """Keep interrupting a reward, which may catch the stop or wait for its workers."""
        done, thread = threading.Event(), threading.get_ident()

        def insist() -> None:
            while not done.wait(_SECONDS_TO_CLEAN_UP):
                if self._signal and _is_in_reward(sys._current_frames()[thread]):
                    signal.pthread_kill(thread, signal.SIGTERM)

        token = obey_stop.set(self.obey)
        (insister := threading.Thread(target=insist, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            insister.join()
            obey_stop.reset(token)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._signal is None:
            self._signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt  # the user will not wait for the update
        if _is_in_reward(frame):
            self.obey()


def _is_in_reward(frame: FrameType | None) -> bool:
    # The stack tells, since the handler's own exception could leave a flag set.
    return any(caller.f_code is call_interruptibly.__code__ for caller, _ in walk_stack(frame))


def _restore_handlers() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    _restore_handlers()
    _after_fork()


@cache  # Python has no way to take them back, and without a run they do nothing
def _install_fork_hooks() -> None:
    """Give forked children the original handlers, since rewards end workers with SIGTERM."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child
        )
