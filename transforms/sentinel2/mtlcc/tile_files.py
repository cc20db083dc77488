"""Reads the one record in the TFRecord file of an MTLCC tile.

Inflating is half of the work on a tile. libdeflate takes a quarter less time for it than a stream
does, but it needs the whole file at once, and does not say what is wrong with a damaged one. So it
gets the first try, and every file that it leaves in doubt is read again as a stream.
"""

import contextlib

import deflate
import numpy as np

from schemas import limits
from schemas.errors import BadRecord
from shardmill.errors import DataLossError
from shardmill.format import records
from transforms.io.sources import Source

# A GZIP header starts with these bytes, and then has its flags. Only a file name may be flagged,
# because libdeflate would pass over the header's checksum.
_USUAL_GZIP_STARTS = (b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08")


def serialized_tile(source: Source) -> bytes | memoryview:
    """Returns the data of the file's only record.

    Raises:
        BadRecord: The file is damaged, or does not have exactly one record.
    """
    if source.file_name.lower().endswith(".gz") and source.size <= limits.RECORD:
        with contextlib.suppress(ValueError, deflate.DeflateError):
            return _only_record(_inflated_at_once(source.read()))
    return _streamed(source)


def _inflated_at_once(data: bytes) -> bytearray:
    """Returns the content of a file that is one GZIP stream, and raises an error for any other."""
    stated_size = data[-4:]  # A stream ends with the size of its content.
    size = int.from_bytes(stated_size, "little")
    if not data.startswith(_USUAL_GZIP_STARTS) or size > limits.RECORD:
        raise ValueError
    content = deflate.gzip_decompress(data, size)
    # libdeflate stops after the first stream, and does not say where that ended. It did end with
    # the size of `content`, so if only the file's last bytes give that size, nothing follows it.
    if len(content) != size or data.rfind(stated_size, 0, -1) >= 0:
        raise ValueError
    return content


def _only_record(content: bytearray) -> memoryview:
    """Returns a view of the record's data, and raises `ValueError` unless it is sound and alone."""
    [data] = records.pick_records(np.frombuffer(content, np.uint8), 0, [0])
    if len(data) + records.FRAMING_SIZE != len(content):
        raise ValueError
    return data.data


def _streamed(source: Source) -> bytes:
    """Reads a plain, GZIP or ZLIB file, and says what is wrong with it, if anything is."""
    try:
        with source.open() as file:
            reader = records.read_records(file, source.path, max_record_size=limits.RECORD)
            first, second = next(reader, None), next(reader, None)
    except DataLossError as error:
        place = f"record {error.record} at offset {error.offset}"
        raise BadRecord("damaged tile", error.cause, place) from None
    if second or not first:
        raise BadRecord("not one tile", f"the file has {'several records' if second else 'none'}")
    return first.data
