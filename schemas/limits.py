"""The sizes above which input is refused, so that no file can exhaust a worker's memory."""

from shardmill.format.records import MAX_RECORD_SIZE

# The bytes of one record. A real video has 0.35 MB, and a real tile of 48 pixels has 5.5 MB.
RECORD = MAX_RECORD_SIZE
# The bytes of an archive's member, or of a file that is read whole. A real HAR file has 60 kB.
MEMBER = 256 << 20
# The bytes of one line of text. A real HAR line has 60 kB.
LINE = 16 << 20
# The pixels along one side of a raster. A real Sentinel-2 product has 10,980.
RASTER_SIDE = 1 << 16
# A class index. The largest real vocabulary has 4,716 classes.
LABEL = 1 << 24


def over(what: str, limit: int) -> str:
    """Returns the message that `what`, such as "the line", is larger than `limit` bytes."""
    return f"{what} is over the limit of {limit >> 20} MiB"
