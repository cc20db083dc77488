"""Which of a data set's inputs a file is, if any. No I/O."""

import dataclasses
import json
import posixpath
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

from beam_jobs.definition import JobDefinition
from beam_jobs.launch.reruns.provenance import Code
from beam_jobs.launch.reruns.table_changes import TableChanges
from beam_jobs.output.input_lists import InputFile
from schemas.dataset import Schema
from schemas.errors import REBUILD_CAUTION, JobError, UsageError, counted, first_few
from schemas.options import declared, flag, split_and_path
from shardmill.format.manifest import Manifest
from shardmill.locations import is_url
from transforms.decode.decoder import Plan
from transforms.io.packed.known_members import Member, changed_input, content_key, look_alike
from transforms.io.sources import Source


class SeenInputs:
    """`present` has the paths of this run's input."""

    def __init__(self, files: Iterable[InputFile], present: Collection[str]) -> None:
        self._by_path: dict[str, InputFile] = {}
        self._by_content: dict[str, InputFile] = {}
        self._undigested: dict[tuple[str, int], list[InputFile]] = {}
        for file in files:
            self._by_path[file.path] = file
            for name in file.file_names:
                if file.digest:
                    key = content_key(name, file.folder, file.digest, file.records != 0)
                    self._by_content.setdefault(key, file)
                elif file.path not in present:
                    self._undigested.setdefault((name, file.size), []).append(file)

    def at(self, path: str) -> InputFile | None:
        """What was last seen there."""
        return self._by_path.get(path)

    def untouched(self, file: InputFile) -> InputFile | None:
        """The entry that has this file's path, size and time, which saves reading it."""
        known = self.at(file.path)
        return (
            known if known and (known.size, known.modified) == (file.size, file.modified) else None
        )

    def same_as(self, file: InputFile) -> InputFile | None:
        if known := self.untouched(file):
            return known
        for name in sorted(file.file_names) if file.digest else ():
            for gave_records in (True, False):
                key = content_key(name, file.folder, str(file.digest), gave_records)
                if key in self._by_content:
                    return self._by_content[key]
        here = self.at(file.path)
        alike = [here] if here and not here.digest and here.size == file.size else []
        return next((k for k in (*alike, *self.look_alikes(file)) if _is_same_time(k, file)), None)

    def look_alikes(self, file: InputFile) -> list[InputFile]:
        """Entries without a digest that have left the input, and have this file's name and size."""
        return [
            known
            for name in sorted(file.file_names)
            for known in self._undigested.get((name, file.size), ())
            if f"/{known.name}".endswith(f"/{file.name}")
            or f"/{file.name}".endswith(f"/{known.name}")
        ]


def _is_same_time(known: InputFile, file: InputFile) -> bool:
    gap = abs(known.modified - file.modified)
    if known.lineage is None and is_url(file.path) and known.path == file.path:
        # Format 1 has an object's time as if it were local time, in a zone that is not known.
        return gap < 15 * 3600 and abs(gap - 900 * round(gap / 900)) < 1
    return gap == 0 or (gap < 2 and file.modified % 1 == 0)  # tar and ZIP round times


# What a run does, given the data set that is there, the plan and the options. No I/O.


# An appended series of shards may be cut and guarded in its own way.
_FREE_ON_APPEND = ("shard_size", "num_shards", "max_bad_records")


