"""Changing a published data set without a job."""

import contextlib
from collections.abc import Iterator

from beam_jobs.output import locking
from beam_jobs.output.folder import OutputFolder
from schemas.errors import JobError, UsageError
from shardmill.format.manifest import MANIFEST_NAME, Manifest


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
