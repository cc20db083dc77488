"""Checks that a Dask worker has the same code as the launcher, and sees the same files."""

import dataclasses
import functools
import hashlib
import sys
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from beam_jobs import own_packages
from beam_jobs.runners.versions import library_versions
from shardmill import storage
from shardmill.storage import retries
from transforms.io.sources import Source
from transforms.staging.folder import Staging

_SAMPLED_INPUTS = 16  # how many of the input files each worker checks


@functools.cache
def installed_versions() -> dict[str, str]:
    """Returns the versions of Python, shardmill and the libraries in this process, by name.

    A checkout's version number stays the same when its code changes, so shardmill's version is
    followed by a hash of its source files.
    """
    root, code = Path(own_packages.ROOT), hashlib.sha256()
    for package in own_packages.PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            code.update(path.read_text(encoding="utf-8").encode())
    versions = library_versions()
    versions["shardmill"] += f" (code {code.hexdigest()[:8]})"
    return versions | {"Python": "{}.{}".format(*sys.version_info)}


@dataclasses.dataclass
class SharedFiles:
    """The files that every worker must see just as the launcher sees them.

    Attributes:
        inputs: A sample of the input files, with their sizes and times.
        stagings: The staging folders, which the workers must be able to read and to write.
    """

    inputs: list[storage.Entry] = dataclasses.field(default_factory=list)
    stagings: list[Staging] = dataclasses.field(default_factory=list)

    def add_inputs(self, sources: Iterable[Source]) -> None:
        """Adds a sample of the sources' files to those that each worker checks."""
        files = {
            file.path: storage.Entry(
                storage.with_options(file.address, storage.options_of(file.address)),
                file.size,
                file.modified,
            )
            for source in sources
            for file in source.parts or [source]
            if file.known_by
        }
        self.inputs += _even_sample(list(files.values()))

    def add_staging(self, staging: Staging) -> None:
        self.stagings.append(staging)

    def write_markers(self) -> None:
        """Leaves a file in each staging folder for the workers to look for, when the run starts."""
        for staging in self.stagings:
            storage.touch(staging.path("workers/launcher"))

    def remove_markers(self) -> None:
        """Deletes the launcher's and the workers' markers, and the folders made only for them."""
        for staging in self.stagings:
            output, _, staging_name = staging.root.rpartition("/")
            storage.delete_tree(staging.path("workers"))
            storage.remove_empty_folders(output, [f"{staging_name}/{staging.attempt}/workers"])

    def refusal_reason(self) -> str | None:
        """Returns why this process cannot use the files, or None if it can. A worker calls it."""
        try:
            for file in self.inputs:
                if not storage.exists(file.path):
                    return f"it cannot see the input {file.path}"
                if not storage.is_unchanged(file):
                    return f"it sees another file than the launcher did at {file.path}"
                if file.size:
                    storage.read_range(file.path, 0, 1)
            for staging in self.stagings:
                if not storage.exists(staging.path("workers/launcher")):
                    return f"it cannot see the output {staging.root.rpartition('/')[0]}"
                storage.touch(staging.path(f"workers/{uuid.uuid4().hex}"))
        except retries.UnavailableError:
            raise  # this says nothing about the worker
        except Exception as error:
            if cause := storage.io_error_behind(error):
                return f"it cannot use the input or the output: {cause}"
            raise
        return None


def _even_sample(files: Sequence[storage.Entry]) -> list[storage.Entry]:
    """Returns up to `_SAMPLED_INPUTS` files, evenly spaced from the first to the last."""
    steps = min(len(files), _SAMPLED_INPUTS)
    return [files[step * (len(files) - 1) // max(steps - 1, 1)] for step in range(steps)]
