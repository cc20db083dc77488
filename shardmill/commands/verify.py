"""`shardmill verify`: Check each shard's size, hash, checksums and count, and look for strays."""

import argparse
import hashlib
import io
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from shardmill import locations
from shardmill.commands import invocation
from shardmill.commands.display import printable
from shardmill.errors import DataLossError
from shardmill.format.file_names import TRANSFORM_FILE
from shardmill.format.manifest import MANIFEST_NAME, STAGING_NAME, Manifest, Shard
from shardmill.format.records import PROTOBUF_LIMIT, Record, read_records

_BLOCK_BYTES = 1 << 20
_Result = tuple[int, list[str]]  # records read, and faults


def main(argv: Sequence[str]) -> int:
    return invocation.run(invocation.parser_for("verify", __doc__), argv, _verify)


def _verify(arguments: argparse.Namespace) -> int:
    found = invocation.resolve(arguments.paths)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        if isinstance(found, Manifest):
            results = list(pool.map(lambda shard: _check_shard(found, shard), found.shards))
            others = list(_check_the_rest(found))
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
    for path in (path for path in paths if not locations.is_file(path)):
        names = locations.files_under(path)
        if any(TRANSFORM_FILE.fullmatch(n) or n.startswith(f"{STAGING_NAME}/") for n in names):
            yield (
                f"{path} is a job's output and has no {MANIFEST_NAME}, so nothing says whether it "
                "is whole. Run the job again with --force."
            )


def _check_bare_file(path: str) -> _Result:
    with locations.open_binary(path) as file:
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


def _check_shard(manifest: Manifest, shard: Shard) -> _Result:
    path = manifest.locate(shard.path)
    try:
        with locations.open_binary(path) as file:
            measured = _Measured(file)
            stream = io.BufferedReader(measured, _BLOCK_BYTES)
            count, damage = _check_records(stream, path)
            faults = list(measured.faults(path, shard.num_bytes, shard.sha256))
    except FileNotFoundError:
        return 0, [f"{path}: missing"]
    if count != shard.num_records:
        damage.append(f"{path}: {count:,} records, and the manifest says {shard.num_records:,}")
    return count, faults + damage


def _check_file(path: str, num_bytes: int, sha256: str | None) -> Iterator[str]:
    try:
        with locations.open_binary(path) as file:
            yield from _Measured(file).faults(path, num_bytes, sha256)
    except FileNotFoundError:
        yield f"{path}: missing"


class _Measured(io.RawIOBase):
    """Takes a file's size and hash from the reads of another, who may go back but not skip."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self._size = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        new = memoryview(data)[self._size - start :]
        self._digest.update(new)
        self._size += len(new)
        return len(data)

    def faults(self, path: str, num_bytes: int, sha256: str | None) -> Iterator[str]:
        """Reads what is left."""
        while self.read(_BLOCK_BYTES):
            pass
        if self._size != num_bytes:
            yield f"{path}: {self._size:,} bytes, and the manifest says {num_bytes:,}"
        elif sha256 and self._digest.hexdigest() != sha256:
            yield f"{path}: its SHA-256 is not the manifest's"


def _check_the_rest(manifest: Manifest) -> Iterator[str]:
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
    for name in locations.files_under(manifest.folder):
        if invocation.is_shard_name(name) and name not in listed:
            yield f"{manifest.locate(name)}: a stray shard, which the manifest does not list"
