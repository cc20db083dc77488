"""Nothing that is stored is trusted, and every step of publishing can be repeated."""

import json
import shutil
import time

import pytest

import shardmill
from beam_jobs import JobError, UsageError
from beam_jobs.cli import main
from beam_jobs.output import locking
from beam_jobs.output.publishing import Publisher
from tests.beam_jobs.output import disk_changes
from tests.inputs import write_files
from tests.outputs import manifest, tree
from tests.words import Words, words


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("first"), {"in/cat/1.txt": "a\nb\nc\nd\n"})
    Words(input=folder / "in", output=folder / "out", num_shards=4).run()
    return folder


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first / "out", tmp_path / "out")


@pytest.fixture
def run(first, out):
    return lambda **o: Words(**{"input": first / "in", "output": out, "num_shards": 4} | o).run()


def edit(out, change):
    content = manifest(out)
    change(content)
    (out / "manifest.json").write_text(json.dumps(content))


def faults(out, capsys):
    capsys.readouterr()
    assert main(["verify", str(out), "--json"]) == 1
    return " ".join(json.loads(capsys.readouterr().out)["faults"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda shards: shards.pop(), "hold 3 records, and the split 4"),
        (lambda shards: shards.__setitem__(0, shards[1]), "lists the shard train/.* twice"),
    ],
)
def test_the_readers_hold_the_counts_against_each_other(out, capsys, change, message):
    edit(out, lambda content: change(content["splits"]["train"]["shards"]))
    for read in (shardmill.load, shardmill.iter_examples):
        with pytest.raises(shardmill.DataLossError, match=message):
            read(out, "train")
    assert "does not match its checksum" in faults(out, capsys)


@pytest.mark.parametrize("change", [lambda c: c["classes"].reverse(), lambda c: c.pop("checksum")])
def test_any_change_to_the_manifest_shows(out, run, capsys, change):
    edit(out, lambda content: None)
    assert main(["verify", str(out)]) == 0
    edit(out, change)
    assert "does not match its checksum" in faults(out, capsys)
    for options in ({"append": True}, {"output": out.parent / "other", "transform_from": out}):
        with pytest.raises(JobError, match="does not match its checksum"):
            run(**options)


@pytest.mark.parametrize("left", [None, b"", b'{"format_version": 2, "job": "wo'])
def test_force_rebuilds_over_a_lost_manifest_and_spares_a_users_files(out, run, capsys, left):
    shard = manifest(out)["splits"]["train"]["shards"][0]["path"]
    mine = {"notes.txt": b"mine", "train/mine.txt": b"mine", f".backup/{shard}": b"mine"}
    write_files(out, mine)
    if left is None:
        (out / "manifest.json").unlink()
        assert "has no manifest.json" in faults(out, capsys)
    else:
        write_files(out, {"manifest.json": left})
    for options in ({}, {"append": True}, {"overwrite": True}):
        with pytest.raises(UsageError, match="--force to rebuild"):
            run(**options)
    run(force=True, seed=1)
    assert words(out) == list("abcd") and mine.items() <= tree(out).items()
    assert main(["verify", str(out)]) == 0 and len(list(out.glob("transform-*"))) == 1


def test_force_reuses_nothing(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Publisher, "publish", None)
        run(force=True)
    assert run(force=True).resumed_units == 0


@pytest.mark.parametrize("kind", ["append", "force"])
def test_publishing_gets_through_when_each_of_its_steps_fails_once(out, run, monkeypatch, kind):
    publish, failed = Publisher.publish, set()

    def fail_once(*moment):
        if moment not in failed:
            failed.add(moment)
            raise OSError(moment[0])

    def fail_before_and_after(do_it, step, paths):
        if paths[0].endswith(".partial"):  # each try has another such name, and would fail anew
            do_it()
            return
        fail_once("before", step, paths)
        do_it()
        fail_once("after", step, paths)

    def until_it_works(publisher, written, progress):
        with disk_changes.intercepted(fail_before_and_after):
            for _ in range(200):
                progress.notices.clear()
                try:
                    published = publish(publisher, written, progress)
                    if not progress.notices:  # of clearing up that failed
                        return published
                except OSError as error:
                    assert str(error) in ("before", "after")
        raise AssertionError("it never got through")

    monkeypatch.setattr(Publisher, "publish", until_it_works)
    run(
        input=write_files(out.parent / "new", {"dog/2.txt": "e\nf\nbad"}),
        max_bad_records=1,
        **{kind: True},
    )
    assert words(out) == list("abcdef" if kind == "append" else "ef") and len(failed) > 12
    assert main(["verify", str(out)]) == 0 and not list(out.glob(".*"))


def test_nothing_old_is_deleted_until_the_new_manifest_reads_back(out, run):
    def lose_the_manifest(do_it, step, paths):
        if not paths[-1].endswith("manifest.json"):
            do_it()

    source = write_files(out.parent / "new", {"dog/2.txt": "e"})
    with (
        disk_changes.intercepted(lose_the_manifest),
        pytest.raises(JobError, match="does not read back"),
    ):
        run(input=source, overwrite=True)
    assert words(out) == list("abcd")


def test_a_file_lock_respects_a_live_lease(out, run):
    with locking.locked(str(out), detached=True) as lease:
        pass
    with pytest.raises(JobError, match="another run is writing here"):
        run()
    lease.release()
    assert run().status == "unchanged"


def test_a_lease_is_renewed_after_any_error(out, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.04)
    tries = []
    with locking.locked(str(out), detached=True):
        monkeypatch.setattr(locking.Lease, "write", lambda lease: tries.append(lease) or 1 / 0)
        for _ in range(3000):
            time.sleep(0.01 * (len(tries) < 2))
    assert len(tries) >= 2
