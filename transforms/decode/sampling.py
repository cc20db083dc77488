"""Implements `--sample`, which keeps a share of the input records.

Whether a record is kept depends only on a hash of its file's name and of its number in that file.
So every run keeps the same records, and the records that come from one input record stay together.
"""

from collections.abc import Iterable, Iterator

from schemas import splits
from transforms.decode.decoder import Batch
from transforms.decode.loop import RecordSet
from transforms.decode.placement import file_key
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

SKIPPED = "not in --sample"


def is_sampled(origin: Origin, share: float | None) -> bool:
    """Returns whether an input record is kept. `share` is from 0 to 1, or None to keep all."""
    return splits.is_sampled(f"{file_key(origin.source)}#{origin.number}", share)


def is_passed_over(source: Source, share: float | None, ledger: Ledger) -> bool:
    """Returns whether the sample leaves out a file that is one input record, and counts it if so.

    A job calls this before it decodes such a file, so that the decoding can be saved.
    """
    if is_sampled(Origin(source), share):
        return False
    ledger.read()
    ledger.skip(SKIPPED)
    return True


def sampled(batches: Iterable[Batch], share: float, ledger: Ledger) -> Iterator[Batch]:
    """Yields the batches without the records that the sample leaves out, which count as skipped."""
    skipped = RecordSet()

    def count_as_reject_only(origin: Origin, _: object) -> None:
        """Takes back the skip of an input record in which the job finds a fault later."""
        if origin in skipped:
            ledger.skipped[SKIPPED] -= 1

    ledger.listeners.append(count_as_reject_only)
    for batch in batches:
        rows = []
        for row, origin in enumerate(batch.origins):
            if is_sampled(origin, share):
                rows.append(row)
            elif skipped.add(origin):
                ledger.skip(SKIPPED)
        yield batch.take(rows)
