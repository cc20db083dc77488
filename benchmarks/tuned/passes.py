"""What the jobs share: the processes, min/max, the second pass and the shards."""

import collections
import contextlib
import dataclasses
import json
import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from shardmill.format.features import Feature
from shardmill.format.records import framed
from transforms.write.example_encoder import encode_examples

CORES = len(os.sched_getaffinity(0))
IN_FLIGHT = 3 * CORES  # tasks; the next is not drawn until the oldest of so many has ended

Ranges = dict[str, tuple[float, float]]


class Batch(NamedTuple):
    split: str
    columns: dict[str, Any]
    ranges: Ranges  # of the real values, for the training split only
    real: Any = None  # [records, steps]; the other steps are padding, and stay 0


@dataclasses.dataclass(frozen=True)
class Job:
    features: Sequence[Feature]
    decode: Callable[[Any], Iterable[Batch]]
    scaled: bool = False  # to [-1, 1]; without it, one pass is enough


def convert(job: Job, tasks: Iterable[Any], output: Path) -> None:
    output.mkdir(parents=True)
    with (
        tempfile.TemporaryDirectory(dir=output) as temporary,
        ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as pool,
    ):
        spool = Path(temporary)
        ranges: Ranges = {}
        running: collections.deque[Future[Ranges]] = collections.deque()
        for number, task in enumerate(tasks):
            running.append(pool.submit(_decode, job, task, spool if job.scaled else output, number))
            if len(running) == IN_FLIGHT:
                _widen(ranges, running.popleft().result())
        for future in running:
            _widen(ranges, future.result())
        files = sorted(spool.iterdir())
        shards = min(len(files), 8 * CORES)
        for written in [
            pool.submit(_rescale, job, files[n::shards], ranges, output, n) for n in range(shards)
        ]:
            written.result()
    (output / "ranges.json").write_text(json.dumps(ranges))


def range_of(values: np.ndarray) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (np.inf, -np.inf)


def _widen(ranges: Ranges, others: Ranges) -> None:
    for name, (low, high) in others.items():
        known = ranges.get(name, (low, high))
        ranges[name] = min(known[0], low), max(known[1], high)


def _decode(job: Job, task: Any, folder: Path, number: int) -> Ranges:
    ranges: Ranges = {}

    def batches() -> Iterator[Batch]:
        for batch in job.decode(task):
            _widen(ranges, batch.ranges)
            yield batch

    if job.scaled:
        with (folder / f"{number:06}").open("wb") as file:
            for batch in batches():
                pickle.dump(batch, file, protocol=5)
    else:
        _write(job, batches(), folder, number)
    return ranges


def _rescale(job: Job, files: list[Path], ranges: Ranges, output: Path, number: int) -> None:
    _write(job, _scaled(files, ranges), output, number)


def _scaled(files: list[Path], ranges: Ranges) -> Iterator[Batch]:
    for path in files:
        with path.open("rb") as file:
            while file.peek(1):
                batch: Batch = pickle.load(file)
                for name, (low, high) in ranges.items():
                    values, scale = batch.columns[name], 2 / ((high - low) or 1)
                    values *= np.float32(scale)
                    values -= np.float32(low * scale + 1)
                    if batch.real is not None:
                        values[~batch.real] = 0
                yield batch
        path.unlink()


def _write(job: Job, batches: Iterable[Batch], output: Path, number: int) -> None:
    features = {feature.name: feature for feature in job.features}
    with contextlib.ExitStack() as stack:
        shards = {}
        for batch in batches:
            if batch.split not in shards:
                path = output / f"{batch.split}-{number:05}.tfrecord.gz"
                file = stack.enter_context(path.open("wb"))
                shards[batch.split] = file, isal_zlib.compressobj(1, wbits=31)
            file, compressor = shards[batch.split]
            records = encode_examples(features, batch.columns)
            file.write(compressor.compress(b"".join(p for r in records for p in framed(r))))
        for file, compressor in shards.values():
            file.write(compressor.flush())
