"""`--sample`: a share of the input records, by a hash of each one's file and number."""

from collections.abc import Iterable, Iterator

from schemas import splits
from transforms.decode.decoder import Batch
from transforms.decode.loop import RecordSet
from transforms.decode.placement import file_key
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

SKIPPED = "not in --sample"


def is_sampled(origin: Origin, share: float | None) -> bool:
    return splits.is_sampled(f"{file_key(origin.source)}#{origin.number}", share)


def is_passed_over(source: Source, share: float | None, ledger: Ledger) -> bool:
    """For a file that is one input record, so that it need not be decoded. Counts it if so."""
    if is_sampled(Origin(source), share):
        return False
    ledger.read()
    ledger.skip(SKIPPED)
    return True


def sampled(batches: Iterable[Batch], share: float, ledger: Ledger) -> Iterator[Batch]:
    skipped = RecordSet()

    def count_as_reject_only(origin: Origin, _: object) -> None:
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
