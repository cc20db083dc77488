"""How an option is declared, and how a value for it is checked.

An option is declared once, as a field of a job. The flag, the TOML key, the Python argument and
the manifest's entry all follow from that declaration.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeVar, cast, dataclass_transform

from schemas.errors import UsageError
from shardmill import storage

# The first thing that changes when an option changes: the decoded records, the transform, or only
# the shards. An option that says how to run, and not what to write, has the effect "none".
Effect = Literal["records", "transform", "shards", "none"]

_Declaring = TypeVar("_Declaring", bound="DeclaresOptions")
_type_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)
_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


@dataclasses.dataclass(frozen=True)
class Option:
    """The declaration of one option. `option` and `added_option` describe the attributes."""

    help: str
    metavar: str | tuple[str, ...] | None
    choices: Sequence[str] | None
    minimum: float | None
    maximum: float | None
    path: bool
    convert: Callable[[Any], Any] | None
    effect: Effect
    serving: bool
    is_added: bool = False
    is_table: bool = False


def option(
    default: Any = dataclasses.MISSING,
    help: str = "",
    *,
    metavar: str | tuple[str, ...] | None = None,
    choices: Sequence[str] | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    path: bool = False,
    convert: Callable[[Any], Any] | None = None,
    effect: Effect = "records",
    serving: bool = True,
) -> Any:
    """Declares an option of a job.

    The annotation gives its type: `bool`, `int`, `float`, `str`, a tuple of one of those, or any
    of those `| None`.

        class Words(FileJob):
            window: int = option(40, "words in a record", metavar="N", minimum=1)

    Args:
        default: Leave it out for an option that must be given.
        help: What `--help` says about the option.
        metavar: What `--help` shows in place of the value.
        choices: The only values that are allowed.
        minimum: The lowest number that is allowed.
        maximum: The highest number that is allowed.
        path: Whether the option names files. A path is made absolute, and is never split at
            commas. Unless `effect` is `none`, a change to such a file counts as changed input.
        convert: Turns what the user gave into the value, in place of the annotation's type. If it
            raises `ValueError`, the user sees a usage error.
        effect: What changes when the option changes: the `records`, the `transform`, only the
            `shards`, or `none` of the output. An option with an effect is kept in the manifest.
        serving: False for an option that only chooses records or their splits. Serving then uses
            the default.
    """
    declaration = Option(help, metavar, choices, minimum, maximum, path, convert, effect, serving)
    return dataclasses.field(default=default, metadata={"option": declaration})


def added_option(default: Any, help: str, is_table: bool = False, **arguments: Any) -> Any:
    """Declares an option of shardmill's own that release 0.1.0 did not have.

    Every new option of a built-in class is declared this way, because a user's subclass may already
    use the name for something else. Such a subclass keeps its own meaning, and `option_values`
    gives shardmill's code the default. A data set without the option counts as having the default.

    Args:
        is_table: Whether the option names tables, as `[SPLIT=]FILE`, that may grow between runs.
        arguments: As for `option`.
    """
    declaration = declaration_of(option(default, help, **arguments))
    declaration = dataclasses.replace(declaration, is_added=True, is_table=is_table)
    return dataclasses.field(default=default, metadata={"option": declaration})


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(option, added_option)
)
class DeclaresOptions:
    """Makes each subclass a frozen dataclass whose fields are given by keyword."""

    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls)
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            if declaration_of(field).is_added and name in vars(cls) and name not in annotations:
                annotations[name] = ClassVar  # the subclass has a method or constant of that name
        cls.__annotations__ = annotations
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


def declaration_of(field: "dataclasses.Field[Any]") -> Option:
    """Returns a field's declaration. A plain dataclass field counts as `option()`."""
    declaration: Option = (field.metadata or option().metadata)["option"]
    return declaration


def taken_names(job: object) -> dict[str, Any]:
    """Returns the added options whose names the job uses for something else, with defaults."""
    return _names_taken_by(cast(Any, type(job)))


@functools.cache  # decoding may ask for each record
def _names_taken_by(job_class: type) -> dict[str, Any]:
    own_fields = getattr(job_class, "__dataclass_fields__", {})
    taken = {}
    for base in reversed(job_class.__mro__):
        for name, field in getattr(base, "__dataclass_fields__", {}).items():
            if declaration_of(field).is_added and own_fields[name] is not field:
                taken[name] = field.default
    return taken


def option_values(job: _Declaring) -> _Declaring:
    """Returns an object with the job's options as attributes, for shardmill's own code to read.

    It differs from the job only where the job's class has taken the name of an added option.
    """
    values = {field.name: getattr(job, field.name) for field in dataclasses.fields(cast(Any, job))}
    return cast(_Declaring, types.SimpleNamespace(**values | taken_names(job)))


def flag(name: str) -> str:
    """Returns an option's flag: `--num-shards` for `num_shards`."""
    return "--" + name.replace("_", "-")


