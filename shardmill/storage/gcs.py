"""Google Cloud Storage, through gcsfs's client and its retries.

gcsfs's own methods also look for a folder of each name, list an empty folder's siblings, and take
names for patterns when they delete several.
"""

import datetime
import email.utils
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from shardmill.storage.objects import BucketStore, ObjectInfo
from shardmill.storage.options import StorageOptions, merged

_GONE = (b"200", b"204", b"404")


class GcsStore(BucketStore):
    """The store behind `gs://`. It uses an emulator if `STORAGE_EMULATOR_HOST` is set."""

    delete_batch_size = 100

    def __init__(self, options: StorageOptions) -> None:
        # The class that fsspec picks first asks Google for the bucket's kind, even of an emulator.
        try:
            from gcsfs.core import GCSFileSystem
        except ModuleNotFoundError as error:
            raise ImportError(f"gs:// needs gcsfs: pip install gcsfs ({error})") from error

        defaults: dict[str, Any] = {"use_listings_cache": False}
        defaults["session_kwargs"] = {"auto_decompress": False}  # whatever the content encoding
        if os.environ.get("STORAGE_EMULATOR_HOST"):
            defaults["token"] = "anon"  # an emulator needs no credentials, so look for none
        options = dict(options)
        if options.pop("anon", False):  # this is S3's spelling, which gcsfs would ignore
            options["token"] = "anon"
        super().__init__(GCSFileSystem(**merged(defaults, options)))

    def request_info(self, name: str) -> ObjectInfo:
        bucket, _, key = name.partition("/")
        return _described(bucket, self._json("b/{}/o/{}", bucket, key))

    def request_start(self, name: str, count: int) -> tuple[bytes, float | None]:
        headers, data = self.filesystem.call(
            "GET", self.filesystem.url(name), headers={"Range": f"bytes=0-{count - 1}"}
        )
        stated = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
        return data, email.utils.mktime_tz(stated) if stated else None

    def request_list(self, folder: str) -> Iterator[ObjectInfo]:
        bucket, _, prefix = f"{folder}/".partition("/")
        token = None
        while True:
            page = self._json("b/{}/o", bucket, prefix=prefix or None, pageToken=token)
            yield from (_described(bucket, found) for found in page.get("items", ()))
            if not (token := page.get("nextPageToken")):  # a page may be empty and not the last
                return

    def request_write_if(self, name: str, data: bytes, expected_version: str | None) -> None:
        bucket, _, key = name.partition("/")
        self.filesystem.call(
            "POST",
            f"{self._host}/upload/storage/v1/b/{bucket}/o",
            uploadType="media",
            name=key,
            ifGenerationMatch=expected_version or "0",
            headers={"Content-Type": "application/octet-stream"},
            data=data,
        )

    def request_delete_batch(self, names: Sequence[str]) -> Sequence[str]:
        boundary = uuid.uuid4().hex
        parts = (
            f"--{boundary}\r\nContent-Type: application/http\r\nContent-ID: <{number}>\r\n\r\n"
            f"DELETE /storage/v1/b/{bucket}/o/{quote(key, safe='')} HTTP/1.1\r\n\r\n\r\n"
            for number, (bucket, _, key) in enumerate(name.partition("/") for name in names)
        )
        _, answer = self.filesystem.call(
            "POST",
            f"{self._host}/batch/storage/v1",
            headers={"Content-Type": f"multipart/mixed; boundary={boundary}"},
            data=f"{''.join(parts)}--{boundary}--\r\n",
        )
        statuses = re.findall(rb"^HTTP/[\d.]+ (\d+)", answer, re.MULTILINE)  # in the same order
        if len(statuses) != len(names):
            return names
        return [name for name, status in zip(names, statuses) if status not in _GONE]

    @property
    def _host(self) -> str:
        return str(self.filesystem.base).removesuffix("/storage/v1/")

    def _json(self, path: str, *names: str, **query: str | None) -> Any:
        return self.filesystem.call("GET", path, *names, json_out=True, **query)


def _described(bucket: str, found: Mapping[str, Any]) -> ObjectInfo:
    modified = datetime.datetime.fromisoformat(found["updated"]).timestamp()  # it ends in Z
    return ObjectInfo(
        f"{bucket}/{found['name']}", int(found["size"]), modified, str(found["generation"])
    )
