"""Audio clips in class folders, and the records made from them."""

from shardmill.format.features import Feature

CLIP_ENDINGS = (
    *(".wav", ".wave", ".rf64", ".w64", ".flac", ".ogg", ".oga", ".opus", ".mp3"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf", ".m4a", ".aac"),
)
MAX_SAMPLE_RATE = 768_000
DB_FLOOR = -100.0
FULL_SCALE = 1 << 15  # of a stored waveform


def spectrogram(name: str, shape: tuple[int, ...]) -> Feature:
    axes = ("time", "frequency", "channel")[: len(shape)] if len(shape) in (2, 3) else ()
    return Feature(name, shape=shape, axes=axes, encoding="tensor")


def waveform(num_samples: int) -> Feature:
    """Statistics are kept along the last axis, so that must not be time."""
    return Feature(
        "waveform",
        shape=(num_samples, 1),
        axes=("time", "channel"),
        encoding="raw",
        stored_dtype="int16",
        scale=1 / FULL_SCALE,
    )


def features(sound: Feature, windows: bool = False, num_frames: bool = False) -> list[Feature]:
    """`num_frames` is not the sound's `length`: padding is silence, and is scaled as such."""
    return [
        sound,
        Feature("label", "int64", label=True),
        Feature("id", "string"),
        *([Feature("window", "int64")] if windows else []),
        *([Feature("num_frames", "int64")] if num_frames else []),
    ]
