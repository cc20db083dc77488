"""Decides what a run does about the data set that is already there. Nothing here does any I/O.

    decision = decide(previous_manifest, plan, settings, gather_state(...))

A file is the same as an earlier one if it has the same name and content, wherever it lies now.
"""

import dataclasses
import functools
import posixpath
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

from beam_jobs.launch.settings import Settings
from beam_jobs.output.input_lists import InputFile
from schemas.dataset import Schema
from schemas.errors import REBUILD_CAUTION, JobError, UsageError, counted, first_few
from schemas.options import flag, split_and_path
from shardmill.commands.runs import is_emptied
from shardmill.format.manifest import Manifest
from transforms.decode.decoder import Plan
from transforms.io.packed.known_members import Member, changed_input, content_key, look_alike
from transforms.io.sources import Source

# An append writes a series of shards of its own, so these options may differ from the data set's.
_FREE_ON_APPEND = ("shard_size", "num_shards", "max_bad_records")
_REBUILD = f"rebuild the data set with --overwrite. {REBUILD_CAUTION}"
_MUST_REBUILD = f"Rebuild the data set with --overwrite. {REBUILD_CAUTION}"


@dataclasses.dataclass
class TableChanges:
    """How today's tables and lists differ in what they say of files that the data set has seen.

    Attributes:
        contradicted: The files and members whose records went in under a different row.
        files_to_retry: The first paths of files that gave no record, and have another row now.
        members_to_retry: The same for members, each as its archive's path and its own name.
    """

    contradicted: list[str] = dataclasses.field(default_factory=list)
    files_to_retry: set[str] = dataclasses.field(default_factory=set)
    members_to_retry: set[tuple[str, str]] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class RerunState:
    """Everything that had to be read from disk for the decision.

    Attributes:
        found: The files of today's plan, with a digest wherever that could make a difference.
        seen: The files that the data set has seen.
        listed: The rows of the data set's published list of files, as they were read.
        archive_matches: Members of archives in the data set that may equal one of today's loose
            files. Each is entered at the path where unpacking would put it.
        late_members: Members that went in before members were listed, and were identified today.
        late_digests: The digest and the name of each input that went in before inputs had digests,
            and was read again today.
        young_paths: The files that `--min-age` leaves for the next run.
        table_changes: How the tables differ from those of earlier runs.
        damage: What is wrong with the data set's own files, apart from its indexes.
        lost_indexes: Its index files that are missing or cut. They can be mended without input.
    """

    found: list[InputFile]
    seen: Iterable[InputFile] = ()
    listed: Sequence[InputFile] = ()
    archive_matches: list[InputFile] = dataclasses.field(default_factory=list)
    late_members: list[Member] = dataclasses.field(default_factory=list)
    late_digests: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    young_paths: Sequence[str] = ()
    table_changes: TableChanges = dataclasses.field(default_factory=TableChanges)
    damage: Sequence[str] = ()
    lost_indexes: Sequence[str] = ()

    def seen_inputs(self) -> "SeenInputs":
        """Returns the seen files and the archive matches, ready for looking today's files up."""
        return SeenInputs([*self.archive_matches, *self.seen], self.found)


@dataclasses.dataclass(frozen=True)
class Decision:
    """What a run does.

    Attributes:
        action: `write` makes the data set anew, and `append` adds records to it. `relist` changes
            no record, and only notes where known files are now. `keep` changes nothing.
        sources: What to decode.
        inputs: All files that the data set will have seen afterwards.
    """

    action: Literal["keep", "relist", "write", "append"]
    sources: Sequence[Source]
    schema: Schema
    inputs: Iterable[InputFile]
    notices: Sequence[str] = ()


