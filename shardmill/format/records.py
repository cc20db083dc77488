"""The TFRecord container, without TensorFlow.

A record is its length (8 bytes), the length's checksum (4), the data, and the data's checksum (4).
"""

import io
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import google_crc32c

from shardmill import storage
from shardmill.errors import DataLossError, TruncatedError
from shardmill.format.inflate import StreamCutError, StreamError, compression_of, inflated

MAX_RECORD_SIZE = 128 << 20
PROTOBUF_LIMIT = (1 << 31) - 1  # for the shards of a data set, which a job has written

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_EMPTY_ZLIB_END = b"\0\0\0\1"  # the checksum of nothing
FRAMING_SIZE = _HEADER.size + _CHECKSUM.size


class Record(NamedTuple):
    """One record. The offsets count uncompressed bytes, and reading resumes from either."""

    data: bytes
    offset: int
    next_offset: int


def iter_records(
    path: storage.PathLike, offset: int = 0, *, max_record_size: int = MAX_RECORD_SIZE
) -> Iterator[Record]:
    """Yields the records of a plain, GZIP or ZLIB TFRecord file or URL, from `offset` on.

    Raises `FileNotFoundError` at once for a missing file, and `DataLossError` on reaching damage
    or a record longer than `max_record_size` bytes.
    """
    if offset < 0:
        raise ValueError(f"offset must be 0 or more, not {offset}")
    name = os.fspath(path)
    return _read_and_close(storage.open_read(name), name, offset, max_record_size)


def _read_and_close(file: IO[bytes], name: str, offset: int, limit: int) -> Iterator[Record]:
    with file:
        try:
            yield from read_records(file, name, offset=offset, max_record_size=limit)
        except DataLossError as error:
            if not offset or error.record is None:
                raise
            # Only an error needs the record's number in the file, so it is counted only now.
            file.seek(0)
            before = 0
            for record in read_records(file, name, max_record_size=limit):
                if record.offset == offset:
                    break
                if record.next_offset > offset:
                    cause = f"offset {offset} lies inside this record, so reading cannot resume"
                    raise DataLossError(name, cause, before, record.offset) from None
                before += 1
            raise type(error)(name, error.cause, before + error.record, error.offset) from None


def read_records(
    file: IO[bytes],
    name: str,
    *,
    offset: int = 0,
    number: int = 0,
    max_record_size: int = MAX_RECORD_SIZE,
    on_bad_checksum: Callable[[Record], None] | None = None,
) -> Iterator[Record]:
    """Yields the records of an open file from `offset`, where the record `number` starts.

    A record whose length is sound but whose data is not hides nothing behind it. With
    `on_bad_checksum` such a record goes there, and reading continues.
    """
    try:
        stream = _open_at(file, name, offset)
        while header := stream.read(_HEADER.size):
            if len(header) < _HEADER.size:
                raise TruncatedError(name, "the file is cut inside the header", number, offset)
            if not _is_header(header):
                cause = "the length's checksum is wrong"
                if offset == 0:
                    cause = f"not a TFRecord file, or damaged at its start ({cause})"
                raise DataLossError(name, cause, number, offset)
            length = _HEADER.unpack(header)[0]
            if length > max_record_size:
                cause = f"a record of {length:,} bytes is over the limit of {max_record_size:,}"
                raise DataLossError(name, cause, number, offset)
            data = stream.read(length)
            checksum = stream.read(_CHECKSUM.size)
            if len(checksum) < _CHECKSUM.size:
                cause = f"the file is cut inside a record of {length:,} bytes"
                raise TruncatedError(name, cause, number, offset)
            record = Record(data, offset, offset + length + FRAMING_SIZE)
            if _CHECKSUM.unpack(checksum)[0] == _masked_crc(data):
                yield record
            elif on_bad_checksum:
                on_bad_checksum(record)
            else:
                raise DataLossError(name, "the data's checksum is wrong", number, offset)
            offset = record.next_offset
            number += 1
    except StreamError as error:
        kind = TruncatedError if isinstance(error, StreamCutError) else DataLossError
        raise kind(name, str(error), number, offset) from None


def pick_records(data: bytes, first: int, wanted: Sequence[int]) -> list[bytes]:
    """The records of the rising numbers `wanted`, where `data` starts with the number `first`.

    Raises `ValueError` if one is damaged, or if `data` ends before it does.
    """
    among = wanted if isinstance(wanted, range) else set(wanted)
    picked, end = [], 0
    try:
        for number in range(first, wanted[-1] + 1):
            start = end + _HEADER.size
            stop = start + _HEADER.unpack_from(data, end)[0]
            if number in among:
                picked.append(record := data[start:stop])
                if _CHECKSUM.unpack_from(data, stop)[0] != _masked_crc(record):
                    raise ValueError("a checksum is wrong")
            end = stop + _CHECKSUM.size
    except (struct.error, OverflowError):
        raise ValueError("a length is wrong") from None
    return picked


def compression_of_records(head: bytes) -> str | None:
    """How a TFRecord file that starts with these 12 bytes is compressed; None if it is plain."""
    if len(head) < _HEADER.size and not head.endswith(_EMPTY_ZLIB_END):
        return None  # too little to tell, and cut in either case
    # The checksum decides first: a length of 35,615 starts with the very bytes of a GZIP header.
    return None if _is_header(head) else compression_of(head)


def record_at_or_after(file: IO[bytes], target: int) -> tuple[int, int] | None:
    """The offset and number of a plain file's first record at or after the byte `target`.

    Reads headers only. None if the file ends, or is damaged, before that.
    """
    offset = number = 0
    while True:
        file.seek(offset)
        header = file.read(_HEADER.size)
        if offset >= target and header:
            return offset, number
        if not _is_header(header):
            return None
        offset += _HEADER.unpack(header)[0] + FRAMING_SIZE
        number += 1


def framed(data: bytes) -> tuple[bytes, bytes, bytes]:
    """The three pieces that make `data` a record when written one after another."""
    length = len(data).to_bytes(8, "little")
    return length + _CHECKSUM.pack(_masked_crc(length)), data, _CHECKSUM.pack(_masked_crc(data))


def _masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _masked_crc(header[:8])


def _open_at(file: IO[bytes], name: str, offset: int) -> IO[bytes]:
    head = file.read(_HEADER.size)
    if compression := compression_of_records(head):
        stream = inflated(file, compression, head)
        reached = 0
        while reached < offset and (skipped := stream.read(min(offset - reached, 1 << 20))):
            reached += len(skipped)
    else:
        stream = file
        reached = min(offset, file.seek(0, io.SEEK_END)) if offset else 0
        file.seek(reached)
    if reached < offset:
        raise DataLossError(name, f"the data ends at {reached}, before offset {offset}")
    return stream
