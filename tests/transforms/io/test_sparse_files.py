"""Sparse members, as GNU tar writes them."""

import io
import shutil
import subprocess
import tarfile

import pytest

from beam_jobs import Har, JobError
from tests.outputs import decoded
from transforms.io.packed.tar import TarError, TarReader

FORMATS = {
    "gnu": ["--format=gnu"],
    **{
        version: ["--format=pax", f"--sparse-version={version}"]
        for version in ("0.0", "0.1", "1.0")
    },
}
# Name -> its size, and where it has data. The old format's header has room for 4 regions.
FILES = {
    f"train/{'long' * 30}.csv": (4 << 20, range(0, 60 << 16, 1 << 16)),
    "train/hole.csv": (1 << 20, []),
    "train/late.csv": ((1 << 20) + 4, [1 << 20]),
    "train/plain.csv": (4, [0]),
}


def packed(folder, files, form):
    version = shutil.which("tar") and subprocess.check_output(["tar", "--version"], text=True)
    if "GNU" not in (version or ""):
        pytest.skip("GNU tar is not installed")
    (folder / "train").mkdir()
    for name, (size, places) in files.items():
        with (folder / name).open("wb") as file:
            file.truncate(size)
            for number, place in enumerate(places):
                file.seek(place)
                file.write(b"%04d" % number)
    arguments = ["--sparse", *FORMATS[form], "-cf", "a.tar", *files]
    subprocess.run(["tar", *arguments], cwd=folder, check=True)
    with tarfile.open(folder / "a.tar") as archive:
        if not archive.next().issparse():
            pytest.skip("this file system has no holes")
    return folder / "a.tar"


def read(data):
    reader = TarReader(io.BytesIO(data))
    return {member.name: (member.size, member.is_file, reader.read()) for member in reader}


@pytest.mark.parametrize("form", FORMATS)
def test_holes_are_filled_and_members_can_be_skipped(tmp_path, form):
    data = packed(tmp_path, FILES, form).read_bytes()
    assert read(data) == {n: (FILES[n][0], True, (tmp_path / n).read_bytes()) for n in FILES}
    assert [member.name for member in TarReader(io.BytesIO(data))] == list(FILES)
    for size in range(0, 8192, 256):
        with pytest.raises(TarError, match="cut"):
            read(data[:size])


@pytest.mark.parametrize("form", FORMATS)
def test_the_size_with_holes_is_held_against_the_limit(tmp_path, form):
    path = packed(tmp_path, {"train/a.csv": (300 << 20, [0])}, form)
    with pytest.raises(JobError, match=r"a\.csv: a member of 314,572,800 bytes is over the limit"):
        decoded(Har, path)


@pytest.mark.parametrize(
    ("records", "stored"),
    [
        ({"size": "9", "map": "0,2"}, b"abc"),
        ({"size": "9", "map": "0,2,1,1"}, b"abc"),
        ({"size": "9", "map": "7,3"}, b"abc"),
        ({"size": "9", "map": "0,3,5"}, b"abc"),
        ({"size": "9", "map": "-1,3"}, b"abc"),
        ({"map": "0,3"}, b"abc"),
        ({"realsize": "9", "major": "1", "minor": "0"}, b"2\n0\n3\n"),
        ({"realsize": "9", "major": "2", "minor": "0"}, b""),
    ],
)
def test_a_map_that_does_not_fit_is_damage(records, stored):
    member, file = tarfile.TarInfo("a"), io.BytesIO()
    member.size = len(stored)
    member.pax_headers = {f"GNU.sparse.{key}": value for key, value in records.items()}
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(member, io.BytesIO(stored))
    with pytest.raises(TarError, match="a sparse file is damaged"):
        read(file.getvalue())
