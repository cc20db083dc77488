"""Each preset on a made-up copy of its download, and the ways to override and to copy a preset."""

import dataclasses
import json
import pickle
import tomllib
from collections import Counter
from importlib import resources

import numpy as np
import pytest

from beam_jobs.cli.job_command import job_command
from beam_jobs.presets import PRESETS
from beam_jobs.sensors import Sensors
from beam_jobs.summary import Summary
from schemas.errors import JobError, UsageError
from tests.beam_jobs.sensors import downloads
from tests.outputs import decoded


def windows_of(result):
    return [record for records in result.splits.values() for record in records]


def text(value):
    return value.decode() if isinstance(value, bytes) else str(value)


def counts(result, *names):
    return Counter(" ".join(text(record[name]) for name in names) for record in windows_of(result))


def assert_values(records, channels, rate, steps, start_ns=0):
    """Checks every step against the line that the files were written from."""
    assert records
    for record in records:
        assert record.keys() - {"label", "group", "series", "start_ns"} == channels.keys()
        seconds = (int(record["start_ns"]) - start_ns) / 1e9 + np.arange(steps) / rate
        for name, numbers in channels.items():
            np.testing.assert_allclose(record[name], downloads.signal(seconds, numbers), atol=1e-5)


def three_from(**firsts):
    return {name: range(first, first + 3) for name, first in firsts.items()}


def test_hhar_joins_by_time_within_a_user_and_a_device(tmp_path):
    downloads.hhar(tmp_path)
    result = decoded(Sensors, tmp_path, preset="hhar")
    assert counts(result, "group", "series", "label") == {
        f"{series} {label}": count
        for series in ("a nexus4_1", "a gear_1", "b nexus4_1")
        for label, count in (("stand", 3), ("walk", 2))
    }
    assert_values(windows_of(result), three_from(acc=1, gyro=4), 50, 100, downloads.HHAR_START)
    assert min(int(w["start_ns"]) for w in windows_of(result)) == downloads.HHAR_START + 3 * 10**6
    assert not result.rejects

    alone = decoded(Sensors, tmp_path, preset="hhar", sensor="acc=Phones_accelerometer.csv:x,y,z")
    assert counts(alone, "series") == {"nexus4_1": 10, "samsungold_1": 5}


def test_wisdm_reads_past_the_flaws_of_its_file(tmp_path):
    downloads.wisdm(tmp_path)
    result = decoded(Sensors, tmp_path, preset="wisdm")
    assert counts(result, "group", "label") == {"33 Jogging": 2, "33 Walking": 1, "11 Walking": 1}
    assert_values(windows_of(result), three_from(acc=1), 20, 200, downloads.WISDM_START)
    assert (result.ledger.num_read, result.rejects) == ((32 + 11) * 20 + 3, [])


def test_wisdm2019_keeps_the_clocks_of_phone_and_watch_apart(tmp_path):
    downloads.wisdm2019(tmp_path)
    result = decoded(Sensors, tmp_path, preset="wisdm2019")
    expected = {
        f"{subject} {device} {label}": 1
        for subject in (1600, 1601)
        for device in ("phone", "watch")
        for label in ("walking", "jogging", "folding")
    }
    del expected["1601 phone jogging"]  # The accelerometer lacks it.
    assert counts(result, "group", "series", "label") == expected
    for device, start in downloads.WISDM2019_STARTS.items():
        own = [record for record in windows_of(result) if text(record["series"]) == device]
        assert_values(own, three_from(acc=1, gyro=4), 20, 200, start)


def test_pamap2_bridges_short_dropouts_and_leaves_out_the_optional_folder(tmp_path):
    downloads.pamap2(tmp_path)
    result = decoded(Sensors, tmp_path, preset="pamap2")
    assert counts(result, "group", "label") == {
        "101 lying": 2,
        "101 rope_jumping": 1,
        "102 lying": 2,
    }
    channels = {
        f"{unit}_{sensor}": range(temperature + offset, temperature + offset + 3)
        for unit, temperature in (("hand", 4), ("chest", 21), ("ankle", 38))
        for sensor, offset in (("acc", 1), ("gyro", 7), ("mag", 10))
    }
    assert_values(windows_of(result), channels, 100, 512)

    sensor = ["heart_rate=Protocol/subject*.dat:3", "acc=Protocol/subject*.dat:5,6,7"]
    with_heart = decoded(Sensors, tmp_path, preset="pamap2", sensor=sensor)
    assert counts(with_heart, "label") == {"lying": 4, "rope_jumping": 2}
    assert_values(windows_of(with_heart), {"heart_rate": [3], "acc": [5, 6, 7]}, 100, 512)


