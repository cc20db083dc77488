"""`verify` on an index that has the manifest's hash and does not fit its shard."""

import json
import shutil
import zlib

import pytest

from shardmill import read_manifest, storage
from shardmill.format import index
from tests.outputs import manifest
from tests.release.cases import CASES, printed
from transforms.write import shard_file


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    """A data set whose shards have several blocks each."""
    folder = shutil.copytree(CASES["har"].data, tmp_path_factory.mktemp("indexed") / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_file, "_STORED_BLOCK_BYTES", 100)
        patch.setattr(shard_file, "_MAX_BLOCK_BYTES", 100)
        printed("index", folder)
    return folder


@pytest.fixture
def data(indexed, tmp_path):
    return shutil.copytree(indexed, tmp_path / "data")


def faults_after(change, data, run):
    content = manifest(data)
    entry = content["splits"]["train"]["shards"][0]
    path = data / entry["index"]["path"]
    blocks, labels = index.read_index(index.IndexFile(**entry["index"] | {"path": str(path)}))
    labels = index.Labels(labels.counts.copy(), labels.values.copy())
    assert len(blocks.records) > 2
    change(entry, vars(blocks) | vars(labels))
    path.write_bytes(index.to_bytes(blocks, [labels]))
    entry["index"] = index.IndexFile.of(entry["path"], path.read_bytes())._asdict()
    (data / "manifest.json").write_text(json.dumps(content))
    faults = run("verify", data, "--json", status=1)["faults"]
    assert all(fault.startswith(str(path)) for fault in faults)
    return faults


@pytest.mark.parametrize(
    ("array", "place", "cause"),
    [
        ("records", 1, "block at record 0"),
        ("records", -1, "do not hold"),
        ("offsets", 1, "does not fit"),
        ("offsets", -1, "beyond the shard's end"),
        ("plain_offsets", 1, "bytes that are listed"),
        ("counts", 0, "other labels"),
        ("values", -1, "other labels"),
    ],
)
def test_a_wrong_number(data, run, array, place, cause):
    def change(entry, arrays):
        arrays[array][place] += 1

    [fault] = faults_after(change, data, run)
    assert cause in fault


def test_blocks_that_need_those_before_them(data, run):
    def change(entry, arrays):
        path, packer = data / entry["path"], zlib.compressobj(wbits=31)
        plain, ends, packed = zlib.decompress(path.read_bytes(), 31), arrays["plain_offsets"], b""
        for number in range(1, len(ends)):
            packed += packer.compress(plain[ends[number - 1] : ends[number]])
            packed += packer.flush(zlib.Z_SYNC_FLUSH)
            arrays["offsets"][number] = len(packed)
        path.write_bytes(packed + packer.flush())
        entry.update(index.IndexFile.of("", path.read_bytes())._asdict(), path=entry["path"])

    [fault] = faults_after(change, data, run)
    assert "does not fit" in fault and "record 0" not in fault


def test_each_shard_is_read_once(data, run, monkeypatch):
    opened = []
    for name in ("open_read", "read"):
        real = getattr(storage, name)
        monkeypatch.setattr(storage, name, lambda p, *a, f=real: opened.append(p) or f(p, *a))
    run("verify", data)
    assert {opened.count(str(data / shard.path)) for shard in read_manifest(data).shards} == {1}
