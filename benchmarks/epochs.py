"""Time an epoch of each reader beside hand-tuned `tf.data`, and print the seconds as JSON.

Usage: python -m benchmarks.epochs JOB INPUT DATA_SET
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import tensorflow as tf

import shardmill

_AUTO = tf.data.AUTOTUNE


def _tuned(files: list[str], batch_size: int, parse: Any) -> tf.data.Dataset:
    records = tf.data.TFRecordDataset(files, "GZIP", num_parallel_reads=_AUTO)
    return records.batch(batch_size).map(parse, _AUTO).prefetch(_AUTO)


def _videos(_: Path, output: Path) -> tuple[str, int, tf.data.Dataset]:
    spec = {
        "id": tf.io.FixedLenFeature([], tf.string),
        "labels": tf.io.VarLenFeature(tf.int64),
        "num_frames": tf.io.FixedLenFeature([], tf.int64),
    }
    for name, size in (("rgb", 1024), ("audio", 128)):
        spec |= {f"{s}_{name}": tf.io.FixedLenFeature([size], tf.float32) for s in ("mean", "std")}
    files = sorted(map(str, output.glob("train/*/*.gz")))
    theirs = _tuned(files, 1024, lambda records: tf.io.parse_example(records, spec))
    return "train/*", 1024, theirs


def _tiles(source: Path, output: Path) -> tuple[str, int, tf.data.Dataset]:
    shapes = {"x10": [24, 24, 4], "x20": [12, 12, 6], "x60": [4, 4, 3]}
    keys = [*(f"{name}/data" for name in (*shapes, "labels")), "dates/doy", "dates/year"]

    def parse(records: tf.Tensor) -> dict[str, tf.Tensor]:
        parsed = tf.io.parse_example(
            records, {k: tf.io.FixedLenFeature([], tf.string) for k in keys}
        )
        raw = {key: tf.io.decode_raw(value, tf.int64) for key, value in parsed.items()}
        return {
            **{
                n: tf.cast(tf.reshape(raw[f"{n}/data"], [-1, 46, *s]), tf.float32) * 1e-4
                for n, s in shapes.items()
            },
            "doy": tf.cast(raw["dates/doy"], tf.float32) / 365,
            "year": tf.cast(raw["dates/year"], tf.float32) - 2016,
            "labels": tf.reshape(raw["labels/data"], [-1, 46, 24, 24])[:, 0],
        }

    tiles = (source / "tileids" / "train_fold0.tileids").read_text().split()
    theirs = _tuned([str(source / "data16" / f"{tile}.tfrecord.gz") for tile in tiles], 16, parse)
    return "train", 16, theirs


def _epoch(dataset: Any) -> tuple[float, int]:
    began = time.perf_counter()
    count = sum(len(batch["id" if "id" in batch else "doy"]) for batch in dataset)
    return time.perf_counter() - began, count


def _random_records_a_second(output: Path, split: str) -> float:
    """One at a time, on one core, for about a second."""
    source, draw, count = shardmill.source(output, split), random.Random(0), 0
    began = time.perf_counter()
    while (seconds := time.perf_counter() - began) < 1:
        source[draw.randrange(len(source))]
        count += 1
    return count / seconds


def main(job: str, source: Path, output: Path) -> None:
    split, size, tuned = {"yt8m": _videos, "sentinel2": _tiles}[job](source, output)
    loaded = shardmill.load(output, split, batch_size=size)
    rounds = [
        {
            "hand-tuned tf.data": _epoch(tuned),
            "load": _epoch(loaded),
            "iter_examples": _epoch(shardmill.iter_examples(output, split, batch_size=size)),
        }
        for _ in range(3)
    ]
    if len({count for each in rounds for _, count in each.values()}) != 1:
        sys.exit(f"the readers gave unlike counts: {rounds}")
    seconds = {name: statistics.median(each[name][0] for each in rounds) for name in rounds[0]}
    rate = statistics.median(_random_records_a_second(output, split) for _ in range(3))
    print(json.dumps([seconds, rate]))


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
