"""`--dtype float16`: which features it applies to, and where it serves badly."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from schemas.errors import first_few
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest

LARGEST = 65504.0
_COARSE = 0.1  # the gap between neighbouring halves, as a share of the values' spread


def as_stored(features: Mapping[str, Feature], dtype: str | None) -> dict[str, Feature]:
    """Raw features keep the type that their job has chosen."""
    return {
        name: dataclasses.replace(f, encoding="float16")
        if dtype == "float16" and f.analyzed and f.encoding != "raw"
        else f
        for name, f in features.items()
    }


def names_in(features: Mapping[str, Feature]) -> list[str]:
    return [name for name, feature in features.items() if feature.encoding == "float16"]


def notices_of(manifest: Manifest) -> Iterator[str]:
    """For a data set that was asked to be float16."""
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
    low, high, mean, std = (
        np.array(statistics["per_channel"][key], float) for key in ("min", "max", "mean", "std")
    )
    spread = std * np.abs(line["scale"])
    typical = np.abs(mean * line["scale"] + line["offset"])
    gap = np.maximum(2 ** (np.floor(np.log2(np.maximum(typical, 1e-30))) - 10), 2.0**-24)
    return bool(((low < high) & (gap > _COARSE * spread)).any())
