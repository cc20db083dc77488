"""How the code that writes to the output folder reports to the user."""

import errno
import logging
import os
from typing import Protocol


class Reporter(Protocol):
    """Receives notices and progress. `launch.progress.Progress` prints them, and `Logged` logs."""

    def notice(self, text: str) -> None: ...

    def deleted(self, done: int, total: int) -> None:
        """Reports that `done` of `total` objects in a store have been deleted."""


class Logged:
    """A reporter for places where no launcher is watching, such as a worker."""

    def notice(self, text: str) -> None:
        logging.getLogger("shardmill").warning(text)

    def deleted(self, done: int, total: int) -> None:
        logging.getLogger("shardmill").info("deleted %d of %d objects", done, total)


LOGGED = Logged()


def explain_io_error(error: BaseException, output: str) -> str:
    """Returns the message for an error of the disk or the store, with a remedy."""
    code, cause = getattr(error, "errno", None), getattr(error, "strerror", None)
    if not code:
        return str(getattr(error, "message", error))
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"{output}: {cause}. Make room, and the same command continues the work. New files are "
            "prepared inside the output folder, and need up to their uncompressed size."
        )
    # A store's client often gives a code and a text of its own that does not say what it means.
    if code in errno.errorcode and cause != os.strerror(code):
        cause = f"{cause} ({os.strerror(code)})"
    path = getattr(error, "filename", None) or output
    return f"{path}: {cause}. When that is mended, the same command continues the work."
