"""Local files and, through fsspec, objects. A path is never taken for a pattern."""

import contextlib
import errno
import functools
import io
import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

from shardmill.locations import is_url, join, plain_path
from transforms.io.s3_options import place_of

_SEEK_BYTES = 4096
_WRITE_BYTES = 1 << 20  # the kernel takes half as long for a byte as in writes of 32 kB
_AT_ONCE = 16  # requests
# These say that a path leads to no file. Any other error leaves open whether there is one.
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EACCES)
_Tell = Callable[[int, int], None]
_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Entry(NamedTuple):
    path: str
    size: int
    modified: float  # seconds since 1970


def io_error_behind(error: BaseException) -> BaseException | None:
    """The error of a disk or a store that led to `error`, if any. Beam wraps what a step raises."""
    clients = ("gcsfs", "google.auth", "aiohttp", "botocore", "aiobotocore")
    found = None
    cause: BaseException | None = error
    while cause:
        kind = type(cause)
        from_tensorflow = kind.__name__ in ("ResourceExhaustedError", "PermissionDeniedError")
        if isinstance(cause, OSError) or kind.__module__.startswith(clients) or from_tensorflow:
            found = cause
        if isinstance(cause, OSError) and is_url(str(cause.filename)):  # the client's has no name
            break
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return found


def absolute(path: str) -> str:
    path = plain_path(path)
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def open_read(path: str, size: int | None = None) -> IO[bytes]:
    """The stored bytes: never inflated, whatever the name or the content encoding says.

    An object costs a request for its `size`, unless that is given, and one for each 16 MiB from
    wherever reading starts. Seeking costs none.
    """
    return place_of(path).open(size) if is_url(path) else open(path, "rb")


def open_for_seeking(path: str, size: int | None = None) -> IO[bytes]:
    """For a reader that jumps about: it fetches what is asked for, and little ahead."""
    found = None if size else entry(path)
    if not size and not found:
        raise FileNotFoundError(errno.ENOENT, "No such file or object", path)
    return io.BufferedReader(_Ranges(path, found.size if found else size or 0), _SEEK_BYTES)


class _Ranges(io.RawIOBase):
    def __init__(self, path: str, size: int) -> None:
        self._size, self._position = size, 0
        self._fetch = functools.partial(read_range, path)
        # For each block of a JPEG 2000 file, its reader visits the heads of all the earlier ones.
        self._fetch_small = functools.lru_cache(2048)(self._fetch)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            fetch = self._fetch_small if count <= _SEEK_BYTES else self._fetch
            buffer[:count] = fetch(self._position, count)
        self._position += count
        return count


def create(path: str) -> IO[bytes]:
    if not is_url(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "wb", buffering=_WRITE_BYTES)
    return place_of(path).create()


def read(path: str) -> bytes:
    if not is_url(path):
        with open(path, "rb") as file:
            return file.read()
    return place_of(path).read()


def read_range(path: str, start: int, size: int) -> bytes:
    if is_url(path):
        data = place_of(path).read(start, start + size) if size else b""
    else:
        with open(path, "rb") as file:
            file.seek(start)
            data = file.read(size)
    if len(data) != size:
        raise OSError(f"{path} ends before byte {start + size}")
    return data


def write(path: str, data: bytes, *, durable: bool = False) -> None:
    """Writes a small file that appears whole or not at all. An object does so by itself."""
    if is_url(path):
        place_of(path).write(data)
        return
    partial = f"{path}.{uuid.uuid4().hex}.partial"
    with create(partial) as file:
        file.write(data)
    if durable:
        flush(partial)
    move(partial, path)


def version(path: str) -> str | None:
    """What `write_if` goes by. None unless `path` is an object."""
    found = place_of(path).about() if is_url(path) else None
    return found.version if found else None


def write_if(url: str, data: bytes, expected: str | None) -> None:
    """Where the store has preconditions, it fails unless the `version` is still as `expected`."""
    place_of(url).write_if(data, expected)


