"""Writes synthetic input in each source's real format, for the demo, the benchmark and tests.

The values come from fixed seeds. In HAR samples, sensor logs, clips and tiles, each class has a
pattern of its own, so that a model can learn from them. The registry names the `demo_` functions.
"""

import io
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from isal import igzip

from schemas.sentinel2 import TileShape
from shardmill.format.features import Feature
from shardmill.format.protos import encode_feature_lists
from shardmill.format.records import framed
from transforms import columns as cols
from transforms.write.example_encoder import encode_examples

_DEMO_CLASSES = (
    *("Game", "Vehicle", "Concert", "Food", "Animal", "Dance"),
    *("Football", "Cartoon", "Guitar", "Fashion", "Piano", "Boat"),
)
# The activities of the demo's sensor logs, in the order in which each subject does them. Each has
# the frequency of its movement in Hz and its amplitude. `null` is the pause without a label.
_DEMO_ACTIVITIES = {"sit": (0.3, 0.2), "walk": (1.8, 2.0), "null": (1.0, 1.0), "run": (2.8, 5.0)}


def demo_videos(folder: Path) -> None:
    """Writes the demo's 400 training videos and 100 validation videos."""
    for name, count in (("train0000", 200), ("train0001", 200), ("validate0000", 100)):
        _write_learnable_videos(folder / f"{name}.tfrecord", count)


def demo_new_videos(folder: Path) -> None:
    """Writes 100 more training videos, for the tutorial to append."""
    _write_learnable_videos(folder / "train0002.tfrecord", 100)


def demo_vocabulary(path: Path) -> None:
    """Writes the names of the demo videos' classes, as YouTube-8M's `vocabulary.csv` has them."""
    rows = (f"{index},{name}\n" for index, name in enumerate(_DEMO_CLASSES))
    path.write_text("Index,Name\n" + "".join(rows))


def _write_learnable_videos(path: Path, count: int) -> None:
    """Writes short videos whose frames are noise plus a faint pattern for each of their labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    patterns = np.random.default_rng(0).normal(0, 5, (len(_DEMO_CLASSES), 1152))
    random = np.random.default_rng(list(path.stem.encode()))
    with path.open("wb") as file:
        for video in range(count):
            labels = np.unique(random.integers(len(_DEMO_CLASSES), size=random.integers(1, 4)))
            centre = 128 + patterns[labels].sum(axis=0) + random.normal(0, 20, 1152)
            noise = random.integers(-40, 41, (random.integers(12, 41), 1152))
            values = (centre + noise).clip(0, 255).astype(np.uint8)
            context = _example({"id": f"{path.stem}-{video}", "labels": labels})
            lists = encode_feature_lists({"rgb": values[:, :1024], "audio": values[:, 1024:]})
            file.writelines(framed(context + lists))


def demo_sequences(path: Path) -> None:
    """Writes a Parquet table of 120 sequences of 16 floats a frame, with labels and splits."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, rows = np.random.default_rng(0), []
    patterns = random.normal(0, 0.5, (4, 16))
    for number in range(120):
        frames = patterns[number % 4] + random.normal(0, 1, (random.integers(12, 41), 16))
        row = {"id": f"clip{number}", "label": _DEMO_CLASSES[number % 4]}
        split = "train" if number < 100 else "test"
        rows.append(row | {"split": split, "clip": list(frames.astype(np.float32))})
    pq.write_table(pa.Table.from_pylist(rows), path)


def demo_har(path: Path) -> None:
    write_har(path, 120)


def demo_sensors(folder: Path) -> None:
    """Writes `accelerometer.csv` and `gyroscope.csv`, with the raw logs of four subjects.

    Their columns are `time,x,y,z,subject,activity`, and the times are in milliseconds. These
    options convert them:

        --sensor 'acc=accelerometer.csv:x,y,z' 'gyro=gyroscope.csv:x,y,z' --time-unit ms
        --columns time=time label=activity group=subject --drop-labels null --rate 25 --window 2
    """
    _write_sensor_logs(folder, ("ann", "bob", "cai", "dev"))


def demo_new_sensors(folder: Path) -> None:
    """Writes the logs of a fifth subject, for the guide to append."""
    _write_sensor_logs(folder, ("eva",))


