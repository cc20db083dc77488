"""ID3 and APE tags, which taggers put around sound of any format."""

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
