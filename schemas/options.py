"""An option is declared once, as a field of a job. The flag, the TOML key, the Python argument and
the manifest's entry all follow from it, and all are checked here.
"""

import contextlib
import dataclasses
import functools
import math
import os
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

from schemas.errors import UsageError
from transforms.io import storage

# What must be done again when an option changes: decoding and all after it; the transform and the
# shards; only the shards; or nothing, because the option says how to run and not what to write.
Effect = Literal["records", "transform", "shards", "none"]

_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)
_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Option:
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
    """Declares an option. Its annotation is `bool`, `int`, `float`, `str`, a tuple of one of them,
    or any of those `| None`.

    Args:
        default: Leave it out for an option that must be given.
        path: It names files, so it is made absolute and never split at commas. Unless `effect`
            is `none`, the files are tracked: a change to one is a change of the input.
        convert: Replaces the annotation's conversion. A `ValueError` becomes a usage error.
        serving: False if it only chooses or places records, so that serving leaves it out.
    """
    declared = Option(help, metavar, choices, minimum, maximum, path, convert, effect, serving)
    return dataclasses.field(default=default, metadata={"option": declared})


def added_option(default: Any, help: str, is_table: bool = False, **settings: Any) -> Any:
    """An option that the first release did not have, so a job of one's own may use its name for
    something else. Shared code reads it with `shared`.

    Args:
        is_table: It names tables, as `[SPLIT=]FILE`, which may grow from run to run.
    """
    spec = dataclasses.replace(
        declared(option(default, help, **settings)), is_added=True, is_table=is_table
    )
    return dataclasses.field(default=default, metadata={"option": spec})


def shared(job: Any, name: str) -> Any:
    """A `added_option`'s value, or its default where the job has taken the name for itself."""
    ours = _displaced(job.__class__, name)
    return ours.default if ours else getattr(job, name)


def has_taken(job: Any, name: str) -> bool:
    """Whether the job uses the name of a `added_option` for something of its own."""
    return _displaced(job.__class__, name) is not None


@functools.cache  # decoding asks for each record
def _displaced(job_class: type, name: str) -> "dataclasses.Field[Any] | None":
    """The `added_option` of this name, if the class has something else in its place."""
    fields = [getattr(base, "__dataclass_fields__", {}).get(name) for base in job_class.__mro__]
    ours = next((field for field in fields if field and declared(field).is_added), None)
    return None if ours is fields[0] else ours


def shared_options(job: Any) -> types.SimpleNamespace:
    """All of a job's options, the recent ones as `shared` gives them."""
    values = {field.name: getattr(job, field.name) for field in dataclasses.fields(job)}
    fields = (
        f for base in type(job).__mro__ for f in getattr(base, "__dataclass_fields__", {}).values()
    )
    recent = {field.name for field in fields if declared(field).is_added}
    return types.SimpleNamespace(**values | {name: shared(job, name) for name in recent})


def declared(field: "dataclasses.Field[Any]") -> Option:
    spec: Option = (field.metadata or option().metadata)["option"]
    return spec


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def kind_of(job: type, name: str) -> tuple[type, int | None]:
    """The type of an option's items, and their count: 0 for a single value, None for any."""
    hint = _hints(job)[name]
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = typing.get_args(hint)[0]
    if typing.get_origin(hint) is not tuple:
        return hint, 0
    items = typing.get_args(hint)
    return items[0], None if items[-1] is Ellipsis else len(items)


def checked(job: type, field: "dataclasses.Field[Any]", value: Any) -> Any:
    """The value in its declared type, from a flag's text, from TOML or from Python."""
    if value is None and field.default is None:
        return None
    spec = declared(field)
    kind, count = kind_of(job, field.name)
    try:
        if spec.convert:
            return spec.convert(value)
        if count == 0:
            return _item(kind, value, spec)
        items = list(value) if isinstance(value, list | tuple) else [value]
        if not spec.path:
            items = [p for i in items for p in (i.split(",") if isinstance(i, str) else [i])]
            items = [
                item.strip() if isinstance(item, str) else item for item in items if item != ""
            ]
        if count and len(items) != count:
            raise ValueError(f"it takes {count} values, not {len(items)}")
        converted = tuple(_item(kind, item, spec) for item in items)
        if kind is str and not spec.path and len(set(converted)) < len(converted):
            raise ValueError("a name is given twice")
        return converted
    except ValueError as error:
        raise UsageError(f"{flag(field.name)}: {error}") from None


def _item(kind: type, value: Any, spec: Option) -> Any:
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"{value!r} is not true or false")
        return value
    if kind is str:
        if not isinstance(value, str | os.PathLike | int) or isinstance(value, bool) or value == "":
            raise ValueError(f"{value!r} is not a name")
        text = str(value) if isinstance(value, int) else os.fspath(value)
        if spec.choices and text not in spec.choices:
            raise ValueError(f"{text!r} is not one of {', '.join(spec.choices)}")
        if not spec.path:
            return text
        split, path = split_and_path(text) if spec.is_table else (None, text)
        return (f"{split}=" if split else "") + storage.absolute(path)
    try:
        number = kind(value)
        valid = math.isfinite(number) and (isinstance(value, str) or number == value)
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid or isinstance(value, bool):
        raise ValueError(f"{value!r} is not a {'whole' if kind is int else 'finite'} number")
    if spec.minimum is not None and number < spec.minimum:
        raise ValueError(f"{value} is below the minimum of {spec.minimum:g}")
    if spec.maximum is not None and number > spec.maximum:
        raise ValueError(f"{value} is above the maximum of {spec.maximum:,.10g}")
    return number


def split_and_path(text: str) -> tuple[str | None, str]:
    """Of `SPLIT=FILE` or `FILE`. A file with `=` in its name needs a folder in front: `./a=b`."""
    found = re.fullmatch(r"([^=/]+)=(.+)", text, re.DOTALL)
    return (found[1], found[2]) if found else (None, text)


def share(value: Any) -> float:
    """`1%` or `0.01`."""
    text = str(value).strip()
    with contextlib.suppress(ValueError):
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < number <= 1:
            return number
    raise ValueError(f"{value!r} is not a share, such as 1% or 0.01")


def byte_size(value: Any) -> int:
    """`128MiB` and `128M` count in 1,024s, `128MB` in 1,000s."""
    found = _SIZE.fullmatch(str(value).strip())
    if found:
        number, prefix, binary, byte = found.groups()
        base = 1000 if byte and not binary else 1024
        size = int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
        if size:
            return size
    raise ValueError(f"{value!r} is not a size, such as 128MiB or 500kB")


def count_or_share(value: Any) -> int | str:
    """A whole number, or a percentage such as `0.5%`, which stays text."""
    text = str(value).strip()
    if text.isdecimal():
        return int(text)
    if re.fullmatch(r"\d*\.?\d+ ?%", text) and float(text[:-1]) <= 100:
        return f"{float(text[:-1]):g}%"
    raise ValueError(f"{value!r} is neither a count nor a percentage, such as 10 or 0.5%")


def seconds(value: Any) -> float:
    """A number of seconds, or such as `90s`, `10m`, `2h` and `1d`."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?) ?(s|m|min|h|d)?", str(value).strip())
    if not found:
        raise ValueError(f"{value!r} is not a time, such as 90s, 10m or 2h")
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86_400}[(found[2] or "s")[0]]
