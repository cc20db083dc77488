"""A tile's file gives the same record or the same fault, however it is inflated."""

import gzip
import io
import zlib

import pytest

from schemas import limits
from schemas.errors import BadRecord
from shardmill.format.records import framed
from transforms.io.sources import Source
from transforms.sentinel2.mtlcc import tile_files

DATA = b"".join(number.to_bytes(8, "little") for number in range(40))
RECORD = b"".join(framed(DATA))


def packed(content):
    return gzip.compress(content, mtime=0)


def with_file_name(content):
    with gzip.GzipFile("7.tfrecord", "wb", fileobj=(file := io.BytesIO()), mtime=0) as writer:
        writer.write(content)
    return file.getvalue()


def outcome(content, read=tile_files.serialized_tile):
    try:
        return bytes(read(Source("7.tfrecord.gz", "7.tfrecord.gz", len(content), data=content)))
    except BadRecord as fault:
        return str(fault)


@pytest.mark.parametrize("pack", [packed, with_file_name])
def test_a_usual_file_is_not_streamed(pack, monkeypatch):
    monkeypatch.delattr(tile_files, "_streamed")
    assert outcome(pack(RECORD)) == DATA


@pytest.mark.parametrize(
    "content",
    [
        RECORD,
        zlib.compress(RECORD),
        packed(RECORD) + bytes(512),
        packed(RECORD) + packed(b""),
        packed(RECORD[:168]) + packed(RECORD[168:]),
    ],
    ids=["plain", "zlib", "padded", "empty second stream", "two equally long streams"],
)
def test_an_unusual_file_gives_its_record(content):
    assert outcome(content) == DATA


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file has none"),
        (packed(b""), "the file has none"),
        (packed(RECORD * 2), "several records"),
        (packed(RECORD) * 2, "several records"),
        (packed(RECORD) + packed(b"".join(framed(DATA * 2))), "several records"),
        (packed(RECORD) + b"other bytes" + packed(RECORD)[-8:], "the GZIP stream is damaged"),
        (packed(RECORD + b"more"), "cut inside the header"),
        (packed(RECORD[:-1]), "cut inside a record"),
        (packed(RECORD[:-4] + bytes(4)), "the data's checksum is wrong"),
        (packed(RECORD[:8] + bytes(4) + RECORD[12:]), "the length's checksum is wrong"),
    ],
    ids=range(10),
)
def test_a_fault_is_named(content, message):
    assert message in outcome(content)


def test_every_cut_and_every_flipped_bit_ends_as_in_a_stream():
    whole = packed(RECORD)
    damaged = [whole[:size] for size in range(len(whole))]
    for at, byte in enumerate(whole):
        damaged += [whole[:at] + bytes([byte ^ 1 << bit]) + whole[at + 1 :] for bit in range(8)]
    for content in damaged:
        assert outcome(content) == outcome(content, tile_files._streamed)


def test_a_record_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "RECORD", len(DATA) - 1)
    assert "a record of 320 bytes is over the limit of 319" in outcome(packed(RECORD))
