"""The merge stage: a second round of sorting, for a split that has very many sorted chunks.

The writer of a shard reads a piece of every chunk. With thousands of chunks those pieces become
tiny and countless, so groups of chunks are first merged, one range of sort keys at a time. A split
of up to `MAX_CHUNKS` chunks has no tasks here.
"""

import dataclasses
import math
from typing import NamedTuple

from shardmill import storage
from transforms.decode.tally import Decoded
from transforms.staging import chunks
from transforms.staging.chunks import SortedChunk
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, stage_value
from transforms.tasks import Stage, Task

MAX_CHUNKS = 256


@dataclasses.dataclass(frozen=True)
class Merged(Decoded):
    """The state of a run after merging. `merged_chunks` has only the splits that were merged."""

    merged_chunks: StagedValue[dict[str, list[SortedChunk]]]

    def chunks_to_write(self, split: str) -> list[SortedChunk]:
        """Returns the chunks that a split's shards are written from."""
        return self.merged_chunks.load().get(split, self.splits[split].chunks)


class _Merge(NamedTuple):
    """One task: a range of a split's chunks, and the range of buckets to take from them."""

    split: str
    chunks: range
    buckets: range


@dataclasses.dataclass(frozen=True)
class MergeChunks(Stage[Decoded, Merged]):
    """Takes a `Decoded` run and gives a `Merged` one."""

    staging: Staging
    task_noun = "merges"

    def list_tasks(self, state: Decoded) -> list[Task]:
        tasks: list[Task] = []
        for name, split in state.splits.items():
            if len(split.chunks) <= MAX_CHUNKS:
                continue
            group_size = math.isqrt(len(split.chunks)) + 1
            for first in range(0, len(split.chunks), group_size):
                size = sum(chunk.num_bytes for chunk in split.chunks[first : first + group_size])
                num_ranges = math.ceil(size / chunks.CHUNK_BYTES)
                step = math.ceil(chunks.NUM_BUCKETS / num_ranges)
                for start in range(0, chunks.NUM_BUCKETS, step):
                    work = _Merge(
                        name, range(first, first + group_size), range(start, start + step)
                    )
                    tasks.append(Task(str(len(tasks)), size // num_ranges, work))
        return tasks

    def run_task(self, state: Decoded, work: _Merge) -> tuple[str, list[SortedChunk]]:
        group = state.splits[work.split].chunks[work.chunks.start : work.chunks.stop]
        features, merged = state.staged_features(work.split), []
        bounds = [work.buckets.start, work.buckets.stop]
        for columns in chunks.read_sorted(self.staging.root, group, features, bounds):
            path = self.staging.new_name("merged")
            with storage.create(self.staging.locate(path)) as file:
                merged.append(chunks.write_chunk(file, 0, path, group[0].order, features, columns))
        return work.split, merged

    def combine(self, state: Decoded, results: list[tuple[str, list[SortedChunk]]]) -> Merged:
        by_split: dict[str, list[SortedChunk]] = {}
        for split, merged in results:
            by_split.setdefault(split, []).extend(merged)
        staged = stage_value(self.staging, "merged", by_split, dict[str, list[SortedChunk]])
        return Merged(**vars(state), merged_chunks=staged)
