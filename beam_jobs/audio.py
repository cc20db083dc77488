"""Defines `shardmill audio`, the job for audio clips and for existing STFT records."""

import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from beam_jobs.file_job import FileJob
from beam_jobs.job import Plan
from schemas import audio, limits, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError
from schemas.options import added_option, flag, option
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from transforms.audio import survey
from transforms.audio.representations import (
    MelBands,
    Stft,
    as_16_bit,
    mel_weights,
    parse_stft_record,
)
from transforms.decode import sampling
from transforms.decode.decoder import BATCH_BYTES, Batch
from transforms.decode.placement import CLASS_FOLDERS
from transforms.io import listing, source_splits, tfrecord_input
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

if TYPE_CHECKING:
    from transforms.audio.mixdown import Mixdown
    from transforms.front_end import FrontEnd

# Under this name, the ledger counts the folders in which the clips of each archive lie.
_PACKED_FOLDERS = "folders of clips in archives"
_MAX_SECONDS = 86_400
# A whole clip leaves this many bytes of a record to the other features, such as a transcript.
_OTHER_FEATURES_BYTES = 1 << 16
# Clips are resampled in groups. A group ends when it has this many clips, or this many samples.
_GROUP_CLIPS, _GROUP_SAMPLES = 8, 1 << 19
_MEL_OPTIONS = ("mels", "mel_range")
# These are the options that have no use with each representation.
_UNUSED_OPTIONS = {
    "stft": _MEL_OPTIONS,
    "mel": ("shape",),
    "waveform": (*_MEL_OPTIONS, "frame_length", "frame_step", "fft_length", "scale", "shape"),
}
# A row is a record's split, its origin, and its values by feature.
_Row = tuple[str, Origin, dict[str, Any]]


class _DecodedClip(NamedTuple):
    """A clip's file, its split and class, and its sound, which is not yet cut into windows."""

    source: Source
    split: str
    label: str
    mixdown: "Mixdown"


