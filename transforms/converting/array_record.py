"""The format `arrayrecord`: the Examples and the description of `tfds`, in files for Grain."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

from schemas.errors import UsageError
from shardmill.format.features import Feature
from transforms.converting.formats import Batch
from transforms.converting.tfds import TfdsFormat, serialized_examples

# Grain reads single records, so each record must be compressed by itself.
_WRITER_OPTIONS = "group_size:1,zstd:1"


class ArrayRecordFormat(TfdsFormat):
    """A folder for TFDS's `as_data_source`, whose files Grain's `ArrayRecordDataSource` opens."""

    name = "arrayrecord"
    file_format = "array_record"

    def check(self, features: Mapping[str, Feature]) -> None:
        _writer_class()

    def write(
        self, file: IO[bytes], features: Mapping[str, Feature], batches: Iterable[Batch]
    ) -> None:
        # The library writes only to a path, and `file` may be an upload to an object store.
        with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
            path = os.path.join(folder, "shard.array_record")
            with contextlib.closing(_writer_class()(path, _WRITER_OPTIONS)) as writer:
                for example in serialized_examples(features, batches):
                    writer.write(example)
            with open(path, "rb") as written:
                shutil.copyfileobj(written, file)


def _writer_class() -> Any:
    try:
        from array_record.python.array_record_module import ArrayRecordWriter
    except ImportError:
        raise UsageError(
            "--format arrayrecord needs array-record, on every worker too. Install shardmill with "
            "its extra: pip install '.[arrayrecord]' in a checkout, or pip install array-record."
        ) from None
    return ArrayRecordWriter
