"""`shardmill info`: Splits, counts, sizes, features, ranges, class balance and rejects."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shardmill.commands import invocation
from shardmill.commands.display import number_text, printable, shape_text, splits_table, table
from shardmill.format.manifest import Manifest

_CLASSES_SHOWN = 12


def main(argv: Sequence[str]) -> int:
    return invocation.run(invocation.parser_for("info", __doc__), argv, _info)


def _info(arguments: argparse.Namespace) -> int:
    found = invocation.resolve(arguments.paths)
    if isinstance(found, Manifest):
        keys = ("format_version", "job", "options", "statistics", "classes", "rejected")
        summary = {key: found[key] for key in keys} | {"splits": _splits(found)}
        print(json.dumps(summary) if arguments.json else "\n\n".join(_sections(found)))
    else:
        from shardmill.commands.inference import describe_files, files_text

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

    if manifest["statistics"]:
        keys = ("min", "max", "mean", "std")
        rows = [(n, *(number_text(s[k]) for k in keys)) for n, s in manifest["statistics"].items()]
        source = ", ".join(manifest["transform"]["analyzed_splits"]) or options["transform_from"]
        heading = printable(f"Before normalization, from {source}:")
        yield f"{heading}\n" + table(["feature", *(f">{key}" for key in keys)], rows)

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
