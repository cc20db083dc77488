"""Writes the report's sections, apart from the pictures of records, which are in `samples`.

Each public function yields the HTML of one section, in pieces.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.commands import runs
from shardmill.commands.display import number_text, shape_text, size_text
from shardmill.commands.info import class_name, commonest_labels
from shardmill.commands.report import charts
from shardmill.commands.report.charts import as_html, table
from shardmill.commands.report.samples import Sample, split_groups
from shardmill.commands.runs import Run
from shardmill.format import padding
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest

_RUNS_CHARTED = 90
_RUNS_LISTED = 12
_LABELS_CHARTED = 7
_FEATURES_LISTED = 4
_CLASSES_LISTED = 20
_REJECTS_LISTED = 50

_DRIFT_LIMIT = 1.0  # A higher drift score is drawn in red.
_DRIFT_TOP = 4.0  # The bars of the drift chart are cut at this score.

_BINS = 48
_FEW_CHANNELS = 16  # A feature with at most this many channels gets a histogram for each.


def warnings(manifest: Manifest) -> Iterator[str]:
    """Yields the data set's warnings, or a line that says why there are none."""
    found = runs.warnings_of(manifest)
    if found:
        title = "1 warning" if len(found) == 1 else f"{len(found):,} warnings"
        items = (
            f"<li><code>{as_html(w['code'])}</code> {as_html(w['message'])}</li>" for w in found
        )
        yield f'<section class="warnings"><h2>{title}</h2>'
        yield f'<ul class="scroll">{"".join(items)}</ul></section>'
    elif manifest.current["warnings"] is not None:
        yield "<p>No warnings.</p>"
    else:
        yield "<p>Not checked for warnings: the data set is in format 1.</p>"


def run_history(manifest: Manifest) -> Iterator[str]:
    """Yields the section "Runs": a table of the latest runs, and charts if there are several."""
    numbered = list(enumerate(manifest.runs, start=1))
    step = "the job's preprocessing_fn and " if runs.has_own_step(manifest) else ""
    yield f"<h2>Runs</h2><p>Each run's own records, before {step}normalization."
    if len(numbered) > 1:
        yield "A run with warnings has a red ground."
        if len(numbered) > _RUNS_CHARTED:
            yield f"The charts have the first run and the latest {_RUNS_CHARTED - 1}."
        yield '</p><div class="row">'
        yield from _run_charts(manifest, dict(numbered[:1] + numbered[1:][1 - _RUNS_CHARTED :]))
        yield "</div><p>"
    if len(numbered) > _RUNS_LISTED:
        yield f"The latest {_RUNS_LISTED} of {len(numbered):,} runs:"
    yield "</p>"
    names = list(manifest["statistics"])[:_FEATURES_LISTED]
    rows = (
        (
            str(number),
            runs.time_text(run),
            f"{runs.num_records(run):,}",
            *(_mean_text(run, name) for name in names),
            runs.drift_text(run),
            runs.warning_codes(run),
        )
        for number, run in numbered[-_RUNS_LISTED:]
    )
    titles = ["run", "time", "records", *names, "drift", "warnings"]
    yield f'<div class="runs">{table(titles, (map(as_html, row) for row in rows))}</div>'


def _mean_text(run: Run, name: str) -> str:
    """Returns the mean and standard deviation of the feature `name` in a run, or `-`."""
    own = run["statistics"].get(name)
    return f"{own['mean']:.4g} ± {own['std']:.4g}" if own else "-"


def _run_charts(manifest: Manifest, shown: Mapping[int, Run]) -> Iterator[str]:
    """Yields charts of the runs' record counts, label shares, drift scores and statistics.

    Args:
        shown: The runs to draw, by number.
    """
    axis = {number: bool(run["warnings"]) for number, run in shown.items()}
    own, blue = list(shown.values()), charts.colour(0)
    records = np.array([runs.num_records(run) for run in own], float)
    chart = charts.run_bars(axis, [(blue, records)], max(records.max(), 1), ",.0f")
    yield charts.figure(chart, "records")
    yield from _label_shares(manifest, axis, own)

    drift = np.array([max(run["drift"].values(), default=0) for run in own], float)
    above = drift > _DRIFT_LIMIT
    # A feature that has become constant scores in the hundreds, which would flatten all other bars.
    cut = drift.clip(max=_DRIFT_TOP)
    layers = [(blue, cut * ~above), (charts.ALARM, cut * above)]
    chart = charts.run_bars(axis, layers, _DRIFT_TOP, "g", _DRIFT_LIMIT)
    yield charts.figure(chart, f"drift, cut at {number_text(_DRIFT_TOP)}; dashes mark the limit")

    for name in dict.fromkeys(name for run in own for name in run["statistics"]):
        mean, std = (
            np.array([run["statistics"].get(name, {}).get(key) for run in own], float)
            for key in ("mean", "std")
        )
        caption = f"{name}: mean ± std"
        if (std == 0).any():
            caption += "; a cross is a run with one value"
        yield charts.figure(charts.run_spreads(axis, mean, std), caption)


