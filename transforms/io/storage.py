"""Files and objects, through Beam's `FileSystems`.

Local listing and deleting use `os` instead: Beam takes those paths for patterns, with no way to
escape them, and would find nothing in a folder named `out [1]`.
"""

import contextlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, TypeVar

from shardmill.locations import is_url
from transforms.io.store_clients import filesystem_for

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Entry(NamedTuple):
    path: str
    size: int
    modified: float  # seconds since 1970


def configure(pipeline_options: Any) -> None:
    """Makes Beam's options for object stores (`--s3_endpoint_url`, ...) count in this process."""
    from apache_beam.io.filesystems import FileSystems

    FileSystems.set_options(pipeline_options)
    filesystem_for.cache_clear()


def io_error_behind(error: BaseException) -> BaseException | None:
    """The error of a disk or a store that led to `error`, if any. Beam wraps what a step raises."""
    clients = ("google.api_core", "google.auth", "google.cloud", "botocore", "apache_beam.io")
    found = None
    cause: BaseException | None = error
    while cause:
        kind = type(cause)
        from_tensorflow = kind.__name__ in ("ResourceExhaustedError", "PermissionDeniedError")
        if isinstance(cause, OSError) or kind.__module__.startswith(clients) or from_tensorflow:
            found = cause
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return found


def absolute(path: str) -> str:
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def open_read(path: str) -> IO[bytes]:
    """The stored bytes: never inflated, whatever the name or the content encoding says."""
    stream: IO[bytes] = _filesystem(path).open(path, compression_type="uncompressed")
    return stream


def create(path: str) -> IO[bytes]:
    stream: IO[bytes] = _filesystem(path).create(path, compression_type="uncompressed")
    return stream


def read(path: str) -> bytes:
    with open_read(path) as file:
        return file.read()


def read_range(path: str, start: int, size: int) -> bytes:
    with open_read(path) as file:
        # Beam's readers of object stores fetch 16 MiB ahead, many times what a range holds.
        if hasattr(file, "_chunk_size"):
            file._chunk_size = size
        reader = getattr(file, "raw", file)
        reader.seek(start)
        data: bytes = reader.read(size)
        while len(data) < size and (more := reader.read(size - len(data))):
            data += more
    if len(data) < size:
        raise OSError(f"{path} ends before byte {start + size}")
    return data


def write(path: str, data: bytes, *, durable: bool = False) -> None:
    """Writes a small file that appears whole or not at all. An object does so by itself."""
    if is_url(path):
        with create(path) as file:
            file.write(data)
        return
    partial = f"{path}.{uuid.uuid4().hex}.partial"
    with create(partial) as file:
        file.write(data)
    if durable:
        flush(partial)
    move(partial, path)


def touch(path: str) -> None:
    """Makes a file whose name is all that matters."""
    with create(path) as file:
        file.write(b"\n" * is_url(path))  # Beam cannot write an empty object to S3


def read_json(path: str) -> Any:
    return json.loads(read(path))


def write_json(path: str, content: Any) -> None:
    write(path, json.dumps(content, allow_nan=False).encode())


def exists(path: str) -> bool:
    return bool(_filesystem(path).exists(path))


def entry(path: str) -> Entry | None:
    """None unless `path` is a file or an object."""
    if not is_url(path):
        return _local_entry(path) if os.path.isfile(path) else None
    if "/" not in path.partition("://")[2] or not exists(path):
        return None
    return next((found for found in _objects(path) if found.path == path), None)


def walk(folder: str, skip: Callable[[str], bool] = lambda path: False) -> Iterator[Entry]:
    """Every file below a folder, at any depth, except in the local folders that `skip` names."""
    if is_url(folder):
        yield from _objects(f"{folder}/")
    else:
        yield from _walk_local(folder, skip, frozenset())


def move(source: str, target: str) -> None:
    """Moves one file. Only a local move is atomic."""
    if is_url(source):
        _filesystem(source).copy([source], [target])
        delete(source)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)


def delete(path: str) -> None:
    """Deletes one file, if it is there."""
    if not is_url(path):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.remove(path)
    elif path.startswith("gs://"):
        _filesystem(path)._gcsIO().delete(path)  # `delete` would take the path for a pattern
    elif exists(path):
        _filesystem(path).delete([path])


def delete_tree(folder: str) -> None:
    if is_url(folder):
        each(lambda found: delete(found.path), list(walk(folder)), folder)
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
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, items))


def _filesystem(path: str) -> Any:
    return filesystem_for(path.partition("://")[0] + "://" if is_url(path) else "", os.getpid())


def _objects(prefix: str) -> Iterator[Entry]:
    # `match` would take the prefix for a pattern. A name that ends in a slash is a console's
    # stand-in for an empty folder.
    for found in _filesystem(prefix)._list(prefix):
        if not found.path.endswith("/"):
            yield Entry(found.path, found.size_in_bytes, found.last_updated_in_seconds)


def _local_entry(path: str) -> Entry:
    status = os.stat(path)
    return Entry(path, status.st_size, status.st_mtime)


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
