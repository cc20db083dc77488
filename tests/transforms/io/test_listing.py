import dataclasses
import os

import pytest

from beam_jobs import JobError
from shardmill import storage
from tests.inputs import write_files
from transforms.io.listing import list_inputs, without_second_paths
from transforms.io.sources import is_link


@pytest.fixture
def root(tmp_path):
    names = ["a/x.rec", "a/b/y.rec", "a/.hidden", "c/z.txt", "out/shard.rec"]
    return write_files(tmp_path / "in [1]", dict.fromkeys(names, ""))


@pytest.mark.parametrize(
    ("given", "named", "found"),
    [
        ([""], [], ["a/b/y.rec", "a/x.rec", "c/z.txt"]),
        (["/*/*.rec"], ["a/x.rec"], []),
        (["/**/*.rec"], ["a/b/y.rec", "a/x.rec"], []),
        (["/[ac]"], [], ["a/b/y.rec", "a/x.rec", "c/z.txt"]),
        (["/a/x.rec", "/a", "/a"], ["x.rec"], ["b/y.rec"]),
    ],
)
def test_files_folders_and_globs_give_each_file_once(root, given, named, found):
    listed = list_inputs([f"{root}{rest}" for rest in given], f"{root}/out")
    assert [[source.name for source in part] for part in listed] == [named, found]


def test_linked_folders_are_followed_once(root):
    (root / "a" / "loop").symlink_to(root / "a")
    (root / "a" / "c").symlink_to(root / "c")
    _, found = list_inputs([f"{root}/a"], "/nowhere")
    assert [source.name for source in found] == ["b/y.rec", "c/z.txt", "x.rec"]
    _, found = list_inputs([f"{root}/a", f"{root}/c"], "/nowhere")
    assert [source.name for source in found] == ["b/y.rec", "x.rec", "z.txt"]


@pytest.mark.parametrize("given", [[""], ["/*/*.npy"], ["/new", "/test"], ["/*"]])
@pytest.mark.parametrize("top", ["in", "link to in"])
def test_a_linked_folder_gives_way_to_the_folder_itself(tmp_path, top, given):
    write_files(tmp_path / "in", {"test/a.npy": ""})
    (tmp_path / "in" / "new").symlink_to("test")
    (tmp_path / "in" / "yesterday").symlink_to("test")
    (tmp_path / "link to in").symlink_to("in")
    named, found = list_inputs([f"{tmp_path}/{top}{rest}" for rest in given], "/nowhere")
    assert [source.path for source in (*named, *found)] == [f"{tmp_path}/{top}/test/a.npy"]


@pytest.mark.parametrize("given", ["/a", "/a/*.rec"])
def test_a_link_is_known_from_the_listing_and_a_plain_file_is_not_asked_about_again(
    root, given, monkeypatch
):
    (root / "a" / "again.rec").symlink_to(root / "a" / "x.rec")
    (root / "a" / "output.rec").symlink_to(root / "out" / "shard.rec")
    asked, islink = set(), os.path.islink
    monkeypatch.setattr(os.path, "islink", lambda path: asked.add(path) or islink(path))
    named, found = list_inputs([f"{root}{given}"], f"{root}/out")
    sources, left_out = without_second_paths([*named, *found])
    assert left_out == [f"{root}/a/again.rec"]
    assert {source.name for source in sources} - {"b/y.rec"} == {"x.rec"}
    assert f"{root}/a/b/y.rec" not in asked


def test_a_source_that_is_given_the_path_of_a_link_is_a_link(root):
    link = root / "link.rec"
    link.symlink_to(root / "a" / "x.rec")
    [source], _ = list_inputs([f"{root}/a/x.rec"], "/nowhere")
    assert not is_link(source) and is_link(dataclasses.replace(source, path=str(link)))
    source.path = str(link)
    assert is_link(source)
    assert storage.is_unchanged(storage.Entry(source.path, source.size, source.modified))


@pytest.mark.parametrize("given", ["s3://b/in", "s3://b/in/*/*/*.wav"])
@pytest.mark.parametrize("slash", ["//", "///", "/./", "/.//./"])
def test_doubled_slashes_and_dots_in_a_key_make_no_folder(monkeypatch, given, slash):
    paths = [f"s3://b/in{slash}train/cat/a.wav", f"s3://b/in/train{slash}dog{slash}b.wav"]
    hidden = f"s3://b/in{slash}train/.trash/c.wav"
    entries = [storage.Entry(path, 1, 1.0) for path in [*paths, hidden]]
    monkeypatch.setattr(storage, "entry", lambda path: None)
    monkeypatch.setattr(storage, "walk", lambda folder, *_: iter(entries * (folder == "s3://b/in")))
    named, found = list_inputs([given], "/nowhere")
    assert [(source.path, source.lineage) for source in (*named, *found)] == [
        (paths[0], ("in", "train", "cat")),
        (paths[1], ("in", "train", "dog")),
    ]


def test_an_input_that_gives_nothing_is_an_error_beside_one_that_does(root):
    with pytest.raises(JobError, match=r"\*\.nope: the pattern matches nothing"):
        list_inputs([f"{root}/a", f"{root}/*.nope"], "/nowhere")
