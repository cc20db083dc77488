"""The script baseline: one process, a record at a time, GZIP `TFRecordWriter`s, no statistics.

Usage: python -m benchmarks.script JOB INPUT OUTPUT
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import tensorflow as tf

from benchmarks.records import har_members, har_sample, video_views

_Records = Iterator[tuple[str, dict[str, Any]]]


def yt8m(source: Path) -> _Records:
    for serialized in tf.data.TFRecordDataset(
        sorted(map(str, source.iterdir()))
    ).as_numpy_iterator():
        yield from video_views(serialized)


def har(source: Path) -> _Records:
    return map(har_sample, har_members(str(source)))


def audio(source: Path) -> _Records:
    @tf.function(input_signature=[tf.TensorSpec([32_000])])
    def spectrogram(waveform: tf.Tensor) -> tf.Tensor:
        magnitude = tf.abs(tf.signal.stft(waveform, 512, 256))
        return tf.io.serialize_tensor(20 / np.log(10) * tf.math.log(tf.maximum(magnitude, 1e-5)))

    for label, folder in enumerate(sorted(source.iterdir())):
        for path in sorted(folder.iterdir()):
            sound, rate = soundfile.read(path, dtype="float32", always_2d=True)
            sound = soxr.resample(sound.mean(axis=1), rate, 16_000)[:32_000]
            stft = spectrogram(np.pad(sound, (0, 32_000 - len(sound)))).numpy()
            yield (
                "train",
                {
                    "stft": stft,
                    "label": label,
                    "num_frames": min(-(-len(sound) // 256), 124),
                    "id": f"{folder.name}/{path.name}".encode(),
                },
            )


def sentinel2(source: Path) -> _Records:
    rows = np.full(1 << 16, -1, np.int16)
    for row, line in enumerate((source / "classes.txt").read_text().splitlines()):
        rows[int(line.split("|")[0])] = row
    places = {
        int(row[0]): row[1:] for row in np.loadtxt(source / "geotransforms.csv", delimiter=",")
    }
    for split, name in (("train", "train_fold0"), ("test", "test_fold0"), ("eval", "eval")):
        tiles = [int(text) for text in (source / "tileids" / f"{name}.tileids").read_text().split()]
        files = [str(source / "data16" / f"{tile}.tfrecord.gz") for tile in tiles]
        for tile, serialized in zip(
            tiles, tf.data.TFRecordDataset(files, "GZIP").as_numpy_iterator()
        ):
            features = tf.train.Example.FromString(serialized).features.feature
            arrays = {
                key: np.frombuffer(features[key].bytes_list.value[0], "<i8").reshape(46, -1)
                for key in features
                if not key.endswith("/shape")
            }
            real = arrays["dates/doy"] > 0
            record = {
                x: (arrays[f"{x}/data"] * real).astype("<u2").tobytes()
                for x in ("x10", "x20", "x60")
            }
            record |= {
                d: (arrays[f"dates/{d}"] * real).astype("<i2").tobytes() for d in ("doy", "year")
            }
            yield (
                split,
                record
                | {
                    "labels": rows[arrays["labels/data"][0]].tobytes(),
                    "geotransform": places[tile][:6].tobytes(),
                    "srid": int(places[tile][6]),
                    "num_observations": int(real.sum()),
                    "tile_id": tile,
                },
            )


def _feature(value: Any) -> Any:
    if isinstance(value, bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
    if isinstance(value, np.ndarray):
        return tf.train.Feature(float_list=tf.train.FloatList(value=value.tolist()))
    values = value if isinstance(value, list) else [value]
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values))


def main(job: str, source: str, output: str) -> None:
    Path(output).mkdir(parents=True)
    writers = {}
    for split, record in globals()[job](Path(source)):
        if split not in writers:
            writers[split] = tf.io.TFRecordWriter(f"{output}/{split}-0.tfrecord.gz", "GZIP")
        features = tf.train.Features(feature={name: _feature(v) for name, v in record.items()})
        writers[split].write(tf.train.Example(features=features).SerializeToString())
    for writer in writers.values():
        writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
