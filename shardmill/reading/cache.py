"""Keeps copies of shards and indexes on a local disk, for the readers' option `cache_dir`.

A copy is named after its SHA-256, so versions and data sets can share a folder, and a copy is never
out of date. The folder is the only state, and processes agree through two kinds of file lock, which
the system releases when a process is killed:

- The file `lock` is held briefly, by whoever counts, adds or deletes files.
- A download holds its own `.partial` file. That file has its full size from the start, which
  reserves the room. Others who need the same copy wait for this lock.

Readers take no lock. If their copy disappears, they read the original.
"""

import contextlib
import errno
import functools
import hashlib
import logging
import numbers
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from shardmill import storage
from shardmill.errors import DataLossError

FOLDER_NAME = "shardmill-cache"
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(copy|partial)")
_SPARE_BYTES = 1 << 30  # The cache leaves this much of the disk free.
_BUFFER_BYTES = 1 << 20
# A copy gets this modification time once its hash has been checked. Writing to the copy changes the
# time, so a reader can trust the copy without hashing it again.
_CHECKED_TIME = 1_000_000_000
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)

_Result = TypeVar("_Result")


class Original(Protocol):
    """A file of a data set, with its full path, and the size and hash that the manifest lists."""

    @property
    def path(self) -> str: ...

    @property
    def num_bytes(self) -> int: ...

    @property
    def sha256(self) -> str: ...


class _Entry(NamedTuple):
    """A file in the cache. Entries sort from the least to the most recently used."""

    last_use: int
    path: Path
    size: int


class Cache:
    """One reader's view of a cache folder. It can be pickled, and shared by threads and forks.

    To make room, it deletes only copies that the reader does not need, and that nobody has used
    since the reader was opened. If that is not enough, the file is read from its store. Always
    deleting the oldest copy would be far worse for a data set that does not fit: each copy would be
    gone before the next epoch, and a sampler would download a whole shard for every record.

    Args:
        folder: The reader's `cache_dir`.
        size: The reader's `cache_size`.
        needed: The hashes of the files of the reader's splits, including other workers' shares.
    """

    def __init__(self, folder: storage.PathLike, size: float | None, needed: Iterable[str]) -> None:
        if not (folder and isinstance(folder, str | os.PathLike)):
            raise ValueError(f"cache_dir must be the path of a folder, not {folder!r}")
        if not storage.is_local(given := storage.absolute(folder)):
            raise ValueError(f"cache_dir must be a local folder, and {given} is a URL.")
        is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
        if size is not None and not (is_number and size >= 0):
            raise ValueError(f"cache_size must be a number of bytes, such as 50e9, not {size!r}")
        self._folder = Path(given, FOLDER_NAME)
        self._size = float("inf") if size is None else size
        self._needed = frozenset(needed)
        self._left_out: set[str] = set()  # The hashes of the files for which there was no room.
        try:
            with self._folder_lock() as lock:
                # The time comes from the file system, because it is compared with those of files.
                os.utime(lock)
                self._opened = os.fstat(lock).st_ctime_ns
                self._shrink_to_size()
        except OSError as error:
            cause = f"cache_dir cannot be used: {error.strerror}"
            raise OSError(error.errno, cause, str(self._folder)) from None

    def has(self, file: Original) -> bool:
        """Tells whether there is a copy that has not been written to since its hash was checked."""
        try:
            status = self._copy_of(file).stat()
        except FileNotFoundError:
            return False
        return (status.st_size, status.st_mtime) == (file.num_bytes, _CHECKED_TIME)

    def path_of(self, file: Original) -> str:
        """Returns the path of the file's copy, or the file's own path if there is no room for one.

        Raises:
            DataLossError: The file was downloaded, and does not have the manifest's hash.
        """
        try:
            while not self.has(file):
                if file.sha256 in self._left_out:
                    return file.path
                self._download_or_wait(file)
            os.utime(self._copy_of(file), (_CHECKED_TIME, _CHECKED_TIME))  # ctime is the last use
        except FileNotFoundError:
            # Either the copy has just been deleted, or the caller will find the original missing.
            return file.path
        except OSError as error:
            if error.errno not in _DISK_FAULTS:
                raise
            self._leave_out(file)
            return file.path
        return str(self._copy_of(file))

    def rehashed_path_of(self, file: Original) -> str:
        """Like `path_of`, for a caller that cannot turn to the original if the copy is damaged."""
        if self.has(file):
            with contextlib.suppress(FileNotFoundError), self._copy_of(file).open("rb") as copy:
                if hashlib.file_digest(copy, "sha256").hexdigest() != file.sha256:
                    self.discard(file)
        return self.path_of(file)

    def read(self, file: Original, read: Callable[[str], _Result]) -> _Result:
        """Calls `read` with the path of the copy, and with the original's if the copy fails."""
        if (path := self.path_of(file)) != file.path:
            try:
                return read(path)
            except (DataLossError, OSError):
                self.discard(file)
        return read(file.path)

    def discard(self, file: Original) -> None:
        """Deletes a copy that has turned out to be damaged."""
        self._copy_of(file).unlink(missing_ok=True)

    def _copy_of(self, file: Original) -> Path:
        name = f"{file.sha256}.copy"
        if not _OWN_NAME.fullmatch(name):
            raise DataLossError(file.path, f"the manifest's {file.sha256!r} is not a SHA-256")
        return self._folder / name

    def _download_or_wait(self, file: Original) -> None:
        """Makes the copy, waits for another thread or process that is making it, or gives up."""
        copy = self._copy_of(file)
        partial = copy.with_suffix(".partial")
        with contextlib.ExitStack() as download_lock:
            with self._folder_lock():
                if self.has(file):
                    return
                is_taken = _is_locked(partial)
                if not is_taken:
                    self.discard(file)
                    if not self._make_room(file.num_bytes):
                        self._leave_out(file)
                        return
                    download_lock.enter_context(_locked(partial, create=True))
                    os.truncate(partial, file.num_bytes)
            if is_taken:
                with contextlib.suppress(FileNotFoundError), _locked(partial):
                    pass
                return
            try:
                _download(file, partial)
                with self._folder_lock():
                    partial.replace(copy)
                    if not self.has(file):  # This file system does not keep modification times.
                        self.discard(file)
                        self._leave_out(file)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise

    def _make_room(self, size: int) -> bool:
        """Frees `size` bytes and returns True, or deletes no copy and returns False."""
        entries = self._entries()
        below_limit = self._size - sum(entry.size for entry in entries)
        on_disk = shutil.disk_usage(self._folder).free - _SPARE_BYTES
        lacking = size - min(below_limit, on_disk)
        unused = [
            entry
            for entry in entries
            if entry.last_use < self._opened and entry.path.stem not in self._needed
        ]
        return _delete_oldest(unused, lacking, all_or_nothing=True)

    def _shrink_to_size(self) -> None:
        """Deletes the copies that an earlier reader with a larger `cache_size` has left."""
        entries = self._entries()
        excess = sum(entry.size for entry in entries) - self._size
        entries.sort(key=lambda entry: entry.path.stem in self._needed)
        _delete_oldest(entries, excess, all_or_nothing=False)

    def _entries(self) -> list[_Entry]:
        """Lists the cache's own files, oldest first, and deletes what killed downloads left."""
        entries = []
        for path in self._folder.iterdir():
            if not _OWN_NAME.fullmatch(path.name):
                continue
            with contextlib.suppress(FileNotFoundError):
                if path.suffix == ".partial" and not _is_locked(path):
                    path.unlink()
                else:
                    status = path.stat()
                    entries.append(_Entry(status.st_ctime_ns, path, status.st_size))
        return sorted(entries)

    def _leave_out(self, file: Original) -> None:
        self._left_out.add(file.sha256)
        _warn_once_of_no_room(self._folder)

    def _folder_lock(self) -> contextlib.AbstractContextManager[int]:
        self._folder.mkdir(parents=True, exist_ok=True)
        return _locked(self._folder / "lock", create=True)


