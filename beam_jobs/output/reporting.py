"""How the code that writes to the output folder reports to the user."""

import errno
import logging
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
    """Returns the message for an error of the disk or the store, with a remedy if it is full."""
    code = getattr(error, "errno", None)
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"{output}: {getattr(error, 'strerror', error)}. Make room, and the same command "
            "continues the work. Staging lies in the output folder, and needs up to the "
            "uncompressed size of what is written."
        )
    if code:
        return f"{getattr(error, 'filename', None) or output}: {getattr(error, 'strerror', '')}"
    return str(getattr(error, "message", error))
