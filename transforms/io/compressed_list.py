"""A list that keeps its items compressed, for what a run must know about each of its files."""

import base64
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

from isal import isal_zlib

_T = TypeVar("_T")
_BLOCK_ITEMS = 1000


class CompressedList(Sequence[_T]):
    """A list that only grows, and that takes some tens of bytes for an item instead of hundreds.

    The items are kept as blocks of compressed JSON, so every pass over the list makes new objects.
    Reading an item by its index inflates a whole block. A subclass says how its items become JSON.
    """

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._blocks: list[tuple[int, bytes]] = []  # each with the number of its items
        self._pending: list[Any] = []
        for item in items:
            self.append(item)
        self._close_block()

    @staticmethod
    def to_row(item: _T, /) -> Any:
        """Returns an item as values that JSON can hold."""
        raise NotImplementedError

    @staticmethod
    def from_row(row: Any, /) -> _T:
        """Undoes `to_row`."""
        raise NotImplementedError

    def append(self, item: _T) -> None:
        self._pending.append(self.to_row(item))
        if len(self._pending) == _BLOCK_ITEMS:
            self._close_block()

    def __iadd__(self, other: Self) -> Self:
        self._close_block()
        self._blocks += other._all_blocks()
        return self

    def __len__(self) -> int:
        return sum(count for count, _ in self._blocks) + len(self._pending)

    def __iter__(self) -> Iterator[_T]:
        for _, block in self._all_blocks():
            yield from map(self.from_row, _rows_of(block))

    def __reversed__(self) -> Iterator[_T]:
        for _, block in reversed(self._all_blocks()):
            yield from map(self.from_row, reversed(_rows_of(block)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        return next(itertools.islice(self, range(len(self))[index], None))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def with_sorted_blocks(self) -> Self:
        """Returns a copy that does not depend on the order in which lists were added together."""
        result = type(self)()
        result._blocks = sorted(self._all_blocks())
        return result

    def to_json(self) -> list[tuple[int, str]]:
        """Returns the list, still compressed, as values that `from_json` reads back."""
        return [(count, base64.b64encode(block).decode()) for count, block in self._all_blocks()]

    @classmethod
    def from_json(cls, entry: Iterable[tuple[int, str]]) -> Self:
        result = cls()
        result._blocks = [(count, base64.b64decode(text)) for count, text in entry]
        return result

    def _all_blocks(self) -> list[tuple[int, bytes]]:
        return [*self._blocks, _block_of(self._pending)] if self._pending else self._blocks

    def _close_block(self) -> None:
        if self._pending:
            self._blocks.append(_block_of(self._pending))
            self._pending = []


def _block_of(rows: list[Any]) -> tuple[int, bytes]:
    return len(rows), isal_zlib.compress(json.dumps(rows, allow_nan=False).encode(), 1)


def _rows_of(block: bytes) -> list[Any]:
    rows: list[Any] = json.loads(isal_zlib.decompress(block))
    return rows
