"""Declares the audio files that the `audio` job reads, and the features that it writes."""

from shardmill.format.features import Feature

CLIP_ENDINGS = (
    *(".wav", ".wave", ".rf64", ".w64", ".flac", ".ogg", ".oga", ".opus", ".mp3"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".m4a", ".aac"),
)
MAX_SAMPLE_RATE = 768_000
FULL_DURATION = "full"  # This value of `--duration` keeps each clip at its own length.
DB_FLOOR = -100.0
FULL_SCALE = 1 << 15  # The int16 value that stands for 1.0 in a stored waveform.


def spectrogram(name: str, shape: tuple[int, ...]) -> Feature:
    """Returns the feature of a spectrogram, usually of shape [time, frequency]."""
    axes = ("time", "frequency", "channel")[: len(shape)] if len(shape) in (2, 3) else ()
    return Feature(name, shape=shape, axes=axes, encoding="tensor")


def whole_spectrogram(name: str, bins: int) -> Feature:
    """Returns the feature of a whole clip's spectrogram, whose number of frames varies."""
    return Feature(name, shape=(None, bins), axes=("time", "frequency"), length="num_frames")


def waveform(num_samples: int | None) -> Feature:
    """Returns the feature of a waveform, which is stored as int16 and read as float32.

    Its shape is [num_samples, 1], because statistics are kept for each index of the last axis.
    With None, each record has a length of its own.
    """
    return Feature(
        "waveform",
        shape=(num_samples, 1),
        axes=("time", "channel"),
        encoding="raw",
        stored_dtype="int16",
        scale=1 / FULL_SCALE,
        length="num_frames" if num_samples is None else None,
    )


def features(sound: Feature, windows: bool = False, num_frames: bool = False) -> list[Feature]:
    """Returns the features of one record.

    Args:
        sound: The spectrogram or the waveform.
        windows: Whether to add `window`, the number of the record's window within its clip.
        num_frames: Whether to add the feature `num_frames`. A sound of fixed shape does not declare
            it as its `length`, because the padding is silence and is scaled like any other silence.
    """
    return [
        sound,
        Feature("label", "int64", label=True),
        Feature("id", "string"),
        *([Feature("window", "int64")] if windows else []),
        *([Feature("num_frames", "int64")] if num_frames else []),
    ]
