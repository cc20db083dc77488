"""Spectrograms in decibels of the first two seconds of each clip, at 16 kHz."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

from benchmarks.tuned.passes import Batch, Job, convert, range_of
from shardmill.format.features import Feature

_RATE, _SAMPLES, _FRAME, _STEP = 16_000, 32_000, 512, 256
_SHAPE = (1 + (_SAMPLES - _FRAME) // _STEP, _FRAME // 2 + 1)
_FEATURES = [
    Feature("id", "string"),
    Feature("label", "int64"),
    Feature("num_frames", "int64"),
    Feature("stft", "float32", _SHAPE, encoding="tensor"),
]
# NumPy stays in float32 only with a `norm`, whose division the window makes up for.
_WINDOW = (_FRAME * (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(_FRAME) / _FRAME))).astype(np.float32)
_TASK, _BATCH = 64, 16


def main(source: Path, output: Path) -> None:
    clips = [
        (label, folder.name, str(path))
        for label, folder in enumerate(sorted(source.iterdir()))
        for path in folder.iterdir()
    ]
    tasks = (clips[start : start + _TASK] for start in range(0, len(clips), _TASK))
    convert(Job(_FEATURES, _decode, scaled=True), tasks, output)


def _decode(clips: list[tuple[int, str, str]]) -> Iterator[Batch]:
    for start in range(0, len(clips), _BATCH):
        labels, folders, paths = zip(*clips[start : start + _BATCH])
        stft = np.empty((len(paths), *_SHAPE), np.float32)
        waveforms, lengths = _waveforms(paths)
        frames = np.lib.stride_tricks.sliding_window_view(waveforms, _FRAME, axis=1)
        for values, own in zip(stft, frames[:, ::_STEP]):  # a clip fits in the core's cache
            np.abs(np.fft.rfft(own * _WINDOW, norm="forward"), out=values)
            np.log(np.maximum(values, 1e-5, out=values), out=values)
            values *= np.float32(20 / np.log(10))
        ids = [f"{folder}/{Path(path).name}".encode() for folder, path in zip(folders, paths)]
        num_frames = np.minimum(-(-lengths // _STEP), _SHAPE[0])
        columns = {"id": ids, "label": np.array(labels), "num_frames": num_frames, "stft": stft}
        yield Batch("train", columns, {"stft": range_of(stft)})


def _waveforms(paths: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Clips of one rate and length are resampled as channels, so the filter is designed once."""
    waveforms, at = np.zeros((len(paths), _SAMPLES), np.float32), 0
    lengths = np.zeros(len(paths), np.int64)
    for (rate, _), alike in itertools.groupby(map(_read, paths), lambda c: (c[1], len(c[0]))):
        sounds = np.stack([sound for sound, _ in alike])
        if rate != _RATE:
            sounds = soxr.resample(sounds.T, rate, _RATE).T
        waveforms[at : at + len(sounds), : sounds.shape[1]] = sounds[:, :_SAMPLES]
        lengths[at : at + len(sounds)] = sounds.shape[1]
        at += len(sounds)
    return waveforms, lengths


def _read(path: str) -> tuple[np.ndarray, int]:
    with soundfile.SoundFile(path) as file:
        if file.subtype == "PCM_16":  # NumPy converts faster than libsndfile
            sound = np.frombuffer(file.buffer_read(dtype="int16"), np.int16) * np.float32(2**-15)
        else:
            sound = np.frombuffer(file.buffer_read(dtype="float32"), np.float32)
        if file.channels > 1:
            sound = sound.reshape(-1, file.channels).mean(axis=1)
        return sound, file.samplerate
