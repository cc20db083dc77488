"""Settings for a process that only runs a job: the command's, or a worker's.

A program that calls a job from Python keeps its own settings.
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
    "TF_NUM_INTEROP_THREADS": "-1",  # in the calling thread
    # The graphs are a few elementwise steps, for which a GPU or oneDNN costs more than it gives.
    "CUDA_VISIBLE_DEVICES": "-1",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_USE_LEGACY_KERAS": "1",  # tf.Transform needs Keras 2, and then Keras 3 is not imported
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_collects_seldom = False


def own_the_process() -> None:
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
    """Importing TensorFlow and Beam makes a million objects that all stay. Looking for garbage
    among them after every 700 would take a quarter of the start-up time.
    """
    global _collects_seldom
    _collects_seldom = True
    gc.set_threshold(200_000)


@contextlib.contextmanager
def objects_kept() -> Iterator[None]:
    """None that exists at the block's end is looked at again. Only after `collect_seldom`."""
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
    """Gives `sys.stderr` a descriptor of its own, so that native code's can be muted apart."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")


@contextlib.contextmanager
def native_noise_muted() -> Iterator[None]:
    """While TensorFlow loads, it logs to descriptor 2 before it has read its own log level.

    Does nothing unless `move_stderr` has been called.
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
