"""A tf.Transform analyzer of exact percentiles, in memory that does not grow with the values.

`tft.quantiles` is approximate, and its result depends on the order of the batches. This analyzer is
a radix selection. Each float32 is turned into a code, which is a uint32 that sorts as the float
does, and the codes wait in staging. A first pass counts how many codes start with each byte, which
reveals the first byte of the code at a wanted rank. The next pass counts the second bytes of only
those codes that start with that byte. After four passes the whole value is known.

The counts take 2 kB for each wanted value of each column. So the columns are cut into blocks, and
each block is staged, counted and searched by itself.
"""

import dataclasses
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import tensorflow as tf

from schemas.errors import JobError
from shardmill import storage
from transforms.analyze.saved_transform import import_tft
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging, append_checksum, checksum, strip_checksum

tft = import_tft()

_SIGN_BIT = np.uint32(1 << 31)
_CODE_OF_ZERO = _SIGN_BIT
_CODE_OF_NAN = np.uint32(0xFFFFFFFF)  # no number has this code
_CODE_BYTES = 4
_TASKS_PER_PASS = 64
_BLOCK_COLUMNS = 2048


def exact_percentiles(
    tables: Sequence[tf.Tensor], percents: Sequence[float], staging: Staging
) -> list[tf.Tensor]:
    """An analyzer that returns each column's percentiles, as `np.nanpercentile` computes them.

    Args:
        tables: Each is float32 `[rows, columns]`, with NaN for the values to leave out.
        percents: Numbers from 0 to 100.

    Returns:
        For each table, float64 `[percents, columns]`. A column without any value gets 0.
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
    """What is known so far about the wanted values of one block of columns.

    A percentile lies between two neighbouring values of its column, and both of them are wanted.
    So the first three arrays have the shape `[2, percents, columns]`.

    Attributes:
        prefixes: The bytes that the wanted value's code is known to start with.
        num_candidates: How many codes of the column start with that prefix.
        ranks: The place of the wanted value among those candidates, from 0.
        weights: `[percents, columns]`, the weight of the upper neighbour in the percentile.
    """

    prefixes: np.ndarray
    num_candidates: np.ndarray
    ranks: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(eq=False)
class FindPercentiles(beam.PTransform):
    """Takes batches that are each a list of tables, and gives one array `[percents, columns]`.

    Attributes:
        columns: The number of columns that the tables of a batch have together.
    """

    columns: int
    percents: Sequence[float]
    staging: Staging

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        starts = range(0, self.columns, _BLOCK_COLUMNS)
        widths = [min(_BLOCK_COLUMNS, self.columns - start) for start in starts]
        tasks = batches | beam.FlatMap(_stage_batch, widths, self.staging) | beam.GroupByKey()
        previous: list[object] = []  # the side input with the last pass's searches, if there is one
        for known_bytes in range(_CODE_BYTES):
            count = beam.Map(_count_next_bytes, widths, self.staging, known_bytes, *previous)
            narrow = beam.Map(_narrow_searches, widths, self.percents, self.staging, *previous)
            searches = (
                tasks
                | f"Count{known_bytes}" >> count
                | f"Gather{known_bytes}" >> beam.combiners.ToList().without_defaults()
                | f"Narrow{known_bytes}" >> narrow
            )
            previous = [beam.pvalue.AsSingleton(searches)]
        return searches | beam.Map(_interpolate)


def _to_codes(values: np.ndarray) -> np.ndarray:
    """Turns float32 values into uint32 codes that sort in the same order."""
    bits = (values + np.float32(0)).view(np.uint32)  # the addition turns -0 into 0
    codes = np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)
    return np.where(np.isnan(values), _CODE_OF_NAN, codes)


def _from_codes(codes: np.ndarray) -> np.ndarray:
    """Undoes `_to_codes`."""
    return np.where(codes & _SIGN_BIT, codes ^ _SIGN_BIT, ~codes).view(np.float32)


def _stage_batch(
    tables: Sequence[np.ndarray], widths: Sequence[int], staging: Staging
) -> Iterator[tuple[int, str]]:
    """Writes each block's codes to staging, and yields the task that will count them, and the path.

    Task `n` counts the block `n % len(widths)`. The task's number comes from the content, so it
    stays the same if a runner repeats this step.

    Args:
        widths: The number of columns in each block.
    """
    tasks_per_block = max(_TASKS_PER_PASS // len(widths), 1)
    for block, width in enumerate(widths):
        pieces = _cut_columns(tables, sum(widths[:block]), width)
        arrays = [np.ascontiguousarray(_to_codes(piece)) for piece in pieces]
        turn = sum(map(checksum, arrays)) % tasks_per_block
        yield turn * len(widths) + block, _save_arrays(arrays, staging)


def _cut_columns(tables: Sequence[np.ndarray], start: int, count: int) -> Iterator[np.ndarray]:
    """Yields the pieces that hold `count` columns from `start` on, counted across all `tables`."""
    for table in tables:
        if max(start, 0) < min(start + count, table.shape[1]):
            yield table[:, max(start, 0) : start + count]
        start -= table.shape[1]


def _count_next_bytes(
    task: tuple[int, Iterable[str]],
    widths: Sequence[int],
    staging: Staging,
    known_bytes: int,
    searches: Sequence[_Search] = (),
) -> tuple[int, str]:
    """Counts how often each byte follows each known prefix, in the batches of one task.

    Returns:
        The task's block, and the path of the staged counts `[wanted values, columns, 256]`. In the
        first pass all prefixes are empty, so a single row serves all wanted values.
    """
    number, paths = task
    block = number % len(widths)
    if searches:
        prefixes = searches[block].prefixes.reshape(-1, widths[block])
    else:
        prefixes = np.zeros((1, widths[block]), np.uint32)
    counts = np.zeros((*prefixes.shape, 256), np.int64)
    for path in paths:
        first_column = 0
        for codes in _load_arrays(path, staging):
            width = codes.shape[1]
            span = slice(first_column, first_column + width)
            first_column = span.stop
            heads = codes >> (8 * (_CODE_BYTES - 1 - known_bytes))  # the prefix and one more byte
            found_prefixes = np.where(codes == _CODE_OF_NAN, _CODE_OF_NAN, heads >> 8)
            # Each column gets 256 bins of its own, so that one `bincount` counts all columns.
            bins = (heads & 255) + 256 * np.arange(width, dtype=np.uint32)
            for prefix, total in zip(prefixes[:, span], counts[:, span], strict=True):
                candidates = bins[found_prefixes == prefix]
                total += np.bincount(candidates, minlength=total.size).reshape(-1, 256)
    return block, _save_arrays([counts.astype(np.min_scalar_type(counts.max()))], staging)


def _narrow_searches(
    counted: Sequence[tuple[int, str]],
    widths: Sequence[int],
    percents: Sequence[float],
    staging: Staging,
    searches: Sequence[_Search] = (),
) -> list[_Search]:
    """Adds up the counts of one pass, and returns each block's search with one more known byte."""
    narrowed = []
    for block, width in enumerate(widths):
        paths = [path for its_block, path in counted if its_block == block]
        parts = (part.astype(np.int64) for path in paths for part in _load_arrays(path, staging))
        counts = sum(parts, np.zeros((1, width, 256), np.int64))
        search = searches[block] if searches else _start_search(counts.sum((0, 2)), percents)
        narrowed.append(_narrow_search(search, counts, staging))
    return narrowed


