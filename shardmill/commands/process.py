"""Runs a command as a whole process, and handles signals, a closed pipe and the exit."""

import atexit
import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from shardmill.storage import retries

_RAISE_AGAIN_SECONDS = 0.01

_interruption_message = "Nothing was committed. The same command continues the work."
_ignores_interrupts = False


def say_if_interrupted(message: str) -> None:
    """Sets the message that is printed if Ctrl-C or SIGTERM ends the command from now on."""
    global _interruption_message
    _interruption_message = message


def ignore_interrupts() -> None:
    """Ignores Ctrl-C and SIGTERM from now on, so that the command's last short steps finish."""
    global _ignores_interrupts
    _ignores_interrupts = True


class _Signalled(KeyboardInterrupt):
    """Ctrl-C or SIGTERM has arrived. The only argument is the signal's number."""

    pass


class _Interrupts:
    """A context manager that ends its block with `_Signalled` after Ctrl-C or SIGTERM.

    Python raises the exception in whatever code is running, and some code loses it. A finalizer
    drops exceptions, and TensorFlow's tracing drops them or raises another in their place. A timer
    therefore raises the exception again and again until the block has ended.
    """

    def __init__(self) -> None:
        self._signal_number = 0

    def __enter__(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        number, self._signal_number = self._signal_number, 0
        if number:
            signal.setitimer(signal.ITIMER_REAL, 0)
        if number and error:
            raise _Signalled(number)

    def _interrupt(self, number: int, _: Any) -> None:
        if _ignores_interrupts:
            return
        self._signal_number = number
        retries.give_up()  # clearing up must not wait for a store that is down
        sys.unraisablehook = lambda dropped: None
        signal.signal(signal.SIGALRM, self._raise_again)
        signal.setitimer(signal.ITIMER_REAL, _RAISE_AGAIN_SECONDS, _RAISE_AGAIN_SECONDS)
        raise _Signalled(number)

    def _raise_again(self, *_: Any) -> None:
        """Raises `_Signalled` on each tick of the timer, unless an exception is being handled."""
        is_cleaning_up = sys.exc_info()[1] is not None
        if self._signal_number and not is_cleaning_up and not _ignores_interrupts:
            raise _Signalled(self._signal_number)


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """Calls `command`, and ends the process with the exit status that the command returns.

    After Ctrl-C, SIGTERM or a closed pipe, the status is 128 plus the signal's number.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _Interrupts():
            status = command()
            sys.stdout.flush()
    except _Signalled as stop:
        print(f"shardmill: interrupted. {_interruption_message}", file=sys.stderr)
        status = 128 + stop.args[0]
    except BrokenPipeError:  # as in `shardmill head PATH | head -1`
        status = 128 + signal.SIGPIPE
    # The command has ended, so a late signal must not change its exit status.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(status))
    # If Beam has started a job server, it stops that server in an exit handler.
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    # A normal exit would spend a second on shutting TensorFlow down, for no gain.
    os._exit(status)
