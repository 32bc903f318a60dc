"""The command line. Nothing heavy is imported until a command runs."""

import logging
import os
import signal
import sys
import time
from collections.abc import Sequence

from onetrunk.core.errors import TrainingError, UsageError, harmless, is_echo
from onetrunk.core.versions import require_supported_versions

_ECHO_SECONDS = 4


def _report(error: Exception) -> None:
    """Print the error, waiting first in all but the process that should speak.

    A launcher ends all its processes when one exits, so the first to speak is the only one.
    """
    if is_echo(error) or os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_ECHO_SECONDS * (1 + is_echo(error)))
    print(f"error: {harmless(str(error))}", file=sys.stderr)


def _make_harmless(record: logging.LogRecord) -> bool:
    record.msg, record.args = harmless(record.getMessage()), None
    return True


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments and arguments[0].startswith("--local_rank="):  # the deepspeed launcher adds it
        del arguments[0]
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if logging.lastResort:  # it prints the warnings, which may quote the data
        logging.lastResort.addFilter(_make_harmless)
    # As peft imports it, it asks for an optional kernel, also in a run that quantises nothing.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        if arguments[:1] != ["doctor"]:  # it has its own way to say so
            require_supported_versions()
        from onetrunk.cli.app import run

        run(arguments)
    except (UsageError, TrainingError) as error:
        _report(error)
        sys.exit(1 if isinstance(error, TrainingError) else 2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
