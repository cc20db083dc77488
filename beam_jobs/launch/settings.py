"""A job's options, resolved once into the frozen settings that the rest of a run reads."""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

from beam_jobs.definition import JobDefinition
from beam_jobs.runners.own_code import file_of, files_behind, own_bases
from schemas import options
from schemas.errors import UsageError
from schemas.shared_options import SharedOptions
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import DEFAULT_PERCENTILES

_SCALING_OPTIONS = ("normalize", "range", "per_channel", "percentiles", "clip")
_Job = TypeVar("_Job", bound=JobDefinition)


@dataclasses.dataclass(frozen=True)
class CodeHashes:
    """The SHA-256 hashes of the code of a user's job. A built-in job has none.

    Attributes:
        file: The hash of the file that defines the job.
        modules: By file name, the hashes of the files of its base classes, and of the modules
            beside it that it imports.
    """

    file: str | None = None
    modules: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, job_class: type) -> "CodeHashes":
        bases = own_bases(job_class)
        if not bases:
            return cls()
        file = file_of(job_class)
        paths = {path for base in bases for path in files_behind(base)} - {file}
        modules = {Path(path).name: _sha256(Path(path).read_bytes()) for path in sorted(paths)}
        for base in bases:
            if not file_of(base):  # it was defined at a prompt or in a notebook
                modules[base.__name__] = _hash_of_methods(base)
        return cls(_sha256(Path(file).read_bytes()) if file else None, modules)

    def differ_from(self, manifest: Manifest) -> bool:
        """Tells whether the data set was written by other code, as far as it recorded that."""
        recorded = manifest.current["job_modules"]
        modules_differ = recorded is not None and recorded != self.modules
        return self.file != manifest.current["job_code"] or modules_differ


class Settings(SharedOptions):
    """Every shared option with its final value, and what a run must know about the job's own.

    Attributes:
        job_name: The name of the job.
        code: The hashes of the job's code.
        recorded_options: The options that the manifest keeps, the job's own among them.
        decoding_options: Those recorded options that change the decoded records.
        scaling_options: Those recorded options that say how values are scaled.
        added_defaults: The defaults of the options that an older data set may not have recorded.
        path_options: The paths of each option that names files on which all the records depend.
        table_options: The names of the options that name tables, which may grow between runs.
        later_features: The features that an older data set may go on without.
        has_preprocessing: Whether the job has a `preprocessing_fn`.
    """

    job_name: str
    code: CodeHashes
    recorded_options: Mapping[str, Any]
    decoding_options: Mapping[str, Any]
    scaling_options: Mapping[str, Any]
    added_defaults: Mapping[str, Any]
    path_options: Mapping[str, tuple[str, ...]]
    table_options: Sequence[str]
    later_features: Sequence[str]
    has_preprocessing: bool

    @classmethod
    def of(cls, job: JobDefinition) -> "Settings":
        """Returns the settings of a job that `with_defaults_filled_in` has returned."""
        values, recorded = options.option_values(job), job.recorded_options()
        shared = {f.name: getattr(values, f.name) for f in dataclasses.fields(SharedOptions)}
        fields = dataclasses.fields(job)
        defaults = {f.name: f.default for f in fields if options.declaration_of(f).is_added}
        taken = options.taken_names(job)
        return cls(
            **shared,
            job_name=job.name,
            code=CodeHashes.of(type(job)),
            recorded_options=recorded,
            decoding_options=job.options_with_effect("records"),
            scaling_options={n: recorded.get(n) for n in _SCALING_OPTIONS if n not in taken},
            added_defaults=json.loads(json.dumps(defaults)),
            path_options=job.path_options(),
            table_options=[f.name for f in fields if options.declaration_of(f).is_table],
            later_features=job.later_features,
            has_preprocessing=job.has_preprocessing,
        )


def with_defaults_filled_in(job: _Job, reference: Manifest | None) -> _Job:
    """Returns the job with a value for each option of scaling and storing that was not given.

    Args:
        reference: The data set whose statistics the run takes, by `--append` or by
            `--transform-from`. Its options then stand in for the defaults.

    Raises:
        UsageError: The options that were given have no use with those that were filled in.
    """
    given, taken = options.option_values(job), options.taken_names(job)
    defaults = {
        "normalize": job.default_normalize,
        "range": (-1, 1),
        "per_channel": job.default_per_channel,
    }
    if reference:
        names = list(_SCALING_OPTIONS)
        if job.append and reference.folder == job.output:
            names += ["analyze", "transform_from", "dtype"]
        defaults = {name: reference["options"].get(name) for name in names if name not in taken}
    values = {name: getattr(given, name) for name in (*_SCALING_OPTIONS, "dtype")}
    values |= {name: value for name, value in defaults.items() if getattr(given, name) is None}

    # "No clipping" and float32 are recorded as None, as they were before there was a choice.
    values["clip"] = values["clip"] or None
    values["dtype"] = "float16" if values["dtype"] == "float16" else None
    if values["normalize"] == "percentile":
        values["percentiles"] = values["percentiles"] or DEFAULT_PERCENTILES
    elif given.percentiles and not values["clip"]:
        raise UsageError("--percentiles goes with --normalize percentile, or with --clip.")
    if job.range not in (None, (-1, 1)) and values["normalize"] not in ("minmax", "percentile"):
        raise UsageError(
            f"--range is the target of --normalize minmax, and here it is {values['normalize']}."
        )
    return dataclasses.replace(job, **{n: v for n, v in values.items() if n not in taken})


def _hash_of_methods(job_class: type) -> str:
    functions = [value for value in vars(job_class).values() if inspect.isfunction(value)]
    written = [f.__code__ for f in functions if not f.__name__.startswith("__")]
    return _sha256(repr([_without_positions(code) for code in written]).encode())


def _without_positions(value: Any) -> Any:
    """Describes compiled code without line numbers and cell names, which change by themselves."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_without_positions(c) for c in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
