"""Divides MP3 and AAC files into the recordings that they join, and steps over tags.

Such a file has no container. It is a row of frames, each with a small header, so two files can be
joined by appending one to the other. FFmpeg takes the result for one recording: it plays the delay
of each later encoder as a gap, and it passes over lost frames without an error. So this module
walks the frame headers itself.

ID3 and APE tags come from MP3, but tagging programs put them around sound of any format.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from schemas.errors import BadRecord
from transforms.audio.byte_range import ByteRange

# This many bytes hold a frame's header, and an encoder's count of frames if the frame has one.
_HEAD_BYTES = 64
# The bit rates that a header can name. A key is whether the frame is MPEG-1, and its layer.
_KILOBITS_PER_SECOND = {
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}


def tag_size(head: bytes) -> int:
    """Returns the size in bytes of the ID3 or APE tag that begins with `head`, or 0 if none does.

    `head` needs 32 bytes for every kind of tag to be recognized.
    """
    if head[:3] == b"ID3" and len(head) >= 10 and head[3] < 5 and max(head[6:10]) < 128:
        size = head[6] << 21 | head[7] << 14 | head[8] << 7 | head[9]
        return size + (20 if head[5] & 0x10 else 10)
    if head[:8] == b"APETAGEX" and len(head) >= 32:
        is_header = head[23] & 0x20
        return 32 + (int.from_bytes(head[12:16], "little") if is_header else 0)
    return 128 if head[:3] == b"TAG" else 0


def after_tags(data: ByteRange, offset: int) -> int:
    """Returns the first offset from `offset` on at which no tag begins."""
    while size := tag_size(data.at(offset, 32)):
        offset += size
    return min(offset, data.size)


class _Frame(NamedTuple):
    """What the header of one frame says.

    Attributes:
        size: The size of the frame in bytes, including its header.
        demuxer: FFmpeg's name for the format, which is `mp3` or `aac`.
        layout: The settings that all frames of one recording share, such as the sample rate.
        xing_offset: Where in the frame a Xing header would begin, or 0 if the format has none.
    """

    size: int
    demuxer: str
    layout: tuple[int, ...]
    xing_offset: int = 0


@dataclasses.dataclass
class FrameStream:
    """The consecutive frames that make up one recording.

    Attributes:
        first: The header of the first frame.
        start: The offset of the first frame.
        end: The offset just after the last frame.
        stated_count: The count of frames that the encoder wrote into the first frame, or 0.
        count: The count of frames that were found, including the first.
    """

    first: _Frame
    start: int
    end: int
    stated_count: int
    count: int = 0


def first_frame(data: ByteRange, offset: int, limit: int) -> int | None:
    """Returns the offset of the first frame between `offset` and `limit`, or None.

    Other bytes can look like a frame header by chance, so a frame counts only if two more frames of
    the same layout follow it.
    """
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
    """Yields each recording in `data`, beginning with the frame at `offset`.

    A recording ends at a tag, at an encoder's header, at a change of layout, or after the count of
    frames that it states.

    Raises:
        BadRecord: A recording is cut short, or has other bytes among its frames.
    """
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
            raise BadRecord("cut clip", "the file ends within a frame")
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
    """Returns `stream`, or raises `BadRecord` if it has fewer frames than it states."""
    if stream.count < stream.stated_count:
        detail = f"the file has only {stream.count - 1:,} of {stream.stated_count:,} frames"
        raise BadRecord("cut clip", detail)
    return stream


def _ends_before(stream: FrameStream, frame: _Frame, head: bytes) -> bool:
    """Returns whether `frame`, whose first bytes are `head`, begins the next recording."""
    if frame.layout != stream.first.layout:
        return True
    if not stream.stated_count or stream.count != stream.stated_count + 1:
        return False
    # Only a frame that borrows no bits from earlier frames can begin a recording. The amount that
    # it borrows follows the header, and the two bytes of the checksum if there is one.
    has_checksum = not head[1] & 1
    return head[6 if has_checksum else 4] == 0


def _is_between_recordings(data: ByteRange, start: int, end: int) -> bool:
    """Returns whether the bytes from `start` to `end` part two recordings, and are no damage."""
    head = data.at(end, _HEAD_BYTES)
    frame = _parse_frame(head)
    if frame and _stated_frame_count(head, frame) is not None:
        return True
    gap = data.part(start, end)
    return any(gap.find(mark, 0) < gap.size for mark in (b"APETAGEX", b"LYRICSBEGIN"))


def _begins_frames(data: ByteRange, offset: int) -> bool:
    """Returns whether three frames of one layout begin at `offset`, or two that end the file."""
    layouts: set[tuple[int, ...]] = set()
    for number in range(3):
        frame = _parse_frame(data.at(offset, 8))
        if frame is None:
            return number == 2 and offset == data.size and len(layouts) == 1
        layouts.add(frame.layout)
        offset += frame.size
    return len(layouts) == 1


def _stated_frame_count(head: bytes, frame: _Frame) -> int | None:
    """Returns the count of frames that an encoder's Xing, Info or VBRI header states.

    The result is None for an ordinary frame of sound, and 0 for a header without a count.
    """
    at = frame.xing_offset
    if not at:
        return None
    if head[at : at + 4] in (b"Xing", b"Info"):
        has_count = head[at + 7] & 1
        return int.from_bytes(head[at + 8 : at + 12]) if has_count else 0
    if head[36:40] == b"VBRI":
        return int.from_bytes(head[50:54])
    return None


def _parse_frame(head: bytes) -> _Frame | None:
    """Returns the MPEG or AAC frame header at the start of `head`, or None if there is none."""
    if len(head) < 7 or head[0] != 0xFF:
        return None
    is_aac = head[1] & 0xF6 == 0xF0
    if not is_aac:
        return _parse_mpeg_frame(head[1], head[2], head[3] >> 6 == 3)
    size = int.from_bytes(head[3:6]) >> 5 & 0x1FFF
    layout = (head[2] & 0xFD, head[3] >> 6)  # These bits hold the profile, rate and channels.
    return _Frame(size, "aac", layout) if size > 7 else None


@functools.cache
def _parse_mpeg_frame(second: int, third: int, is_mono: bool) -> _Frame | None:
    """Returns the MPEG frame whose header has this second and third byte, or None if invalid."""
    version = second >> 3 & 3  # 3 is MPEG-1, 2 is MPEG-2 and 0 is MPEG-2.5.
    layer = 4 - (second >> 1 & 3)
    bits_index = third >> 4
    rate_index = third >> 2 & 3
    padding = third >> 1 & 1
    if second < 0xE0 or version == 1 or layer == 4 or bits_index in (0, 15) or rate_index == 3:
        return None
    is_mpeg1 = version == 3
    rate = (44_100, 48_000, 32_000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    bits = 1000 * _KILOBITS_PER_SECOND[is_mpeg1, layer][bits_index - 1]
    if layer == 1:
        size = 4 * (12 * bits // rate + padding)
    else:
        size = (144 if is_mpeg1 or layer == 2 else 72) * bits // rate + padding
    mono_offset, stereo_offset = (21, 36) if is_mpeg1 else (13, 21)
    xing_offset = mono_offset if is_mono else stereo_offset
    return _Frame(size, "mp3", (layer, rate, is_mono), xing_offset if layer == 3 else 0)
