"""A command as a whole process: its signals, a closed pipe, and its end."""

import atexit
import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_RAISE_AGAIN_SECONDS = 0.01

_interruption_message = "Nothing was committed. The same command continues the work."
_ignores_interrupts = False


def say_if_interrupted(message: str) -> None:
    """Sets what the user is told if Ctrl-C or SIGTERM ends the command from now on."""
    global _interruption_message
    _interruption_message = message


def ignore_interrupts() -> None:
    """Lets the command take its last, short steps and exit 0, whatever signal comes."""
    global _ignores_interrupts
    _ignores_interrupts = True


class _Signalled(KeyboardInterrupt):
    pass


class _Interrupts:
    """Ends the block with `_Signalled` after Ctrl-C or SIGTERM.

    The exception comes up in whatever code is running. A finalizer drops it, and TensorFlow's
    tracing drops it or raises another in its place. So a timer raises it again until it arrives.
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
        sys.unraisablehook = lambda dropped: None
        signal.signal(signal.SIGALRM, self._raise_again)
        signal.setitimer(signal.ITIMER_REAL, _RAISE_AGAIN_SECONDS, _RAISE_AGAIN_SECONDS)
        raise _Signalled(number)

    def _raise_again(self, *_: Any) -> None:
        is_cleaning_up = sys.exc_info()[1] is not None
        if self._signal_number and not is_cleaning_up and not _ignores_interrupts:
            raise _Signalled(self._signal_number)


def run_and_exit(command: Callable[[], int]) -> NoReturn:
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
    for number in (signal.SIGINT, signal.SIGTERM):  # the outcome stands, whatever comes now
        signal.signal(number, lambda *_: os._exit(status))
    atexit._run_exitfuncs()  # Beam stops a job server that it started in one of these
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    # Taking TensorFlow apart in good order costs a second, and leaves nothing to gain.
    os._exit(status)