@dataclasses.dataclass
class RerunState:
    """
    Attributes:
        found: The plan's files, with a digest wherever it could make a difference.
        held: The files that the data set has seen.
        unpacked: Its members that a found file may be.
        old_members: Members that it holds and does not list yet.
        old_files: The digest and name of each input that it holds and has no fingerprint of yet.
        young: The paths that `--min-age` leaves for the next run.
        tables: How today's tables differ in what they say of the files that it has seen.
        damage: What is wrong with its own files.
        lost_indexes: Its index files that are missing or cut, which need no input to mend.
    """

    code: Code
    found: list[InputFile]
    held: list[InputFile] = dataclasses.field(default_factory=list)
    unpacked: list[InputFile] = dataclasses.field(default_factory=list)
    old_members: list[Member] = dataclasses.field(default_factory=list)
    old_files: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    young: Sequence[str] = ()
    tables: TableChanges = dataclasses.field(default_factory=TableChanges)
    damage: Sequence[str] = ()
    lost_indexes: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Decision:
    """
    Attributes:
        action: `relist` changes no record, and notes where the known files now are.
        sources: What to decode.
        inputs: The files that the data set has seen afterwards.
    """

    action: Literal["keep", "relist", "write", "append"]
    sources: Sequence[Source]
    schema: Schema
    inputs: list[InputFile]
    notices: Sequence[str] = ()


def decide(
    previous: Manifest | None, plan: Plan, job: JobDefinition, evidence: RerunState
) -> Decision:
    """Raises `JobError` where the run is refused."""
    everything = Decision("write", plan.sources, plan.schema, evidence.found)
    if not plan.sources and evidence.young:
        return Decision("keep", (), plan.schema, evidence.held)
    if previous is None or job.force:
        return everything
    present = {file.path for file in evidence.found}
    holdings = SeenInputs([*evidence.unpacked, *evidence.held], present)
    if job.append:
        _check_indexes(previous, evidence)
        _check_may_append(previous, job, evidence)
        schema = _appended_schema(plan.schema, previous, job.later_features)
        run = len(previous.runs)
        new = [dataclasses.replace(file, run=run) for file in _new_files(evidence, holdings)]
        return _adding(new, plan, schema, evidence, holdings)
    changes = list(evidence.damage) or _changes(previous, job, evidence, holdings)
    if not changes:
        _check_indexes(previous, evidence)
        return _adding([], dataclasses.replace(plan, sources=()), plan.schema, evidence, holdings)
    if not job.overwrite:
        raise UsageError(
            f"{job.output} holds a data set that is not what this run would write:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Pass --append to add new input files to it, or --overwrite to replace it. "
            + REBUILD_CAUTION
        )
    return dataclasses.replace(everything, notices=list(_dropped_inputs(evidence, holdings)))


def _check_indexes(previous: Manifest, evidence: RerunState) -> None:
    if evidence.lost_indexes and not evidence.damage:
        raise JobError(
            f"{previous.folder}: index files are missing or have the wrong size: "
            f"{first_few(evidence.lost_indexes)}. No record is lost. Run `shardmill index "
            f"{shlex.quote(previous.folder)}`, which needs no input, and then this command again."
        )


def _dropped_inputs(evidence: RerunState, holdings: SeenInputs) -> Iterator[str]:
    """Gives a notice if a rebuild leaves out files whose records the data set holds."""
    kept = {file.path for file in evidence.found}
    kept |= {known.first_path for file in evidence.found if (known := holdings.same_as(file))}
    held = (old for old in evidence.held if old.role == "data" and old.records != 0)
    if gone := [old.path for old in held if old.path not in kept]:
        yield (
            f"the rebuild drops the records of {counted(len(gone), 'file')} that --input no longer "
            f"has: {first_few(gone, limit=3)}"
        )


def _changes(
    previous: Manifest, job: JobDefinition, evidence: RerunState, holdings: SeenInputs
) -> list[str]:
    if job.name != previous["job"]:
        return [f"it was made by the job {previous['job']}"]
    changes = ["the job's code changed"] if evidence.code.differs_from(previous) else []
    changes += _option_changes(previous, job)
    for kind, paths in _file_changes(evidence, holdings).items():
        if paths:
            changes.append(f"{counted(len(paths), f'{kind} input')}: {first_few(paths)}")
    return changes


