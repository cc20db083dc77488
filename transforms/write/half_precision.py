"""Implements `--dtype float16`: it rounds the scaled values, and estimates the space saved."""

from collections.abc import Mapping

import numpy as np
from isal import isal_zlib

from schemas import float16
from schemas.errors import JobError
from schemas.shared_options import SharedOptions
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.decode.tally import Decoded
from transforms.staging import chunks
from transforms.staging.folder import Staging
from transforms.write.example_encoder import encode_examples

_SAMPLE_BYTES = 2 << 20


def to_float16(stored: Mapping[str, Feature], columns: cols.Columns) -> cols.Columns:
    """Returns the columns with those features rounded whose encoding in `stored` is float16.

    Raises:
        JobError: A value is too large for float16.
    """
    result = dict(columns)
    for name in float16.names_in(stored):
        values = cols.flat_values(columns[name])
        with np.errstate(over="ignore"):
            rounded = values.astype("<f2")
        if (is_too_large := np.isinf(rounded)).any():
            raise JobError(
                f"{name} has the value {values[is_too_large][0]:g} after scaling, and float16 ends "
                f"at ±{float16.LARGEST:,.0f}. Scale it with --normalize, hold outliers with "
                "--clip, or build the data set without --dtype float16."
            )
        result[name] = cols.as_records(rounded, columns[name]) if stored[name].varies else rounded
    return result


def size_ratio(decoded: Decoded, split: str, staging: Staging, settings: SharedOptions) -> float:
    """Estimates a split's size on disk as a share of the size that it would have in float32.

    The first records of the split's largest chunk are encoded both ways. The share is 1 if no
    feature is stored as float16.
    """
    features = {n: f for n, f in decoded.staged_features(split).items() if f.stored}
    narrow = float16.as_stored(features, settings.dtype)
    if narrow == features:
        return 1.0
    largest = max(decoded.splits[split].chunks, key=lambda chunk: (chunk.num_bytes, chunk.order))
    columns = next(chunks.ChunkReader(staging.root, largest, features).batches(_SAMPLE_BYTES))
    scaled = dict(columns)
    for name in float16.names_in(narrow):
        flat = _roughly_scaled(cols.flat_values(columns[name]), settings)
        scaled[name] = cols.as_records(flat, columns[name]) if narrow[name].varies else flat

    def size(examples: list[bytes]) -> int:
        data = b"".join(examples)
        return len(isal_zlib.compress(data, 1) if settings.compression == "gzip" else data)

    size_in_float16 = size(encode_examples(narrow, to_float16(narrow, scaled)))
    return size_in_float16 / size(encode_examples(features, columns))


def _roughly_scaled(values: np.ndarray, settings: SharedOptions) -> np.ndarray:
    """Scales a sample by its own statistics, because the data set's may not be known yet.

    The scaling matters, since how well float16 values compress depends on their range.
    """
    values = values.astype(np.float64)
    if settings.range and settings.normalize != "none" and values.size:
        axes = tuple(range(max(values.ndim - 1, 1))) if settings.per_channel else None
        if settings.normalize == "zscore":
            values = (values - values.mean(axes)) / np.maximum(values.std(axes), 1e-30)
        else:
            low, high = settings.range
            shares = (values - values.min(axes)) / np.maximum(np.ptp(values, axes), 1e-30)
            values = low + (high - low) * shares
    return np.asarray(np.clip(values, -float16.LARGEST, float16.LARGEST))
