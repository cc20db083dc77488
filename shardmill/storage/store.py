"""The one interface through which shardmill reads and writes local folders and object stores."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

from shardmill.storage.options import with_options_of

# It is called with the number of files that are deleted so far, and the number to delete in all.
DeletionProgress = Callable[[int, int], None]


class Entry(NamedTuple):
    """A file or an object, with its size in bytes and its time in seconds since 1970.

    If the path is a symbolic link, these are the size and the time of the file that it leads to.
    """

    path: str
    size: int
    modified: float
    is_link: bool = False


class Store(abc.ABC):
    """A place that holds files. Every method takes whole paths or URLs, and never a pattern.

    Every failure is an `OSError` that names the path, and a missing file is a `FileNotFoundError`.
    The functions of the same names in `shardmill.storage` describe what each method does.

    Attributes:
        parallel_requests: How many calls are worth making at the same time.
        has_fast_seeks: Whether reading a few bytes here and there is cheap.
    """

    parallel_requests: int
    has_fast_seeks: bool

    # Listing

    @abc.abstractmethod
    def entry(self, path: str) -> Entry | None: ...

    @abc.abstractmethod
    def is_unchanged(self, earlier: Entry) -> bool: ...

    @abc.abstractmethod
    def walk(self, folder: str, skip: Callable[[str], bool]) -> Iterator[Entry]: ...

    @abc.abstractmethod
    def matching(self, pattern: str) -> list[str]: ...

    # Reading

    @abc.abstractmethod
    def read(self, path: str, start: int | None, stop: int | None) -> bytes: ...

    def read_if_unchanged(self, earlier: Entry) -> bytes | None:
        data = self.read(earlier.path, 0, earlier.size)
        return data if len(data) == earlier.size and self.is_unchanged(earlier) else None

    @abc.abstractmethod
    def open_read(self, path: str, size: int | None) -> IO[bytes]: ...

    @abc.abstractmethod
    def open_for_seeking(self, path: str, size: int | None) -> IO[bytes]: ...

    # Writing

    @abc.abstractmethod
    def create(self, path: str) -> IO[bytes]: ...

    @abc.abstractmethod
    def write(self, path: str, data: bytes) -> None: ...

    @abc.abstractmethod
    def touch(self, path: str) -> None: ...

    # Committing

    @abc.abstractmethod
    def version(self, path: str) -> str | None: ...

    @abc.abstractmethod
    def replace(self, path: str, data: bytes, scratch_folder: str) -> None: ...

    @abc.abstractmethod
    def replace_if(
        self, path: str, data: bytes, scratch_folder: str, expected_version: str | None
    ) -> None: ...

    @abc.abstractmethod
    def put_in_place(self, staged: str, target: str, size: int | None) -> None: ...

    @abc.abstractmethod
    def flush(self, path: str) -> None: ...

    # Deleting

    @abc.abstractmethod
    def delete(self, path: str) -> None: ...

    @abc.abstractmethod
    def delete_all(self, folder: str, names: Sequence[str], progress: DeletionProgress) -> None: ...

    @abc.abstractmethod
    def delete_tree(self, folder: str, progress: DeletionProgress) -> None: ...

    @abc.abstractmethod
    def remove_empty_folders(self, folder: str, names: Sequence[str]) -> None: ...


def join(folder: str, *names: str) -> str:
    """Joins a folder or a URL and the names below it, as in `join("s3://b/out", "train")`."""
    return with_options_of(folder, "/".join([folder.rstrip("/"), *names]))
