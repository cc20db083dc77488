"""A picture of one record. The features' axes decide what kind, never the data set's name."""

import colorsys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.commands.info import class_name
from shardmill.commands.report import charts
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest

_TRACES = 3
_LONGEST_TRACE = 2000


def pictures(
    manifest: Manifest, features: Mapping[str, Feature], example: dict[str, Any]
) -> Iterator[str]:
    analyzed = [feature for feature in features.values() if feature.analyzed and feature.shape]
    images = [feature for feature in analyzed if {"y", "x"} <= set(feature.axes)]
    if images:
        yield _tile(images[0], example, manifest["schema"].get("true_colour", ()))
        for label in (f for f in features.values() if f.label and "x" in f.axes):
            yield _label_map(manifest, example[label.name])
        return
    for feature in analyzed[:3]:
        values = np.asarray(example[feature.name], float)
        if not values.size:
            continue
        if values.ndim == 1:
            chart = charts.plot(np.arange(len(values)), [(charts.colour(0), values)])
            yield charts.figure(chart, f"{feature.name} by {feature.axes[0]}")
            continue
        values = values.reshape(len(values), -1)
        if values.shape[1] == 1 and len(values) > _LONGEST_TRACE:
            yield charts.figure(_envelope(values[:, 0]), f"{feature.name} over {feature.axes[0]}")
        elif "frequency" not in feature.axes and not feature.varies and values.shape[1] < 100:
            lines = [(charts.colour(i), trace) for i, trace in enumerate(values.T[:_TRACES])]
            caption = f"{feature.name}: the first {len(lines)} values over {feature.axes[0]}"
            yield charts.figure(charts.plot(np.arange(len(values)), lines), caption)
        else:
            caption = f"{feature.name}: {feature.axes[0]} across, {feature.axes[1]} up"
            yield charts.figure(charts.heat_map(values.T[::-1], caption), caption)


def _envelope(values: np.ndarray) -> str:
    """The extremes within each column of pixels."""
    starts = np.linspace(0, len(values), charts.WIDTH, endpoint=False).astype(int)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    blue = charts.colour(0)
    x = np.linspace(0, len(values) - 1, len(starts))
    return charts.plot(x, [(blue, low), (blue, high)], [(blue, low, high)])


def _tile(feature: Feature, example: dict[str, Any], true_colour: Sequence[str]) -> str:
    values, caption = example[feature.name], feature.name
    if feature.axes[0] == "time":
        step = int(example.get(feature.length or "", len(values))) // 2
        values, caption = values[step], f"{caption}, observation {step}"
    values = values.reshape(*values.shape[:2], -1)
    names = feature.channels or ()
    if true_colour and set(true_colour) <= set(names):
        bands = [names.index(band) for band in true_colour]
        caption += ", true colour"
    else:
        bands = [0, 1, 2] if values.shape[-1] >= 3 else [0, 0, 0]
        if names:
            caption += f", {' '.join(names[band] for band in bands)}"
    pixels = np.stack([charts.stretched(values[..., band]) for band in bands], axis=-1)
    return charts.figure(charts.image(255 * pixels, caption, "square"), caption)


def _label_map(manifest: Manifest, labels: np.ndarray) -> str:
    labels = labels[0] if labels.ndim == 3 else labels
    present, places = np.unique(labels, return_inverse=True)
    # Steps of the golden angle keep neighbouring labels' hues apart.
    shades = (
        np.array([colorsys.hsv_to_rgb(n * 0.618 % 1, 0.6, 0.9 * (n >= 0)) for n in present]) * 255
    )
    colours = {
        class_name(manifest, str(label)) or str(label): "#{:02x}{:02x}{:02x}".format(
            *shade.astype(int)
        )
        for label, shade in zip(present[:12], shades)
    }
    picture = charts.image(shades[places.reshape(labels.shape)], "labels", "square")
    return charts.figure(picture, "labels") + f'<div class="key">{charts.legend(colours)}</div>'
