"""Chooses the records that the report reads, and draws pictures of a few of them.

The sample of a split reaches from its first shard to its last, so that it covers appended runs.
"""

import colorsys
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.commands.info import class_name
from shardmill.commands.report import charts
from shardmill.commands.report.charts import as_html, table
from shardmill.format import provenance
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest, Shard, Split
from shardmill.format.split_patterns import is_training, training_first
from shardmill.reading.examples import shard_examples

# The sample of one split aims at no more than this many records and this many values. If there are
# more than `_FULL_SPLITS` splits, they share the amount that `_FULL_SPLITS` splits would get.
_SAMPLE_RECORDS = 2000
_SAMPLE_VALUES = 8_000_000
_FULL_SPLITS = 6
_SHARDS_OPENED = 64  # at most, in each split
_MAX_GROUPS = len(charts.PALETTE)

_GALLERY_PER_SPLIT = 3
_GALLERY_RECORDS = 24  # in all, but each split gets at least one
_PICTURE_BYTES = 3 << 20  # No more pictures are added after this much HTML.

_FEATURES, _SENSORS = 3, 16  # So many of a record's features are drawn, or so many of its sensors.
_SENSOR_CHANNELS = 48  # A time series with up to this many channels has a line for each of them.
_TRACES = 3  # Of a time series with more channels, this many are shown.
_LONGEST_TRACE = 2000  # A longer series with one channel is drawn as its envelope.


@dataclasses.dataclass(frozen=True)
class Sample:
    """One sampled record.

    Attributes:
        run: The number of the run that wrote the record, counted from 1.
        example: The record's features, as the reader gives them.
    """

    run: int
    example: dict[str, Any]


def sample_splits(manifest: Manifest) -> dict[str, list[Sample]]:
    """Returns a sample of each split, with its records in the order of the runs.

    The training splits come first, so that training has the same colour in every report.
    """
    entries = {name: s["shards"] for name, s in provenance.splits_with_runs(manifest).items()}
    share = min(1, _FULL_SPLITS / max(len(manifest.splits), 1))
    return {
        name: sorted(
            _sample_split(manifest, manifest.splits[name], entries[name], share),
            key=lambda sample: sample.run,
        )
        for name in training_first(manifest.splits)
    }


def split_groups(names: Sequence[str]) -> dict[str, list[str]]:
    """Returns the groups of splits that a chart compares, by each group's title.

    Each split is a group of its own. If there are more splits than colours, the training splits
    form one group and all other splits form a second.
    """
    if len(names) <= _MAX_GROUPS:
        return {name: [name] for name in names}
    training = [name for name in names if is_training(name)]
    others = [name for name in names if not is_training(name)]
    pools = (("training", training), ("evaluation", others))
    return {f"{kind} splits ({len(pool):,})": pool for kind, pool in pools if pool}


def _sample_split(
    manifest: Manifest, split: Split, entries: Sequence[Mapping[str, Any]], share: float
) -> Iterator[Sample]:
    """Yields the first records of shards from all over the split.

    The records of a shard are in a random order, so its first records are a fair sample of that
    shard. They say nothing about the shards of other runs.

    Args:
        entries: The manifest's entry of each shard, which says what runs wrote it.
        share: The fraction of a full sample that this split gets.
    """
    if not split.num_records:
        return
    first = next(shard for shard in split.shards if shard.num_records)
    [example] = shard_examples(manifest, split, first, 1)
    values = _SAMPLE_VALUES * share
    count = max(2, int(min(_SAMPLE_RECORDS * share, values / max(_num_values(example), 1))))
    quotas = _quotas(split.shards, count)
    for index, quota in quotas.items():
        # Where lengths vary, the first record may be far shorter than the rest, and `count` is then
        # too high. So each shard also stops at twice its share of the values.
        left = 2 * values * quota / quotas.total()
        runs = provenance.record_runs(manifest.folder, entries[index])
        for run, example in zip(runs, shard_examples(manifest, split, split.shards[index], quota)):
            yield Sample(int(run) + 1, example)
            left -= _num_values(example)
            if left <= 0:
                break


