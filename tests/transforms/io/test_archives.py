import contextlib
import gzip
import io
import lzma
import os
import stat
import struct
import tarfile
import tracemalloc
import zipfile
import zlib

import pytest

from beam_jobs import Har, JobError
from tests import inputs
from tests.outputs import decoded
from transforms.io.packed import archives, tar, zips
from transforms.io.packed.tar import TarError, TarReader

LINE = inputs.csv_line(inputs.har_values(0))
HEADER_TOO_LARGE = "an extended header of 4,294,967,296 bytes is over the limit of 1 MiB"
FILES = {
    "deep/er/TRAIN/a.CSV": LINE,
    f"deep/{'long' * 30}/Validation/ü.csv": LINE,
    "deep/er/TRAIN/._a.CSV": b"\0\5\26\7",
    "__MACOSX/train/b.csv": b"\0",
    "deep/README.md": "text",
    "deep/other/c.csv": LINE,
}


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    "write",
    [
        lambda p: inputs.write_tar(p / "a.tar", FILES, "w", format=tarfile.USTAR_FORMAT),
        lambda p: inputs.write_tar(p / "a.tar.gz", FILES, format=tarfile.GNU_FORMAT),
        lambda p: inputs.write_tar(p / "a.tgz", {f"./{n}": c for n, c in FILES.items()}),
        lambda p: inputs.write_tar(p / "a.tar.bz2", FILES, "w:bz2"),
        lambda p: inputs.write_tar(p / "a.tar.xz", FILES, "w:xz"),
        lambda p: inputs.write_tar(p / "download", FILES),
        lambda p: write_zip(p / "a.zip", FILES),
        lambda p: write_zip(p / "a.zip", FILES, zipfile.ZIP_STORED),
        lambda p: write_zip(p / "a.zip", FILES, zipfile.ZIP_BZIP2),
        lambda p: write_zip(p / "a.zip", FILES, zipfile.ZIP_LZMA),
        lambda p: inputs.write_files(p / "unpacked", FILES),
    ],
)
def test_every_kind_of_archive_gives_the_same(tmp_path, write):
    result = decoded(Har, write(tmp_path))
    assert {
        split: [r["id"].decode() for r in records] for split, records in result.splits.items()
    } == {
        "train": ["deep/er/TRAIN/a.CSV"],
        "validation": [f"deep/{'long' * 30}/Validation/ü.csv"],
    }
    assert len(result.unused) + len(result.plan.unused) == 2


