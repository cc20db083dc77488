"""`shardmill info` summarizes a data set from its manifest, or bare files from their records."""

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

_CLASSES_SHOWN = 12
_RUNS_SHOWN = 12


def main(argv: Sequence[str]) -> int:
    description = "Show splits, counts, sizes, features, ranges, class balance, runs and warnings."
    examples = ["out/videos", "raw/train0000.tfrecord --json"]
    parser = invocation.parser_for("info", description, examples)
    parser.add_argument("--version", type=int, metavar="N", help="show this version of a data set")
    return invocation.run(parser, argv, _info)


def _info(arguments: argparse.Namespace) -> int:
    found = invocation.resolve(arguments.paths)
    if arguments.version is not None:
        if not isinstance(found, Manifest):
            raise invocation.WrongUsageError("--version is for a data set, and not for bare files.")
        found = found.at_version(arguments.version)
    if isinstance(found, Manifest):
        keys = ("format_version", "job", "options", "statistics", "classes", "rejected")
        summary = {key: found[key] for key in keys} | {"splits": _splits(found)}
        summary |= {"dataset_version": found.version}
        summary |= {"runs": found.runs, "warnings": runs.warnings_of(found)}
        print(json.dumps(summary) if arguments.json else "\n\n".join(_sections(found)))
    else:
        from shardmill.commands.bare_files import describe_files, files_text

        summary = describe_files(found)
        print(json.dumps(summary, allow_nan=False) if arguments.json else files_text(summary))
    return 0


def class_name(manifest: Manifest, label: str) -> str:
    """Returns the class of a label such as `"3"`, or an empty string if classes have no names."""
    if label == "-1":
        return "(no label)"
    return str(manifest["classes"][int(label)]) if manifest["classes"] else ""


def commonest_labels(manifest: Manifest) -> list[str]:
    """Returns the labels of all splits as strings, with the commonest label first."""
    totals: Counter[str] = Counter()
    for split in manifest.splits.values():
        totals.update(split.label_counts)
    return [label for label, _ in totals.most_common()]


def _splits(manifest: Manifest) -> dict[str, Any]:
    """Returns each split's entry for `--json`, with totals in place of its list of shards."""
    return {
        name: {key: value for key, value in manifest["splits"][name].items() if key != "shards"}
        | sizes
        for name, sizes in manifest.split_sizes().items()
    }


def _sections(manifest: Manifest) -> Iterator[str]:
    """Yields the paragraphs that `info` prints for a data set."""
    options = manifest["options"]
    scaling = options["normalize"]
    if scaling == "minmax":
        scaling += " to [{:g}, {:g}]".format(*options["range"])
    if options["per_channel"] and scaling != "none":
        scaling += " per channel"
    yield printable(
        f"{manifest.folder}: job {manifest['job']}, normalize {scaling}, "
        f"compression {options['compression']}, version {manifest.version}"
    )
    yield splits_table(manifest.split_sizes())
    if sharing := sharing_text(manifest):
        yield f"Note: {sharing}."

    yield _features(manifest)
    yield _runs(manifest)
    if manifest["statistics"]:
        yield _statistics(manifest)
    if labels := commonest_labels(manifest):
        yield _label_counts(manifest, labels)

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


def _features(manifest: Manifest) -> str:
    """Returns the table of features. A feature has one row for each form that a split gives it."""
    splits_by_row: dict[tuple[str, ...], list[str]] = {}
    for split_name, split in manifest.splits.items():
        for feature in split.features.values():
            stored_as = f"{feature.encoding} {feature.stored_dtype or ''}".strip()
            has_default_axes = feature.axes[:1] == ("axis0",)
            shape = shape_text(feature.shape, () if has_default_axes else feature.axes)
            row = (feature.name, feature.dtype, shape, stored_as)
            splits_by_row.setdefault(row, []).append(split_name)
    rows = [
        (*row, "all" if len(names) == len(manifest.splits) else ", ".join(names))
        for row, names in splits_by_row.items()
    ]
    return table(["feature", "dtype", "shape", "stored as", "splits"], rows)


def _label_counts(manifest: Manifest, labels: Sequence[str]) -> str:
    """Returns a table that counts the first of `labels` in each split."""
    shown = sorted(labels[:_CLASSES_SHOWN], key=int)
    rows = []
    for label in shown:
        counts = [f"{split.label_counts.get(label, 0):,}" for split in manifest.splits.values()]
        rows.append((label, class_name(manifest, label), *counts))
    heading = "Labels:"
    if len(shown) < len(labels):
        heading = f"The {len(shown)} commonest of {len(labels):,} labels:"
    titles = [">label", "class", *(f">{printable(name)}" for name in manifest.splits)]
    return f"{heading}\n{table(titles, rows)}"


def _runs(manifest: Manifest) -> str:
    """Returns the table of the latest runs."""
    numbered = list(enumerate(manifest.runs, start=1))
    removed = [">removed"] if any(run.get("removed") for run in manifest.runs) else []
    rows = [
        (
            number,
            runs.time_text(run),
            f"{runs.num_records(run):,}",
            *([f"{run.get('removed', 0):,}"] if removed else []),
            runs.drift_text(run),
            runs.warning_codes(run),
        )
        for number, run in numbered[-_RUNS_SHOWN:]
    ]
    heading = "Runs:"
    if len(rows) < len(numbered):
        heading = f"The latest {len(rows)} of {len(numbered):,} runs:"
    return f"{heading}\n" + table([">run", "time", ">records", *removed, "drift", "warnings"], rows)


def _statistics(manifest: Manifest) -> str:
    """Returns a table of each feature's analyzed statistics, followed by those of single runs.

    The first run is left out if it is the analyzed run, because its row would be a repetition.
    """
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
