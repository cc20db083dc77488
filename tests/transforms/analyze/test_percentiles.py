"""The analyzer of percentiles, against NumPy."""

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


def test_a_batch_that_is_counted_twice_or_damaged_is_an_error(tmp_path):
    staging = claimed_staging(tmp_path)
    _, path = percentiles._stage_batch([hard_columns(100)], staging)
    wanted = percentiles._narrow_search(
        [percentiles._count_next_bytes((0, [path]), 8, staging, 0)], (2, 98), staging
    )
    counts = percentiles._count_next_bytes((0, [path]), 8, staging, 1, wanted)
    with pytest.raises(JobError, match="lost or repeated values"):
        percentiles._narrow_search([counts, counts], (2, 98), staging, wanted)
    with open(path, "r+b") as file:
        file.write(b"\0")
    with pytest.raises(DamagedStagingError):
        percentiles._count_next_bytes((0, [path]), 8, staging, 1, wanted)
