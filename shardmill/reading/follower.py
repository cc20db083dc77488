"""Follows TFRecord files that are still being written, such as event logs."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardmill import storage
from shardmill.errors import TruncatedError
from shardmill.format.records import MAX_RECORD_SIZE, Record, read_records


class Follower:
    """Remembers how far it has read in each file, and yields only the records that are new.

    Threads may share one follower. Each record then goes to exactly one of them.

    Args:
        state: The result of an earlier follower's `state()`, to continue where that follower
            stopped.
        max_record_size: A record with more bytes than this raises `DataLossError`.

    Example:
        follower = shardmill.Follower()
        while True:
            for record in follower.read("logs/events.tfrecord"):
                print(len(record.data))
            time.sleep(5)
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

    def read(
        self, path: storage.PathLike, *, storage_options: Mapping[str, Any] | None = None
    ) -> Iterator[Record]:
        """Yields the complete records of a file that this follower has not yielded yet.

        A record that is only half written is left for a later call.

        Args:
            path: The path or URL of a plain, GZIP or ZLIB TFRecord file.
            storage_options: The arguments of the store's client, as in `shardmill.load`.

        Raises:
            DataLossError: The file is damaged, or has shrunk since the last call.

        Example:
            new_records = [record.data for record in follower.read("logs/events.tfrecord")]
        """
        name = storage.with_options(path, storage_options)
        key = os.path.abspath(name) if storage.is_local(name) else str(name)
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
        """Returns `[offset, number of records]` for each file, in a dict that can be saved as JSON.

        Example:
            saved = json.dumps(follower.state())
            follower = shardmill.Follower(json.loads(saved))
        """
        with self._lock:
            return {path: list(place) for path, place in self._places.items()}

    def _claim(self, key: str, record: Record, count: int) -> bool:
        """Moves the file's offset past `record`. Returns False if another thread was first."""
        with self._lock:
            if self._places.get(key, (0, 0))[0] != record.offset:
                return False
            self._places[key] = (record.next_offset, count)
            return True
