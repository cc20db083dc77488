"""Reads and writes the TFRecord container without TensorFlow.

A record consists of its length (8 bytes), the length's checksum (4 bytes), the data, and the data's
checksum (4 bytes).
"""

import io
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeVar

import google_crc32c
import numpy as np

from shardmill import storage
from shardmill.errors import DataLossError, TruncatedError
from shardmill.format import file_kinds
from shardmill.format.inflate import StreamCutError, StreamError, compression_of, inflated

MAX_RECORD_SIZE = 128 << 20
# The shards that a job has written are trusted to hold records up to protobuf's own limit.
PROTOBUF_LIMIT = (1 << 31) - 1

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_EMPTY_ZLIB_END = b"\0\0\0\1"  # An empty ZLIB stream ends with this checksum.
FRAMING_SIZE = _HEADER.size + _CHECKSUM.size

# A view is a uint8 array, because google-crc32c 1.6 takes an array but not a `memoryview`.
_BytesOrView = TypeVar("_BytesOrView", bytes, np.ndarray)


class Record(NamedTuple):
    """One record of a TFRecord file.

    Both offsets count uncompressed bytes, and `iter_records` can start at either.

    Attributes:
        data: The record's content, such as a serialized `tf.train.Example`.
        offset: Where the record starts.
        next_offset: Where the next record starts.

    Example:
        first = next(shardmill.iter_records("events.tfrecord"))
        rest = shardmill.iter_records("events.tfrecord", first.next_offset)
    """

    data: bytes
    offset: int
    next_offset: int


def iter_records(
    path: storage.PathLike,
    offset: int = 0,
    *,
    max_record_size: int = MAX_RECORD_SIZE,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Record]:
    """Returns an iterator over the records of a plain, GZIP or ZLIB TFRecord file.

    Args:
        path: The file's path or URL. The compression is recognized from the content.
        offset: Where to start, in uncompressed bytes. Pass 0, or an offset from a `Record`.
        max_record_size: The size of the largest record to accept, in bytes.
        storage_options: The arguments of the store's client, as in `shardmill.load`.

    Raises:
        FileNotFoundError: The file is missing. The call itself raises this.
        DataLossError: The iterator has reached damage, or a record that is too large.

    Example:
        for record in shardmill.iter_records("events.tfrecord"):
            print(record.offset, len(record.data))
    """
    if offset < 0:
        raise ValueError(f"offset must be 0 or more, not {offset}")
    name = storage.with_options(path, storage_options)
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
    """Yields the records of an open TFRecord file, which may be compressed.

    Args:
        file: The file, at its start.
        name: The file's name, for error messages.
        offset: Where to start, in uncompressed bytes.
        number: The number of the record that starts at `offset`, for error messages.
        max_record_size: The size of the largest record to accept, in bytes.
        on_bad_checksum: A function that gets each record whose data is damaged but whose length is
            sound. Reading then continues with the next record. Without this function, such a record
            raises `DataLossError`.
    """
    try:
        stream = _open_at(file, name, offset)
        while header := stream.read(_HEADER.size):
            if len(header) < _HEADER.size:
                raise TruncatedError(name, "the file is cut inside the header", number, offset)
            if not _is_header(header):
                cause = "the length's checksum is wrong" if offset else _wrong_start(name, header)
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


def pick_records(data: _BytesOrView, first: int, wanted: Sequence[int]) -> list[_BytesOrView]:
    """Returns the data of some of the records in an uncompressed part of a file.

    Args:
        data: The bytes of consecutive records. If this is a uint8 array, the records are returned
            as views of the array, and are not copied.
        first: The number of the first record in `data`.
        wanted: The ascending numbers of the records to return.

    Raises:
        ValueError: A wanted record is damaged, or `data` ends too early.
    """
    among = wanted if isinstance(wanted, range) else set(wanted)
    buffer: Any = data  # NumPy's stubs declare that an array is a buffer only from Python 3.12 on.
    picked, end = [], 0
    try:
        for number in range(first, wanted[-1] + 1):
            start = end + _HEADER.size
            stop = start + _HEADER.unpack_from(buffer, end)[0]
            if number in among:
                picked.append(record := data[start:stop])
                is_sound = _CHECKSUM.unpack_from(buffer, stop)[0] == _masked_crc(record)
                if not (is_sound and _is_header(bytes(data[end:start]))):
                    raise ValueError("a checksum is wrong")
            end = stop + _CHECKSUM.size
    except (struct.error, OverflowError):
        raise ValueError("a length is wrong") from None
    return picked


def compression_of_records(head: bytes) -> str | None:
    """Returns `gzip`, `zlib` or None for a TFRecord file whose first 12 bytes are `head`."""
    if len(head) < _HEADER.size and not head.endswith(_EMPTY_ZLIB_END):
        return None  # There are too few bytes to tell, and the file is cut short in either case.
    # The checksum is tested first, because a plain file whose first record has 35,615 bytes starts
    # with the same two bytes as a GZIP file.
    return None if _is_header(head) else compression_of(head)


def record_at_or_after(file: IO[bytes], target: int) -> tuple[int, int] | None:
    """Returns the offset and number of the first record that starts at or after the byte `target`.

    The file must be uncompressed, and only the records' headers are read. Returns None if the file
    ends or is damaged before such a record.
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
    """Returns the header, the data and the checksum, which make a record when written in turn."""
    length = len(data).to_bytes(8, "little")
    return length + _CHECKSUM.pack(_masked_crc(length)), data, _CHECKSUM.pack(_masked_crc(data))


def _masked_crc(data: bytes | np.ndarray) -> int:
    """Returns the CRC-32C of `data`, rotated and offset as the TFRecord format prescribes."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _wrong_start(name: str, head: bytes) -> str:
    """Says why a file does not start with a record. It may be another kind of file altogether."""
    kind = file_kinds.describe(name, head)
    if kind and "TFRecord" not in kind:
        return f"not a TFRecord file, but {kind}"
    return "not a TFRecord file, or damaged at its start (the length's checksum is wrong)"


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _masked_crc(header[:8])


def _open_at(file: IO[bytes], name: str, offset: int) -> IO[bytes]:
    """Returns the uncompressed content of `file` as a stream that is positioned at `offset`."""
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