def type_and_count(job_class: type, name: str) -> tuple[type, int | None]:
    """Returns the type of an option's values, and how many it takes.

    The count is 0 for a single value that is no tuple, and None for a tuple of any length.
    """
    hint = _type_hints(job_class)[name]
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is not tuple:
        return hint, 0
    items = typing.get_args(hint)
    return items[0], None if items[-1] is Ellipsis else len(items)


def checked_value(job_class: type, field: "dataclasses.Field[Any]", value: Any) -> Any:
    """Converts a flag's text, or a value from TOML or Python, to the option's declared type.

    Raises:
        UsageError: The value does not fit the declaration.
    """
    if value is None and field.default is None:
        return None
    declaration = declaration_of(field)
    kind, count = type_and_count(job_class, field.name)
    try:
        if declaration.convert:
            return declaration.convert(value)
        if count == 0:
            return _checked_item(kind, value, declaration)
        items = list(value) if isinstance(value, list | tuple) else [value]
        if not declaration.path:
            items = _split_at_commas(items)
        if count and len(items) != count:
            raise ValueError(f"it takes {count} values, not {len(items)}")
        converted = tuple(_checked_item(kind, item, declaration) for item in items)
        if kind is str and not declaration.path and len(set(converted)) < len(converted):
            raise ValueError("a name is given twice")
        return converted
    except ValueError as error:
        raise UsageError(f"{flag(field.name)}: {error}") from None


def _split_at_commas(items: list[Any]) -> list[Any]:
    parts = []
    for item in items:
        if isinstance(item, str):
            parts += [part.strip() for part in item.split(",") if part]
        else:
            parts.append(item)
    return parts


def _checked_item(kind: type, value: Any, declaration: Option) -> Any:
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"{value!r} is not true or false")
        return value
    if kind is str:
        return _checked_text(value, declaration)
    try:
        number = kind(value)
        is_valid = math.isfinite(number) and (isinstance(value, str) or number == value)
    except (TypeError, ValueError, OverflowError):
        is_valid = False
    if not is_valid or isinstance(value, bool):
        raise ValueError(f"{value!r} is not a {'whole' if kind is int else 'finite'} number")
    if declaration.minimum is not None and number < declaration.minimum:
        raise ValueError(f"{value} is below the minimum of {declaration.minimum:g}")
    if declaration.maximum is not None and number > declaration.maximum:
        raise ValueError(f"{value} is above the maximum of {declaration.maximum:,.10g}")
    return number


def _checked_text(value: Any, declaration: Option) -> str:
    if not isinstance(value, str | os.PathLike | int) or isinstance(value, bool) or value == "":
        raise ValueError(f"{value!r} is not a name")
    text = str(value) if isinstance(value, int) else os.fspath(value)
    if declaration.choices and text not in declaration.choices:
        raise ValueError(f"{text!r} is not one of {', '.join(declaration.choices)}")
    if not declaration.path:
        return text
    split, path = split_and_path(text) if declaration.is_table else (None, text)
    return (f"{split}=" if split else "") + storage.absolute(path)


def split_and_path(text: str) -> tuple[str | None, str]:
    """Parses `SPLIT=FILE` or `FILE`. A file with `=` in its name needs a folder, as in `./a=b`."""
    found = re.fullmatch(r"([^=/]+)=(.+)", text, re.DOTALL)
    return (found[1], found[2]) if found else (None, text)


def parse_share(value: Any) -> float:
    """Parses a share above 0 and up to 1, written as `1%` or `0.01`."""
    text = str(value).strip()
    with contextlib.suppress(ValueError):
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < number <= 1:
            return number
    raise ValueError(f"{value!r} is not a share, such as 1% or 0.01")


def parse_size(value: Any) -> int:
    """Parses a number of bytes. `128MiB` and `128M` count in 1,024s, and `128MB` in 1,000s."""
    found = _SIZE.fullmatch(str(value).strip())
    if found:
        number, prefix, binary, byte = found.groups()
        base = 1000 if byte and not binary else 1024
        exponent = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * base**exponent):
            return size
    raise ValueError(f"{value!r} is not a size, such as 128MiB or 500kB")


def parse_count_or_percentage(value: Any) -> int | str:
    """Parses a whole number, or a percentage such as `0.5%`, which is returned as text."""
    text = str(value).strip()
    if text.isdecimal():
        return int(text)
    if re.fullmatch(r"\d*\.?\d+ ?%", text) and float(text[:-1]) <= 100:
        return f"{float(text[:-1]):g}%"
    raise ValueError(f"{value!r} is neither a count nor a percentage, such as 10 or 0.5%")


def parse_seconds(value: Any) -> float:
    """Parses a length of time, such as `90`, `90s`, `10m`, `2h` or `1d`, into seconds."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) ?(s|m|min|h|d)?", str(value).strip())
    if not found:
        raise ValueError(f"{value!r} is not a time, such as 90s, 10m or 2h")
    return float(found[1]) * _SECONDS_PER_UNIT[found[2] or "s"]
