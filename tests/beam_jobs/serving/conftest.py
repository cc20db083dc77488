"""Tiny data sets, each with the raw input that it was made from."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest

import beam_jobs
from schemas.frames import VIEWS
from tests import inputs

SMALL_AUDIO = {"sample_rate": 2000, "duration": 0.1}
STFT = SMALL_AUDIO | {"frame_length": 50, "frame_step": 20}


@dataclasses.dataclass
class Made:
    """A data set and its raw input. `raw` has each input under its value of the feature `key`."""

    folder: Path
    raw: dict
    key: str = "id"

    def __post_init__(self):
        self.module = functools.cache(lambda view=None: self._module(view))

    def _module(self, view):
        return beam_jobs.serving_module(self.folder, view=view)

    @property
    def batch(self):
        return list(self.raw.values())


def rated_video(name, count):
    return inputs.video(
        name,
        count,
        count,
        segment_labels=[4, 5],
        segment_start_times=[0, count - 2],
        segment_end_times=[5, count + 3],
        segment_scores=[1.0, 0.0],
    )


def _frames(root):
    raw = {f"v{count}": rated_video(f"v{count}", count) for count in (3, 11, 300)}
    inputs.write_records(root / "train.tfrecord", raw.values())
    stats = ["mean", "std", "min", "max", "x3", "std_all", "top4"]
    return "yt8m", raw, {"views": VIEWS, "stats": stats, "normalize": "zscore"}


def _videos(root):
    means = np.random.default_rng(0).normal(size=(3, 8))
    raw = {
        f"v{n}": inputs.example({"id": f"v{n}".encode(), "labels": [n], "mean_rgb": mean})
        for n, mean in enumerate(means)
    }
    inputs.write_records(root / "train.tfrecord", raw.values())
    return "yt8m", raw, {"normalize": "minmax"}


def audioset_clip(seed, **times):
    lists = {"audio_embedding": inputs.frames(seed, 12, 4)}
    return inputs.sequence_example({"video_id": f"c{seed}".encode(), "labels": [1], **times}, lists)


def _audioset(root, step=None):
    raw = {
        f"c{n}": audioset_clip(n, start_time_seconds=[30.0 * n], end_time_seconds=[30.0 * n + 10])
        for n in range(3)
    }
    inputs.write_records(root / "train.tfrecord", raw.values())
    options = {"views": ["first_half", "second_half", "all"]}
    if step:
        options["preprocess"] = root.parent / "step.py"
        options["preprocess"].write_text(step)
    return "yt8m", raw, options


_STEP_WITH_END_TIME = """
def preprocessing_fn(inputs):
    return {"end_minute": inputs["end_time_seconds"] / 60}
"""


def _har(root):
    raw = {f"train/{n}.csv": inputs.csv_line(inputs.har_values(n, n, 20 - 7 * n)) for n in range(3)}
    inputs.write_files(root, raw)
    return "har", raw, {"layout": "blocks"}


def _audio(root, **options):
    random = np.random.default_rng(0)
    raw = {f"a/{n}.wav": np.float32(random.normal(0, 0.4, n)) for n in (70, 200, 450)}
    inputs.write_files(root, {name: inputs.clip(sound, 2000) for name, sound in raw.items()})
    return "audio", raw, options


def _tiles(root):
    tiles = {n: inputs.tile_arrays(n, nobs=5, size=6, real=5 - n) for n in range(3)}
    tiles[1] = {name: values[[4, 2, 0, 3, 1]] for name, values in tiles[1].items()}
    shorter = {3: inputs.tile_arrays(3, nobs=3, size=6, real=2)}
    inputs.write_mtlcc(root, {"a": (5, tiles), "b": (3, shorter)}, range(4), size=6)
    raw = {n: inputs.tile_example(arrays) for n, arrays in (tiles | shorter).items()}
    return "sentinel2", raw, {"section": ["a", "b"], "normalize": "zscore", "per_channel": True}


_MAKERS = {
    "frames": _frames,
    "videos": _videos,
    "audioset": _audioset,
    "audioset with a step": functools.partial(_audioset, step=_STEP_WITH_END_TIME),
    "har": _har,
    "mel": functools.partial(_audio, **STFT, representation="mel", mels=6, scale="power"),
    "waveform": functools.partial(_audio, **SMALL_AUDIO, representation="waveform", windows=True),
    "tiles": _tiles,
}


@pytest.fixture(scope="package")
def made(tmp_path_factory):
    @functools.cache
    def make(name):
        root = tmp_path_factory.mktemp(name)
        job, raw, options = _MAKERS[name](root / "in")
        beam_jobs.run(job, input=root / "in", output=root / "out", workers=1, quiet=True, **options)
        return Made(root / "out", raw, "tile_id" if name == "tiles" else "id")

    return make
