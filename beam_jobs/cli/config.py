"""`--config job.toml`: a job's options in a file."""

import dataclasses
import os
import posixpath
import tomllib
from typing import Any

from beam_jobs import options
from beam_jobs.recipe import Recipe
from schemas.errors import UsageError
from shardmill.locations import is_url, open_binary
from transforms.io.text import decode_text


def read_config(path: str, job_class: type[Recipe]) -> tuple[dict[str, Any], list[str]]:
    """The job's options, and the table `[beam]` as flags. Paths are relative to the file."""
    try:
        with open_binary(path) as file:
            content = tomllib.loads(decode_text(file.read(), path))
    except OSError as error:
        raise UsageError(f"--config {path}: {error.strerror or 'it cannot be read'}") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None

    beam = content.pop("beam", {})
    if not isinstance(beam, dict):
        raise UsageError(f"{path}: beam must be a table of Beam's options")
    if (job := content.pop("job", job_class.name)) != job_class.name:
        raise UsageError(f"{path} is for the job {job}, not for {job_class.name}")
    fields = {field.name: field for field in dataclasses.fields(job_class)}
    configured = {}
    for key, value in content.items():
        name = key.replace("-", "_")
        if name == "json" and isinstance(value, bool):
            configured[name] = value
            continue
        if name not in fields or name in configured:
            raise UsageError(
                f"{path}: {key} is given twice or is no option. The options: {', '.join(fields)}"
            )
        if options.declared(fields[name]).path:
            value = _beside(path, value, options.declared(fields[name]).is_table)
        try:
            configured[name] = options.checked(job_class, fields[name], value)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None

    flags = []
    for key, value in beam.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not False:
                flags.append(f"--{key}" if item is True else f"--{key}={item}")
    return configured, flags


def _beside(config: str, value: Any, is_table: bool) -> Any:
    if isinstance(value, list):
        return [_beside(config, item, is_table) for item in value]
    if is_table and isinstance(value, str):
        split, path = options.split_and_path(value)
        return (f"{split}=" if split else "") + str(_beside(config, path, False))
    if not isinstance(value, str) or not value or is_url(value):
        return value
    return posixpath.join(posixpath.dirname(config), os.path.expanduser(value))
