"""Follow TFRecord files that are still being written, such as event logs."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence

from shardmill import storage
from shardmill.errors import TruncatedError
from shardmill.format.records import MAX_RECORD_SIZE, Record, read_records


class Follower:
    """Remembers an offset for each file, and yields only what is new.

    Threads may share one follower: each record goes to exactly one of them.
    """

    def __init__(
        self,
        state: Mapping[str, Sequence[int]] | None = None,
        *,
        max_record_size: int = MAX_RECORD_SIZE,
    ) -> None:
        self._places = {path: (offset, number) for path, (offset, number) in (state or {}).items()}
        self._max_record_size = max_record_size
        self._lock = threading.Lock()

    def read(self, path: storage.PathLike) -> Iterator[Record]:
        """Yields the whole records that `path` has gained. A half-written one waits its turn.

        Raises `DataLossError` for real damage, and for a file that has shrunk.
        """
        name = os.fspath(path)
        key = os.path.abspath(name) if storage.is_local(name) else name
        with self._lock:
            offset, number = self._places.get(key, (0, 0))
        with storage.open_read(name) as file:
            try:
                for record in read_records(
                    file, name, offset=offset, number=number, max_record_size=self._max_record_size
                ):
                    number += 1
                    if self._claim(key, record, number):
                        yield record
            except TruncatedError:
                return

    def state(self) -> dict[str, list[int]]:
        """Each file's offset and record count, fit for JSON. `Follower(state)` continues there."""
        with self._lock:
            return {path: list(place) for path, place in self._places.items()}

    def _claim(self, key: str, record: Record, count: int) -> bool:
        with self._lock:
            if self._places.get(key, (0, 0))[0] != record.offset:
                return False
            self._places[key] = (record.next_offset, count)
            return True