def test_a_tar_cut_or_damaged_anywhere_never_ends_in_silence(tmp_path):
    whole = inputs.write_tar(tmp_path / "a.tar", {"a": "x" * 700, "b": ""}, "w").read_bytes()

    def read(data):
        (tmp_path / "b.tar").write_bytes(data)
        with (tmp_path / "b.tar").open("rb") as file:
            reader = TarReader(file)
            return [(member.name, reader.read()) for member in reader]

    assert read(whole + whole) == [("a", b"x" * 700), ("b", b"")] * 2  # joined with `cat`
    for size in range(2048 + 512):
        with pytest.raises(TarError):
            read(whole[:size])
    for position in range(1536, 1536 + 148):
        with pytest.raises(TarError, match="damaged"):
            read(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.zip"])
def test_a_cut_archive_is_never_one_bad_record(tmp_path, name):
    files = {f"train/{n}.csv": inputs.csv_line(inputs.har_values(n)) for n in range(40)}
    path = tmp_path / name
    write_zip(path, files) if name == "a.zip" else inputs.write_tar(path, files, f"w:{name[6:]}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    place = "at its start" if name == "a.zip" else r"in or after the member train/\d+.csv"
    with pytest.raises(JobError, match=f"(?s){name}: {place}: .*cut.*hides the rest"):
        decoded(Har, path, max_bad_records=100)


def test_links_are_not_followed_and_names_never_become_paths(tmp_path):
    (tmp_path / "secret.csv").write_text(LINE)
    path = inputs.write_tar(
        tmp_path / "a.tar", {"../train/up.csv": LINE, "/train/root.csv": LINE}, "w"
    )
    with tarfile.open(path, "a") as archive:
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
            link = tarfile.TarInfo(f"train/link{kind.decode()}.csv")
            link.type, link.linkname = kind, str(tmp_path / "secret.csv")
            archive.addfile(link)
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        link = zipfile.ZipInfo("train/link.csv")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(link, str(tmp_path / "secret.csv"))
    result = decoded(Har, [path, tmp_path / "b.zip"])
    assert [record["id"] for record in result.splits["train"]] == [
        b"../train/up.csv",
        b"train/root.csv",
    ]
    assert [name.endswith("(not a plain file)") for name in result.unused] == [True] * 3
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "b.zip", "secret.csv"]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (tarfile.REGTYPE, "limit of 256 MiB"),
        (tarfile.XHDTYPE, HEADER_TOO_LARGE),
        (tarfile.GNUTYPE_LONGNAME, HEADER_TOO_LARGE),
    ],
)
def test_a_small_file_that_inflates_to_gigabytes_is_refused_in_little_memory(
    tmp_path, kind, message
):
    header = tarfile.TarInfo("train/bomb.csv")
    header.size, header.type = 4 << 30, kind
    (tmp_path / "bomb.tgz").write_bytes(
        gzip.compress(header.tobuf()) + gzip.compress(bytes(16 << 20)) * 256
    )
    tracemalloc.start()
    with pytest.raises(JobError, match=message):
        decoded(Har, tmp_path / "bomb.tgz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 << 20  # a few inflated blocks of 8 MiB


def peak_while_refusing(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(JobError, match=message):
            decoded(Har, path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_a_zip_member_that_understates_its_size_is_refused_in_little_memory(tmp_path, method):
    path = tmp_path / "a.zip"
    write_zip(path, {"train/a.csv": bytes(24 << 20)}, getattr(zipfile, f"ZIP_{method}"))
    data = bytearray(path.read_bytes())
    for size_field in (22, data.rindex(b"PK\1\2") + 24):
        struct.pack_into("<I", data, size_field, 1000)
    if method == "LZMA":  # the dictionary's size follows the name and five bytes of header
        struct.pack_into("<I", data, 30 + len("train/a.csv") + 5, 1 << 30)
    path.write_bytes(data)
    assert peak_while_refusing(path, r"a\.zip: in or after the member train/a\.csv") < 8 << 20


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_is_read_exactly_or_refused(tmp_path, method):
    files = {"empty": b"", "text": LINE.encode()[:300] * 40}
    whole = write_zip(tmp_path / "a.zip", files, method).read_bytes()

    def read(data):
        file = io.BytesIO(data)
        return {member.name: content() for member, content in zips.members(file, zips.index(file))}

    assert read(whole) == files
    for position in range(whole.index(b"text") + 4, whole.index(b"PK\1\2")):
        with contextlib.suppress(*archives.DAMAGE_ERRORS, OSError):
            altered = whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :]
            assert read(altered) == files


def test_an_xz_dictionary_past_the_limit_is_refused(tmp_path):
    path = inputs.write_tar(tmp_path / "a.tar.xz", {"train/a.csv": LINE}, "w:xz")
    data = bytearray(path.read_bytes())
    assert data[14:16] == b"\x21\1"  # the first block's filter is LZMA2, with one property
    data[16] = 36  # 1 GiB
    struct.pack_into("<I", data, 20, zlib.crc32(data[12:20]))
    path.write_bytes(data)
    assert peak_while_refusing(path, "xz dictionary is over the limit of 256 MiB") < 8 << 20


def test_joined_and_padded_xz_streams_are_read_whole(tmp_path):
    whole = inputs.write_tar(tmp_path / "a.tar", FILES, "w").read_bytes()
    streams = [lzma.compress(part) for part in (whole[:1000], whole[1000:])]
    (tmp_path / "a.tar.xz").write_bytes(bytes(20_000).join(streams) + bytes(4))
    assert decoded(Har, tmp_path / "a.tar.xz").counts == {"train": 1, "validation": 1}


def extended_header(content):
    header = tarfile.TarInfo("pax")
    header.size, header.type = len(content), tarfile.XHDTYPE
    return header.tobuf() + content + bytes(-len(content) % 512)


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        (
            extended_header(bytes(1 << 20)) * 5,
            "extended headers of 5,242,880 bytes for one member are over the limit of 4 MiB",
        ),
        (
            extended_header(b"20012 path=" + b"n" * 20_000 + b"\n"),
            "name of 20,000 bytes is over the limit of 16 KiB",
        ),
        (extended_header(b"9" * 5000 + b" a=b\n"), "extended header is damaged"),
        (extended_header(b"5011 size=" + b"9" * 5000 + b"\n"), "no valid size"),
    ],
)
def test_extended_headers_are_bounded(headers, message):
    with pytest.raises(TarError, match=message):
        list(TarReader(io.BytesIO(headers + tarfile.TarInfo("a").tobuf() + bytes(1024))))


def test_the_records_of_a_pax_header_are_copied_once():
    copied = []

    class Counted(bytes):
        def __getitem__(self, part):
            result = Counted(super().__getitem__(part))
            copied.append(len(result))
            return result

    data = b"".join(b"12 k%04d=ab\n" % number for number in range(2000))
    assert tar._pax_records(Counted(data + bytes(100))) == {
        b"k%04d" % number: b"ab" for number in range(2000)
    }
    assert sum(copied) <= len(data)


def test_a_line_past_the_limit_is_refused(tmp_path):
    inputs.write_files(tmp_path, {"train/a.csv": b"1," * (9 << 20)})
    with pytest.raises(JobError, match=r"a\.csv: line 1: the line is over the limit of 16 MiB"):
        decoded(Har, tmp_path)
