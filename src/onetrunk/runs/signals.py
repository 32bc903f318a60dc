"""SIGINT and SIGTERM as a request to stop, at a moment when the run can be saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from onetrunk.training.base import Training

# Launchers pass a signal on, so that one press of Ctrl-C can arrive twice.
_ECHO_SECONDS = 1.0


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
    def heard(self) -> Iterator[None]:
        """Only the main thread gets signals."""
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    earlier = signal.signal(number, self._note)
                    handlers.callback(signal.signal, number, earlier or signal.SIG_DFL)
            yield
        self.obey()

    @contextmanager
    def interrupting(self, training: Training) -> Iterator[None]:
        """Before any pass of the model, unless an update is under way. A pre-empted machine does
        not wait for sampling or an evaluation to end."""

        def before_pass(*_: object) -> None:
            if training.is_between_steps:
                self.obey()

        with training.trainee.network.register_forward_pre_hook(before_pass):
            yield

    def _note(self, number: int, _frame: object) -> None:
        if self._signal is None:
            self._signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > _ECHO_SECONDS:
            raise KeyboardInterrupt  # as for a reward function that hangs
