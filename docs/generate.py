"""Writes the reference pages on the commands and on the Python API from the code itself.

`make docs` runs this. The pages are committed so that they can be read in the repository, and a
test fails if they are out of date.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import beam_jobs
import shardmill
from beam_jobs import cli, registry
from beam_jobs.cli.job_command import job_parser

_REFERENCE = Path(__file__).parent / "reference"
_NOTE = "<!-- `make docs` writes this page from the code. Edit the code, not this page. -->"
_SECTION = re.compile(r"(Args|Attributes|Returns|Yields|Raises|Warns|Examples?):")


def pages() -> dict[Path, str]:
    """Returns the text of each generated page, by its path."""
    blocks = {"commands.md": _commands_page(), "python.md": _python_page()}
    return {_REFERENCE / name: "\n\n".join([_NOTE, *own]) + "\n" for name, own in blocks.items()}


def _commands_page() -> Iterator[str]:
    yield "# Commands and options"
    yield (
        "`shardmill COMMAND --help` prints the same facts. An option that takes a list accepts "
        "spaces or commas, so `--stats mean std` equals `--stats mean,std`. Options that shardmill "
        "does not know go to [Beam](runners.md), and an option that neither knows is an error."
    )
    shared = _options_of(job_parser(beam_jobs.Job))
    placing = _without(_options_of(job_parser(beam_jobs.FileJob)), shared)
    shared["normalize"].help = "how to scale the analyzed features; each job has its own default"
    yield "## Options of every job"
    yield _table(shared.values())
    yield "## Options for labels and splits"
    yield "The guide on [labels and splits](../guides/labels.md) explains these options."
    yield _table(placing.values())
    for name in registry.JOBS:
        job = registry.job_class(name)
        options = _options_of(job_parser(job))
        also = " and [those for labels and splits](#options-for-labels-and-splits)"
        has_placing = placing.keys() <= options.keys()
        yield f"## `shardmill {name}`"
        yield inspect.cleandoc(job.__doc__ or "").partition("\n\n")[0]
        yield (
            f"It takes [the options of every job](#options-of-every-job){also * has_placing}. "
            f"Its default for `--normalize` is `{job.default_normalize}`."
        )
        own = _without(options, shared | placing if has_placing else shared)
        yield _table(own.values())
    for name in cli.COMMANDS:
        yield f"## `shardmill {name}`"
        yield f"```text\n{_help_of(name)}```"


def _options_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {action.dest: action for action in parser._actions if action.dest != "help"}


def _without(options: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    return {name: action for name, action in options.items() if name not in others}


def _table(actions: Iterable[argparse.Action]) -> str:
    rows = ["| Option | Meaning |", "|---|---|"]
    for action in actions:
        values = action.metavar or (action.dest.upper() if action.nargs != 0 else "")
        usage = [action.option_strings[0], *([values] if isinstance(values, str) else values)]
        spelling = " ".join([*usage, "..." if action.nargs == "+" else ""]).strip()
        meaning = re.sub(r"([*_<\[])", r"\\\1", (action.help or "").replace("%%", "%"))
        meaning = re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", meaning)
        rows.append(f"| {_cell(f'`{spelling}`')} | {_cell(meaning)} |")
    return "\n".join(rows)


def _cell(text: str) -> str:
    return text.replace("|", " or ")


def _help_of(command: str) -> str:
    with (
        mock.patch.dict(os.environ, COLUMNS="96", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        cli.main([command, "--help"])
    return printed.getvalue()


def _python_page() -> Iterator[str]:
    yield "# Python API"
    yield (
        "The package `shardmill` reads data sets, and needs neither Beam nor, except for `load`, "
        "TensorFlow. The package `beam_jobs` writes them. A job's class takes the job's "
        "[options](commands.md) as keyword arguments, with underscores in place of hyphens."
    )
    for package in (shardmill, beam_jobs):
        yield f"## `{package.__name__}`"
        yield from _describe_package(package)


def _describe_package(package: ModuleType) -> Iterator[str]:
    for name in sorted(package.__all__, key=str.casefold):
        value = getattr(package, name)
        if not callable(value):
            continue
        yield f"### `{package.__name__}.{name}`"
        if not (inspect.isclass(value) and issubclass(value, beam_jobs.Job)):
            yield from _signature(name, value)
        yield from _as_markdown(value.__doc__)
        if inspect.isclass(value) and name not in {
            job.class_name for job in registry.JOBS.values()
        }:
            yield from _describe_methods(value)


def _describe_methods(owner: type) -> Iterator[str]:
    for name, member in vars(owner).items():
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function) and function.__doc__ and not name.startswith("_"):
            yield f"#### `{owner.__name__}.{name}`"
            yield from _signature(name, function)
            yield from _as_markdown(function.__doc__)


def _signature(name: str, value: Any) -> Iterator[str]:
    """Yields the call without annotations, whose text differs between versions of Python."""
    if inspect.isclass(value) and "__init__" not in vars(value):
        return
    signature = inspect.signature(value)
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_plain_default(parameter, value))
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_")
    ]
    text = f"{name}{inspect.Signature(parameters)}"
    yield f"```py\n{textwrap.fill(text, 96, subsequent_indent='    ')}\n```"


def _plain_default(parameter: inspect.Parameter, owner: Any) -> Any:
    """Replaces the placeholders of dataclasses, for no default and for one that a factory makes."""
    if parameter.default is dataclasses.MISSING:
        return parameter.empty
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    factories = {field.name: field.default_factory for field in fields}
    factory = factories.get(parameter.name, dataclasses.MISSING)
    return parameter.default if factory is dataclasses.MISSING else factory()


def _as_markdown(docstring: str | None) -> Iterator[str]:
    """Turns sections such as `Args:` into lists, and indented examples into blocks of code."""
    text = inspect.cleandoc(docstring or "")
    for block in re.split(r"\n\n(?=\S)", text) if text else ():
        head, _, rest = block.partition("\n")
        if not _SECTION.fullmatch(head):
            prose, _, code = block.partition("\n\n")
            yield prose
            if code:
                yield f"```py\n{textwrap.dedent(code)}\n```"
        elif head.startswith("Example"):
            yield f"```py\n{textwrap.dedent(rest).strip()}\n```"
        else:
            yield f"**{head}**"
            items = (
                " ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(rest))
            )
            if head in ("Returns:", "Yields:"):
                yield " ".join(items)
            else:
                yield "\n".join("- " + re.sub(r"^([\w, *]+):", r"`\1`:", item) for item in items)


if __name__ == "__main__":
    for path, content in pages().items():
        path.write_text(content, encoding="utf-8")
