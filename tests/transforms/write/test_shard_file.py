import errno
import gzip
import hashlib
import io
import os
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import tensorflow as tf
from isal import isal_zlib

from shardmill.format.records import framed
from tests.outputs import serialized
from transforms.write import shard_file
from transforms.write.shard_file import ShardFile


@pytest.mark.parametrize(("compression", "name"), [("gzip", "shard.gz"), ("none", "shard")])
def test_a_huge_record_is_written_without_a_copy(tmp_path, compression, name):
    records = [b"first", np.random.default_rng(0).bytes(40 << 20), b""]
    with (tmp_path / name).open("wb") as file, ThreadPoolExecutor(2) as threads:
        shard = ShardFile(file, compression, threads)
        tracemalloc.start()
        shard.write(records)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        shard.finish()
    assert peak < 16 << 20
    assert serialized([tmp_path / name]) == records


def records_of(kind):
    random = np.random.default_rng(0)
    phrases = [random.bytes(100) for _ in range(100)]
    count, make = {
        "one": (1, lambda n: b"abc"),
        "tiny": (30_000, lambda n: b"id%07d label %d" % (n, n % 7)),
        "padded": (600, lambda n: random.bytes(400) + bytes(20_000)),
        "zeros": (200, lambda n: bytes(100_000)),
        "dequantized": (500, lambda n: (random.integers(0, 256, 1152) / 64).astype("f4").tobytes()),
        "repetitive": (50_000, lambda n: phrases[random.integers(100)] + random.bytes(20)),
        "large": (4, lambda n: random.normal(size=200_000).astype("f4").tobytes()),
    }[kind]
    return [make(n) for n in range(count)]


def check_is_an_ordinary_file(path, records):
    with path.open("wb") as file, ThreadPoolExecutor(2) as threads:
        shard = ShardFile(file, "gzip", threads)
        shard.write(records)
        shard.finish()
    in_batches = tf.data.TFRecordDataset(str(path), "GZIP").batch(10_000)
    assert [record for batch in in_batches for record in batch.numpy()] == records
    data, member = path.read_bytes(), zlib.decompressobj(31)
    plain = member.decompress(data)
    assert member.eof and not member.unused_data

    blocks = shard.blocks()
    alone = [zlib.decompressobj(-15).decompress(data[a:b]) for a, b in pairwise(blocks.offsets)]
    assert alone == [plain[a:b] for a, b in pairwise(blocks.plain_offsets)]
    assert len(alone) > 1 or len(records) == 1

    packer = isal_zlib.compressobj(1, wbits=31)
    pieces = (plain[start : start + (2 << 20)] for start in range(0, len(plain), 2 << 20))
    unflushed = sum(len(packer.compress(piece)) for piece in pieces) + len(packer.flush())
    assert len(data) <= max(1.01 * unflushed, unflushed + 16)


@pytest.mark.parametrize(
    "kind", ["one", "tiny", "padded", "zeros", "dequantized", "repetitive", "large"]
)
def test_a_shard_is_one_gzip_member_and_at_most_a_hundredth_larger(tmp_path, kind):
    check_is_an_ordinary_file(tmp_path / "shard.gz", records_of(kind))


@pytest.mark.parametrize("name", ["yt8m/video", "yt8m/frames", "audioset/bal_train"])
def test_so_is_one_of_real_records(tmp_path, real_data, name):
    check_is_an_ordinary_file(
        tmp_path / "shard.gz", serialized(sorted((real_data / name).iterdir()))
    )


def test_the_bytes_do_not_depend_on_the_batches():
    records, hashes = records_of("dequantized"), set()
    for size in (1, 7, len(records)):
        shard = ShardFile(io.BytesIO(), "gzip")
        for start in range(0, len(records), size):
            shard.write(records[start : start + size])
        hashes.add(shard.finish())
    assert len(hashes) == 1


@pytest.fixture(scope="module")
def uneven_records():
    """About 40 MB that pack better and better, with one huge record among them."""
    random = np.random.default_rng(0)
    records = [random.bytes(random.integers(10_000 - n)) + bytes(n) for n in range(0, 10_000, 2)]
    records.insert(3000, bytes(9 << 20))
    return records


@pytest.mark.parametrize("compression", ["gzip", "none"])
def test_the_bytes_do_not_depend_on_the_threads(uneven_records, compression):
    def written(threads):
        file = io.BytesIO()
        shard = ShardFile(file, compression, threads)
        shard.write(uneven_records)
        assert shard.finish() == hashlib.sha256(file.getvalue()).hexdigest()
        assert shard.num_bytes == file.tell() == shard.blocks().offsets[-1]
        return file.getvalue(), shard.blocks().offsets.tolist(), shard.blocks().records.tolist()

    alone = written(None)
    plain = gzip.decompress(alone[0]) if compression == "gzip" else alone[0]
    assert plain == b"".join(piece for record in uneven_records for piece in framed(record))
    for count in (1, 5):
        with ThreadPoolExecutor(count) as threads:
            assert written(threads) == alone


@pytest.mark.parametrize("free_bytes", [12 << 20, 44 << 20])
def test_an_error_in_a_thread_reaches_the_caller(uneven_records, free_bytes):
    class FailsOnce(io.BytesIO):
        failed = False

        def write(self, data):
            if self.tell() > free_bytes and not self.failed:
                self.failed = True
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    with ThreadPoolExecutor(3) as threads, pytest.raises(OSError, match="No space left"):
        shard = ShardFile(FailsOnce(), "none", threads)
        shard.write(uneven_records)
        shard.finish()


def test_the_disk_starts_before_the_shard_is_finished(tmp_path, monkeypatch, uneven_records):
    sizes = []

    def note_size(descriptor, *_):
        sizes.append(os.fstat(descriptor).st_size)

    monkeypatch.setattr(os, "posix_fadvise", note_size)
    with (tmp_path / "shard").open("wb") as file:
        shard = ShardFile(file, "none")
        shard.write(uneven_records)
        shard.finish()
    assert 0 < sizes[0] < shard.num_bytes / 4
    assert sizes[-1] == shard.num_bytes


def test_a_block_packs_alike_wherever_the_compressor_lies_in_memory():
    # In one of 8,192 such blocks, the address decides whether ISA-L alone finds the repeat.
    random = np.random.default_rng(0)
    starts = [random.bytes(40) for _ in range(12_000)]
    blocks = [shard_file._Block([s, s[2:], bytes(600)], 0, 0, is_last=False) for s in starts]
    alive_at_once = [shard_file._pack(blocks, is_gzip=True) for _ in range(3)]
    assert all(first == second == third for first, second, third in zip(*alive_at_once))
