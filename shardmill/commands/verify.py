"""`shardmill verify`: Check each shard's size, hash, checksums, count and index; find strays."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from shardmill import storage
from shardmill.commands import invocation
from shardmill.commands.display import printable
from shardmill.commands.index_check import IndexCheck, indexed_labels
from shardmill.errors import DataLossError
from shardmill.format.features import Feature
from shardmill.format.file_names import TRANSFORM_FILE
from shardmill.format.hashing import HashedFile
from shardmill.format.manifest import MANIFEST_NAME, STAGING_NAME, Manifest, Shard
from shardmill.format.records import PROTOBUF_LIMIT, Record, read_records

_Result = tuple[int, list[str]]  # records read, and faults


def main(argv: Sequence[str]) -> int:
    return invocation.run(invocation.parser_for("verify", __doc__), argv, _verify)


def _verify(arguments: argparse.Namespace) -> int:
    found = invocation.resolve(arguments.paths)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        if isinstance(found, Manifest):
            labels = indexed_labels(found)
            results = list(pool.map(lambda s: _check_shard(found, s, labels[s.path]), found.shards))
            others = list(_check_other_files(found))
        else:
            results, others = (
                list(pool.map(_check_bare_file, found)),
                list(_lost_manifests(arguments.paths)),
            )
    faults = [fault for _, own in results for fault in own] + others
    records = sum(count for count, _ in results)
    if arguments.json:
        print(
            json.dumps(
                {
                    "ok": not faults,
                    "num_files": len(results),
                    "num_records": records,
                    "faults": faults,
                }
            )
        )
    else:
        verdict = f"FAILED, faults: {len(faults):,}" if faults else "OK"
        print(
            *map(printable, faults),
            f"{verdict}. Files: {len(results):,}. Records: {records:,}.",
            sep="\n",
        )
    return 1 if faults else 0


def _lost_manifests(paths: Sequence[str]) -> Iterator[str]:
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
    if count != shard.num_records:
        damage.append(f"{path}: {count:,} records, and the manifest says {shard.num_records:,}")
    if index and not faults and not damage:  # no index fits a damaged shard
        index_faults += index.faults()
    return count, faults + damage + index_faults


def _check_file(path: str, num_bytes: int, sha256: str | None) -> Iterator[str]:
    try:
        with storage.open_read(path) as file:
            yield from HashedFile(file).faults(path, num_bytes, sha256)
    except FileNotFoundError:
        yield f"{path}: missing"


def _check_other_files(manifest: Manifest) -> Iterator[str]:
    yield from manifest.faults()
    transform = manifest["transform"]
    for name, entry in transform["files"].items():
        path = manifest.locate(f"{transform['path']}/{name}")
        yield from _check_file(path, entry["num_bytes"], entry["sha256"])
        for fault in _check_file(manifest.locate(name), entry["num_bytes"], entry["sha256"]):
            yield f"{fault} (it is a copy, which any rerun of the job repairs)"
    for entry in manifest.lists():
        yield from _check_file(
            manifest.locate(entry["path"]), entry["num_bytes"], entry.get("sha256")
        )
    listed = manifest.files()
    for name in storage.files_under(manifest.folder):
        if invocation.is_shard_name(name) and name not in listed:
            yield f"{manifest.locate(name)}: a stray shard, which the manifest does not list"
