"""Runs a job as a command.

The job's options come from flags and from the TOML file of `--config`. The command prints the run's
summary or its error, and returns an exit status.
"""

import argparse
import dataclasses
import json
import posixpath
import re
import sys
import textwrap
import tomllib
from collections.abc import Sequence
from typing import Any

from beam_jobs.definition import JobDefinition
from beam_jobs.launch.progress import IN_COMMAND, print_warnings
from beam_jobs.placing import Placing
from beam_jobs.presets import WithPresets
from beam_jobs.registry import JOBS
from schemas import options
from schemas.errors import JobError, UsageError
from shardmill.commands.display import printable
from shardmill.commands.invocation import HELP_WIDTH, with_examples
from shardmill.storage import open_read, relative_to
from transforms.io.text import decode_text

# `--help` lists these options first, and shows these examples for a job of one's own.
_COMMON = ("holdout", "normalize", "dry_run", "overwrite", "append", "max_bad_records")
_EXAMPLES = ("--input raw --output out/data", "--input raw --output out/data --append")


def job_command(
    job_class: type[JobDefinition], argv: Sequence[str], prog: str | None = None
) -> int:
    """Builds a job from the arguments, runs it, and returns the exit status.

    Args:
        job_class: The job to run. Its fields give the flags.
        argv: The arguments. Those that the job does not know are passed on to Beam.
        prog: The command's name in help and errors. By default it is the script's name.
    """
    as_json = "--json" in argv
    parser = job_parser(job_class, prog)
    config = None
    try:
        namespace, beam_args = parser.parse_known_args(argv)
        given = vars(namespace)
        if "config" in given:
            configured, beam_config = read_config(given.pop("config"), job_class)
            given = _overridden_by_flags(configured, given, job_class)
            beam_args = [*beam_config, *beam_args]
        as_json = given.pop("json", False)
        fields = dataclasses.fields(job_class)
        required = [field.name for field in fields if field.default is dataclasses.MISSING]
        if missing := [options.flag(name) for name in required if name not in given]:
            raise UsageError(f"{' and '.join(missing)} must be given.")
        job: Any = job_class(**given)  # This is a `Job`, whose subclass may override `run`.
        if isinstance(job, WithPresets) and job.preset and job.dry_run:
            config = job.as_config()
            if not as_json:
                print(config, flush=True)
        summary = _run(job, beam_args)
    except JobError as error:
        lines = [printable(line) for line in str(error).split("\n")]
        print(f"{parser.prog}: error: " + "\n".join(lines), file=sys.stderr)
        found = {key: getattr(error, key) for key in ("warnings", "drift") if hasattr(error, key)}
        if as_json:
            failure = {"status": "failed", "job": job_class.name, "error": str(error)}
            print(json.dumps(failure | {"exit_status": error.exit_status} | found))
        print_warnings(found.get("warnings", ()))
        return error.exit_status
    except SystemExit as stop:  # argparse exits after it has printed --help.
        return int(stop.code or 0)
    if as_json:
        print(json.dumps(summary.to_json() | ({"config": config} if config else {})))
    else:
        # After a config file the summary is a comment, so that all of the output can be saved.
        print(textwrap.indent(str(summary), "# " if config else ""))
    print_warnings(summary.warnings)
    return 0


def _run(job: Any, beam_args: Sequence[str]) -> Any:
    """Runs the job with `IN_COMMAND` set, because the command prints the warnings itself."""
    token = IN_COMMAND.set(True)
    try:
        return job.run(beam_args)
    finally:
        IN_COMMAND.reset(token)


class _Parser(argparse.ArgumentParser):
    """A parser that raises `UsageError` instead of exiting, so that `--json` can report it."""

    def error(self, message: str) -> Any:
        raise UsageError(f"{message}. See --help.")


