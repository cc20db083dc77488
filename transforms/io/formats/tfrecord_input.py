"""TFRecord files as a job's input: dividing large ones, and reading them into a ledger."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from schemas import limits
from schemas.errors import BadRecord, hidden_rest
from shardmill.errors import DataLossError
from shardmill.format import records
from shardmill.locations import is_url
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

SPAN_BYTES = 64 << 20


def has_tfrecord_name(source: Source) -> bool:
    return ".tfrecord" in source.file_name.lower()


def divided(sources: Sequence[Source]) -> Iterator[Source]:
    """Cuts a plain local file that would keep one worker busy alone into spans.

    A span finds its first record by hopping from header to header, which an object store is too
    slow for and a compressed file does not allow.
    """
    span = max(SPAN_BYTES, sum(source.size for source in sources) // 32)
    for source in sources:
        if source.size < 2 * span or is_url(source.path) or not _is_plain(source):
            yield source
            continue
        count = source.size // span
        for start, stop in itertools.pairwise(source.size * i // count for i in range(count + 1)):
            yield dataclasses.replace(source, span=[start, stop])


def read_source(source: Source, ledger: Ledger) -> Iterator[tuple[Origin, bytes]]:
    """Yields the sound records. A wrong data checksum is a bad record; other damage is fatal."""
    start, stop = source.span or (0, float("inf"))
    with source.open() as file:
        # Damage in front of a span is reported by the span that holds it.
        first = records.record_at_or_after(file, start) if start else (0, 0)
        if first is None or first[0] >= stop:
            return
        file.seek(0)
        numbers = itertools.count(first[1])

        def origin_of(record: records.Record) -> Origin:
            ledger.read()
            number = next(numbers)
            return Origin(source, number, place=f"record {number} at offset {record.offset}")

        def reject(record: records.Record) -> None:
            if record.offset < stop:
                fault = BadRecord("bad checksum", "the data's checksum is wrong")
                ledger.reject(origin_of(record), fault)

        try:
            for record in records.read_records(
                file,
                str(source),
                offset=first[0],
                number=first[1],
                max_record_size=limits.RECORD,
                on_bad_checksum=reject,
            ):
                if record.offset < stop:
                    yield origin_of(record), record.data
                if record.next_offset >= stop:
                    return
        except DataLossError as error:
            raise hidden_rest(error) from None
    if not start and next(numbers) == 0:
        ledger.note("input files without any record")


def first_records(sources: Sequence[Source], ledger: Ledger) -> Iterator[tuple[Origin, bytes]]:
    """A few records from the start of the input, for planning."""
    count = size = 0
    for source in (source for source in sources if source.size):
        for origin, data in read_source(source, ledger):
            yield origin, data
            count, size = count + 1, size + len(data)
            if count == 16 or size > 16 << 20:
                return


def _is_plain(source: Source) -> bool:
    with source.open() as file:
        return records.compression_of_records(file.read(12)) is None
