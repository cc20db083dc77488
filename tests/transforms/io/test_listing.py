import pytest

from beam_jobs import JobError
from tests.inputs import write_files
from transforms.io.listing import list_inputs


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
    _, found = list_inputs([f"{root}/a", f"{root}/c"], "/nowhere")
    assert [source.name for source in found] == ["b/y.rec", "c/z.txt", "x.rec"]


def test_an_input_that_gives_nothing_is_an_error_beside_one_that_does(root):
    with pytest.raises(JobError, match=r"\*\.nope: the pattern matches nothing"):
        list_inputs([f"{root}/a", f"{root}/*.nope"], "/nowhere")
