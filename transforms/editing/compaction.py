"""The stage of `shardmill compact`, which merges small shards into full ones and mixes them.

Each new shard takes its share of every small shard, and shuffles what it has taken. The records of
a shard are in a random order already, so any stretch of them is a fair sample. Every new shard is
therefore a fair sample of all the runs that it merges, and no task needs another task's records.
"""

import array
import collections
import dataclasses
import math
import posixpath
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from shardmill.format.features import Feature
from transforms.editing.copying import CopiedShard, PublishedShard, copy_records
from transforms.io.units import digest
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue
from transforms.tasks import Stage, Task

# A small shard is read in one piece for each shard that its merge writes. This limit keeps the
# number of reads in proportion to the number of small shards.
_MAX_SHARDS_OF_MERGE = 32
_MEMORY_BYTES = 32 << 20  # beyond this, a task's records wait in a temporary file


@dataclasses.dataclass(frozen=True)
class Merge:
    """Small shards of one folder, and the number of shards that they become.

    Attributes:
        sources: The entries of the small shards, from `provenance.splits_with_runs`.
        label: The feature that their indexes list.
    """

    sources: list[dict[str, Any]]
    num_shards: int
    label: Feature | None

    @property
    def folder(self) -> str:
        """The folder of the shards, which is a split or a part that several splits share."""
        return str(posixpath.dirname(self.sources[0]["path"]))

    def stretches(self, number: int) -> Iterator[tuple[int, int]]:
        """Yields, for each source, the start and the stop of the records that a new shard takes.

        Each new shard gets as many records as if those of all sources were dealt out in turn. So
        the new shards differ by at most one record, even if each source has only one.
        """
        count, dealt = self.num_shards, 0
        for source in self.sources:
            whole, rest = divmod(source["num_records"], count)
            sizes = [whole + ((shard - dealt) % count < rest) for shard in range(number + 1)]
            yield sum(sizes[:-1]), sum(sizes)
            dealt += source["num_records"]


def plan_merges(
    shards: Sequence[dict[str, Any]],
    labels: Mapping[str, Feature | None],
    shard_size: int,
    min_shards: int = 1,
) -> list[Merge]:
    """Returns the merges of the shards under half of `shard_size`, wherever fewer shards result.

    Args:
        shards: The entry of each shard of the data set, once.
        labels: The feature that each shard's index lists, by the shard's path.
        shard_size: The size on disk that a new shard should have at most.
        min_shards: The least number of shards that the small shards of a folder become.
    """
    by_folder = collections.defaultdict(list)
    for entry in shards:
        if 2 * entry["num_bytes"] < shard_size:
            by_folder[posixpath.dirname(entry["path"])].append(entry)
    merges = []
    for _, small in sorted(by_folder.items()):
        count = max(math.ceil(sum(e["num_bytes"] for e in small) / shard_size), min_shards)
        if count < len(small):
            label = labels[small[0]["path"]]
            merges += [Merge(sources, n, label) for sources, n in _divided(small, count)]
    return merges


def _divided(small: list[dict[str, Any]], count: int) -> list[tuple[list[dict[str, Any]], int]]:
    """Divides a folder's small shards, and the `count` new shards, among as few merges as may be.

    Each shard goes to the merge that is least full, so every merge has old runs and new ones.
    """
    num_merges = math.ceil(count / _MAX_SHARDS_OF_MERGE)
    counts = [len(range(first, count, num_merges)) for first in range(num_merges)]
    sources: list[list[dict[str, Any]]] = [[] for _ in counts]
    sizes = np.zeros(num_merges)
    for entry in small:
        emptiest = int(np.argmin(sizes / counts))
        sources[emptiest].append(entry)
        sizes[emptiest] += entry["num_bytes"]
    return [(own, min(n, len(own))) for own, n in zip(sources, counts)]


@dataclasses.dataclass(frozen=True)
class Compacted:
    """The new shards of all merges, in the order of the merges."""

    shards: list[CopiedShard]


@dataclasses.dataclass
class MergeShards(Stage[StagedValue[list[Merge]], Compacted]):
    """Takes the planned merges, and writes each of their new shards in a task of its own.

    Attributes:
        folder: The data set's folder or URL.
        compression: The data set's `--compression`.
    """

    staging: Staging
    folder: str
    compression: str
    task_noun = "shards"
    progress_name = "compact"

    def list_tasks(self, state: StagedValue[list[Merge]]) -> list[Task]:
        tasks: list[Task] = []
        for place, merge in enumerate(state.load()):
            weight = sum(source["num_bytes"] for source in merge.sources) // merge.num_shards
            tasks += [Task(f"{place}-{n}", weight, (place, n)) for n in range(merge.num_shards)]
        return tasks

    def run_task(self, state: StagedValue[list[Merge]], work: tuple[int, int]) -> CopiedShard:
        place, number = work
        merge = state.load()[place]
        with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as file:
            offsets, runs = self._gather(merge, number, file)
            seed = int(digest([source["sha256"] for source in merge.sources], number)[:16], 16)
            # A bit generator's raw output is the same in every NumPy release; `permutation` is not.
            order = np.argsort(np.random.PCG64(seed).random_raw(len(runs)), kind="stable")
            records = _read_in_order(file, offsets, order)
            return copy_records(self.staging, records, runs[order], self.compression, merge.label)

    def combine(self, state: StagedValue[list[Merge]], results: list[CopiedShard]) -> Compacted:
        return Compacted(results)

    def _gather(
        self, merge: Merge, number: int, file: IO[bytes]
    ) -> tuple[Sequence[int], np.ndarray]:
        """Writes the records of one new shard into `file`, one after another.

        Returns:
            The offset of each record and of the file's end, and the run of each record.
        """
        offsets, runs = array.array("q", [0]), []
        records: Iterator[bytes]
        for place, (start, stop) in enumerate(merge.stretches(number)):
            source = PublishedShard(self.folder, merge.sources[place])
            # One task reads each source whole. That checks its SHA-256, so that a shard that was
            # tampered with does not get a new and valid hash.
            if place % merge.num_shards == number:
                records = (data for n, data in enumerate(source.records()) if start <= n < stop)
            elif start < stop:
                records = source.records_between(start, stop)
            else:
                continue
            RunControl(self.staging).raise_if_stopped()
            for data in records:
                offsets.append(offsets[-1] + file.write(data))
            runs.append(source.runs()[start:stop].copy())  # a view would hold on to all of them
        return offsets, np.concatenate(runs)


def _read_in_order(file: IO[bytes], offsets: Sequence[int], order: np.ndarray) -> Iterator[bytes]:
    for number in order:
        file.seek(offsets[number])
        yield file.read(offsets[number + 1] - offsets[number])
