"""The output folder: whose it is, the commit of a new data set, and clearing up after any run.

Only files that a manifest or the journal names are ever deleted, so a user's own are safe.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from schemas.errors import JobError, UsageError, some
from shardmill.errors import ManifestError
from shardmill.format.manifest import MANIFEST_NAME, STAGING_NAME, Manifest, parse_manifest
from shardmill.locations import is_url, join
from transforms.io import storage
from transforms.io.listing import is_hidden


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    path: str

    @property
    def staging(self) -> str:
        return join(self.path, STAGING_NAME)

    def check_is_ours(self) -> None:
        if storage.entry(self.path):
            raise UsageError(f"--output {self.path} is a file, not a folder.")
        marked = storage.exists(join(self.staging, "README"))
        if marked or self.manifest():
            return
        names = (found.path[len(self.path) + 1 :] for found in storage.walk(self.path, _is_system))
        if foreign := next((name for name in names if not is_hidden(name)), None):
            raise UsageError(
                f"{self.path} is not a shardmill output and has other content, such as {foreign}. "
                "It is never cleared, not even with --overwrite. Choose a new or empty folder."
            )

    def manifest(self) -> Manifest | None:
        path = join(self.path, MANIFEST_NAME)
        try:
            return parse_manifest(self.path, storage.read(path)) if storage.exists(path) else None
        except ManifestError as error:
            raise UsageError(f"{error}\nThe folder is left as it is. Choose another one.") from None

    def damage(self, manifest: Manifest) -> list[str]:
        """What a listing shows: files that are missing or have the wrong size."""
        sizes = {found.path: found.size for found in storage.walk(self.path, _is_system)}
        wrong = [n for n, size in manifest.files().items() if sizes.get(manifest.locate(n)) != size]
        return [f"files are missing or have the wrong size: {some(wrong)}"] if wrong else []

    def open_staging(self, unit_ids: Iterable[str]) -> None:
        """Marks the folder as ours, and drops what earlier runs staged except these units."""
        note = b"A shardmill job works here. If none is running, this folder may be deleted.\n"
        storage.write(join(self.staging, "README"), note)
        kept = ("README", *(f"units/{unit_id}" for unit_id in unit_ids))
        size = len(kept[-1])
        wanted = set(kept)
        paths = (found.path for found in storage.walk(self.staging))
        stale = [path for path in paths if path[len(self.staging) + 1 :][:size] not in wanted]
        storage.each(storage.delete, stale, self.path)

    def commit(self, content: Mapping[str, Any], staged: Mapping[str, str]) -> Manifest:
        """Moves `staged` (final name -> staged path) into place, then replaces the manifest."""
        data = json.dumps(content, indent=1, allow_nan=False).encode()
        manifest = parse_manifest(self.path, data)
        previous = self.manifest()
        journal = [*staged, *(_owned(previous) if previous else ())]
        storage.write(
            join(self.staging, "journal.json"), json.dumps(journal).encode(), durable=True
        )

        def place(name: str) -> None:
            storage.flush(staged[name])
            storage.move(staged[name], join(self.path, name))

        storage.each(place, staged, self.path)
        if faults := self.damage(manifest):
            raise JobError(f"{self.path}: {faults[0]}. The manifest was not replaced.")
        for folder in {posixpath.dirname(name) for name in staged}:
            storage.flush(join(self.path, folder))
        self._replace(MANIFEST_NAME, data)
        storage.flush(self.path)
        return manifest

    def repair(self, manifest: Manifest | None) -> None:
        """Finishes or undoes a commit, whichever the manifest calls for. Safe at any time."""
        journal = join(self.staging, "journal.json")
        if storage.exists(journal):
            stale = set(storage.read_json(journal)) - set(_owned(manifest) if manifest else ())
            stale = {name for name in stale if ".." not in name.split("/")}
            storage.each(lambda name: storage.delete(join(self.path, name)), stale, self.path)
            self._remove_empty_folders(stale)
            storage.delete(journal)
        transform = manifest["transform"] if manifest else {"files": {}}
        for name, entry in transform["files"].items():
            copy, original = join(self.path, name), join(self.path, transform["path"], name)
            is_sound = storage.exists(copy) and file_entry(storage.read(copy)) == entry
            if not is_sound and storage.exists(original):
                self._replace(name, storage.read(original))

    def clear_staging(self) -> None:
        storage.delete_tree(self.staging)

    def _replace(self, name: str, data: bytes) -> None:
        """By way of staging, so that a kill leaves nothing half-written beside the data set."""
        waiting = join(self.staging, "replacement")
        storage.write(waiting, data, durable=True)
        storage.move(waiting, join(self.path, name))

    def _remove_empty_folders(self, names: Iterable[str]) -> None:
        for name in () if is_url(self.path) else names:
            with contextlib.suppress(OSError):
                while name := posixpath.dirname(name):
                    with contextlib.suppress(FileNotFoundError):
                        os.rmdir(join(self.path, name))


def file_entry(data: bytes) -> dict[str, Any]:
    return {"num_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def transform_files(manifest: Manifest) -> dict[str, bytes]:
    """The transform that the manifest names, checked against it."""
    files = {}
    for name, entry in manifest["transform"]["files"].items():
        path = manifest.locate(f"{manifest['transform']['path']}/{name}")
        files[name] = storage.read(path)
        if file_entry(files[name]) != entry:
            raise JobError(f"{path} is damaged: it does not match the manifest.")
    return files


def _owned(manifest: Manifest) -> list[str]:
    """The data set's files, and the copies of its transform."""
    return [*manifest.files(), *manifest["transform"]["files"]]


def _is_system(path: str) -> bool:
    return is_hidden(name := posixpath.basename(path)) or name == "lost+found"
