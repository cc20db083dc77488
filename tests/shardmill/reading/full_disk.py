"""A stand-in for a full disk that needs no privileges, and that C libraries run into as well."""

import contextlib
import resource


@contextlib.contextmanager
def room_for(num_bytes):
    """Within the block, a write fails if it would make a file larger than `num_bytes`."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