def _label_shares(manifest: Manifest, axis: Mapping[int, bool], own: list[Run]) -> Iterator[str]:
    """Yields a chart of each label's share of each run, or nothing if there are no labels."""
    # Labels are ranked by their highest share of any run, and not by their counts, so that a label
    # that fills one small run gets a colour of its own.
    shares: list[dict[str, float]] = []
    ranks: Counter[str] = Counter()
    for run in own:
        total = sum(run["label_counts"].values())
        shares.append({label: count / total for label, count in run["label_counts"].items()})
        for label, share in shares[-1].items():
            ranks[label] = max(ranks[label], round(share * 1e6))
    if not ranks:
        return
    labels = sorted((label for label, _ in ranks.most_common(_LABELS_CHARTED)), key=int)
    layers = {
        f"{label} {class_name(manifest, label)}": np.array([s.get(label, 0) for s in shares])
        for label in labels
    }
    if len(ranks) > _LABELS_CHARTED:
        layers["others"] = np.array([sum(s.values()) for s in shares]) - sum(layers.values())
    colours = {name: charts.colour(index) for index, name in enumerate(layers)}
    chart = charts.run_bars(axis, [(colours[name], y) for name, y in layers.items()], 1, ".0%")
    yield charts.figure(chart + charts.legend(colours), "label shares")


def overview(manifest: Manifest, names: Sequence[str]) -> Iterator[str]:
    """Yields the section "Contents", with the sizes of the splits `names` and the features."""
    counts = ", ".join(f"{count:,} {what}" for what, count in manifest["counts"].items())
    normalize = manifest["options"]["normalize"]
    about = f"Job {manifest['job']}, normalize {normalize}. Input records: {counts}."
    yield f"<h2>Contents</h2><p>{as_html(about)}</p>"
    splits = [(name, manifest.splits[name]) for name in names]
    sizes = [
        (as_html(n), f"{s.num_records:,}", str(len(s.shards)), size_text(s.num_bytes))
        for n, s in splits
    ]
    shapes = [
        map(as_html, (n, f.dtype, shape_text(f.shape, f.axes)))
        for n, f in manifest.features.items()
    ]
    yield f'<div class="row">{table(["split", "records", "shards", "size"], sizes)}'
    yield f"{table(['feature', 'dtype', 'shape'], shapes)}</div>"


def class_balance(manifest: Manifest, names: Sequence[str]) -> Iterator[str]:
    """Yields the section "Class balance", which counts the commonest labels in each split."""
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
            as_html(f"{label} {class_name(manifest, label)}"),
            *(bar(i, label) for i in range(len(groups))),
        )
        for label in sorted(labels[:_CLASSES_LISTED], key=int)
    ]
    which = (
        f"The {_CLASSES_LISTED} commonest of {len(labels):,} labels. "
        if len(labels) > _CLASSES_LISTED
        else ""
    )
    yield f"<h2>Class balance</h2><p>{which}A bar is the label's share of its column.</p>"
    yield table(["label", *groups], rows)


def rejects(manifest: Manifest) -> Iterator[str]:
    """Yields the section "Rejects", with the counts by reason and the first rejected records."""
    rejected = manifest["rejected"]
    yield "<h2>Rejects</h2>"
    if not rejected["count"]:
        yield "<p>None.</p>"
        return
    yield table(
        ["reason", "records"], ((as_html(r), f"{n:,}") for r, n in rejected["reasons"].items())
    )
    with storage.open_read(manifest.locate(rejected["path"])) as file:
        first = [json.loads(line) for line in itertools.islice(file, _REJECTS_LISTED)]
    keys = ("file", "member", "position", "reason", "detail")
    yield f"<p>The first {len(first)} of {rejected['count']:,} in {as_html(rejected['path'])}:</p>"
    yield table(keys, ([as_html(reject[key] or "") for key in keys] for reject in first))


def input_histograms(manifest: Manifest) -> Iterator[str]:
    """Yields the section "Input", with the histograms that the job counted, summed over runs."""
    pooled: dict[str, Counter[str]] = {}
    counted = [run["histograms"] for run in manifest.runs if run.get("histograms")]
    for own in counted:
        for title, counts in own.items():
            pooled.setdefault(title, Counter()).update(counts)
    if not pooled:
        return
    yield "<h2>Input</h2>"
    if len(counted) < len(manifest.runs):
        yield f"<p>Of {len(counted):,} of the {len(manifest.runs):,} runs.</p>"
    yield '<div class="row">'
    for title, counts in pooled.items():
        largest = max(counts.values(), default=0) or 1
        # Each run may have other bins, so the job's own order is kept only for a single run.
        names = sorted(counts, key=_bin_order) if len(counted) > 1 else list(counts)
        rows = ((as_html(name), _bar(counts[name], largest)) for name in names)
        yield table([title, "input records"], rows)
    yield "</div>"