def touch(path: str) -> None:
    """Makes a file whose name is all that matters."""
    if is_url(path):
        write(path, b"\n")
    else:
        create(path).close()


def read_json(path: str) -> Any:
    return json.loads(read(path))


def write_json(path: str, content: Any) -> None:
    write(path, json.dumps(content, allow_nan=False).encode())


def exists(path: str) -> bool:
    return entry(path) is not None


def entry(path: str) -> Entry | None:
    """None unless `path` is a file or an object."""
    if not is_url(path):
        return _local_entry(path)
    found = place_of(path).about()
    return Entry(path, found.size, found.modified) if found else None


def walk(folder: str, skip: Callable[[str], bool] = lambda path: False) -> Iterator[Entry]:
    """Every file below a folder, at any depth, except in the local folders that `skip` names."""
    if is_url(folder):
        for name, found in place_of(folder).below().items():
            yield Entry(join(folder, name), found.size, found.modified)
    else:
        yield from _walk_local(folder, skip, frozenset())


def move(source: str, target: str) -> None:
    """Moves one file. Only a local move is atomic."""
    if is_url(source):
        copy_object(source, target)
        delete(source)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)


def copy_object(source: str, target: str, size: int | None = None) -> None:
    """Within one store. Knowing the `size` saves a request."""
    place_of(target).copy_from(place_of(source), size)


def delete(path: str) -> None:
    """Deletes one file, if it is there."""
    if is_url(path):
        place_of(path).delete()
    else:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.remove(path)


def delete_all(folder: str, names: Sequence[str], tell: _Tell = lambda done, total: None) -> None:
    """Deletes files by their relative names; objects in batches, telling how many are gone."""
    if not is_url(folder):
        for name in names:
            delete(join(folder, name))
        return
    place = place_of(folder)
    size = place.store.batch_size
    for first in range(0, len(names), size * _AT_ONCE):
        some = names[first : first + size * _AT_ONCE]
        batches = (some[start : start + size] for start in range(0, len(some), size))
        left = each(place.delete_batch, batches, folder)
        each(delete, (join(folder, name) for batch in left for name in batch), folder)
        tell(first + len(some), len(names))


def delete_tree(folder: str, tell: _Tell = lambda done, total: None) -> None:
    if is_url(folder):
        delete_all(folder, list(place_of(folder).below()), tell)
    elif os.path.isdir(folder):
        shutil.rmtree(folder)


def flush(path: str) -> None:
    """Waits until a local file or folder is on the disk."""
    if not is_url(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def each(function: Callable[[_In], _Out], items: Iterable[_In], place: str) -> list[_Out]:
    """Maps over `items`: many at once if `place` is on an object store, where a call waits long."""
    if not is_url(place):
        return [function(item) for item in items]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, items))


def _local_entry(path: str) -> Entry | None:
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno in _NO_SUCH_FILE:
            return None
        raise
    return Entry(path, status.st_size, status.st_mtime) if stat.S_ISREG(status.st_mode) else None


def _walk_local(folder: str, skip: Callable[[str], bool], above: frozenset[Any]) -> Iterator[Entry]:
    try:
        identity = os.stat(folder)
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    if (identity.st_dev, identity.st_ino) in above:  # a link back to a folder above
        return
    above |= {(identity.st_dev, identity.st_ino)}
    for name in names:
        path = f"{folder.rstrip('/')}/{name}"
        try:
            status = os.stat(path)
        except FileNotFoundError:
            if os.path.islink(path):  # listed, so that opening it fails by name
                yield Entry(path, 0, 0.0)
            continue
        if stat.S_ISREG(status.st_mode):
            yield Entry(path, status.st_size, status.st_mtime)
        elif stat.S_ISDIR(status.st_mode) and not skip(path):
            yield from _walk_local(path, skip, above)
