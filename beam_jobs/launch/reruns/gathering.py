"""Gathers what a rerun's decision needs to know, and opens no input that it need not."""

import dataclasses
import json
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from beam_jobs.definition import JobDefinition
from beam_jobs.launch.reruns import table_changes
from beam_jobs.launch.reruns.decision import RerunState, SeenInputs
from beam_jobs.launch.reruns.provenance import Code
from beam_jobs.launch.reruns.table_changes import TableChanges
from beam_jobs.output import input_lists
from beam_jobs.output.folder import OutputFolder, describe_wrong_files
from beam_jobs.output.input_lists import InputFile
from schemas.file_tables import FileTables
from shardmill.format.manifest import MANIFEST_NAME, Manifest
from transforms.decode.decoder import Plan
from transforms.io import links, storage, watching
from transforms.io.packed import archives, known_members
from transforms.io.packed.known_members import Member
from transforms.io.sources import Source
from transforms.io.units import Unit


def gather(
    job: JobDefinition, plan: Plan, folder: OutputFolder, previous: Manifest | None
) -> RerunState:
    roles = (
        ("part", plan.parts) if plan.parts else ("data", plan.sources),
        ("side", plan.side_files),
        ("table", plan.tables),
    )
    tables = plan.schema.tables
    sources = {source.path: source for _, own in roles for source in own}
    found = list({s.path: _as_found(s, role, tables) for role, own in roles for s in own}.values())
    evidence = RerunState(Code.of(type(job)), found)
    if previous and not job.force:
        indexes = {shard.index.path for shard in previous.shards if shard.index}
        wrong = folder.wrong_files(previous)
        evidence.lost_indexes = [name for name in wrong if name in indexes]
        others = [name for name in wrong if name not in indexes]
        evidence.damage = [*previous.faults(), *describe_wrong_files(others)]
    if previous and not job.force and not evidence.damage:
        evidence.held = input_lists.read_files(previous)
        if "contents" not in previous.json:
            _complete_format_1(previous, evidence)
    holdings = SeenInputs(evidence.held, sources)
    touched = [file for file in found if not holdings.untouched(file)]
    if previous and job.append and touched and evidence.held:
        _digest_old_files(job, previous, evidence, touched)
        holdings = SeenInputs(evidence.held, sources)
        evidence.unpacked = list(_as_if_unpacked(previous, evidence, touched))
    known = [*evidence.held, *evidence.unpacked]
    sizes = {(name, file.size) for file in known for name in file.file_names if file.digest}
    wanted = [
        sources[file.path]
        for file in touched
        if file.role != "data" or any((name, file.size) in sizes for name in file.file_names)
    ]
    digests = dict(zip((source.path for source in wanted), _digests(wanted), strict=True))
    for index, file in enumerate(found):
        same = holdings.untouched(file)
        found[index] = dataclasses.replace(
            file, digest=same.digest if same else digests.get(file.path)
        )
    if previous and job.append and tables:
        evidence.tables = _table_changes(previous, evidence, tables)
    return evidence


def _table_changes(previous: Manifest, evidence: RerunState, tables: FileTables) -> TableChanges:
    holdings = SeenInputs([*evidence.unpacked, *evidence.held], {f.path for f in evidence.found})
    found, taken = {}, set()
    for file in (file for file in evidence.found if file.role == "data"):
        if known := holdings.same_as(file) or (file.is_archive and holdings.at(file.path)):
            if known.first_path not in found or known.first_path == file.path:
                found[known.first_path] = file
        elif not file.is_archive:
            taken.update(tables.rows_of(file.path, file.name))
    members = (member for _, member in _members(previous, evidence))
    return table_changes.compare(tables, evidence.held, members, found, taken)


def member_keys(previous: Manifest, evidence: RerunState) -> Iterator[str]:
    """What `KnownMembers` goes by."""
    origins = {file.path: file.first_path for file in evidence.held}
    for file in evidence.held:
        for name in file.file_names if file.digest else ():
            yield known_members.content_key(name, file.folder, str(file.digest), file.records != 0)
        if file.role == "data" and not file.digest and file.records != 0:
            yield known_members.undigested_key(
                posixpath.basename(file.path), file.folder, file.size
            )
    for _, member in _members(previous, evidence):
        if (member.archive, member.name) in evidence.tables.members_to_retry:
            continue
        *_, folder, name = f"{archives.stem_of(member.archive)}/{member.name}".split("/")
        yield known_members.content_key(name, folder, member.digest, member.records != 0)
        if member.records != 0:
            yield known_members.place_key(origins.get(member.archive, member.archive), member.name)


