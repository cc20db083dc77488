"""Reads the list of a data set's input files, which lies beside the manifest."""

import json
from collections.abc import Iterator
from typing import Any

from shardmill import storage
from shardmill.errors import ManifestError
from shardmill.format.inflate import StreamError, inflated

_KEYS_OF_INPUTS = ("path", "name", "size", "modified", "role")
_BATCH_BYTES = 1 << 16  # the rows of a larger batch do not fit the processor's cache


def read_inputs(path: str, num_runs: int) -> list[dict[str, Any]]:
    """Returns the value of `manifest["inputs"]`: the files that the first `num_runs` runs read.

    Args:
        path: The whole path of the list that the manifest names as `contents.files`.
    """
    return [
        {key: row[key] for key in _KEYS_OF_INPUTS}
        for row in read_rows(path)
        if row["role"] != "copy" and row["run"] < num_runs
    ]


def read_rows(path: str) -> Iterator[Any]:
    """Yields the values in a GZIP file of JSON lines. A damaged file is a `ManifestError`."""
    try:
        with storage.open_read(path) as file:
            text = inflated(file, "gzip")
            while lines := text.readlines(_BATCH_BYTES):  # one call parses many lines much faster
                yield from json.loads(b"[" + b",".join(lines) + b"]")
    except (StreamError, ValueError):
        raise ManifestError(f"{path} is damaged") from None