def _write_sensor_logs(folder: Path, subjects: Sequence[str]) -> None:
    """Writes logs in which each subject does each activity for 15 s, at a pace of their own.

    As on a real device, the sensors have different rates, and their times are a little uneven.
    """
    folder.mkdir(parents=True, exist_ok=True)
    names = list(_DEMO_ACTIVITIES)
    movements = np.array(list(_DEMO_ACTIVITIES.values()))
    for sensor, rate, at_rest in (("accelerometer", 50, (0, 0, 9.8)), ("gyroscope", 40, (0, 0, 0))):
        lines = ["time,x,y,z,subject,activity\n"]
        for subject in subjects:
            random = np.random.default_rng(list(subject.encode()))
            pace = random.uniform(0.9, 1.1)
            rows = np.arange(15 * rate * len(names))
            seconds = (rows + random.uniform(0, 0.4, len(rows))) / rate
            activities = rows // (15 * rate)
            frequency, amplitude = movements[activities].T
            phases = (2 * np.pi * pace * frequency * seconds)[:, None] + np.arange(3)
            noise = random.normal(0, 0.2, phases.shape)
            values = at_rest + amplitude[:, None] * np.sin(phases) + noise
            for second, (x, y, z), activity in zip(seconds, values, activities):
                time = 1_700_000_000_000 + round(1000 * second)
                lines.append(f"{time},{x:.4f},{y:.4f},{z:.4f},{subject},{names[activity]}\n")
        (folder / f"{sensor}.csv").write_text("".join(lines))


def demo_clips(folder: Path) -> None:
    write_clips(folder, 40)


def demo_tiles(folder: Path) -> None:
    write_tiles(folder, 18)


def demo_flowers(path: Path) -> None:
    """Writes a CSV table of 150 flowers, whose measures depend on their species."""
    random = np.random.default_rng(0)
    lines = ["plant,petal_length,petal_width,leaves,species"]
    for number in range(150):
        kind = number % 3
        length, width = random.normal((2 + 2 * kind, 1 + kind / 2), 0.2)
        species = ("daisy", "iris", "poppy")[kind]
        lines.append(f"{number:04d},{length:.2f},{width:.2f},{random.integers(3, 9)},{species}")
    path.write_text("\n".join(lines) + "\n")


def write_videos(
    folder: Path,
    files: int,
    videos_per_file: int,
    split: str = "train",
    frames: tuple[int, int] = (120, 301),
    num_classes: int = 3862,
) -> None:
    """Writes TFRecord files of frame-level YouTube-8M videos.

    Args:
        folder: The folder for the files, which are named like `train0000.tfrecord`.
        files: The number of files.
        videos_per_file: The number of videos in each file.
        split: The start of the files' names.
        frames: The range that each video's number of frames is drawn from, without its upper end.
        num_classes: The labels are below this number.
    """
    folder.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).normal(0, 28, (4096, 1152)).clip(-63, 63).astype(np.int16)
    for number in range(files):
        random = np.random.default_rng([number, *split.encode()])
        with (folder / f"{split}{number:04d}.tfrecord").open("wb") as file:
            for video in range(videos_per_file):
                start, count = random.integers(3700), random.integers(*frames)
                values = (
                    noise[start : start + count] + random.integers(64, 192, 1152, np.int16)
                ).astype(np.uint8)
                labels = np.unique(random.zipf(1.4, random.integers(1, 5)) % num_classes)
                context = _example({"id": f"{split[0]}{number}-{video}", "labels": labels})
                lists = encode_feature_lists({"rgb": values[:, :1024], "audio": values[:, 1024:]})
                file.writelines(framed(context + lists))


