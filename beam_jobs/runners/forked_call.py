"""Calls a function in a forked process, while the launcher goes on with other work.

A thread would not do for a function that has to fork workers, because a fork must not meet the
launcher's busy threads. This needs Linux, as forked workers do.
"""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Generic, NoReturn, TypeVar

from beam_jobs.runners import beam_internals
from beam_jobs.runners.executors import ended_unexpectedly, picklable_error
from schemas.errors import JobError

_T = TypeVar("_T")
_PR_SET_PDEATHSIG = 1  # the option of `prctl` that names the signal to get when the parent ends


class ForkedCall(Generic[_T]):
    """Starts `function` in a process that ends with `close`, or when the launcher is killed."""

    def __init__(self, function: Callable[[], _T]) -> None:
        # The process is killed, and so cannot remove its temporary files itself.
        self._temporary = tempfile.TemporaryDirectory(prefix="shardmill-")
        self._pipe, theirs = Pipe(duplex=False)
        launcher = os.getpid()
        sys.stdout.flush()
        self._pid = os.fork()
        if not self._pid:
            _call_and_exit(function, theirs, launcher, self._temporary.name)
        theirs.close()

    def result(self) -> _T:
        """Waits for the function, and returns its result or raises its error."""
        try:
            reply: _T | BaseException = self._pipe.recv()
        except (EOFError, OSError):
            raise ended_unexpectedly(self._pid) from None
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def close(self) -> None:
        """Kills the process, and waits until it and the workers that it has forked are gone."""
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        with self._pipe:  # the workers have inherited the other end, which the last of them closes
            while os.read(self._pipe.fileno(), 1 << 16):
                pass
        self._temporary.cleanup()


def _call_and_exit(
    function: Callable[[], object], pipe: Connection, launcher: int, temporary: str
) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == launcher:  # it may have been killed before that call
            beam_internals.after_fork()
            # Looking for garbage among inherited objects would make the kernel copy their pages.
            gc.freeze()
            tempfile.tempdir = temporary
            pipe.send(_outcome_of(function))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _outcome_of(function: Callable[[], object]) -> object:
    try:
        return function()
    except Exception as error:
        if isinstance(error, JobError):  # its message is to be shown, and not that of its cause
            error.__cause__ = None
        return picklable_error(error)
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()  # a user's `preprocessing_fn` may have printed something
