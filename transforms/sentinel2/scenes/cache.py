"""What planning has learned by opening files. The manifest keeps it, so a rerun opens none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from transforms.io.sources import Source
from transforms.io.units import digest
from transforms.staging.values import from_plain, to_plain

_T = TypeVar("_T")


class HeaderCache:
    """`entries` has what this run has asked for. `settings` is all that the answers depend on."""

    def __init__(self, earlier: Mapping[str, Any], settings: object) -> None:
        self._earlier = earlier
        self._settings = digest(settings)
        self.entries: dict[str, Any] = {}

    def get(self, files: Sequence[Source], kind: Any, read: Callable[[], _T]) -> _T:
        key = digest(self._settings, str(kind), [(f.path, f.size, f.modified) for f in files])[:24]
        self.entries[key] = self._earlier[key] if key in self._earlier else to_plain(read(), kind)
        value: _T = from_plain(self.entries[key], kind)
        return value
