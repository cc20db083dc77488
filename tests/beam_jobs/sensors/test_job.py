"""The sensors job as a whole: its options, its series, their splits, and appends."""

import csv
import io
import itertools
import json
from decimal import Decimal

import numpy as np
import pytest

import beam_jobs
from beam_jobs import JobError, Sensors, Summary, UsageError, cli, sensors
from tests.outputs import decoded, manifest, shard_hashes, stored
from transforms.sensors import stage

BASIC = {"sensor": "acc=x,y", "time_unit": "ms", "rate": 10, "window": 1, "hop": 0.5}
ALL_COLUMNS = "time=t,label=act,group=who,series=dev"


def rows(who="ann", dev="d", act="walk", count=40, start=0):
    """Rows at 10 Hz, in which x is the time in seconds. 40 rows give 7 windows."""
    times = range(start, start + 100 * count, 100)
    return [f"{t},{t / 1000},{np.sin(t):.4f},{act},{who},{dev}" for t in times]


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["t,x,y,act,who,dev", *itertools.chain(*parts), ""]))
    return path


def cut(source, columns=ALL_COLUMNS, **options):
    return decoded(Sensors, source, columns=columns, **BASIC | options)


def dry_run(source, columns=ALL_COLUMNS, **options):
    job = Sensors(input=source, output="/nowhere", dry_run=True, columns=columns, **BASIC | options)
    return job.run(quiet=True)


def series_in(records):
    return sorted({(r.get("group", b"").decode(), r["series"].decode()) for r in records})


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(sensors, "_SMALLEST_PIECE_BYTES", 300)
    monkeypatch.setattr(sensors, "unit_size", lambda total: 300)
    monkeypatch.setattr("transforms.io.units.unit_size", lambda total: 600)


# The real excerpt


def read_hhar(path):
    """Returns the sorted times, values and labels of a log. The first row of a time counts."""
    text, by_time = path.read_text(), {}
    for row in csv.DictReader(io.StringIO(text), delimiter="\t" if "\t" in text else ","):
        values = [float(row[axis]) for axis in "xyz"]
        by_time.setdefault(int(Decimal(row["Creation_Time"])), (values, row["gt"]))
    times = sorted(by_time)
    return times, np.array([by_time[t][0] for t in times]), [by_time[t][1] for t in times]


def stretches_of(times, labels):
    found = []
    for time, label in zip(times, labels):
        if found and found[-1][2] == label and time - found[-1][1] <= 250_000_000:
            found[-1][1] = time
        else:
            found.append([time, time, label])
    return [stretch for stretch in found if stretch[2] != "null"]


def test_hhar_equals_np_interp(real_data, tmp_path, capsys):
    folder = real_data / "sensors" / "hhar"
    arguments = (
        "--sensor acc=*accelerometer.csv:x,y,z gyro=*gyroscope.csv:x,y,z --columns "
        "time=Creation_Time label=gt group=User series=Device --time-unit ns --drop-labels null "
        "--rate 50 --window 2 --hop 1 --json"
    )
    assert (
        cli.main(["sensors", f"--input={folder}", f"--output={tmp_path}", *arguments.split()]) == 0
    )
    summary, described = json.loads(capsys.readouterr().out), manifest(tmp_path)

    logs = {
        "acc": read_hhar(folder / "Phones_accelerometer.csv"),
        "gyro": read_hhar(folder / "Phones_gyroscope.csv"),
    }
    expected = {}
    for acc, gyro in itertools.product(*(stretches_of(log[0], log[2]) for log in logs.values())):
        first, last = max(acc[0], gyro[0]), min(acc[1], gyro[1])
        if acc[2] == gyro[2]:
            expected |= dict.fromkeys(range(first, last - 1_980_000_000 + 1, 10**9), acc[2])
    records = {int(record["start_ns"][0]): record for record in stored(tmp_path, "train")}
    assert len(expected) > 10
    assert {t: described["classes"][r["label"][0]] for t, r in records.items()} == expected

    for name, (times, values, _) in logs.items():
        windows = np.array(
            [
                [np.interp(np.arange(100) * 2e7, np.array(times) - start, own) for own in values.T]
                for start in records
            ]
        ).transpose(0, 2, 1)
        low, high = windows.min(axis=(0, 1)), windows.max(axis=(0, 1))
        written = np.array([record[name].reshape(100, 3) for record in records.values()])
        unscaled = (written + 1) / 2 * (high - low) + low  # Each channel has its own scaling.
        np.testing.assert_allclose(unscaled, windows, rtol=0, atol=1e-5)

    num_rows = sum(len(path.read_text().strip().splitlines()) - 1 for path in folder.iterdir())
    skipped = sum(n for what, n in summary["notes"].items() if what.startswith("skipped"))
    assert summary["read"] == num_rows == summary["written"] + skipped
    assert summary["notes"]["rows that were out of order, and were sorted"] > 400
    [series] = summary["series"]
    assert (series["group"], series["series"], series["rows"]) == ("a", "nexus4_1", num_rows)
    assert series["rates"] == pytest.approx({"acc": 200, "gyro": 200}, rel=0.02)
    assert described["runs"][0]["series"] == [series]


