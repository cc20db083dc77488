"""What publishing tells the user, short of an error."""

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