def test_mhealth_counts_rows_for_times(tmp_path):
    downloads.mhealth(tmp_path)
    result = decoded(Sensors, tmp_path, preset="mhealth")
    assert counts(result, "group", "label", "start_ns") == {
        f"{subject} {window}": 1
        for subject in (1, 10)
        for window in ("standing 1000000000", "standing 2000000000", "jumping 5200000000")
    }
    channels = three_from(chest_acc=1, ankle_acc=6, ankle_gyro=9, ankle_mag=12)
    channels |= three_from(arm_acc=15, arm_gyro=18, arm_mag=21) | {"ecg": [4, 5]}
    assert_values(windows_of(result), channels, 50, 100)


@pytest.mark.parametrize("dropped", ["1", "standing"])
def test_a_label_is_dropped_by_its_code_or_by_its_name(tmp_path, dropped):
    downloads.mhealth(tmp_path)
    result = decoded(Sensors, tmp_path, preset="mhealth", drop_labels=["0", dropped])
    assert counts(result, "label") == {"jumping": 2}


def test_motionsense_takes_label_trial_and_subject_from_the_path(tmp_path):
    downloads.motionsense(tmp_path)
    result = decoded(Sensors, tmp_path, preset="motionsense")
    assert counts(result, "group", "label", "series") == {
        f"{subject} {trial}": 2
        for subject in (1, 24)
        for trial in ("downstairs 1", "downstairs 11", "walking 7")
    }
    channels = three_from(attitude=1, gravity=4, gyro=7, user_acc=10)
    assert_values(windows_of(result), channels, 50, 100)


def test_uci_har_keeps_its_splits_and_chains_the_windows_that_overlap(tmp_path):
    downloads.uci_har(tmp_path)
    result = decoded(Sensors, tmp_path, preset="uci-har")
    names = ("group", "label", "series", "start_ns")
    assert {
        split: [" ".join(text(record[name]) for name in names) for record in records]
        for split, records in result.splits.items()
    } == {
        "train": [
            "1 STANDING train-1 0",
            "1 STANDING train-1 1280000000",
            "1 STANDING train-1 2560000000",
            "1 SITTING train-4 0",
            "3 SITTING train-5 0",
            "3 WALKING train-6 0",
        ],
        "test": ["2 LAYING test-1 0", "2 LAYING test-1 1280000000"],
    }
    channels = three_from(body_acc=-4, body_gyro=-1, total_acc=2)
    for split, windows in downloads.UCI_WINDOWS.items():
        for record, (*_, first) in zip(result.splits[split], windows, strict=True):
            assert_values([record | {"start_ns": first * 20_000_000}], channels, 50, 128)


def test_uci_har_moves_whole_subjects(tmp_path):
    downloads.uci_har(tmp_path)
    result = decoded(Sensors, tmp_path, preset="uci-har", assign="eval=3", drop_labels="WALKING")
    assert result.counts == {"train": 4, "eval": 1, "test": 2}

    result = decoded(Sensors, tmp_path, preset="uci-har", folds="groups")
    tested = {
        split: {text(record["group"]) for record in result.splits[part]}
        for part, splits in result.plan.schema.parts.items()
        for split in splits
        if split.endswith("/test")
    }
    assert tested == {"fold0/test": {"1"}, "fold1/test": {"3"}}


