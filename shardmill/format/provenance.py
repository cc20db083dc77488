"""Tells which run wrote each record of a data set. Runs are numbered from 0 here.

A shard's entry in the manifest says so in one of three ways:

- `run` is the number of the run that wrote all of the shard's records.
- `runs` names a small file that has a run's number for each record. `compact` writes such shards.
- An entry with neither key is as a job wrote it. Such entries come last in their split, in the
  order of their runs, so the runs' `num_shards` tell them apart.

A command that adds, drops or reorders shards starts from `splits_with_runs`, so that it leaves no
entry of the third kind.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill import storage
from shardmill.errors import DataLossError, ManifestError
from shardmill.format import file_names

if TYPE_CHECKING:
    from shardmill.format.manifest import Manifest

_MAGIC = b"shardmill runs 1\n"
_NUMBER = np.dtype("<i4")


def splits_with_runs(manifest: "Manifest") -> dict[str, Any]:
    """Returns a copy of the manifest's `splits` in which every shard has `run` or `runs`."""
    splits = {}
    for name, split in manifest["splits"].items():
        unclaimed = [
            number
            for number, run in enumerate(manifest.runs)
            for _ in range(run["splits"].get(name, {}).get("num_shards", 0))
        ]
        shards = []
        for entry in reversed(split["shards"]):
            if "run" in entry or "runs" in entry:
                shards.append(dict(entry))
            elif unclaimed:
                shards.append(entry | {"run": unclaimed.pop()})
            else:
                raise ManifestError(f"{manifest.folder}: no run has written {entry['path']}")
        splits[name] = split | {"shards": shards[::-1]}
    return splits


def record_runs(folder: str, entry: Mapping[str, Any]) -> np.ndarray:
    """Returns the run of each record of a shard, as int32 [records].

    Args:
        folder: The data set's folder or URL.
        entry: The shard's entry, from `splits_with_runs`.

    Raises:
        DataLossError: The file of run numbers is missing, or is not the one in the manifest.
    """
    if "run" in entry:
        return np.full(entry["num_records"], entry["run"], _NUMBER)
    path = storage.join(folder, entry["runs"]["path"])
    try:
        data = storage.read(path)
    except FileNotFoundError:
        raise DataLossError(path, "the manifest lists this file, and it is missing") from None
    if hashlib.sha256(data).hexdigest() != entry["runs"]["sha256"] or not data.startswith(_MAGIC):
        raise DataLossError(path, "this list of run numbers is not the one in the manifest")
    return np.frombuffer(zlib.decompress(data[len(_MAGIC) :]), _NUMBER)


def to_bytes(runs: np.ndarray) -> bytes:
    """Returns the content of the file that lists the run of each record of a mixed shard."""
    return _MAGIC + zlib.compress(runs.astype(_NUMBER).tobytes(), 1)  # ISA-L's bytes can vary


def runs_file_of(shard: str) -> str:
    """Returns the relative path of a mixed shard's run numbers, which lie beside its index."""
    return file_names.index_of(shard).removesuffix(".index") + ".runs"


def with_shard_counts(
    runs: Sequence[dict[str, Any]], splits: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns the runs' entries, with each `num_shards` counting the shards of that run alone.

    Args:
        runs: The manifest's `runs`.
        splits: The new `splits`, in which every shard has `run` or `runs`.
    """
    counts = Counter(
        (entry.get("run"), name) for name, split in splits.items() for entry in split["shards"]
    )
    counted = []
    for number, run in enumerate(runs):
        own = {n: added | {"num_shards": counts[number, n]} for n, added in run["splits"].items()}
        counted.append(run | {"splits": own})
    return counted


def is_mixed(manifest: "Manifest", run: int) -> bool:
    """Returns whether some of a run's records share a shard with the records of other runs."""
    return is_mixed_in(splits_with_runs(manifest), manifest.runs, run)


def is_mixed_in(splits: Mapping[str, Any], runs: Sequence[Mapping[str, Any]], run: int) -> bool:
    """Returns whether a run's records share a shard with others, in a manifest that is being built.

    Args:
        splits: The manifest's splits. Every shard in them must have the key `run` or `runs`.
    """
    for name, added in runs[run]["splits"].items():
        shards = splits[name]["shards"] if name in splits else []
        if sum(s["num_records"] for s in shards if s.get("run") == run) != added["num_records"]:
            return True
    return False
