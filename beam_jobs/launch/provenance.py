"""What a data set is made from."""

import dataclasses
import hashlib
import inspect
from pathlib import Path
from typing import Any

from beam_jobs.recipe import Recipe
from shardmill.format.manifest import Manifest
from transforms.decode.plan import Plan
from transforms.io.sources import Source, digest


@dataclasses.dataclass(frozen=True)
class Provenance:
    """
    Attributes:
        code: A hash of the file that defines a job of one's own.
        inputs: Each file's `path`, `name`, `size`, `modified` and `role` (`data` or `side`).
    """

    job: str
    code: str | None
    options: dict[str, Any]
    inputs: list[dict[str, Any]]

    @classmethod
    def of(cls, job: Recipe, plan: Plan, code: str | None) -> "Provenance":
        roles = (("data", plan.sources), ("side", plan.side_files))
        inputs = {s.path: _entry(s, role) for role, sources in roles for s in sources}
        options = job.options_with_effect("records", "transform", "shards")
        return cls(job.name, code, options, list(inputs.values()))

    def digest(self, previous: Manifest | None) -> str:
        """Eight characters for the new files' names, which no file of `previous` has in its own."""
        files = [[entry[key] for key in ("name", "size", "modified")] for entry in self.inputs]
        text = digest(self.job, self.code, self.options, files)[:8]
        taken = "\n".join(previous.files()) if previous else ""
        while text in taken:
            text = digest(text)[:8]
        return text


def _entry(source: Source, role: str) -> dict[str, Any]:
    keys = ("path", "name", "size", "modified")
    return {key: getattr(source, key) for key in keys} | {"role": role}


def code_hash(job_class: type) -> str | None:
    if job_class.__module__.startswith("beam_jobs."):
        return None
    try:
        return hashlib.sha256(Path(inspect.getfile(job_class)).read_bytes()).hexdigest()
    except (OSError, TypeError):  # defined at a prompt or in a notebook
        return None
