"""Finished values as float16, and how much smaller that makes the shards."""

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
    result = dict(columns)
    for name in float16.names_in(stored):
        values = cols.flat_values(columns[name])
        with np.errstate(over="ignore"):
            narrow = values.astype("<f2")
        if (beyond := np.isinf(narrow)).any():
            raise JobError(
                f"{name} has the value {values[beyond][0]:g} after scaling, and float16 ends at "
                f"±{float16.LARGEST:,.0f}. Scale it with --normalize, hold outliers with --clip, or "
                "build the data set without --dtype float16."
            )
        result[name] = cols.as_records(narrow, columns[name]) if stored[name].varies else narrow
    return result


def size_ratio(decoded: Decoded, split: str, staging: Staging, settings: SharedOptions) -> float:
    """Of the shards to those in float32, from the first records of the split's largest run."""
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

    after = size(encode_examples(narrow, to_float16(narrow, scaled)))
    return after / size(encode_examples(features, columns))


def _roughly_scaled(values: np.ndarray, settings: SharedOptions) -> np.ndarray:
    """How well halves compress depends on where they lie. The sample's own statistics must do."""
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
