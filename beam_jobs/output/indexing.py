"""`shardmill index`: gives an index to each shard whose index is missing or damaged.

The data set changes only when its manifest is replaced, as in a job's commit.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from beam_jobs.output.folder import OutputFolder, commit_edit, editing
from beam_jobs.output.reporting import LOGGED
from schemas.errors import REBUILD_CAUTION, JobError
from shardmill import storage
from shardmill.commands.index_check import indexed_labels, labels_of
from shardmill.cores import usable_cores
from shardmill.errors import DataLossError
from shardmill.format import file_names, index, upgrades
from shardmill.format.features import Feature
from shardmill.format.hashing import HashedFile
from shardmill.format.manifest import Manifest, Shard
from shardmill.format.records import PROTOBUF_LIMIT, Record, read_records
from transforms.staging.folder import UNITS, Staging
from transforms.write.shard_file import ShardFile

_BATCH_BYTES = 2 << 20
_MAX_THREADS = 16
_REMEDY = f"Nothing was changed. Run the job again with --force. {REBUILD_CAUTION}"


class _Indexed(NamedTuple):
    """One shard that has been indexed.

    Attributes:
        entry: The new values for the shard's entry in the manifest.
        staged: The staged path of each new file, by its final name.
    """

    entry: dict[str, Any]
    staged: dict[str, str]


def add_indexes(path: str) -> tuple[int, Manifest]:
    """Indexes the data set at `path`. Returns how many shards got an index, and the manifest."""
    folder = OutputFolder(path)
    with editing(folder) as (manifest, lease):
        folder.repair(manifest)
        if faults := folder.damage(_without_indexes(manifest)):
            raise JobError(f"{path}: {faults[0]}. {_REMEDY}")
        sound = storage.map_in_parallel(
            lambda s: _has_sound_index(manifest, s), manifest.shards, path
        )
        lacking = [shard for shard, is_sound in zip(manifest.shards, sound) if not is_sound]
        staging = Staging(folder.staging)
        if not lacking:
            if not any(storage.walk(staging.locate(UNITS))):  # an interrupted job's work stays
                folder.clear_staging()
            return 0, manifest
        folder.open_staging()
        try:
            indexed = _all_indexed(manifest, lacking, staging)
        except Exception:
            with contextlib.suppress(OSError):
                folder.clear_staging()
            raise
        staged = {name: at for one in indexed.values() for name, at in one.staged.items()}
        content = _with_indexes(manifest, indexed)
        if content != manifest.json and not upgrades.is_format_1(content):
            return len(lacking), commit_edit(folder, content, staged, manifest, lease, "index")
        # Putting lost indexes back makes no new version, and format 1 stays as 0.1.0 can read it.
        if lease:
            lease.check()
        result = folder.commit(json.dumps(content, indent=1).encode(), staged, manifest)
        folder.tidy(result, LOGGED)
    return len(lacking), result


def _without_indexes(manifest: Manifest) -> Manifest:
    splits = {
        name: dataclasses.replace(
            split, shards=tuple(dataclasses.replace(shard, index=None) for shard in split.shards)
        )
        for name, split in manifest.splits.items()
    }
    return dataclasses.replace(manifest, splits=splits)


def _has_sound_index(manifest: Manifest, shard: Shard) -> bool:
    if not (file := manifest.index_of(shard)):
        return False
    try:
        index.read_index(file)
    except DataLossError:
        return False
    return True


def _all_indexed(manifest: Manifest, shards: list[Shard], staging: Staging) -> dict[str, _Indexed]:
    labels = indexed_labels(manifest)
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        done = pool.map(lambda s: _indexed(manifest, s, labels[s.path], staging), shards)
        return {shard.path: one for shard, one in zip(shards, done, strict=True)}


def _indexed(manifest: Manifest, shard: Shard, label: Feature | None, staging: Staging) -> _Indexed:
    """Writes a copy of the shard and its index into staging.

    An index lists where the compressed blocks start, which is known only while a shard is written.
    """
    copy = staging.locate(staging.new_name("shards"))
    labels = []
    with storage.create(copy) as file:
        written = ShardFile(file, manifest["options"]["compression"])
        try:
            for records in _checked_batches(manifest.locate(shard.path), shard):
                written.write(records)
                if label:
                    labels.append(labels_of(records, label))
        except DataLossError as error:
            raise JobError(f"{error}. {_REMEDY}") from None
        except ValueError as error:
            cause = f"a record does not fit the manifest: {error}"
            raise JobError(f"{manifest.locate(shard.path)}: {cause}. {_REMEDY}") from None
        sha256 = written.finish()
    # If the copy equals the shard, the shard stays. A different copy needs a name of its own.
    name = shard.path if sha256 == shard.sha256 else _new_name(shard.path)
    data = index.to_bytes(written.blocks(), labels)
    listed = index.IndexFile.of(name, data)
    staged = {listed.path: f"{copy}.index"}
    storage.write(staged[listed.path], data)
    if name == shard.path:
        storage.delete(copy)
    else:
        staged[name] = copy
    entry = {"path": name, "num_bytes": written.num_bytes, "sha256": sha256}
    return _Indexed(entry | {"index": listed._asdict()}, staged)


def _checked_batches(path: str, shard: Shard) -> Iterator[list[bytes]]:
    """Yields a shard's records, and then raises an error if the shard differs from its entry."""
    count = 0
    with storage.open_read(path, shard.num_bytes) as file:
        hashed = HashedFile(file)
        stream = hashed.buffered()
        for batch in _batched(read_records(stream, path, max_record_size=PROTOBUF_LIMIT)):
            count += len(batch)
            yield batch
        if fault := next(hashed.faults(path, shard.num_bytes, shard.sha256), None):
            raise JobError(f"{fault}. {_REMEDY}")
    if count != shard.num_records:
        raise DataLossError(path, f"{count:,} records, and the manifest says {shard.num_records:,}")


def _batched(records: Iterable[Record]) -> Iterator[list[bytes]]:
    batch, start = [], 0
    for record in records:
        batch.append(record.data)
        if record.next_offset - start >= _BATCH_BYTES:
            yield batch
            batch, start = [], record.next_offset
    if batch:
        yield batch


def _new_name(path: str) -> str:
    """Names a rewritten shard. The run's digest stays, because readers tell runs apart by it."""
    found = file_names.SHARD.fullmatch(path)
    place = found.start("run") if found else path.rfind("/") + 1
    return f"{path[:place]}indexed-{path[place:]}"


def _with_indexes(manifest: Manifest, indexed: Mapping[str, _Indexed]) -> dict[str, Any]:
    def entry(shard: dict[str, Any]) -> dict[str, Any]:
        new = shard | indexed[shard["path"]].entry if shard["path"] in indexed else shard
        if new["sha256"] != shard["sha256"]:  # a reader's saved state knows the shard by its hash
            new.setdefault("first_sha256", shard["sha256"])
        return new

    splits = {
        name: split | {"shards": list(map(entry, split["shards"]))}
        for name, split in manifest["splits"].items()
    }
    return manifest.json | {"splits": splits}
