"""Local folders, and network file systems that are mounted like them, as a `Store`."""

import contextlib
import errno
import glob
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from shardmill.storage.store import DeletionProgress, Entry, Store, join

_WRITE_BUFFER_BYTES = 1 << 20  # the kernel takes half as long for a byte as in writes of 32 kB
_LARGEST_UNBUFFERED_READ = 1 << 30  # one system call reads at most 2 GiB
# These say that a path leads to no file. Any other error leaves open whether there is one.
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES)


class LocalStore(Store):
    """Files that the operating system can open. A rename is what makes a write atomic here."""

    parallel_requests = 1
    has_fast_seeks = True

    def entry(self, path: str) -> Entry | None:
        try:
            status, is_link = _status_of(path)
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                return None
            raise
        if not stat.S_ISREG(status.st_mode):
            return None
        return Entry(path, status.st_size, status.st_mtime, is_link)

    def is_unchanged(self, earlier: Entry) -> bool:
        found = self.entry(earlier.path)
        if found is None:
            return False
        return (found.size, found.modified) == (earlier.size, earlier.modified)

    def walk(self, folder: str, skip: Callable[[str], bool]) -> Iterator[Entry]:
        return _walk(folder, skip, frozenset())

    def matching(self, pattern: str) -> list[str]:
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))

    def read(self, path: str, start: int | None, stop: int | None) -> bytes:
        size = -1 if stop is None else stop - (start or 0)
        with open(path, "rb", buffering=0 if size < _LARGEST_UNBUFFERED_READ else -1) as file:
            if start:
                file.seek(start)
            return file.read(size)

    def open_read(self, path: str, size: int | None) -> IO[bytes]:
        return open(path, "rb")

    def open_for_seeking(self, path: str, size: int | None) -> IO[bytes]:
        return open(path, "rb")

    def create(self, path: str) -> IO[bytes]:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "wb", buffering=_WRITE_BUFFER_BYTES)

    def write(self, path: str, data: bytes) -> None:
        partial = f"{path}.{uuid.uuid4().hex}.partial"
        with self.create(partial) as file:
            file.write(data)
        self._rename(partial, path)

    def touch(self, path: str) -> None:
        self.create(path).close()

    def version(self, path: str) -> str | None:
        return None

    def replace(self, path: str, data: bytes, scratch_folder: str) -> None:
        partial = join(scratch_folder, f"{uuid.uuid4().hex}.partial")
        with self.create(partial) as file:
            file.write(data)
        self.put_in_place(partial, path, len(data))

    def replace_if(
        self, path: str, data: bytes, scratch_folder: str, expected_version: str | None
    ) -> None:
        # A local file has no version. The lock on the folder keeps other writers out instead.
        self.replace(path, data, scratch_folder)

    def put_in_place(self, staged: str, target: str, size: int | None) -> None:
        self.flush(staged)
        self._rename(staged, target)

    def flush(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.remove(path)

    def delete_all(self, folder: str, names: Sequence[str], progress: DeletionProgress) -> None:
        for name in names:
            self.delete(join(folder, name))

    def delete_tree(self, folder: str, progress: DeletionProgress) -> None:
        if os.path.isdir(folder):
            shutil.rmtree(folder)

    def remove_empty_folders(self, folder: str, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # the first folder that is not empty ends the climb
                while name := os.path.dirname(name):
                    with contextlib.suppress(FileNotFoundError):
                        os.rmdir(join(folder, name))

    def _rename(self, source: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)


def _status_of(path: str) -> tuple[os.stat_result, bool]:
    """Returns the status of what a path leads to, and whether the path is a symbolic link."""
    status = os.lstat(path)
    return (os.stat(path), True) if stat.S_ISLNK(status.st_mode) else (status, False)


def _walk(
    folder: str, skip: Callable[[str], bool], folders_above: frozenset[tuple[int, int]]
) -> Iterator[Entry]:
    try:
        status = os.stat(folder)
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    identity = (status.st_dev, status.st_ino)
    if identity in folders_above:  # a link has led back to a folder that is being walked
        return
    prefix = join(folder, "")
    for name in names:
        path = prefix + name
        try:
            status, is_link = _status_of(path)
        except FileNotFoundError:
            if os.path.islink(path):  # a broken link is listed, so that opening it fails by name
                yield Entry(path, 0, 0.0, is_link=True)
            continue
        if stat.S_ISREG(status.st_mode):
            yield Entry(path, status.st_size, status.st_mtime, is_link)
        elif stat.S_ISDIR(status.st_mode) and not skip(path):
            yield from _walk(path, skip, folders_above | {identity})