class _Switch(argparse.BooleanOptionalAction):
    """A flag with its negation. argparse's own would take `--no-labels` itself for a negation."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


def job_parser(job_class: type[JobDefinition], prog: str | None = None) -> argparse.ArgumentParser:
    """Returns a parser with one flag for each option of the job.

    The parsed namespace holds only the flags that were given, so that a default never overrides a
    value from the config file.
    """
    built_in = JOBS.get((prog or "").removeprefix("shardmill "))
    command = prog or f"python {posixpath.basename(sys.argv[0])}"
    examples = [f"{command} {text}" for text in (built_in.examples if built_in else _EXAMPLES)]
    epilog = (
        "Beam's own options, such as --runner, --flink_master and --project, are passed on to "
        "Beam. The exit status is 0 for success, 1 for bad data or a failed run, 2 for wrong "
        "usage, and 3 if the store failed and it is not known whether the run was published."
    )
    parser = _Parser(
        prog=prog,
        usage="%(prog)s --input PATH [--input PATH ...] --output DIR [options] [Beam options]",
        **with_examples((job_class.__doc__ or "").partition("\n\n")[0], examples),
        epilog=textwrap.fill(epilog, HELP_WIDTH),
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    # argparse's own pattern would take a number such as -1e-3 for a flag.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    common = parser.add_argument_group("common options")
    own = parser.add_argument_group("more options of this job")
    placing = parser.add_argument_group("labels and splits")
    shared = parser.add_argument_group("more options of every job")
    fields = {field.name: field for field in dataclasses.fields(job_class)}
    common_names = ("input", "output", *(built_in.common_options if built_in else ()), *_COMMON)
    groups = {field.name: placing for field in dataclasses.fields(Placing)}
    groups |= {field.name: shared for field in dataclasses.fields(JobDefinition)}
    groups |= dict.fromkeys(common_names, common)
    for name in dict.fromkeys([*common_names, *fields]):
        if name in fields:
            keywords = _argparse_keywords(job_class, fields[name])
            groups.get(name, own).add_argument(options.flag(name), **keywords)
    shared.add_argument("-h", "--help", action="help", help="show this help and exit")
    shared.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    shared.add_argument(
        "--config", metavar="FILE", help="read options from a TOML file; flags override the file"
    )
    return parser


def _argparse_keywords(
    job_class: type[JobDefinition], field: "dataclasses.Field[Any]"
) -> dict[str, Any]:
    """Returns the keywords of `add_argument` for one option. The job converts the values."""
    declaration = options.declaration_of(field)
    kind, count = options.type_and_count(job_class, field.name)
    default = job_class.default_normalize if field.name == "normalize" else field.default
    text = declaration.help
    if kind is not bool and default not in (None, (), dataclasses.MISSING):
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        text += f" (default: {shown})"
    argument: dict[str, Any] = {"help": text.replace("%", "%%")}
    if kind is bool:
        return argument | {"action": _Switch}
    argument["metavar"] = declaration.metavar or (
        "|".join(declaration.choices) if declaration.choices else None
    )
    if count is None:
        return argument | {"nargs": "+", "action": "extend"}
    if count:
        argument["nargs"] = count
    return argument


def _overridden_by_flags(
    configured: dict[str, Any], given: dict[str, Any], job_class: type[JobDefinition]
) -> dict[str, Any]:
    """Returns the config file's options, overridden by the `given` flags.

    A flag also removes any option of the file that it contradicts. For example, `--num-shards`
    removes the file's `shard_size`.
    """
    rivals = (("shard_size", "num_shards"), ("append", "overwrite"), ("append", "force"))
    for pair in rivals:
        for flagged, other in (pair, pair[::-1]):
            if given.get(flagged):
                configured.pop(other, None)
    if issubclass(job_class, WithPresets):
        return job_class.overridden(configured, given)
    return configured | given


def read_config(path: str, job_class: type[JobDefinition]) -> tuple[dict[str, Any], list[str]]:
    """Returns the job's options from a TOML file, and the file's table `[beam]` as flags.

    A relative path in the file is taken from the file's own folder.

    Raises:
        UsageError: The file cannot be read, or has an unknown option or a wrong value.
    """
    try:
        with open_read(path) as file:
            content = tomllib.loads(decode_text(file.read(), path))
    except OSError as error:
        raise UsageError(f"--config {path}: {error.strerror or 'it cannot be read'}") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None

    beam = content.pop("beam", {})
    if not isinstance(beam, dict):
        raise UsageError(f"{path}: the key beam must be a table of Beam's options.")
    if (job := content.pop("job", job_class.name)) != job_class.name:
        raise UsageError(f"{path} is for the job {job}, not for {job_class.name}.")
    fields = {field.name: field for field in dataclasses.fields(job_class)}
    configured = {}
    for key, value in content.items():
        name = key.replace("-", "_")
        if name == "json" and isinstance(value, bool):
            configured[name] = value
            continue
        if name not in fields or name in configured:
            raise UsageError(
                f"{path}: {key} is given twice or is no option of this job. "
                f"The options are {', '.join(fields)}."
            )
        declaration = options.declaration_of(fields[name])
        if declaration.path:
            value = _relative_to_config(path, value, declaration.is_table)
        try:
            configured[name] = options.checked_value(job_class, fields[name], value)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    return configured, _beam_flags(beam)


def _beam_flags(beam: dict[str, Any]) -> list[str]:
    """Returns the table `[beam]` as flags. A list repeats its flag, and `false` leaves it out."""
    flags = []
    for key, value in beam.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not False:
                flags.append(f"--{key}" if item is True else f"--{key}={item}")
    return flags


def _relative_to_config(config: str, value: Any, is_table: bool) -> Any:
    """Resolves a path, or a list of paths, from the folder of the file `config`.

    The `SPLIT=` before a table's path is kept. A value of another type is returned unchanged, so
    that the option's own check reports it.
    """
    if isinstance(value, list):
        return [_relative_to_config(config, item, is_table) for item in value]
    if is_table and isinstance(value, str):
        split, path = options.split_and_path(value)
        return (f"{split}=" if split else "") + str(_relative_to_config(config, path, False))
    if not isinstance(value, str) or not value:
        return value
    return relative_to(posixpath.dirname(config), value)
