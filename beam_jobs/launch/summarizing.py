"""Builds the summary and the closing notices of a run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beam_jobs.launch.preparing import PreparedRun
from beam_jobs.review.quality_checks import last_runs_warnings, warnings_of
from beam_jobs.summary import Summary
from schemas import float16
from schemas.errors import counted, first_few
from shardmill.commands.display import sharing_text
from shardmill.format import split_patterns
from shardmill.format.manifest import Manifest
from transforms.decode.tally import Tally
from transforms.io.ledger import describe_reject
from transforms.write.stage import WrittenShard


def summary_of(
    run: PreparedRun,
    manifest: Manifest,
    tally: Tally,
    shards: list[WrittenShard],
    metrics: dict[str, int],
) -> Summary:
    """Returns the summary of a run whose pipeline has published `manifest`."""
    status = "appended" if run.appended_to else "written"
    if run.appended_to and tally.num_known and not tally.read:
        status = "unchanged"  # the archive turned out to have only known members
    replaced = _replaced_data_set(run)
    return Summary(
        status,
        run.settings.job_name,
        run.settings.output,
        splits=manifest.split_sizes(),
        read=tally.read,
        written=tally.accepted,
        skipped=tally.skipped.total(),
        rejected=tally.rejected.total(),
        notes=notes_of(run, tally),
        outside_range=_shares_outside_range(shards),
        resumed_units=tally.resumed_units,
        metrics=metrics,
        warnings=[] if status == "unchanged" else last_runs_warnings(manifest.json),
        drift={} if status == "unchanged" else manifest.runs[-1]["drift"],
        histograms=tally.histograms,
        series=tally.series_in_order(),
        changed_scaling=changed_scaling(replaced, manifest) if replaced else {},
    )


def notes_of(run: PreparedRun, tally: Tally) -> dict[str, int]:
    """Returns the summary's other counts, such as those of the skipped records by reason."""
    notes = {
        **(tally.notes + Counter(run.notes)),
        **{f"skipped, {reason}": count for reason, count in tally.skipped.items()},
        "archive members that went in before": tally.num_known,
        "unused files": len(run.plan.unused),
        "unused archive members": tally.num_unused,
    }
    return {what: count for what, count in sorted(notes.items()) if count}


def summary_of_unchanged(run: PreparedRun) -> Summary:
    """Returns the summary of a run that had nothing to decode.

    The data set's warnings still stand, so they fail a `--strict` run that would have written it.
    """
    previous, settings = run.previous, run.settings
    warnings: list[Any] = []
    if previous:
        warnings = previous.current["warnings"] or [*map(vars, warnings_of(previous.json))]
    if not settings.append:
        run.policy.enforce(warnings, {})
    splits = previous.split_sizes() if previous else {}
    return Summary(
        "unchanged", settings.job_name, settings.output, splits, notes=run.notes, warnings=warnings
    )


def _replaced_data_set(run: PreparedRun) -> Manifest | None:
    return run.intact_previous if run.decision.action == "write" else None


def _shares_outside_range(shards: list[WrittenShard]) -> dict[str, float]:
    totals: dict[str, Counter[str]] = {}
    for shard in shards:
        for name, counts in shard.range_counts.items():
            totals.setdefault(name, Counter()).update(counts)
    return {name: n["outside"] / n["values"] for name, n in totals.items() if n["values"]}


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
    return is_analyzed_anew and old.current["baseline"] != new["baseline"]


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


def closing_notices(
    run: PreparedRun, manifest: Manifest, tally: Tally, analyzed: list[str]
) -> Iterator[str]:
    """Yields the remarks that a run prints after it has published.

    Args:
        analyzed: The splits that the statistics came from.
    """
    job, unused = run.job, [source.path for source in run.plan.unused]
    if replaced := _replaced_data_set(run):
        yield from changed_classes(replaced, manifest)
    by_default = run.settings.analyze in (None, split_patterns.TRAINING)
    if analyzed and by_default and not any(map(split_patterns.is_training, analyzed)):
        yield f"there is no training split, so the statistics come from all: {first_few(analyzed)}"
    if sharing := sharing_text(manifest):
        yield sharing
        yield from _about_shared_statistics(manifest, analyzed)
    for pattern in job.expected_splits():
        if not split_patterns.matching(pattern, manifest.splits):
            yield f"no record went to {pattern}, so the data set has no such split"
    if run.settings.dtype == "float16":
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
