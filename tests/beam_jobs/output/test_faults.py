"""Real runs that are killed, interrupted or run out of disk. `make test-faults` kills 50."""

import contextlib
import glob
import io
import json
import os
import pty
import random
import re
import resource
import shutil
import signal
import subprocess
import time

import psutil
import pytest

import shardmill
from beam_jobs import Yt8m
from beam_jobs.cli import main, synthetic
from beam_jobs.output.folder import OutputFolder
from tests.beam_jobs.output import disk_changes
from tests.outputs import SHARDMILL, by_id, command, manifest, shard_hashes, tree

KINDS = ("first", "overwrite", "append")
# What shows in the output as a run goes on, and for how long afterwards a kill may come. Most of
# a run's time is start-up, so moments that are drawn evenly would rarely meet the commit.
LANDMARKS = (
    (".shardmill-staging/units/*.json", 0.2),
    (".shardmill-staging/*/shards/*", 0.3),
    (".shardmill-staging/*/shards-*", 0.06),
    (".shardmill-staging/journal.json", 0.03),
    (".shardmill-staging", 6.0),
)


class Scenario:
    """`old` is a data set of two files. Each kind of run reads all eight, as `appended` has."""

    def __init__(self, folder):
        self.source, self.old = folder / "in", folder / "old"
        synthetic.write_videos(self.source, 8, 14)
        Yt8m(
            input=sorted(self.source.iterdir())[:2],
            output=self.old,
            normalize="minmax",
            num_shards=4,
        ).run()
        self.expected, self.appended = {}, folder / "append"
        for kind in ("first", "append"):
            self.job(kind, self.start(kind, folder / kind)).run()
            self.expected[kind] = manifest(folder / kind)
        self.expected["overwrite"] = self.expected["first"]

    def start(self, kind, out):
        return out if kind == "first" else shutil.copytree(self.old, out)

    def job(self, kind, out):
        flags = {} if kind == "first" else {kind: True}
        return Yt8m(input=self.source, output=out, normalize="minmax", num_shards=4, **flags)

    def arguments(self, kind, out):
        flags = [
            "--normalize=minmax",
            "--num-shards=4",
            "--workers=2",
            *[f"--{kind}"] * (kind != "first"),
        ]
        return ["yt8m", f"--input={self.source}", f"--output={out}", *flags]

    def check_whole(self, kind, out):
        """The manifest describes the old or the new data set, and all that it names is sound."""
        if kind == "first" and not (out / "manifest.json").exists():
            return
        content = manifest(out)
        assert content["splits"] in (self.expected[kind]["splits"], manifest(self.old)["splits"])
        is_old = kind == "append" or content["splits"] == manifest(self.old)["splits"]
        model = manifest(self.old) if is_old else self.expected[kind]
        assert content["transform"]["normalization"] == model["transform"]["normalization"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main(["verify", str(out), "--json"])
        for fault in json.loads(printed.getvalue())["faults"]:
            assert "stray shard" in fault or "it is a copy" in fault

    def check_finished(self, kind, out):
        assert manifest(out)["splits"] == self.expected[kind]["splits"]
        assert manifest(out)["counts"] == {"read": 112, "written": 112, "skipped": 0, "rejected": 0}
        assert main(["verify", str(out)]) == 0
        ours = {
            "manifest.json",
            "indexes",
            "train",
            *(entry["path"] for entry in shardmill.read_manifest(out).lists()),
            "metadata",
            "transform_fn",
            "transformed_metadata",
            manifest(out)["transform"]["path"],
        }
        assert set(os.listdir(out)) == ours
        for view in ("all", "first_half", "second_half"):
            assert sorted(by_id(out, f"train/{view}")) == sorted(
                f"t{f}-{v}" for f in range(8) for v in range(14)
            )


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    return Scenario(tmp_path_factory.mktemp("faults"))


def started(arguments, out, landmark):
    process = subprocess.Popen(
        [SHARDMILL, *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    while process.poll() is None and not glob.glob(f"{out}/{landmark}"):
        time.sleep(0.001)
    return process


def workers_of(process):
    return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []


def check_gone(workers):
    deadline = time.monotonic() + 60
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, "a worker outlived its launcher"
                time.sleep(0.01)


def test_kill_9_at_a_random_moment(scenario, tmp_path, kill):
    kind, (landmark, spread) = KINDS[kill % 3], LANDMARKS[kill % 5]
    for attempt in range(6):  # a run that ends before its moment does not count
        out = scenario.start(kind, tmp_path / f"out{attempt}")
        process = started(scenario.arguments(kind, out), out, landmark)
        workers = workers_of(process)
        time.sleep(random.Random(kill).uniform(0, spread) / 3**attempt)
        process.kill()
        process.communicate()
        check_gone(workers)
        if process.returncode:
            break
    assert process.returncode == -signal.SIGKILL
    scenario.check_whole(kind, out)
    finished_units = len(list(out.glob(".shardmill-staging/units/*.json")))
    summary = scenario.job(kind, out).run()
    assert summary.status == "unchanged" or summary.resumed_units == finished_units
    scenario.check_finished(kind, out)


@contextlib.contextmanager
def snapshots(out):
    """Yields a list that gets a copy of `out` after each step, from the commit's journal on."""
    crashes = []

    def change_and_take_a_snapshot(do_it, step, paths):
        do_it()
        if (out / ".shardmill-staging" / "journal.json").exists() or crashes:
            snapshot = out.parent / f"crash{len(crashes)}"
            crashes.append(shutil.copytree(out, snapshot, copy_function=os.link))

    with disk_changes.intercepted(change_and_take_a_snapshot, disk_changes.FILE_STEPS):
        yield crashes


def repaired(out):
    folder = OutputFolder(str(out))
    folder.repair(folder.manifest())
    folder.clear_staging()
    return tree(out)


@pytest.mark.parametrize("kind", KINDS)
def test_a_crash_after_each_step_of_publishing(scenario, tmp_path, kind):
    out = scenario.start(kind, tmp_path / "out")
    with snapshots(out) as crashes:
        scenario.job(kind, out).run()
    assert len(crashes) > 12
    for crash in crashes:
        scenario.check_whole(kind, crash)
        assert repaired(crash) in (tree(out), {} if kind == "first" else tree(scenario.old))


@pytest.mark.parametrize(
    "edit", ["remove --id t0-3", "remove --run 2", "compact --shard-size 1GiB", "restore 1"]
)
def test_a_crash_after_each_step_of_an_edit(scenario, tmp_path, edit):
    out, (name, *arguments) = shutil.copytree(scenario.appended, tmp_path / "out"), edit.split()
    with snapshots(out) as crashes:
        assert main([name, str(out), *arguments]) == 0
    ends = {2: tree(scenario.appended), 3: tree(out)}
    assert {manifest(crash)["dataset_version"] for crash in crashes} == ends.keys()
    for crash in crashes:
        assert repaired(crash) == ends[manifest(crash)["dataset_version"]]


@pytest.mark.parametrize(
    ("number", "landmark"),
    [(signal.SIGINT, LANDMARKS[0][0]), (signal.SIGTERM, ".shardmill-staging/*/tft")],
)
def test_an_interrupt_leaves_the_old_data_set_and_no_worker(scenario, tmp_path, number, landmark):
    out = scenario.start("overwrite", tmp_path / "out")
    process = started(scenario.arguments("overwrite", out), out, landmark)
    # Between the two halves, there may be no workers for a while.
    while len(workers := workers_of(process)) < 3 and process.poll() is None:
        time.sleep(0.001)
    assert 3 <= len(workers) <= 5  # the second half's process, and the workers of one half or both
    for member in (psutil.Process(process.pid), *workers):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not member.net_connections("inet")
    os.killpg(process.pid, number) if number == signal.SIGINT else process.send_signal(number)
    errors = process.communicate()[1]
    assert process.returncode == 128 + number
    assert "interrupted" in errors and "Traceback" not in errors
    check_gone(workers)
    assert shard_hashes(out) == shard_hashes(scenario.old)


def test_a_worker_that_dies_fails_the_run(scenario, tmp_path):
    process = started(scenario.arguments("first", tmp_path), tmp_path, ".shardmill-staging/*/tft")
    for worker in workers_of(process):
        with contextlib.suppress(psutil.NoSuchProcess):  # it may have ended with its parent
            worker.kill()
    assert "ended unexpectedly" in process.communicate()[1]
    assert process.returncode == 1 and not (tmp_path / "manifest.json").exists()


def test_a_disk_that_takes_no_more(scenario, tmp_path):
    out = scenario.start("overwrite", tmp_path / "out")
    done = command(
        *scenario.arguments("overwrite", out),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert "File too large. Make room" in done.stderr
    assert manifest(out) == manifest(scenario.old) and main(["verify", str(out)]) == 0
    scenario.job("overwrite", out).run()
    scenario.check_finished("overwrite", out)


def test_a_terminal_gets_a_bar_for_each_stage(scenario, tmp_path):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(
        [SHARDMILL, *scenario.arguments("first", tmp_path)],
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        env=environment,
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while more := os.read(screen, 1 << 16):
            shown += more
    os.close(screen)
    assert process.wait() == 0
    for stage in ("decode", "analyze", "write"):
        assert re.search(f"{stage} .*━.*MiB.*\\d:\\d\\d", shown.decode())
