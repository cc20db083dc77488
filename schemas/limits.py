"""Sizes past which input is refused, so that no file can exhaust a worker's memory."""

from shardmill.format.records import MAX_RECORD_SIZE

RECORD = MAX_RECORD_SIZE  # real ones: 0.35 MB for a video, 5.5 MB for a tile of 48 px
MEMBER = 256 << 20  # a member of an archive, or a file that is read whole; real HAR files: 60 kB
LINE = 16 << 20  # real HAR lines: 60 kB
RASTER_SIDE = 1 << 16  # pixels; a real Sentinel-2 product has 10,980
LABEL = 1 << 24  # a class index; the largest real vocabulary has 4,716


def over(what: str, limit: int) -> str:
    return f"{what} is over the limit of {limit >> 20} MiB"
