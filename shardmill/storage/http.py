"""Web servers, through fsspec's client. They can be read in ranges, but not listed or written."""

import asyncio
import contextlib
import email.utils
import errno
import io
import tempfile
from collections.abc import Iterator
from http import HTTPStatus
from typing import IO, Any

from shardmill.storage import retries
from shardmill.storage.objects import ObjectInfo, ObjectStore, errors_naming
from shardmill.storage.options import StorageOptions, merged, without_signatures

_NO_RANGES = (
    "the server does not send parts of a file, because it ignores the header Range. Download the "
    "file first, or give a reader cache_dir= with a cache_size that has room for every shard"
)


@contextlib.contextmanager
def signatures_hidden(url: str) -> Iterator[None]:
    """Keeps the query of `url` out of any `OSError` that the block raises."""
    try:
        yield
    except OSError as error:
        if without_signatures(url) == url:
            raise
        cause = without_signatures(error.strerror or str(error))
        raise OSError(error.errno or errno.EIO, cause, without_signatures(url)) from None


class HttpStore(ObjectStore):
    """The store behind `http://` and `https://`."""

    def __init__(self, options: StorageOptions) -> None:
        import fsspec

        # A signature is valid only for the address exactly as it was written.
        defaults = {"encoded": True, "client_kwargs": {"trust_env": True}}
        super().__init__(fsspec.filesystem("http", **merged(defaults, options)))

    def name_of(self, url: str) -> str:
        return url.replace(" ", "%20")

    def request_info(self, name: str) -> ObjectInfo:
        try:
            found = self.filesystem.info(name)
        except FileNotFoundError as error:  # fsspec reports every failure as a missing file
            status = getattr(error.__cause__, "status", None)
            if status == 404:
                raise
            if status in (401, 403):
                raise PermissionError("access is denied, or the signature has expired") from None
            raise OSError(without_signatures(str(error.__cause__))) from None
        if found["size"] is None:
            raise OSError("the server does not give the file's size")
        stated = email.utils.parsedate_tz(found.get("Last-Modified", ""))
        return ObjectInfo(name, found["size"], email.utils.mktime_tz(stated) if stated else 0.0)

    @retries.retried
    def read(self, path: str, start: int | None, stop: int | None) -> bytes:
        from fsspec.asyn import sync

        if stop == (start or 0) or (not start and stop is None):
            return super().read(path, start, stop)
        with errors_naming(path):
            return bytes(
                sync(self.filesystem.loop, self._part, self.name_of(path), start or 0, stop)
            )

    async def _part(self, url: str, start: int, stop: int | None) -> bytes:
        """Fetches a range. fsspec would take a whole file for the range that it has asked for."""
        arguments = dict(self.filesystem.kwargs)
        wanted = f"bytes={start}-{'' if stop is None else stop - 1}"
        arguments["headers"] = {**arguments.get("headers", {}), "Range": wanted}
        session = await self.filesystem.set_session()
        async with session.get(self.filesystem.encode_url(url), **arguments) as answer:
            if answer.status == HTTPStatus.NOT_FOUND:
                raise FileNotFoundError(url)
            answer.raise_for_status()
            if answer.status == HTTPStatus.PARTIAL_CONTENT or "Content-Range" in answer.headers:
                return bytes(await answer.read())
            if start or stop is None:
                raise OSError(_NO_RANGES)
            try:  # the whole file is on its way, and its start is all that is wanted
                return bytes(await answer.content.readexactly(stop))
            except asyncio.IncompleteReadError as short:
                return short.partial

    def open_read(self, path: str, size: int | None) -> IO[bytes]:
        return io.BufferedReader(_WebFile(self, path, super().open_read(path, size)))


class _WebFile(io.RawIOBase):
    """fsspec's open file. If the server sends no ranges, a temporary copy takes its place."""

    def __init__(self, store: HttpStore, url: str, file: IO[bytes]) -> None:
        self._store = store
        self._url = url
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with errors_naming(self._url):
            try:
                return self._file.seek(offset, whence)
            except ValueError:  # fsspec streams from a server that says it has no ranges
                self._download()
                return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with errors_naming(self._url):
            try:
                data = self._file.read(len(buffer))
            except ValueError:  # fsspec has asked for a range, and was sent the whole file
                self._download()
                data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _download(self) -> None:
        position = self._file.tell()
        self._file.close()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._store.filesystem.get_file(self._store.name_of(self._url), self._file)
        self._file.seek(position)
