"""`--dry-run`: decode a sample of the input, and estimate the output from it."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from isal import isal_zlib

from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError
from transforms.decode.admission import Admission
from transforms.decode.batches import Ledger, TooManyBadRecordsError, describe_reject
from transforms.io.archives import archive_units
from transforms.io.sources import Unit
from transforms.work import Work
from transforms.write.example_encoder import encode_examples

_SAMPLED_UNITS = 8  # spread evenly over the input
_ARCHIVE_SAMPLE_BYTES = 32 << 20  # from an archive's start; it cannot be entered elsewhere


@dataclasses.dataclass
class _Estimate:
    records: float = 0
    size: float = 0


def dry_run(units: Sequence[Unit], schema: Schema, work: Work, summary: Summary) -> Summary:
    """Raises `JobError` if the sample alone has more bad records than the limit allows."""
    ledger = Ledger(max_rejects=work.max_bad_records)
    admission = Admission(schema, ledger)
    sampled: dict[str, _Estimate] = collections.defaultdict(_Estimate)
    count = min(len(units), _SAMPLED_UNITS)
    weight = 0
    try:
        for unit in (units[index * len(units) // count] for index in range(count)):
            for part in _start_of(unit, work):
                _sample(part, work, admission, sampled)
                weight += part.weight
    except TooManyBadRecordsError:
        lines = [describe_reject(reject) for reject in ledger.rejects[:20]]
        raise JobError(
            "\n".join([*lines, "The sample is already past --max-bad-records."])
        ) from None

    factor = sum(unit.weight for unit in units) / max(weight, 1)
    splits = {}
    for name, estimate in sorted(sampled.items()):
        records, size = round(estimate.records * factor), round(estimate.size * factor)
        shards = work.shard_count(records, size)
        splits[name] = {"num_records": records, "num_shards": shards, "num_bytes": size}
    return dataclasses.replace(
        summary,
        splits=splits,
        read=ledger.num_read,
        written=ledger.num_read - ledger.skipped.total() - len(ledger.rejects),
        skipped=ledger.skipped.total(),
        rejected=len(ledger.rejects),
    )


def _start_of(unit: Unit, work: Work) -> Iterator[Unit]:
    if not unit.sources[0].is_archive:
        yield unit
        return
    size = 0
    for part in archive_units(unit, work.decoder.takes):
        yield part
        size += sum(source.size for source in part.sources)
        if size > _ARCHIVE_SAMPLE_BYTES:
            return


def _sample(unit: Unit, work: Work, admission: Admission, sampled: dict[str, _Estimate]) -> None:
    for batch in work.decoder.decode(unit.sources, admission.schema, admission.ledger):
        origins, columns = admission.admit(batch)
        if not origins:
            continue
        features = admission.schema.staged_features(batch.split) | dict(batch.extra)
        data = b"".join(encode_examples({n: f for n, f in features.items() if f.stored}, columns))
        sampled[batch.split].records += len(origins)
        sampled[batch.split].size += len(
            isal_zlib.compress(data, 1) if work.compression == "gzip" else data
        )
