"""What the write stage is told and what it gives."""

import dataclasses
import math

from shardmill.format.index import IndexFile
from transforms.analyze.analysis import Analysis, Scaling
from transforms.decode.tally import Decoded
from transforms.shuffle.repeats import Repeats
from transforms.staging.values import StagedValue


@dataclasses.dataclass(frozen=True)
class ShardSettings:
    """
    Attributes:
        name: What the shards' names start with.
        size: About this many bytes a shard, unless `count` gives their number for each split.
        per_channel: Whether a value is held against its channel's range, or its feature's.
        dtype, scaling: `--dtype`, and the scaling by which the size of float16 is estimated.
    """

    name: str
    compression: str
    size: int
    count: int | None
    per_channel: bool
    dtype: str | None = None
    scaling: Scaling | None = None

    def count_for(self, num_records: int, num_bytes: int) -> int:
        """For a split of this size on disk. No shard is empty."""
        return min(self.count or math.ceil(num_bytes / self.size), num_records)


@dataclasses.dataclass(frozen=True)
class Receipt:
    """One finished shard.

    Attributes:
        path: Its final name.
        staged: Where it is now, relative to the staging folder.
        index: With its final name. It is staged beside the shard.
        ranges: With another run's statistics: each feature's `values`, and those `outside` them.
    """

    split: str
    path: str
    staged: str
    num_records: int
    num_bytes: int
    sha256: str
    index: IndexFile
    ranges: dict[str, dict[str, int]]

    @property
    def staged_index(self) -> str:
        return f"{self.staged}.index"


@dataclasses.dataclass(frozen=True)
class Written:
    decoded: Decoded
    analysis: Analysis
    receipts: StagedValue[list[Receipt]]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """All that publishing needs to know of a pipeline's work."""

    written: Written
    repeats: StagedValue[Repeats]