def _narrow_search(search: _Search, counts: np.ndarray, staging: Staging) -> _Search:
    """Returns the search with one more byte of each prefix, given the counts of the next bytes."""
    counts = np.resize(counts, (*search.ranks.shape, 256))  # this repeats the first pass's one row
    if (counts.sum(-1) != search.num_candidates).any():
        with RunControl(staging).supervising():
            raise JobError(
                "the runner lost or repeated values while it found the percentiles, so nothing is "
                "published. The same command continues the work."
            )
    is_below_wanted = counts.cumsum(-1) <= search.ranks[..., None]
    next_byte = is_below_wanted.argmin(-1)
    return _Search(
        prefixes=search.prefixes << 8 | next_byte.astype(np.uint32),
        num_candidates=np.take_along_axis(counts, next_byte[..., None], -1)[..., 0],
        ranks=search.ranks - counts.sum(-1, where=is_below_wanted),
        weights=search.weights,
    )


def _start_search(num_values: np.ndarray, percents: Sequence[float]) -> _Search:
    """Returns the search before any byte is known, given how many values each column has."""
    positions = np.outer(percents, np.maximum(num_values - 1, 0)) / 100
    ranks = np.stack([np.floor(positions), np.ceil(positions)]).astype(np.int64)
    return _Search(
        prefixes=np.zeros(ranks.shape, np.uint32),
        num_candidates=np.resize(num_values, ranks.shape),
        ranks=ranks,
        weights=positions % 1,
    )


def _interpolate(searches: Sequence[_Search]) -> np.ndarray:
    """Returns the percentiles, as float64 `[percents, columns]`, once all four bytes are known."""
    search = _Search(*(np.concatenate(of_blocks, -1) for of_blocks in zip(*searches)))
    codes = np.where(search.num_candidates > 0, search.prefixes, _CODE_OF_ZERO)
    low, high = _from_codes(codes).astype(np.float64)
    return np.asarray(low + (high - low) * search.weights)


def _save_arrays(arrays: Iterable[np.ndarray], staging: Staging) -> str:
    file = io.BytesIO()
    np.savez(file, *arrays)
    path = staging.locate(staging.new_name("percentiles"))
    storage.write(path, append_checksum(file.getvalue()))
    return path


def _load_arrays(path: str, staging: Staging) -> list[np.ndarray]:
    with RunControl(staging).supervising():
        data = strip_checksum(storage.read(path), path)
        return list(np.load(io.BytesIO(data)).values())
