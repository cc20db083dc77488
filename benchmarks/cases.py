"""What is measured, and on which seeded input."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from beam_jobs.cli import synthetic
from benchmarks.peers import PEERS
from benchmarks.scenes import write_scenes
from benchmarks.sensor_logs import write_logs

# `default` is shardmill without the case's options.
BASELINES = ("release", "tuned", "default", "pandas", "script", "textbook", "floor", *PEERS)
SLOW = ("script", "textbook")


@dataclasses.dataclass(frozen=True)
class Case:
    job: str
    count: int  # at the full size; the quick one is a tenth
    noun: str
    write: Callable[[Path, int], None]
    baselines: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    two_sizes: bool = False  # a tenth of the input too, for the cost of one more record
    epochs: bool = False
    reading: bool = False  # the spectrograms are read too, with our readers and the peers'
    run_factor: int = 1
    appended: int = 0  # an append of this many more files is measured too
    by_default: bool = True  # whether it runs when no case is named

    def source(self, folder: Path, count: int) -> Path:
        path = folder / "inputs" / f"{self.noun}-{count}{'.tar.gz' if self.job == 'har' else ''}"
        if not path.exists():
            self.write(partial := path.with_name(f".{path.name}"), count)
            partial.rename(path)
        return path


def _videos(folder: Path, count: int) -> None:
    synthetic.write_videos(folder, -(-count // 1000), min(count, 1000))


def _tiny_files(folder: Path, count: int) -> None:
    synthetic.write_videos(folder, count, 1, frames=(11, 21))


def _scenes(folder: Path, count: int) -> None:
    write_scenes(folder, dates=12, side=24 * math.isqrt(count))


def _sequences(folder: Path, count: int) -> None:
    """Writes `.npy` files of float32 [30 to 90, 512], as a model's embeddings of frames are."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for number in range(count):
        frames = random.standard_normal((random.integers(30, 91), 512), np.float32)
        np.save(folder / f"{number:06}.npy", frames + random.standard_normal(512, np.float32))


def _tiny_sequences(folder: Path, count: int) -> None:
    """Writes `.npy` files of float32 [2, 4], a thousand to a folder. No two are equal."""
    for number in range(count):
        path = folder / f"{number // 1000:04}" / f"{number:07}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.arange(number, number + 8, dtype=np.float32).reshape(2, 4))


_MAIN = ("release", "tuned", "script", "floor")
_HHAR = (
    *("--sensor", "acc=*accelerometer.csv:x,y,z", "gyro=*gyroscope.csv:x,y,z"),
    *("--columns", "time=Creation_Time", "label=gt", "group=User", "series=Device"),
    *("--time-unit", "ns", "--drop-labels", "null", "--normalize", "zscore"),
    *("--rate", "50", "--window", "2", "--hop", "1"),
)
CASES = {
    "tiny": Case("yt8m", 10, "videos", _videos, ("release",), run_factor=3),
    "yt8m": Case(
        "yt8m", 30_000, "videos", _videos, (*_MAIN, "textbook"), two_sizes=True, epochs=True
    ),
    "yt8m-stats": Case("yt8m", 30_000, "videos", _videos, ("default",), ("--stats", "top5", "x3")),
    "sequences": Case(
        "sequences", 30_000, "sequences", _sequences, ("release", "tuned", "floor"), two_sizes=True
    ),
    "sensors": Case("sensors", 27_000_000, "rows", write_logs, ("pandas",), _HHAR),
    "har": Case("har", 120_000, "samples", synthetic.write_har, _MAIN, two_sizes=True),
    "har-sixth": Case("har", 20_000, "samples", synthetic.write_har, ("script", "textbook")),
    "audio": Case("audio", 20_000, "clips", synthetic.write_clips, _MAIN, two_sizes=True),
    "sentinel2": Case(
        "sentinel2", 5000, "tiles", synthetic.write_tiles, _MAIN, two_sizes=True, epochs=True
    ),
    "yt8m-peers": Case("yt8m", 15_000, "videos", _videos, ("release", *PEERS)),
    "audio-peers": Case(
        "audio", 10_000, "clips", synthetic.write_clips, ("release", *PEERS), reading=True
    ),
    "scenes": Case("sentinel2", 16_384, "tiles of scenes", _scenes),
    "files": Case("yt8m", 12_000, "files", _tiny_files, two_sizes=True),
    "million": Case(
        "sequences",
        1_000_000,
        "tiny sequences",
        _tiny_sequences,
        options=("--no-labels",),
        appended=10,
        by_default=False,
    ),
}
