"""What a run is made from: the job, its code and options, and the files that it has found."""

import dataclasses
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

from beam_jobs.definition import JobDefinition
from beam_jobs.output.input_lists import InputFile
from beam_jobs.runners.own_code import file_of, files_behind, own_bases
from shardmill.format.manifest import Manifest
from transforms.io.units import digest


@dataclasses.dataclass(frozen=True)
class Code:
    """Hashes of a job of one's own.

    Attributes:
        file: Of the file that defines it.
        modules: Of its base classes' files and of the modules beside it that it uses, by name.
    """

    file: str | None = None
    modules: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, job_class: type) -> "Code":
        own = own_bases(job_class)
        if not own:
            return cls()
        paths = {path for base in own for path in files_behind(base)}
        file = file_of(job_class)
        modules = {
            Path(path).name: _hash(Path(path).read_bytes()) for path in sorted(paths - {file})
        }
        for base in (base for base in own if not file_of(base)):  # at a prompt or in a notebook
            functions = [f for f in vars(base).values() if inspect.isfunction(f)]
            written = [f.__code__ for f in functions if not f.__name__.startswith("__")]
            modules[base.__name__] = _hash(repr(list(map(_essence, written))).encode())
        return cls(_hash(Path(file).read_bytes()) if file else None, modules)

    def differs_from(self, manifest: Manifest) -> bool:
        modules = manifest.json.get("job_modules", self.modules)  # format 1 has none
        return (self.file, self.modules) != (manifest.json.get("job_code"), modules)


def run_digest(job: JobDefinition, code: Code, inputs: list[InputFile]) -> str:
    """Eight characters that stand for the job, its options and its input in the files' names."""
    files = [(file.name, file.size, file.modified) for file in inputs]
    return digest(job.name, code.file, job.recorded_options(), files)[:8]


def _essence(value: Any) -> Any:
    """Of compiled code, without the line numbers and names of cells that change by themselves."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_essence(c) for c in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
