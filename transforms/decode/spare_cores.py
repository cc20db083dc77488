"""Cores that no other unit needs, for a decoder whose work cannot be cut into more units."""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_cores = contextvars.ContextVar("cores", default=1)


@contextlib.contextmanager
def granted(cores: int) -> Iterator[None]:
    """To the unit that this thread decodes."""
    token = _cores.set(cores)
    try:
        yield
    finally:
        _cores.reset(token)


def mapped(
    function: Callable[[_In], _Out], items: Iterable[_In], most: int
) -> Generator[_Out, None, None]:
    """As `map`, with results and errors in order, but working on up to `most` items ahead."""
    cores = min(_cores.get(), most)
    if cores < 2:
        yield from map(function, items)
        return
    pending: collections.deque[Future[_Out]] = collections.deque()
    pool = ThreadPoolExecutor(cores)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == min(most, 4 * cores):  # more than the cores, as items differ in size
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
