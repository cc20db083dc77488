"""Lets a decoder use the cores that are idle because there are fewer units than workers.

The decode stage says how many cores each unit may use. A decoder whose work cannot be cut into more
units, such as one that reads many rasters for one window, then calls `mapped` in place of `map`.
"""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from shardmill import storage

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_cores = contextvars.ContextVar("cores", default=1)


@contextlib.contextmanager
def granted(cores: int) -> Iterator[None]:
    """Lets `mapped` use so many cores, within the `with` block and in this thread."""
    token = _cores.set(cores)
    try:
        yield
    finally:
        _cores.reset(token)


def mapped(
    function: Callable[[_In], _Out], items: Iterable[_In], most: int
) -> Generator[_Out, None, None]:
    """Yields `function(item)` for each item, computed on as many threads as cores were granted.

    As with `map`, the results and any error come in the order of the items.

    Args:
        most: The most results that may be under way or waiting at once. This bounds the memory.
    """
    cores = min(_cores.get(), most)
    if cores < 2:
        yield from map(function, items)
        return
    # More items are queued than there are cores, so that one slow item leaves no core idle.
    max_pending = min(most, 4 * cores)
    pending: collections.deque[Future[_Out]] = collections.deque()
    pool = storage.InheritingThreadPool(cores)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
