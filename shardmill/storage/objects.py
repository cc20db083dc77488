"""Any object store that fsspec knows, as a `Store`, and its objects as open files."""

import abc
import contextlib
import datetime
import errno
import functools
import io
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple, cast

from shardmill.storage import retries
from shardmill.storage.options import options_of, without_secrets, without_signatures
from shardmill.storage.store import DeletionProgress, Entry, Store, join

BLOCK_BYTES = 16 << 20  # an object is streamed in requests of this size
_SEEK_BYTES = 4096  # a reader that jumps about fetches at least this much


class ObjectInfo(NamedTuple):
    """What a store says about one object.

    Attributes:
        name: The bucket and the key, without the scheme.
        modified: In seconds since 1970.
        version: Changes whenever the content does. It is empty if the store has no such thing.
    """

    name: str
    size: int
    modified: float
    version: str = ""


@contextlib.contextmanager
def errors_naming(url: str) -> Iterator[None]:
    """Turns whatever a store's client raises in the block into an `OSError` that names the URL."""
    shown = without_signatures(url)
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket", shown) from (
            _unless_secret(error, url)
        )
    except Exception as error:
        if getattr(error, "filename", None) == shown:
            raise
        code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        is_temporary = retries.is_temporary(error)
        if not is_temporary and (options := options_of(url)):
            cause = f"{cause}, with the storage options {', '.join(options)}"
        kind = retries.UnavailableError if is_temporary else OSError
        raise kind(code, without_secrets(str(cause), url), shown) from _unless_secret(error, url)


def _unless_secret(error: Exception, url: str) -> Exception | None:
    """Returns the client's error as a cause, unless its traceback would show a credential."""
    text = "".join(traceback.format_exception(error, limit=0))
    return error if without_secrets(text, url) == text else None


