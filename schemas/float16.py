"""Chooses the features that `--dtype float16` applies to, and says where it is a poor choice."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from schemas.errors import first_few
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest

LARGEST = 65504.0  # the largest finite float16

# float16 is too coarse if its steps are larger than this share of the standard deviation.
_COARSE = 0.1


def as_stored(features: Mapping[str, Feature], dtype: str | None) -> dict[str, Feature]:
    """Returns the features with the encoding that `--dtype` gives them.

    Only analyzed features become float16. A raw feature keeps the type that its job has chosen.
    """
    return {
        name: dataclasses.replace(f, encoding="float16")
        if dtype == "float16" and f.analyzed and f.encoding != "raw"
        else f
        for name, f in features.items()
    }


def names_in(features: Mapping[str, Feature]) -> list[str]:
    """Returns the names of the features that are stored as float16."""
    return [name for name, feature in features.items() if feature.encoding == "float16"]


def notices_of(manifest: Manifest) -> Iterator[str]:
    """Yields a notice if `--dtype float16` has saved no space, or has lost too much precision."""
    names = names_in(manifest.features)
    if not names:
        raw = [f"{n} ({f.stored_dtype})" for n, f in manifest.features.items() if f.analyzed]
        cause = f"these keep their raw type: {first_few(raw)}" if raw else "no feature is analyzed"
        yield f"--dtype float16 makes nothing smaller here, because {cause}"
    lines = manifest["transform"]["normalization"]
    if coarse := [n for n in names if _is_coarse(manifest["statistics"][n], lines[n])]:
        yield (
            f"float16 is too coarse for {first_few(coarse)}: in some channel its steps are over "
            f"{_COARSE:.0%} of the standard deviation, as the values are tiny or vary little "
            "around a large one. Pass --normalize zscore --per-channel, or leave --dtype out"
        )


def _is_coarse(statistics: Mapping[str, Any], line: Mapping[str, Any]) -> bool:
    """Tells whether float16 rounds away too much of the variation in any channel of a feature.

    Args:
        statistics: The feature's statistics before normalization.
        line: The `scale` and `offset` by which the feature is normalized.
    """
    low, high, mean, std = (
        np.array(statistics["per_channel"][key], float) for key in ("min", "max", "mean", "std")
    )
    spread = std * np.abs(line["scale"])
    typical = np.abs(mean * line["scale"] + line["offset"])
    # A float16 has 10 bits after its leading bit, and its smallest step is 2 ** -24.
    gap = np.maximum(2 ** (np.floor(np.log2(np.maximum(typical, 1e-30))) - 10), 2.0**-24)
    return bool(((low < high) & (gap > _COARSE * spread)).any())
