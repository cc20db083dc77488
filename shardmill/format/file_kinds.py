"""Says what kind of file a job was wrongly given, and which job or page of the manual fits it."""

import contextlib
import itertools
import re
from collections.abc import Iterable

from shardmill import storage

HEAD_BYTES = 12
_OWN_JOB = "A job of your own can read it; see docs/guides/own-job.md"
_ROWS = "`shardmill records` makes a record of each row; see docs/guides/records.md"
_SEQUENCES = "`shardmill sequences` reads features of each frame; see docs/guides/sequences.md"
SENSOR_LOGS = "`shardmill sensors` cuts raw sensor logs into windows; see docs/guides/sensors.md"
_LABELS = "If it holds labels, pass it as --metadata; see docs/guides/labels.md"
# Each kind has a pattern for its first bytes, a pattern for its name, and what to say about it.
_KINDS = (
    (rb"\x93NUMPY", r"\.np[yz]", f"a NumPy file. {_SEQUENCES}"),
    (rb"\x89HDF", r"\.(h5|hdf5)", f"an HDF5 file. {_SEQUENCES}"),
    (rb"PAR1", r"\.parquet", f"a Parquet table. {_SEQUENCES}. {_ROWS}"),
    (rb"ARROW1", r"\.(arrow|feather)", f"an Arrow table. {_OWN_JOB}"),
    (
        rb"\x80[\x02-\x05][^\0]",
        r"\.(pkl|pickle|pt|pth)",
        "a pickle, which shardmill never loads. Save each array as a .npy file with numpy.save, "
        "after .numpy() for a tensor, and see docs/guides/sequences.md",
    ),
    (
        rb"RIFF....WAVE|fLaC|OggS|ID3|FORM....AIF|....ftypM4A",
        r"\.(wav|flac|ogg|opus|mp3|m4a|aiff?)",
        "a sound file. The job for those is `shardmill audio`; see docs/guides/audio.md",
    ),
    (
        rb"II[*+]\0|MM\0[*+]|\0\0\0\x0cjP  ",
        r"\.(tiff?|jp2)",
        "a TIFF or JPEG 2000 image. The job for satellite images is `shardmill sentinel2`; see "
        "docs/guides/sentinel2.md",
    ),
    (rb"\x89PNG|\xff\xd8\xff[\xdb-\xef]", r"\.(png|jpe?g)", f"a picture. {_OWN_JOB}"),
    (
        rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
        r"\.(mp4|mkv|webm|avi|mov)",
        "a video file. shardmill reads features that were extracted from the frames, and not the "
        "frames themselves; see docs/guides/videos.md",
    ),
    (
        None,
        r"\.tfrecords?(-\d+-of-\d+)?(\.gz)?",
        "a TFRecord file. `shardmill info FILE` shows what it holds. `shardmill yt8m` converts the "
        "features of videos, and `shardmill records` any Examples; see docs/guides/records.md",
    ),
    (None, r"\.(csv|tsv)", f"a table. {_LABELS}. {_ROWS}. {SENSOR_LOGS}"),
    (None, r"\.(jsonl|xlsx)", f"a table. {_LABELS}. {_OWN_JOB}"),
    (
        rb"PK\x03\x04",
        r"\.(zip|tar|tgz|tar\.\w+)",
        "an archive, which this job does not open. Unpack it first",
    ),
)


def describe(name: str, head: bytes) -> str | None:
    """Returns a phrase such as `a Parquet table. ...`, or None if the kind is not known.

    Args:
        name: The file's name. It counts only if the first bytes say nothing, or only that the file
            is a ZIP archive, as `.npz` and `.xlsx` files are.
        head: The first `HEAD_BYTES` of the file.
    """
    by_content = (text for start, _, text in _KINDS if start and re.match(start, head, re.DOTALL))
    by_name = (text for _, ending, text in _KINDS if re.search(f"{ending}$", name.lower()))
    first, second = (by_name, by_content) if head.startswith(b"PK") else (by_content, by_name)
    return next(first, None) or next(second, None)


def advice_for(paths: Iterable[str]) -> str:
    """Returns a line that describes the first of some unused files whose kind is known, or ''.

    Tables come last, because they often lie beside the data that the user means.
    """
    described = ((path, describe(path, b"")) for path in paths)
    known = list(itertools.islice(((path, text) for path, text in described if text), 1000))
    if not known:
        return ""
    path = next((path for path, text in known if _LABELS not in text), known[0][0])
    head = b""
    with contextlib.suppress(OSError), storage.open_read(path, HEAD_BYTES) as file:
        head = file.read(HEAD_BYTES)
    return f"\n{path} is {describe(path, head)}."
