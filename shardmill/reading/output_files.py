"""Writes a local file, such as a map or a report, either completely or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields the path of a draft, which replaces `target` if the block ends without an error.

    The draft lies in a temporary folder beside `target`. The caller may keep other scratch files in
    that folder, and they are removed with it.
    """
    with explaining_failure(target):
        scratch = tempfile.TemporaryDirectory(prefix=".shardmill-", dir=target.parent)
    with scratch as folder:
        draft = Path(folder, "draft")
        yield draft
        with explaining_failure(target):
            # A network file system may report a full disk only when the data is flushed.
            with open(draft, "rb+") as file:
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, draft)
            os.replace(draft, target)


@contextlib.contextmanager
def explaining_failure(target: Path, kind: type[Exception] = OSError) -> Iterator[None]:
    """Turns an error of `kind` into an `OSError` that names `target`, the cause and the remedy.

    An error from the operating system keeps its class and its `errno`.
    """
    try:
        yield
    except kind as error:
        code = getattr(error, "errno", None)
        cause = os.strerror(code) if code else str(error.__cause__ or error).rstrip(".")
        if code in _NO_ROOM:
            remedy = "Make room on that disk, or write to another one."
        elif code:
            remedy = "Choose a path that you can write to."
        else:  # SQLite and GDAL do not pass on the operating system's error number.
            remedy = "If that disk is full, make room on it or write to another one."
        message = f"{target} cannot be written: {cause}. {remedy}"
        if os.path.isfile(target):
            message += " The earlier file is unchanged."
        failure = type(error)(message) if code and isinstance(error, OSError) else OSError(message)
        failure.errno = code
        raise failure from error
