"""A file is known by its content, wherever it lies and whatever its time."""

import importlib
import json
import os
import shutil
import sys

import pytest

from beam_jobs import JobError, UsageError, option
from beam_jobs.cli import main
from shardmill import read_manifest, storage
from tests.inputs import write_files, write_tar
from tests.outputs import manifest, tree
from tests.words import Words, held, words

FILES = {"train/cat/1.txt": "a\nb\n", "train/dog/1.txt": "c\n", "test/cat/2.txt": "d\n"}


class Scene:
    """`folder/in` has gone into `folder/out`."""

    def __init__(self, folder, job=Words, **options):
        self.folder, self.source, self.out = folder, folder / "in", folder / "out"
        self.job, self.options = job, options

    def run(self, source=None, **options):
        return self.job(
            input=source or self.source, output=self.out, **self.options | options
        ).run()

    def append(self, source=None, **options):
        return self.run(source, append=True, **options)


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    """Writes one data set from loose files and one from an archive, and keeps a copy of both."""
    root = tmp_path_factory.mktemp("scenes")
    loose, packed = Scene(root / "live/loose"), Scene(root / "live/packed")
    write_files(loose.source, FILES)
    packed.source.mkdir(parents=True)
    write_tar(packed.source / "all.tar", FILES, "w")
    loose.run()
    packed.run()
    shutil.copytree(root / "live", root / "saved")
    return root


def restored(root, name):
    """A data set records its input's paths and times, so the copy goes back to the same place."""
    shutil.rmtree(root / "live" / name)
    return Scene(shutil.copytree(root / "saved" / name, root / "live" / name))


@pytest.fixture
def scene(first_runs):
    return restored(first_runs, "loose")


def as_format_1(out):
    content = manifest(out) | {"inputs": read_manifest(out)["inputs"]}
    for key in ("dataset_version", "keep_versions", "history"):
        del content[key]
    for entry in (
        content["contents"]["files"],
        *content["contents"]["members"],
        *content["contents"]["fingerprints"],
    ):
        (out / entry["path"]).unlink()
    for key in ("contents", "checksum", "run_id", "job_modules", "runs", "baseline", "warnings"):
        content.pop(key, None)
    (out / "manifest.json").write_text(json.dumps(content | {"format_version": 1}))


@pytest.mark.parametrize("is_format_1", [False, True])
def test_no_way_of_delivering_the_same_files_again_adds_them(scene, is_format_1):
    if is_format_1:
        as_format_1(scene.out)
    copy = shutil.copytree(scene.source, scene.folder / "copy", copy_function=shutil.copy)
    packed = write_tar(scene.folder / "all.tar.gz", FILES)
    (scene.folder / "links" / "cat").mkdir(parents=True)
    (scene.folder / "links/cat/other.txt").symlink_to(scene.source / "train/cat/1.txt")
    for source in (
        scene.source / "train",
        copy,
        copy / "train/dog",
        packed,
        scene.folder / "links",
    ):
        assert scene.append(source).status == "unchanged"
    os.utime(scene.source / "train/cat/1.txt", (5, 5))
    write_files(scene.source, {"train/dog/3.txt": "e\n"})
    assert scene.append().written == 1
    assert words(scene.out) == list("abcde")
    assert main(["verify", str(scene.out)]) == 0


def test_format_1_files_that_were_moved_with_rounded_times(scene):
    as_format_1(scene.out)
    moved = scene.source.rename(scene.folder / "moved")
    for path in moved.rglob("*.txt"):
        os.utime(path, (int(path.stat().st_mtime),) * 2)
    assert scene.append(moved / "train").status == "unchanged"
    os.utime(moved / "test/cat/2.txt", (5, 5))
    with pytest.raises(JobError, match=r"2\.txt has the name and size of .* without a digest"):
        scene.append(moved)


@pytest.mark.parametrize("is_format_1", [False, True])
def test_the_same_name_size_and_time_with_other_content_is_new(scene, is_format_1):
    if is_format_1:
        as_format_1(scene.out)
    day2 = shutil.copytree(scene.source, scene.folder / "day2")
    write_files(day2, {"train/dog/1.txt": "x\n"})
    shutil.copystat(scene.source / "train/dog/1.txt", day2 / "train/dog/1.txt")
    assert scene.append(day2).written == 1
    assert words(scene.out) == list("abcdx")


def test_a_copy_that_is_edited_after_an_append_is_refused(scene):
    copy = shutil.copytree(scene.source, scene.folder / "copy")
    assert "3 files went in before" in scene.append(copy).notices[0]
    write_files(copy, {"train/dog/1.txt": "edited\n"})
    with pytest.raises(JobError, match="copy/train/dog/1.txt: changed since"):
        scene.append(copy)


def test_an_unchanged_rerun_opens_no_input_even_after_a_touch(scene, monkeypatch):
    os.utime(scene.source / "train/cat/1.txt", (5, 5))
    assert scene.run().status == "unchanged"
    before, opened = tree(scene.out), []
    for name in ("open_read", "read", "read_range"):
        original = getattr(storage, name)
        monkeypatch.setattr(storage, name, lambda p, *a, f=original: opened.append(p) or f(p, *a))
    assert scene.run().status == scene.append().status == "unchanged"
    assert opened and not [path for path in opened if path.endswith(".txt")]
    assert tree(scene.out) == before


