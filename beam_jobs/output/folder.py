"""The output folder: whose it is, the commit of a new data set, and clearing up after any run.

Only files that a manifest or the journal names are deleted, so a user's own are safe. Where the
manifest is lost, the names that only a job gives stand in for it.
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
from shardmill.errors import ManifestError, NewerFormatError
from shardmill.format import file_names
from shardmill.format.manifest import MANIFEST_NAME, STAGING_NAME, Manifest, parse_manifest
from shardmill.storage import join
from transforms.io.listing import is_hidden
from transforms.staging.folder import (
    UNITS,
    DamagedStagingError,
    append_checksum,
    strip_checksum,
)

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

    def commit(self, data: bytes, staged: Mapping[str, str], previous: Manifest | None) -> Manifest:
        """Moves `staged` (final name -> staged path) into place, then replaces the manifest by
        `data`, if that is still `previous`. It may be called again after failing at any point.
        """
        manifest = parse_manifest(self.path, data)
        folders = {*manifest.splits, *manifest.parts}
        old = _owned(previous) if previous else self._unlisted(folders)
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
        storage.remove_empty_folders(self.path, names)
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
                    storage.replace(copy, original, self.staging)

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
            return dict(json.loads(strip_checksum(data, path)))
        except (FileNotFoundError, ValueError, DamagedStagingError):
            return {"new": [], "old": []}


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
