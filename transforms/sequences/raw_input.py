"""Turns what a user passes to `load_transform` into files that the job can decode."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.format.records import framed
from transforms.io.sources import Source
from transforms.sequences.placing import SERVED

_ENDINGS = {b"\x93NUMPY": "npy", b"PK\x03\x04": "npz", b"\x89HDF": "h5", b"PAR1": "parquet"}


def as_source(raw: bytes) -> Source:
    """Returns a source for a file's bytes, or for one serialized SequenceExample."""
    ending = next((own for start, own in _ENDINGS.items() if raw.startswith(start)), "tfrecord")
    # A record starts with the tag of a field. A file starts with a length, whose top bytes are 0.
    if raw[:1] in (b"\x0a", b"\x12") and any(raw[4:8]):
        raw = b"".join(framed(raw))
    name = f"input.{ending}"
    return Source(name, name, len(raw), details=SERVED, data=raw)


def as_files(raw: Any, names: Sequence[str]) -> Any:
    """Returns the bytes of a `.npz` file for one sequence of arrays, or a list for a batch.

    Anything that is not made of the features `names` is returned as it is.
    """
    if isinstance(raw, Mapping):
        if not any(name in raw for name in names):
            return raw
        if all(map(_is_one, raw.values())):
            return _as_npz(raw)
        if len({len(values) for values in raw.values()}) > 1:
            raise ValueError("The features differ in batch size.")
        return [_as_npz(dict(zip(raw, own))) for own in zip(*raw.values())]
    if not isinstance(raw, list | tuple | np.ndarray):
        return raw
    if not _is_one(raw):
        return [as_files(item, names) for item in raw]
    if len(names) > 1:
        raise ValueError(f"Pass a dict with an array for each of {', '.join(names)}.")
    return _as_npz({names[0]: raw})


def _is_one(values: Any) -> bool:
    """Tells the frames of one sequence from a batch of sequences, of dicts or of files."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return values.ndim <= 2
    is_other = not len(values) or isinstance(values[0], bytes | str | Mapping)
    return not is_other and np.ndim(values[0]) <= 1


def _as_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.asarray(values), allow_pickle=False)
    return buffer.getvalue()
