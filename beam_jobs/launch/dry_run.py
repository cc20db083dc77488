"""`--dry-run`: runs the stages on a sample in a scratch folder, and predicts the output from it."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isal import isal_zlib

from beam_jobs.launch.preparing import PreparedRun, RunSetup
from beam_jobs.launch.summarizing import notes_of, summary_of_unchanged
from beam_jobs.output.description import describe
from beam_jobs.review.quality_checks import last_runs_warnings
from beam_jobs.runners import process_settings
from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, counted
from schemas.input_access import InputAccess
from shardmill.commands.display import size_text
from transforms.analyze.analysis import Analyzed, NewTransform, StagedTransform, Statistics
from transforms.analyze.user_step import UserStep
from transforms.decode.stage import Decode
from transforms.decode.tally import Decoded, Planned
from transforms.io.ledger import describe_reject
from transforms.io.packed.archives import archive_units
from transforms.io.units import Unit
from transforms.staging import chunks
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import stage_value
from transforms.tasks import run_here
from transforms.write.example_encoder import encode_examples
from transforms.write.half_precision import size_ratio
from transforms.write.stage import count_shards

_WHOLE_INPUT_BYTES = 32 << 20  # an input of up to this size is decoded whole
_SAMPLED_UNITS = 8  # of a larger input, so many units are decoded, spread evenly over it
_ARCHIVE_SAMPLE_BYTES = 32 << 20  # an archive can only be sampled from its start
_SIZE_SAMPLE_BYTES = 4 << 20
# These warnings say that something is absent, which a sample cannot show.
_NEED_THE_WHOLE_INPUT = ("class_missing", "row_without_file", "no_training_split", "empty_fold")
# An archive is often sorted by class, so its start is no fair sample for these.
_NEED_A_FAIR_SAMPLE = ("one_class", "constant", "drift")


def dry_run(run: PreparedRun, notice: Callable[[str], None]) -> Summary:
    """Returns the summary that the run would probably give, and leaves the output alone.

    Raises:
        JobError: The sample alone would keep the run from being published.
    """
    if not run.decision.sources:
        return summary_of_unchanged(run)
    with tempfile.TemporaryDirectory() as scratch, InputAccess.of(run.job).applied():
        setup = RunSetup.of(run, Staging(scratch))
        setup.files.write()
        RunControl(setup.staging).claim()
        units, stages = setup.planned.units.load(), setup.stages
        total_bytes = sum(unit.weight for unit in units)
        inputs = counted(len({source.path for source in run.decision.sources}), "input")
        work = counted(len(units), "unit")
        notice(f"the plan: {inputs}, {size_text(total_bytes)}, in {work} of work")
        if isinstance(stages.transform, NewTransform) and stages.transform.step:
            notice(_describe_step(stages.transform.step, stages.schema))

        is_small = total_bytes <= _WHOLE_INPUT_BYTES
        if regroup := stages.regroup:
            regroup, sample = (regroup, units) if is_small else regroup.for_dry_run(units)
            staged = stage_value(setup.staging, "units", sample, list[Unit])
            planned = run_here(regroup, Planned(setup.planned.schema, staged))
            decoded, _ = _decode(planned.units.load(), stages.decode, planned)
            sampled_bytes = sum(unit.weight for unit in sample)
        else:
            sample = units if is_small else _spread_evenly(units)
            decoded, sampled_bytes = _decode(sample, stages.decode, setup.planned)
        tally = decoded.tally.load()
        for text in run.job.notices_of(tally.seen, [*map(str, run.plan.unused), *tally.unused]):
            notice(text)

        content = _predict_manifest(run, setup, decoded)
        unsure: tuple[str, ...] = _NEED_THE_WHOLE_INPUT if len(sample) < len(units) else ()
        if len(tally.last_parts) < sum(unit.sources[0].is_archive for unit in sample):
            unsure = _NEED_THE_WHOLE_INPUT + _NEED_A_FAIR_SAMPLE
        warnings = [found for found in last_runs_warnings(content) if found["code"] not in unsure]
        drift = {} if "drift" in unsure else content["runs"][-1]["drift"]
        run.policy.enforce(warnings, drift)
        splits = _estimate_splits(decoded, setup, total_bytes / max(sampled_bytes, 1))
    counts: dict[str, Any] = tally.counts()
    return Summary(
        "dry_run",
        run.settings.job_name,
        run.settings.output,
        splits=splits,
        notes=notes_of(run, tally),
        warnings=warnings,
        drift=drift,
        histograms=tally.histograms,
        series=tally.series_in_order(),
        **counts,
    )


def _describe_step(step: UserStep, schema: Schema) -> str:
    """Says what a `preprocessing_fn` makes, or raises `JobError` for an error in it."""
    with process_settings.native_noise_muted():
        from transforms.analyze.step_tracing import traced
    descriptions = []
    for name, output in traced(step, schema).outputs.items():
        if output.feature is None:
            descriptions.append(f"no {name}")
            continue
        text = f"{name} {output.feature.dtype} {list(output.feature.shape)}"
        if output.padded_like:
            text += f" with the padding of {' and '.join(output.padded_like)}"
        descriptions.append(text)
    return f"preprocessing_fn gives {', '.join(descriptions) or 'nothing new'}"


def _spread_evenly(units: Sequence[Unit]) -> list[Unit]:
    count = min(len(units), _SAMPLED_UNITS)
    return [units[index * (len(units) - 1) // max(count - 1, 1)] for index in range(count)]


def _decode(sample: Sequence[Unit], decode: Decode, planned: Planned) -> tuple[Decoded, int]:
    """Decodes the start of each sampled unit. Returns the state, and the input bytes decoded."""
    tally, sampled_bytes = planned.first_tally(), 0
    for unit in sample:
        for part in _start_of(unit, decode):
            tally.add(decode.run_unit(part, planned.schema.load()))
            sampled_bytes += part.weight
    if tally.failures:
        raise JobError(min(tally.failures).message)
    if tally.stopped or tally.rejected.total() > decode.reject_limit.count:
        lines = [describe_reject(reject) for reject in tally.first_rejects]
        raise JobError(
            "\n".join(
                [
                    *lines,
                    "What the dry run read is already past --max-bad-records.",
                ]
            )
        )
    return decode.complete(planned, tally), sampled_bytes


def _start_of(unit: Unit, decode: Decode) -> Iterator[Unit]:
    """Yields the unit, or the first members if it is an archive."""
    if not unit.sources[0].is_archive:
        yield unit
        return
    size = 0
    for part in archive_units(unit, decode.decoder.takes, decode.known_members):
        yield part
        size += sum(source.size for source in part.sources)
        if size > _ARCHIVE_SAMPLE_BYTES:
            return


def _predict_manifest(run: PreparedRun, setup: RunSetup, decoded: Decoded) -> dict[str, Any]:
    """Returns the manifest that the sample would get, if nothing were scaled."""
    stages, plan, earlier = setup.stages, setup.publish_plan.load(), run.appended_to
    compared = run_here(stages.find_repeats, run_here(stages.merge, decoded))
    try:
        measured = run_here(stages.measure, compared)
    except UsageError:  # the split that --analyze names may lie outside the sample
        measured = run_here(dataclasses.replace(stages.measure, analyzes=False), compared)

    unscaled = {name: {"scale": 1, "offset": 0} for name in stages.schema.analyzed}
    statistics = Statistics(measured.measurements.load().analyzed.statistics, unscaled)
    transform = {"analyzed_splits": measured.analyzed_splits}
    if earlier:
        statistics, transform = Statistics.of(earlier), earlier["transform"]
    staged = StagedTransform("", stage_value(setup.staging, "statistics", statistics, Statistics))
    shards = {
        name: [{"path": name, "num_records": split.num_records}]
        for name, split in decoded.splits.items()
    }
    entries = plan.entries | {"transform": transform}
    analyzed = Analyzed.of(measured, staged)
    return describe(analyzed, shards, entries, earlier, plan.review, plan.dtype)


def _estimate_splits(decoded: Decoded, setup: RunSetup, factor: float) -> dict[str, dict[str, int]]:
    """Returns the size of each split, for an input that is `factor` times the sample."""
    sizes = {part: _estimate_part(decoded, part, setup, factor) for part in decoded.splits}
    return {
        name: {key: sum(sizes[part][key] for part in parts) for key in sizes[parts[0]]}
        for name, parts in decoded.parts_by_split().items()
    }


def _estimate_part(decoded: Decoded, part: str, setup: RunSetup, factor: float) -> dict[str, int]:
    """Encodes and compresses the first records of the largest chunk, and scales their size up."""
    features, split = decoded.staged_features(part), decoded.splits[part]
    settings, largest = setup.stages.write.settings, max(split.chunks, key=lambda c: c.num_bytes)
    reader = chunks.ChunkReader(setup.staging.root, largest, features)
    columns = next(reader.batches(_SIZE_SAMPLE_BYTES))
    examples = encode_examples({n: f for n, f in features.items() if f.stored}, columns)
    data = b"".join(examples)
    sample_size = len(isal_zlib.compress(data, 1) if settings.compression == "gzip" else data)
    records = round(split.num_records * factor)
    ratio = size_ratio(decoded, part, setup.staging, settings)
    size = round(sample_size * ratio * records / len(examples))
    return {
        "num_records": records,
        "num_shards": count_shards(settings, records, size),
        "num_bytes": size,
    }
