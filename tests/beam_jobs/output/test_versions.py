"""Every commit has a number, and a kept version reads and restores as it once was."""

import json
import shutil

import pytest

import shardmill
from shardmill.errors import VersionError
from tests.inputs import write_files
from tests.outputs import tree
from tests.release.cases import CASES, SECOND, add_second_batch, printed, printed_json
from tests.words import Words, words

BOOKKEEPING = ("checksum", "run_id", "history", "keep_versions")


def run(root, **options):
    job = Words(input=root / "in", output=root / "out", max_bad_records=9, **options)
    return job.run(quiet=True)


def add_night(root, night):
    """The first night has one class, and so a warning that later nights do not have."""
    folder = ("train/cat", "train/dog", "test/dog")[night]
    write_files(root / "in", {f"{folder}/{night}.txt": f"a{night}\nbad\nb{night}\n"})


def described(manifest):
    """Returns all that a version must keep. The names of its lists may differ."""
    rejected = {key: manifest["rejected"][key] for key in ("count", "reasons")}
    content = {key: manifest[key] for key in manifest if key not in (*BOOKKEEPING, "contents")}
    return content | {"rejected": rejected}


def listed(out):
    return [(v["version"], v["action"]) for v in printed_json("versions", out)["versions"]]


def assert_no_file_is_left_over(out):
    manifest = shardmill.read_manifest(out)
    needed = {*manifest.files(), *manifest.kept_files(), *manifest["transform"]["files"]}
    present = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert present == needed | {"manifest.json"}
    assert printed_json("verify", out)["ok"]


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Three appends, and what the manifest said after each."""
    root, seen = tmp_path_factory.mktemp("nights"), {}
    for night in range(3):
        add_night(root, night)
        run(root, append=True)
        seen[night + 1] = described(shardmill.read_manifest(root / "out"))
    return root, seen


@pytest.fixture
def out(nights, tmp_path):
    return shutil.copytree(nights[0] / "out", tmp_path / "out")


def overwrite(out, word, **options):
    write_files(out.parent / "in", {"train/cat/new.txt": f"{word}\n"})
    assert run(out.parent, overwrite=True, **options).status == "written"


def test_appended_versions_are_read_without_a_stored_manifest(nights, out):
    assert listed(out) == [(1, "write"), (2, "append"), (3, "append")]
    assert not list(out.glob("version-*"))
    for number, content in nights[1].items():
        manifest = shardmill.read_manifest(out, version=number)
        assert described(manifest) == content and not list(manifest.faults())
        assert len(manifest["inputs"]) == manifest["dataset_version"] == number
    assert "inputs" not in json.loads((out / "manifest.json").read_text())


def test_an_overwrite_deletes_the_earlier_versions_by_default(out):
    overwrite(out, "new")
    assert listed(out) == [(4, "overwrite")]
    with pytest.raises(VersionError, match=r"version 3 of .* is gone\. .* can be read are: 4\."):
        shardmill.read_manifest(out, version=3)
    before = tree(out)
    printed("restore", out, 3, status=2)
    assert tree(out) == before
    assert_no_file_is_left_over(out)


@pytest.mark.parametrize("version", [0, -1, 4, "2", 1.0, True])
def test_a_version_that_never_existed_is_refused(out, version):
    with pytest.raises(VersionError, match=r"has no version .* 1 to 3\.|must be a whole number"):
        shardmill.read_manifest(out, version=version)


def test_the_setting_is_remembered_and_the_oldest_version_goes(nights, out):
    overwrite(out, "first", keep_versions=2)
    for number, content in nights[1].items():
        assert described(shardmill.read_manifest(out, version=number)) == content
    assert_no_file_is_left_over(out)
    overwrite(out, "second one")
    assert listed(out) == [(4, "overwrite"), (5, "overwrite")]
    assert_no_file_is_left_over(out)

    assert run(out.parent, keep_versions=1).status == "unchanged"
    assert listed(out) == [(5, "overwrite"), (6, "keep")]
    assert_no_file_is_left_over(out)


def test_a_bad_overwrite_is_undone_and_the_undoing_too(nights, out):
    overwrite(out, "wrong", keep_versions=2)
    assert printed_json("restore", out, 2)["dataset_version"] == 5
    manifest = shardmill.read_manifest(out)
    assert described(manifest) == nights[1][2] | {"dataset_version": 5}
    assert len((out / manifest["rejected"]["path"]).read_text().splitlines()) == 2
    assert words(out) == ["a0", "a1", "b0", "b1"]
    assert printed_json("restore", out, 2)["status"] == "unchanged"  # as after an interruption
    assert_no_file_is_left_over(out)

    with pytest.raises(VersionError, match="restored as version 5"):
        shardmill.read_manifest(out, version=2)

    printed("restore", out, 4)
    assert words(out) == ["wrong"]
    assert_no_file_is_left_over(out)


def test_an_append_after_a_restore_adds_the_later_files_again(nights, out):
    printed("restore", out, 1)
    assert words(out) == ["a0", "b0"]
    Words(input=nights[0] / "in", output=out, max_bad_records=9, append=True).run(quiet=True)
    assert words(out) == words(nights[0] / "out")


def test_a_rollback_leaves_the_versions_before_the_append_readable(nights, out):
    printed("rollback", out)
    assert listed(out) == [(1, "write"), (2, "append"), (4, "rollback")]
    for number in (1, 2):
        assert described(shardmill.read_manifest(out, version=number)) == nights[1][number]
    assert_no_file_is_left_over(out)


def test_verify_and_restore_name_what_a_kept_version_lacks(out):
    shard = out / shardmill.read_manifest(out).splits["test"].shards[0].path
    overwrite(out, "new", keep_versions=2)
    shard.unlink()
    faults = printed_json("verify", out, status=1)["faults"]
    assert faults == [f"{shard}: missing (version 3 needs it)"]
    printed("restore", out, 3, status=1)
    assert words(out) == ["new"]

    next(out.glob("version-3-*")).write_text("{}")
    with pytest.raises(VersionError, match=r"version-3-\w+\.json is damaged"):
        shardmill.read_manifest(out, version=2)


def test_info_and_diff_take_versions(out):
    info = printed_json("info", out, "--version", 1)
    assert (info["dataset_version"], info["splits"]["train"]["num_records"]) == (1, 2)
    assert printed_json("diff", out, "--version", 2)["splits"] == {"test": {"a": None, "b": 2}}
    changes = printed_json("diff", out, "--version", 1, "--version", 2)
    assert changes["splits"] == {"train": {"a": 2, "b": 4}}
    assert "version 3, with --keep-versions 1" in printed("versions", out)
    printed("info", out, "--version", 9, status=2)


@pytest.mark.parametrize("case", [CASES["rejects"], SECOND.cases["nightly"]], ids=str)
def test_an_older_format_is_version_1_and_comes_back(case, tmp_path):
    root = case.copy(tmp_path / "copy")
    data = root / "data"
    old = shardmill.read_manifest(data)
    assert [number for number, _ in listed(data)] == [old["dataset_version"]] == [1]
    shutil.rmtree(root / "in")
    add_second_batch(root)
    case.run(root, force=True, keep_versions=2)
    assert shardmill.read_manifest(data, version=1) == old

    printed("restore", data, 1)
    restored = shardmill.read_manifest(data)
    assert (restored["format_version"], restored.version) == (3, 3)
    assert (restored.splits, restored["inputs"]) == (old.splits, old["inputs"])
    assert_no_file_is_left_over(data)
