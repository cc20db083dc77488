"""`shardmill report`: Write one self-contained HTML page that shows what is in a data set."""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardmill import locations
from shardmill.commands import invocation
from shardmill.commands.display import number_text, printable, shape_text, size_text
from shardmill.commands.info import class_name, commonest_labels
from shardmill.commands.report import charts
from shardmill.commands.report.charts import text
from shardmill.commands.report.pictures import pictures
from shardmill.format import padding
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest, read_manifest
from shardmill.format.split_patterns import training_first
from shardmill.reading.examples import iter_examples

_SAMPLE_RECORDS, _SAMPLE_VALUES = 2000, 8_000_000  # from each split
_CLASSES, _REJECTS, _PICTURED, _BINS = 20, 50, 3, 48

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: light-dark(#556, #aab) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1120px; margin: 2em auto; padding: 0 1em }
h1 { margin: 0; overflow-wrap: anywhere } h2 { margin: 1.5em 0 .4em; font-size: 1.2em }
h3 { margin: 1em 0 .2em; font-size: 1em; font-weight: 500; overflow-wrap: anywhere }
p, figcaption, th { color: var(--soft) } p { margin: .3em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .15em 1.4em .15em 0; border-bottom: 1px solid var(--line) }
.scroll { overflow-x: auto }
.row { display: flex; flex-wrap: wrap; gap: .8em 2em; align-items: start }
figure { margin: 0 } figcaption { font-size: .85em } svg, .wide { width: 340px; height: 150px }
.square { width: 170px; height: 170px; image-rendering: pixelated } img, svg { display: block }
polyline { fill: none; stroke-width: 1.4 } .axis { fill: none; stroke: var(--soft) }
svg text { font-size: 11px; fill: var(--soft) } .key span { display: block }
.legend span { margin-right: 1.2em }
i { display: inline-block; height: .7em; width: .7em; margin-right: .4em }
"""

_Samples = dict[str, list[dict[str, Any]]]


def main(argv: Sequence[str]) -> int:
    parser = invocation.parser_for("report", __doc__, bare_files=False)
    parser.add_argument("path", metavar="PATH", help="a data set's folder or URL")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="default: report.html in the data set's folder, or here for a URL",
    )
    return invocation.run(parser, argv, _report)


def _report(arguments: argparse.Namespace) -> int:
    manifest = read_manifest(arguments.path)
    folder = "." if locations.is_url(manifest.folder) else manifest.folder
    target = Path(arguments.output or Path(folder, "report.html"))
    content = page(manifest)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(content, encoding="utf-8")
    print(printable(target))
    return 0


def page(manifest: Manifest) -> str:
    # Training comes first, so that it has the same colour in every report.
    names = training_first(manifest.splits)
    samples = {name: _sample(manifest, name) for name in names}
    sections = (
        _overview(manifest, names),
        _balance(manifest, names),
        _histograms(manifest, samples),
        _ranges(manifest),
        _records(manifest, samples),
        _rejects(manifest),
    )
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{text(manifest.folder)}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(itertools.chain(*sections))
        + "\n</body></html>\n"
    )


def _sample(manifest: Manifest, split: str) -> list[dict[str, Any]]:
    """A split is stored in a random order, so its first records are a fair sample."""
    sample, size = [], 0
    for example in itertools.islice(iter_examples(manifest.folder, split), _SAMPLE_RECORDS):
        sample.append(example)
        size += sum(np.size(values) for values in example.values())
        if size > _SAMPLE_VALUES:
            break
    return sample


def _table(titles: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{text(title)}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _overview(manifest: Manifest, names: Sequence[str]) -> Iterator[str]:
    counts = ", ".join(f"{count:,} {what}" for what, count in manifest["counts"].items())
    normalize = manifest["options"]["normalize"]
    about = f"Job {manifest['job']}, normalize {normalize}. Input records: {counts}."
    yield f"<h1>{text(manifest.folder)}</h1><p>{text(about)}</p>"
    splits = [(name, manifest.splits[name]) for name in names]
    sizes = [
        (text(n), f"{s.num_records:,}", str(len(s.shards)), size_text(s.num_bytes))
        for n, s in splits
    ]
    shapes = [
        map(text, (n, f.dtype, shape_text(f.shape, f.axes))) for n, f in manifest.features.items()
    ]
    yield f'<div class="row">{_table(["split", "records", "shards", "size"], sizes)}'
    yield f"{_table(['feature', 'dtype', 'shape'], shapes)}</div>"


def _balance(manifest: Manifest, names: Sequence[str]) -> Iterator[str]:
    labels = commonest_labels(manifest)
    if not labels:
        return
    counts = [manifest.splits[name].label_counts for name in names]
    totals = [sum(own.values()) or 1 for own in counts]
    largest = max(max(own.values(), default=0) / total for own, total in zip(counts, totals))

    def bar(index: int, label: str) -> str:
        count = counts[index].get(label, 0)
        width = count / totals[index] / largest * min(14, 30 / len(names))
        return f'<i style="width:{width:.2f}em;background:{charts.colour(index)}"></i>{count:,}'

    rows = [
        (
            text(f"{label} {class_name(manifest, label)}"),
            *(bar(i, label) for i in range(len(names))),
        )
        for label in sorted(labels[:_CLASSES], key=int)
    ]
    which = (
        f"The {_CLASSES} commonest of {len(labels):,} labels. " if len(labels) > _CLASSES else ""
    )
    yield f"<h2>Class balance</h2><p>{which}A bar is the label's share of its split.</p>"
    yield _table(["label", *names], rows)


def _real_values(feature: Feature, examples: Sequence[dict[str, Any]]) -> np.ndarray:
    parts = []
    for example in examples:
        values = np.asarray(example[feature.name])
        real = padding.real_values_after_scaling(feature, example, np)
        parts.append(
            values.ravel() if real is None else values[np.broadcast_to(real, values.shape)]
        )
    return np.concatenate(parts)


def _histograms(manifest: Manifest, samples: _Samples) -> Iterator[str]:
    colours = {name: charts.colour(index) for index, name in enumerate(samples)}
    yield "<h2>Values by split</h2><p>As the reader gives them, without padding, from a sample of "
    yield f"each split. The outer 0.1% are in the end bins.</p>{charts.legend(colours)}"
    yield '<div class="row">'
    for name, feature in manifest.features.items():
        having = [split for split in samples if feature.analyzed and name in samples[split][0]]
        values = {s: v for s in having if (v := _real_values(feature, samples[s])).size}
        if not values:
            continue
        ends = np.array([np.percentile(own, [0.1, 99.9]) for own in values.values()], float)
        edges = np.histogram_bin_edges(ends, _BINS)
        lines = [
            (
                colours[split],
                np.histogram(own.clip(edges[0], edges[-1]), edges)[0].repeat(2) / own.size,
            )
            for split, own in ((split, own.astype(float)) for split, own in values.items())
        ]
        yield charts.figure(charts.plot(edges.repeat(2)[1:-1], lines, y_format=".0%"), name)
    yield "</div>"


def _ranges(manifest: Manifest) -> Iterator[str]:
    yield "<h2>Ranges by channel</h2><p>Of the analyzed splits, before normalization: the mean, a "
    yield 'standard deviation around it, and the extremes.</p><div class="row">'
    features, blue = manifest.features, charts.colour(0)
    for name, statistics in manifest["statistics"].items():
        low, high, mean, std = (
            np.array(statistics["per_channel"][key], float).repeat(2)
            for key in ("min", "max", "mean", "std")
        )
        x = np.arange(len(low) // 2 + 1).repeat(2)[1:-1]
        chart = charts.plot(x, [(blue, mean)], [(blue, low, high), (blue, mean - std, mean + std)])
        channels = features[name].channels if name in features else None
        caption = f"{name} ({', '.join(channels)})" if channels else name
        extent = f"{number_text(statistics['min'])} to {number_text(statistics['max'])}"
        yield charts.figure(chart, f"{caption}: {extent}")
    yield "</div>"


def _records(manifest: Manifest, samples: _Samples) -> Iterator[str]:
    yield '<h2>Samples</h2><div class="row">'
    seen = []
    for split, examples in samples.items():
        features = manifest.splits[split].features
        if features in seen:  # one split of each kind is enough
            continue
        seen.append(features)
        for example in examples[:_PICTURED]:
            about = [split]
            for name, feature in features.items():
                value = example[name]
                if feature.label and "x" not in feature.axes:
                    about += [
                        class_name(manifest, str(n)) or f"label {n}" for n in np.ravel(value)[:6]
                    ]
                elif name == "id" or name.endswith("_id"):
                    about.append(
                        value.decode(errors="replace")
                        if isinstance(value, bytes)
                        else f"{name} {value}"
                    )
            content = "".join(pictures(manifest, features, example))
            yield f'<div><h3>{text(" · ".join(about))}</h3><div class="row">{content}</div></div>'
    yield "</div>"


def _rejects(manifest: Manifest) -> Iterator[str]:
    rejected = manifest["rejected"]
    yield "<h2>Rejects</h2>"
    if not rejected["count"]:
        yield "<p>None.</p>"
        return
    yield _table(
        ["reason", "records"], ((text(r), f"{n:,}") for r, n in rejected["reasons"].items())
    )
    with locations.open_binary(manifest.locate(rejected["path"])) as file:
        first = [json.loads(line) for line in itertools.islice(file, _REJECTS)]
    keys = ("file", "member", "position", "reason", "detail")
    yield f"<p>The first {len(first)} of {rejected['count']:,} in {text(rejected['path'])}:</p>"
    yield _table(keys, ([text(reject[key] or "") for key in keys] for reject in first))
