"""Reads and writes files by path or URL, so that no other code needs to know which it has.

    storage.write("s3://bucket/out/notes", b"hello")
    [entry.path for entry in storage.walk("/data/clips")]

Each function finds the path's `Store` and calls it. A path is never taken for a pattern, except by
`matching`. Every failure is an `OSError` that names the path.
"""

import errno
import os
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

from shardmill.storage.gcs import GcsStore
from shardmill.storage.http import HttpStore
from shardmill.storage.http import signatures_hidden as signatures_hidden
from shardmill.storage.local import LocalStore
from shardmill.storage.objects import ObjectStore
from shardmill.storage.options import InheritingThreadPool as InheritingThreadPool
from shardmill.storage.options import StorageOptions as StorageOptions
from shardmill.storage.options import attach, without_secrets
from shardmill.storage.options import options_for_input as options_for_input
from shardmill.storage.options import options_of as options_of
from shardmill.storage.options import with_options_of as with_options_of
from shardmill.storage.options import without_signatures as without_signatures
from shardmill.storage.s3 import S3Store
from shardmill.storage.store import DeletionProgress, Store
from shardmill.storage.store import Entry as Entry
from shardmill.storage.store import join as join

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_LOCAL = LocalStore()
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_s3_options: Callable[[], dict[str, Any]] = dict


# Finding a path's store


def store_of(path: str) -> Store:
    """Returns the store that holds the path. fsspec keeps one client for each process."""
    if is_local(path):
        return _LOCAL
    scheme = path.partition("://")[0]
    options = options_of(path)
    try:
        if scheme == "s3":
            return S3Store(options or _s3_options())
        if scheme in ("gs", "gcs"):
            return GcsStore(options)
        if scheme in ("http", "https"):
            return HttpStore(options)
        import fsspec

        filesystem, _ = fsspec.core.url_to_fs(path, **options)
    except ImportError as error:
        remedy = "install s3fs, which the extra s3 brings" if scheme == "s3" else error
        raise OSError(f"{path}: {remedy}") from None
    except Exception as error:  # the scheme is unknown, or the client refuses its options
        if not options and not isinstance(error, ValueError):
            raise
        raise OSError(f"{path}: {without_secrets(str(error), path)}") from None
    filesystem.invalidate_cache()  # a job may have published since the last call
    return ObjectStore(filesystem)


def with_options(path: PathLike, storage_options: StorageOptions | None) -> str:
    """Returns a path that reaches its store with its own options, such as `{"anon": True}`.

    The options stay with the path through `join`, `absolute`, `walk` and `pickle`. They never show
    when the path is printed. Without options, the path keeps those that it has.

    Raises:
        ValueError: The path is local, or the options are not a dictionary.
    """
    text = plain_path(path)
    if storage_options is not None and not isinstance(storage_options, Mapping):
        kind = type(storage_options).__name__
        raise ValueError(f"storage_options must be a dictionary, not of type {kind}")
    if not storage_options:
        return text
    if is_local(text):
        raise ValueError(f"{text} is a local path, and storage_options are only for URLs")
    return attach(text, storage_options)


def take_s3_options_from(provider: Callable[[], dict[str, Any]]) -> None:
    """Names the function that gives s3fs's arguments whenever an S3 path is used."""
    global _s3_options
    _s3_options = provider


def is_local(path: str) -> bool:
    """Tells whether the operating system can open the path.

    This is for the few things that work only on such paths: file locks, links, and libraries that
    open files by themselves.
    """
    return _URL.match(path) is None


def is_for_tensorflow(path: str) -> bool:
    """Tells whether TensorFlow's own file system reaches the path.

    It has no support for S3, and its client for GCS ignores an emulator and storage options.
    """
    if path.startswith("gs://"):
        return not os.environ.get("STORAGE_EMULATOR_HOST") and not options_of(path)
    return is_local(path)


def has_fast_seeks(path: str) -> bool:
    """Tells whether reading a few bytes here and there is cheap. On an object store it is not."""
    return store_of(path).has_fast_seeks


# Paths


def plain_path(path: PathLike) -> str:
    """Returns the local path that a `file://` URL stands for, and any other path as it is."""
    text = os.fspath(path)
    if not text.lower().startswith("file://"):
        return text
    rest = re.sub("^localhost(?=/)", "", text[len("file://") :])
    # `Path.as_uri` writes a space as %20. People who type the URL do not, and may mean a real %.
    return rest if os.path.lexists(rest) else urllib.parse.unquote(rest, errors="surrogateescape")


def absolute(path: PathLike) -> str:
    """Returns an absolute local path, or a URL without a slash at its end."""
    path = plain_path(path)
    if is_local(path):
        return os.path.abspath(os.path.expanduser(path))
    return with_options_of(path, path.rstrip("/"))


def relative_to(folder: str, path: str) -> str:
    """Returns `path` as seen from `folder`. An absolute path or a URL stays as it is."""
    return posixpath.join(folder, os.path.expanduser(path)) if is_local(path) else path


def is_link(path: str) -> bool:
    """Tells whether the path is a symbolic link. An object never is."""
    return is_local(path) and os.path.islink(path)


def real_path(path: str) -> str:
    """Returns the path with every symbolic link in it resolved."""
    return os.path.realpath(path) if is_local(path) else path


# Listing


def entry(path: str) -> Entry | None:
    """Returns the size and the time of a file, or None if the path is missing or is a folder."""
    return store_of(path).entry(path)


def exists(path: str) -> bool:
    """Tells whether there is a file at the path. A folder does not count."""
    return entry(path) is not None


def size(path: str) -> int:
    """Returns the size of a file in bytes, or raises `FileNotFoundError`."""
    found = entry(path)
    if found is None:
        raise FileNotFoundError(errno.ENOENT, "No such file or object", path)
    return found.size


