"""Fills in what release 0.1.0 did not record about a data set's input files.

It kept only each file's path, size and time. Unlike the rest of an old manifest, these facts cannot
be upgraded when it is read, because they come from the input files and the list of rejects.
"""

import dataclasses
import json
from collections.abc import Callable, Sequence

from beam_jobs.launch.reruns.decision import RerunState, SeenInputs
from beam_jobs.output.input_lists import InputFile
from shardmill import storage
from shardmill.format.manifest import MANIFEST_NAME, Manifest
from transforms.io import watching
from transforms.io.packed import archives
from transforms.io.packed.known_members import Member
from transforms.io.sources import Source
from transforms.io.units import Unit


def completed(files: list[InputFile], previous: Manifest, state: RerunState) -> list[InputFile]:
    """Returns a data set's input files, with what can be told without reading any of them."""
    if any(file.role == "part" for file in state.found):
        # The old release listed a stand-in for the sources that are cut from several files.
        files = [file for file in files if file.role != "data"]
    if previous.current["contents"]["files"]:
        return files
    rejected = _rejected_whole(previous)
    files = [
        dataclasses.replace(
            file,
            records=0 if (file.path, None) in rejected else None,
            is_archive=file.role == "data" and archives.has_archive_name(file.name),
        )
        for file in files
    ]
    # It did not track the side files of a user's job. One that is older than the data set is taken
    # to be the one that the data set was made with.
    written = storage.entry(previous.locate(MANIFEST_NAME))
    if written and previous.current["job_code"]:
        names = {name for file in files for name in file.file_names}
        for file in state.found:
            is_untracked = file.role == "side" and not file.file_names & names
            if is_untracked and file.modified <= written.modified:
                files.append(file)
    return files


def take_missing_digests(
    previous: Manifest,
    state: RerunState,
    touched: Sequence[InputFile],
    takes: Callable[[Source], bool],
) -> None:
    """Reads the old inputs that have no digest, are still there, and may be among `touched`.

    The results go into `state.seen`, `state.found`, `state.late_members` and `state.late_digests`.
    """
    undigested = [old for old in state.seen if not old.digest and old.lineage is None]
    if not undigested:
        return
    names = {name for file in touched for name in file.file_names}
    sizes = {file.size for file in touched}
    has_archive = any(file.is_archive for file in touched)
    seen = SeenInputs(state.seen, state.found)
    moved_to = {known.path: file for file in state.found if (known := seen.same_as(file))}
    digests = {}
    for old in undigested:
        if old.role == "copy":
            continue
        if not (has_archive or old.is_archive or old.file_names & names or old.size in sizes):
            continue
        is_in_place = storage.is_unchanged(storage.Entry(old.path, old.size, old.modified))
        file = old if is_in_place else moved_to.get(old.path)
        if file is None or not storage.exists(file.path):
            continue
        source = Source(file.name, file.path, file.size, file.modified, known_by="content")
        digests[old.path] = watching.digest_of(source)
        if old.is_archive:
            state.late_members += _list_members(old.path, source, previous, takes)

    for old in state.seen:
        has_own_records = old.role == "data" and not old.is_archive and old.records != 0
        if has_own_records and (digest := digests.get(old.path)):
            state.late_digests.append((digest, old.path))
    for member in state.late_members:
        if member.records != 0:
            state.late_digests.append((member.digest, f"{member.archive}: {member.name}"))
    for file in state.found:
        if known := seen.untouched(file):
            file.digest = known.digest or digests.get(known.first_path)
    state.seen = [
        dataclasses.replace(file, digest=file.digest or digests.get(file.first_path))
        for file in state.seen
    ]


def _list_members(
    old_path: str, archive: Source, previous: Manifest, takes: Callable[[Source], bool]
) -> list[Member]:
    rejected, members = _rejected_whole(previous), []
    for unit in archives.archive_units(Unit("", "", 0, [archive]), takes):
        for member in unit.sources:
            records = 0 if (old_path, member.name) in rejected else None
            members.append(Member(old_path, member.name, member.size, str(member.digest), records))
    return members


def _rejected_whole(previous: Manifest) -> set[tuple[str, str | None]]:
    """Returns the path and the member's name of each input of which no record went in.

    A built-in job lists such a reject without a position. For a user's job that cannot be told.
    """
    if previous.current["job_code"] or not previous["rejected"]["path"]:
        return set()
    with storage.open_read(previous.locate(previous["rejected"]["path"])) as file:
        rejects = map(json.loads, file)
        return {(r["file"], r["member"]) for r in rejects if not r["position"] and not r["record"]}
