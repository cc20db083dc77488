"""Loops that Numba compiles, for inputs large enough to repay loading it.

Each has a NumPy twin, which small inputs use and which is the tests' reference. The input's size
decides between them, so the results do not depend on the workers.
"""

import contextlib
import contextvars
import functools
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

FROM_INPUT_BYTES = 128 << 20

_Function = TypeVar("_Function", bound=Callable[..., Any])
_in_use = contextvars.ContextVar("in_use", default=False)
_loading = threading.Lock()


def in_use() -> bool:
    return _in_use.get()


@contextlib.contextmanager
def used(wanted: bool = True) -> Iterator[None]:
    """In this thread."""
    token = _in_use.set(wanted)
    try:
        yield
    finally:
        _in_use.reset(token)


def kernel(*, reorders_sums: bool = False) -> Callable[[_Function], _Function]:
    """Compiles at the first call, once in a process. Numba keeps the code on disk for later ones:
    beside the source, or else in the user's cache folder or `NUMBA_CACHE_DIR`.
    """

    def decorated(function: _Function) -> _Function:
        @functools.cache
        def compiled() -> Any:
            import numba

            flags = {"reassoc"} if reorders_sums else False
            jit = functools.partial(numba.njit, nogil=True, fastmath=flags, error_model="numpy")
            try:
                return jit(cache=True)(function)
            except RuntimeError:  # none of those folders can be written
                return jit()(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            with _loading:
                run = compiled()
            try:
                return run(*arguments)
            except (EOFError, pickle.UnpicklingError):  # a crash cut the kept code short
                with _loading:
                    run.recompile()
                return run(*arguments)

        return cast(_Function, call)

    return decorated
