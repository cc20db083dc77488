"""`shardmill info`: Splits, counts, sizes, features, ranges, class balance, runs and warnings."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.commands import invocation, runs
from shardmill.commands.display import (
    number_text,
    printable,
    shape_text,
    sharing_text,
    splits_table,
    table,
)
from shardmill.format.manifest import Manifest

_CLASSES_SHOWN, _RUNS_SHOWN = 12, 12


def main(argv: Sequence[str]) -> int:
    return invocation.run(invocation.parser_for("info", __doc__), argv, _info)


def _info(arguments: argparse.Namespace) -> int:
    found = invocation.resolve(arguments.paths)
    if isinstance(found, Manifest):
        keys = ("format_version", "job", "options", "statistics", "classes", "rejected")
        summary = {key: found[key] for key in keys} | {"splits": _splits(found)}
        summary |= {"runs": found.runs, "warnings": runs.warnings_of(found)}
        print(json.dumps(summary) if arguments.json else "\n\n".join(_sections(found)))
    else:
        from shardmill.commands.bare_files import describe_files, files_text

        summary = describe_files(found)
        print(json.dumps(summary, allow_nan=False) if arguments.json else files_text(summary))
    return 0


def class_name(manifest: Manifest, label: str) -> str:
    if label == "-1":
        return "(no label)"
    return str(manifest["classes"][int(label)]) if manifest["classes"] else ""


def commonest_labels(manifest: Manifest) -> list[str]:
    totals: Counter[str] = Counter()
    for split in manifest.splits.values():
        totals.update(split.label_counts)
    return [label for label, _ in totals.most_common()]


def _splits(manifest: Manifest) -> dict[str, Any]:
    return {
        name: {key: value for key, value in manifest["splits"][name].items() if key != "shards"}
        | sizes
        for name, sizes in manifest.split_sizes().items()
    }


def _sections(manifest: Manifest) -> Iterator[str]:
    options, splits = manifest["options"], manifest.splits
    scaling = options["normalize"]
    if scaling == "minmax":
        scaling += " to [{:g}, {:g}]".format(*options["range"])
    if options["per_channel"] and scaling != "none":
        scaling += " per channel"
    yield printable(
        f"{manifest.folder}: job {manifest['job']}, normalize {scaling}, "
        f"compression {options['compression']}"
    )
    yield splits_table(manifest.split_sizes())
    if sharing := sharing_text(manifest):
        yield f"Note: {sharing}."

    features: dict[tuple[str, ...], list[str]] = {}
    for name, split in splits.items():
        for f in split.features.values():
            stored = f"{f.encoding} {f.stored_dtype or ''}".strip()
            axes = [] if f.axes[:1] == ("axis0",) else f.axes
            features.setdefault((f.name, f.dtype, shape_text(f.shape, axes), stored), []).append(
                name
            )
    listed = [
        (*key, "all" if len(names) == len(splits) else ", ".join(names))
        for key, names in features.items()
    ]
    yield table(["feature", "dtype", "shape", "stored as", "splits"], listed)

    yield _runs(manifest)
    if manifest["statistics"]:
        yield _statistics(manifest)

    if labels := commonest_labels(manifest):
        shown = sorted(labels[:_CLASSES_SHOWN], key=int)
        counts = [
            (
                label,
                class_name(manifest, label),
                *(f"{s.label_counts.get(label, 0):,}" for s in splits.values()),
            )
            for label in shown
        ]
        heading = (
            "Labels:"
            if len(labels) == len(shown)
            else f"The {len(shown)} commonest of {len(labels):,} labels:"
        )
        yield f"{heading}\n" + table(
            [">label", "class", *(f">{printable(n)}" for n in splits)], counts
        )

    rejected = manifest["rejected"]
    if rejected["count"]:
        heading = printable(
            f"Rejected: {rejected['count']:,}, listed in {manifest.locate(rejected['path'])}"
        )
        yield f"{heading}\n" + table(["reason", ">records"], rejected["reasons"].items())
    else:
        yield "Rejected: none"

    if warnings := runs.warnings_of(manifest):
        yield "\n".join(printable(f"warning: {w['code']}: {w['message']}") for w in warnings)


def _runs(manifest: Manifest) -> str:
    numbered = list(enumerate(manifest.runs, start=1))
    rows = [
        (
            number,
            runs.time_text(run),
            f"{runs.num_records(run):,}",
            runs.drift_text(run),
            runs.warning_codes(run),
        )
        for number, run in numbered[-_RUNS_SHOWN:]
    ]
    heading = "Runs:"
    if len(rows) < len(numbered):
        heading = f"The latest {len(rows)} of {len(numbered):,} runs:"
    return f"{heading}\n" + table([">run", "time", ">records", "drift", "warnings"], rows)


def _statistics(manifest: Manifest) -> str:
    """Each feature's analyzed statistics, and under them those of the runs not analyzed."""
    later = list(enumerate(manifest.runs, start=1))
    has_own_step = runs.has_own_step(manifest)
    if manifest["transform"]["analyzed_splits"] and not has_own_step:
        later = later[1:]
    later = later[-_RUNS_SHOWN:]
    keys = ("min", "max", "mean", "std")
    rows = []
    for name, analyzed in manifest["statistics"].items():
        rows.append((name, *(number_text(analyzed[key]) for key in keys), "analyzed"))
        for number, run in later:
            if own := run["statistics"].get(name):
                rows.append(("", *(number_text(own[key]) for key in keys), f"run {number}"))
    heading = printable(f"Statistics of {runs.analyzed_text(manifest)}, before normalization")
    if len(rows) > len(manifest["statistics"]):
        heading += (
            ", and the runs' own before preprocessing_fn"
            if has_own_step
            else ", and later runs' own"
        )
    return f"{heading}:\n" + table(["feature", *(f">{key}" for key in keys), "taken from"], rows)