# Options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensor": (), "rate": None}, "give --sensor and --rate"),
        ({"sensor": "acc"}, "is not NAME="),
        ({"sensor": ["a=x", "a=y"]}, "a is named twice"),
        ({"sensor": "label=x"}, "a label of its own"),
        ({"sensor": "a=0,1"}, "numbered from 1"),
        ({"columns": "time=t,user=who"}, "'user=who' is not one of"),
        ({"columns": "label=act"}, "either the column of the times"),
        ({"source_rate": 10}, "either the column of the times"),
        ({"columns": (), "time_unit": None, "source_rate": 2}, "Raise --max-gap"),
        ({"name_pattern": "{label}.csv"}, "both give the label"),
        ({"columns": "time=t", "drop_labels": "null"}, "--drop-labels needs labels"),
        ({"window": 1.05}, "whole number of steps"),
        ({"window": 1e8}, "over the limit"),
        ({"holdout": "test=0.2", "stratify": True}, "without groups"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Sensors(input="in", output="out", **BASIC | {"columns": ALL_COLUMNS} | options)


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_a_wrong_time_unit_is_named(tmp_path, unit):
    with pytest.raises(UsageError, match=r"a\.csv: --time-unit seems.*With --time-unit ms"):
        cut(write(tmp_path / "a.csv", rows()), time_unit=unit)


def test_days_that_are_read_as_seconds_are_refused(tmp_path):
    write(tmp_path / "a.csv", [f"{45_000 + n / 864_000:.9f},1,2,walk,ann,d" for n in range(40)])
    with pytest.raises(UsageError, match=r"a\.csv: by column t, .*count days"):
        dry_run(tmp_path, time_unit="s")


def test_rounded_times_missing_labels_and_similar_groups_get_warnings(tmp_path):
    write(tmp_path / "a.csv", rows("1"), rows("10", act="run"))
    assert not dry_run(tmp_path).warnings
    rounded = [f"{n // 10 * 1000},{n},{-n},NA,01,d" for n in range(40)]
    write(tmp_path / "b.csv", rounded)
    messages = {w["code"]: w["message"] for w in dry_run(tmp_path, max_gap=1.5).warnings}
    assert messages["coarse_times"].startswith("01/d: most rows")
    assert "classes: NA." in messages["missing_label"]
    assert "zeros: 01 and 1." in messages["similar_groups"]


def test_read_records_says_what_to_do_instead():
    with pytest.raises(UsageError, match="ReadDataset"):
        beam_jobs.ReadRecords("sensors", input="in", columns=ALL_COLUMNS, **BASIC)


# Series


def test_each_log_is_a_series_and_needs_neither_label_nor_group(tmp_path):
    write(tmp_path / "monday" / "a.csv", rows())
    write(tmp_path / "a.csv", rows())
    (tmp_path / "README.txt").write_text("Two logs.")
    records = cut(tmp_path, "time=t", sensor=["a=x", "b=y,x"]).splits["train"]
    assert series_in(records) == [("", "a"), ("", "monday/a")]
    assert records[1].keys() == {"a", "b", "series", "start_ns"}
    assert records[1]["start_ns"] == 500_000_000
    np.testing.assert_allclose(records[1]["b"][:, 1], 0.5 + np.arange(10) / 10, atol=1e-6)


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("{who}_{sensor}.csv", "*_{}.csv"),
        ("{who}/{sensor}.csv", "{}.csv"),
        ("{sensor}/{who}.csv", "{}/*.csv"),
    ],
)
def test_sensors_in_their_own_files_are_paired_by_their_paths(tmp_path, path, files):
    for who, sensor in itertools.product(["ann", "bob"], ["acc", "gyro"]):
        write(tmp_path / path.format(who=who, sensor=sensor), rows())
    given = [f"{name}={files.format(name)}:x" for name in ("acc", "gyro")]
    records = cut(tmp_path, "time=t", sensor=given).splits["train"]
    assert series_in(records) == [("", "ann"), ("", "bob")] and len(records) == 14


def test_sensors_that_never_meet_are_an_error(tmp_path):
    write(tmp_path / "acc_1001.csv", rows())
    write(tmp_path / "gyro_1002.csv", rows())
    with pytest.raises(JobError, match=r"No series has all.*\n  acc: 1001\n  gyro: 1002"):
        cut(tmp_path, "time=t", sensor=["acc=acc_*:x", "gyro=gyro_*:x"])
    with pytest.raises(UsageError, match="fits the FILES of both acc and gyro"):
        cut(tmp_path, "time=t", sensor=["acc=x", "gyro=gyro_*:x"])