def test_uci_har_names_the_file_that_is_damaged(tmp_path):
    path = downloads.uci_har(tmp_path) / "test/Inertial Signals/body_gyro_y_test.txt"
    first, second = path.read_text().splitlines()
    downloads.write(path, [first, second[:-16]])
    [reject] = decoded(Sensors, tmp_path, preset="uci-har").rejects
    assert "body_gyro_y_test.txt: line 2: wrong number of values: 127 in place of 128" in reject

    downloads.write(path, [second])
    with pytest.raises(JobError, match=r"body_gyro_y_test.txt has 1 line, and .*y_test.txt has 2"):
        decoded(Sensors, tmp_path, preset="uci-har")
    path.unlink()
    with pytest.raises(JobError, match=r"body_gyro_y_test.txt: missing"):
        decoded(Sensors, tmp_path, preset="uci-har")


def job_of(**options):
    return Sensors(input="/in", output="/out", **options)


@pytest.mark.parametrize(
    ("preset", "given", "expected"),
    [
        ("pamap2", {"drop_labels": ()}, {"drop_labels": (), "rate": 100}),
        ("wisdm", {"columns": "group=7"}, {"columns": ("time=3", "label=2", "group=7")}),
        ("wisdm", {"columns": "group="}, {"columns": ("time=3", "label=2")}),
        ("wisdm", {"source_rate": 20}, {"columns": ("label=2", "group=1"), "time_unit": None}),
        ("wisdm", {"name_pattern": "{group}.txt"}, {"columns": ("time=3", "label=2")}),
        ("mhealth", {"columns": "time=25"}, {"source_rate": None}),
        ("mhealth", {"columns": "group=25"}, {"name_pattern": None}),
        ("motionsense", {"columns": "series=s"}, {"name_pattern": "{label:w}_*/sub_{group:d}.csv"}),
    ],
)
def test_given_options_override_the_preset(preset, given, expected):
    job = job_of(preset=preset, **given)
    assert {name: getattr(job, name) for name in expected} == expected
    assert dataclasses.replace(job) == job == pickle.loads(pickle.dumps(job))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "../hhar"}, "is not one of hhar, wisdm"),
        ({"preset": "uci-har", "window": 2}, "already cut into windows"),
        ({"preset": "uci-har", "columns": "label=1"}, "--columns is for logs"),
        ({"preset": "hhar", "columns": "tiem="}, "'tiem=' is not one of"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        job_of(**options)


@pytest.fixture
def command(monkeypatch, capsys):
    """Returns a function that gives a command's job and its output, and runs nothing."""
    jobs = []

    def run(job, beam_args):
        jobs.append(job)
        return Summary("dry_run", job.name, job.output)

    def command(*arguments):
        assert job_command(Sensors, [str(argument) for argument in arguments]) == 0
        return jobs.pop(), capsys.readouterr().out

    monkeypatch.setattr(Sensors, "run", run)
    return command


def test_flags_override_a_config_file_which_overrides_its_preset(tmp_path, command):
    config = tmp_path / "own.toml"
    config.write_text('preset = "hhar"\nrate = 25\nwindow = 4\ncolumns = ["group=Model"]\n')
    paths = ("--input", "/in", "--output", "/out")
    job, _ = command(*paths, "--config", config, "--window", 8, "--columns", "series=")
    assert (job.rate, job.window, job.hop) == (25, 8, 1)
    assert job.columns == ("time=Creation_Time", "label=gt", "group=Model")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_dry_run_prints_a_config_file_with_the_same_options(tmp_path, command, preset):
    flags = ["--preset", preset, "--input", '/in "é"', "--output", "/out", "--dry-run"]
    flags += ["--drop-labels", "", "--label-names", "1=one", "--shard-size", "1MB"]
    job, printed = command(*flags)
    (tmp_path / "copy.toml").write_text(printed, encoding="utf-8")
    copy, _ = command("--config", tmp_path / "copy.toml")
    assert copy == dataclasses.replace(job, preset=None, dry_run=False)
    assert copy.recorded_options() == job.recorded_options()
    assert printed.startswith("# ") and "# Dry run" in printed
    assert tomllib.loads(json.loads(command(*flags, "--json")[1])["config"]) == tomllib.loads(
        printed
    )


def test_every_file_is_a_preset():
    names = {file.name for file in resources.files("beam_jobs.presets").iterdir()}
    assert {name for name in names if name.endswith(".toml")} == {f"{p}.toml" for p in PRESETS}
