"""Inflates a GZIP file in a thread of its own, a little ahead of the thread that reads it.

One GZIP stream can only be inflated by one core, which limits how fast a tarball is decoded. So
that core does nothing else, and another thread walks through the members.
"""

import collections
import contextvars
import io
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from shardmill.format.inflate import Inflater

# The reads are large, because after each one the thread waits for the GIL behind decoding threads.
_READ_BYTES = 2 << 20
_BLOCK_BYTES = 4 * _READ_BYTES
_BLOCKS_AHEAD = 2


class InflatedAhead:
    """The uncompressed content of a GZIP file. Nothing else may use the file until `close`.

    If the file is damaged, the error is raised by the `read` that reaches the block in which the
    damage was noticed, and no sooner. So all earlier blocks can still be read.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._inflater = Inflater(file, "gzip", read_size=_READ_BYTES)
        self._block = io.BytesIO()
        self._position = 0
        self._has_ended = False
        self._thread = ThreadPoolExecutor(1, "inflate")
        self._coming = collections.deque(self._request_block() for _ in range(_BLOCKS_AHEAD))

    def read(self, size: int) -> bytes:
        """Returns the next `size` bytes, or fewer at the end of the content."""
        data = self._block.read(size)
        if len(data) == size:
            return data
        joined = io.BytesIO()
        joined.write(data)
        while joined.tell() < size and self._take_next_block():
            joined.write(self._block.read(size - joined.tell()))
        return joined.getvalue()

    def position_in_file(self) -> int:
        """Returns how many compressed bytes it took to get the content that is being read."""
        return self._position

    def close(self) -> None:
        """Ends the thread, and leaves the file open."""
        self._thread.shutdown(cancel_futures=True)

    def _take_next_block(self) -> bool:
        """Waits for the next block. Returns False at the end of the content."""
        block, self._position = self._coming.popleft().result()
        self._coming.append(self._request_block())
        self._block = io.BytesIO(block)
        return bool(block)

    def _request_block(self) -> Future[tuple[bytes, int]]:
        # The caller's context holds the store's options, and the checks that a failed read goes to.
        return self._thread.submit(contextvars.copy_context().run, self._inflate_block)

    def _inflate_block(self) -> tuple[bytes, int]:
        # Blocks are requested past the end too. Nobody waits for those, so a read that failed in
        # one of them would be reported only if it happened soon enough.
        block = b"" if self._has_ended else self._inflater.next_block(_BLOCK_BYTES)
        self._has_ended = not block
        return block, self._file.tell()