def test_names_give_fields_and_keep_recordings_apart(tmp_path):
    for label, sensor in itertools.product(["sit", "walk"], ["acc", "gyro"]):
        write(tmp_path / f"{label}_1" / f"ann_left_{sensor}.csv", rows())
    result = cut(
        tmp_path,
        "time=t",
        sensor=["acc=*acc.csv:x", "gyro=*gyro.csv:y"],
        name_pattern="{label}_{series}/{group}_{side}_*.csv",
    )
    found = [
        [r[name] for name in ("label", "group", "series", "side")] for r in result.splits["train"]
    ]
    assert found == [[b"sit", b"ann", b"1", b"left"]] * 7 + [[b"walk", b"ann", b"1", b"left"]] * 7


def test_every_row_is_counted_once_although_two_sensors_share_it(tmp_path):
    pause = rows(act="null", count=5, start=4000), rows(act="", count=3, start=4500)
    write(
        tmp_path / "a.csv",
        rows(),
        *pause,
        rows(count=4, start=9000),
        ["1,2"],
        rows(who="", count=2),
    )
    summary = dry_run(tmp_path, sensor=["a=x", "b=y"], drop_labels="null,nul", max_bad_records=3)
    assert (summary.read, summary.written, summary.rejected) == (55, 40, 3)
    assert summary.notes == {"skipped, dropped by label": 8, "skipped, too short a stretch": 4}
    assert any("no row has the label nul." in notice for notice in summary.notices)
    assert "ann/d: a 10 Hz, b 10 Hz; 7 windows" in str(summary)


@pytest.mark.parametrize("slow", [range(5, 4000, 100), range(0, 4000, 100)])
def test_sensors_that_were_merged_into_one_log_have_their_own_rates(tmp_path, slow):
    fast = range(0, 4000, 20)
    lines = [
        f"{t},{'1,2' if t in fast else ','},{3 if t in slow else ''}\n"
        for t in sorted({*fast, *slow})
    ]
    (tmp_path / "log.csv").write_text("".join(["t,x,y,g\n", *lines]))
    [series] = dry_run(tmp_path, "time=t", sensor=["acc=x,y", "gyro=g"]).series
    assert series["rates"] == {"acc": 50, "gyro": 10}


def test_the_printed_summary_of_many_series_is_short():
    series = [{"series": str(n), "rates": {"acc": 50 + n}, "windows": 1} for n in range(5000)]
    lines = str(Summary("written", "sensors", "out", series=series)).splitlines()
    assert len(lines) < 25 and lines[-1].endswith("acc 70 to 5049 Hz")


def test_a_series_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "MAX_SERIES_BYTES", 1000)
    with pytest.raises(JobError, match=r"series ann/d has .* the limit is"):
        cut(write(tmp_path / "a.csv", rows(count=100)))


# Pieces


@pytest.mark.parametrize("has_times", [True, False])
def test_pieces_and_interleaving_change_no_window(tmp_path, request, has_times):
    each = [rows(who, dev, count=60) for who in ("ann", "bob") for dev in "pq"]
    options = {} if has_times else {"time_unit": None, "source_rate": 10}
    columns = ALL_COLUMNS if has_times else "label=act,group=who,series=dev"
    whole = cut(write(tmp_path / "a.csv", *each), columns, **options)
    request.getfixturevalue("small_pieces")
    mixed = cut(write(tmp_path / "a.csv", *zip(*each)), columns, **options)
    assert len(mixed.plan.sources) > 10 and whole.counts == {"train": 44}
    np.testing.assert_equal(mixed.splits, whole.splits)


def test_a_bad_row_keeps_its_step_and_names_its_line(tmp_path, small_pieces):
    lines = rows(count=100)
    for number in range(5, 100, 7):
        lines[number] = lines[number].replace(",", ",oops", 1)
    result = cut(write(tmp_path / "a.csv", lines), (), time_unit=None, source_rate=10)
    assert [r["position"] for r in result.ledger.rejects] == [f"line {n}" for n in range(7, 102, 7)]
    for record in result.splits["train"]:
        seconds = record["start_ns"] / 1e9 + np.arange(10) / 10
        np.testing.assert_allclose(record["acc"][:, 0], seconds, atol=1e-5)


def test_too_many_bad_rows_stop_the_run_at_the_first(tmp_path, small_pieces):
    write(tmp_path / "a.csv", rows(count=250), ["?"] * 2000, rows("bob"))
    with pytest.raises(JobError, match=r"(?s)^\S*a\.csv: line 252: .*At least \d+ bad records"):
        dry_run(tmp_path)
    write(tmp_path / "a.csv", rows(count=50), ["?"] * 2000)
    with pytest.raises(JobError, match="the header has 6 titles, and the rows below it have 1"):
        dry_run(tmp_path)


