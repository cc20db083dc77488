"""What a command that writes to the output folder tells its user."""

import errno
import logging
from typing import Protocol


class Reporter(Protocol):
    def notice(self, text: str) -> None: ...

    def deleted(self, done: int, total: int) -> None:
        """So many objects of a store are gone."""


class Logged:
    """For where no launcher is watching, as on a worker."""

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
