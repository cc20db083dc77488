"""Fills and reads the bucket with boto3 alone. It runs on a host, as `python -m`.

The tests' own process is outside the hosts' network, and so cannot reach the store.
"""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

BUCKET = "bucket"
_client = boto3.client("s3", config=botocore.config.Config(retries={"total_max_attempts": 1}))


def create() -> None:
    """Makes the bucket, and returns once the store, which may still be starting, takes objects."""
    failures = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)
    while True:
        with contextlib.suppress(*failures):
            _client.create_bucket(Bucket=BUCKET)
        with contextlib.suppress(*failures):
            _client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        time.sleep(0.2)


def upload(folder: str) -> None:
    """Stores each file of a folder under its relative path."""
    for path in Path(folder).rglob("*"):
        if path.is_file():
            key = str(path.relative_to(folder))
            _client.put_object(Bucket=BUCKET, Key=key, Body=path.read_bytes())


def download(prefix: str, folder: str) -> None:
    """Writes each object whose key starts with the prefix into a folder."""
    for key in _keys(prefix):
        path = Path(folder, key.removeprefix(prefix))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_client.get_object(Bucket=BUCKET, Key=key)["Body"].read())


def wait_for(prefix: str, pattern: str) -> None:
    """Returns once a key starts with the prefix and contains the regular expression."""
    while not any(re.search(pattern, key) for key in _keys(prefix)):
        time.sleep(0.1)


def _keys(prefix: str) -> Iterator[str]:
    for page in _client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix):
        for found in page.get("Contents", []):
            yield found["Key"]


if __name__ == "__main__":
    commands = {command.__name__: command for command in (create, upload, download, wait_for)}
    commands[sys.argv[1]](*sys.argv[2:])
