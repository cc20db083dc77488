"""Audio clips in class folders, and the STFT records made from them."""

from collections.abc import Collection, Sequence

from schemas import splits
from schemas.errors import BadRecord
from shardmill.format.features import Feature

CLIP_ENDINGS = (
    *(".wav", ".wave", ".rf64", ".w64", ".flac", ".ogg", ".oga", ".opus", ".mp3"),
    *(".aif", ".aiff", ".aifc", ".au", ".caf"),
)
MAX_SAMPLE_RATE = 768_000
DB_FLOOR = -100.0


def features(shape: tuple[int, ...], windows: bool) -> list[Feature]:
    axes = ("time", "frequency", "channel")[: len(shape)] if len(shape) in (2, 3) else ()
    return [
        Feature("stft", shape=shape, axes=axes, encoding="tensor"),
        Feature("label", "int64", label=True),
        Feature("id", "string"),
        *([Feature("window", "int64")] if windows else []),
    ]


def split_and_class(folders: Sequence[str], classes: Collection[str]) -> tuple[str, str]:
    """From the folders above a clip, outermost first.

    The class is the folder below the split's, or, with no split folder, the one that holds the
    clip. A folder that is a known class is never taken for a split.
    """
    at = max(
        (i for i, name in enumerate(folders) if splits.from_folder(name) and name not in classes),
        default=None,
    )
    below = folders if at is None else folders[at + 1 :]
    if not below:
        raise BadRecord(
            "no class folder",
            f"the clip lies directly in the split folder {folders[-1]!r}; if that is a class, "
            "list the classes with --classes",
        )
    split = "train" if at is None else folders[at].lower()
    known = [name for name in below if name in classes]
    return split, known[-1] if known else below[-1] if at is None else below[0]
