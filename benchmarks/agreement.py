"""Check that a baseline's output holds the same records as shardmill's."""

import functools
import hashlib
import pickle
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

import shardmill
from benchmarks.measuring import output_of
from benchmarks.peers import Peers
from benchmarks.release import ROOT
from shardmill.format import protos
from shardmill.format.manifest import Manifest
from shardmill.format.records import framed

_Scaling = Literal["none", "alike", "own"]
_Sample = tuple[list[bytes], dict[bytes, dict[str, Any]]]  # all ids, and some records by their id


def check_agreement(ours: Path, theirs: Path, scaling: _Scaling) -> None:
    """Compares our data set with a folder of TFRecord files that are named for their splits."""
    _compare(ours, lambda name, every: _read(sorted(theirs.glob(f"{name}-*")), every), scaling)


def check_peer(ours: Path, theirs: Path, peers: Peers, peer: str, scaling: _Scaling) -> None:
    """Compares our data set with a peer's, as the peer's own library reads it."""

    @functools.cache
    def samples(every: int) -> dict[str, _Sample]:
        with tempfile.NamedTemporaryFile() as file:
            arguments = ["-m", "benchmarks.readers", "sample", peer, theirs, every, file.name]
            output_of([*peers.python(peer), *arguments], ROOT)
            views: dict[str, _Sample] = pickle.load(file)
        return views

    _compare(ours, lambda name, every: samples(every).get(name, ([], {})), scaling)


def _compare(ours: Path, read_theirs: Callable[[str, int], _Sample], scaling: _Scaling) -> None:
    """Every record is matched by its id, and compared by value: in a large split, one in twenty.

    Their floats have no `scaling`, or one `alike` to ours, or their `own` min/max, in which case
    each feature must be one rising straight line of ours.
    """
    manifest = shardmill.read_manifest(ours)
    normalization = manifest["transform"]["normalization"]
    for name, split in manifest.splits.items():
        every = 20 if split.num_records > 1000 else 1
        mine, sample = _read([Path(manifest.locate(shard.path)) for shard in split.shards], every)
        other, other_sample = read_theirs(name.rpartition("/")[2], every)
        _require(sorted(mine) == sorted(other), f"{name}: the ids differ")
        for key, feature in split.features.items():
            a, b = (
                np.concatenate([np.ravel(s[i][key]) for i in sorted(s)])
                for s in (sample, other_sample)
            )
            if a.dtype != np.float32:
                _require(np.array_equal(a, b), f"{name}: {key} differs")
                continue
            real = a != 0 if feature.mask else np.ones(len(a), bool)  # padding stays zero in ours
            if scaling == "alike":
                _require(np.allclose(b[~real], 0, atol=1e-6), f"{name}: {key}'s padding differs")
            # Where each channel has its own scaling, the channels repeat along the flat values.
            offset, scale = (
                np.tile(own := normalization[key][part], len(a) // np.size(own))[real]
                for part in ("offset", "scale")
            )
            a, b = (a[real] - offset) / scale, b[real]
            if scaling == "alike":
                b = (b - offset) / scale
            elif scaling == "own":
                slope, intercept = np.polyfit(b.astype(float), a, 1)
                b = b * abs(slope) + intercept
            if key == "stft":  # decibels magnify the rounding of a bin that is nearly empty
                a, b = 10 ** (a / 20), 10 ** (b / 20)
            _require(np.allclose(a, b, rtol=1e-4, atol=1e-4), f"{name}: {key} differs")


def check_identity(ours: Path, theirs: Path) -> None:
    """Each split must have the same records, to the bit, in whatever order.

    Ours may have features that theirs, from an earlier release, lacks.
    """
    mine, other = shardmill.read_manifest(ours), shardmill.read_manifest(theirs)
    _require(set(mine.splits) == set(other.splits), "the splits differ")
    for name, split in other.splits.items():
        keys = list(split.features)
        same = _digests(mine, name, keys) == _digests(other, name, keys)
        _require(same, f"{name}: the values differ")


def _digests(manifest: Manifest, split: str, keys: list[str]) -> list[bytes]:
    digests = []
    for shard in manifest.splits[split].shards:
        for record in shardmill.iter_records(manifest.locate(shard.path)):
            [features] = protos.encoded_features([record.data])
            digests.append(hashlib.sha256(b"".join(features[key] for key in keys)).digest())
    return sorted(digests)


def size_against_zlib(ours: Path) -> float:
    """The first shard's size over what zlib's level 6 makes of the same bytes."""
    manifest = shardmill.read_manifest(ours)
    shard = next(iter(manifest.splits.values())).shards[0]
    compressor = zlib.compressobj(6)
    records = shardmill.iter_records(manifest.locate(shard.path))
    size = sum(len(compressor.compress(b"".join(framed(record.data)))) for record in records)
    return shard.num_bytes / (size + len(compressor.flush()))


def _read(files: list[Path], every: int) -> _Sample:
    ids, sample = [], {}
    for record in (record for file in files for record in shardmill.iter_records(file)):
        features: dict[str, Any] = protos.parse_record(record.data)[0]
        ids.append(_id_of(features))
        if zlib.crc32(ids[-1]) % every == 0:
            if "stft" in features:
                features["stft"] = protos.parse_tensor(features["stft"][0])
            sample[ids[-1]] = {
                k: np.array(v, object) if isinstance(v, list) else v for k, v in features.items()
            }
    return ids, sample


def _id_of(features: dict[str, Any]) -> bytes:
    if "start_ns" in features:
        return b"%s %s %d" % tuple(features[key][0] for key in ("group", "series", "start_ns"))
    return features["id"][0] if "id" in features else b"%d" % features["tile_id"][0]


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise SystemExit(f"the outputs disagree: {fault}")
