"""A tf.Transform analyzer of exact percentiles, in memory that does not grow with the values.

`tft.quantiles` is approximate, and depends on the order of the batches. Here each float32 becomes
four bytes that sort as it does, and waits in staging. A pass counts the next byte of the values
that begin as a wanted one does, so four passes find that value.
"""

import dataclasses
import functools
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import tensorflow as tf

from schemas.errors import JobError
from transforms.analyze.tensorflow_import import import_tft
from transforms.io import storage
from transforms.staging import checksums
from transforms.staging.folder import Staging
from transforms.staging.mailbox import Mailbox
from transforms.staging.stop_flag import StopFlag

tft = import_tft()

_SIGN = np.uint32(1 << 31)
_NAN = np.uint32(0xFFFFFFFF)  # no number has these bytes


def percentiles(
    tables: Sequence[tf.Tensor], percents: Sequence[float], staging: Staging
) -> list[tf.Tensor]:
    """float64 [percents, columns] of each float32 [rows, columns], as `np.nanpercentile` gives.

    A column without values gets 0.
    """
    widths = [table.shape[1] for table in tables]
    [found] = tft.experimental.ptransform_analyzer(
        list(tables),
        Select(sum(widths), percents, staging),
        output_dtypes=[tf.float64],
        output_shapes=[[len(percents), sum(widths)]],
        name="percentiles",
    )
    return list(tf.split(found, widths, 1))


class _Counts(NamedTuple):
    """A key is a column, and below it the leading bytes of a value. The keys are sorted."""

    keys: np.ndarray
    counts: np.ndarray


class _Wanted(NamedTuple):
    """The two values on either side of each percentile, as far as they are known.

    Attributes:
        keys: [2, percents, columns]
        sizes: How many values have each key.
        ranks: Which of those it is.
        weights: [percents, columns], of the upper value.
    """

    keys: np.ndarray
    sizes: np.ndarray
    ranks: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(eq=False)
class Select(beam.PTransform):
    """Batches, each a sequence of tables, to the percentiles of all their columns."""

    columns: int
    percents: Sequence[float]
    staging: Staging

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        paths = batches | "Spill" >> beam.Map(_spilled, self.staging)

        def counted(known: int, *wanted: object) -> beam.PCollection:
            return (
                paths
                | f"Count{known}" >> beam.Map(_counted, self.staging, known, *wanted)
                | f"Add{known}" >> beam.CombineGlobally(_AddUp()).without_defaults()
            )

        wanted = counted(0) | "Narrow0" >> beam.Map(_first_byte, self.columns, self.percents)
        for known in (1, 2, 3):
            side = beam.pvalue.AsSingleton(wanted)
            narrow = beam.Map(_next_byte, side, self.staging)
            wanted = counted(known, side) | f"Narrow{known}" >> narrow
        return wanted | "Interpolate" >> beam.Map(_interpolated)


def _spilled(tables: Sequence[np.ndarray], staging: Staging) -> str:
    def sortable(values: np.ndarray) -> np.ndarray:
        bits = (values + np.float32(0)).view(np.uint32)  # -0 is 0
        return np.where(np.isnan(values), _NAN, np.where(bits & _SIGN, ~bits, bits | _SIGN))

    np.savez(file := io.BytesIO(), *map(sortable, tables))
    path = staging.locate(staging.new_name("percentiles"))
    with Mailbox(staging).reporting_errors():
        storage.write(path, checksums.sealed(file.getvalue()))
    return path


def _counted(path: str, staging: Staging, known: int, wanted: _Wanted | None = None) -> _Counts:
    """By one byte more than is `known`."""
    StopFlag(staging).check()
    with Mailbox(staging).reporting_errors():
        tables = np.load(io.BytesIO(checksums.unsealed(storage.read(path), path)))
    found, first = [], 0
    for bits in tables.values():
        columns = np.arange(first, first := first + bits.shape[1])
        keys = (bits + (columns << 32)) >> (24 - 8 * known)
        is_counted = bits != _NAN
        if wanted:
            begun = keys >> 8
            own = wanted.keys[..., columns].reshape(-1, len(columns))
            is_counted &= functools.reduce(np.logical_or, (begun == row for row in own))
        found.append(keys[is_counted])
    return _Counts(*np.unique(np.concatenate(found), return_counts=True))


class _AddUp(beam.CombineFn):
    def create_accumulator(self) -> _Counts:
        return _Counts(np.zeros(0, np.int64), np.zeros(0, np.int64))

    def add_input(self, total: _Counts, part: _Counts) -> _Counts:
        keys, counts = map(np.concatenate, zip(total, part, strict=True))
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        return _Counts(keys[order[starts]], np.add.reduceat(counts[order], starts))

    def merge_accumulators(self, parts: Iterable[_Counts]) -> _Counts:
        return functools.reduce(self.add_input, parts)

    def extract_output(self, total: _Counts) -> _Counts:
        return total


def _first_byte(total: _Counts, columns: int, percents: Sequence[float]) -> _Wanted:
    sizes = np.bincount(total.keys >> 8, total.counts, columns).astype(np.int64)
    places = np.outer(percents, np.maximum(sizes - 1, 0)) / 100
    ranks = np.stack([np.floor(places), np.ceil(places)]).astype(np.int64)
    keys, sizes, ranks = np.broadcast_arrays(np.arange(columns), sizes, ranks)
    return _narrowed(total, _Wanted(keys, sizes, ranks, places % 1))


def _next_byte(total: _Counts, wanted: _Wanted, staging: Staging) -> _Wanted:
    with Mailbox(staging).reporting_errors():
        return _narrowed(total, wanted)


def _narrowed(total: _Counts, wanted: _Wanted) -> _Wanted:
    before = np.concatenate([[0], np.cumsum(total.counts)])
    start, stop = (before[np.searchsorted(total.keys, (wanted.keys + n) << 8)] for n in (0, 1))
    if (stop - start != wanted.sizes).any():
        raise JobError(
            "the runner lost or repeated values while it found the percentiles, so nothing is "
            "published. The same command continues the work."
        )
    keys, sizes, ranks = wanted.keys << 8, wanted.sizes.copy(), wanted.ranks.copy()
    has = sizes > 0
    places = (start + ranks)[has]
    cells = np.searchsorted(before, places, "right") - 1
    keys[has], sizes[has] = total.keys[cells], total.counts[cells]
    ranks[has] = places - before[cells]
    return _Wanted(keys, sizes, ranks, wanted.weights)


def _interpolated(wanted: _Wanted) -> np.ndarray:
    bits = np.where(wanted.sizes > 0, wanted.keys.astype(np.uint32), _SIGN)
    low, high = np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float32).astype(np.float64)
    return np.asarray(low + (high - low) * wanted.weights)
