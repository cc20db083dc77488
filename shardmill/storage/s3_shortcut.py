"""Downloads small objects from S3 with less than half of the CPU that the client's own calls take.

Most of a call goes into building the request and parsing the answer, and the requests for the
objects of one bucket differ only in the key and the range. So a request that the client has made
with success becomes the template for the next ones. The client's own signer signs them and its own
connections carry them, so credentials, proxies, certificates and timeouts are the client's.

Nothing here retries or explains a failure. The caller asks the client instead, which does both.
All of this runs in fsspec's event loop, so it needs no locks.
"""

import contextlib
import contextvars
import dataclasses
import email.utils
import weakref
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

# After a failure, this many downloads are left to the client. So a store that is overloaded, or
# that refuses the shortcut, is not asked twice for every object.
PAUSE_DOWNLOADS = 1000


@dataclasses.dataclass(frozen=True)
class _Template:
    """A request as it was just before the client signed it.

    Attributes:
        headers: All headers but `Range`, such as the one for a requester-pays bucket.
        context: What botocore knows about the request, such as the region to sign it for.
    """

    url: str
    headers: dict[str, str]
    context: dict[str, Any]
    signer: Any


class Shortcut:
    """The cheap way to the objects of one bucket, for one client."""

    def __init__(self, client: Any) -> None:
        self._client = weakref.proxy(client)
        self._template: _Template | None = None  # its URL ends where a key would begin
        self._pause = 0
        client.meta.events.register("before-sign.s3.GetObject", _note, unique_id=__name__)

    async def download(self, key: str, byte_range: str) -> tuple[bytes, float | None] | None:
        """Returns the bytes and the object's time, or None if the client has to be asked."""
        if self._pause:
            self._pause -= 1
            return None
        if self._template is None:
            return None
        try:
            return await self._download_like(self._template, key, byte_range)
        except Exception:  # if the cause lasts, the client meets it too, and reports it
            self._pause = PAUSE_DOWNLOADS
            return None

    @contextlib.contextmanager
    def learning(self, key: str) -> Iterator[None]:
        """Keeps the client's request for `key` as the template, unless the block fails."""
        noted: list[_Template] = []
        token = _noted.set(noted)
        try:
            yield
        finally:
            _noted.reset(token)
        # After a redirect to the bucket's region, only the last request was the right one.
        if noted and noted[-1].url.endswith(f"/{quote(key)}"):
            bucket_url = noted[-1].url.removesuffix(quote(key))
            self._template = dataclasses.replace(noted[-1], url=bucket_url)

    async def _download_like(
        self, template: _Template, key: str, byte_range: str
    ) -> tuple[bytes, float | None]:
        from aiobotocore.endpoint import convert_to_response_dict
        from aiobotocore.httpchecksum import handle_checksum_body
        from botocore.awsrequest import AWSRequest

        headers = {**template.headers, "Range": byte_range}
        request = AWSRequest("GET", template.url + quote(key), headers, stream_output=True)
        request.context.update(template.context)
        await template.signer.sign("GetObject", request)
        # The client has no public name for its connections. s3fs uses this one too.
        response = await self._client._endpoint.http_session.send(request.prepare())

        # As in the client, reading the body checks its length, and its checksum if it has one.
        operation = self._client.meta.service_model.operation_model("GetObject")
        answer = await convert_to_response_dict(response, operation)
        if response.status_code not in (200, 206):
            raise OSError(f"the store answered with status {response.status_code}")
        await handle_checksum_body(response, answer, request.context, operation)
        with contextlib.closing(answer["body"]) as body:
            data = bytes(await body.read())
        stated = email.utils.parsedate_tz(response.headers.get("Last-Modified", ""))
        return data, email.utils.mktime_tz(stated) if stated else None


_shortcuts: weakref.WeakKeyDictionary[Any, dict[str, Shortcut]] = weakref.WeakKeyDictionary()
_noted: contextvars.ContextVar[list[_Template]] = contextvars.ContextVar("noted")


def shortcut_of(client: Any, bucket: str) -> Shortcut:
    """Returns the shortcut of an aiobotocore client to a bucket. It lives as long as the client."""
    by_bucket = _shortcuts.setdefault(client, {})
    if bucket not in by_bucket:
        by_bucket[bucket] = Shortcut(client)
    return by_bucket[bucket]


def _note(request: Any, request_signer: Any, signature_version: Any, **_: Any) -> None:
    """Notes a request that the client is about to sign inside a `learning` block."""
    from botocore import UNSIGNED

    noted = _noted.get(None)
    # Other kinds of signature need more than a template has, such as a second path with the key.
    if noted is not None and signature_version in ("s3v4", UNSIGNED):
        headers = {name: value for name, value in request.headers.items() if name != "Range"}
        noted.append(_Template(request.url, headers, dict(request.context), request_signer))