def _quotas(shards: Sequence[Shard], count: int) -> Counter[int]:
    """Returns how many records to take from each shard, by index, for about `count` in all.

    The quotas follow the sizes of the shards. They come from evenly spaced positions in the split,
    from its first record to its last, so the newest shard is always sampled.
    """
    ends = np.cumsum([shard.num_records for shard in shards])
    count = min(count, int(ends[-1]))
    probes = count if len(shards) <= _SHARDS_OPENED else min(count, _SHARDS_OPENED)
    places = np.linspace(0, ends[-1] - 1, probes).round()
    hits = Counter(np.searchsorted(ends, places, side="right").tolist())
    return Counter({i: min(n * count // probes, shards[i].num_records) for i, n in hits.items()})


def _num_values(example: dict[str, Any]) -> int:
    return sum(np.size(values) for values in example.values())


def gallery(manifest: Manifest, samples: Mapping[str, Sequence[Sample]]) -> Iterator[str]:
    """Yields the HTML of the section "Samples", with pictures of a few records of each split.

    Each split shows the newest record of its sample and, if there is room, the oldest too.
    """
    each = max(1, min(_GALLERY_PER_SPLIT, _GALLERY_RECORDS // max(len(samples), 1)))
    has_appends = len(manifest.runs) > 1
    size, unpictured = 0, []
    yield '<h2>Samples</h2><div class="row">'
    # The room for pictures may run out, so every split gets one before any split gets a second.
    shown: dict[str, list[str]] = {split: [] for split in samples}
    for turn in range(each):
        for split, own in samples.items():
            if turn >= len(own):
                continue
            newest_first = np.linspace(len(own) - 1, 0, min(each, len(own))).round().astype(int)
            sample, features = own[newest_first[turn]], manifest.splits[split].features
            about = [split, f"run {sample.run}"] if has_appends else [split]
            title = as_html(
                " · ".join([*about, *_classes_and_ids(manifest, features, sample.example)])
            )
            if size < _PICTURE_BYTES:
                content = "".join(pictures(manifest, features, sample.example))
                size += len(content)
                shown[split].append(f'<div><h3>{title}</h3><div class="row">{content}</div></div>')
            elif not turn:
                unpictured.append([title])
    for cards in shown.values():
        yield from reversed(cards)
    yield "</div>"
    if unpictured:
        yield table(["without pictures, to keep the page small"], unpictured)


def _classes_and_ids(
    manifest: Manifest, features: Mapping[str, Feature], example: dict[str, Any]
) -> Iterator[str]:
    """Yields a record's class names and ids, for the title above its pictures."""
    for name, feature in features.items():
        value = example[name]
        if feature.label and "x" not in feature.axes:
            yield from (class_name(manifest, str(n)) or f"label {n}" for n in np.ravel(value)[:6])
        elif name == "id" or name.endswith("_id"):
            yield value.decode(errors="replace") if isinstance(value, bytes) else f"{name} {value}"


def pictures(
    manifest: Manifest, features: Mapping[str, Feature], example: dict[str, Any]
) -> Iterator[str]:
    """Yields HTML figures of one record.

    The features' axes decide the kind of picture, never the data set's name. A record with the axes
    `y` and `x` gets an image and its label maps. The windows of sensors get a line for each
    channel. Other records get line charts or heat maps.
    """
    analyzed = [feature for feature in features.values() if feature.analyzed and feature.shape]
    images = [feature for feature in analyzed if {"y", "x"} <= set(feature.axes)]
    if images:
        yield _tile(images[0], example, manifest["schema"].get("true_colour", ()))
        for label in (f for f in features.values() if f.label and "x" in f.axes):
            yield _label_map(manifest, example[label.name])
        return
    for feature in analyzed[: _SENSORS if any(map(_is_sensor, analyzed)) else _FEATURES]:
        values = np.asarray(example[feature.name], float)
        if not values.size:
            continue
        if values.ndim == 1:
            chart = charts.line_chart(np.arange(len(values)), [(charts.colour(0), values)])
            yield charts.figure(chart, f"{feature.name} by {feature.axes[0]}")
            continue
        values = values.reshape(len(values), -1)
        if values.shape[1] == 1 and len(values) > _LONGEST_TRACE:
            yield charts.figure(_envelope(values[:, 0]), f"{feature.name} over {feature.axes[0]}")
        elif _is_sensor(feature):
            yield from _channel_lines(feature, values)
        elif "frequency" not in feature.axes and not feature.varies and values.shape[1] < 100:
            lines = [(charts.colour(i), trace) for i, trace in enumerate(values.T[:_TRACES])]
            caption = f"{feature.name}: the first {len(lines)} values over {feature.axes[0]}"
            yield charts.figure(charts.line_chart(np.arange(len(values)), lines), caption)
        else:
            caption = f"{feature.name}: {feature.axes[0]} across, {feature.axes[1]} up"
            yield charts.figure(charts.heat_map(values.T[::-1], caption), caption)


def _is_sensor(feature: Feature) -> bool:
    """Returns whether a feature is a window [steps, channels] whose channels can all be drawn."""
    is_window = tuple(feature.axes) == ("time", "channel") and not feature.varies
    return is_window and feature.fixed_shape[-1] <= _SENSOR_CHANNELS


def _channel_lines(feature: Feature, values: np.ndarray) -> Iterator[str]:
    """Yields charts of [steps, channels] with a legend, each with at most one line of a colour."""
    steps = np.arange(0, len(values), math.ceil(len(values) / _LONGEST_TRACE))
    names = feature.channels or [f"channel {number + 1}" for number in range(values.shape[1])]
    channels = list(zip(names, values[steps].T))
    for start in range(0, len(channels), len(charts.PALETTE)):
        shown = list(zip(charts.PALETTE, channels[start:]))
        chart = charts.line_chart(steps, [(colour, trace) for colour, (_, trace) in shown])
        legend = charts.legend({name: colour for colour, (name, _) in shown})
        yield charts.figure(chart + legend, f"{feature.name} over time")


def _envelope(values: np.ndarray) -> str:
    """Returns a chart of a long [samples] series, with the extremes in each column of pixels."""
    starts = np.linspace(0, len(values), charts.WIDTH, endpoint=False).astype(int)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    blue = charts.colour(0)
    x = np.linspace(0, len(values) - 1, len(starts))
    return charts.line_chart(x, [(blue, low), (blue, high)], [(blue, low, high)])


def _tile(feature: Feature, example: dict[str, Any], true_colour: Sequence[str]) -> str:
    """Returns an image of a tile. Of a time series, the middle observation is shown.

    The image has the bands `true_colour` if the tile has them all. Otherwise it has the first three
    bands, or the first band in grey.
    """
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
    pixels = np.stack([charts.contrast_stretched(values[..., band]) for band in bands], axis=-1)
    return charts.figure(charts.image(255 * pixels, caption, "square"), caption)


def _label_map(manifest: Manifest, labels: np.ndarray) -> str:
    """Returns an image of [y, x] labels with a legend. Of [time, y, x], the first is shown."""
    labels = labels[0] if labels.ndim == 3 else labels
    present, places = np.unique(labels, return_inverse=True)
    # Steps of the golden angle keep the hues of neighbouring labels apart. No label (-1) is black.
    shades = (
        np.array([colorsys.hsv_to_rgb(n * 0.618 % 1, 0.6, 0.9 * (n >= 0)) for n in present]) * 255
    )
    colours = {}
    for label, shade in zip(present[:12], shades):
        name = class_name(manifest, str(label)) or str(label)
        colours[name] = "#{:02x}{:02x}{:02x}".format(*shade.astype(int))
    picture = charts.image(shades[places.reshape(labels.shape)], "labels", "square")
    return charts.figure(picture, "labels") + f'<div class="key">{charts.legend(colours)}</div>'