def _parse_shape(value: Any) -> tuple[int, ...]:
    """Returns the value of `--shape`, which may be a sequence or a string such as `124x257`."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    sizes = re.split(r"[x,\s]+", text)
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"{value!r} is not a shape, such as 124 257")
    if 4 * math.prod(map(int, sizes)) > limits.RECORD:
        raise ValueError(limits.over("such a spectrogram", limits.RECORD))
    return tuple(map(int, sizes))


def _parse_duration(value: Any) -> float | str:
    """Returns the value of `--duration`, which is a number of seconds or the word `full`."""
    if value == audio.FULL_DURATION:
        return audio.FULL_DURATION
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if isinstance(value, bool) or not math.isfinite(seconds):
        raise ValueError(f"{value!r} is not a finite number, nor the word full")
    if seconds < 0:
        raise ValueError(f"{value} is below the minimum of 0")
    if seconds > _MAX_SECONDS:
        raise ValueError(f"{value} is above the maximum of {_MAX_SECONDS:,}")
    return seconds


class Audio(FileJob):
    """Turns clips in class folders, or existing STFT TFRecords, into spectrograms or waveforms.

    Each clip is mixed down to mono, resampled, and cut or padded to `duration`. The folder that
    holds a clip names its class. The job also takes the options that every job shares, such as
    `input` and `output`, and those that assign labels and splits, such as `holdout` and `metadata`.

        summary = Audio(input="clips", output="out/audio", representation="mel").run()

    Args:
        sample_rate: The rate in Hz to which clips are resampled.
        duration: The length of a record in seconds. A shorter clip is padded with silence. With
            `"full"`, each clip keeps its own length.
        windows: Whether a longer clip gives a record for each window of `duration` seconds.
            Otherwise only its first window is kept.
        frame_length: The number of samples in an STFT frame.
        frame_step: The number of samples from the start of one frame to the start of the next.
        fft_length: The length of the FFT. The default is `frame_length`, rounded up to a power of
            two.
        scale: Whether a spectrogram holds the `magnitude`, the `power`, or `db`: decibels, with a
            floor of -100.
        classes: The class names in the order of their labels. The default is the sorted names.
        shape: The frames and bins of existing STFT records whose tensors were stored flat.
        representation: The feature that is stored, which is `stft`, `mel` or `waveform`.
        mels: The number of bands of a mel spectrogram.
        mel_range: The low and high end of the mel bands in Hz. The default is from 0 to half the
            sample rate.
    """

    name = "audio"
    patterns = tuple(f"*{ending}" for ending in audio.CLIP_ENDINGS)
    later_features = ("num_frames",)

    sample_rate: int = option(
        16000,
        "the rate to which clips are resampled",
        metavar="HZ",
        minimum=1,
        maximum=audio.MAX_SAMPLE_RATE,
    )
    duration: float | str = option(
        2.0,
        "the length to which clips are cut or padded; the word full keeps each clip's own length",
        metavar="SECONDS|full",
        convert=_parse_duration,
    )
    windows: bool = option(False, "keep every window of a long clip, not only the first")
    frame_length: int = option(
        512, "the number of samples in an STFT frame", metavar="N", minimum=2
    )
    frame_step: int = option(
        256,
        "the number of samples from one frame's start to the next",
        metavar="N",
        minimum=1,
        maximum=1 << 31,
    )
    fft_length: int | None = option(
        None,
        "the length of the FFT (default: the frame length, rounded up to a power of two)",
        metavar="N",
        minimum=2,
        maximum=1 << 24,
    )
    scale: str = option(
        "db",
        "the scale of a spectrogram's values; db has a floor of -100",
        choices=("magnitude", "power", "db"),
    )
    classes: tuple[str, ...] = option(
        (), "the class names, in the order of their labels (default: sorted)", metavar="NAME"
    )
    shape: tuple[int, ...] | None = option(
        None,
        "the frames and bins of existing STFT records that were stored flat",
        metavar="N",
        convert=_parse_shape,
    )
    representation: str = added_option(
        "stft", "the form in which the sound is stored", choices=tuple(_UNUSED_OPTIONS)
    )
    mels: int = added_option(80, "the number of bands of a mel spectrogram", metavar="N", minimum=1)
    mel_range: tuple[float, float] | None = added_option(
        None,
        "the range of the mel bands, in Hz (default: 0 to half the sample rate)",
        metavar=("LO", "HI"),
        minimum=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._is_waveform:
            # A waveform already lies between -1 and 1, and minmax would move silence away from 0.
            object.__setattr__(self, "default_normalize", "none")

    def check(self) -> None:
        """Raises `ValueError` if the options conflict, or give records that are too large."""
        super().check()
        self._check_options_apply()
        if self._keeps_whole_clips and self.windows:
            raise ValueError(
                "--windows cuts clips into windows of --duration seconds, so it does not go with "
                "--duration full"
            )
        if 4 * self._num_samples > limits.RECORD:
            what = f"--duration: a window of {self._num_samples:,} samples"
            raise ValueError(limits.over(what, limits.RECORD))
        if not self._is_waveform:
            self._check_spectrogram()
        elif not self._num_samples:
            raise ValueError("--duration gives no samples")

    def _check_options_apply(self) -> None:
        """Refuses an option that has no use with the representation, unless it has its default."""
        representation = self._options.representation
        for name in _UNUSED_OPTIONS[representation]:
            # A subclass may have changed the default, and either default counts as not given.
            fields = (*dataclasses.fields(Audio), *dataclasses.fields(self))
            defaults = [field.default for field in fields if field.name == name]
            value = getattr(self._options, name)
            if value not in defaults:
                raise ValueError(f"{flag(name)} has no use with --representation {representation}")

    def _check_spectrogram(self) -> None:
        if self._num_samples < self.frame_length:
            raise ValueError(f"--duration gives {self._num_samples} samples, less than one frame")
        if self._stft.fft_length < self.frame_length:
            raise ValueError("--fft-length must not be below --frame-length")
        frames, bins = self._stft.shape(self._num_samples)
        if 4 * frames * bins > limits.RECORD:
            raise ValueError(limits.over(f"a spectrogram of {frames} by {bins}", limits.RECORD))
        if mel := self._stft.mel:
            if not mel.low < mel.high <= self.sample_rate / 2:
                raise ValueError(
                    "--mel-range: LO must be below HI, and HI at most half the sample rate, "
                    f"{self.sample_rate / 2:g}"
                )
            if 4 * self._stft.bins * max(frames, mel.count) > limits.RECORD:
                raise ValueError(limits.over("the STFT behind the mel bands", limits.RECORD))

    def takes(self, source: Source) -> bool:
        """Returns whether `source` is named like a clip, or is a TFRecord file in no archive."""
        is_file = source.data is None
        return super().takes(source) or (is_file and tfrecord_input.has_tfrecord_name(source))

    def what_is_taken(self) -> str:
        """Returns a description of the input, for the error when no input is found."""
        return "WAV, FLAC, OGG, MP3 or M4A clips in class folders, packed or not, or STFT TFRecords"

    def plan(self) -> Plan:
        """Lists the input, which must be either all clips or all STFT TFRecords."""
        sources, unused = self.list_sources()
        stored = [s for s in sources if tfrecord_input.has_tfrecord_name(s) and not s.is_archive]
        if len(stored) == len(sources):
            if self._options.representation != "stft":
                raise UsageError("--representation is for clips, and the input is STFT TFRecords.")
            if self._keeps_whole_clips:
                raise UsageError("--duration full is for clips, and the input is STFT TFRecords.")
            shape = self.shape or _stored_shape(sorted(stored, key=self.is_too_young))
            features = audio.features(audio.spectrogram("stft", shape))
            schema = Schema.of(features, classes=self.classes or None)
            warnings = list(tfrecord_input.name_and_folder_disagree(stored))
            parts = list(tfrecord_input.divided(stored))
            return Plan(parts, schema, unused=unused, warnings=warnings)
        if stored:
            raise UsageError(
                f"{stored[0]} is a TFRecord file among clips. Convert the clips and the TFRecord "
                "files in separate runs."
            )
        if self.shape:
            raise UsageError("--shape is for existing STFT TFRecords, and the input is clips.")
        # A clip that lies beside the class folders is left unused. Otherwise the input's own folder
        # would become a class.
        parents = {s.root for s in sources if "/" in s.name} - {*self.classes}
        if self.is_placed_by_options:
            parents = set()
        strays = [
            s for s in sources if "/" not in s.name and s.root in parents and not s.is_archive
        ]
        sources, unused = listing.in_order({*sources} - {*strays}), [*unused, *strays]
        features = audio.features(self._sound_feature, self.windows, num_frames=True)
        schema = Schema.of(features, classes=self.classes or None, labels_are_names=True)
        count = None if any(source.is_archive for source in sources) else len(sources)
        warnings = list(listing.split_out_of_reach(self.input, sources))
        notices = [*self._empty_band_notices(), *listing.same_id_notices(sources)]
        return Plan(
            sources, schema, unused=unused, max_records=count, warnings=warnings, notices=notices
        )

    def _empty_band_notices(self) -> Iterator[str]:
        """Yields a notice if some mel bands are too narrow to hold any frequency of the STFT."""
        mel = self._stft.mel
        if mel and (count := np.sum(~mel_weights(mel, self._stft.bins).any(axis=0))):
            yield (
                f"no frequency of the STFT lies in {count} of the {mel.count} mel bands, so they "
                "hold silence. Lower --mels, or raise --fft-length."
            )

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields batches of records from the clips or the STFT TFRecords in `sources`."""
        name = self._options.representation
        sound = schema.features("train")[name]
        has_clips = schema.labels_are_names  # Existing STFT records have numbers as labels.
        if has_clips:
            rows = self._clip_rows(sources, schema, ledger)
        else:
            rows = self._stft_record_rows(sources, sound.fixed_shape, ledger)
        while chunk := sorted(self._next_rows(rows, sound), key=lambda row: row[0]):
            for split, own in itertools.groupby(chunk, lambda row: row[0]):
                _, origins, records = zip(*own, strict=True)
                columns = dict(Batch.of_records(split, origins, records).columns)
                if has_clips and not sound.varies:
                    columns[name] = self._to_representation(np.stack(columns[name]))
                yield Batch(split, origins, columns)

    def _next_rows(self, rows: Iterator[_Row], sound: Feature) -> list[_Row]:
        """Takes as many of `rows` as fill about `BATCH_BYTES` of memory, and at least one."""
        if not sound.varies:
            size = sound.fixed_shape[0] * self._stft.bins if self._stft.mel else sound.fixed_size
            # A row takes memory for its window of samples, and for the FFT's temporary arrays.
            row_bytes = 16 * size + 4 * self._num_samples
            return list(itertools.islice(rows, max(1, BATCH_BYTES // row_bytes)))
        taken, size = [], 0
        while size < BATCH_BYTES and (row := next(rows, None)):
            taken.append(row)
            size += row[2][sound.name].nbytes
        return taken

    def _whole_sound(self, waveform: np.ndarray) -> np.ndarray:
        """Returns a whole clip's float32 [samples] as a spectrogram, or as int16 [samples, 1].

        Raises:
            BadRecord: The result would be too large for a record.
        """
        count = len(waveform)
        size = count if self._is_waveform else math.prod(self._stft.shape(count))
        if 4 * size + _OTHER_FEATURES_BYTES > limits.RECORD:
            what = f"a record of {count / self.sample_rate:,.0f} s of sound"
            remedy = "Cut the clip with --duration SECONDS --windows."
            raise BadRecord("clip too long", f"{limits.over(what, limits.RECORD)}. {remedy}")
        if self._is_waveform:
            return as_16_bit(waveform)[:, None]
        return self._stft.of_whole_clip(waveform)

    def _to_representation(self, windows: np.ndarray) -> np.ndarray:
        """Returns float32 [windows, samples] as spectrograms, or as int16 [windows, samples, 1]."""
        return as_16_bit(windows)[..., None] if self._is_waveform else self._stft(windows)

    def _clip_rows(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[_Row]:
        """Yields a row for each window of each clip, or for each whole clip.

        The sound of a window is still float32 [samples], because windows are converted in batches.
        The sound of a whole clip is already in its representation.
        """
        from transforms.audio.clips import into_windows

        is_whole = self._keeps_whole_clips
        name, length = self._options.representation, self._num_samples
        has_num_frames, stft = "num_frames" in schema.features("train"), self._stft
        for source, split, label, mixdown in self._decoded_clips(sources, schema, ledger):
            try:
                clip = into_windows(mixdown, self._window_length)
                sounds = [self._whole_sound(clip.windows[0])] if is_whole else list(clip.windows)
            except BadRecord as fault:
                ledger.reject(Origin(source), fault)
                continue
            if source.data is not None and not self.classes and not self.is_placed_by_options:
                ledger.observe(_PACKED_FOLDERS, "\0".join([source.path, *source.folders[1:3]]))
            if "label" not in (source.given or ()):
                ledger.observe(CLASS_FOLDERS, label)
            survey.observe(clip, self.sample_rate, source, ledger)
            if self._is_waveform and np.abs(clip.windows).max() > 1:
                ledger.note("clips that were clipped to full scale")
            for index, sound in enumerate(sounds):
                record = {name: sound, "label": label, "id": source.name}
                record |= {"window": index} if self.windows else {}
                if is_whole:
                    record["num_frames"] = len(sound)
                elif has_num_frames:
                    real = min(clip.num_samples - index * length, length)
                    record["num_frames"] = (
                        real if self._is_waveform else stft.real_frames(real, length)
                    )
                yield self.held_out(split, source), Origin(source, part=index), record

    def _decoded_clips(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[_DecodedClip]:
        """Yields the clips that can be decoded, in their order, and rejects the others."""
        from transforms.audio.clips import mix_down

        group: list[_DecodedClip] = []
        for source in sources:
            if sampling.is_passed_over(source, self._options.sample, ledger):
                continue
            ledger.read()
            try:
                split, label = self._split_and_class(source, schema)
                mixdown = mix_down(source, self.sample_rate, self._window_length, self.windows)
            except BadRecord as fault:
                ledger.reject(Origin(source), fault)
                continue
            group.append(_DecodedClip(source, split, label, mixdown))
            samples = sum(clip.mixdown.samples_held for clip in group)
            if len(group) == _GROUP_CLIPS or samples >= _GROUP_SAMPLES:
                yield from _resampled(group)
                group = []
        yield from _resampled(group)

    def _split_and_class(self, source: Source, schema: Schema) -> tuple[str, str]:
        """Returns a clip's split and class. A label from a table or a name overrides folders."""
        if source.given and "label" in source.given:
            return self.split_of(source), source.given["label"]
        return source_splits.split_and_class(source, schema, "clip")

    def _stft_record_rows(
        self, sources: Sequence[Source], shape: Sequence[int], ledger: Ledger
    ) -> Iterator[_Row]:
        """Yields a row for each good record of existing STFT TFRecord files."""
        for source in sources:
            split = splits.from_file_name(source.file_name, source.folders[-1])
            if not split or tfrecord_input.split_in_data_set(source):
                split = self.split_of(source)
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
        """Returns the warnings about sound that was cut off, and about padding.

        Raises:
            JobError: An archive has clips beside its class folders. Planning does not read
                archives, so this shows only when all clips have been decoded.
        """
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
        return list(survey.warnings(seen))

    def histograms_of(self, seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]:
        """Returns the counts of clips by duration and by sample rate."""
        return survey.histograms(seen)

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the TensorFlow decoding of waveforms, for `serving_module`."""
        from transforms.audio.front_end import for_waveforms

        if not schema.labels_are_names:
            # The input was existing STFT records, which do not say how they were computed.
            return super().front_end(schema, split)
        stft = None if self._is_waveform else self._stft
        return for_waveforms(self._options.representation, self._window_length, self.windows, stft)

    def source_of(self, raw: bytes) -> Source:
        """Returns an audio file's bytes as a source, in a made-up class, for `load_transform`."""
        return Source("class/input", "class/input", len(raw), root="train", data=raw)

    @property
    def _keeps_whole_clips(self) -> bool:
        return self.duration == audio.FULL_DURATION

    @property
    def _num_samples(self) -> int:
        """The samples of a window. With whole clips, those of the shortest possible record."""
        if self._keeps_whole_clips:
            return 1 if self._is_waveform else self.frame_length
        return round(float(self.duration) * self.sample_rate)

    @property
    def _window_length(self) -> int | None:
        """The samples of a window, or None if each clip keeps its own length."""
        return None if self._keeps_whole_clips else self._num_samples

    @property
    def _is_waveform(self) -> bool:
        return bool(self._options.representation == "waveform")

    @property
    def _sound_feature(self) -> Feature:
        if self._is_waveform:
            return audio.waveform(self._window_length)
        shape = self._stft.shape(self._num_samples)
        if self._keeps_whole_clips:
            return audio.whole_spectrogram(self._options.representation, shape[1])
        return audio.spectrogram(self._options.representation, shape)

    @property
    def _stft(self) -> Stft:
        fft_length = self.fft_length or 1 << (self.frame_length - 1).bit_length()
        mel = None
        if self._options.representation == "mel":
            low, high = self._options.mel_range or (0, self.sample_rate / 2)
            mel = MelBands(self._options.mels, low, high, self.sample_rate)
        return Stft(self.frame_length, self.frame_step, fft_length, self.scale, mel)


def _resampled(group: list[_DecodedClip]) -> list[_DecodedClip]:
    """Resamples the short clips of a group together, which saves time, and returns the group."""
    from transforms.audio.mixdown import Mixdown

    Mixdown.resample_together(clip.mixdown for clip in group)
    return group


def _stored_shape(sources: Sequence[Source]) -> tuple[int, ...]:
    """Returns the shape that `stft` has in most of the first records of TFRecord files."""
    shapes: Counter[tuple[int, ...]] = Counter()
    fault = f"{sources[0]}: the file holds no usable STFT record"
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
