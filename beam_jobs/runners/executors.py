"""Runs bundles on one machine, in threads or in worker processes.

Beam has parallel modes of its own, but they listen on every network interface, and their worker
processes each import TensorFlow anew and outlive a killed launcher. The executors here open no
socket, and their processes can be forked after the imports are done.
"""

import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from beam_jobs.runners import beam_internals, process_settings
from beam_jobs.runners.beam_internals import Harness
from beam_jobs.runners.bundles import Bundle, BundleResult
from schemas.errors import JobError
from shardmill import storage
from shardmill.storage import retries
from transforms.io import s3_options

_SPAWNED_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from beam_jobs.runners.executors import serve; "
    "serve(int(sys.argv[1]), int(sys.argv[2]))"
)


class ThreadExecutor:
    """Runs up to `count` bundles at once, each in the thread from which Beam hands it over."""

    def __init__(self, count: int) -> None:
        self.bundles_per_stage = count
        self._harnesses = [Harness() for _ in range(count)]
        self._idle: queue.LifoQueue[Harness] = queue.LifoQueue()
        for harness in self._harnesses:
            self._idle.put(harness)

    def run(self, bundle: Bundle) -> BundleResult:
        harness = self._idle.get()
        try:
            return harness.run(bundle)
        finally:
            self._idle.put(harness)

    def halt(self) -> None:
        for harness in self._harnesses:
            harness.halt()

    def close(self) -> None:
        for harness in self._harnesses:
            harness.close()


class ProcessExecutor:
    """Runs bundles in worker processes, which end when the launcher ends, even if it is killed.

    Args:
        count: The number of processes.
        start: How the processes are started, which is `fork` or `spawn`.
        options: Beam's options, from which the workers take their settings for S3.
    """

    def __init__(self, count: int, start: str, options: Mapping[str, Any]) -> None:
        # Beam divides a stage's tasks in advance. More bundles than processes even out the load.
        self.bundles_per_stage = 4 * count + 24
        # Workers are killed, and so cannot remove their temporary files themselves.
        self._temporary = tempfile.TemporaryDirectory(prefix="shardmill-")
        self._lifeline = os.pipe()
        self._workers: list[_WorkerProcess] = []
        self._idle: queue.SimpleQueue[_WorkerProcess] = queue.SimpleQueue()
        try:
            for _ in range(count):
                self._workers.append(_WorkerProcess(start, *self._lifeline))
                self._workers[-1].pipe.send((options, self._temporary.name))
                self._idle.put(self._workers[-1])
        except BaseException:
            self.close()
            raise

    def run(self, bundle: Bundle) -> BundleResult:
        worker = self._idle.get()
        try:
            worker.pipe.send(bundle)
            reply: BundleResult | BaseException | str = worker.pipe.recv()
            while isinstance(reply, str):
                retries.tell(reply)
                reply = worker.pipe.recv()
        except (EOFError, OSError):
            raise ended_unexpectedly(worker.pid) from None
        finally:
            self._idle.put(worker)
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def halt(self) -> None:
        for worker in self._workers:
            worker.kill()

    def close(self) -> None:
        self.halt()  # freeing a worker's memory takes a while, so they all do it at once
        for worker in self._workers:
            worker.end()
        for end in self._lifeline:
            os.close(end)
        self._temporary.cleanup()


def ended_unexpectedly(pid: int) -> JobError:
    """Returns the error for a process that is gone without an answer."""
    return JobError(
        f"the worker process {pid} ended unexpectedly, perhaps for lack of memory. "
        "The same command continues the work; try fewer --workers."
    )


class _WorkerProcess:
    """Starts a worker process, and holds the launcher's end of the pipe to it.

    `lifeline` and `held_end` are the reading and the writing end of a pipe that is never written
    to. Only the launcher keeps `held_end` open, so a read of `lifeline` returns when it is gone.
    """

    def __init__(self, start: str, lifeline: int, held_end: int) -> None:
        self.pipe, theirs = Pipe()
        self._spawned = None
        self._is_killed = False
        if start == "spawn":
            ends = (theirs.fileno(), lifeline)
            command = [sys.executable, "-P", "-c", _SPAWNED_PROGRAM, *map(str, ends), *sys.path]
            self._spawned = subprocess.Popen(command, pass_fds=ends, stdin=subprocess.DEVNULL)
            self.pid = self._spawned.pid
        else:
            sys.stdout.flush()
            self.pid = os.fork()
            if not self.pid:
                os.close(held_end)
                serve(theirs.fileno(), lifeline)
        theirs.close()

    def kill(self) -> None:
        if not self._is_killed:  # after `end`, the id may be another process's
            self._is_killed = True
            os.kill(self.pid, signal.SIGKILL)

    def end(self) -> None:
        self.kill()
        if self._spawned:
            self._spawned.wait()
        else:
            os.waitpid(self.pid, 0)


# The rest of this module runs in the worker process.


def serve(pipe: int, lifeline: int) -> NoReturn:
    """Runs the bundles that the launcher sends, and exits when the launcher is gone.

    Args:
        pipe: The file descriptor through which bundles arrive, and results and notices go back.
        lifeline: A file descriptor that reaches its end when the launcher ends, however it ends.
    """
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_end_with_launcher, args=[lifeline], daemon=True).start()
        beam_internals.after_fork()
        process_settings.own_the_process()
        # Looking for garbage among the inherited objects would make the kernel copy their pages.
        gc.freeze()
        launcher = Connection(pipe)
        options, tempfile.tempdir = launcher.recv()
        with s3_options.configured(options):
            _run_bundles(launcher)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _run_bundles(launcher: Connection) -> None:
    harness = beam_internals.Harness()
    sending = threading.Lock()  # any thread of a task may have a notice

    def send(reply: BundleResult | BaseException | str) -> None:
        with sending:
            launcher.send(reply)

    with retries.waiting(notice=send):
        while True:
            bundle = launcher.recv()
            try:
                result = harness.run(bundle)
            except Exception as error:
                send(picklable_error(error))
            else:
                send(result)


def picklable_error(error: BaseException) -> BaseException:
    """Returns a copy of a worker's error that can be sent to the launcher, with its traceback.

    If an I/O error caused the error, the copy is of that cause. An error that cannot be pickled
    becomes a `RuntimeError` with the same text.
    """
    trace = "In a worker process:\n" + "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(storage.io_error_behind(error) or error))
    except Exception:
        error = RuntimeError(str(error))
    error.add_note(trace)
    return error
