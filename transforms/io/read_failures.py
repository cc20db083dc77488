"""Makes sure that a failed read is never taken for a bad record or for the end of a file.

Decoders cannot be trusted to pass such a failure on. soundfile takes it for the end of the sound,
GDAL and `zipfile` take it for a damaged file, and a user's job may catch every exception. So the
failure is remembered where it happens, by `opened` or `reading`. When the surrounding `checked`
block ends, it raises the failure in place of whatever the decoder returned or raised.
"""

import contextlib
import contextvars
import errno
import io
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, TypeVar

_T = TypeVar("_T")


class _Check:
    """Holds the first read failure that happened in one `checked` block."""

    failure: OSError | None = None

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure from self.failure.__cause__


_open_checks: set[_Check] = set()  # the checks of all threads of this process
_own_checks = contextvars.ContextVar[tuple[_Check, ...]]("own_checks", default=())


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Raises `OSError` at the end of the block if reading an input failed within it."""
    with _new_check() as check, _applied(check):
        yield


def checked_items(items: Iterable[_T]) -> Iterator[_T]:
    """Yields the items, and raises `OSError` as soon as a read has failed in producing one.

    This is `checked` for a generator. The caller's own reads between two items are not checked.
    """
    with _new_check() as check:
        iterator = iter(items)
        while True:
            with _applied(check):
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item


@contextlib.contextmanager
def _new_check() -> Iterator[_Check]:
    check = _Check()
    _open_checks.add(check)
    try:
        yield check
    finally:
        _open_checks.discard(check)


@contextlib.contextmanager
def _applied(check: _Check) -> Iterator[None]:
    """Makes the check receive this thread's failures in the block, and raises the first of them."""
    token = _own_checks.set((*_own_checks.get(), check))
    try:
        yield
    except Exception:
        check.raise_failure()
        raise
    finally:
        _own_checks.reset(token)
    check.raise_failure()


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Remembers any exception of the block as a failure to read `path`, and raises it."""
    try:
        yield
    except Exception as error:
        failure = _remember(error, path)
        raise failure from failure.__cause__


def _remember(error: Exception, path: str) -> OSError:
    """Hands the error to the open checks, and returns it as an `OSError` that names the file."""
    if isinstance(error, OSError) and error.errno:
        failure = error
        failure.filename = failure.filename or path
    else:
        failure = OSError(errno.EIO, str(error) or type(error).__name__, path)
    # A thread that a decoder has started is in no `checked` block of its own. It may be working for
    # any of the open blocks, so all of them are told.
    for check in _own_checks.get() or _open_checks.copy():
        check.failure = check.failure or failure
    return failure


def opened(path: str, open_file: Callable[[], IO[bytes]], quiet: bool = False) -> IO[bytes]:
    """Opens an input file whose failures are remembered. After one failure, every read fails.

    Args:
        path: The name of the file in an error message.
        open_file: Opens the file for reading.
        quiet: A failed read returns no bytes and raises nothing, so only the `checked` block
            reports it. This is for a C library, through which an exception cannot pass.
    """
    with reading(path):
        # A C library seeks a lot, and an object store's reader caches only such small reads.
        buffer_size = 4096 if quiet else io.DEFAULT_BUFFER_SIZE
        return io.BufferedReader(_CheckedFile(open_file(), path, quiet), buffer_size)


class _CheckedFile(io.RawIOBase):
    """An open file that remembers its failures. `opened` describes the arguments."""

    def __init__(self, file: Any, path: str, quiet: bool) -> None:
        self._owner = file
        self._file = getattr(file, "raw", file)  # the caller adds a buffer of its own
        self._quiet = quiet
        self._failure: OSError | None = None
        self.name = path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._file.fileno())

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return int(self._file.seek(offset, whence))
        except OSError as error:
            # Damaged content can send a decoder to an impossible position, and the disk is not to
            # blame for that. A network file system can really fail here, when asked for the end.
            if error.errno not in (None, errno.EINVAL, errno.EOVERFLOW):
                self._failure = _remember(error, self.name)
            if not self._quiet:
                raise
            # In both cases, the next read must give no bytes.
            return 0 if self._failure else int(self._file.seek(0, io.SEEK_END))

    def readinto(self, buffer: Any) -> int:
        return self._attempt(lambda: int(self._file.readinto(buffer)), 0)

    def readall(self) -> bytes:
        return self._attempt(self._file.read, b"")

    def close(self) -> None:
        self._owner.close()
        super().close()

    def _attempt(self, read: Callable[[], _T], nothing: _T) -> _T:
        if not self._failure:
            try:
                return read()
            except Exception as error:
                self._failure = _remember(error, self.name)
        if self._quiet:
            return nothing
        raise self._failure
