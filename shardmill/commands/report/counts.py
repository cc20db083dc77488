"""The report's tables of splits, features, classes and rejects."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from shardmill import storage
from shardmill.commands.display import shape_text, size_text
from shardmill.commands.info import class_name, commonest_labels
from shardmill.commands.report import charts
from shardmill.commands.report.charts import table, text
from shardmill.commands.report.sampling import split_groups
from shardmill.format.manifest import Manifest

_CLASSES, _REJECTS = 20, 50


def overview(manifest: Manifest, names: Sequence[str]) -> Iterator[str]:
    counts = ", ".join(f"{count:,} {what}" for what, count in manifest["counts"].items())
    normalize = manifest["options"]["normalize"]
    about = f"Job {manifest['job']}, normalize {normalize}. Input records: {counts}."
    yield f"<h2>Contents</h2><p>{text(about)}</p>"
    splits = [(name, manifest.splits[name]) for name in names]
    sizes = [
        (text(n), f"{s.num_records:,}", str(len(s.shards)), size_text(s.num_bytes))
        for n, s in splits
    ]
    shapes = [
        map(text, (n, f.dtype, shape_text(f.shape, f.axes))) for n, f in manifest.features.items()
    ]
    yield f'<div class="row">{table(["split", "records", "shards", "size"], sizes)}'
    yield f"{table(['feature', 'dtype', 'shape'], shapes)}</div>"


def balance(manifest: Manifest, names: Sequence[str]) -> Iterator[str]:
    labels = commonest_labels(manifest)
    if not labels:
        return
    groups = split_groups(names)
    counts = [Counter[str]() for _ in groups]
    for pooled, splits in zip(counts, groups.values(), strict=True):
        for name in splits:
            pooled.update(manifest.splits[name].label_counts)
    totals = [sum(own.values()) or 1 for own in counts]
    largest = max(max(own.values(), default=0) / total for own, total in zip(counts, totals))

    def bar(index: int, label: str) -> str:
        count = counts[index].get(label, 0)
        width = count / totals[index] / largest * min(14, 30 / len(groups))
        return f'<i style="width:{width:.2f}em;background:{charts.colour(index)}"></i>{count:,}'

    rows = [
        (
            text(f"{label} {class_name(manifest, label)}"),
            *(bar(i, label) for i in range(len(groups))),
        )
        for label in sorted(labels[:_CLASSES], key=int)
    ]
    which = (
        f"The {_CLASSES} commonest of {len(labels):,} labels. " if len(labels) > _CLASSES else ""
    )
    yield f"<h2>Class balance</h2><p>{which}A bar is the label's share of its column.</p>"
    yield table(["label", *groups], rows)


def rejects(manifest: Manifest) -> Iterator[str]:
    rejected = manifest["rejected"]
    yield "<h2>Rejects</h2>"
    if not rejected["count"]:
        yield "<p>None.</p>"
        return
    yield table(
        ["reason", "records"], ((text(r), f"{n:,}") for r, n in rejected["reasons"].items())
    )
    with storage.open_read(manifest.locate(rejected["path"])) as file:
        first = [json.loads(line) for line in itertools.islice(file, _REJECTS)]
    keys = ("file", "member", "position", "reason", "detail")
    yield f"<p>The first {len(first)} of {rejected['count']:,} in {text(rejected['path'])}:</p>"
    yield table(keys, ([text(reject[key] or "") for key in keys] for reject in first))
