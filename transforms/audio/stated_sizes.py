"""How long a file says it is, for the containers whose decoders do not mind if it is not."""

import math
import re
from typing import Literal

from transforms.audio.byte_range import ByteRange

_NIST_FACTORS = (b"sample_count", b"channel_count", b"sample_n_bytes")


def stated_size(data: ByteRange) -> int | None:
    """In bytes, of AIFF, AU, RF64, Wave64, CAF and NIST. None for others, and if left open."""
    head = data.at(0, 28)
    match head[:4]:
        case b"FORM":
            return _if_known(head[4:8], "big", 8)
        case b".snd":
            return _if_known(head[8:12], "big", int.from_bytes(head[4:8]))
        case b"RF64":
            return _if_known(head[20:28], "little", 8)
        case b"riff":
            return _if_known(head[16:24], "little", 0)
        case b"caff":
            return _caf(data)
        case b"NIST":
            return _nist(data.at(0, 1024))
    return None


def flac_goes_on(data: ByteRange) -> bool:
    """Whether it has the frame that would follow its stated samples."""
    block, samples = int.from_bytes(data.at(10, 2)), int.from_bytes(data.at(21, 5)) % 2**36
    offset, is_last = 4, False
    while not is_last and len(head := data.at(offset, 4)) == 4:
        offset, is_last = offset + 4 + int.from_bytes(head[1:]), head[0] > 127
    first, number = data.at(offset, 4), math.ceil(samples / max(block, 1))
    if first[:2] != b"\xff\xf8" or len(first) < 4 or not 0 < number < 0x110000:
        return False
    # The sync code; a full or a last block at this rate; any channels of this width; the number.
    sizes = bytes([first[2], 0x60 | first[2] & 15, 0x70 | first[2] & 15])
    channels = bytes(range(first[3] & 15, 0xB0, 16))
    parts = map(re.escape, (sizes, channels, chr(number).encode("utf-8", "surrogatepass")))
    frame = re.compile(b"\xff\xf8[%s][%s]%s" % tuple(parts))
    return any(frame.search(data.at(at, 2**20 + 8)) for at in range(offset, data.size, 2**20))


def _if_known(field: bytes, order: Literal["big", "little"], more: int) -> int | None:
    """A program that writes to a pipe leaves 0 there, or about the largest number that fits."""
    size = int.from_bytes(field, order)
    return size + more if 0 < size < 0x7F << 8 * (len(field) - 1) else None


def _caf(data: ByteRange) -> int | None:
    offset, has_sound = 8, False
    while len(head := data.at(offset, 12)) == 12:
        if has_sound and (head[:4] == b"caff" or not head[:4].isalpha() or any(head[4:8])):
            break
        size = int.from_bytes(head[4:], signed=True)
        if size < 0:
            return None
        offset, has_sound = offset + 12 + size, has_sound or head[:4] == b"data"
    return offset


def _nist(head: bytes) -> int | None:
    fields = dict(re.findall(rb"(\w+) -\w+ (\d{1,15})\s", head))
    is_told = head[8:15].strip().isdigit() and fields.keys() >= {*_NIST_FACTORS}
    if not is_told or b"shorten" in head:
        return None
    return int(head[8:15]) + math.prod(int(fields[name]) for name in _NIST_FACTORS)