def _file_changes(evidence: RerunState, holdings: SeenInputs) -> dict[str, list[str]]:
    """Each file must pair off with one that went in: the same content, in the same folders."""
    unpaired: dict[str, list[InputFile]] = {}
    # Format 1 lists a stand-in for the sources that are cut from parts.
    ignored = ("copy", "data") if any(file.role == "part" for file in evidence.found) else ("copy",)
    for old in (old for old in evidence.held if old.role not in ignored):
        unpaired.setdefault(f"{old.digest or old.path}/{old.name}", []).append(old)
    changes: dict[str, list[str]] = {"new": [], "changed": [], "renamed": []}
    accounted = set(evidence.young)
    for file in evidence.found:
        known = holdings.same_as(file)
        alike = unpaired.get(f"{known.digest or known.first_path}/{file.name}", []) if known else []
        if pair := next((old for old in alike if _means_the_same(old, file)), None):
            alike.remove(pair)
            continue
        accounted.add(file.path)
        if not holdings.at(file.path):
            changes["new"].append(file.path)
        else:
            changes["renamed" if known else "changed"].append(file.path)
    left = (old.path for alike in unpaired.values() for old in alike)
    return changes | {"missing": [path for path in left if path not in accounted]}


def _means_the_same(old: InputFile, file: InputFile) -> bool:
    if old.lineage is None:
        return old.path == file.path or old.role == "side"
    return old.lineage == file.lineage


def _check_may_append(previous: Manifest, job: JobDefinition, evidence: RerunState) -> None:
    if evidence.damage:
        raise JobError(
            f"{job.output}: {evidence.damage[0]}. Rebuild the data set with --overwrite. "
            + REBUILD_CAUTION
        )
    if job.name != previous["job"]:
        raise UsageError(f"{previous.folder} was made by the job {previous['job']}.")
    if evidence.code.differs_from(previous):
        raise UsageError(
            f"the job's code changed since it wrote {previous.folder}, so --append would mix old "
            "and new values. Put the old code back, or rebuild the data set with --overwrite. "
            + REBUILD_CAUTION
        )
    if gone := _gone_from_folders(previous, job, evidence):
        raise JobError(
            f"{first_few(gone)} is gone, and bears on the records that are already written. "
            "Rebuild the data set with --overwrite. " + REBUILD_CAUTION
        )
    if names := evidence.tables.contradicted:
        raise JobError(
            f"{first_few(names)}: the tables or lists say something else than when it went into the "
            "data set. Put the row back, or rebuild the data set with --overwrite. "
            + REBUILD_CAUTION
        )
    # Each night may have tables of its own.
    free = [
        name for name in _table_options(job) if getattr(job, name) and previous["options"].get(name)
    ]
    if changes := _option_changes(previous, job, (*_FREE_ON_APPEND, *free)):
        raise UsageError(
            f"--append needs the data set's own options, but {'; '.join(changes)}. "
            "Pass the same ones, or rebuild it with --overwrite. " + REBUILD_CAUTION
        )


def _gone_from_folders(previous: Manifest, job: JobDefinition, evidence: RerunState) -> list[str]:
    """Of the files in a folder that an option names."""
    given = (previous["options"].get(name) or () for name in job.path_options())
    folders = tuple(
        f"{p}/" for paths in given for p in ([paths] if isinstance(paths, str) else paths)
    )
    names = {file.name for file in evidence.found if file.role == "side"}
    old = (file for file in evidence.held if file.role == "side" and file.path.startswith(folders))
    return [file.path for file in old if file.name not in names]


