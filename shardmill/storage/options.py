"""Storage options: the credentials, endpoint and other arguments of a store's client.

A URL gets its own options in one of two ways. `with_options` attaches them to the URL, which is
right for a data set, because all its paths are joined to one folder. `options_for_input` applies
them to a block of code, which is right for a job, because its input may name files anywhere.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

StorageOptions = Mapping[str, Any]


class UrlWithOptions(str):
    """A URL that keeps its options through `pickle`, and prints, compares and dumps as plain text.

    The methods of `str` return plain text. Use `join` or `with_options_of` to derive a URL.
    """

    options: dict[str, Any]


class _InputOptions(NamedTuple):
    options: StorageOptions
    applies_to: tuple[str, ...]
    except_folders: tuple[str, ...]


_input_options: contextvars.ContextVar[_InputOptions | None] = contextvars.ContextVar(
    "input_options", default=None
)


def attach(url: str, options: StorageOptions) -> str:
    """Returns the URL with a copy of the options."""
    attached = UrlWithOptions(url)
    attached.options = dict(options)
    return attached


def with_options_of(original: str, derived: str) -> str:
    """Returns `derived` with the options that are attached to `original`, if there are any."""
    if not isinstance(original, UrlWithOptions):
        return derived
    attached = UrlWithOptions(derived)
    attached.options = original.options
    return attached


@contextlib.contextmanager
def options_for_input(
    options: StorageOptions, applies_to: Sequence[str], except_folders: Sequence[str]
) -> Iterator[None]:
    """Applies options to the URLs that this thread uses in the block.

    Other threads are not affected, so runs that share a worker do not share credentials.

    Args:
        applies_to: The beginnings of the URLs that get the options, such as `s3://`.
        except_folders: The folders that do not get the options, such as the run's output.
    """
    token = _input_options.set(_InputOptions(options, tuple(applies_to), tuple(except_folders)))
    try:
        yield
    finally:
        _input_options.reset(token)


def options_of(url: str) -> StorageOptions:
    """Returns the options that apply to a URL here. Most URLs have none."""
    if isinstance(url, UrlWithOptions):
        return url.options
    current = _input_options.get()
    if current is None or not url.startswith(current.applies_to):
        return {}
    if any(f"{url}/".startswith(f"{folder}/") for folder in current.except_folders):
        return {}
    return current.options


def merged(defaults: StorageOptions, options: StorageOptions) -> dict[str, Any]:
    """Returns `defaults` with `options` on top. Nested tables are merged key by key."""
    result = dict(defaults)
    for key, value in options.items():
        if isinstance(value, Mapping) and isinstance(result.get(key), Mapping):
            value = merged(result[key], value)
        result[key] = value
    return result
