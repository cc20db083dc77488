"""The records that the report reads: some of every split, from its first shard to its last."""

import colorsys
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.commands.info import class_name
from shardmill.commands.report import charts
from shardmill.commands.report.charts import as_html, table
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest, Shard, Split
from shardmill.format.split_patterns import is_training, training_first
from shardmill.reading.examples import shard_examples

# From each split. Beyond `_FULL_SPLITS` of them, the splits share what that many would get.
_SAMPLE_RECORDS, _SAMPLE_VALUES, _FULL_SPLITS = 2000, 8_000_000, 6
_SHARDS_OPENED = 64  # opened in each split
_MAX_GROUPS = 8


@dataclasses.dataclass(frozen=True)
class Sample:
    run: int  # counted from 1
    example: dict[str, Any]


def sample_splits(manifest: Manifest) -> dict[str, list[Sample]]:
    """In the order of the runs. Training comes first, to have one colour in every report."""
    run_of_shard: dict[str, list[int]] = defaultdict(list)
    for number, run in enumerate(manifest.runs, start=1):
        for name, added in run["splits"].items():
            run_of_shard[name] += [number] * added["num_shards"]
    share = min(1, _FULL_SPLITS / max(len(manifest.splits), 1))
    return {
        name: list(_sample_split(manifest, manifest.splits[name], run_of_shard[name], share))
        for name in training_first(manifest.splits)
    }


def split_groups(names: Sequence[str]) -> dict[str, list[str]]:
    """What a chart sets side by side: each split, or two pools where colours would run out."""
    if len(names) <= _MAX_GROUPS:
        return {name: [name] for name in names}
    training = [name for name in names if is_training(name)]
    others = [name for name in names if not is_training(name)]
    pools = (("training", training), ("evaluation", others))
    return {f"{kind} splits ({len(pool):,})": pool for kind, pool in pools if pool}


def _sample_split(
    manifest: Manifest, split: Split, runs: Sequence[int], share: float
) -> Iterator[Sample]:
    """A shard is in a random order, so its first records are a fair sample of it alone."""
    if not split.num_records:
        return
    first = next(shard for shard in split.shards if shard.num_records)
    [example] = shard_examples(manifest, split, first, 1)
    values = _SAMPLE_VALUES * share
    count = max(2, int(min(_SAMPLE_RECORDS * share, values / max(_num_values(example), 1))))
    quotas = _quotas(split.shards, count)
    for index, quota in quotas.items():
        # Where lengths vary, the first record may be far shorter than the rest.
        left = 2 * values * quota / quotas.total()
        for example in shard_examples(manifest, split, split.shards[index], quota):
            yield Sample(runs[index], example)
            left -= _num_values(example)
            if left <= 0:
                break


def _quotas(shards: Sequence[Shard], count: int) -> Counter[int]:
    """The records to take from each shard, in proportion to its size. The last gives some."""
    ends = np.cumsum([shard.num_records for shard in shards])
    count = min(count, int(ends[-1]))
    probes = count if len(shards) <= _SHARDS_OPENED else min(count, _SHARDS_OPENED)
    places = np.linspace(0, ends[-1] - 1, probes).round()
    hits = Counter(np.searchsorted(ends, places, side="right").tolist())
    return Counter({i: min(n * count // probes, shards[i].num_records) for i, n in hits.items()})


def _num_values(example: dict[str, Any]) -> int:
    return sum(np.size(values) for values in example.values())


# The report's samples: some records of every split, the oldest and newest among them.


_GALLERY_PER_SPLIT, _GALLERY_RECORDS = 3, 24
_PICTURE_BYTES = 3 << 20


def gallery(manifest: Manifest, samples: Mapping[str, Sequence[Sample]]) -> Iterator[str]:
    each = max(1, min(_GALLERY_PER_SPLIT, _GALLERY_RECORDS // max(len(samples), 1)))
    has_appends = len(manifest.runs) > 1
    size, unpictured = 0, []
    yield '<h2>Samples</h2><div class="row">'
    # Every split has its turn before any has a second, in case the room runs out.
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
    """A record's classes and ids."""
    for name, feature in features.items():
        value = example[name]
        if feature.label and "x" not in feature.axes:
            yield from (class_name(manifest, str(n)) or f"label {n}" for n in np.ravel(value)[:6])
        elif name == "id" or name.endswith("_id"):
            yield value.decode(errors="replace") if isinstance(value, bytes) else f"{name} {value}"


# A picture of one record. The features' axes decide what kind, never the data set's name.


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
            chart = charts.line_chart(np.arange(len(values)), [(charts.colour(0), values)])
            yield charts.figure(chart, f"{feature.name} by {feature.axes[0]}")
            continue
        values = values.reshape(len(values), -1)
        if values.shape[1] == 1 and len(values) > _LONGEST_TRACE:
            yield charts.figure(_envelope(values[:, 0]), f"{feature.name} over {feature.axes[0]}")
        elif "frequency" not in feature.axes and not feature.varies and values.shape[1] < 100:
            lines = [(charts.colour(i), trace) for i, trace in enumerate(values.T[:_TRACES])]
            caption = f"{feature.name}: the first {len(lines)} values over {feature.axes[0]}"
            yield charts.figure(charts.line_chart(np.arange(len(values)), lines), caption)
        else:
            caption = f"{feature.name}: {feature.axes[0]} across, {feature.axes[1]} up"
            yield charts.figure(charts.heat_map(values.T[::-1], caption), caption)


def _envelope(values: np.ndarray) -> str:
    """The extremes within each column of pixels."""
    starts = np.linspace(0, len(values), charts.WIDTH, endpoint=False).astype(int)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    blue = charts.colour(0)
    x = np.linspace(0, len(values) - 1, len(starts))
    return charts.line_chart(x, [(blue, low), (blue, high)], [(blue, low, high)])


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
    pixels = np.stack([charts.contrast_stretched(values[..., band]) for band in bands], axis=-1)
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
