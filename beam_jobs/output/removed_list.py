"""The data set's list of what was removed, which the manifest names as `contents.removed`.

The file never changes under its name. So a commit that adds nothing to the list carries it on by
keeping the manifest's entry.
"""

import hashlib
import posixpath
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from beam_jobs.output import input_lists
from schemas.dataset import PIPELINE_JOB, Schema
from schemas.errors import JobError
from shardmill import storage
from shardmill.format.manifest import Manifest
from transforms.decode.removed import Removed, content_keys, key, undigested_keys
from transforms.staging.folder import Staging


def entry_of(manifest: Manifest | None) -> dict[str, Any] | None:
    """Returns the manifest's entry for the list, or None if nothing was ever removed."""
    return manifest.current["contents"].get("removed") if manifest else None


def read(manifest: Manifest | None) -> Removed:
    """Returns what was removed from a data set, or raises `JobError` if the list is damaged."""
    entry = entry_of(manifest)
    if not manifest or not entry:
        return Removed()
    path = manifest.locate(entry["path"])
    data = storage.read(path) if storage.exists(path) else b""
    if hashlib.sha256(data).hexdigest() != entry["sha256"]:
        raise JobError(
            f"{path} is missing or damaged, so what was removed from the data set cannot be kept "
            "out. Put the file back. Or take what was removed out of the input, and rebuild the "
            "data set with --force."
        )
    return Removed(data)


def extended(
    manifest: Manifest,
    ids: Collection[str] = (),
    groups: Collection[str] = (),
    runs: Collection[int] = (),
) -> Removed:
    """Returns the data set's list with more in it.

    Args:
        manifest: The data set as it is before the removal.
        runs: The positions in `manifest.runs`, from 0, of the runs whose input is to stay out.
    """
    named = {"id": ids, "group": groups}
    keys = [key(kind) for kind, values in named.items() if values]
    keys += [key(kind, value) for kind, values in named.items() for value in values]
    # Without an id_feature, an id may be a file's path, which changes when the file is moved.
    names = set() if Schema.from_json(manifest["schema"]).id_feature else set(ids)
    earlier = read(manifest)
    return earlier | Removed.of(keys) | Removed.of(_file_keys(manifest, names, set(runs), earlier))


def after_restoring(manifest: Manifest, kept: Manifest, num_runs: int) -> Removed:
    """Returns the list for a data set that goes back to the first runs of a kept manifest.

    The files whose records come back are taken off today's list. The kept manifest's own list is
    then added, because those files were removed in that version too, and because a later `--force`
    may have dropped them from today's list.

    Args:
        manifest: The data set as it is today.
        kept: The manifest from which the restored version is taken.
        num_runs: How many of that manifest's runs the restored version has.
    """
    restored = (file for file in _inputs(kept) if file.run < num_runs and file.gave_records)
    coming_back = Removed.of(own for file in restored for own in file.keys)
    return (read(manifest) - coming_back) | read(kept)


def stage(removed: Removed, staging: Staging) -> tuple[dict[str, Any], dict[str, str]]:
    """Writes a list into staging. Returns its entry, and its staged path by its final name."""
    sha256 = hashlib.sha256(removed.data).hexdigest()
    name = f"removed-{sha256[:8]}.hashes"
    storage.write(staging.path(name), removed.data)
    entry = {"path": name, "num_bytes": len(removed.data), "sha256": sha256}
    return entry, {name: staging.path(name)}


class _Input(NamedTuple):
    """A file or an archive's member that went in, with the keys that would recognize it."""

    name: str
    run: int
    size: int
    gave_records: bool
    keys: list[str]


def _file_keys(
    manifest: Manifest, names: set[str], runs: set[int], earlier: Removed
) -> Iterator[str]:
    """Yields the keys of the inputs that have one of these names, or came in one of these runs.

    A key that also fits an input which stays is left out. So if two files have the same content
    and only one is removed, that one is recognized by its content together with its name.
    """
    if not names and not runs:
        return

    def is_removed(file: _Input) -> bool:
        return file.run in runs or file.name in names

    keys = set()
    for file in filter(is_removed, _inputs(manifest)):
        keys.update([key("file"), *file.keys])
        yield key("size", file.size)  # a later run need not read the files of any other size
    for file in _inputs(manifest) if keys else ():
        stays = file.gave_records and not is_removed(file)
        if stays and keys.intersection(file.keys) and not earlier.has_any(*file.keys):
            keys.difference_update(file.keys)
    yield from keys


def _inputs(manifest: Manifest) -> Iterator[_Input]:
    for file in input_lists.iter_files(manifest):
        # An archive may hold the members of several runs. Only format 1 did not list its members.
        if file.role not in ("data", "part") or (file.is_archive and file.lineage is not None):
            continue
        if manifest["job"] == PIPELINE_JOB:  # its one input only stands for the user's pipeline
            continue
        if file.digest:
            keys = content_keys(posixpath.basename(file.path), file.digest)
        else:
            keys = undigested_keys(file.path, file.size, file.modified)
        yield _Input(file.name, file.run, file.size, file.records != 0, keys)
    for run, member in input_lists.read_members(manifest):
        keys = content_keys(posixpath.basename(member.name), member.digest)
        yield _Input(member.name, run, member.size, member.records != 0, keys)
