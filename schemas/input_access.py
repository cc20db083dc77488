"""`--input-storage-option`: how its values are written, and which URLs they apply to."""

import contextlib
import dataclasses
import json
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from schemas import options
from schemas.errors import UsageError
from shardmill import storage
from shardmill.storage.options import is_secret, merged

FLAG = "--input-storage-option"
HELP = (
    "an option for the input's store alone, as in the storage_options of pandas, such as "
    "anon=true; may be repeated"
)
_SETTING = re.compile(r"([A-Za-z_][\w-]*(?:\.[\w-]+)*)=(.*)", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_Item = TypeVar("_Item")


class HiddenSettings(tuple[str, ...]):
    """Settings of the form `KEY=VALUE`. Their values do not show when a job is printed."""

    def __repr__(self) -> str:
        return repr(tuple(f"{setting.partition('=')[0]}=***" for setting in self))


def checked_settings(given: Any) -> HiddenSettings:
    """Takes one `KEY=VALUE`, a list of them, or a dictionary. No error repeats a value."""
    if isinstance(given, Mapping):
        try:
            given = [f"{key}={json.dumps(value)}" for key, value in given.items()]
        except TypeError:
            raise ValueError("a value must be text, a number, a list or a dictionary") from None
    settings = HiddenSettings(given if isinstance(given, list | tuple) else [given])
    _parsed(settings)
    return settings


def _parsed(settings: Sequence[str]) -> dict[str, Any]:
    """Returns the settings as nested dictionaries. `a.b=1` stands for `{"a": {"b": 1}}`."""
    result: dict[str, Any] = {}
    for number, setting in enumerate(settings, 1):
        found = _SETTING.fullmatch(setting) if isinstance(setting, str) else None
        if not found:
            raise ValueError(f"setting {number} is not of the form KEY=VALUE, such as anon=true")
        value = _parsed_value(found[1], found[2])
        for key in reversed(found[1].split(".")):
            value = {key: value}
        result = merged(result, value)
    return result


def _parsed_value(key: str, text: str) -> Any:
    if text in _PYTHON_WORDS:
        return _PYTHON_WORDS[text]
    try:
        value = json.loads(text)
    except ValueError:
        if text.startswith(("{", "[")):
            raise ValueError(f"the value of {key} is not valid JSON") from None
        return text
    is_number = type(value) in (int, float)
    return text if is_number and is_secret(key) else value  # a password may be all digits


@dataclasses.dataclass(frozen=True)
class InputAccess:
    """The storage options of a run's input. `storage.options_for_input` has the attributes."""

    options: storage.StorageOptions = dataclasses.field(default_factory=dict, repr=False)
    applies_to: tuple[str, ...] = ()
    except_folders: tuple[str, ...] = ()

    @classmethod
    def of(cls, job: Any) -> "InputAccess":
        """Returns a job's access, or raises `UsageError` if it is unclear which store is meant.

        The job keeps the first answer, because its copy on a worker has no `input` any more.
        """
        if "_input_access" not in vars(job):
            object.__setattr__(job, "_input_access", cls._from_options(job))
        access: InputAccess = job._input_access
        return access

    @classmethod
    def _from_options(cls, job: Any) -> "InputAccess":
        given = options.option_values(job)
        if not given.input_storage_option:
            return cls()
        paths = _urls(given.input) or _urls(_other_inputs(job))
        own_folders = filter(None, (given.output, given.transform_from))
        return cls.for_paths(given.input_storage_option, paths, tuple(own_folders))

    @classmethod
    def for_paths(
        cls, settings: Sequence[str], paths: Sequence[str], except_folders: tuple[str, ...] = ()
    ) -> "InputAccess":
        """Returns the access to the one kind of store that the URLs among `paths` are in."""
        parsed, urls = _parsed(settings), _urls(paths)
        if not parsed:
            return cls()
        if protocol := parsed.pop("protocol", None):
            return cls(parsed, _beginnings(str(protocol)), except_folders)
        kinds = {_beginnings(url.partition("://")[0]) for url in urls}
        if len(kinds) != 1:
            problem = "is in several kinds of store" if kinds else "names no URL"
            raise UsageError(
                f"{FLAG}: the input {problem}. Leave the option out, or say which store it is "
                f"for, as in {FLAG} protocol=s3."
            )
        (beginnings,) = kinds
        if beginnings[0] in ("http://", "https://"):  # a token must not go to other servers
            hosts = {urllib.parse.urlsplit(url).netloc for url in urls}
            beginnings = tuple(f"{beginnings[0]}{host}/" for host in sorted(hosts))
        return cls(parsed, beginnings, except_folders)

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Applies the options to what this thread reads in a `with` block."""
        return storage.options_for_input(self.options, self.applies_to, self.except_folders)

    def applied_to(self, items: Iterator[_Item]) -> Iterator[_Item]:
        """Applies the options while a generator works, and not while its items are used."""
        while True:
            try:
                with self.applied():
                    item = next(items)
            except StopIteration:
                return
            yield item


def _beginnings(scheme: str) -> tuple[str, ...]:
    return ("gs://", "gcs://") if scheme in ("gs", "gcs") else (f"{scheme}://",)


def _urls(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not storage.is_local(path)]


def _other_inputs(job: Any) -> Iterator[str]:
    """Yields the paths of the tables and other files that a job's options name."""
    for field in dataclasses.fields(job):
        declaration, value = options.declaration_of(field), getattr(job, field.name)
        if declaration.path and value and field.name not in ("output", "transform_from"):
            for text in [value] if isinstance(value, str) else value:
                yield options.split_and_path(text)[1] if declaration.is_table else text