def is_unchanged(earlier: Entry) -> bool:
    """Tells whether a file still has the size and the time with which it was listed."""
    return store_of(earlier.path).is_unchanged(earlier)


def walk(folder: str, skip: Callable[[str], bool] = lambda path: False) -> Iterator[Entry]:
    """Yields every file below a folder, at any depth. A missing folder has no files.

    Args:
        skip: Tells which subfolders need not be entered. It only saves time, and an object store
            lists their files anyway.
    """
    return store_of(folder).walk(folder, skip)


def files_under(folder: str) -> list[str]:
    """Returns the sorted names of all files below a folder, relative to it."""
    return sorted(found.path.removeprefix(join(folder, "")) for found in walk(folder))


def matching(pattern: str) -> list[str]:
    """Returns the sorted paths of the files that a glob pattern matches."""
    return [with_options_of(pattern, path) for path in store_of(pattern).matching(pattern)]


# Reading


def read(path: str, start: int | None = None, stop: int | None = None) -> bytes:
    """Returns a file's bytes, or those from `start` up to `stop`. They are all of one version."""
    return store_of(path).read(path, start, stop)


def read_range(path: str, start: int, size: int) -> bytes:
    """Returns exactly `size` bytes from `start`, or raises `OSError` if the file is shorter."""
    data = store_of(path).read(path, start, start + size)
    if len(data) != size:
        raise OSError(f"{path} ends before byte {start + size}")
    return data


def read_if_unchanged(earlier: Entry) -> bytes | None:
    """Returns a small file's bytes, or None if its size or time is not the one that was listed.

    On S3 and GCS this takes one request, where `read` and `is_unchanged` would take two.
    """
    return store_of(earlier.path).read_if_unchanged(earlier)


def open_read(path: str, size: int | None = None) -> IO[bytes]:
    """Opens a file's stored bytes. They are never inflated, whatever the file's name says.

    Args:
        size: The size of the file, or a position beyond which nothing will be read. Giving it
            saves a request. After that, an object costs one request for each 16 MiB.
    """
    return store_of(path).open_read(path, size)


def open_for_seeking(path: str, size: int | None = None) -> IO[bytes]:
    """Opens a file for a reader that jumps about. Little is fetched ahead of what it asks for."""
    return store_of(path).open_for_seeking(path, size)


# Writing


def create(path: str) -> IO[bytes]:
    """Opens a new file for writing, and makes the folders above it."""
    return store_of(path).create(path)


def write(path: str, data: bytes) -> None:
    """Writes a small file, which appears whole or not at all."""
    store_of(path).write(path, data)


def touch(path: str) -> None:
    """Makes a file whose name is all that matters."""
    store_of(path).touch(path)


# Committing


def version(path: str) -> str | None:
    """Returns a file's version for `replace_if`, or None if it is missing or has no version."""
    return store_of(path).version(path)


def replace(path: str, data: bytes, scratch_folder: str) -> None:
    """Writes a small file so that it is whole after any crash, even of the machine.

    Args:
        scratch_folder: A folder in the same store, where a crash may leave a half-written copy.
    """
    store_of(path).replace(path, data, scratch_folder)


def replace_if(path: str, data: bytes, scratch_folder: str, expected_version: str | None) -> None:
    """Like `replace`, but fails if the store can tell that the file's `version` has changed."""
    store_of(path).replace_if(path, data, scratch_folder, expected_version)


def put_in_place(staged: str, target: str, size: int | None = None) -> None:
    """Makes a finished file durable under its final name, within one store.

    The staged file may be gone afterwards. Giving its `size` saves a request.
    """
    store_of(target).put_in_place(staged, target, size)


def flush(path: str) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    store_of(path).flush(path)


# Deleting


def delete(path: str) -> None:
    """Deletes one file, if it is there."""
    store_of(path).delete(path)


def delete_all(
    folder: str, names: Sequence[str], progress: DeletionProgress = lambda done, total: None
) -> None:
    """Deletes files by their names relative to `folder`. Only a slow store calls `progress`."""
    store_of(folder).delete_all(folder, names, progress)


def delete_tree(folder: str, progress: DeletionProgress = lambda done, total: None) -> None:
    """Deletes a folder with all that is in it."""
    store_of(folder).delete_tree(folder, progress)


def remove_empty_folders(folder: str, names: Sequence[str]) -> None:
    """Removes the folders that deleting the files `names` has left empty, up to `folder`."""
    store_of(folder).remove_empty_folders(folder, names)


# Helpers for callers


def map_in_parallel(
    function: Callable[[_Item], _Result], items: Iterable[_Item], folder: str
) -> list[_Result]:
    """Calls `function` on each item, with as many calls at once as suit the store of `folder`."""
    threads = store_of(folder).parallel_requests
    if threads == 1:
        return [function(item) for item in items]
    with InheritingThreadPool(threads) as pool:
        return list(pool.map(function, items))


def io_error_behind(error: BaseException) -> BaseException | None:
    """Returns the error of a disk or a store that led to `error`, or None if there was none.

    Beam and other libraries wrap what a step raises, so this follows the chain of causes.
    """
    clients = ("gcsfs", "google.auth", "aiohttp", "botocore", "aiobotocore")
    found = None
    cause: BaseException | None = error
    while cause:
        kind = type(cause)
        from_tensorflow = kind.__name__ in ("ResourceExhaustedError", "PermissionDeniedError")
        if isinstance(cause, OSError) or kind.__module__.startswith(clients) or from_tensorflow:
            found = cause
        # Behind an error that names its URL there is only the client's own, which names nothing.
        if isinstance(cause, OSError) and not is_local(str(cause.filename)):
            break
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return found
