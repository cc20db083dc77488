"""Lets a job run inside another program's process without disturbing that program."""

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator

# Building a Beam pipeline and tracing a tf.Transform graph both go through state of the process.
_ONE_AT_A_TIME = threading.RLock()
_LIBRARIES = ("apache_beam", "tensorflow", "tensorflow_transform", "tfx_bsl", "absl")


@contextlib.contextmanager
def as_guest() -> Iterator[None]:
    """Runs one job at a time, mutes the libraries' logs, and restores the warning filters after."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(), _libraries_silenced():
        yield


@contextlib.contextmanager
def _libraries_silenced() -> Iterator[None]:
    """Filters out the log records of Beam, TensorFlow and Dask inside the block.

    Beam logs each exception with its traceback before raising it, and we report the error anyway.
    """
    root = logging.root
    with contextlib.ExitStack() as stack:
        if not root.handlers:  # Beam would install one of its own for good
            stand_in = logging.StreamHandler()
            root.addHandler(stand_in)
            stack.callback(root.removeHandler, stand_in)
        # TensorFlow's logger has a handler of its own.
        for gate in (*root.handlers, logging.getLogger("tensorflow")):
            gate.addFilter(_is_the_programs)
            stack.callback(gate.removeFilter, _is_the_programs)
        yield


def _is_the_programs(record: logging.LogRecord) -> bool:
    # Dask logs through the root logger if that has a handler, where it cannot silence itself.
    if record.name.partition(".")[0] in (*_LIBRARIES, "distributed"):
        return False
    return not any(f"{os.sep}{name}{os.sep}" in record.pathname for name in _LIBRARIES)
