"""A command as a whole process: its signals, a closed pipe, and its end."""

import atexit
import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn


class _Signalled(KeyboardInterrupt):
    pass


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    def interrupt(number: int, _: Any) -> None:
        raise _Signalled(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        status = command()
        sys.stdout.flush()
    except _Signalled as stop:
        print("shardmill: interrupted. The same command continues the work.", file=sys.stderr)
        status = 128 + stop.args[0]
    except BrokenPipeError:  # as in `shardmill head PATH | head -1`
        status = 128 + signal.SIGPIPE
    atexit._run_exitfuncs()  # Beam stops a job server that it started in one of these
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    # Taking TensorFlow apart in good order costs a second, and leaves nothing to gain.
    os._exit(status)
