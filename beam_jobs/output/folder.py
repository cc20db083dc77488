"""The output folder: whose it is, the commit of a new data set, and clearing up after any run.

Only files that a manifest or the journal names are deleted, so a user's own are safe. Where the
manifest is lost, the names that only a job gives stand in for it.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_jobs.output import locking
from beam_jobs.output.manifest_swap import ChangedError, ManifestSwap, replace
from beam_jobs.output.reporting import LOGGED, Reporter
from schemas.errors import REBUILD_CAUTION, JobError, UsageError, first_few
from shardmill.errors import ManifestError, NewerFormatError
from shardmill.format import file_names
from shardmill.format.manifest import MANIFEST_NAME, STAGING_NAME, Manifest, parse_manifest
from shardmill.locations import is_url, join
from transforms.io import storage
from transforms.io.listing import is_hidden
from transforms.staging import checksums
from transforms.staging.folder import UNITS

_JOURNAL = "journal.json"


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    path: str

    @property
    def staging(self) -> str:
        return join(self.path, STAGING_NAME)

    def check_is_ours(self) -> None:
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
        try:
            return parse_manifest(self.path, storage.read(join(self.path, MANIFEST_NAME)))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ManifestError as error:
            raise UsageError(f"{error}\nThe folder is left as it is.") from error

    def previous(self, force: bool) -> Manifest | None:
        """The data set that a run finds. With `force`, one without a sound manifest is none."""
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
        """What a listing shows: files that are missing or have the wrong size."""
        return describe_wrong_files(self.wrong_files(manifest))

    def wrong_files(self, manifest: Manifest) -> list[str]:
        sizes = self._sizes()
        return [name for name, size in manifest.files().items() if sizes.get(name) != size]

    def open_staging(self, unit_ids: Iterable[str], reporter: Reporter = LOGGED) -> None:
        """Marks the folder as ours, and drops what earlier runs staged except these units."""
        note = b"A shardmill job works here. If none is running, this folder may be deleted.\n"
        storage.write(join(self.staging, "README"), note)
        kept = ("README", *(f"{UNITS}/{unit_id}" for unit_id in unit_ids))
        size = len(kept[-1])
        wanted = set(kept)
        names = (found.path[len(self.staging) + 1 :] for found in storage.walk(self.staging))
        stale = [name for name in names if name[:size] not in wanted]
        storage.delete_all(self.staging, stale, reporter.deleted)

    def commit(self, data: bytes, staged: Mapping[str, str], previous: Manifest | None) -> Manifest:
        """Moves `staged` (final name -> staged path) into place, then replaces the manifest by
        `data`, if that is still `previous`. It may be called again after failing at any point.
        """
        manifest = parse_manifest(self.path, data)
        folders = {*manifest.splits, *manifest.parts}
        old = _owned(previous) if previous else self._unlisted(folders)
        journal = checksums.sealed(json.dumps({"new": list(staged), "old": old}).encode())
        storage.write(join(self.staging, _JOURNAL), journal, durable=True)

        sizes = manifest.files()

        def place(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):  # an earlier try has moved it
                if is_url(self.path):  # the original goes with staging, in a batch
                    storage.copy_object(staged[name], join(self.path, name), sizes.get(name))
                else:
                    storage.flush(staged[name])
                    storage.move(staged[name], join(self.path, name))

        storage.each(place, staged, self.path)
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
        """After a commit, which stands whatever fails here."""
        with self.tidying(reporter):
            storage.flush(self.path)
            # Nothing old is deleted unless the new manifest reads back, and is still the last.
            if self._sound(storage.read(join(self.path, MANIFEST_NAME))) == manifest.json:
                self.repair(manifest, reporter)
                self.clear_staging(reporter)

    @contextlib.contextmanager
    def tidying(self, reporter: Reporter) -> Iterator[None]:
        """Makes an error of the disk or the store a notice."""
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
        """Finishes or undoes a commit, whichever the manifest calls for. Safe at any time."""
        if manifest:
            self._copy_transform(manifest["transform"])
        journal = self._journal()
        stale = {*journal["new"]}
        if manifest:
            stale = (stale | {*journal["old"]}) - {*_owned(manifest)}
        names = sorted(name for name in stale if ".." not in name.split("/"))
        storage.delete_all(self.path, names, reporter.deleted)
        self._remove_empty_folders(names)
        storage.delete(join(self.staging, _JOURNAL))

    def clear_staging(self, reporter: Reporter = LOGGED) -> None:
        storage.delete_tree(self.staging, reporter.deleted)

    def _copy_transform(self, transform: Mapping[str, Any]) -> None:
        for name, entry in transform["files"].items():
            copy = join(self.path, name)
            found = _content(copy)
            if found is None or file_entry(found) != entry:
                original = _content(join(self.path, transform["path"], name))
                if original is not None:
                    replace(copy, original, self.staging)

    def _sound(self, data: bytes | None) -> dict[str, Any] | None:
        """The content of a manifest, unless it is missing or damaged."""
        try:
            manifest = parse_manifest(self.path, data or b"")
        except NewerFormatError:
            raise ChangedError(self.path) from None
        except ManifestError:
            return None
        return None if any(manifest.faults()) else manifest.json

    def _sizes(self) -> dict[str, int]:
        """Of the files that are not hidden, by relative name."""
        found = (
            (f.path[len(self.path) + 1 :], f.size) for f in storage.walk(self.path, _is_system)
        )
        return {name: size for name, size in found if not is_hidden(name)}

    def _unlisted(self, splits: Collection[str] = ()) -> list[str]:
        """Without a manifest to go by: the files that are named as ours are. Shards count only in
        the folders of `splits`, since a user may keep copies of some in others.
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
        """The `new` and the `old` files of a commit that has begun. A damaged one deletes none."""
        path = join(self.staging, _JOURNAL)
        try:
            data = storage.read(path)
            if data.startswith(b"["):  # as format 1 has it
                return {"new": json.loads(data), "old": []}
            return dict(json.loads(checksums.unsealed(data, path)))
        except (FileNotFoundError, ValueError, checksums.DamagedStagingError):
            return {"new": [], "old": []}

    def _remove_empty_folders(self, names: Iterable[str]) -> None:
        for name in () if is_url(self.path) else names:
            with contextlib.suppress(OSError):
                while name := posixpath.dirname(name):
                    with contextlib.suppress(FileNotFoundError):
                        os.rmdir(join(self.path, name))


def describe_wrong_files(names: Sequence[str]) -> list[str]:
    return [f"files are missing or have the wrong size: {first_few(names)}"] if names else []


def file_entry(data: bytes) -> dict[str, Any]:
    return {"num_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def transform_files(manifest: Manifest) -> dict[str, bytes]:
    """The transform that the manifest names, checked against it."""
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
    """The data set's files, and the copies of its transform."""
    return [*manifest.files(), *manifest["transform"]["files"]]


def _is_system(path: str) -> bool:
    return is_hidden(name := posixpath.basename(path)) or name == "lost+found"


# Changing a published data set without a job.


@contextlib.contextmanager
def editing(folder: OutputFolder) -> Iterator[tuple[Manifest, locking.Lease | None]]:
    """Holds the lock, and gives the manifest as it is under it. That must be sound."""
    if not folder.manifest():
        raise UsageError(f"{folder.path} has no {MANIFEST_NAME}.")
    with locking.locked(folder.path) as lease:
        manifest = folder.manifest()
        assert manifest
        if fault := next(manifest.faults(), None):
            raise JobError(fault)
        yield manifest, lease
