"""Finds the recordings in an audio file, and checks that each is as long as it states.

A file usually holds one recording, but it holds several if files were joined end to end. The
decoders would stop after the first recording or blur the joints, so they are given one recording at
a time. Many decoders also accept a file that was cut short, so the sizes are checked here.
"""

import math
import re
import zlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from schemas.errors import BadRecord
from transforms.audio import frame_streams
from transforms.audio.byte_range import ByteRange
from transforms.audio.frame_streams import after_tags

# A program that writes to a pipe puts this size, or a larger one, into the header.
UNKNOWN_SIZE = 0x7FFF0000
# This many unknown bytes may follow a recording before the file counts as damaged.
_STRAY_BYTES = 4096
_HEADERS = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b".snd", b"dns.", b"caff", b"NIST")
# Matroska and ASF files begin with these bytes. They may hold MP3 frames, but are not MP3 files.
_OTHER_CONTAINERS = (b"\x1aE\xdf\xa3", b"0&\xb2u")
# The product of these fields of a NIST header is the size of the sound in bytes.
_NIST_FACTORS = (b"sample_count", b"channel_count", b"sample_n_bytes")
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Recording(NamedTuple):
    """One recording of a file.

    Attributes:
        data: The recording's bytes.
        demuxer: FFmpeg's name for the format, if only FFmpeg may decode the recording. With None,
            the faster decoders are tried first.
    """

    data: ByteRange
    demuxer: str | None = None


def recordings(data: ByteRange) -> Iterator[Recording]:
    """Yields the recordings of the file `data` in order.

    Raises:
        BadRecord: A recording is cut short or damaged.
    """
    offset = 0
    while (offset := after_tags(data, offset)) < data.size:
        rest = data.part(offset, data.size)
        head = rest.at(0, 12)
        demuxer = None
        if head[:4] == b"RIFF" and head[8:] == b"WAVE":
            size, demuxer = _wav_size_and_demuxer(rest)
        elif (stated := _stated_size(rest)) is not None:
            size = _checked_end(rest, stated)
        elif head[:4] == b"OggS":
            size = _ogg_link_size(rest)
        elif head[:4] == b"fLaC":
            # A joined FLAC file begins with the same mark, and the header of its first block.
            size = min(rest.find(b"fLaC%c\0\0\x22" % last, 4) for last in (0, 128))
            demuxer = "flac" if _flac_has_more_frames(rest.part(0, size)) else None
        elif head[4:8] == b"ftyp":
            size, demuxer = _mp4_size(rest), "mov"
        elif head[:4] in _HEADERS + _OTHER_CONTAINERS:
            size = rest.size
        elif (start := frame_streams.first_frame(rest, 0, 16 * _STRAY_BYTES)) is not None:
            for stream in frame_streams.streams(rest, start):
                yield Recording(rest.part(stream.start, stream.end), stream.first.demuxer)
            size = _next_file_start(rest, stream.end)
            offset += size
            continue
        elif offset and _is_filler(rest):
            return
        else:
            size = rest.size
        yield Recording(rest.part(0, size), demuxer)
        offset += size


def _is_filler(data: ByteRange) -> bool:
    """Returns whether bytes after a recording can be ignored: they are few, or begin with zeros."""
    return data.size <= _STRAY_BYTES or not any(data.at(0, 256 * _STRAY_BYTES))


def _next_file_start(data: ByteRange, stated_end: int) -> int:
    """Returns where a joined file begins after `stated_end`, or `data.size` if none does.

    One byte of padding may lie between the two files.
    """
    if not 12 < stated_end < data.size:
        return data.size
    for end in (stated_end, stated_end + 1):
        if data.at(after_tags(data, end), 4) in (*_HEADERS, b"OggS", b"fLaC"):
            return end
    return data.size


