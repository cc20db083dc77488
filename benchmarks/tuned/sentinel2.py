"""MTLCC tiles, from 64-bit to 16-bit integers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from benchmarks.tuned import wire
from benchmarks.tuned.passes import Batch, Job, Ranges, convert
from shardmill.format.features import Feature
from shardmill.format.records import pick_records

_BANDS = {"x10": 4, "x20": 6, "x60": 3}
_FEATURES = [
    *(Feature(name, "string") for name in (*_BANDS, "doy", "year", "labels", "geotransform")),
    *(Feature(name, "int64") for name in ("srid", "num_observations", "tile_id")),
]
_LISTS = {"train": "train_fold0", "test": "test_fold0", "eval": "eval"}
_TASK = 32

_Task = tuple[Path, str, np.ndarray, dict[int, np.ndarray]]


def main(source: Path, output: Path) -> None:
    ids = [int(line.split("|")[0]) for line in (source / "classes.txt").read_text().splitlines()]
    rows = np.full(max(ids) + 1, -1, "<i2")
    rows[ids] = range(len(ids))
    table = np.loadtxt(source / "geotransforms.csv", delimiter=",", ndmin=2)
    places = {int(row[0]): row[1:] for row in table}
    tasks: list[_Task] = []
    for split, name in _LISTS.items():
        tiles = list(map(int, (source / "tileids" / f"{name}.tileids").read_text().split()))
        for start in range(0, len(tiles), _TASK):
            tasks.append(
                (source, split, rows, {t: places[t] for t in tiles[start : start + _TASK]})
            )
    convert(Job(_FEATURES, _decode), tasks, output)


def _decode(task: _Task) -> Iterator[Batch]:
    """A tile is a megabyte, and so a batch of its own."""
    source, split, rows, places = task
    for tile, place in places.items():
        packed = (source / "data16" / f"{tile}.tfrecord.gz").read_bytes()
        plain = isal_zlib.decompress(packed, 31, int.from_bytes(packed[-4:], "little") + 1)
        [record] = pick_records(plain, 0, [0])  # which checks the checksum
        arrays = {
            name: np.frombuffer(wire.only(wire.only(feature)), "<i8")
            for name, feature in wire.entries(wire.only(memoryview(record))).items()
            if not name.endswith("/shape")
        }
        real = arrays["dates/doy"] > 0
        values: dict[str, Any] = {
            "labels": rows[arrays["labels/data"].reshape(len(real), -1)[0]].tobytes(),
            "geotransform": place[:6].tobytes(),
            **{d: (arrays[f"dates/{d}"] * real).astype("<i2").tobytes() for d in ("doy", "year")},
        }
        ranges: Ranges = {}
        for name, bands in _BANDS.items():
            image = arrays[f"{name}/data"].astype("<u2").reshape(len(real), -1)
            image[~real] = 0
            values[name] = image.tobytes()
            if split == "train" and real.any():
                seen = image[real]
                lows = seen.min(axis=0).reshape(-1, bands).min(axis=0).tolist()
                highs = seen.max(axis=0).reshape(-1, bands).max(axis=0).tolist()
                ranges |= {f"{name}/{band}": ends for band, ends in enumerate(zip(lows, highs))}
        numbers = {"srid": place[6], "num_observations": real.sum(), "tile_id": tile}
        columns: dict[str, Any] = {name: [value] for name, value in values.items()}
        columns |= {name: np.array([number], np.int64) for name, number in numbers.items()}
        yield Batch(split, columns, ranges)
