"""Beam's file system for a scheme, set up so that many small calls are affordable."""

import functools
import os
from typing import Any


@functools.cache
def filesystem_for(scheme: str, process: int) -> Any:
    """`scheme` is such as `gs://`, or empty for local paths. No client survives into a fork."""
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import PipelineOptions

    if scheme and FileSystems._pipeline_options is None:  # the S3 client needs some
        FileSystems.set_options(PipelineOptions([]))
    if scheme == "gs://" and os.environ.get("STORAGE_EMULATOR_HOST"):
        from apache_beam.internal.gcp import auth

        # An emulator needs no credentials, and Beam would look for them for half a minute.
        auth._Credentials._credentials_init = True
    if scheme == "s3://":
        _share_s3_connections()
    try:
        return FileSystems.get_filesystem(scheme)
    except ValueError:
        raise OSError(f"Beam has no file system for {scheme}; is its extra installed?") from None


@functools.cache
def _share_s3_connections() -> None:
    """Beam builds a boto3 client for every call, which takes far longer than most calls do."""
    from apache_beam.io.aws.clients.s3 import boto3_client

    if boto3_client.boto3 is None:
        raise OSError("s3:// needs shardmill's extra s3")
    connect = boto3_client.Client.__init__
    latest: list[tuple[Any, int, dict[str, Any]]] = []

    def reconnect(client: Any, options: Any) -> None:
        for known, process, state in latest[:]:
            if known is options and process == os.getpid():
                vars(client).update(state)  # boto3's own client is safe to share
                return
        connect(client, options)
        latest[:] = [(options, os.getpid(), dict(vars(client)))]

    boto3_client.Client.__init__ = reconnect