def _checked_end(data: ByteRange, stated: int) -> int:
    """Returns the end of a recording that states its size, or raises if the size is wrong."""
    if stated > data.size + 8:  # Some writers count the header twice.
        raise BadRecord("cut clip", f"the file has only {data.size:,} of {stated:,} bytes")
    next_start, rest = (
        _next_file_start(data, stated),
        data.part(after_tags(data, stated), data.size),
    )
    if next_start == data.size and not _is_filler(rest):
        raise BadRecord(
            "damaged clip", f"the header states {stated:,} bytes, and {rest.size:,} more follow"
        )
    return next_start


def _wav_size_and_demuxer(data: ByteRange) -> tuple[int, str | None]:
    """Returns the size in bytes of the WAV file at the start of `data`, and its demuxer or None."""
    offset = 12
    while len(head := data.at(offset, 8)) == 8:
        size = int.from_bytes(head[4:], "little")
        offset += 8 + size + size % 2
        if head[:4] == b"data":
            break
    else:
        return data.size, None
    if offset >= data.size:
        return data.size, None
    next_start = _next_file_start(data, 8 + int.from_bytes(data.at(4, 4), "little"))
    # Not every writer pads a chunk to an even size.
    if next_start < data.size or any(_begins_chunk(data, at) for at in (offset, offset - size % 2)):
        return next_start, None
    if not size:  # The recorder never came back to write the size into the header.
        return data.size, "wav"
    rest = data.part(after_tags(data, offset), data.size)
    if size < UNKNOWN_SIZE and not _is_filler(rest):
        detail = f"the header states {size:,} bytes of sound, and {rest.size:,} more follow"
        raise BadRecord("damaged clip", detail)
    return data.size, None


def _begins_chunk(data: ByteRange, offset: int) -> bool:
    """Returns whether a RIFF chunk begins at `offset`: a printable name, and a size that fits."""
    head = data.at(offset, 8)
    fits = offset + 8 + int.from_bytes(head[4:], "little") <= data.size + 1
    return len(head) == 8 and fits and all(32 <= byte < 127 for byte in head[:4])


def _mp4_size(data: ByteRange) -> int:
    """Returns the size in bytes of the MP4 file at the start of `data`, by walking its boxes."""
    offset = 0
    while len(head := data.at(offset, 16)) >= 8:
        if offset and (head[4:8] == b"ftyp" or not head[4:8].isalnum() or head[:3] == b"TAG"):
            return offset
        size = int.from_bytes(head[:4])
        size = int.from_bytes(head[8:]) if size == 1 else size
        if size < 8:  # The box runs to the end of the file.
            break
        offset += size
        if offset > data.size and head[4:8] in (b"mdat", b"moof", b"moov"):
            raise BadRecord("cut clip", f"the file has only {data.size:,} of {offset:,} bytes")
    return data.size


def _ogg_link_size(data: ByteRange) -> int:
    """Returns the size in bytes of the first recording, or link, of a chained Ogg file.

    Every page's number and checksum is checked here, because decoders skip a damaged or lost page
    without an error.
    """
    offset, has_begun = 0, False
    numbers: dict[bytes, int] = {}
    while (head := data.at(offset, 27 + 255))[:4] == b"OggS":
        size = 27 + head[26] + sum(head[27 : 27 + head[26]]) if len(head) > 26 else 27
        if offset + size > data.size:
            raise BadRecord("cut clip", "the file ends within a page")
        is_first = head[5] & 2
        if is_first and has_begun:
            break
        has_begun = not is_first
        stream, number = head[14:18], int.from_bytes(head[18:22], "little")
        # A recording of a broadcast jumps from the header pages, which state no position, to a
        # late page. So page numbers must be consecutive only from the first page with a position.
        if numbers.get(stream, number) != number or not _has_right_checksum(data.at(offset, size)):
            raise BadRecord("damaged clip", f"a page is lost or altered at byte {offset:,}")
        if any(head[6:14]) and head[6:14] != b"\xff" * 8:
            numbers[stream] = number + 1
        elif stream in numbers:
            numbers[stream] += 1
        offset += size
    following = after_tags(data, offset)
    if data.at(following, 4) != b"OggS" and data.find(b"OggS\0", following) < data.size:
        raise BadRecord("damaged clip", f"a page is lost or altered at byte {offset:,}")
    return offset