class SeenInputs:
    """Finds which of a data set's earlier inputs a file is, if it is any of them.

    Args:
        files: The earlier inputs.
        found: Today's input.
    """

    def __init__(self, files: Iterable[InputFile], found: Iterable[InputFile]) -> None:
        self._files, self._found = list(files), found
        self._by_path = {file.path: file for file in self._files}

    @functools.cached_property
    def touched(self) -> list[InputFile]:
        """Those of today's files that are new, or that have another size or time than before."""
        return [file for file in self._found if not self.untouched(file)]

    # Most reruns find each file untouched or new, and need neither of the next two tables.

    @functools.cached_property
    def _by_content(self) -> dict[str, InputFile]:
        wanted = {file.digest for file in self.touched}
        by_content: dict[str, InputFile] = {}
        for file in self._files:
            if file.digest and file.digest in wanted:
                for name in file.file_names:
                    key = content_key(name, file.folder, file.digest, file.records != 0)
                    by_content.setdefault(key, file)
        return by_content

    @functools.cached_property
    def _gone_without_digest(self) -> dict[tuple[str, int], list[InputFile]]:
        gone_paths = {file.path for file in self._files if not file.digest}
        gone_paths.difference_update(file.path for file in self._found)
        gone: dict[tuple[str, int], list[InputFile]] = {}
        for file in self._files:
            if not file.digest and file.path in gone_paths:
                for name in file.file_names:
                    gone.setdefault((name, file.size), []).append(file)
        return gone

    def at(self, path: str) -> InputFile | None:
        """Returns the input that was last seen at this path."""
        return self._by_path.get(path)

    def untouched(self, file: InputFile) -> InputFile | None:
        """Returns the input with this file's path, size and time. That saves reading the file."""
        known = self._by_path.get(file.path)
        if known and known.size == file.size and known.modified == file.modified:
            return known
        return None

    def same_as(self, file: InputFile) -> InputFile | None:
        """Returns the input that one of today's files is: by digest, or by name, size and time."""
        if known := self.untouched(file):
            return known
        if file.digest:
            for name in sorted(file.file_names):
                for gave_records in (True, False):
                    key = content_key(name, file.folder, file.digest, gave_records)
                    if key in self._by_content:
                        return self._by_content[key]
        candidates = self.look_alikes(file)
        here = self.at(file.path)
        if here and not here.digest and here.size == file.size:
            candidates.insert(0, here)
        return next((known for known in candidates if known.has_same_time_as(file)), None)

    def look_alikes(self, file: InputFile) -> list[InputFile]:
        """Returns the inputs without a digest that are gone, and had this file's name and size."""
        return [
            known
            for name in sorted(file.file_names)
            for known in self._gone_without_digest.get((name, file.size), ())
            if f"/{known.name}".endswith(f"/{file.name}")
            or f"/{file.name}".endswith(f"/{known.name}")
        ]


def decide(
    previous: Manifest | None, plan: Plan, settings: Settings, state: RerunState
) -> Decision:
    """Returns what to do, given the data set that is in the output folder.

    Raises:
        JobError: The run is refused. The message says why, and what to do instead.
    """
    write_everything = Decision("write", plan.sources, plan.schema, state.found)
    if not plan.sources and state.young_paths:
        return Decision("keep", (), plan.schema, state.seen)
    if previous is None or settings.force:
        return write_everything
    seen = state.seen_inputs()

    if settings.append:
        _check_indexes(previous, state)
        _check_may_append(previous, settings, state)
        schema = _schema_for_append(plan.schema, previous, settings.later_features)
        run_number, emptied = len(previous.runs), _emptied_runs(previous)
        found = _new_files(state, seen, emptied)
        new = [dataclasses.replace(file, run=run_number) for file in found]
        _check_new_side_files(new, plan)
        return _keep_and_add(new, plan, schema, state, seen, emptied)

    changes = list(state.damage) or _changes(previous, settings, state, seen)
    if not changes:
        _check_indexes(previous, state)
        return _keep_and_add([], dataclasses.replace(plan, sources=()), plan.schema, state, seen)
    if not settings.overwrite:
        raise UsageError(
            f"{settings.output} holds a data set that is not what this run would write:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Pass --append to add new input files to it, or --overwrite to replace it. "
            + REBUILD_CAUTION
        )
    notices = list(_dropped_inputs(previous, state, seen))
    return dataclasses.replace(write_everything, notices=notices)


def _emptied_runs(previous: Manifest) -> set[int]:
    """Returns the runs, counted from 0, from which `remove` has taken all records."""
    return {number for number, run in enumerate(previous.runs) if is_emptied(run)}


def _check_indexes(previous: Manifest, state: RerunState) -> None:
    if state.lost_indexes and not state.damage:
        raise JobError(
            f"{previous.folder}: index files are missing or have the wrong size: "
            f"{first_few(state.lost_indexes)}. No record is lost. Run `shardmill index "
            f"{shlex.quote(previous.folder)}`, which needs no input, and then this command again."
        )


# A plain rerun, and --overwrite


def _changes(
    previous: Manifest, settings: Settings, state: RerunState, seen: SeenInputs
) -> list[str]:
    """Returns a line for each way in which this run would write another data set."""
    if settings.job_name != previous["job"]:
        return [f"it was made by the job {previous['job']}"]
    changes = ["the job's code changed"] if settings.code.differ_from(previous) else []
    changes += _option_changes(previous, settings)
    for kind, paths in _file_changes(state, seen).items():
        if paths:
            changes.append(f"{counted(len(paths), f'{kind} input')}: {first_few(paths)}")
    return changes


