"""Check that a baseline's output holds the same records as shardmill's."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

import shardmill
from shardmill.format import protos
from shardmill.format.records import framed


def check_agreement(ours: Path, theirs: Path, scaled: bool) -> None:
    """Every record is matched by its id, and every twentieth is compared value by value.

    With `scaled`, their floats went through a min/max of their own, so each feature must be one
    rising straight line of ours.
    """
    manifest = shardmill.read_manifest(ours)
    normalization = manifest["transform"]["normalization"]
    for name, split in manifest.splits.items():
        mine, sample = _read([Path(manifest.locate(shard.path)) for shard in split.shards])
        other, other_sample = _read(sorted(theirs.glob(f"{name.rpartition('/')[2]}-*")))
        _require(mine == other, f"{name}: the ids differ")
        for key, feature in split.features.items():
            a, b = (
                np.concatenate([np.ravel(s[i][key]) for i in sorted(s)])
                for s in (sample, other_sample)
            )
            if a.dtype != np.float32:
                _require(np.array_equal(a, b), f"{name}: {key} differs")
                continue
            real = a != 0 if feature.mask else np.ones(len(a), bool)  # padding stays zero in ours
            a = (a[real] - normalization[key]["offset"]) / normalization[key]["scale"]
            b = b[real]
            if scaled:
                slope, intercept = np.polyfit(b.astype(float), a, 1)
                b = b * abs(slope) + intercept
            if key == "stft":  # decibels magnify the rounding of a bin that is nearly empty
                a, b = 10 ** (a / 20), 10 ** (b / 20)
            _require(np.allclose(a, b, rtol=1e-4, atol=1e-4), f"{name}: {key} differs")


def size_against_zlib(ours: Path) -> float:
    """The first shard's size over what zlib's level 6 makes of the same bytes."""
    manifest = shardmill.read_manifest(ours)
    shard = next(iter(manifest.splits.values())).shards[0]
    compressor = zlib.compressobj(6)
    records = shardmill.iter_records(manifest.locate(shard.path))
    size = sum(len(compressor.compress(b"".join(framed(record.data)))) for record in records)
    return shard.num_bytes / (size + len(compressor.flush()))


def _read(files: list[Path]) -> tuple[list[bytes], dict[bytes, dict[str, Any]]]:
    ids, sample = [], {}
    for record in (record for file in files for record in shardmill.iter_records(file)):
        features: dict[str, Any] = protos.parse_record(record.data)[0]
        ids.append(features["id"][0] if "id" in features else b"%d" % features["tile_id"][0])
        if zlib.crc32(ids[-1]) % 20 == 0:
            if "stft" in features:
                features["stft"] = protos.parse_tensor(features["stft"][0])
            sample[ids[-1]] = {
                k: np.array(v, object) if isinstance(v, list) else v for k, v in features.items()
            }
    return sorted(ids), sample


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise SystemExit(f"the outputs disagree: {fault}")
