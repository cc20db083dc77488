"""Large protobuf values viewed where they lie, since the library would copy them twice."""

from collections.abc import Iterator


def fields(message: memoryview) -> Iterator[memoryview]:
    """The values of a message that has only length-delimited fields with one-byte tags."""
    at = 0
    while at < len(message):
        size = shift = 0
        while True:
            at += 1
            size |= (message[at] & 0x7F) << shift
            shift += 7
            if message[at] < 0x80:
                break
        yield message[at + 1 : at + 1 + size]
        at += 1 + size


def entries(message: memoryview) -> dict[str, memoryview]:
    """Of a `Features` or a `FeatureLists`."""
    return {str(key, "utf-8"): value for key, value in map(fields, fields(message))}


def only(message: memoryview) -> memoryview:
    [value] = fields(message)
    return value
