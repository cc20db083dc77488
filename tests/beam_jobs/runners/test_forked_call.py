import contextlib
import errno
import os
import signal
import tempfile
import time
from multiprocessing import Pipe

import psutil
import pytest

from beam_jobs.runners.forked_call import ForkedCall
from schemas.errors import JobError, UsageError


def result_of(function):
    with contextlib.closing(ForkedCall(function)) as call:
        return call.result()


def test_the_function_runs_in_another_process_and_leaves_no_temporary_files():
    parent, folder = result_of(lambda: (os.getppid(), tempfile.mkdtemp()))
    assert parent == os.getpid()
    assert not os.path.exists(folder)


def test_our_own_error_keeps_its_class_and_message():
    def fail():
        raise UsageError("preprocessing_fn fails") from FileNotFoundError("table.csv")

    with pytest.raises(UsageError) as raised:
        result_of(fail)
    assert str(raised.value) == "preprocessing_fn fails"


def test_a_wrapped_error_of_the_disk_is_raised_as_itself():
    def fail():
        raise RuntimeError("a step failed") from OSError(errno.ENOSPC, "No space left")

    with pytest.raises(OSError) as raised:
        result_of(fail)
    assert raised.value.errno == errno.ENOSPC


def test_a_killed_process_is_reported():
    with pytest.raises(JobError, match="ended unexpectedly"):
        result_of(lambda: os.kill(os.getpid(), signal.SIGKILL))


def test_closing_waits_for_the_workers_of_the_process(tmp_path):
    ours, theirs = Pipe()

    def fork_a_worker():
        if not os.fork():
            theirs.send("started")
            time.sleep(0.2)
            (tmp_path / "last words").touch()
            os._exit(0)
        signal.pause()

    with contextlib.closing(ForkedCall(fork_a_worker)):
        ours.recv()
    assert (tmp_path / "last words").exists()


def test_the_process_ends_when_its_launcher_is_killed():
    ours, theirs = Pipe()

    def wait():
        theirs.send(os.getpid())
        signal.pause()

    with contextlib.closing(ForkedCall(lambda: result_of(wait))):
        process = psutil.Process(ours.recv())
    # Closing has waited for the pipe that the process inherited, so it is at most still exiting.
    with contextlib.suppress(psutil.NoSuchProcess):
        assert process.status() != psutil.STATUS_SLEEPING
