"""Waits for a store that is restarting or cannot be reached, and then repeats what has failed.

A store's client retries a request for a few seconds, which is too short for a restart. Inside a
`waiting` block, a `retried` function goes on trying for up to `LIMIT_SECONDS`. Outside of one, as
in the readers, it fails as soon as the client does.

The state belongs to the process, because a run makes its requests from many threads.
"""

import contextlib
import contextvars
import dataclasses
import functools
import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

LIMIT_SECONDS = 120.0
PAUSE_SECONDS = 2.0  # the longest pause between two tries
_NOTICE_SECONDS = 60.0  # the shortest time between two notices

_TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)
# These classes of Python, botocore, aiohttp and requests are known by name, since a client that is
# not in use may not be installed.
_BROKEN_CONNECTIONS = {
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "HTTPClientError",
    "IncompleteReadError",
    "TimeoutError",
}
_BAD_CERTIFICATES = {"ClientSSLError", "SSLError"}

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UnavailableError(OSError):
    """A request has failed in a way that may pass, such as a refused connection or status 503."""


@dataclasses.dataclass
class SparseNotices:
    """Passes on at most one notice a minute, because all threads and workers meet an outage."""

    notice: Callable[[str], None]
    _last: float = -math.inf

    def __call__(self, text: str) -> None:
        now = time.monotonic()
        if now - self._last >= _NOTICE_SECONDS:
            self._last = now
            self.notice(text)


@dataclasses.dataclass(eq=False)
class _Block:
    """One open `waiting` block."""

    notice: Callable[[str], None] | None
    before_retry: Callable[[], None] | None


_blocks: list[_Block] = []
_log = SparseNotices(logging.getLogger("shardmill").warning)  # for when no block has a notice
_has_given_up = False
_is_checking = contextvars.ContextVar("is_checking", default=False)


def is_temporary(error: BaseException | None) -> bool:
    """Tells whether the error of a store's client may pass. Denied access, for one, does not."""
    while error:
        if status := _status_of(error):
            return status in _TEMPORARY_STATUSES
        classes = {kind.__name__ for kind in type(error).__mro__}
        if classes & _BAD_CERTIFICATES:
            return False
        if classes & _BROKEN_CONNECTIONS:
            return True
        error = error.__cause__
    return False


def _status_of(error: BaseException) -> int | None:
    """Returns the HTTP status in an error of botocore, aiohttp or gcsfs."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


@contextlib.contextmanager
def waiting(
    notice: Callable[[str], None] | None = None, before_retry: Callable[[], None] | None = None
) -> Iterator[None]:
    """Makes all threads of this process wait for an unavailable store. Blocks may overlap.

    Args:
        notice: Is told that the process is waiting, at most once a minute. Of several blocks that
            have one, the newest is told.
        before_retry: Is called before each new try, and may forbid the try by raising an error.
    """
    global _has_given_up
    if not _blocks:
        _has_given_up = False
    block = _Block(SparseNotices(notice) if notice else None, before_retry)
    _blocks.append(block)
    try:
        yield
    finally:
        _blocks.remove(block)


def give_up() -> None:
    """Ends all waiting until a request succeeds again, so that a failed run can end promptly."""
    global _has_given_up
    _has_given_up = True


def tell(text: str) -> None:
    """Gives a notice that this process, or one of its workers, is waiting for a store."""
    notices = [block.notice for block in _blocks.copy() if block.notice]
    (notices[-1] if notices else _log)(text)


def retried(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a function wait for the store. The function must be safe to call again.

    When the time is up, the error is a plain `OSError`, so a `retried` caller does not start anew.
    """

    @functools.wraps(function)
    def with_retries(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        global _has_given_up
        first_failure = None
        while True:
            try:
                if first_failure is not None:
                    _check_before_retry()
                result = function(*args, **kwargs)
            except Exception as error:
                cause = _unavailability_behind(error)
                if cause is None or not _blocks or _is_checking.get():
                    raise
                if first_failure is None:
                    first_failure = time.monotonic()
                _pause_or_fail(cause, time.monotonic() - first_failure)
            else:
                _has_given_up = False
                return result

    return with_retries


def _unavailability_behind(error: BaseException | None) -> UnavailableError | None:
    """Looks through the errors in which Beam and other libraries have wrapped an `OSError`."""
    while error and not isinstance(error, OSError):
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return error if isinstance(error, UnavailableError) else None


def _check_before_retry() -> None:
    token = _is_checking.set(True)  # the checks' own requests are tried only once
    try:
        for block in _blocks.copy():
            if block.before_retry:
                block.before_retry()
    finally:
        _is_checking.reset(token)


def _pause_or_fail(error: UnavailableError, waited: float) -> None:
    if _has_given_up or waited >= LIMIT_SECONDS:
        give_up()
        tried = f" (tried for {waited:.0f} s)" if waited >= 1 else ""
        raise OSError(error.errno, f"{error.strerror}{tried}", error.filename) from error
    tell(
        f"the store is unavailable, so the run tries again for up to {LIMIT_SECONDS:g} s. "
        f"{error.filename}: {error.strerror}"
    )
    try:
        time.sleep(random.uniform(PAUSE_SECONDS / 2, PAUSE_SECONDS))
    except KeyboardInterrupt:
        give_up()
        raise
