"""A tf.Transform analyzer of exact percentiles, in memory that does not grow with the values.

`tft.quantiles` is approximate, and depends on the order of the batches. Here each float32 becomes
four bytes that sort as it does, and waits in staging. A pass counts the next byte of the values
that begin as a wanted one does, so four passes find that value.
"""

import dataclasses
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import tensorflow as tf

from schemas.errors import JobError
from shardmill import storage
from transforms.analyze.saved_transform import import_tft
from transforms.staging.control import RunControl
from transforms.staging.folder import (
    Staging,
    append_checksum,
    checksum,
    strip_checksum,
)

tft = import_tft()

_SIGN = np.uint32(1 << 31)
_NAN = np.uint32(0xFFFFFFFF)  # no number has these bytes
_GROUPS = 64  # the tasks of a pass; one step then adds up their counts


def exact_percentiles(
    tables: Sequence[tf.Tensor], percents: Sequence[float], staging: Staging
) -> list[tf.Tensor]:
    """float64 [percents, columns] of each float32 [rows, columns], as `np.nanpercentile` gives.

    A column without values gets 0.
    """
    widths = [table.shape[1] for table in tables]
    [found] = tft.experimental.ptransform_analyzer(
        list(tables),
        FindPercentiles(sum(widths), percents, staging),
        output_dtypes=[tf.float64],
        output_shapes=[[len(percents), sum(widths)]],
        name="percentiles",
    )
    return list(tf.split(found, widths, 1))


class _Search(NamedTuple):
    """The two values on either side of each percentile, as far as they are known.

    Attributes:
        leading: [2, percents, columns], the bytes that each begins with.
        sizes: How many values begin so.
        ranks: Which of those it is.
        weights: [percents, columns], of the upper value.
    """

    leading: np.ndarray
    sizes: np.ndarray
    ranks: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(eq=False)
class FindPercentiles(beam.PTransform):
    """Batches, each a sequence of tables, to the percentiles of all their columns."""

    columns: int
    percents: Sequence[float]
    staging: Staging

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        groups = batches | beam.Map(_stage_batch, self.staging) | beam.GroupByKey()
        sides: list[object] = []
        for known in range(4):
            wanted = (
                groups
                | f"Count{known}"
                >> beam.Map(_count_next_bytes, self.columns, self.staging, known, *sides)
                | f"Gather{known}" >> beam.combiners.ToList().without_defaults()
                | f"Narrow{known}" >> beam.Map(_narrow_search, self.percents, self.staging, *sides)
            )
            sides = [beam.pvalue.AsSingleton(wanted)]
        return wanted | beam.Map(_interpolated)


def _stage_batch(tables: Sequence[np.ndarray], staging: Staging) -> tuple[int, str]:
    """A group, which is the same when the runner does this again, and the path."""

    def sortable(values: np.ndarray) -> np.ndarray:
        bits = (values + np.float32(0)).view(np.uint32)  # -0 is 0
        return np.where(np.isnan(values), _NAN, np.where(bits & _SIGN, ~bits, bits | _SIGN))

    arrays = [np.ascontiguousarray(sortable(table)) for table in tables]
    return sum(map(checksum, arrays)) % _GROUPS, _saved(arrays, staging)


def _count_next_bytes(
    group: tuple[int, Iterable[str]],
    columns: int,
    staging: Staging,
    known: int,
    wanted: _Search | None = None,
) -> str:
    """Stages [wanted values, columns, 256]: how often each byte follows the `known` ones."""
    leading = wanted.leading.reshape(-1, columns) if wanted else np.zeros((1, columns), np.uint32)
    counts = np.zeros((*leading.shape, 256), np.int64)
    for path in group[1]:
        first = 0
        for bits in _loaded(path, staging):
            width, head = bits.shape[1], bits >> (24 - 8 * known)
            own = slice(first, first := first + width)
            cells = (head & 255) + 256 * np.arange(width, dtype=np.uint32)
            begun = np.where(bits == _NAN, _NAN, head >> 8)
            for row, total in zip(leading[:, own], counts[:, own], strict=True):
                total += np.bincount(cells[begun == row], minlength=total.size).reshape(-1, 256)
    return _saved([counts.astype(np.min_scalar_type(counts.max()))], staging)


def _narrow_search(
    paths: Iterable[str],
    percents: Sequence[float],
    staging: Staging,
    wanted: _Search | None = None,
) -> _Search:
    """By one more byte."""
    counts = sum(own.astype(np.int64) for path in paths for own in _loaded(path, staging))
    wanted = wanted or _unknown(np.sum(counts, (0, 2)), percents)
    counts = np.resize(counts, (*wanted.sizes.shape, 256))  # at first, one row is for all
    if (counts.sum(-1) != wanted.sizes).any():
        with RunControl(staging).supervising():
            raise JobError(
                "the runner lost or repeated values while it found the percentiles, so nothing is "
                "published. The same command continues the work."
            )
    is_before = counts.cumsum(-1) <= wanted.ranks[..., None]
    byte = is_before.argmin(-1)
    return _Search(
        wanted.leading << 8 | byte.astype(np.uint32),
        np.take_along_axis(counts, byte[..., None], -1)[..., 0],
        wanted.ranks - counts.sum(-1, where=is_before),
        wanted.weights,
    )


def _unknown(sizes: np.ndarray, percents: Sequence[float]) -> _Search:
    places = np.outer(percents, np.maximum(sizes - 1, 0)) / 100
    ranks = np.stack([np.floor(places), np.ceil(places)]).astype(np.int64)
    return _Search(
        np.zeros(ranks.shape, np.uint32), np.resize(sizes, ranks.shape), ranks, places % 1
    )


def _interpolated(wanted: _Search) -> np.ndarray:
    bits = np.where(wanted.sizes > 0, wanted.leading, _SIGN)
    low, high = np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float32).astype(np.float64)
    return np.asarray(low + (high - low) * wanted.weights)


def _saved(arrays: Iterable[np.ndarray], staging: Staging) -> str:
    np.savez(file := io.BytesIO(), *arrays)
    path = staging.locate(staging.new_name("percentiles"))
    storage.write(path, append_checksum(file.getvalue()))
    return path


def _loaded(path: str, staging: Staging) -> list[np.ndarray]:
    with RunControl(staging).supervising():
        return list(np.load(io.BytesIO(strip_checksum(storage.read(path), path))).values())