class ObjectStore(Store):
    """A store whose objects appear whole, and which has no real folders.

    The methods whose names start with `request_` each make one request about an object's name.
    They work on any fsspec file system, and S3 and GCS override them with cheaper ones.

    Args:
        filesystem: An fsspec file system.
    """

    parallel_requests = 16
    has_fast_seeks = False
    delete_batch_size = 1  # the most objects that `request_delete_batch` takes

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def entry(self, path: str) -> Entry | None:
        found = self._info(path)
        return Entry(path, found.size, found.modified) if found else None

    def is_unchanged(self, earlier: Entry) -> bool:
        # Some stores list fractions of a second, and give whole seconds for a single object.
        found = self.entry(earlier.path)
        if found is None:
            return False
        return (found.size, int(found.modified)) == (earlier.size, int(earlier.modified))

    def walk(self, folder: str, skip: Callable[[str], bool]) -> Iterator[Entry]:
        prefix = self.name_of(folder).rstrip("/")
        for found in self._list(folder, prefix):
            if not found.name.endswith("/"):  # such a name is a web console's empty folder
                yield Entry(join(folder, found.name[len(prefix) + 1 :]), found.size, found.modified)

    @retries.retried
    def matching(self, pattern: str) -> list[str]:
        with errors_naming(pattern):
            names = self.filesystem.glob(self.name_of(pattern))
            return sorted(map(self.filesystem.unstrip_protocol, names))

    @retries.retried
    def read(self, path: str, start: int | None, stop: int | None) -> bytes:
        if stop is not None and stop == (start or 0):
            return b""
        with errors_naming(path):
            return bytes(self.filesystem.cat_file(self.name_of(path), start=start, end=stop))

    def open_read(self, path: str, size: int | None) -> IO[bytes]:
        with errors_naming(path):
            return cast(
                IO[bytes], self.filesystem.open(self.name_of(path), "rb", block_size=BLOCK_BYTES)
            )

    def open_for_seeking(self, path: str, size: int | None) -> IO[bytes]:
        return io.BufferedReader(_RangeReader(self, path, size or self._size(path)), _SEEK_BYTES)

    def create(self, path: str) -> IO[bytes]:
        return cast(IO[bytes], _Upload(self, path))

    @retries.retried
    def write(self, path: str, data: bytes) -> None:
        with errors_naming(path):
            self.filesystem.pipe_file(self.name_of(path), data)

    def touch(self, path: str) -> None:
        self.write(path, b"\n")

    def version(self, path: str) -> str | None:
        found = self._info(path)
        return found.version if found else None

    def replace(self, path: str, data: bytes, scratch_folder: str) -> None:
        self.write(path, data)

    @retries.retried
    def replace_if(
        self, path: str, data: bytes, scratch_folder: str, expected_version: str | None
    ) -> None:
        with errors_naming(path):
            self.request_write_if(self.name_of(path), data, expected_version)

    @retries.retried
    def put_in_place(self, staged: str, target: str, size: int | None) -> None:
        # The staged object stays. It is cheaper to delete it later, in a batch with the others.
        with errors_naming(target):
            self.request_copy(self.name_of(staged), self.name_of(target), size)

    def flush(self, path: str) -> None:
        """An object is durable as soon as it appears, so there is nothing to wait for."""

    @retries.retried
    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), errors_naming(path):
            self.filesystem.rm_file(self.name_of(path))

    def delete_all(self, folder: str, names: Sequence[str], progress: DeletionProgress) -> None:
        batch_size = self.delete_batch_size
        round_size = batch_size * self.parallel_requests
        with ThreadPoolExecutor(self.parallel_requests) as pool:
            for first in range(0, len(names), round_size):
                urls = [join(folder, name) for name in names[first : first + round_size]]
                batches = [urls[at : at + batch_size] for at in range(0, len(urls), batch_size)]
                remaining = [url for left in pool.map(self._delete_batch, batches) for url in left]
                list(pool.map(self.delete, remaining))
                progress(first + len(urls), len(names))

    def delete_tree(self, folder: str, progress: DeletionProgress) -> None:
        prefix = join(folder, "")
        entries = self.walk(folder, lambda path: False)
        self.delete_all(folder, [entry.path.removeprefix(prefix) for entry in entries], progress)

    def remove_empty_folders(self, folder: str, names: Sequence[str]) -> None:
        """A folder of objects disappears with its last object, so there is nothing to remove."""

    def name_of(self, url: str) -> str:
        """Returns the name under which the file system knows the URL."""
        import fsspec

        return str(fsspec.core.strip_protocol(url))

    def request_info(self, name: str) -> ObjectInfo:
        """Describes one object, or raises `FileNotFoundError`."""
        found = self.filesystem.info(name)
        if found["type"] != "file":
            raise FileNotFoundError(name)
        return _info_from_fsspec(name, found)

    def request_list(self, folder: str) -> Iterator[ObjectInfo]:
        """Yields the objects below a folder, at any depth and in any order."""
        for name, found in self.filesystem.find(folder, detail=True).items():
            if name.startswith(f"{folder}/") and found["type"] == "file":
                yield _info_from_fsspec(name, found)

    def request_write_if(self, name: str, data: bytes, expected_version: str | None) -> None:
        """Writes an object. A store that has preconditions fails if the version is another."""
        self.filesystem.pipe_file(name, data)

    def request_copy(self, source: str, target: str, size: int | None) -> None:
        """Copies an object within the store."""
        self.filesystem.cp_file(source, target)

    def request_delete_batch(self, names: Sequence[str]) -> Sequence[str]:
        """Deletes objects of one bucket, and returns the names of those that may still be there."""
        return names

    @retries.retried
    def _list(self, folder: str, prefix: str) -> list[ObjectInfo]:
        with errors_naming(folder):
            return sorted(self.request_list(prefix))

    @retries.retried
    def _info(self, url: str) -> ObjectInfo | None:
        name = self.name_of(url)
        if "/" not in name or name.endswith("/"):  # a bucket or a folder
            return None
        with contextlib.suppress(FileNotFoundError), errors_naming(url):
            return self.request_info(name)
        return None

    @retries.retried
    def _size(self, url: str) -> int:
        with errors_naming(url):
            return self.request_info(self.name_of(url)).size

    def _delete_batch(self, urls: Sequence[str]) -> Sequence[str]:
        """Returns the URLs to delete one by one, which also tells why a deletion fails."""
        by_name = {self.name_of(url): url for url in urls}
        try:
            with errors_naming(urls[0]):
                return [by_name[name] for name in self.request_delete_batch(list(by_name))]
        except OSError:  # some stores refuse batches
            return urls


