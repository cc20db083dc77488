"""Check that tf.Transform counted each row, a record or a run's reduction, once.

Each row enters the analysis with a stamp, a positive number, and the analyzer adds them up. A
run's stamps are consecutive from a hash of its name. The records' keys would not do, because the
views of one video share theirs.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from schemas.errors import JobError
from transforms.staging import checksums
from transforms.staging.chunks import SortedChunk

_MODULUS = 1 << 52  # keeps a sum exact in the analyzer's float64 output


class Total(NamedTuple):
    num_records: int
    stamp_sum: int


def first_stamp(split: str, run: SortedChunk) -> int:
    name = f"{split}\0{run.order}".encode(errors="surrogateescape")
    return 1 + checksums.checksum(name) % (1 << 32)


def total_of(stamps: np.ndarray) -> Total:
    return Total(len(stamps), int(stamps.sum()))


def added(totals: Iterable[Total]) -> Total:
    num_records = stamp_sum = 0
    for total in totals:
        num_records += total.num_records
        stamp_sum += total.stamp_sum
    return Total(num_records, stamp_sum % _MODULUS)


def check_counted_once(runs: Iterable[tuple[str, SortedChunk]], found: Total, what: str) -> None:
    """`runs` are the analyzed ones, each with its split."""
    expected = added(_total_of_run(split, run) for split, run in runs)
    if found != expected:
        raise JobError(
            f"of {expected.num_records:,} {what} to analyze, the runner lost some or counted some "
            f"too often ({found.num_records:,} were counted), so nothing is published. The same "
            "command continues the work."
        )


def _total_of_run(split: str, run: SortedChunk) -> Total:
    count = run.num_records
    return Total(count, count * first_stamp(split, run) + count * (count - 1) // 2)
