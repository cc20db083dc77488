"""Reads what a rerun's decision needs to know, and opens no input file that it does not have to."""

import dataclasses
import operator
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence

from beam_jobs.launch.reruns import old_inputs
from beam_jobs.launch.reruns.decision import Decision, RerunState, SeenInputs, TableChanges
from beam_jobs.launch.settings import Settings
from beam_jobs.output import input_lists
from beam_jobs.output.folder import OutputFolder, describe_wrong_files
from beam_jobs.output.input_lists import FileList, InputFile, InputFiles
from schemas.file_tables import FileTables
from shardmill import storage
from shardmill.format.manifest import Manifest
from transforms.decode.decoder import Plan
from transforms.io import watching
from transforms.io.packed import archives, known_members
from transforms.io.packed.known_members import Member
from transforms.io.sources import Source, SourceList, is_link, unpacked_path

_DIGEST_THREADS = 8


def gather_state(
    settings: Settings,
    plan: Plan,
    folder: OutputFolder,
    previous: Manifest | None,
    takes: Callable[[Source], bool],
    young_paths: Sequence[str],
) -> RerunState:
    """Compares today's input with the data set `previous`, and returns what `decide` takes.

    Args:
        takes: The job's test of whether a member of an archive is input.
        young_paths: The files that `--min-age` has taken out of the plan.
    """
    found = {
        source.path: _input_file(source, role, plan.schema.tables)
        for role, source in _with_roles(plan)
    }
    state = RerunState(list(found.values()), young_paths=young_paths)

    if previous and not settings.force:
        _note_damage(previous, folder, state)
        if not state.damage:
            state.seen = old_inputs.completed(_read_seen(previous, state, found), previous, state)
    del found  # a table of a million files is worth freeing before the next one is made
    touched = _carry_digests_over(state)
    if previous and settings.append and touched and state.seen:
        old_inputs.take_missing_digests(previous, state, touched, takes)
        state.archive_matches = list(_archive_matches(previous, state, touched))
    _add_digests(state, touched, plan)
    if previous and settings.append and plan.schema.tables:
        state.table_changes = _table_changes(previous, state, plan.schema.tables)
    return state


def in_little_memory(
    previous: Manifest | None, plan: Plan, state: RerunState, decision: Decision
) -> tuple[Plan, RerunState, Decision]:
    """Returns what a run still needs after its decision, with the long lists compressed.

    The launcher holds these while the pipeline runs, and local workers inherit its memory. The
    plan's `sources` and the state's `found` are left empty, since the decision replaces them.
    """

    def compressed(files: Iterable[InputFile]) -> FileList:
        files, listed = list(files), state.listed
        starts_as_listed = len(files) >= len(listed) and all(map(operator.is_, files, listed))
        # Parts are read again by every run, which brings their earlier rows up to date.
        if previous and listed and starts_as_listed and not plan.parts:
            return FileList(input_lists.list_path(previous), InputFiles(files[len(listed) :]))
        return FileList.of(files)

    sources, inputs = SourceList(decision.sources), compressed(decision.inputs)
    return (
        dataclasses.replace(plan, sources=()),
        dataclasses.replace(state, found=[], seen=compressed(state.seen), listed=()),
        dataclasses.replace(decision, sources=sources, inputs=inputs),
    )


def known_member_keys(previous: Manifest, state: RerunState) -> Iterator[str]:
    """Yields the keys by which `KnownMembers` recognizes a member that has already gone in."""
    for file in state.seen:
        if file.digest:
            for name in file.file_names:
                yield known_members.content_key(name, file.folder, file.digest, file.records != 0)
        elif file.role == "data" and file.records != 0:
            name = posixpath.basename(file.path)
            yield known_members.undigested_key(name, file.folder, file.size)
    first_paths = {file.path: file.first_path for file in state.seen if file.is_archive}
    for _, member in _members(previous, state):
        if (member.archive, member.name) in state.table_changes.members_to_retry:
            continue
        *_, folder, name = f"{archives.stem_of(member.archive)}/{member.name}".split("/")
        yield known_members.content_key(name, folder, member.digest, member.records != 0)
        if member.records != 0:
            archive = first_paths.get(member.archive, member.archive)
            yield known_members.place_key(archive, member.name)


def _with_roles(plan: Plan) -> Iterator[tuple[str, Source]]:
    by_role = {"part": plan.parts} if plan.parts else {"data": plan.sources}
    by_role |= {"side": plan.side_files, "table": plan.tables}
    return ((role, source) for role, sources in by_role.items() for source in sources)


def _read_seen(
    previous: Manifest, state: RerunState, found: dict[str, InputFile]
) -> list[InputFile]:
    """Returns the files that the data set has seen, and notes its list's rows in `state.listed`."""
    path, num_runs = input_lists.list_path(previous), len(previous.runs)
    if path is None:
        return input_lists.read_files(previous)
    listed = []
    for old in input_lists.read_list(path):
        file = found.get(old.path)
        if file and (file.name, file.modified) == (old.name, old.modified):
            # Holding the equal values only once halves the memory of the old entry.
            old.path, old.name, old.modified = file.path, file.name, file.modified
        listed.append(old)
    state.listed = listed
    return [old for old in listed if old.run < num_runs]


