"""The report's histograms, and its ranges by channel."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.commands import runs
from shardmill.commands.display import number_text
from shardmill.commands.report import charts
from shardmill.commands.report.charts import text
from shardmill.commands.report.sampling import Sample, split_groups
from shardmill.format import padding
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest

_BINS, _FEW_CHANNELS = 48, 16


def histograms(manifest: Manifest, samples: Mapping[str, Sequence[Sample]]) -> Iterator[str]:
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
            whole[colours[group]] = _real_values(found)
            # One name can have another shape in another split.
            alike = [pair for pair in found if pair[0].num_channels == len(channels)]
            parts[colours[group]] = [_real_values(alike, i) for i in range(len(channels))]
        yield from _histogram(whole, name)
        for index, channel in enumerate(channels):
            values = {colour: own[index] for colour, own in parts.items()}
            by_channel += _histogram(values, f"{name}: {channel}")
    yield "</div>"
    if by_channel:
        yield f'<h3>By channel</h3><div class="row small">{"".join(by_channel)}</div>'


def _channel_names(feature: Feature) -> Sequence[str]:
    """Empty unless the feature has a few channels."""
    has_channels = feature.channels or len(feature.shape) > 1
    if not has_channels or not 1 < feature.num_channels <= _FEW_CHANNELS:
        return ()
    return feature.channels or [f"{feature.axes[-1]} {i}" for i in range(feature.num_channels)]


def _real_values(
    examples: Sequence[tuple[Feature, dict[str, Any]]], channel: int | None = None
) -> np.ndarray:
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
    values = {colour: own for colour, own in by_colour.items() if own.size}
    if not values:
        return
    ends = np.array([np.percentile(own, [0.1, 99.9]) for own in values.values()], float)
    edges = np.histogram_bin_edges(ends, _BINS)
    lines = []
    for colour, own in values.items():
        counts, _ = np.histogram(own.astype(float).clip(edges[0], edges[-1]), edges)
        lines.append((colour, counts.repeat(2) / own.size))
    yield charts.figure(charts.plot(edges.repeat(2)[1:-1], lines, y_format=".0%"), caption)


def ranges(manifest: Manifest) -> Iterator[str]:
    yield f"<h2>Ranges by channel</h2><p>Of {text(runs.analyzed_text(manifest))}."
    yield "Before normalization: the mean, a"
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
