"""Web servers, through fsspec's client. They can be read in ranges, but not listed or written."""

import contextlib
import email.utils
import errno
import re
from collections.abc import Iterator

from shardmill.storage.objects import ObjectInfo, ObjectStore
from shardmill.storage.options import StorageOptions, merged


def without_signatures(text: str) -> str:
    """Removes the query, which may be a secret signature, from each web address in a text."""
    return re.sub(r"(https?://[^?]*)\?[^\s']*", r"\1", text)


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

    def read(self, path: str, start: int | None, stop: int | None) -> bytes:
        data = super().read(path, start, stop)
        if stop is not None and len(data) > stop - (start or 0):
            raise OSError("the server does not send parts of a file, so download the file first")
        return data
