"""A list of splits gives a list of readers, as in TFDS."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from shardmill.storage import PathLike

_Options = ParamSpec("_Options")
_Reader = TypeVar("_Reader")


class _Opener(Protocol[_Options, _Reader]):
    @overload
    def __call__(
        self, path: PathLike, split: str, *args: _Options.args, **options: _Options.kwargs
    ) -> _Reader: ...

    @overload
    def __call__(
        self,
        path: PathLike,
        split: list[str] | tuple[str, ...],
        *args: _Options.args,
        **options: _Options.kwargs,
    ) -> list[_Reader]: ...


def one_or_several(
    open_one: Callable[Concatenate[PathLike, str, _Options], _Reader],
) -> _Opener[_Options, _Reader]:
    @functools.wraps(open_one)
    def opened(path: PathLike, split: Any, **options: Any) -> Any:
        one = functools.partial(cast(Any, open_one), path, **options)
        return list(map(one, split)) if isinstance(split, list | tuple) else one(split)

    return cast(_Opener[_Options, _Reader], opened)
