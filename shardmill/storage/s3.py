"""S3, through s3fs's client and its retries.

s3fs's own methods also look for a folder of each name, ask for an object's size before they read
or copy it, take names for patterns when they delete several, and drop the errors of single keys.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.storage.objects import BucketStore, ObjectInfo
from shardmill.storage.options import StorageOptions, merged
from shardmill.storage.s3_shortcut import shortcut_of

_ONE_COPY_BYTES = 150 << 20  # above it, s3fs copies in parts
# Several tasks in one process may each make `parallel_requests` at once. botocore's default is 10.
_CONNECTIONS = 8 * BucketStore.parallel_requests


class S3Store(BucketStore):
    """The store behind `s3://`. `options` are the arguments of s3fs."""

    delete_batch_size = 1000

    def __init__(self, options: StorageOptions) -> None:
        import fsspec

        defaults = {
            "use_listings_cache": False,
            "max_concurrency": 1,  # with more, s3fs asks for the size before each read
            "fixed_upload_size": True,  # Cloudflare R2 refuses parts of different sizes
            "config_kwargs": {"max_pool_connections": _CONNECTIONS},
        }
        super().__init__(fsspec.filesystem("s3", **merged(defaults, options)))
        # A user's own session may have event handlers, which have to see every request.
        self._may_take_shortcut = options.get("session") is None

    def request_info(self, name: str) -> ObjectInfo:
        found = self._call("head_object", **_address(name))
        modified = found["LastModified"].timestamp()
        return ObjectInfo(name, found["ContentLength"], modified, found.get("ETag", ""))

    def request_start(self, name: str, count: int) -> tuple[bytes, float | None]:
        from fsspec.asyn import sync

        data, modified = sync(self.filesystem.loop, self._download_start, name, count)
        return data, modified

    async def _download_start(self, name: str, count: int) -> tuple[bytes, float | None]:
        bucket, _, key = name.partition("/")
        byte_range = f"bytes=0-{count - 1}"
        await self.filesystem.set_session()
        shortcut = shortcut_of(await self.filesystem.get_s3(bucket), bucket)
        if self._may_take_shortcut and (downloaded := await shortcut.download(key, byte_range)):
            return downloaded
        # fsspec's coroutines, such as `_call_s3` and `_cat_file`, have a leading underscore.
        with shortcut.learning(key):
            found = await self.filesystem._call_s3(
                "get_object", Bucket=bucket, Key=key, Range=byte_range, **self.filesystem.req_kw
            )
        try:
            with contextlib.closing(found["Body"]) as body:
                data = bytes(await body.read())
        except Exception:  # the connection broke, and s3fs's own read retries after that
            return await self.filesystem._cat_file(name, start=0, end=count), None
        return data, found["LastModified"].timestamp() if "LastModified" in found else None

    def request_list(self, folder: str) -> Iterator[ObjectInfo]:
        bucket, _, prefix = f"{folder}/".partition("/")
        more: dict[str, str] = {}
        while True:
            page = self._call("list_objects_v2", Bucket=bucket, Prefix=prefix, **more)
            for found in page.get("Contents", ()):
                modified = found["LastModified"].timestamp()
                yield ObjectInfo(f"{bucket}/{found['Key']}", found["Size"], modified)
            if not page.get("IsTruncated"):  # a page may be empty and not the last
                return
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def request_write_if(self, name: str, data: bytes, expected_version: str | None) -> None:
        if expected_version is None:
            self._put(name, data, IfNoneMatch="*")
            return
        try:
            self._put(name, data, IfMatch=expected_version)
        except OSError as error:
            # Ceph and DigitalOcean Spaces match an ETag only without its quotes. The second try is
            # conditional too, and is made only if the object still has the expected version.
            is_refused = _error_code(error) in ("PreconditionFailed", "412")
            if not is_refused or self.version(f"s3://{name}") != expected_version:
                raise
            self._put(name, data, IfMatch=expected_version.strip('"'))

    def _put(self, name: str, data: bytes, **condition: str) -> None:
        from botocore.exceptions import ParamValidationError

        try:
            self._call("put_object", Body=data, **_address(name), **condition)
        except ParamValidationError:  # a botocore from before S3 had conditional writes
            self.filesystem.pipe_file(name, data)
        except OSError as error:
            if _error_code(error) not in ("NotImplemented", "501"):
                raise
            self.filesystem.pipe_file(name, data)  # another maker's store

    def request_copy(self, source: str, target: str, size: int | None) -> None:
        if size is None or size > _ONE_COPY_BYTES:
            super().request_copy(source, target, size)
        else:
            self._call("copy_object", CopySource=_address(source), **_address(target))

    def request_delete_batch(self, names: Sequence[str]) -> Sequence[str]:
        bucket = _address(names[0])["Bucket"]
        keys = [{"Key": _address(name)["Key"]} for name in names]
        answer = self._call(
            "delete_objects", Bucket=bucket, Delete={"Objects": keys, "Quiet": True}
        )
        return [f"{bucket}/{failed['Key']}" for failed in answer.get("Errors", ())]

    def _call(self, method: str, **arguments: Any) -> Any:
        return self.filesystem.call_s3(method, **self.filesystem.req_kw, **arguments)


def _error_code(error: OSError) -> str:
    """Returns the code in the store's answer, such as `NoSuchKey`, or "" if it did not answer."""
    answer = getattr(error.__cause__, "response", None) or {}
    return str(answer.get("Error", {}).get("Code", ""))


def _address(name: str) -> dict[str, str]:
    bucket, _, key = name.partition("/")
    return {"Bucket": bucket, "Key": key}
