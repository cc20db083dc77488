"""What jobs and readers ask of a store, done in the way that any fsspec file system allows."""

import contextlib
import datetime
import errno
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

BLOCK_BYTES = 16 << 20  # of an object that is streamed, for each request


class StoredObject(NamedTuple):
    name: str  # with its bucket, and without the scheme
    size: int
    modified: float  # seconds since 1970
    version: str = ""  # changes with the content, where the store has preconditions


@contextlib.contextmanager
def naming(url: str) -> Iterator[None]:
    """Makes whatever a client raises an `OSError` with the URL. Each has errors of its own."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket", url) from error
    except Exception as error:
        if getattr(error, "filename", None) == url:
            raise
        code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise OSError(code, cause, url) from error


class Store:
    """Names are paths within the file system. A missing object is a `FileNotFoundError`."""

    batch_size = 1  # the most objects that `delete_batch` takes

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def about(self, name: str) -> StoredObject:
        found = self.filesystem.info(name)
        if found["type"] != "file":
            raise FileNotFoundError(name)
        return _described(name, found)

    def below(self, folder: str) -> Iterator[StoredObject]:
        """The objects at any depth, in any order."""
        for name, found in self.filesystem.find(folder, detail=True).items():
            if name.startswith(f"{folder}/") and found["type"] == "file":
                yield _described(name, found)

    def get(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return bytes(self.filesystem.cat_file(name, start=start, end=stop))

    def open(self, name: str, url: str, size: int | None) -> IO[bytes]:
        stream: IO[bytes] = self.filesystem.open(name, "rb", block_size=BLOCK_BYTES)
        return stream

    def put(self, name: str, data: bytes) -> None:
        self.filesystem.pipe_file(name, data)

    def put_if(self, name: str, data: bytes, version: str | None) -> None:
        """Fails unless the object has `version`, or for None is absent, if the store can tell."""
        self.put(name, data)

    def copy(self, source: str, target: str, size: int | None) -> None:
        self.filesystem.cp_file(source, target)

    def delete(self, name: str) -> None:
        self.filesystem.rm_file(name)

    def delete_batch(self, names: Sequence[str]) -> Sequence[str]:
        """Of one bucket. Returns those that may still be there."""
        return names


def _described(name: str, found: Mapping[str, Any]) -> StoredObject:
    # Each store has its own name for the time.
    times = (found.get(key) for key in ("mtime", "LastModified", "last_modified"))
    modified = next(filter(None, times), 0.0)
    if isinstance(modified, datetime.datetime):
        modified = modified.timestamp()
    return StoredObject(name, found["size"], modified)