def _input_file(source: Source, role: str, tables: FileTables | None) -> InputFile:
    file = InputFile(
        source.path,
        source.name,
        source.size,
        source.modified,
        role,
        lineage=input_lists.shared(source.lineage) if role == "data" else (),
        is_archive=source.is_archive,
    )
    if source.known_by and is_link(source):
        file.target = posixpath.basename(storage.real_path(source.path))
    if tables and role == "data" and not source.is_archive:
        file.table_values = tables.meaning(source.path, source.name)
    return file


def _note_damage(previous: Manifest, folder: OutputFolder, state: RerunState) -> None:
    indexes = {shard.index.path for shard in previous.shards if shard.index}
    wrong = folder.wrong_files(previous)
    state.lost_indexes = [name for name in wrong if name in indexes]
    others = [name for name in wrong if name not in indexes]
    state.damage = [*previous.faults(), *describe_wrong_files(others)]


def _carry_digests_over(state: RerunState) -> list[InputFile]:
    """Gives each of today's untouched files its earlier digest, and returns the other files."""
    seen, touched = SeenInputs(state.seen, state.found), []
    for file in state.found:
        if known := seen.untouched(file):
            file.digest = known.digest
        else:
            touched.append(file)
    return touched


def _add_digests(state: RerunState, touched: Sequence[InputFile], plan: Plan) -> None:
    """Gives the new, changed and moved files their digests, as far as the decision needs them.

    A data file is read only if an earlier input has its name and size. Any other data file is new,
    and gets its digest while it is decoded.
    """
    sizes = {file.size for file in touched}
    earlier = [f for f in (*state.seen, *state.archive_matches) if f.digest and f.size in sizes]
    names = {name for file in touched for name in file.file_names} if earlier else set()
    names_and_sizes = {(name, file.size) for file in earlier for name in file.file_names & names}
    paths = {
        file.path
        for file in touched
        if file.role != "data" or any((n, file.size) in names_and_sizes for n in file.file_names)
    }
    if not paths:
        return
    sources = {source.path: source for _, source in _with_roles(plan) if source.path in paths}
    to_read = [source for source in sources.values() if source.known_by == "content"]
    with storage.InheritingThreadPool(_DIGEST_THREADS) as pool:
        digests = dict(zip((s.path for s in to_read), pool.map(watching.digest_of, to_read)))
    for file in touched:
        file.digest = digests.get(file.path)


def _members(previous: Manifest, state: RerunState) -> Iterator[tuple[int, Member]]:
    """Yields every archive member that the data set has seen, with the number of its run."""
    yield from input_lists.read_members(previous)
    for member in state.late_members:
        yield 0, member


def _archive_matches(
    previous: Manifest, state: RerunState, touched: Iterable[InputFile]
) -> Iterator[InputFile]:
    """Yields the members that share a name with a loose file, at the paths that unpacking gives."""
    names = {name for file in touched if not file.is_archive for name in file.file_names}
    if not names:
        return
    for run, member in _members(previous, state):
        if posixpath.basename(member.name) not in names:
            continue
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


def _table_changes(previous: Manifest, state: RerunState, tables: FileTables) -> TableChanges:
    """Compares what today's tables say of earlier inputs with what was said when those went in.

    It also marks the rows that are about earlier inputs, so that none is reported as being without
    a file.
    """
    seen, changes = state.seen_inputs(), TableChanges()
    still_present: dict[str, InputFile] = {}  # today's files, by the first path of the input
    rows_of_new_files: set[int] = set()
    for file in (file for file in state.found if file.role == "data"):
        if known := seen.same_as(file) or (file.is_archive and seen.at(file.path)):
            if known.first_path not in still_present or known.first_path == file.path:
                still_present[known.first_path] = file
        elif not file.is_archive:
            rows_of_new_files.update(tables.rows_of(file.path, file.name))

    def has_changed(path: str, name: str, before: Sequence[str | None], is_present: bool) -> bool:
        rows = tables.rows_of(path, name)
        if not is_present and rows_of_new_files.intersection(rows):
            return False  # the row is about a new file that has the name of one that is gone
        for index in rows:
            tables.rows[index].has_file = True
        (row, listed), (old_row, old_listed) = tables.meaning(path, name), before
        # A table need not keep the rows of earlier nights, but leaving a list changes the split.
        list_has_changed = listed != old_listed and (is_present or listed is not None)
        return row not in (None, old_row) or list_has_changed

    for old in (old for old in state.seen if old.role == "data" and not old.is_archive):
        file = still_present.get(old.path, old)
        if has_changed(file.path, file.name, old.table_values, old.path in still_present):
            if old.records == 0:
                changes.files_to_retry.add(old.path)
            else:
                changes.contradicted.append(file.path)

    first_paths = {old.path: old.first_path for old in state.seen if old.is_archive}
    latest = {
        (first_paths.get(member.archive, member.archive), member.name): member
        for _, member in _members(previous, state)
    }
    for (archive, name), member in latest.items():
        path = unpacked_path(member.archive, name)
        if has_changed(path, name, member.table_values, archive in still_present):
            if member.records == 0:
                changes.members_to_retry.add((member.archive, name))
                changes.files_to_retry.add(archive)
            else:
                changes.contradicted.append(f"{member.archive}: {name}")
    return changes
