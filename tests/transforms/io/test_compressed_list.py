"""The lists that hold a run's files in little memory give back what went in."""

import copy
import dataclasses
import gzip
import json
import pickle
import tracemalloc

import pytest

from beam_jobs.output.input_lists import FileList, InputFile, InputFiles, encode_files
from shardmill.storage import Entry
from transforms.decode.tally import FilePart, FileParts, Tally
from transforms.io import digests
from transforms.io.sources import ListedSource, Source, SourceList
from transforms.io.units import Unit, into_units
from transforms.staging.values import from_plain, to_plain


def sources(count):
    return (Source(f"cat/{n}\udcff.txt", f"/in/cat/{n}\udcff.txt", n, n / 3) for n in range(count))


@pytest.mark.parametrize("count", [0, 1, 1000, 2001])
def test_a_list_keeps_its_order_through_additions_and_json(count):
    parts = [FilePart(f"/in/{n}", n, ["ab"], None, ["train"]) for n in range(count + 3)]
    listed, last = FileParts(parts[:count]), FileParts()
    listed.append(parts[count])
    last.append(parts[count + 1])
    listed += last
    listed.append(parts[count + 2])
    for same in (listed, from_plain(to_plain(listed, FileParts), FileParts)):
        assert list(same) == parts and list(reversed(same)) == parts[::-1]
        assert (len(same), same[0], same[-1]) == (len(parts), parts[0], parts[-1])


def test_staged_units_keep_their_ids_and_sources_in_little_memory():
    plain = into_units(list(sources(5000)), "options")
    staged = to_plain(into_units(SourceList(sources(5000)), "options"), list[Unit])
    tracemalloc.start()
    units = from_plain(staged, list[Unit])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5000 * 100
    assert [unit.id for unit in units] == [unit.id for unit in plain]
    found = [(s.name, s.path, s.size, s.modified) for unit in units for s in unit.sources]
    assert found == [(s.name, s.path, s.size, s.modified) for s in sources(5000)]


def test_a_file_is_put_together_from_parts_in_any_order():
    parts = [
        FilePart("/big", 9, ["b"], 2, ["test"]),
        FilePart("/small", 0, ["c"], 1, ["train"]),
        FilePart("/big", 0, ["a"], 3, ["train"]),
    ]
    assert sorted(Tally(files=FileParts(parts)).whole_files()) == [
        ("/big", digests.joined("ab"), 5, {"train", "test"}),
        ("/small", digests.joined("c"), 1, {"train"}),
    ]


def test_adding_to_a_published_list_gives_the_bytes_of_writing_it_whole(tmp_path):
    old = [InputFile(s.path, s.name, s.size, s.modified, "data", ("in",)) for s in sources(1500)]
    new = InputFile("/in/new", "new", 1, 2.0, "data", ("in",), run=1)
    (tmp_path / "list").write_bytes(encode_files(old))
    tally = Tally(files=FileParts([FilePart("/in/new", 0, ["a"], 7, ["train"])]))
    files = FileList(str(tmp_path / "list"), InputFiles([new, new])).with_what_was_read(tally, 1)
    expected = [*old, new, dataclasses.replace(new, digest=digests.joined("a"), records=7)]
    assert list(files) == expected
    assert files.encode() == encode_files(expected)
    rows = map(json.loads, gzip.decompress(files.encode()).splitlines())
    assert [row["path"] for row in rows] == [file.path for file in expected]


def test_a_listed_source_keeps_its_name_like_any_other():
    source = ListedSource.below("/in", Entry("/in/cat/a.txt", 1, 2.0), "in")
    moved = dataclasses.replace(source, path="/elsewhere")
    copies = [copy.copy(source), pickle.loads(pickle.dumps(source)), moved, source]
    source.path = "/elsewhere"
    assert [copied.name for copied in copies] == ["cat/a.txt"] * 4