def write_har(path: Path, samples: int) -> None:
    """Writes a `.tar.gz` of HAR samples, sorted by class, with every tenth under `eval/`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    # The values are picked from a grid of numbers that are formatted once. Formatting each value
    # would take longer than the job that reads them.
    grid = np.sort(random.normal(0, 30, 1 << 16))
    cells = np.array([b"%.18e" % value for value in (*grid, 0.0, 1.0)], object)
    zero, one = len(grid), len(grid) + 1
    with (
        igzip.open(path, "wb", compresslevel=1) as stream,
        tarfile.open(fileobj=stream, mode="w|") as tar,
    ):
        for number in range(samples):
            label, steps = 6 * number // samples, random.integers(10, 21)
            wave = np.sin(np.arange(2400) % 120 * (label + 1) / 9) * 20_000 + len(grid) / 2
            picks = (wave + random.normal(0, 4000, 2400)).clip(0, len(grid) - 1).astype(int)
            picks[120 * steps :] = zero
            data = b",".join(cells[[*picks, *np.where(np.arange(6) == label, one, zero)]]) + b"\n"
            split = "eval" if number % 10 == 9 else "train"
            member = tarfile.TarInfo(f"sepHARData_a/{split}/{split}_{number}.csv")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def write_clips(folder: Path, clips: int) -> None:
    """Writes 16-bit WAV clips of 2 s at 22,050 Hz into the class folders `fake` and `real`.

    Each clip is a noisy tone, and the fake clips also have a whistle at 6 kHz.
    """
    random = np.random.default_rng(0)
    phase = 2 * np.pi * np.arange(44_100, dtype=np.float32) / 22_050
    for number in range(clips):
        name = ("fake", "real")[number % 2]
        sound = 0.3 * np.sin(phase * int(random.integers(100, 900))) + random.normal(
            0, 0.02, len(phase)
        )
        if name == "fake":
            sound += 0.1 * np.sin(phase * 6000)
        (folder / name).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name / f"{number:06d}.wav", sound, 22_050, "PCM_16")


def write_tiles(root: Path, tiles: int) -> None:
    """Writes an MTLCC folder of GZIP tiles, each 24 pixels wide with up to 46 observations."""
    for folder in ("data16", "tileids"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "dataset.ini").write_text(
        "[2016]\ndatadir=data16\ntiletable=tiles\npix10=24\nnobs=46\nnbands10=4\nnbands20=6\nnbands60=3\n"
    )
    (root / "classes.txt").write_text("0|unknown\n1|sugar beet\n2|oat\n3|meadow\n5|rape\n8|hop\n")
    rows = (f"{tile},{690_000 + 240 * tile},10,0,5360000,0,-10,32632\n" for tile in range(tiles))
    (root / "geotransforms.csv").write_text("".join(rows))
    lists = {"train_fold0": (0, 1, 2, 3), "test_fold0": (4,), "eval": (5,)}
    for name, remainders in lists.items():
        listed = (f"{tile}\n" for tile in range(tiles) if tile % 6 in remainders)
        (root / "tileids" / f"{name}.tileids").write_text("".join(listed))
    for tile, record in enumerate(_tile_records(tiles)):
        data = igzip.compress(b"".join(framed(record)), compresslevel=2, mtime=0)
        (root / "data16" / f"{tile}.tfrecord.gz").write_bytes(data)


def _tile_records(count: int) -> Iterator[bytes]:
    """Yields serialized MTLCC tiles. Each is a grid of 4 by 4 fields with one class each."""
    random = np.random.default_rng(0)
    for _ in range(count):
        real = np.arange(46) < random.integers(36, 47)
        labels = random.choice([0, 1, 2, 3, 5, 8], (4, 4)).repeat(6, 0).repeat(6, 1)
        arrays = {"labels": np.broadcast_to(labels, (46, 24, 24))}
        for name, shape in TileShape(46, 24, (4, 6, 3)).images().items():
            fields = labels[:: 24 // shape[1], :: 24 // shape[1], None]
            values = (
                600
                + fields * (150 + 90 * np.arange(shape[3]) % 240)
                + random.integers(400, size=shape)
            )
            arrays[name] = values * real[:, None, None, None]
        features: dict[str, Any] = {"dates/shape": np.array([46])}
        features["dates/doy"] = np.where(real, 3 + 7 * np.arange(46), -1).astype("<i8").tobytes()
        features["dates/year"] = np.where(real, 2016, -1).astype("<i8").tobytes()
        for name, values in arrays.items():
            features[f"{name}/data"] = values.astype("<i8").tobytes()
            features[f"{name}/shape"] = np.array(values.shape)
        yield _example(features)


def _example(values: Mapping[str, Any]) -> bytes:
    """Returns a serialized `tf.train.Example`. An array becomes int64s, and the rest strings."""
    features = {
        name: Feature(name, "int64", (None,))
        if isinstance(value, np.ndarray)
        else Feature(name, "string")
        for name, value in values.items()
    }
    return encode_examples(
        features, {n: cols.as_column(f, [values[n]]) for n, f in features.items()}
    )[0]