def _bin_order(name: str) -> list[float]:
    """Returns a key that sorts the names of bins, as in `up to 1`, `1 to 2`, `over 2`.

    Bins are ordered by the last number in their names. A bin with one number sorts after a range
    that ends in that number.
    """
    numbers = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", name)]
    return [*reversed(numbers), float("inf")]


def _bar(count: int, largest: int) -> str:
    style = f"width:{14 * count / largest:.2f}em;background:{charts.colour(0)}"
    return f'<i style="{style}"></i>{count:,}'


def value_histograms(manifest: Manifest, samples: Mapping[str, Sequence[Sample]]) -> Iterator[str]:
    """Yields the section "Values by split", with histograms of each analyzed feature's sample."""
    groups = split_groups(list(samples))
    colours = {name: charts.colour(index) for index, name in enumerate(groups)}
    yield "<h2>Values by split</h2><p>As the reader gives them, without padding, from a sample of "
    yield "each split across its runs. The outer 0.1% are in the end bins.</p>"
    yield f'{charts.legend(colours)}<div class="row">'
    by_channel: list[str] = []
    for name, feature in manifest.features.items():
        if not feature.analyzed:
            continue
        channels = _channel_names(feature)
        whole, parts = {}, {}
        for group, splits in groups.items():
            found = [
                (own, sample.example)
                for split in splits
                if (own := manifest.splits[split].features.get(name))
                for sample in samples[split]
            ]
            whole[colours[group]] = _unpadded_values(found)
            # A feature may have another number of channels in another split.
            alike = [pair for pair in found if pair[0].num_channels == len(channels)]
            parts[colours[group]] = [_unpadded_values(alike, i) for i in range(len(channels))]
        yield from _histogram(whole, name)
        for index, channel in enumerate(channels):
            values = {colour: own[index] for colour, own in parts.items()}
            by_channel += _histogram(values, f"{name}: {channel}")
    yield "</div>"
    if by_channel:
        yield f'<h3>By channel</h3><div class="row small">{"".join(by_channel)}</div>'


def _channel_names(feature: Feature) -> Sequence[str]:
    """Returns the names of the channels that get their own histograms, which may be none."""
    has_channels = feature.channels or len(feature.shape) > 1
    if not has_channels or not 1 < feature.num_channels <= _FEW_CHANNELS:
        return ()
    return feature.channels or [f"{feature.axes[-1]} {i}" for i in range(feature.num_channels)]


def _unpadded_values(
    examples: Sequence[tuple[Feature, dict[str, Any]]], channel: int | None = None
) -> np.ndarray:
    """Returns a feature's values in all examples as one flat array, without the padding.

    Args:
        examples: Each record, with the feature as the record's split declares it.
        channel: The index of the only channel to take, or None for all channels.
    """
    parts = [np.zeros(0, np.float32)]
    for feature, example in examples:
        values = np.asarray(example[feature.name])
        real = padding.real_values_after_scaling(feature, example, np)
        real = np.broadcast_to(True if real is None else real, values.shape)
        if channel is not None:
            values, real = values[..., channel], real[..., channel]
        parts.append(values[real])
    return np.concatenate(parts)


def _histogram(by_colour: Mapping[str, np.ndarray], caption: str) -> Iterator[str]:
    """Yields a chart with one histogram for each colour, or nothing if there are no values."""
    values = {colour: own for colour, own in by_colour.items() if own.size}
    if not values:
        return
    ends = np.array([np.percentile(own, [0.1, 99.9]) for own in values.values()], float)
    edges = np.histogram_bin_edges(ends, _BINS)
    lines = []
    for colour, own in values.items():
        counts, _ = np.histogram(own.astype(float).clip(edges[0], edges[-1]), edges)
        lines.append((colour, counts.repeat(2) / own.size))
    yield charts.figure(charts.line_chart(edges.repeat(2)[1:-1], lines, y_format=".0%"), caption)


def channel_ranges(manifest: Manifest) -> Iterator[str]:
    """Yields the section "Ranges by channel", from the manifest's analyzed statistics."""
    yield f"<h2>Ranges by channel</h2><p>Of {as_html(runs.analyzed_text(manifest))}."
    yield "Before normalization: the mean, a"
    yield 'standard deviation around it, and the extremes.</p><div class="row">'
    features, blue = manifest.features, charts.colour(0)
    for name, statistics in manifest["statistics"].items():
        low, high, mean, std = (
            np.array(statistics["per_channel"][key], float).repeat(2)
            for key in ("min", "max", "mean", "std")
        )
        x = np.arange(len(low) // 2 + 1).repeat(2)[1:-1]
        chart = charts.line_chart(
            x, [(blue, mean)], [(blue, low, high), (blue, mean - std, mean + std)]
        )
        channels = features[name].channels if name in features else None
        caption = f"{name} ({', '.join(channels)})" if channels else name
        extent = f"{number_text(statistics['min'])} to {number_text(statistics['max'])}"
        yield charts.figure(chart, f"{caption}: {extent}")
    yield "</div>"
