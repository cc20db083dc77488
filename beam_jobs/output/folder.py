"""The output folder: checks that it is ours, commits a new data set, and clears up after any run.

A commit first writes a journal of the new and the old files. It then moves the new files into
place, and replaces the manifest. From the journal, any later run can finish or undo the commit.

Only files that a manifest or the journal names are deleted, so a user's own files are safe. If the
manifest is lost, our files are recognized by their names, which only a job gives.
"""

import contextlib
import dataclasses
import hashlib
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_jobs.output import locking
from beam_jobs.output.manifest_swap import ChangedError, ManifestSwap
from beam_jobs.output.reporting import LOGGED, Reporter
from schemas.errors import REBUILD_CAUTION, JobError, UsageError, first_few
from shardmill import storage
from shardmill.errors import ManifestError, NewerFormatError, VersionError
from shardmill.format import example_schema, file_names, upgrades, versions
from shardmill.format.manifest import MANIFEST_NAME, STAGING_NAME, Manifest, parse_manifest
from shardmill.storage import join
from transforms.io.listing import is_hidden
from transforms.staging.folder import (
    UNITS,
    DamagedStagingError,
    Staging,
    append_checksum,
    strip_checksum,
)

_JOURNAL = "journal.json"


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    """The folder or URL that `--output` names."""

    path: str

    @property
    def staging(self) -> str:
        return join(self.path, STAGING_NAME)

    def check_is_ours(self) -> None:
        """Raises `UsageError` unless the folder is new, empty or a shardmill output."""
        if storage.entry(self.path):
            raise UsageError(f"--output {self.path} is a file, not a folder.")
        if storage.exists(join(self.staging, "README")):
            return
        names = self._sizes()
        if any(map(file_names.TRANSFORM_FILE.fullmatch, names)) or self.manifest():
            return
        if foreign := next(iter(names), None):
            raise UsageError(
                f"{self.path} is not a shardmill output and has other content, such as {foreign}. "
                "It is never cleared, not even with --overwrite. Choose a new or empty folder."
            )

    def manifest(self) -> Manifest | None:
        """Returns the manifest, or None if there is none. An unreadable one is a `UsageError`."""
        try:
            return parse_manifest(self.path, storage.read(join(self.path, MANIFEST_NAME)))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ManifestError as error:
            raise UsageError(f"{error}\nThe folder is left as it is.") from error

    def previous(self, force: bool) -> Manifest | None:
        """Returns the data set that a run finds in the folder, or None if there is none.

        With `force`, a data set whose manifest is lost or damaged counts as none. Without it,
        such a data set is a `UsageError`.
        """
        try:
            manifest = self.manifest()
        except UsageError as error:
            if isinstance(error.__cause__, NewerFormatError):
                raise
            if force:
                return None
            advice = f"Pass --force to rebuild the data set. {REBUILD_CAUTION}"
            raise UsageError(f"{error} {advice}") from None
        if force:
            return None if manifest and any(manifest.faults()) else manifest
        if not manifest and (lost := sorted({*self._unlisted()} - {*self._journal()["new"]})):
            raise UsageError(
                f"{self.path} has a data set's files, such as {lost[0]}, and no {MANIFEST_NAME}. "
                f"Put that back, or pass --force to rebuild the data set. {REBUILD_CAUTION}"
            )
        return manifest

    def damage(self, manifest: Manifest) -> list[str]:
        """Returns a message if some of the data set's files are missing or have the wrong size."""
        return describe_wrong_files(self.wrong_files(manifest))

    def wrong_files(self, manifest: Manifest) -> list[str]:
        """Returns the names of the data set's files that are missing or have the wrong size."""
        sizes = self._sizes()
        return [name for name, size in manifest.files().items() if sizes.get(name) != size]

    def open_staging(
        self, kept_units: Iterable[str] = (), reporter: Reporter = LOGGED, own_attempt: str = ""
    ) -> None:
        """Marks the folder as ours, and deletes what earlier runs have left in staging.

        Args:
            kept_units: The ids of the units whose staged files stay, to be reused.
            own_attempt: The id of this run, whose subfolder stays.
        """
        note = b"A shardmill job works here. If none is running, this folder may be deleted.\n"
        storage.write(join(self.staging, "README"), note)
        kept, stale = set(kept_units), []
        for name in storage.files_under(self.staging):
            top, _, rest = name.partition("/")
            unit_id = re.split("[-.]", rest)[0] if top == UNITS else None
            if top not in ("README", own_attempt) and unit_id not in kept:
                stale.append(name)
        storage.delete_all(self.staging, stale, reporter.deleted)

    def next_version(
        self,
        content: Mapping[str, Any],
        staged: dict[str, str],
        previous: Manifest | None,
        action: str,
        purge: bool = False,
        restored: int | None = None,
    ) -> bytes:
        """Numbers a commit, decides which earlier versions stay, and returns the new manifest.

        If the manifest `previous` must be kept as a file, that file is staged and added to
        `staged`. `commit_edit` describes the arguments.
        """
        current = upgrades.upgraded({"format_version": upgrades.FORMAT_VERSION, **content})
        earlier = previous.current if previous else None
        replaced: dict[str, Any] | None = None
        if (
            previous
            and not purge
            and versions.keep_versions(earlier, content) > 1
            and not versions.is_worked_out_after(previous.history[-1], action, len(current["runs"]))
            and not self.wrong_files(previous)
        ):
            data = json.dumps(previous.json, indent=1).encode()
            folders = sorted({*previous.splits, *previous.parts})
            replaced = {"version": previous.version, "folders": folders, **file_entry(data)}
            name = f"version-{previous.version}-{replaced['sha256'][:8]}.json"
            replaced["path"], staged[name] = name, join(self.staging, name)
            storage.write(staged[name], data)
        current["keep_versions"] = content.get("keep_versions")
        current |= versions.next_history(earlier, current, action, replaced, purge)
        if restored:
            current["history"][-1]["restored"] = restored
        return upgrades.serialize(current)

    def commit(self, data: bytes, staged: Mapping[str, str], previous: Manifest | None) -> Manifest:
        """Moves the staged files into place, and then replaces the manifest.

        It may be called again after it has failed at any point.

        Args:
            data: The new manifest.
            staged: The staged path of each new file, by its final name.
            previous: The manifest to replace. If the folder has another by now, the commit fails.
        """
        manifest = parse_manifest(self.path, data)
        folders = {*manifest.splits, *manifest.parts}
        old = _owned(previous) if previous else self._unlisted(folders)
        if previous and (lost := _folders_of_unreadable_versions(previous, manifest)):
            old += self._unlisted(lost)
        journal = append_checksum(json.dumps({"new": list(staged), "old": old}).encode())
        storage.replace(join(self.staging, _JOURNAL), journal, self.staging)

        sizes = manifest.files()

        def place(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # an earlier try has moved it
                storage.put_in_place(staged[name], join(self.path, name), sizes.get(name))

        storage.map_in_parallel(place, staged, self.path)
        if faults := self.damage(manifest):
            raise JobError(f"{self.path}: {faults[0]}. The manifest was not replaced.")
        for folder in {posixpath.dirname(name) for name in staged}:
            storage.flush(join(self.path, folder))
        swap = ManifestSwap(self.path, self.staging)
        if swap.before != data:
            if self._sound(swap.before) != (previous and previous.json):
                raise ChangedError(self.path)
            swap.to(data)
        return manifest

    def tidy(self, manifest: Manifest, reporter: Reporter) -> None:
        """Deletes the replaced files and staging after a commit. A failure is only a notice."""
        with self.tidying(reporter):
            storage.flush(self.path)
            # Nothing old is deleted unless the new manifest reads back, and is still the last.
            if self._sound(storage.read(join(self.path, MANIFEST_NAME))) == manifest.json:
                self.repair(manifest, reporter)
                self.clear_staging(reporter)

    @contextlib.contextmanager
    def tidying(self, reporter: Reporter) -> Iterator[None]:
        """Reports an error of the disk or the store inside the block as a notice."""
        try:
            yield
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error
            reporter.notice(
                f"the data set is published, but clearing up failed ({cause}). Old files may be "
                "left, and the copy of the transform beside the manifest may be the old one. "
                "The next run puts that right."
            )

    def repair(self, manifest: Manifest | None, reporter: Reporter = LOGGED) -> None:
        """Deletes the files of an interrupted commit that `manifest` does not list.

        That finishes the commit if the manifest was replaced, and undoes the commit otherwise.
        """
        if manifest:
            self._copy_transform(manifest)
        journal = self._journal()
        stale = {*journal["new"]}
        if manifest and (stale or journal["old"]):
            stale = (stale | {*journal["old"]}) - {*_owned(manifest)}
        names = sorted(name for name in stale if ".." not in name.split("/"))
        storage.delete_all(self.path, names, reporter.deleted)
        storage.remove_empty_folders(self.path, names)
        storage.delete(join(self.staging, _JOURNAL))

    def clear_staging(self, reporter: Reporter = LOGGED) -> None:
        storage.delete_tree(self.staging, reporter.deleted)

    def _copy_transform(self, manifest: Manifest) -> None:
        """Keeps a copy of the transform beside the manifest, where tf.Transform looks for it.

        The copy's schema describes the records in the shards, so that other tools can parse them.
        """
        transform, schemas = manifest["transform"], example_schema.schema_files(manifest)
        for name, entry in transform["files"].items():
            copy = join(self.path, name)
            found = _content(copy)
            if name in schemas:
                if found != schemas[name]:
                    storage.replace(copy, schemas[name], self.staging)
            elif found is None or file_entry(found) != entry:
                original = _content(join(self.path, transform["path"], name))
                if original is not None:
                    storage.replace(copy, original, self.staging)

    def _sound(self, data: bytes | None) -> dict[str, Any] | None:
        """Returns the content of a manifest, or None if it is missing or damaged."""
        try:
            manifest = parse_manifest(self.path, data or b"")
        except NewerFormatError:
            raise ChangedError(self.path) from None
        except ManifestError:
            return None
        return None if any(manifest.faults()) else manifest.json

    def _sizes(self) -> dict[str, int]:
        """Returns the size of each file that is not hidden, by its name inside the folder."""
        found = (
            (f.path[len(self.path) + 1 :], f.size) for f in storage.walk(self.path, _is_system)
        )
        return {name: size for name, size in found if not is_hidden(name)}

    def _unlisted(self, splits: Collection[str] = ()) -> list[str]:
        """Returns the files that have names like ours, for when there is no manifest to list them.

        Shards count only in the folders of `splits`, since a user may keep copies in other folders.
        """
        return [
            name
            for name in self._sizes()
            if file_names.TRANSFORM_FILE.fullmatch(name)
            or file_names.LIST.fullmatch(name)
            or ((shard := file_names.SHARD.fullmatch(name)) and shard["split"] in splits)
            or (bool(splits) and file_names.INDEX.fullmatch(name))
        ]

    def _journal(self) -> dict[str, list[str]]:
        """Returns the `new` and the `old` files of a commit that has begun.

        A missing or damaged journal lists no files, so that nothing is deleted because of it.
        """
        path = join(self.staging, _JOURNAL)
        try:
            data = storage.read(path)
            if data.startswith(b"["):  # release 0.1.0 listed only the new files
                return {"new": json.loads(data), "old": []}
            return dict(json.loads(strip_checksum(data, path)))
        except (FileNotFoundError, ValueError, DamagedStagingError):
            return {"new": [], "old": []}


def describe_wrong_files(names: Sequence[str]) -> list[str]:
    return [f"files are missing or have the wrong size: {first_few(names)}"] if names else []


def file_entry(data: bytes) -> dict[str, Any]:
    """Returns the size and the checksum that the manifest records for a file."""
    return {"num_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def transform_files(manifest: Manifest) -> dict[str, bytes]:
    """Returns the files of the data set's transform, after checking them against the manifest."""
    if fault := next(manifest.faults(), None):
        raise JobError(fault)
    files = {}
    for name, entry in manifest["transform"]["files"].items():
        path = manifest.locate(f"{manifest['transform']['path']}/{name}")
        files[name] = storage.read(path)
        if file_entry(files[name]) != entry:
            raise JobError(f"{path} is damaged: it does not match the manifest.")
    return files


def _content(path: str) -> bytes | None:
    try:
        return storage.read(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _owned(manifest: Manifest) -> list[str]:
    """Returns the names of the data set's files, its kept versions' and its transform's copy."""
    return [*manifest.files(), *manifest.kept_files(), *manifest["transform"]["files"]]


def _folders_of_unreadable_versions(previous: Manifest, manifest: Manifest) -> set[str]:
    """Returns the shards' folders of each version that a commit drops but cannot read."""
    folders, still_kept = set(), versions.kept_manifests(manifest.current)
    for file in versions.kept_manifests(previous.current):
        try:
            if file not in still_kept:
                previous.kept(file)
        except VersionError:
            folders.update(file["folders"])
    return folders


def _is_system(path: str) -> bool:
    return is_hidden(name := posixpath.basename(path)) or name == "lost+found"


def commit_edit(
    folder: OutputFolder,
    content: Mapping[str, Any],
    staged: Mapping[str, str],
    previous: Manifest,
    lease: locking.Lease | None,
    action: str,
    purge: bool = False,
    restored: int | None = None,
) -> Manifest:
    """Commits a command's change as the next version, clears up, and returns the new manifest.

    Args:
        content: The new manifest, which is `previous.current` with the command's changes.
        staged: The staged path of each new file, by its final name.
        previous: The manifest that `editing` has yielded.
        lease: The lease that `editing` has yielded.
        action: The name of the command, which `shardmill versions` shows.
        purge: Whether to delete all earlier versions, however many the data set keeps.
        restored: The version whose content the commit brings back, if it is a restore.
    """
    if lease:
        lease.check()
    files = dict(staged)
    content = {**content, "run_id": Staging(folder.staging).attempt}
    data = folder.next_version(content, files, previous, action, purge, restored)
    manifest = folder.commit(data, files, previous)
    folder.tidy(manifest, LOGGED)
    return manifest


@contextlib.contextmanager
def editing(folder: OutputFolder) -> Iterator[tuple[Manifest, locking.Lease | None]]:
    """Locks a published data set for a command that changes it, such as `rollback`.

    Yields the manifest as it is under the lock, and the lease if the lock is one.
    """
    if not folder.manifest():
        raise UsageError(f"{folder.path} has no {MANIFEST_NAME}.")
    with locking.locked(folder.path) as lease:
        manifest = folder.manifest()
        assert manifest
        if fault := next(manifest.faults(), None):
            raise JobError(fault)
        yield manifest, lease
