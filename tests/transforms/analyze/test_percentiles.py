"""The analyzer of percentiles, against NumPy."""

import tracemalloc

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that

from schemas.errors import JobError
from tests.transforms.staged import claimed_staging
from transforms.analyze import percentiles
from transforms.staging.folder import DamagedStagingError


def hard_columns(rows):
    random = np.random.default_rng(0)
    noise, is_rare = random.normal(size=rows), random.random(rows) < 0.015
    columns = [
        noise,
        9.81 + 0.05 * noise,
        np.where(is_rare, noise, 1000 + 0.03 * noise),
        np.where(is_rare, 1e30 * noise, -1e-20 * noise),
        np.where(is_rare, noise, np.nan),
        random.integers(-1, 2, rows) * -0.0,
        random.integers(0, 3, rows),
        np.sign(noise) * np.finfo(np.float32).max,
    ]
    return np.float32(columns).T


@pytest.mark.parametrize(
    ("rows", "percents"), [(300_000, (2, 98)), (301, (0, 100)), (300, (33.3, 50))]
)
def test_percentiles_are_exact_whatever_else_a_column_holds(rows, percents, tmp_path):
    values, single = hard_columns(rows), np.float32([[np.nan, -7]])
    batches = [(part, single[:0]) for part in np.array_split(values, 5)] + [(values[:0], single)]
    expected = np.hstack([np.nanpercentile(np.float64(values), percents, 0), [[0, -7]] * 2])

    def check(found):
        [table] = found
        np.testing.assert_allclose(table, expected, rtol=1e-9)

    with beam.Pipeline(FnApiRunner()) as pipeline:
        select = percentiles.FindPercentiles(10, percents, claimed_staging(tmp_path))
        assert_that(pipeline | beam.Create(batches) | select, check)


def test_many_columns_are_exact_in_less_memory_than_their_counts_take(tmp_path):
    """The tables start and end inside the blocks of columns, and have different numbers of rows."""
    random = np.random.default_rng(0)
    shapes = [(9, 5), (14, 17_000), (3, 1), (6, 3_000)]
    tables = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    columns = sum(width for _, width in shapes)
    batches = list(zip(*(np.array_split(table, 2) for table in tables)))
    expected = np.hstack([np.percentile(np.float64(table), (2, 98), 0) for table in tables])

    def check(found):
        [table] = found
        np.testing.assert_allclose(table, expected, rtol=1e-9)

    pipeline = beam.Pipeline(FnApiRunner())
    select = percentiles.FindPercentiles(columns, (2, 98), claimed_staging(tmp_path))
    assert_that(pipeline | beam.Create(batches) | select, check)
    tracemalloc.start()
    try:
        pipeline.run().wait_until_finish()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * columns * 256 * 8


def test_a_batch_that_is_counted_twice_or_damaged_is_an_error(tmp_path):
    staging = claimed_staging(tmp_path)
    [(_, path)] = percentiles._stage_batch([hard_columns(100)], [8], staging)
    wanted = percentiles._narrow_searches(
        [percentiles._count_next_bytes((0, [path]), [8], staging, 0)], [8], (2, 98), staging
    )
    counts = percentiles._count_next_bytes((0, [path]), [8], staging, 1, wanted)
    for counted in ([counts, counts], []):
        with pytest.raises(JobError, match="lost or repeated values"):
            percentiles._narrow_searches(counted, [8], (2, 98), staging, wanted)
    with open(path, "r+b") as file:
        file.write(b"\0")
    with pytest.raises(DamagedStagingError):
        percentiles._count_next_bytes((0, [path]), [8], staging, 1, wanted)
