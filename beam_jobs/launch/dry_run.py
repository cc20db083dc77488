"""`--dry-run`: decode a sample of the input, and estimate the output from it."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from isal import isal_zlib

from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError
from transforms.decode.admission import Admission
from transforms.decode.settings import Decoder, DecodeSettings
from transforms.decode.tally import EXAMPLES
from transforms.io.archives import archive_units
from transforms.io.ledger import Ledger, TooManyBadRecordsError, describe_reject
from transforms.io.units import Unit
from transforms.write.example_encoder import encode_examples
from transforms.write.written import ShardSettings

_SAMPLED_UNITS = 8  # spread evenly over the input
_ARCHIVE_SAMPLE_BYTES = 32 << 20  # from an archive's start; it cannot be entered elsewhere


@dataclasses.dataclass
class _Estimate:
    records: float = 0
    size: float = 0


def dry_run(
    units: Sequence[Unit],
    schema: Schema,
    decoding: DecodeSettings,
    shards: ShardSettings,
    summary: Summary,
) -> Summary:
    """Raises `JobError` if the sample alone has more bad records than the limit allows."""
    ledger = Ledger(max_rejects=decoding.reject_limit.count, max_kept=EXAMPLES)
    admission = Admission(schema, ledger)
    sampled: dict[str, _Estimate] = collections.defaultdict(_Estimate)
    count = min(len(units), _SAMPLED_UNITS)
    weight = 0
    try:
        for unit in (units[index * len(units) // count] for index in range(count)):
            for part in _start_of(unit, decoding):
                _sample(part, decoding.decoder, shards.compression, admission, sampled)
                weight += part.weight
    except TooManyBadRecordsError:
        lines = [describe_reject(reject) for reject in ledger.rejects]
        raise JobError(
            "\n".join([*lines, "The sample is already past --max-bad-records."])
        ) from None

    factor = sum(unit.weight for unit in units) / max(weight, 1)
    splits = {}
    for name, estimate in sorted(sampled.items()):
        records, size = round(estimate.records * factor), round(estimate.size * factor)
        splits[name] = {
            "num_records": records,
            "num_shards": shards.count_for(records, size),
            "num_bytes": size,
        }
    return dataclasses.replace(
        summary,
        splits=splits,
        read=ledger.num_read,
        written=ledger.num_read - ledger.skipped.total() - ledger.rejected.total(),
        skipped=ledger.skipped.total(),
        rejected=ledger.rejected.total(),
    )


def _start_of(unit: Unit, decoding: DecodeSettings) -> Iterator[Unit]:
    if not unit.sources[0].is_archive:
        yield unit
        return
    size = 0
    for part in archive_units(unit, decoding.decoder.takes, decoding.known):
        yield part
        size += sum(source.size for source in part.sources)
        if size > _ARCHIVE_SAMPLE_BYTES:
            return


def _sample(
    unit: Unit,
    decoder: Decoder,
    compression: str,
    admission: Admission,
    sampled: dict[str, _Estimate],
) -> None:
    for batch in decoder.decode(unit.sources, admission.schema, admission.ledger):
        origins, columns = admission.admit(batch)
        if not origins:
            continue
        features = admission.schema.staged_features(batch.split) | dict(batch.extra)
        data = b"".join(encode_examples({n: f for n, f in features.items() if f.stored}, columns))
        sampled[batch.split].records += len(origins)
        sampled[batch.split].size += len(
            isal_zlib.compress(data, 1) if compression == "gzip" else data
        )
