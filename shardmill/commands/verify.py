"""`shardmill verify` reads every byte of a data set or of bare files, and lists each fault."""

import argparse
import hashlib
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from shardmill import storage
from shardmill.commands import invocation
from shardmill.commands.display import printable
from shardmill.commands.index_check import IndexCheck, indexed_labels
from shardmill.cores import usable_cores
from shardmill.errors import DataLossError, VersionError
from shardmill.format.example_schema import schema_files
from shardmill.format.features import Feature
from shardmill.format.file_names import TRANSFORM_FILE
from shardmill.format.hashing import HashedFile
from shardmill.format.manifest import MANIFEST_NAME, STAGING_NAME, Manifest, Shard
from shardmill.format.records import PROTOBUF_LIMIT, Record, read_records
from shardmill.format.versions import kept_manifests

# The number of records that were read from a file, and a message for each fault.
_Result = tuple[int, list[str]]


def main(argv: Sequence[str]) -> int:
    description = (
        "Check each shard's size, hash, checksums, record count and index, and look for shards "
        "that the manifest does not list."
    )
    examples = ["out/videos", "'raw/*.tfrecord' --json"]
    return invocation.run(invocation.parser_for("verify", description, examples), argv, _verify)


def _verify(arguments: argparse.Namespace) -> int:
    found = invocation.resolve(arguments.paths)
    with ThreadPoolExecutor(min(usable_cores(), 16)) as pool:
        if isinstance(found, Manifest):
            labels = indexed_labels(found)
            results = list(pool.map(lambda s: _check_shard(found, s, labels[s.path]), found.shards))
            others = list(_check_other_files(found))
        else:
            results = list(pool.map(_check_bare_file, found))
            others = list(_lost_manifests(arguments.paths))
    faults = [fault for _, file_faults in results for fault in file_faults] + others
    records = sum(count for count, _ in results)
    if arguments.json:
        totals = {"num_files": len(results), "num_records": records}
        print(json.dumps({"ok": not faults, **totals, "faults": faults}))
    else:
        for fault in faults:
            print(printable(fault))
        outcome = f"FAILED, faults: {len(faults):,}" if faults else "OK"
        print(f"{outcome}. Files: {len(results):,}. Records: {records:,}.")
    return 1 if faults else 0


def _lost_manifests(paths: Sequence[str]) -> Iterator[str]:
    """Yields a fault for each folder that a job has written and that has no manifest."""
    for path in (path for path in paths if not storage.exists(path)):
        names = storage.files_under(path)
        if any(TRANSFORM_FILE.fullmatch(n) or n.startswith(f"{STAGING_NAME}/") for n in names):
            yield (
                f"{path} is a job's output and has no {MANIFEST_NAME}, so nothing says whether it "
                "is whole. Put the manifest back, or run the job again with --force, which keeps "
                "only the records of the files that are in --input then."
            )


def _check_bare_file(path: str) -> _Result:
    with storage.open_read(path) as file:
        return _check_records(file, path)


def _check_records(file: IO[bytes], path: str) -> _Result:
    """Checks the checksums of a file's records.

    Reading goes on after a record with bad data, and stops at damage that hides the rest.
    """
    faults = []
    count = 0

    def note(record: Record) -> None:
        nonlocal count
        faults.append(
            str(DataLossError(path, "the data's checksum is wrong", count, record.offset))
        )
        count += 1

    try:
        for _ in read_records(file, path, max_record_size=PROTOBUF_LIMIT, on_bad_checksum=note):
            count += 1
    except DataLossError as error:
        faults.append(str(error))
    return count, faults


def _check_shard(manifest: Manifest, shard: Shard, label: Feature | None) -> _Result:
    """Checks a shard against the manifest and against its index, and reads the shard once."""
    path = manifest.locate(shard.path)
    index, index_faults = None, []
    if listed := manifest.index_of(shard):
        try:
            index = IndexCheck(listed, shard, label)
        except DataLossError as error:
            index_faults.append(str(error))
    try:
        with storage.open_read(path) as file:
            hashed = HashedFile(file, index.feed if index else None)
            stream = hashed.buffered()
            count, damage = _check_records(stream, path)
            faults = list(hashed.faults(path, shard.num_bytes, shard.sha256))
    except FileNotFoundError:
        return 0, [f"{path}: missing", *index_faults]
    if damage and count < shard.num_records:
        damage.append(f"{path}: only {count:,} of its {shard.num_records:,} records can be found")
    elif count != shard.num_records:
        damage.append(f"{path}: {count:,} records, and the manifest says {shard.num_records:,}")
    if index and not faults and not damage:  # A damaged shard says nothing about its index.
        index_faults += index.faults()
    return count, faults + damage + index_faults


def _check_file(path: str, num_bytes: int, sha256: str | None) -> Iterator[str]:
    """Yields the faults of a file that is missing, or has another size or hash."""
    try:
        with storage.open_read(path) as file:
            yield from HashedFile(file).faults(path, num_bytes, sha256)
    except FileNotFoundError:
        yield f"{path}: missing"


def _check_kept_versions(manifest: Manifest) -> Iterator[str]:
    """Yields a fault for each missing or changed file that only an earlier version needs."""
    checked = set(manifest.files())
    for file in kept_manifests(manifest.current):
        try:
            kept = manifest.kept(file)
        except VersionError as error:
            yield str(error)
            continue
        transform = kept["transform"]
        hashes = {entry["path"]: entry.get("sha256") for entry in kept.lists()}
        hashes |= {f"{transform['path']}/{n}": e["sha256"] for n, e in transform["files"].items()}
        hashes |= {shard.path: shard.sha256 for shard in kept.shards}
        hashes |= {shard.index.path: shard.index.sha256 for shard in kept.shards if shard.index}
        for name, num_bytes in kept.files().items():
            if name not in checked:
                checked.add(name)
                for fault in _check_file(kept.locate(name), num_bytes, hashes[name]):
                    yield f"{fault} (version {kept.version} needs it)"


def _check_other_files(manifest: Manifest) -> Iterator[str]:
    """Yields the faults of the manifest, the transform and the lists, and names stray shards."""
    yield from manifest.faults()
    transform, schemas = manifest["transform"], schema_files(manifest)
    for name, entry in transform["files"].items():
        num_bytes, sha256 = entry["num_bytes"], entry["sha256"]
        yield from _check_file(manifest.locate(f"{transform['path']}/{name}"), num_bytes, sha256)
        if name in schemas:
            num_bytes, sha256 = len(schemas[name]), hashlib.sha256(schemas[name]).hexdigest()
        for fault in _check_file(manifest.locate(name), num_bytes, sha256):
            yield f"{fault} (it is a copy, which any rerun of the job repairs)"
    for entry in manifest.lists():
        yield from _check_file(
            manifest.locate(entry["path"]), entry["num_bytes"], entry.get("sha256")
        )
    yield from _check_kept_versions(manifest)
    listed = manifest.files() | manifest.kept_files()
    for name in storage.files_under(manifest.folder):
        if invocation.is_shard_name(name) and name not in listed:
            yield f"{manifest.locate(name)}: a stray shard, which the manifest does not list"
