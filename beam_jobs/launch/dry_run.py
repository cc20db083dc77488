"""`--dry-run`: stage a sample of the input in a scratch folder, and judge the output from it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isal import isal_zlib

from beam_jobs.launch.graph import Stages
from beam_jobs.output.description import describe
from beam_jobs.output.publishing import Intent
from beam_jobs.review.quality_checks import last_runs_warnings
from beam_jobs.runners import process_settings
from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError
from shardmill.format.index import IndexFile
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import Analysis, Statistics, analyzed_splits
from transforms.analyze.measurement import Measured, Measurement, measurement_of
from transforms.analyze.user_step import UserStep
from transforms.decode import totals
from transforms.decode.decoder import DecodeSettings
from transforms.decode.stage import completed
from transforms.decode.tally import Decoded, Tally
from transforms.decode.unit_staging import stage_unit
from transforms.io.ledger import describe_reject
from transforms.io.packed.archives import archive_units
from transforms.io.units import Unit
from transforms.shuffle import repeats
from transforms.staging import chunks
from transforms.staging.values import store
from transforms.write.example_encoder import encode_examples
from transforms.write.half_precision import size_ratio
from transforms.write.written import Outcome, Receipt, Written

_SAMPLED_UNITS = 8  # spread evenly over the input
_WHOLE_INPUT_BYTES = 32 << 20  # up to this much is not sampled
_ARCHIVE_SAMPLE_BYTES = 32 << 20  # from an archive's start; it cannot be entered elsewhere
# What is absent from a sample need not be absent from the input.
_NEED_ALL = ("class_missing", "row_without_file", "no_training_split")
_NEED_A_FAIR_SAMPLE = ("one_class", "constant", "drift")


def dry_run(
    units: Sequence[Unit],
    stages: Stages,
    intent: Intent,
    earlier: Manifest | None,
    summary: Summary,
    tell: Callable[[Tally], None],
) -> Summary:
    """Raises `JobError` if the sample alone would keep the run from being published."""
    total = sum(unit.weight for unit in units)
    count = len(units) if total <= _WHOLE_INPUT_BYTES else min(len(units), _SAMPLED_UNITS)
    chosen = [units[index * (len(units) - 1) // max(count - 1, 1)] for index in range(count)]
    tally, weight = Tally(), 0
    for part in (part for unit in chosen for part in _start_of(unit, stages.decoding)):
        tally.add(stage_unit(part, stages.schema, stages.staging, stages.decoding))
        weight += part.weight
    if tally.failures:
        raise JobError(min(tally.failures)[1])
    if tally.stopped or tally.rejected.total() > stages.decoding.reject_limit.count:
        lines = [describe_reject(reject) for reject in tally.first_rejects]
        raise JobError("\n".join([*lines, "The sample is already past --max-bad-records."]))
    tally = completed(tally, stages.schema, stages.staging, stages.decoding)
    decoded = Decoded(
        store(stages.staging, "schema", stages.schema, Schema),
        store(stages.staging, "tally", tally, Tally),
    )
    tell(tally)
    content = _described(decoded, stages, intent, earlier)
    unsure: tuple[str, ...] = _NEED_ALL if count < len(units) else ()
    if len(tally.last_parts) < sum(unit.sources[0].is_archive for unit in chosen):
        unsure = _NEED_ALL + _NEED_A_FAIR_SAMPLE  # an archive is often sorted by class
    warnings = [found for found in last_runs_warnings(content) if found["code"] not in unsure]
    scores = {} if "drift" in unsure else content["runs"][-1]["drift"]
    intent.review.policy.enforce(warnings, scores)
    sizes = {
        name: _estimate(decoded, name, stages, total / max(weight, 1)) for name in tally.splits
    }
    splits = {
        name: {key: sum(sizes[part][key] for part in parts) for key in sizes[parts[0]]}
        for name, parts in decoded.parts_by_split().items()
    }
    counts: dict[str, Any] = tally.counts()
    return dataclasses.replace(
        summary,
        splits=splits,
        warnings=warnings,
        drift=scores,
        histograms=tally.histograms,
        **counts,
    )


def traced_outputs(step: UserStep, schema: Schema) -> str:
    """A notice of what a `preprocessing_fn` makes. Raises `JobError` for an error in it."""
    with process_settings.native_noise_muted():
        from transforms.analyze.step_tracing import traced
    texts = []
    for name, made in traced(step, schema).outputs.items():
        padding = f" with the padding of {' and '.join(made.padded_like)}" * bool(made.padded_like)
        own = made.feature
        texts.append(f"{name} {own.dtype} {list(own.shape)}{padding}" if own else f"no {name}")
    return f"preprocessing_fn gives {', '.join(texts) or 'nothing new'}"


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


def _described(
    decoded: Decoded, stages: Stages, intent: Intent, earlier: Manifest | None
) -> dict[str, Any]:
    """The sample's manifest, with NumPy's sums in place of tf.Transform's, and without scaling."""
    staging, features = stages.staging, stages.schema.analyzed
    is_frozen = intent.review.baseline is not None
    pattern = intent.entries["options"]["analyze"]
    try:
        analyzed = [] if is_frozen else analyzed_splits(pattern, decoded.parts_by_split())
    except JobError:  # the split may lie outside the sample
        analyzed = []

    def measure(splits: Sequence[str]) -> Measurement:
        own = (run for name in splits if features for run in decoded.splits[name].runs)
        parts = (chunks.read_totals(staging.root, run) for run in own)
        nothing = totals.empty(totals.num_columns(features))
        return measurement_of(functools.reduce(totals.joined, parts, nothing), features)

    measured = Measured(measure(decoded.parts_of(analyzed)), measure(list(decoded.splits)))
    statistics = Statistics(
        measured.analyzed.statistics, {n: {"scale": 1, "offset": 0} for n in features}
    )
    if earlier:
        statistics = Statistics.of(earlier)
    analysis = Analysis(
        "",
        store(staging, "statistics", statistics, Statistics),
        analyzed,
        store(staging, "measured", measured, Measured),
    )
    receipts = [
        Receipt(n, n, "", s.num_records, 0, "", IndexFile("", 0, ""), {})
        for n, s in decoded.splits.items()
    ]
    written = Written(decoded, analysis, store(staging, "receipts", receipts, list[Receipt]))
    parts = [
        repeats.find_repeats(t, stages.earlier, staging) for t in repeats.repeats_tasks(decoded)
    ]
    found: Any = repeats.collected(decoded, parts, staging)
    transform = earlier["transform"] if earlier else {"analyzed_splits": analyzed}
    entries = intent.entries | {"transform": transform}
    return describe(Outcome(written, found), entries, earlier, intent.review, intent.dtype)


def _estimate(decoded: Decoded, split: str, stages: Stages, factor: float) -> dict[str, int]:
    """From the first records of the split's largest run."""
    features, tally = decoded.staged_features(split), decoded.splits[split]
    run = max(tally.runs, key=lambda run: run.num_bytes)
    columns = next(chunks.ChunkReader(stages.staging.root, run, features).batches(4 << 20))
    examples = encode_examples({n: f for n, f in features.items() if f.stored}, columns)
    data = b"".join(examples)
    size = len(isal_zlib.compress(data, 1) if stages.shards.compression == "gzip" else data)
    records = round(tally.num_records * factor)
    ratio = size_ratio(decoded, split, stages.staging, stages.shards)
    size = round(size * ratio * records / len(examples))
    return {
        "num_records": records,
        "num_shards": stages.shards.count_for(records, size),
        "num_bytes": size,
    }