def _file_changes(state: RerunState, seen: SeenInputs) -> dict[str, list[str]]:
    """Pairs each of today's files with an earlier input of the same content in the same folders.

    Returns:
        The paths that find no partner, as `new`, `changed`, `renamed` and `missing`.
    """
    # The files that are just as they were are paired first, which takes the least memory.
    as_before, others = set(), []
    for file in state.found:
        old = seen.untouched(file)
        if old and old.role != "copy" and old.name == file.name and old.has_same_folders_as(file):
            as_before.add(file.path)
        else:
            others.append(file)
    unpaired: dict[str, list[InputFile]] = {}
    for old in state.seen:
        if old.role != "copy" and not (old.path in as_before and seen.at(old.path) is old):
            unpaired.setdefault(f"{old.digest or old.path}/{old.name}", []).append(old)
    changes: dict[str, list[str]] = {"new": [], "changed": [], "renamed": []}
    accounted_for = set(state.young_paths)
    for file in others:
        known, partners = seen.same_as(file), []
        if known:
            partners = unpaired.get(f"{known.digest or known.first_path}/{file.name}", [])
        if partner := next((old for old in partners if old.has_same_folders_as(file)), None):
            partners.remove(partner)
            continue
        accounted_for.add(file.path)
        if not seen.at(file.path):
            changes["new"].append(file.path)
        else:
            changes["renamed" if known else "changed"].append(file.path)
    left_over = [old.path for partners in unpaired.values() for old in partners]
    return changes | {"missing": [path for path in left_over if path not in accounted_for]}


def _dropped_inputs(previous: Manifest, state: RerunState, seen: SeenInputs) -> Iterator[str]:
    """Gives a notice if a rebuild leaves out files whose records the data set holds."""
    kept = {file.path for file in state.found}
    kept |= {known.first_path for file in state.found if (known := seen.same_as(file))}
    emptied = _emptied_runs(previous)
    with_records = (old for old in state.seen if old.role == "data" and old.records != 0)
    if gone := [
        old.path for old in with_records if old.path not in kept and old.run not in emptied
    ]:
        yield (
            f"the rebuild drops the records of {counted(len(gone), 'file')} that --input no longer "
            f"has: {first_few(gone, limit=3)}"
        )


# --append


def _check_may_append(previous: Manifest, settings: Settings, state: RerunState) -> None:
    if state.damage:
        raise JobError(f"{settings.output}: {state.damage[0]}. {_MUST_REBUILD}")
    if settings.job_name != previous["job"]:
        raise UsageError(f"{previous.folder} was made by the job {previous['job']}.")
    if settings.code.differ_from(previous):
        raise UsageError(
            f"the job's code changed since it wrote {previous.folder}, so --append would mix old "
            f"and new values. Put the old code back, or {_REBUILD}"
        )
    if gone := _side_files_gone_from_folders(previous, settings, state):
        raise JobError(
            f"{first_few(gone)} is gone, and bears on the records that are already written. "
            + _MUST_REBUILD
        )
    if names := state.table_changes.contradicted:
        raise JobError(
            f"{first_few(names)}: the tables or lists say something else than when it went into "
            f"the data set. Put the row back, or {_REBUILD}"
        )
    # Each night may bring tables of its own, as long as the data set was made with tables too.
    tables = [
        name
        for name in settings.table_options
        if settings.recorded_options.get(name) and previous["options"].get(name)
    ]
    if changes := _option_changes(previous, settings, ignored=(*_FREE_ON_APPEND, *tables)):
        raise UsageError(
            f"--append needs the data set's own options, but {'; '.join(changes)}. "
            f"Pass the same ones, or rebuild it with --overwrite. {REBUILD_CAUTION}"
        )


def _side_files_gone_from_folders(
    previous: Manifest, settings: Settings, state: RerunState
) -> list[str]:
    """Returns the files that have left a folder which an option names."""
    folders: list[str] = []
    for name in settings.path_options:
        folders += [f"{path}/" for path in _as_list(previous["options"].get(name) or [])]
    names_today = {file.name for file in state.found if file.role == "side"}
    return [
        old.path
        for old in state.seen
        if old.role == "side"
        and old.path.startswith(tuple(folders))
        and old.name not in names_today
    ]


def _new_files(state: RerunState, seen: SeenInputs, emptied: Collection[int]) -> list[InputFile]:
    """Returns the files to read. Raises `JobError` if one contradicts the written records."""
    new, changed = [], []
    # An untouched file is read again only if a change to the tables gives it another try.
    candidates = state.found if state.table_changes.files_to_retry else seen.touched
    for file in candidates:
        known, earlier_here = seen.same_as(file), seen.at(file.path)
        if known:
            if known.first_path in state.table_changes.files_to_retry:
                origin = known.first_path if file.is_archive else None
                new.append(dataclasses.replace(file, origin=origin))
        elif file.role == "table":
            new.append(file)
        elif earlier_here and file.is_archive and earlier_here.digest:
            # An archive may grow. Its members are compared one by one while it is read.
            new.append(dataclasses.replace(file, origin=earlier_here.first_path))
        elif earlier_here and _is_loose_data(file) and earlier_here.run in emptied:
            new.append(file)  # It was edited, but none of its earlier records are left.
        elif earlier_here and earlier_here.records != 0:
            changed.append(file.path)
        elif file.role == "side":
            new.append(file)
        elif twins := [old.path for old in seen.look_alikes(file) if old.records != 0]:
            raise look_alike(file.path, twins[0])
        else:
            new.append(file)
    if changed:
        raise changed_input(first_few(changed))
    return new