def _as_found(source: Source, role: str, tables: FileTables | None) -> InputFile:
    is_loose = role == "data" and not source.is_archive
    is_link = source.known_by and links.is_link(source.path)
    return InputFile(
        source.path,
        source.name,
        source.size,
        source.modified,
        role,
        lineage=source.lineage if role == "data" else (),
        target=os.path.basename(os.path.realpath(source.path)) if is_link else None,
        is_archive=source.is_archive,
        table_values=tables.meaning(source.path, source.name)
        if tables and is_loose
        else (None, None),
    )


def _digests(sources: Sequence[Source]) -> list[str | None]:
    with ThreadPoolExecutor(8) as pool:
        return list(
            pool.map(lambda s: watching.digest_of(s) if s.known_by == "content" else None, sources)
        )


def _members(previous: Manifest, evidence: RerunState) -> Iterator[tuple[int, Member]]:
    yield from input_lists.read_members(previous)
    yield from ((0, member) for member in evidence.old_members)


def _as_if_unpacked(
    previous: Manifest, evidence: RerunState, touched: Iterable[InputFile]
) -> Iterator[InputFile]:
    """The members that have the name of one of these files, where unpacking would put them."""
    names = {name for file in touched if not file.is_archive for name in file.file_names}
    for run, member in _members(previous, evidence) if names else ():
        if posixpath.basename(member.name) in names:
            beside = posixpath.dirname(member.archive)
            for folder in (beside, f"{beside}/{archives.stem_of(member.archive)}"):
                yield InputFile(
                    f"{folder}/{member.name}",
                    member.name,
                    member.size,
                    modified=0,
                    role="copy",
                    digest=member.digest,
                    records=member.records,
                    origin=member.archive,
                    run=run,
                )


def _complete_format_1(previous: Manifest, evidence: RerunState) -> None:
    """Adds what format 1 did not list, as far as it can be told without reading any input."""
    rejected = _rejected_whole(previous)
    evidence.held = [
        dataclasses.replace(
            file,
            records=0 if (file.path, None) in rejected else None,
            is_archive=file.role == "data" and archives.has_archive_name(file.name),
        )
        for file in evidence.held
    ]
    # A job's tables were not tracked. One that is older than the data set is taken for its own.
    written = storage.entry(previous.locate(MANIFEST_NAME))
    names = {name for file in evidence.held for name in file.file_names}
    if written and previous.json.get("job_code"):
        evidence.held += [
            file
            for file in evidence.found
            if file.role == "side"
            and not file.file_names & names
            and file.modified <= written.modified
        ]


def _rejected_whole(previous: Manifest) -> set[tuple[str, str | None]]:
    """The files and members of which nothing went in. A built-in job gives those no position."""
    if previous.json.get("job_code") or not previous["rejected"]["path"]:
        return set()
    with storage.open_read(previous.locate(previous["rejected"]["path"])) as file:
        rejects = map(json.loads, file)
        return {(r["file"], r["member"]) for r in rejects if not r["position"] and not r["record"]}


def _digest_old_files(
    job: JobDefinition, previous: Manifest, evidence: RerunState, touched: Sequence[InputFile]
) -> None:
    """Reads the inputs that have no digest, are still as they were, and may be among `touched`."""
    names = {name for file in touched for name in file.file_names}
    sizes = {file.size for file in touched}
    has_archive = any(file.is_archive for file in touched)
    holdings = SeenInputs(evidence.held, {file.path for file in evidence.found})
    places = {known.path: file for file in evidence.found if (known := holdings.same_as(file))}
    digests = {}
    for old in evidence.held:
        if old.digest or old.lineage is not None or old.role == "copy":
            continue
        if not (has_archive or old.is_archive or old.file_names & names or old.size in sizes):
            continue
        is_there = watching.is_unchanged(old.path, old.size, old.modified)
        place = old if is_there else places.get(old.path)
        if place is None or not storage.exists(place.path):
            continue
        source = Source(place.name, place.path, place.size, place.modified, known_by="content")
        digests[old.path] = watching.digest_of(source)
        if old.is_archive:
            rejected = _rejected_whole(previous)
            evidence.old_members += [
                Member(
                    old.path,
                    m.name,
                    m.size,
                    str(m.digest),
                    0 if (old.path, m.name) in rejected else None,
                )
                for part in archives.archive_units(Unit("", "", 0, [source]), job.takes)
                for m in part.sources
            ]
    data = (
        old
        for old in evidence.held
        if old.role == "data" and not old.is_archive and old.records != 0
    )
    evidence.old_files = [
        *((digest, old.path) for old in data if (digest := digests.get(old.path))),
        *((m.digest, f"{m.archive}: {m.name}") for m in evidence.old_members if m.records != 0),
    ]
    evidence.held = [
        dataclasses.replace(file, digest=file.digest or digests.get(file.first_path))
        for file in evidence.held
    ]
