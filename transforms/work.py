"""What every step of one run knows: the settings, the job's code, and the staging folder.

Steps pass their results on through files in the staging folder, which is why the pipeline's graph
stays the same size for any input:

    units/      each finished unit's runs and counts; a later run reuses them
    <attempt>/  this run's plan, progress marks, merged runs, transform and shards
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from schemas import splits
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, some
from shardmill.format.features import Feature
from shardmill.locations import join
from transforms.decode.batches import Batch, Ledger
from transforms.decode.tally import Tally
from transforms.io import storage
from transforms.io.sources import Source


class Decoder(Protocol):
    """The part of a job that runs on the workers."""

    def takes(self, source: Source) -> bool: ...

    def decode(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]: ...


@dataclasses.dataclass(frozen=True)
class Scaling:
    """`--normalize`, `--range` and `--per-channel`."""

    normalize: str
    range: tuple[float, float]
    per_channel: bool


@dataclasses.dataclass(frozen=True)
class Work:
    """
    Attributes:
        staging: The staging folder.
        attempt: Names this run's folder in it.
        shard_name: What the shards' names start with.
        max_bad_records: The count that the limit amounts to, as far as planning can tell.
        max_bad_share: The limit, if it was given as a share of the records read.
        analyze: The pattern of splits to analyze; None for the default.
        frozen: The statistics come from another run, so values may fall outside them.
        appends: The records join a data set, so it is no fault if there are none.
        max_runs: A split with more runs has them merged before its shards are written.
    """

    decoder: Decoder
    preprocessing_fn: Callable[[dict[str, Any]], dict[str, Any]] | None
    staging: str
    attempt: str
    shard_name: str
    seed: int
    scaling: Scaling
    analyze: str | None
    frozen: bool
    appends: bool
    compression: str
    shard_size: int
    num_shards: int | None
    max_bad_records: float
    max_bad_share: float | None
    max_runs: int = 256

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def path(self, name: str) -> str:
        return join(self.staging, self.attempt, name)

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema.from_json(storage.read_json(self.path("schema.json")))

    @functools.cached_property
    def decoded(self) -> Tally:
        """The sum over all units, once decoding is done."""
        return _read_tally(self.path("decoded.json"))

    @functools.cached_property
    def classes(self) -> Sequence[str] | None:
        if self.schema.classes is not None or not self.schema.labels_are_names:
            return self.schema.classes
        return sorted({name for split in self.decoded.splits.values() for name in split.labels})

    def staged_features(self, split: str) -> dict[str, Feature]:
        return self.schema.staged_features(split) | self.decoded.splits[split].extra

    def analyzed_splits(self, available: Mapping[str, Any]) -> list[str]:
        if self.frozen:
            return []
        matched = splits.matching(self.analyze or splits.TRAINING, available)
        if self.analyze not in (None, splits.TRAINING) and not matched:
            names = some(sorted(available), limit=20)
            raise UsageError(f"--analyze {self.analyze} matches none of the splits: {names}")
        return sorted(matched or available)

    def shard_count(self, num_records: int, num_bytes: int) -> int:
        """For a split of this size on disk. No shard is empty."""
        return min(self.num_shards or math.ceil(num_bytes / self.shard_size), num_records)

    def mark(self, stage: str, task: str, weight: int, rejects: int = 0) -> None:
        """Records a finished task. All is in the name, so that one listing shows the progress."""
        storage.touch(self.path(f"progress/{stage}/{task}_{weight}_{rejects}"))

    def progress(self, stage: str) -> tuple[int, int]:
        """The weight and the rejects of a stage's finished tasks."""
        marks = [
            found.path.rsplit("_", 2) for found in storage.walk(self.path(f"progress/{stage}"))
        ]
        return sum(int(mark[1]) for mark in marks), sum(int(mark[2]) for mark in marks)

    def stop(self) -> None:
        """Tells every worker to leave the remaining units alone."""
        storage.touch(self.path("stop"))

    def is_stopped(self) -> bool:
        return storage.exists(self.path("stop"))

    def fail(self, error: JobError) -> NoReturn:
        """Leaves the error for the launcher, since runners wrap, cut or drop exceptions."""
        storage.write_json(self.path("failure.json"), [error.exit_status, str(error)])
        raise error

    def failure(self) -> JobError | None:
        if not storage.exists(self.path("failure.json")):
            return None
        status, message = storage.read_json(self.path("failure.json"))
        return UsageError(message) if status == UsageError.exit_status else JobError(message)


@functools.lru_cache(1)  # each step has its own copy of `Work`, and the path names the attempt
def _read_tally(path: str) -> Tally:
    return Tally.from_json(storage.read_json(path))