def _is_loose_data(file: InputFile) -> bool:
    """Tells whether a file is a data file, and neither an archive nor a side file or a table.

    All records of such a file came in one run. An archive may grow, and so belong to several runs.
    """
    return file.role == "data" and not file.is_archive


def _check_new_side_files(new: Sequence[InputFile], plan: Plan) -> None:
    """Refuses a new side file, unless it belongs to new sources and to no others."""
    if not any(file.role == "side" for file in new):
        return
    new_paths = {file.path for file in new}
    of_new: set[str] = set()
    of_old: set[str] = set()
    for source in plan.sources:
        (of_new if source.path in new_paths else of_old).update(source.side_paths)
    for file in new:
        if file.role == "side" and (file.path in of_old or file.path not in of_new):
            raise JobError(
                f"{file.path} is new, and bears on the records that are already written. "
                + _MUST_REBUILD
            )


def _keep_and_add(
    new: list[InputFile],
    plan: Plan,
    schema: Schema,
    state: RerunState,
    seen: SeenInputs,
    emptied: Collection[int] = (),
) -> Decision:
    """The data set stays. It gains the `new` files, and notes where known files have moved to.

    Args:
        emptied: The runs that have no records left, so that a new file may replace one of theirs.
    """
    new_paths, copies = {file.path for file in new}, []
    for file in seen.touched:
        if file.path not in new_paths and (known := seen.same_as(file)):
            copies.append(
                dataclasses.replace(
                    file,
                    role="copy",
                    digest=known.digest,
                    records=known.records,
                    origin=known.first_path,
                    run=known.run,
                )
            )
    relisted_paths = new_paths | {file.path for file in copies}

    def is_superseded(old: InputFile) -> bool:
        if old.role == "copy":
            return old.path in relisted_paths
        if old.path not in new_paths:
            return False
        was_removed = _is_loose_data(old) and old.run in emptied
        return old.records == 0 or old.role == "table" or was_removed

    inputs = [*(old for old in state.seen if not is_superseded(old)), *copies, *new]
    notices = []
    side_files = {source.path for source in plan.side_files}
    renamed = [copy for copy in copies if copy.path not in side_files and not seen.at(copy.path)]
    if moved := [f"{copy.path} (as {copy.origin})" for copy in renamed]:
        notices.append(f"{counted(len(moved), 'file')} went in before: {first_few(moved, limit=3)}")
    sources = [source for source in plan.sources if source.path in new_paths or plan.parts]
    if not sources:
        return Decision("relist" if copies or new else "keep", (), schema, inputs, notices)
    return Decision("append", sources, schema, inputs, notices)


def _schema_for_append(schema: Schema, previous: Manifest, later_features: Sequence[str]) -> Schema:
    """Returns the schema with the data set's classes, and without later features that it lacks.

    Raises:
        JobError: The features still differ from the data set's.
    """
    old_groups = Schema.from_json(previous["schema"]).groups
    old_names = {name for group in old_groups.values() for name in group}
    schema = schema.without({*later_features} - old_names)
    for pattern, old in old_groups.items():
        new = schema.groups.get(pattern, {})
        if unlike := sorted(name for name in {*new, *old} if new.get(name) != old.get(name)):
            raise JobError(f"the new input differs from {previous.folder} in {', '.join(unlike)}.")
    return dataclasses.replace(schema, classes=previous["classes"])


# Options


def _option_changes(
    previous: Manifest, settings: Settings, ignored: Collection[str] = ()
) -> list[str]:
    """Returns a phrase for each option that has another value than the data set recorded."""
    before, changes = {**settings.added_defaults, **previous["options"]}, []
    for name, now in settings.recorded_options.items():
        was = before.get(name, now)
        names_files = name in settings.path_options or name in settings.table_options
        if names_files and now and was:  # the files' content is compared, wherever they lie now
            differs = _file_names(was) != _file_names(now)
        else:
            differs = was != now
        if differs and name not in ignored:
            changes.append(f"{flag(name)} was {_as_typed(was)} and is now {_as_typed(now)}")
    return changes


def _as_list(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


def _file_names(paths: str | list[str]) -> list[tuple[str | None, str]]:
    pairs = map(split_and_path, _as_list(paths))
    return [(split, posixpath.basename(path)) for split, path in pairs]


def _as_typed(value: Any) -> str:
    if value in (None, []):
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
