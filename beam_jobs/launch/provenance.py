"""What a data set is made from, and what differs when a job is run again."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import shardmill
from beam_jobs.job import Job, Plan
from beam_jobs.options import flag
from schemas.errors import JobError, UsageError, counted, some
from shardmill.format.manifest import Manifest
from transforms.io.sources import Source, digest

_LIBRARIES = (
    *("apache-beam", "tensorflow", "tensorflow-transform", "tensorflow-metadata", "tfx-bsl"),
    *("tf-keras", "numpy", "pyarrow", "protobuf", "isal", "google-crc32c", "fsspec", "rich"),
    *("soundfile", "soxr", "rasterio"),
)
# An appended series of shards may be cut and guarded in its own way.
_FREE_ON_APPEND = ("shard_size", "num_shards", "max_bad_records")


def library_versions() -> dict[str, str]:
    versions = {"shardmill": shardmill.__version__}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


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
    def of(cls, job: Job, plan: Plan) -> "Provenance":
        roles = (("data", plan.sources), ("side", plan.side_files))
        inputs = {s.path: _entry(s, role) for role, sources in roles for s in sources}
        options = job.options_with_effect("records", "transform", "shards")
        return cls(job.name, _code_hash(type(job)), options, list(inputs.values()))

    def digest(self, previous: Manifest | None) -> str:
        """Eight characters for the new files' names, which no file of `previous` has in its own."""
        files = [[entry[key] for key in ("name", "size", "modified")] for entry in self.inputs]
        text = digest(self.job, self.code, self.options, files)[:8]
        taken = "\n".join(previous.files()) if previous else ""
        while text in taken:
            text = digest(text)[:8]
        return text

    def changes_since(self, previous: Manifest) -> list[str]:
        if self.job != previous["job"]:
            return [f"it was made by the job {previous['job']}"]
        before = {entry["path"]: entry for entry in previous["inputs"]}
        now = {entry["path"]: entry for entry in self.inputs}
        files = {
            "new": [path for path in now if path not in before],
            "changed": [p for p in now if p in before and _state(now[p]) != _state(before[p])],
            "missing": [path for path in before if path not in now],
        }
        return [
            *(["the job's code changed"] if self.code != previous.json.get("job_code") else []),
            *self._option_changes(previous),
            *(f"{counted(len(p), f'{kind} input')}: {some(p)}" for kind, p in files.items() if p),
        ]

    def new_sources(self, previous: Manifest, sources: Sequence[Source]) -> list[Source]:
        """For `--append`: the sources that the data set does not hold yet."""
        if self.job != previous["job"]:
            raise UsageError(f"{previous.folder} was made by the job {previous['job']}.")
        if changes := self._option_changes(previous, _FREE_ON_APPEND):
            raise UsageError(
                f"--append needs the data set's own options, but {'; '.join(changes)}. "
                "Pass the same ones, or rebuild it with --overwrite."
            )
        before = {entry["path"]: entry for entry in previous["inputs"]}
        paths = {entry["path"] for entry in self.inputs}
        # A file that was only moved must not be added a second time.
        gone = {(e["name"], *_state(e)) for e in previous["inputs"] if e["path"] not in paths}
        new, changed = set(), []
        for entry in self.inputs:
            if entry["path"] in before:
                if _state(entry) != _state(before[entry["path"]]):
                    changed.append(entry["path"])
            elif (entry["name"], *_state(entry)) not in gone:
                if entry["role"] == "side":
                    raise JobError(
                        f"{entry['path']} is new, and bears on the records that are already "
                        "written. Rebuild the data set with --overwrite."
                    )
                new.add(entry["path"])
        if changed:
            raise JobError(
                f"{some(changed)}: changed since it went into the data set, so its records would "
                "be there twice or out of date. Rebuild the data set with --overwrite."
            )
        return [source for source in sources if source.path in new]

    def _option_changes(self, previous: Manifest, ignored: Iterable[str] = ()) -> list[str]:
        before = previous["options"]
        return [
            f"{flag(name)} was {_shown(before[name])} and is now {_shown(value)}"
            for name, value in self.options.items()
            if name not in ignored and before.get(name, value) != value
        ]


def _entry(source: Source, role: str) -> dict[str, Any]:
    keys = ("path", "name", "size", "modified")
    return {key: getattr(source, key) for key in keys} | {"role": role}


def _state(entry: dict[str, Any]) -> tuple[int, float]:
    return entry["size"], entry["modified"]


def _shown(value: Any) -> str:
    if value in (None, []):
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _code_hash(job_class: type) -> str | None:
    if job_class.__module__.startswith("beam_jobs."):
        return None
    try:
        return hashlib.sha256(Path(inspect.getfile(job_class)).read_bytes()).hexdigest()
    except (OSError, TypeError):  # defined at a prompt or in a notebook
        return None