# Splits


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """A log with 12 people, each with two devices. A third of them run, and the others walk."""
    parts = [
        rows(f"p{n}", f"p{n}{dev}", "walk" if n % 3 else "run") for n in range(12) for dev in "ab"
    ]
    return write(tmp_path_factory.mktemp("people") / "log.csv", *parts)


@pytest.mark.parametrize("moved", ["group", "series"])
@pytest.mark.parametrize(
    "options",
    [
        {"holdout": "test=0.4"},
        {"folds": "groups"},
        {"folds": 3, "holdout": "test=0.3"},
        {"holdout": "test=0.5", "sample": 0.7},
    ],
)
def test_groups_or_else_series_move_whole(people, moved, options):
    columns = ALL_COLUMNS if moved == "group" else "time=t,series=dev"
    result = cut(people, columns, **options)
    names = [[record[moved] for record in records] for records in result.splits.values()]
    assert len(names) > 1
    if options.get("folds") == "groups":
        assert len(names) == (12 if moved == "group" else 24)
    for own in names:
        assert {own.count(name) for name in own} == {14 if moved == "group" else 7}
    assert (sum(result.counts.values()) < 24 * 7) == ("sample" in options)


def test_assign_names_groups_or_else_series(people):
    assert series_in(cut(people, assign="test=p3").splits["test"]) == [("p3", "p3a"), ("p3", "p3b")]
    assert series_in(cut(people, "time=t,series=dev", assign="test=p3a").splits["test"]) == [
        ("", "p3a")
    ]


def test_stratify_deals_whole_series_by_class(people):
    result = cut(people, "time=t,label=act,series=dev", holdout="test=0.25", folds=2, stratify=True)
    assert len(result.splits) == 3
    for split, records in result.splits.items():
        labels = [record["label"] for record in records]
        expected = (2, 4) if split == "test" else (3, 6)
        assert (labels.count(b"run") / 7, labels.count(b"walk") / 7) == expected


def test_a_dry_run_of_a_large_input_reads_the_start_of_each_sensor(
    tmp_path, monkeypatch, small_pieces
):
    monkeypatch.setattr("beam_jobs.launch.dry_run._WHOLE_INPUT_BYTES", 100)
    monkeypatch.setattr(stage, "_DRY_RUN_BYTES", 2000)
    for name in ("acc", "gyro"):
        write(tmp_path / f"{name}.csv", rows(count=200), rows("bob", count=200))
    summary = dry_run(tmp_path, sensor=["acc=acc.csv:x", "gyro=gyro.csv:y"], folds="groups")
    assert summary.read < 400
    assert summary.splits["train"]["num_records"] == pytest.approx(78, rel=0.3)


# Whole runs


def test_workers_change_no_byte_and_an_append_adds_only_new_time(tmp_path, small_pieces):
    write(tmp_path / "in" / "1.csv", *zip(rows(), rows("bob", act="run")), ["bad"])
    options = {"input": tmp_path / "in", "columns": ALL_COLUMNS, "folds": 2, "quiet": True, **BASIC}
    options |= {"max_bad_records": 1}
    for workers in (1, 3):
        beam_jobs.run("sensors", output=tmp_path / str(workers), workers=workers, **options)
    output = tmp_path / "1"
    assert shard_hashes(output) == shard_hashes(tmp_path / "3")
    [reject] = (output / manifest(output)["rejected"]["path"]).read_text().splitlines()
    assert json.loads(reject)["position"] == "line 82"
    (tmp_path / "in" / "1.csv").touch()  # The digests of its pieces show that it is the same file.
    assert beam_jobs.run("sensors", output=output, **options).status == "unchanged"

    write(tmp_path / "in" / "2.csv", rows("bob", act="run", start=3000))
    with pytest.raises(JobError, match="series bob/d is already in the data set"):
        beam_jobs.run("sensors", output=output, append=True, dry_run=True, **options)
    write(tmp_path / "in" / "2.csv", rows("cai", act="swim"))
    with pytest.raises(JobError, match=r"2\.csv: line 2: unknown class"):
        beam_jobs.run("sensors", output=output, append=True, dry_run=True, **options)

    write(tmp_path / "in" / "2.csv", rows("bob", act="run", start=4000), rows("cai"))
    summary = beam_jobs.run("sensors", output=output, append=True, **options)
    assert any("are continued: bob/d" in notice for notice in summary.notices)
    tested = [[r["group"][0] for r in stored(output, f"fold{k}/test")] for k in (0, 1)]
    assert [sorted(own) for own in tested] == [[b"ann"] * 7 + [b"cai"] * 7, [b"bob"] * 14]
