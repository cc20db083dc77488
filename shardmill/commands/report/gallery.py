"""The report's samples: some records of every split, the oldest and newest among them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.commands.info import class_name
from shardmill.commands.report.charts import table, text
from shardmill.commands.report.pictures import pictures
from shardmill.commands.report.sampling import Sample
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest

_PER_SPLIT, _RECORDS = 3, 24
_PICTURE_BYTES = 3 << 20


def gallery(manifest: Manifest, samples: Mapping[str, Sequence[Sample]]) -> Iterator[str]:
    each = max(1, min(_PER_SPLIT, _RECORDS // max(len(samples), 1)))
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
            title = text(" · ".join([*about, *_names(manifest, features, sample.example)]))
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


def _names(
    manifest: Manifest, features: Mapping[str, Feature], example: dict[str, Any]
) -> Iterator[str]:
    """A record's classes and ids."""
    for name, feature in features.items():
        value = example[name]
        if feature.label and "x" not in feature.axes:
            yield from (class_name(manifest, str(n)) or f"label {n}" for n in np.ravel(value)[:6])
        elif name == "id" or name.endswith("_id"):
            yield value.decode(errors="replace") if isinstance(value, bytes) else f"{name} {value}"