def _delete_oldest(entries: list[_Entry], size: float, all_or_nothing: bool) -> bool:
    """Deletes copies from the start of `entries`, and tells whether that has freed `size` bytes."""
    copies = [entry for entry in entries if entry.path.suffix == ".copy"]
    if all_or_nothing and sum(entry.size for entry in copies) < size:
        return False
    for entry in copies:
        if size <= 0:
            break
        entry.path.unlink(missing_ok=True)
        size -= entry.size
    return size <= 0


def _download(file: Original, target: Path) -> None:
    """Fills the file `target`, and marks it as checked once it is safely on the disk."""
    digest = hashlib.sha256()
    with storage.open_read(file.path, file.num_bytes) as original, target.open("r+b") as copy:
        while data := original.read(_BUFFER_BYTES):
            digest.update(data)
            copy.write(data)
        if (copy.tell(), digest.hexdigest()) != (file.num_bytes, file.sha256):
            raise DataLossError(
                file.path,
                "its size or its SHA-256 is not the manifest's, so the file is damaged or has been "
                "replaced. Run `shardmill verify` to see where.",
            )
        copy.flush()
        os.fsync(copy.fileno())
    os.utime(target, (_CHECKED_TIME, _CHECKED_TIME))


@functools.cache
def _warn_once_of_no_room(folder: Path) -> None:
    logging.getLogger("shardmill").warning(
        "The cache %s has no room for all shards, so the others are read from their store in every "
        "epoch. Raise cache_size, or free some of the disk.",
        folder,
    )


# File locks

_lock_descriptors: set[int] = set()


@contextlib.contextmanager
def _locked(path: Path, create: bool = False, wait: bool = True) -> Iterator[int]:
    """Holds a file's lock against other threads and processes, and yields its descriptor."""
    import fcntl  # Windows lacks it, and only readers with a cache need it.

    descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
    _lock_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        _lock_descriptors.discard(descriptor)
        os.close(descriptor)


def _is_locked(path: Path) -> bool:
    try:
        with _locked(path, wait=False):
            return False
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True


def _close_inherited_locks() -> None:
    """Keeps a forked loader worker from holding its parent's locks after the parent is killed."""
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_locks)
