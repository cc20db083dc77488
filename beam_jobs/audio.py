"""`shardmill audio`"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.file_job import FileJob
from beam_jobs.job import Plan
from beam_jobs.options import option, shared
from schemas import audio, limits, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError
from schemas.warnings import DataWarning
from transforms.audio.spectrograms import Stft, parse_stft_record
from transforms.decode import sampling
from transforms.decode.batches import BATCH_BYTES, Batch
from transforms.io import listing, tfrecord_input
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

_PACKED_FOLDERS = "folders of clips in archives"
_Row = tuple[str, Origin, dict[str, Any]]  # the split, the origin and the record


def _shape(value: Any) -> tuple[int, ...]:
    sizes = re.split(
        r"[x,\s]+", " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    )
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"{value!r} is not a shape, such as 124 257")
    if 4 * math.prod(map(int, sizes)) > limits.RECORD:
        raise ValueError(limits.over("such a spectrogram", limits.RECORD))
    return tuple(map(int, sizes))


class Audio(FileJob):
    """Clips in a folder for each class, or existing STFT TFRecords, to STFT records."""

    name = "audio"
    patterns = tuple(f"*{ending}" for ending in audio.CLIP_ENDINGS)

    sample_rate: int = option(
        16000, "clips are resampled to this", metavar="HZ", minimum=1, maximum=audio.MAX_SAMPLE_RATE
    )
    duration: float = option(
        2.0, "clips are cut or padded to this", metavar="SECONDS", minimum=0, maximum=86_400
    )
    windows: bool = option(False, "keep every window of a long clip, not only the first")
    frame_length: int = option(512, "samples in an STFT frame", metavar="N", minimum=2)
    frame_step: int = option(
        256, "samples from frame to frame", metavar="N", minimum=1, maximum=1 << 31
    )
    fft_length: int | None = option(
        None,
        "default: the frame length, up to a power of two",
        metavar="N",
        minimum=2,
        maximum=1 << 24,
    )
    scale: str = option("db", "db has a floor of -100", choices=("magnitude", "power", "db"))
    classes: tuple[str, ...] = option((), "names in label order (default: sorted)", metavar="NAME")
    shape: tuple[int, ...] | None = option(
        None, "of existing STFT records that were stored flat", metavar="N", convert=_shape
    )

    def check(self) -> None:
        super().check()
        if 4 * self._num_samples > limits.RECORD:
            what = f"--duration: a window of {self._num_samples:,} samples"
            raise ValueError(limits.over(what, limits.RECORD))
        if self._num_samples < self.frame_length:
            raise ValueError(f"--duration gives {self._num_samples} samples, less than one frame")
        if self._stft.fft_length < self.frame_length:
            raise ValueError("--fft-length must not be below --frame-length")
        frames, bins = self._stft.shape(self._num_samples)
        if 4 * frames * bins > limits.RECORD:
            raise ValueError(limits.over(f"a spectrogram of {frames} by {bins}", limits.RECORD))

    def takes(self, source: Source) -> bool:
        is_file = source.data is None
        return super().takes(source) or (is_file and tfrecord_input.has_tfrecord_name(source))

    def what_is_taken(self) -> str:
        return "WAV, FLAC, OGG or MP3 clips in class folders, packed or not, or STFT TFRecords"

    def plan(self) -> Plan:
        sources, unused = self.list_sources()
        stored = [s for s in sources if tfrecord_input.has_tfrecord_name(s) and not s.is_archive]
        if len(stored) == len(sources):
            features = audio.features(
                self.shape or _stored_shape(sorted(stored, key=self.is_too_young)), windows=False
            )
            schema = Schema.of(features, classes=self.classes or None)
            return Plan(list(tfrecord_input.divided(stored)), schema, unused=unused)
        if stored:
            raise UsageError(f"{stored[0]} is a TFRecord file among clips. Convert the two apart.")
        if self.shape:
            raise UsageError("--shape is for existing STFT TFRecords, and the input is clips.")
        # A clip beside the class folders would make the input's own folder a class.
        parents = {s.root for s in sources if "/" in s.name} - {*self.classes}
        if self.is_placed_by_options:
            parents = set()
        strays = [
            s for s in sources if "/" not in s.name and s.root in parents and not s.is_archive
        ]
        sources, unused = listing.in_order({*sources} - {*strays}), [*unused, *strays]
        features = audio.features(self._stft.shape(self._num_samples), self.windows)
        schema = Schema.of(features, classes=self.classes or None, labels_are_names=True)
        count = None if any(source.is_archive for source in sources) else len(sources)
        warnings = list(listing.split_out_of_reach(self.input, sources))
        return Plan(sources, schema, unused=unused, max_records=count, warnings=warnings)

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        stft = schema.features("train")["stft"]
        if schema.labels_are_names:
            rows = self._clips(sources, schema, ledger)
        else:
            rows = self._stored_records(sources, stft.fixed_shape, ledger)
        row_bytes = 16 * stft.fixed_size + 4 * self._num_samples  # with the FFT's own arrays
        count = max(1, BATCH_BYTES // row_bytes)
        while chunk := sorted(itertools.islice(rows, count), key=lambda row: row[0]):
            for split, own in itertools.groupby(chunk, lambda row: row[0]):
                _, origins, records = zip(*own, strict=True)
                columns = dict(Batch.of_records(split, origins, records).columns)
                if schema.labels_are_names:
                    columns["stft"] = self._stft(np.stack(columns["stft"]))
                yield Batch(split, origins, columns)

    def _clips(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[_Row]:
        """`stft` is still the waveform."""
        from transforms.audio.clips import read_windows

        classes = schema.classes or schema.first_classes
        for source in sources:
            if sampling.is_passed_over(source, shared(self, "sample"), ledger):
                continue
            ledger.read()
            try:
                split, label = self._split_and_class(source, classes)
                windows = read_windows(source, self.sample_rate, self._num_samples, self.windows)
            except BadRecord as fault:
                ledger.reject(Origin(source), fault)
                continue
            if source.data is not None and not self.classes and not self.is_placed_by_options:
                ledger.observe(_PACKED_FOLDERS, "\0".join([source.path, *source.folders[1:3]]))
            for index, window in enumerate(windows):
                record = {"stft": window, "label": label, "id": source.name}
                record |= {"window": index} if self.windows else {}
                yield self.held_out(split, source), Origin(source, part=index), record

    def _split_and_class(self, source: Source, classes: Sequence[str]) -> tuple[str, str]:
        if source.given and "label" in source.given:
            return self.split_of(source), source.given["label"]
        return audio.split_and_class(source.lineage, classes)

    def _stored_records(
        self, sources: Sequence[Source], shape: Sequence[int], ledger: Ledger
    ) -> Iterator[_Row]:
        for source in sources:
            split = splits.from_file_name(source.file_name) or self.split_of(source)
            for origin, data in tfrecord_input.read_source(source, ledger):
                try:
                    record = parse_stft_record(data, shape)
                except BadRecord as fault:
                    ledger.reject(origin, fault)
                    continue
                # Such a file is usually one whole class, so each record is held out on its own.
                key = record.setdefault("id", f"{source.name}#{origin.number}")
                holdout = self.holdout if source.given is None else ()
                yield splits.held_out(split, key, holdout), origin, record

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterable[DataWarning]:
        """In an archive, a clip beside the class folders shows only when all of it is read."""
        folders: dict[str, list[list[str]]] = {}
        for archive, *path in (key.split("\0") for key in seen.get(_PACKED_FOLDERS, ())):
            folders.setdefault(archive, []).append(path)
        for archive, paths in folders.items():
            top = min(paths, key=len)
            if len(top) < 2 and paths[1:] and all(path[: len(top)] == top for path in paths):
                raise JobError(
                    f"{archive}: some clips lie beside the class folders, in {''.join(top)}/, and "
                    "would become a class of their own. Take them out, or list the classes with "
                    "--classes."
                )
        return ()

    def source_of(self, raw: bytes) -> Source:
        return Source("class/input", "class/input", len(raw), root="train", data=raw)

    @property
    def _num_samples(self) -> int:
        return round(self.duration * self.sample_rate)

    @property
    def _stft(self) -> Stft:
        fft_length = self.fft_length or 1 << (self.frame_length - 1).bit_length()
        return Stft(self.frame_length, self.frame_step, fft_length, self.scale)


def _stored_shape(sources: Sequence[Source]) -> tuple[int, ...]:
    """The shape that most of the first records have."""
    shapes: Counter[tuple[int, ...]] = Counter()
    fault = f"{sources[0]}: there is no sound record"
    for origin, data in tfrecord_input.first_records(sources, Ledger()):
        try:
            shapes[parse_stft_record(data, None)["stft"].shape] += 1
        except BadRecord as error:
            fault = f"{origin.source}: {origin.place}: {error}"
    if not shapes:
        raise JobError(fault)
    shape = shapes.most_common(1)[0][0]
    if len(shape) < 2:
        raise UsageError(
            f"{sources[0]}: stft is stored flat, with {np.prod(shape)} values. "
            "Give its frames and bins with --shape."
        )
    return shape
