"""Following the product's own advice, and repeating an interrupted command, lose no records."""

import contextlib
import errno
import io
import json
import shutil
import signal
import sys

import pytest

import shardmill
from beam_jobs import Har, JobError
from beam_jobs.cli import main
from shardmill.storage.local import LocalStore
from tests.inputs import csv_line, har_values, write_files
from tests.outputs import command, manifest, tree

# Runs `shardmill`, and raises Ctrl-C right before or after the named function of ours.
INTERRUPTED = """
import importlib, signal, sys
from beam_jobs.cli import console

module, path, when = sys.argv.pop(1).split(":")
*owners, name = path.split(".")
owner = importlib.import_module(module)
for part in owners:
    owner = getattr(owner, part)
original = getattr(owner, name)

def interrupting(*arguments, **keywords):
    result = original(*arguments, **keywords) if when == "after" else None
    signal.raise_signal(signal.SIGINT)
    return result

setattr(owner, name, interrupting)
console()
"""


def add_night(folder, night):
    seeds = range(10 * night, 10 * night + 4)
    files = {f"train/{seed}.csv": csv_line(har_values(seed, seed % 2)) for seed in seeds}
    return write_files(folder, files)


@pytest.fixture(scope="module")
def three_nights(tmp_path_factory):
    root = tmp_path_factory.mktemp("nights")
    for night in range(3):
        Har(input=add_night(root / "in", night), output=root / "out", append=True).run(quiet=True)
    return root


@pytest.fixture
def out(three_nights, tmp_path):
    return shutil.copytree(three_nights / "out", tmp_path / "out")


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(stdout.getvalue())


def interrupted(place, *arguments):
    program = (sys.executable, "-c", INTERRUPTED, place)
    return command(*arguments, program=program, status=128 + signal.SIGINT).stderr


@pytest.mark.parametrize(
    ("place", "has_committed"),
    [
        ("beam_jobs.output.folder:OutputFolder.commit:before", False),
        ("beam_jobs.output.manifest_swap:ManifestSwap._write_and_confirm:before", False),
        ("beam_jobs.output.manifest_swap:ManifestSwap._write_and_confirm:after", True),
        ("beam_jobs.output.folder:OutputFolder.commit:after", True),
        ("beam_jobs.output.folder:OutputFolder.tidy:after", True),
        ("beam_jobs.cli.editing:_as_text:after", True),
    ],
)
def test_repeating_an_interrupted_rollback_only_finishes_it(out, place, has_committed):
    message = interrupted(place, "rollback", out)
    assert (f"{out} was committed" in message) == has_committed
    assert ("Nothing was committed" in message) != has_committed
    assert len(manifest(out)["runs"]) == (2 if has_committed else 3)

    assert run("rollback", out)["finished_interrupted"] == has_committed
    assert len(manifest(out)["runs"]) == 2
    assert run("verify", out)["ok"] and not list(out.glob(".*"))

    assert not run("rollback", out)["finished_interrupted"]
    assert len(manifest(out)["runs"]) == 1


def test_a_rollback_that_is_repeated_after_a_new_append_leaves_that_append(out, tmp_path, capsys):
    interrupted("beam_jobs.output.folder:OutputFolder.commit:before", "rollback", out)
    Har(input=add_night(tmp_path / "in", 3), output=out, append=True).run(quiet=True)
    assert main(["rollback", str(out)]) == 2
    assert "another append has followed it" in capsys.readouterr().err
    assert len(manifest(out)["runs"]) == 4


@pytest.mark.parametrize("flags", [{}, {"append": True}, {"overwrite": True}])
def test_a_lost_index_is_mended_without_the_input(three_nights, out, flags):
    next(out.glob("indexes/train/*")).unlink()
    job = Har(input=three_nights / "in", output=out, **flags)
    with pytest.raises(JobError, match=f"shardmill index {out}") as refusal:
        job.run(quiet=True)
    assert "--overwrite" not in str(refusal.value)
    assert run("index", out)["indexed"] == 1
    assert job.run(quiet=True).status == "unchanged"


def test_an_overwrite_says_what_it_drops_and_how_the_scaling_changed(out, tmp_path):
    kept = shutil.copytree(out, tmp_path / "kept")
    before = {record["id"]: record["acc"] for record in shardmill.iter_examples(out, "train")}
    source = add_night(tmp_path / "in", 1)

    summary = Har(input=source, output=out, overwrite=True).run(quiet=True)
    assert set(summary.changed_scaling) == {"acc", "gyro"}
    assert f"--transform-from {out}" in str(summary)
    assert any("drops the records of 8 files" in notice for notice in summary.notices)

    job = Har(input=source, output=kept, overwrite=True, transform_from=kept)
    assert not job.run(quiet=True).changed_scaling
    after = list(shardmill.iter_examples(kept, "train"))
    assert len(after) == 4 and all((r["acc"] == before[r["id"]]).all() for r in after)
    assert job.run(quiet=True).status == "unchanged"


def test_a_name_never_comes_back_with_other_content(three_nights, out):
    before = tree(out)
    run("rollback", out)
    run("rollback", out)
    Har(input=three_nights / "in", output=out, append=True).run(quiet=True)
    after = tree(out)
    assert manifest(out)["splits"]["train"]["num_records"] == 12
    reused = [name for name in before.keys() & after.keys() if before[name] != after[name]]
    assert reused == ["manifest.json"]


def test_a_file_managers_file_among_the_leases_is_ignored(out):
    write_files(out, {".shardmill-leases/.DS_Store": "x", ".shardmill-leases/Thumbs.db": "x"})
    assert run("rollback", out)["status"] == "rolled_back"


@pytest.mark.parametrize("name", ["rollback", "index"])
def test_a_full_disk_is_explained(out, name, monkeypatch, capsys):
    def full(store, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    if name == "index":
        next(out.glob("indexes/train/*")).unlink()
    before = manifest(out)
    monkeypatch.setattr(LocalStore, "create", full)
    assert main([name, str(out)]) == 1
    assert f"{out}: No space left on device. Make room" in capsys.readouterr().err
    assert manifest(out) == before


def test_a_file_url_is_a_local_path(three_nights, tmp_path):
    out = shutil.copytree(three_nights / "out", tmp_path / "with space")
    assert run("rollback", out.as_uri())["status"] == "rolled_back"
    assert len(manifest(out)["runs"]) == 2
    url = f"file://localhost{tmp_path}/new%20one"
    assert Har(input=three_nights / "in", output=url).output == str(tmp_path / "new one")


def test_a_report_goes_to_a_file_url_and_to_no_other_url(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["report", out.as_uri(), "-o", (tmp_path / "a page.html").as_uri()]) == 0
    assert main(["report", str(out), "-o", "s3://bucket/page.html"]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a page.html", "out"]
