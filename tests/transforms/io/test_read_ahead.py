import contextlib
import gzip
import io
import random
import threading

import pytest

from schemas.errors import JobError
from shardmill.format.inflate import Inflater, StreamCutError, StreamError
from tests import inputs
from transforms.io.packed import archives, read_ahead
from transforms.io.packed.read_ahead import InflatedAhead
from transforms.io.sources import Source
from transforms.io.units import Unit

CONTENT = random.Random(0).randbytes(50_000)
PACKED = gzip.compress(CONTENT)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(read_ahead, "_READ_BYTES", 500)
    monkeypatch.setattr(read_ahead, "_BLOCK_BYTES", 2000)


@pytest.mark.parametrize("size", [7, 500, 512, 9000, 200_000])
def test_reads_of_any_size_give_the_content_of_joined_streams(size):
    packed, content = PACKED + bytes(900) + PACKED, 2 * CONTENT
    with contextlib.closing(InflatedAhead(io.BytesIO(packed))) as stream:
        for start in range(0, len(content), size):
            assert stream.read(size) == content[start : start + size]
        assert stream.read(size) == stream.read(size) == b""
        assert stream.position_in_file() == len(packed)


@pytest.mark.parametrize(
    ("packed", "error"),
    [(PACKED[:-8], StreamCutError), (PACKED + b"not another stream", StreamError)],
    ids=["cut", "damaged"],
)
def test_every_byte_before_a_fault_is_read_before_the_fault_is_raised(packed, error):
    with contextlib.closing(InflatedAhead(io.BytesIO(packed))) as stream:
        assert stream.read(len(CONTENT)) == CONTENT
        with pytest.raises(error):
            stream.read(1)


def test_a_few_bytes_after_the_stream_are_not_taken_for_a_cut():
    with pytest.raises(StreamError, match="other data follows its end"):
        Inflater(io.BytesIO(PACKED + b"junk"), "gzip").readall()


def test_the_thread_stays_only_a_few_blocks_ahead():
    file = io.BytesIO(PACKED)
    with contextlib.closing(InflatedAhead(file)) as stream:
        stream.read(1)
    assert 0 < stream.position_in_file() <= file.tell() <= 1500


def test_the_file_is_not_read_again_after_its_end():
    class File(io.BytesIO):
        empty_reads = 0

        def read(self, size):
            data = super().read(size)
            self.empty_reads += not data
            return data

    file = File(PACKED)
    with contextlib.closing(InflatedAhead(file)) as stream:
        assert stream.read(len(CONTENT) + 1) == CONTENT
        assert stream.read(1) == stream.read(1) == b""
    assert file.empty_reads == 1


@pytest.mark.parametrize("ending", ["finished", "abandoned", "cut"])
def test_no_thread_outlives_the_reading_of_a_tarball(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(archives, "UNIT_MEMBERS", 1)
    path = inputs.write_tar(tmp_path / "a.tar.gz", {"a": CONTENT, "b": CONTENT})
    if ending == "cut":
        path.write_bytes(path.read_bytes()[:-1000])
    source = Source(path.name, str(path), path.stat().st_size, is_archive=True)
    before = set(threading.enumerate())
    units = archives.archive_units(Unit("a", "a", source.size, [source]), lambda member: True)

    assert next(units).sources[0].data == CONTENT
    [thread] = [t for t in set(threading.enumerate()) - before if t.name.startswith("inflate")]
    if ending == "abandoned":
        units.close()
    elif ending == "cut":
        with pytest.raises(JobError, match="the member b: the GZIP stream is cut short"):
            list(units)
    else:
        assert [member.name for unit in units for member in unit.sources] == ["b"]
    assert not thread.is_alive()


@pytest.mark.parametrize("repeats", [1, 1000], ids=["plain", "many blocks from one read"])
def test_a_stream_that_is_cut_anywhere_gives_only_its_own_bytes_and_then_an_error(repeats):
    content = CONTENT[:40] * repeats
    packed = gzip.compress(content)
    for length in range(1, len(packed)):
        inflater, found = Inflater(io.BytesIO(packed[:length]), "gzip", read_size=50), b""
        with pytest.raises(StreamCutError):
            while block := inflater.next_block(999):
                found += block
        assert content.startswith(found)
    assert found == content
