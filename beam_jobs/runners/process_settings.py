"""Tunes a process that does nothing but run a job, such as the command or a worker.

These settings affect the whole process, so a program that calls a job from Python keeps its own.
"""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Iterator

_ENVIRONMENT = {
    # Each worker keeps one core busy, so the libraries' own threads would only compete.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "-1",  # operations run in the calling thread
    # The graphs are a few elementwise steps, for which a GPU or oneDNN costs more than it gives.
    "CUDA_VISIBLE_DEVICES": "-1",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_USE_LEGACY_KERAS": "1",  # tf.Transform needs Keras 2, and then Keras 3 is not imported
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # the parameters of glibc's `mallopt`
_collects_seldom = False


def own_the_process() -> None:
    """Limits the libraries to one thread each, and tunes Python and glibc for decoding."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # A thread that comes back from native code waits this long for one that is running Python.
    sys.setswitchinterval(0.0005)
    # glibc hands large freed blocks back to the kernel, and faulting them in again for the next
    # batch costs more than the work on it.
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def collect_seldom() -> None:
    """Makes Python look for garbage much less often.

    Importing TensorFlow and Beam makes a million objects, none of which is garbage. Searching them
    after every 700 new objects, as Python does by default, takes a quarter of the start-up time.
    """
    global _collects_seldom
    _collects_seldom = True
    gc.set_threshold(200_000)


@contextlib.contextmanager
def objects_kept() -> Iterator[None]:
    """Turns garbage collection off for the block, and then exempts all existing objects from it.

    It does nothing unless `collect_seldom` has been called.
    """
    if not _collects_seldom:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def move_stderr() -> None:
    """Gives `sys.stderr` its own file descriptor, so that native code can be muted separately."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")


@contextlib.contextmanager
def native_noise_muted() -> Iterator[None]:
    """Discards what native code writes to standard error during the block.

    While TensorFlow loads, it logs there before it has read its own log level. This does nothing
    unless `move_stderr` has been called, or if the user has chosen another log level.
    """
    if sys.stderr is sys.__stderr__ or os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3":
        yield
        return
    original, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
        os.close(nowhere)
