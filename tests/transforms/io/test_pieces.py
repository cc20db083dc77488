import random
import tarfile
import zipfile

import pytest

from beam_jobs import Har, JobError, run
from tests import inputs
from tests.outputs import decoded, manifest, shard_hashes
from tests.transforms.io.test_archives import write_zip
from transforms.io import digests, listing
from transforms.io.packed import archives, pieces
from transforms.io.units import Unit

WRITERS = {
    "pax.tar": lambda path, files: inputs.write_tar(path, files, "w"),
    "gnu.tar": lambda path, files: inputs.write_tar(path, files, "w", format=tarfile.GNU_FORMAT),
    "a.zip": write_zip,
}


def unit_of(path):
    return Unit("id", "order", 0, [listing.single_file(str(path), "the test")])


@pytest.mark.parametrize("name", WRITERS)
def test_the_pieces_hold_each_member_once_and_digest_the_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(digests, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(archives, "UNIT_MEMBERS", 7)
    draw = random.Random(0)
    sizes = [draw.choice([0, 10, 512, 40_000, 700_000]) for _ in range(40)]
    files = {f"{'long' * (i % 40)}/ü{i}": draw.randbytes(size) for i, size in enumerate(sizes)}
    path = WRITERS[name](tmp_path / name, {f"top/{name}": data for name, data in files.items()})
    parts = [piece.read(lambda _: True, None) for piece in pieces.divided(unit_of(path))]
    assert len(parts) > 5
    assert [member.data for part in parts for member in part.sources] == list(files.values())
    reads = [part.archive_read for part in parts]
    assert [read.is_last for read in reads] == [False] * (len(parts) - 1) + [True]
    blocks = [block for read in reads for block in read.blocks]
    assert digests.joined(blocks) == digests.of_bytes(path.read_bytes())


def test_a_zip_that_inflates_a_lot_is_divided_by_what_it_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "UNIT_BYTES", 1 << 20)
    path = write_zip(tmp_path / "a.zip", {str(i): bytes(1 << 19) for i in range(6)})
    assert [piece.count for piece in pieces.divided(unit_of(path))] == [2, 2, 2]


def test_divided_archives_give_a_tarballs_bytes_and_name_a_damaged_member(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "UNIT_MEMBERS", 4)
    files = {f"train/{i}.csv": inputs.csv_line(inputs.har_values(i)) for i in range(12)}
    run("har", input=inputs.write_tar(tmp_path / "a.tar.gz", files), output=tmp_path / "whole")
    for name in ("pax.tar", "a.zip"):
        path, output = WRITERS[name](tmp_path / name, files), tmp_path / f"{name}.out"
        run("har", input=path, output=output)
        assert shard_hashes(output) == shard_hashes(tmp_path / "whole")
        assert manifest(output)["counts"] == manifest(tmp_path / "whole")["counts"]
    data = bytearray(path.read_bytes())
    data[data.index(b"train/9.csv") + 100] ^= 1
    path.write_bytes(data)
    with pytest.raises(JobError, match="a.zip: in or after the member train/9.csv"):
        run("har", input=path, output=tmp_path / "damaged")


def test_damage_that_would_hide_members_is_refused(tmp_path):
    files = {f"train/{i}.csv": inputs.csv_line(inputs.har_values(i)) for i in range(4)}
    packed = write_zip(tmp_path / "a.zip", files).read_bytes()
    comment_length = packed.index(b"PK\1\2") + 33
    with tarfile.open(inputs.write_tar(tmp_path / "a.tar", files, "w")) as archive:
        _, start, stop, _ = (member.offset for member in archive)
    plain = (tmp_path / "a.tar").read_bytes()
    for name, data, message in (
        ("b.zip", packed + packed, "ZIPs are joined"),
        ("c.zip", packed[:comment_length] + b"\x80" + packed[comment_length + 1 :], "only 1 entr"),
        ("b.tar", plain[:start] + bytes(stop - start) + plain[stop:], "zeros lie between members"),
    ):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(JobError, match=f"{name}: .*{message}"):
            decoded(Har, tmp_path / name)
    (tmp_path / "d.zip").write_bytes(b"#!/bin/sh\n" * 100 + packed)
    assert decoded(Har, tmp_path / "d.zip").counts == {"train": 4}


def test_a_zip_of_more_than_65535_members_is_whole(tmp_path):
    files = dict.fromkeys(map(str, range(65_540)), b"")
    path = write_zip(tmp_path / "a.zip", files, zipfile.ZIP_STORED)
    assert sum(piece.count for piece in pieces.divided(unit_of(path))) == 65_540
