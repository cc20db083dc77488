"""Storage options: the credentials, endpoint and other arguments of a store's client.

A URL gets its own options in one of two ways. `with_options` attaches them to the URL, which is
right for a data set, because all its paths are joined to one folder. `options_for_input` applies
them to a block of code, which is right for a job, because its input may name files anywhere.
"""

import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

StorageOptions = Mapping[str, Any]

_SECRET_NAME = re.compile(
    "key|secret|token|passw|credential|auth|cookie|headers|connection_s", re.I
)
_PASSWORD_IN_URL = re.compile(r"://[^/:@]*:([^/]+)@")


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


class InheritingThreadPool(ThreadPoolExecutor):
    """A pool whose calls have the input's options of the thread that submits them."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        inherited = _input_options.get()

        def call() -> Any:
            _input_options.set(inherited)
            return function(*args, **kwargs)

        return super().submit(call)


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


def is_secret(name: str) -> bool:
    """Tells whether an option of this name may hold a credential."""
    return _SECRET_NAME.search(name) is not None


def without_signatures(text: str) -> str:
    """Removes the query, which may be a secret signature, from each web address in a text."""
    return re.sub(r"(https?://[^?]*)\?[^\s']*", r"\1", text)


def without_secrets(text: str, url: str) -> str:
    """Returns the text without the URL's signature, and with `***` for its options' credentials."""
    if without_signatures(url) != url:
        text = without_signatures(text)
    for secret in sorted(_secrets(options_of(url), ""), key=len, reverse=True):
        for spelling in (secret, repr(secret)[1:-1]):
            # A credential of a few letters is masked only where it stands alone.
            edge = r"\b" if len(secret) < 4 and secret.isalnum() else ""
            text = re.sub(edge + re.escape(spelling) + edge, "***", text)
    return text


def _secrets(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, name)
    elif isinstance(value, str):
        yield from _PASSWORD_IN_URL.findall(value)
        if is_secret(name) and value.strip() not in ("", "anon"):
            yield value.strip()


def merged(defaults: StorageOptions, options: StorageOptions) -> dict[str, Any]:
    """Returns `defaults` with `options` on top. Nested tables are merged key by key."""
    result = dict(defaults)
    for key, value in options.items():
        if isinstance(value, Mapping) and isinstance(result.get(key), Mapping):
            value = merged(result[key], value)
        result[key] = value
    return result