def _new_files(evidence: RerunState, holdings: SeenInputs) -> list[InputFile]:
    new, changed = [], []
    for file in evidence.found:
        known, before = holdings.same_as(file), holdings.at(file.path)
        if known:
            if known.first_path in evidence.tables.to_retry:
                new.append(
                    dataclasses.replace(file, origin=known.first_path if file.is_archive else None)
                )
        elif file.role == "table":
            new.append(file)
        elif before and file.is_archive and before.digest:  # its members are told apart one by one
            new.append(dataclasses.replace(file, origin=before.first_path))
        elif before and before.records != 0:
            changed.append(file.path)
        elif file.role == "side":
            raise JobError(
                f"{file.path} is new, and bears on the records that are already written. "
                "Rebuild the data set with --overwrite. " + REBUILD_CAUTION
            )
        elif twins := [old.path for old in holdings.look_alikes(file) if old.records != 0]:
            raise look_alike(file.path, twins[0])
        else:
            new.append(file)
    if changed:
        raise changed_input(first_few(changed))
    return new


def _adding(
    new: list[InputFile], plan: Plan, schema: Schema, evidence: RerunState, holdings: SeenInputs
) -> Decision:
    """The data set stays, and gains the files that are new and the new places of the others."""
    paths = {file.path for file in new}
    copies = [
        dataclasses.replace(
            file,
            role="copy",
            digest=known.digest,
            records=known.records,
            origin=known.first_path,
            run=known.run,
        )
        for file in evidence.found
        if file.path not in paths
        and not holdings.untouched(file)
        and (known := holdings.same_as(file))
    ]
    places = paths | {file.path for file in copies}
    kept = [
        old
        for old in evidence.held
        if not (
            old.path in places
            if old.role == "copy"
            else old.path in paths and (old.records == 0 or old.role == "table")
        )
    ]
    notices = []
    if moved := [f"{c.path} (as {c.origin})" for c in copies if not holdings.at(c.path)]:
        notices.append(f"{counted(len(moved), 'file')} went in before: {first_few(moved, limit=3)}")
    inputs = [*kept, *copies, *new]
    sources = [source for source in plan.sources if source.path in paths or plan.parts]
    if not sources:
        return Decision("relist" if copies or new else "keep", (), schema, inputs, notices)
    return Decision("append", sources, schema, inputs, notices)


def _appended_schema(schema: Schema, previous: Manifest, later: Sequence[str]) -> Schema:
    """The schema with the data set's class order, less the `later` features that it lacks.

    Raises if the features are not the same then.
    """
    groups = Schema.from_json(previous["schema"]).groups
    schema = schema.without({*later} - {name for group in groups.values() for name in group})
    for pattern, theirs in groups.items():
        ours = schema.groups.get(pattern, {})
        if unlike := sorted(n for n in {*ours, *theirs} if ours.get(n) != theirs.get(n)):
            raise JobError(f"the new input differs from {previous.folder} in {', '.join(unlike)}.")
    return dataclasses.replace(schema, classes=previous["classes"])


def _option_changes(
    previous: Manifest, job: JobDefinition, ignored: Iterable[str] = ()
) -> list[str]:
    # An option that the data set does not know came later, and was as its default is.
    defaults = {f.name: f.default for f in dataclasses.fields(job) if declared(f).is_added}
    before, paths = json.loads(json.dumps(defaults)) | previous["options"], job.path_options()

    tables = _table_options(job)

    def differs(name: str, value: Any) -> bool:
        if (
            (name in paths or name in tables) and value and before.get(name)
        ):  # the files are compared, wherever they lie
            return _file_names(before[name]) != _file_names(value)
        return bool(before.get(name, value) != value)

    return [
        f"{flag(name)} was {_shown(before[name])} and is now {_shown(value)}"
        for name, value in job.recorded_options().items()
        if name not in ignored and differs(name, value)
    ]


def _table_options(job: JobDefinition) -> list[str]:
    return [field.name for field in dataclasses.fields(job) if declared(field).is_table]


def _file_names(paths: str | list[str]) -> list[str]:
    parts = map(split_and_path, [paths] if isinstance(paths, str) else paths)
    return [f"{split}={posixpath.basename(path)}" for split, path in parts]


def _shown(value: Any) -> str:
    if value in (None, []):
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
