"""What a run that has published tells its user."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beam_jobs.definition import JobDefinition
from beam_jobs.review.quality_checks import last_runs_warnings
from beam_jobs.summary import Summary
from schemas import float16
from schemas.errors import counted, first_few
from schemas.options import shared
from shardmill.commands.display import sharing_text
from shardmill.format import split_patterns
from shardmill.format.manifest import Manifest
from transforms.decode.tally import Tally
from transforms.io.ledger import describe_reject
from transforms.write.written import Receipt


def summary_of(
    job: JobDefinition,
    status: str,
    manifest: Manifest,
    tally: Tally,
    receipts: list[Receipt],
    own_notes: dict[str, int],
    metrics: dict[str, int],
) -> Summary:
    ranges: dict[str, Counter[str]] = {}
    for receipt in receipts:
        for name, counts in receipt.ranges.items():
            ranges.setdefault(name, Counter()).update(counts)
    is_a_run = status != "unchanged"
    notes = {
        **tally.notes,
        **{f"skipped, {reason}": count for reason, count in tally.skipped.items()},
        "archive members that went in before": tally.num_known,
        **own_notes,
        "unused archive members": tally.num_unused,
    }
    return Summary(
        status,
        job.name,
        job.output,
        splits=manifest.split_sizes(),
        read=tally.read,
        written=tally.accepted,
        skipped=tally.skipped.total(),
        rejected=tally.rejected.total(),
        notes={what: count for what, count in sorted(notes.items()) if count},
        outside_range={n: c["outside"] / c["values"] for n, c in ranges.items() if c["values"]},
        resumed_units=tally.resumed_units,
        metrics=metrics,
        warnings=last_runs_warnings(manifest.json) if is_a_run else [],
        drift=manifest.runs[-1]["drift"] if is_a_run else {},
        histograms=tally.histograms,
    )


def changed_scaling(old: Manifest, new: Manifest) -> dict[str, str]:
    """Returns, for each feature that the two data sets scale differently, how it differs."""
    changes = {}
    old_scalings = old["transform"]["normalization"]
    for name, now in new["transform"]["normalization"].items():
        was = old_scalings.get(name)
        if was is None:
            continue
        if not all(_is_close(was.get(key), now.get(key)) for key in ("scale", "offset", "clip")):
            changes[name] = f"now {_formula(now)}, and was {_formula(was)}"
        elif name in new["transform"]["outputs"] and _step_saw_other_values(old, new):
            changes[name] = "the analyzers of preprocessing_fn, if it has any, saw other values"
    return changes


def _is_close(was: Any, now: Any) -> bool:
    if was is None or now is None or np.shape(was) != np.shape(now):
        return bool(was == now)
    return bool(np.allclose(was, now, rtol=1e-7, atol=1e-12))


def _step_saw_other_values(old: Manifest, new: Manifest) -> bool:
    is_analyzed_anew = bool(new["transform"]["analyzed_splits"])
    return is_analyzed_anew and old.json.get("baseline") != new["baseline"]


def _formula(scaling: Mapping[str, Any]) -> str:
    text = f"x * {np.mean(scaling['scale']):.6g} + {np.mean(scaling['offset']):.6g}"
    if "clip" in scaling:
        low, high = scaling["clip"]
        text += f", held from {np.mean(low):.6g} to {np.mean(high):.6g}"
    return f"{text} on average over its channels" if np.ndim(scaling["scale"]) else text


def changed_classes(old: Manifest, new: Manifest) -> Iterator[str]:
    """Gives a notice if a class has another number than in the data set that was replaced."""
    numbers = {name: number for number, name in enumerate(new["classes"] or ())}
    moved = [
        f"{name} is {numbers[name]} and was {number}"
        for number, name in enumerate(old["classes"] or ())
        if name and numbers.get(name, number) != number and old["classes"].count(name) == 1
    ]
    if moved:
        yield (
            f"the labels differ from those of the data set that was replaced: {first_few(moved)}. "
            "--classes fixes their order."
        )


def notices_of(
    job: JobDefinition, manifest: Manifest, tally: Tally, analyzed: list[str], unused: list[str]
) -> Iterator[str]:
    by_default = job.analyze in (None, split_patterns.TRAINING)
    if analyzed and by_default and not any(map(split_patterns.is_training, analyzed)):
        yield f"there is no training split, so the statistics come from all: {first_few(analyzed)}"
    if sharing := sharing_text(manifest):
        yield sharing
        yield from _about_shared_statistics(manifest, analyzed)
    for pattern in job.expected_splits():
        if not split_patterns.matching(pattern, manifest.splits):
            yield f"no record went to {pattern}, so the data set has no such split"
    if shared(job, "dtype") == "float16":
        yield from float16.notices_of(manifest)
    yield from job.notices_of(tally.seen, [*unused, *tally.unused])
    if tally.resumed_units:
        yield f"kept {counted(tally.resumed_units, 'unit')} that an earlier run had finished"
    if tally.unused:
        members = first_few(tally.unused, tally.num_unused)
        yield f"{counted(tally.num_unused, 'member')} not used: {members}"
    for reject in tally.first_rejects:
        yield f"rejected {describe_reject(reject)}"
    if tally.rejected:
        yield f"every reject is listed in {manifest.locate(manifest['rejected']['path'])}"


def _about_shared_statistics(manifest: Manifest, analyzed: list[str]) -> Iterator[str]:
    if not analyzed:
        return
    shards = {shard for name in analyzed for shard in manifest.splits[name].shards}
    records = counted(sum(shard.num_records for shard in shards), "record")
    notice = f"the statistics cover the {records} of {first_few(analyzed)}, each once"
    evaluated = [
        name
        for name, split in manifest.splits.items()
        if not split_patterns.is_training(name) and shards.intersection(split.shards)
    ]
    if evaluated and len(analyzed) > 1:
        notice += (
            f". Some are also in {first_few(evaluated)}. For those of one split alone, pass "
            f"--analyze {analyzed[0]}"
        )
    yield notice