@pytest.mark.parametrize("is_format_1", [False, True])
def test_an_archive_that_is_unpacked_or_grows(first_runs, is_format_1):
    scene = restored(first_runs, "packed")
    archive = scene.source / "all.tar"
    if is_format_1:
        as_format_1(scene.out)
    write_files(scene.source, FILES | {"test/dog/9.txt": "z\n"})
    assert scene.append().written == 1
    write_tar(archive, FILES | {"train/cat/3.txt": "e\n"}, "w")
    summary = scene.append(archive)
    assert (summary.written, summary.notes) == (1, {"archive members that went in before": 3})
    assert words(scene.out) == list("abcdez")
    write_tar(archive, FILES | {"train/dog/1.txt": "edited\n"}, "w")
    with pytest.raises(JobError, match="all.tar: train/dog/1.txt: changed since"):
        scene.append(archive)


def test_a_file_of_which_nothing_went_in_may_be_mended_or_moved(tmp_path):
    scene = Scene(tmp_path, max_bad_records=9)
    files = {"cat/1.txt": "a\n", "cat/2.txt": "bad", "cat/3.txt": "c\nbad\n", "bird/4.txt": "d\n"}
    write_files(scene.source, files)
    scene.run()
    write_files(scene.source, {"cat/2.txt": "b\n"})
    (scene.source / "bird").rename(scene.source / "dog")
    assert scene.append().written == 2
    assert words(scene.out) == list("abcd")
    write_files(scene.source, {"cat/3.txt": "c\ne\n"})
    with pytest.raises(JobError, match="cat/3.txt: changed since"):
        scene.append()


def test_links_and_an_output_inside_the_input_add_nothing(tmp_path):
    source = write_files(tmp_path / "in", {"cat/1.txt": "a\n"})
    (source / "cat" / "0.txt").symlink_to("1.txt")
    (tmp_path / "link").symlink_to(source)

    class Everything(Words):
        patterns = ("*",)

    job = Everything(input=source, output=tmp_path / "link" / "out", append=True)
    assert "1 link to files that are read anyway" in job.run().notices[0]
    assert job.run().status == "unchanged"
    assert words(source / "out") == ["a"]


@pytest.mark.parametrize("name", ["cat/1.txt", "all.tar"])
def test_a_file_that_is_rewritten_after_planning_fails_the_run(tmp_path, name):
    def write(text):
        if name.endswith(".tar"):
            return write_tar(tmp_path / name, {"cat/1.txt": text}, "w")
        return write_files(tmp_path, {name: text}) / name

    class Overtaken(Words):
        def plan(self):
            plan = super().plan()
            os.utime(write("b\n"), (5, 5))
            return plan

    with pytest.raises(JobError, match=f"{name} was changed or removed while the job ran"):
        Overtaken(input=write("a\n"), output=tmp_path / "out").run()
    assert not (tmp_path / "out" / "manifest.json").exists()


class WithTable(Words):
    table: str = option(help="the class of every word", path=True)

    def records(self, source):
        with open(self.table) as table:
            label = table.read()
        return ({"word": line, "folder": label} for _, line in source.lines())


def test_an_option_that_names_a_file_is_tracked_by_its_content(tmp_path):
    write_files(tmp_path, {"in/1.txt": "a\n", "in/labels.txt": "cat"})
    scene = Scene(tmp_path, WithTable, table=tmp_path / "in/labels.txt")
    scene.run()
    moved = (tmp_path / "in/labels.txt").rename(tmp_path / "labels.txt")
    assert scene.run(table=moved).status == "unchanged"
    moved.write_text("dog")
    with pytest.raises(UsageError, match="1 changed input: .*labels.txt"):
        scene.run(table=moved)
    with pytest.raises(JobError, match="labels.txt: changed since"):
        scene.append(table=moved)
    scene.run(table=moved, overwrite=True)
    assert held(scene.out) == [("a", "train", "dog")]


JOB = """
from beam_jobs import Feature, FileJob, Schema
from units import FACTOR

class Scaled(FileJob):
    name = "scaled"

    def schema(self):
        return Schema.of([Feature("x", "int64")])

    def records(self, source):
        yield {"x": FACTOR * int(source.read())}
"""


def test_an_append_refuses_a_change_to_the_jobs_code(tmp_path, monkeypatch):
    def append():
        try:
            job_class = importlib.import_module("scaled_job").Scaled
            return Scene(tmp_path, job_class).append()
        finally:  # so that the next call imports the files as they are then
            sys.modules.pop("scaled_job", None)
            sys.modules.pop("units", None)

    files = {"scaled_job.py": JOB, "units.py": "FACTOR = 1", "in/a": "1"}
    monkeypatch.syspath_prepend(write_files(tmp_path, files))
    assert [append().status, append().status] == ["written", "unchanged"]
    before = manifest(tmp_path / "out")
    for name in ("scaled_job.py", "units.py"):
        write_files(tmp_path, files | {name: files[name] + "\nFACTOR = 10", "in/b": "2"})
        with pytest.raises(UsageError, match="the job's code changed"):
            append()
    assert manifest(tmp_path / "out") == before


def test_format_1_files_that_are_gone_and_come_back_packed(scene):
    as_format_1(scene.out)
    shutil.rmtree(scene.source)
    with pytest.raises(JobError, match="a.tgz: train/cat/1.txt has the name and size of a file"):
        scene.append(write_tar(scene.folder / "a.tgz", FILES))


def test_a_file_that_leaves_an_options_folder_stops_an_append(tmp_path):
    class WithFolder(Words):
        tables: str = option(help="a folder", path=True)

    write_files(tmp_path, {"in/cat/1.txt": "a", "tables/a": "1", "tables/b": "2"})
    scene = Scene(tmp_path, WithFolder, tables=tmp_path / "tables")
    scene.run()
    (tmp_path / "tables/b").unlink()
    with pytest.raises(JobError, match="tables/b is gone"):
        scene.append()
