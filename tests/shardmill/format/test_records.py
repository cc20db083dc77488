import gzip
import itertools
import random
import struct
import tracemalloc
import zlib

import fsspec
import pytest
import tensorflow as tf

import shardmill
from shardmill.format.records import _masked_crc, framed, pick_records
from tests.inputs import write_records
from transforms.write.shard_file import ShardFile

COMPRESSIONS = ["", "GZIP", "ZLIB"]


def payloads(seed, count=6, sizes=(0, 1, 7, 40)):
    chance = random.Random(seed)
    return [chance.randbytes(chance.choice(sizes)) for _ in range(count)]


def read_until_damage(path):
    records = []
    try:
        records.extend(record.data for record in shardmill.iter_records(path))
    except shardmill.DataLossError as error:
        return records, error
    return records, None


def ends_of(records):
    return [0, *itertools.accumulate(len(record) + 16 for record in records)]


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("seed", range(5))
def test_reads_what_tensorflow_writes_and_resumes_anywhere(tmp_path, compression, seed):
    records = payloads(seed, 12, (0, 1, 100, 70_000, 1_200_000))
    path = write_records(tmp_path / "no_telling_name", records, compression)
    ends = ends_of(records)
    for index, offset in enumerate(ends):
        expected = list(zip(records, ends, ends[1:]))[index:]
        assert list(shardmill.iter_records(path, offset)) == expected


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("seed", range(5))
def test_tensorflow_reads_what_we_write(tmp_path, compression, seed):
    records = payloads(seed, 30, (0, 1, 100, 70_000))
    with (tmp_path / "shard").open("wb") as file:
        shard = ShardFile(file, compression)
        shard.write(records[:7])
        shard.write(records[7:])
        shard.finish()
    theirs = tf.data.TFRecordDataset(str(tmp_path / "shard"), "GZIP" * (compression == "gzip"))
    assert list(theirs.as_numpy_iterator()) == records


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("seed", range(3))
def test_a_cut_at_any_position_gives_a_sound_prefix_and_an_error(tmp_path, compression, seed):
    records = payloads(seed)
    whole = write_records(tmp_path / "whole", records, compression).read_bytes()
    ends = ends_of(records)
    for size in range(1, len(whole)):
        (tmp_path / "cut").write_bytes(whole[:size])
        found, error = read_until_damage(tmp_path / "cut")
        assert found == records[: len(found)]
        if not compression:
            assert len(found) == sum(end <= size for end in ends[1:])
        if not compression and size in ends:
            assert error is None  # a plain file that ends between records is a sound file
        else:
            assert (error.path, error.record, error.offset) == (
                str(tmp_path / "cut"),
                len(found),
                ends[len(found)],
            )


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("seed", range(3))
def test_a_flipped_byte_at_any_position_never_gives_wrong_data(tmp_path, compression, seed):
    records = payloads(seed)
    whole = write_records(tmp_path / "whole", records, compression).read_bytes()
    chance = random.Random(seed)
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= chance.randrange(1, 256)
        (tmp_path / "flipped").write_bytes(damaged)
        found, error = read_until_damage(tmp_path / "flipped")
        assert found == records[: len(found)]
        # Some bytes of a GZIP header mean nothing, so flipping one of those is no damage.
        assert error or (compression and found == records)
        if not compression:
            theirs = []
            with pytest.raises(tf.errors.OpError):
                if "over the limit" not in error.cause:
                    # This stock reader builds no graph, unlike a `TFRecordDataset`.
                    theirs.extend(tf.compat.v1.io.tf_record_iterator(str(tmp_path / "flipped")))
            assert theirs == found


def test_gzip_with_several_members_and_padding(tmp_path):
    records = payloads(0)
    plain = write_records(tmp_path / "plain", records).read_bytes()
    members = [gzip.compress(part) for part in (plain[:21], b"", plain[21:])]
    (tmp_path / "joined").write_bytes(b"".join(members) + bytes(600))
    assert read_until_damage(tmp_path / "joined") == (records, None)


def test_a_compressed_stream_cut_at_a_record_boundary_is_damage(tmp_path):
    compressor = zlib.compressobj(wbits=31)
    start = compressor.compress(b"".join(framed(b"one"))) + compressor.flush(zlib.Z_FULL_FLUSH)
    (tmp_path / "cut").write_bytes(start)
    found, error = read_until_damage(tmp_path / "cut")
    assert found == [b"one"]
    assert str(error) == f"{tmp_path}/cut: record 1 at offset 19: the GZIP stream is cut short"


@pytest.mark.parametrize("length", [0x8B1F, 0x088B1F, 0x9C78, 0x0178])
def test_a_plain_file_that_starts_like_a_compressed_one(tmp_path, length):
    path = write_records(tmp_path / "plain", [bytes(length)])
    assert read_until_damage(path) == ([bytes(length)], None)


def test_a_huge_length_is_refused_before_anything_is_allocated(tmp_path):
    length = struct.pack("<Q", 1 << 30)
    (tmp_path / "huge").write_bytes(length + struct.pack("<I", _masked_crc(length)))
    tracemalloc.start()
    _, error = read_until_damage(tmp_path / "huge")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "1,073,741,824 bytes is over the limit of 134,217,728" in str(error)
    assert peak < 1 << 22


def test_errors_after_resuming_give_the_number_in_the_file(tmp_path):
    path = write_records(tmp_path / "file", [b"a", b"b", b"c", b"d"])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(shardmill.DataLossError, match="record 3 at offset 51"):
        list(shardmill.iter_records(path, 34))
    with pytest.raises(
        shardmill.DataLossError, match="record 1 at offset 17: offset 20 lies inside"
    ):
        list(shardmill.iter_records(path, 20))
    with pytest.raises(shardmill.DataLossError, match="ends at 67, before offset 99"):
        list(shardmill.iter_records(path, 99))


def test_missing_empty_and_remote_files(tmp_path):
    for missing in (tmp_path / "absent", "memory://absent"):
        with pytest.raises(FileNotFoundError):
            shardmill.iter_records(missing)
    for compression in COMPRESSIONS:
        assert list(shardmill.iter_records(write_records(tmp_path / "e", [], compression))) == []
    with fsspec.open("memory://folder/file", "wb") as file:
        file.write(write_records(tmp_path / "file", [b"a", b"b"], "GZIP").read_bytes())
    assert list(shardmill.iter_records("memory://folder/file", 17)) == [(b"b", 17, 34)]


def test_a_picked_record_is_checked_in_every_byte():
    sound = b"".join(framed(b"abc"))
    assert pick_records(sound, 0, [0]) == [b"abc"]
    for place in range(len(sound)):
        damaged = bytearray(sound)
        damaged[place] ^= 1
        with pytest.raises(ValueError, match="is wrong"):
            pick_records(bytes(damaged), 0, [0])
