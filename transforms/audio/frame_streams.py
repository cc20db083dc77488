"""ID3 and APE tags, which taggers put around sound of any format."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from schemas.errors import BadRecord
from transforms.audio.byte_range import ByteRange


def tag_size(head: bytes) -> int:
    """Of the tag that these 32 bytes begin, or 0."""
    if head[:3] == b"ID3" and len(head) >= 10 and head[3] < 5 and max(head[6:10]) < 128:
        size = head[6] << 21 | head[7] << 14 | head[8] << 7 | head[9]
        return size + (20 if head[5] & 0x10 else 10)
    if head[:8] == b"APETAGEX" and len(head) >= 32:
        is_header = head[23] & 0x20
        return 32 + (int.from_bytes(head[12:16], "little") if is_header else 0)
    return 128 if head[:3] == b"TAG" else 0


def after_tags(data: ByteRange, offset: int) -> int:
    while size := tag_size(data.at(offset, 32)):
        offset += size
    return min(offset, data.size)


# MP3 and AAC files, which are bare frames in a row, divided into the recordings that they join.
#
# FFmpeg takes such a file for one recording. It plays each later encoder's delay as a gap, and passes
# over lost frames.


_HEAD_BYTES = 64  # holds a frame's header, and the count of frames where it states one
_KILOBITS_PER_SECOND = {  # by whether it is MPEG-1, and the layer
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}


class _Frame(NamedTuple):
    size: int
    demuxer: str
    layout: tuple[int, ...]  # what the frames of one recording share
    xing_offset: int = 0  # where a Xing header would lie


@dataclasses.dataclass
class FrameStream:
    """`stated_count` is the count of frames in its first frame, or 0."""

    first: _Frame
    start: int
    end: int
    stated_count: int
    count: int = 0


def first_frame(data: ByteRange, offset: int, limit: int) -> int | None:
    """The first offset below `limit` that begins three like frames, which chance hardly does."""
    while offset < limit:
        block = data.at(offset, min(4096, limit - offset))
        if not block:
            break
        found = -1
        while (found := block.find(b"\xff", found + 1)) >= 0:
            if _begins_frames(data, offset + found):
                return offset + found
        offset += len(block)
    return None


def streams(data: ByteRange, offset: int) -> Iterator[FrameStream]:
    stream = None
    while offset < data.size:
        head = data.at(offset, _HEAD_BYTES)
        frame = _parse_frame(head)
        if frame is None:
            if size := tag_size(head):
                if stream:
                    yield _checked_complete(stream)
                stream, offset = None, offset + size
                continue
            following = first_frame(data, offset, data.size)
            if following is None:
                break
            if (
                stream
                and not stream.stated_count
                and not _is_between_recordings(data, offset, following)
            ):
                raise BadRecord("damaged clip", f"bytes {offset:,} to {following:,} are no sound")
            if stream:
                yield _checked_complete(stream)
            stream, offset = None, following
            continue
        if offset + frame.size > data.size:
            raise BadRecord("cut clip", "it ends within a frame")
        stated_count = _stated_frame_count(head, frame)
        if stream and (stated_count is not None or _ends_before(stream, frame, head)):
            yield _checked_complete(stream)
            stream = None
        stream = stream or FrameStream(frame, offset, offset, stated_count or 0)
        stream.count += 1
        stream.end = offset = offset + frame.size
    if stream:
        yield _checked_complete(stream)


def _checked_complete(stream: FrameStream) -> FrameStream:
    if stream.count < stream.stated_count:
        raise BadRecord(
            "cut clip", f"{stream.count - 1:,} of {stream.stated_count:,} frames of sound"
        )
    return stream


def _ends_before(stream: FrameStream, frame: _Frame, head: bytes) -> bool:
    if frame.layout != stream.first.layout:
        return True
    # A frame that borrows no bits from earlier ones can begin a recording.
    return (
        bool(stream.stated_count)
        and stream.count == stream.stated_count + 1
        and head[4 if head[1] & 1 else 6] == 0
    )


def _is_between_recordings(data: ByteRange, start: int, end: int) -> bool:
    head = data.at(end, _HEAD_BYTES)
    frame = _parse_frame(head)
    if frame and _stated_frame_count(head, frame) is not None:
        return True
    gap = data.part(start, end)
    return any(gap.find(mark, 0) < gap.size for mark in (b"APETAGEX", b"LYRICSBEGIN"))


def _begins_frames(data: ByteRange, offset: int) -> bool:
    layouts: set[tuple[int, ...]] = set()
    for number in range(3):
        frame = _parse_frame(data.at(offset, 8))
        if frame is None:
            return number == 2 and offset == data.size and len(layouts) == 1
        layouts.add(frame.layout)
        offset += frame.size
    return len(layouts) == 1


def _stated_frame_count(head: bytes, frame: _Frame) -> int | None:
    """None for a frame of sound, and 0 for an encoder's header that was never filled in."""
    at = frame.xing_offset
    if at and head[at : at + 4] in (b"Xing", b"Info"):
        return int.from_bytes(head[at + 8 : at + 12]) if head[at + 7] & 1 else 0
    return int.from_bytes(head[50:54]) if at and head[36:40] == b"VBRI" else None


def _parse_frame(head: bytes) -> _Frame | None:
    if len(head) < 7 or head[0] != 0xFF:
        return None
    if head[1] & 0xF6 != 0xF0:
        return _parse_mpeg_frame(head[1], head[2], head[3] >> 6 == 3)
    size = int.from_bytes(head[3:6]) >> 5 & 0x1FFF
    return _Frame(size, "aac", (head[2] & 0xFD, head[3] >> 6)) if size > 7 else None


@functools.cache
def _parse_mpeg_frame(second: int, third: int, is_mono: bool) -> _Frame | None:
    version, layer = second >> 3 & 3, 4 - (second >> 1 & 3)
    bits_index, rate_index, padding = third >> 4, third >> 2 & 3, third >> 1 & 1
    if second < 0xE0 or version == 1 or layer == 4 or bits_index in (0, 15) or rate_index == 3:
        return None
    is_mpeg1 = version == 3
    rate = (44_100, 48_000, 32_000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    bits = 1000 * _KILOBITS_PER_SECOND[is_mpeg1, layer][bits_index - 1]
    if layer == 1:
        size = 4 * (12 * bits // rate + padding)
    else:
        size = (144 if is_mpeg1 or layer == 2 else 72) * bits // rate + padding
    xing_offset = ((21, 13), (36, 21))[is_mpeg1][is_mono]
    return _Frame(size, "mp3", (layer, rate, is_mono), xing_offset if layer == 3 else 0)