class BucketStore(ObjectStore):
    """What S3 and GCS have in common: a name is `bucket/key`, and ranges can be fetched."""

    def name_of(self, url: str) -> str:
        return url.partition("://")[2]

    @retries.retried
    def read_if_unchanged(self, earlier: Entry) -> bytes | None:
        if not earlier.size:  # an empty object has no range to ask for
            return super().read_if_unchanged(earlier)
        # One byte more shows that the object has grown, without fetching all that it has become.
        with errors_naming(earlier.path):
            data, modified = self.request_start(self.name_of(earlier.path), earlier.size + 1)
        if len(data) != earlier.size:
            return None
        # If the times differ, ask again, because a download may state another time than a listing.
        has_listed_time = modified is not None and int(modified) == int(earlier.modified)
        return data if has_listed_time or self.is_unchanged(earlier) else None

    @abc.abstractmethod
    def request_start(self, name: str, count: int) -> tuple[bytes, float | None]:
        """Returns up to `count` bytes from an object's start, and its time if the answer has it."""

    def open_read(self, path: str, size: int | None) -> IO[bytes]:
        return io.BufferedReader(_Download(self, path, self._size(path) if size is None else size))


def _info_from_fsspec(name: str, found: Mapping[str, Any]) -> ObjectInfo:
    # Each store has its own name for the time.
    times = (found.get(key) for key in ("mtime", "LastModified", "last_modified"))
    modified = next(filter(None, times), 0.0)
    if isinstance(modified, datetime.datetime):
        modified = modified.timestamp()
    return ObjectInfo(name, found["size"], modified)


class _ObjectReader(io.RawIOBase):
    """An open object of a known size. Seeking in it makes no request."""

    def __init__(self, store: Store, url: str, size: int) -> None:
        self._store = store
        self._url = url
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        starts = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        if starts[whence] + offset < 0:
            raise OSError(f"{self._url}: cannot seek to before its start")
        self._position = starts[whence] + offset
        return self._position

    def _fetch(self, start: int, stop: int) -> bytes:
        with errors_naming(self._url):
            data = self._store.read(self._url, start, stop)
            if len(data) != stop - start:
                raise OSError(f"it no longer has the {self._size:,} bytes that it had")
        return data


class _Download(_ObjectReader):
    """Reads an object a block at a time.

    It keeps the block itself, because some callers read the `raw` file behind the buffered one.
    """

    def __init__(self, store: Store, url: str, size: int) -> None:
        super().__init__(store, url, size)
        self._block = memoryview(b"")
        self._block_start = 0

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._size), b""))

    def close(self) -> None:
        self._block = memoryview(b"")
        super().close()

    def _take(self, limit: int) -> memoryview:
        start = self._position
        if start >= self._size or not limit:
            return memoryview(b"")
        if not 0 <= start - self._block_start < len(self._block):
            stop = min(start + max(limit, BLOCK_BYTES), self._size)
            self._block, self._block_start = memoryview(self._fetch(start, stop)), start
        data = self._block[start - self._block_start :][:limit]
        self._position += len(data)
        return data


class _RangeReader(_ObjectReader):
    """Fetches only the bytes that are asked for."""

    def __init__(self, store: Store, url: str, size: int) -> None:
        super().__init__(store, url, size)
        # For each block of a JPEG 2000 file, its reader visits the heads of all the earlier ones.
        self._fetch_cached = functools.lru_cache(2048)(self._fetch)

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            fetch = self._fetch_cached if count <= _SEEK_BYTES else self._fetch
            buffer[:count] = fetch(self._position, self._position + count)
        self._position += count
        return count


class _Upload(io.RawIOBase):
    """An object that appears when it is closed. Up to one block, that takes a single request."""

    def __init__(self, store: ObjectStore, url: str) -> None:
        self._store = store
        self._url = url
        self._first_block = bytearray()
        self._multipart: Any = None  # fsspec's file, once there is more than one block
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self._size += view.nbytes
        if self._size <= BLOCK_BYTES:
            self._first_block += view
            return view.nbytes
        with errors_naming(self._url):
            if self._multipart is None:
                name = self._store.name_of(self._url)
                self._multipart = self._store.filesystem.open(name, "wb", block_size=BLOCK_BYTES)
                self._multipart.write(self._first_block)
                self._first_block = bytearray()
            self._multipart.write(view)
        return view.nbytes

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        if self._multipart is None:
            self._store.write(self._url, bytes(self._first_block))
        else:
            with errors_naming(self._url):
                self._multipart.close()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            self.close()
            return
        # Half an object is of no use, and the first error is the one that the user should see.
        super().close()
        if self._multipart is not None:
            with contextlib.suppress(Exception):
                self._multipart.discard()
            self._multipart.closed = True
