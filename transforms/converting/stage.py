"""The stage of `shardmill convert`, which writes each shard's values in another format."""

import dataclasses
import hashlib
import io
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, cast

import numpy as np

from schemas.errors import JobError
from shardmill import storage
from shardmill.errors import DataLossError
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest
from shardmill.reading.arrays import ArrayOptions, LocatedRecord, decode_batch
from shardmill.reading.selection import Selection
from transforms.converting.formats import Batch, Format
from transforms.editing.copying import PublishedShard
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue
from transforms.tasks import Stage, Task

# A batch ends at either limit. The bytes are those of the stored records, before any scaling.
_BATCH_RECORDS = 4096
_BATCH_BYTES = 2 << 20


@dataclasses.dataclass(frozen=True)
class PlannedShard:
    """A shard to convert.

    Attributes:
        entry: The shard's entry in the manifest.
        splits: The converted splits that list the shard. Folds share their shards.
    """

    entry: dict[str, Any]
    splits: list[str]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The work of a conversion.

    Attributes:
        features: All features of each converted split, by the split's name in the manifest.
        wanted: The names of the features to convert, or an empty list for all.
    """

    shards: list[PlannedShard]
    features: dict[str, dict[str, Feature]]
    wanted: list[str]

    def features_of(self, split: str) -> dict[str, Feature]:
        """Returns the features of a split that are converted, in the order of their columns."""
        available = self.features[split]
        return {name: available[name] for name in self.wanted or available}


@dataclasses.dataclass(frozen=True)
class StagedShard:
    """A converted shard in staging.

    Attributes:
        paths: The path of a copy of the file for each split that lists the shard.
        binary: The string features that have a value in this shard which is not UTF-8.
    """

    paths: dict[str, str]
    num_bytes: int
    sha256: str
    binary: list[str]


@dataclasses.dataclass(frozen=True)
class Converted:
    """The converted shards, in the order of the plan."""

    shards: list[StagedShard]

    @property
    def binary(self) -> frozenset[str]:
        return frozenset(name for shard in self.shards for name in shard.binary)


@dataclasses.dataclass
class ConvertShards(Stage[StagedValue[Plan], Converted]):
    """Converts each shard in a task of its own.

    Attributes:
        folder: The data set's folder or URL, which is only read.
    """

    staging: Staging
    folder: str
    format: Format
    task_noun = "shards"
    progress_name = "convert"

    def list_tasks(self, state: StagedValue[Plan]) -> list[Task]:
        shards = enumerate(state.load().shards)
        return [Task(str(number), shard.entry["num_bytes"], number) for number, shard in shards]

    def run_task(self, state: StagedValue[Plan], work: int) -> StagedShard:
        plan = state.load()
        shard = plan.shards[work]
        features = plan.features_of(shard.splits[0])
        # The staged names have no suffix, so that no tool's search for its files finds them.
        paths = {
            split: self.staging.locate(self.staging.new_name("files")) for split in shard.splits
        }
        first, *copies = paths.values()
        binary: set[str] = set()

        def batches() -> Iterator[Batch]:
            for batch in self._batches(shard.entry, plan.features[shard.splits[0]], features):
                RunControl(self.staging).raise_if_stopped()
                binary.update(_not_text(features, batch))
                yield batch

        with storage.create(first) as file:
            hashing = _HashingFile(file)
            self.format.write(cast(IO[bytes], hashing), features, batches())
        for copy in copies:
            with storage.open_read(first, hashing.tell()) as source, storage.create(copy) as target:
                shutil.copyfileobj(source, target)
        return StagedShard(paths, hashing.tell(), hashing.hash.hexdigest(), sorted(binary))

    def combine(self, state: StagedValue[Plan], results: list[StagedShard]) -> Converted:
        return Converted(results)

    def _batches(
        self, entry: dict[str, Any], available: dict[str, Feature], wanted: Iterable[str]
    ) -> Iterator[Batch]:
        """Yields a shard's records in their stored order, decoded by the code of the readers."""
        # Without a reader's options, decoding needs nothing from the manifest but the features.
        manifest = Manifest(self.folder, {}, {})
        options = ArrayOptions(Selection(manifest, available, tuple(wanted), groups=()))
        path = manifest.locate(entry["path"])
        records: list[LocatedRecord] = []
        size = 0
        try:
            for data in PublishedShard(self.folder, entry).records():
                records.append((path, data))
                size += len(data)
                if size >= _BATCH_BYTES or len(records) == _BATCH_RECORDS:
                    yield decode_batch(options, records)
                    records, size = [], 0
            if records:
                yield decode_batch(options, records)
        except DataLossError as error:
            raise JobError(str(error)) from None


def _not_text(features: Mapping[str, Feature], batch: Batch) -> Iterator[str]:
    """Yields the name of each string feature that has a value in the batch which is not UTF-8."""
    for name, feature in features.items():
        if feature.dtype == "string":
            values = np.concatenate(batch[name]) if feature.varies else batch[name]
            try:
                b"\n".join(values.ravel()).decode()
            except UnicodeDecodeError:
                yield name


class _HashingFile(io.RawIOBase):
    """Passes what is written on to another file, and keeps its size and its SHA-256."""

    def __init__(self, file: IO[bytes]) -> None:
        self.hash = hashlib.sha256()
        self._file = file
        self._size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        size = memoryview(data).nbytes
        self._file.write(data)
        self.hash.update(data)
        self._size += size
        return size

    def tell(self) -> int:
        return self._size
