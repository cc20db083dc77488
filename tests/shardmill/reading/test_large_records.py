"""`iter_examples` gives large uncompressed records to its decoder as views, and not as copies."""

import mmap
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardmill
from shardmill.format import protos
from shardmill.format.features import Feature
from shardmill.reading.slices import CHUNK_BYTES, Slice, stream_slice
from tests.shardmill.reading.numbered import iterated, write_numbered

COUNT, WIDTH = 60, 20_000
EXTRAS = [(Feature("steps", "int64", shape=(None,)), lambda n: np.arange(n * 200))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return write_numbered(folder, [[COUNT]], WIDTH, "none", extras=EXTRAS)


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux has huge pages")
def test_large_records_are_views_of_the_stored_bytes(folder):
    manifest = shardmill.read_manifest(folder)
    part = Slice.whole(manifest, manifest.splits["train"].shards[0])
    with ThreadPoolExecutor(1) as pool:
        records = list(stream_slice(part, pool, CHUNK_BYTES))
    assert isinstance(records[0], np.ndarray)
    assert list(map(bytes, records)) == [one.data for one in shardmill.iter_records(part.path)]


@pytest.mark.parametrize("batch_size", [1, 7])
def test_batches_have_the_written_values_and_are_writable(folder, batch_size):
    written = np.random.default_rng(COUNT).random((COUNT, WIDTH), np.float32)
    seen = []
    for batch in shardmill.iter_examples(folder, "train", batch_size=batch_size, shuffle=True):
        np.testing.assert_array_equal(batch["x"], written[batch["n"]], strict=True)
        assert batch["x"].flags.writeable and batch["x"].flags.owndata
        for n, steps in zip(batch["n"], batch["steps"], strict=True):
            np.testing.assert_array_equal(steps, np.arange(n * 200))
        seen += batch["n"].tolist()
    assert sorted(seen) == list(range(COUNT))


@pytest.mark.parametrize(("damage", "cause"), [("flip", "checksum is wrong"), ("cut", "is cut")])
def test_damage_after_opening_names_the_shard(folder, tmp_path, damage, cause):
    copy = shutil.copytree(folder, tmp_path / "copy")
    [shard] = copy.glob("train/*")
    examples = shardmill.iter_examples(copy, "train")
    data = bytearray(shard.read_bytes())
    if damage == "flip":
        data[1_000_000] ^= 1
    else:
        del data[1_000_000:]
    shard.write_bytes(data)
    with pytest.raises(shardmill.DataLossError, match=f"{shard.name}.*{cause}"):
        list(examples)


def test_reading_resumes_inside_a_chunk(folder):
    assert iterated(folder, position=5) == list(range(5, COUNT))


def test_a_view_in_a_rare_encoding_is_left_to_protobuf(folder):
    [shard] = folder.glob("train/*")
    record = next(shardmill.iter_records(shard)).data
    unknown_field = b"\x28\x01"
    [viewed] = protos.encoded_features([np.frombuffer(record + unknown_field, np.uint8)])
    assert dict(viewed) == dict(protos.encoded_features([record])[0])
    with pytest.raises(ValueError, match="not an Example"):
        protos.encoded_features([np.frombuffer(record[:-1], np.uint8)])