def _has_right_checksum(page: bytes) -> bool:
    """Returns whether an Ogg page matches its checksum.

    Ogg's checksum is zlib's CRC-32 with the bits in reverse order, and without zlib's inversions.
    """
    blanked = (page[:22] + bytes(4) + page[26:]).translate(_BITS_REVERSED)
    checksum = zlib.crc32(blanked, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4).translate(_BITS_REVERSED) == page[22:26]


def _stated_size(data: ByteRange) -> int | None:
    """Returns the size in bytes that an AIFF, AU, RF64, Wave64, CAF or NIST file states.

    The result is None for other formats, and for a header that leaves the size open.
    """
    head = data.at(0, 28)
    match head[:4]:
        case b"FORM":
            return _size_if_known(head[4:8], "big", 8)
        case b".snd":
            return _size_if_known(head[8:12], "big", int.from_bytes(head[4:8]))
        case b"RF64":
            return _size_if_known(head[20:28], "little", 8)
        case b"riff":
            return _size_if_known(head[16:24], "little", 0)
        case b"caff":
            return _caf_size(data)
        case b"NIST":
            return _nist_size(data.at(0, 1024))
    return None


def _flac_has_more_frames(data: ByteRange) -> bool:
    """Returns whether a FLAC file has another frame after the samples that its header states."""
    block, samples = int.from_bytes(data.at(10, 2)), int.from_bytes(data.at(21, 5)) % 2**36
    offset, is_last = 4, False
    while not is_last and len(head := data.at(offset, 4)) == 4:
        offset, is_last = offset + 4 + int.from_bytes(head[1:]), head[0] > 127
    first, number = data.at(offset, 4), math.ceil(samples / max(block, 1))
    if first[:2] != b"\xff\xf8" or len(first) < 4 or not 0 < number < 0x110000:
        return False
    # The pattern matches a frame header: the sync code, the size of a full or a last block at this
    # sample rate, any channels of this sample width, and the frame's number, encoded like UTF-8.
    sizes = bytes([first[2], 0x60 | first[2] & 15, 0x70 | first[2] & 15])
    channels = bytes(range(first[3] & 15, 0xB0, 16))
    parts = map(re.escape, (sizes, channels, chr(number).encode("utf-8", "surrogatepass")))
    frame = re.compile(b"\xff\xf8[%s][%s]%s" % tuple(parts))
    return any(frame.search(data.at(at, 2**20 + 8)) for at in range(offset, data.size, 2**20))


def _size_if_known(field: bytes, order: Literal["big", "little"], header_bytes: int) -> int | None:
    """Returns the number in a header's size field plus `header_bytes`, or None if it is left open.

    A program that writes to a pipe cannot go back to fill in the size. It leaves 0 in the field, or
    about the largest number that fits.
    """
    size = int.from_bytes(field, order)
    return size + header_bytes if 0 < size < 0x7F << 8 * (len(field) - 1) else None


def _caf_size(data: ByteRange) -> int | None:
    """Returns the size in bytes of a CAF file, or None if a chunk leaves its size open."""
    offset, has_sound = 8, False
    while len(head := data.at(offset, 12)) == 12:
        if has_sound and (head[:4] == b"caff" or not head[:4].isalpha() or any(head[4:8])):
            break
        size = int.from_bytes(head[4:], signed=True)
        if size < 0:
            return None
        offset, has_sound = offset + 12 + size, has_sound or head[:4] == b"data"
    return offset


def _nist_size(head: bytes) -> int | None:
    """Returns the size in bytes of a NIST file, or None if it is compressed or states no size."""
    fields = dict(re.findall(rb"(\w+) -\w+ (\d{1,15})\s", head))
    is_stated = head[8:15].strip().isdigit() and fields.keys() >= {*_NIST_FACTORS}
    if not is_stated or b"shorten" in head:
        return None
    return int(head[8:15]) + math.prod(int(fields[name]) for name in _NIST_FACTORS)
