"""Compiles inner loops with Numba, for inputs that are large enough to repay loading Numba.

Such a compiled loop is called a kernel. Each kernel has a counterpart without Numba, which small
inputs use and which the tests compare it with. Only the size of the whole input decides between the
two, so the results do not depend on the workers.
"""

import contextlib
import contextvars
import functools
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

# A run uses the kernels if its input has at least this many bytes.
FROM_INPUT_BYTES = 128 << 20

_Function = TypeVar("_Function", bound=Callable[..., Any])
_in_use = contextvars.ContextVar("in_use", default=False)
_loading = threading.Lock()


def in_use() -> bool:
    """Returns whether the calling code should use its kernel, as `used` has set for this thread."""
    return _in_use.get()


@contextlib.contextmanager
def used(wanted: bool = True) -> Iterator[None]:
    """Makes `in_use` return `wanted` in this thread, for the length of a `with` block."""
    token = _in_use.set(wanted)
    try:
        yield
    finally:
        _in_use.reset(token)


def kernel(*, reorders_sums: bool = False) -> Callable[[_Function], _Function]:
    """Returns a decorator that compiles a function with Numba at its first call in a process.

    Numba keeps the compiled code on disk for later processes. It writes to `NUMBA_CACHE_DIR` if
    that is set, or else beside the source file, or else to the user's cache folder.

    Args:
        reorders_sums: Lets the compiler add floats in any order, which is faster but changes the
            last bits of a sum.
    """

    def decorated(function: _Function) -> _Function:
        @functools.cache
        def compiled() -> Any:
            import numba

            flags = {"reassoc"} if reorders_sums else False
            jit = functools.partial(numba.njit, nogil=True, fastmath=flags, error_model="numpy")
            try:
                return jit(cache=True)(function)
            except RuntimeError:  # Numba found no cache folder that it can write to.
                return jit()(function)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            with _loading:
                run = compiled()
            try:
                return run(*arguments)
            except (EOFError, pickle.UnpicklingError):  # A crash left a cache file cut short.
                with _loading:
                    run.recompile()
                return run(*arguments)

        return cast(_Function, call)

    return decorated
