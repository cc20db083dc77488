import shutil

from beam_jobs import Audio
from tests import inputs
from tests.outputs import shards
from tests.shardmill.commands.pages import Page


def test_info_on_a_data_set(videos, run):
    summary = run("info", videos, "--json")
    assert summary["splits"]["train/all"]["num_records"] == 101
    assert summary["splits"]["train/all"]["label_counts"] == {
        "0": 21,
        "1": 20,
        "2": 20,
        "3": 20,
        "4": 20,
    }
    assert summary["statistics"]["rgb"]["min"] == -1.9921875
    assert summary["splits"]["train/all"]["num_bytes"] == sum(
        p.stat().st_size for p in shards(videos, "train/all")
    )
    lines = [line.split() for line in run("info", videos).splitlines()]
    assert ["train/all", "101", "11"] in [line[:3] for line in lines]
    assert ["rgb", "-1.99219", "2.00781"] in [line[:3] for line in lines]


def test_info_and_head_on_real_bare_files(real_data, run):
    summary = run("info", real_data / "yt8m/video/*.tfrecord", "--json")
    assert (summary["num_files"], summary["num_records"], summary["record_type"]) == (
        2,
        589,
        "Example",
    )
    assert summary["features"]["mean_rgb"]["length"] == [1024, 1024]
    video = real_data / "yt8m/frames/train0000.tfrecord"
    assert run("info", video, "--json")["feature_lists"]["rgb"]["steps"] == [170, 170]
    assert "170 to 170" not in run("info", video)
    [record] = run("head", video, "--json")
    assert record["context"] == {"id": ["SjJ3"], "labels": [11]}
    assert len(record["feature_lists"]["audio"]) == 170
    assert "'SjJ3'" in run("head", video) and "170 steps" in run("head", video)


def test_head_shows_anything_safely(tmp_path, run, videos):
    records = [inputs.example({"text": b"\x1b[2J", "x": [1.5, float("nan")]}), b"\xff raw"]
    path = inputs.write_records(tmp_path / "odd", records, "ZLIB")
    assert "\x1b" not in run("head", path)
    assert run("head", path, "--json") == [
        {"text": [{"base64": "G1sySg=="}], "x": [1.5, "nan"]},
        {"data": {"base64": "/yByYXc="}},
    ]
    assert len(run("head", videos, "-n", 4, "--split", "validate/all", "--json")) == 4
    assert "Its splits: train/all" in run("head", videos, "--split", "nope", status=2)
    assert "no data set" in run("head", tmp_path / "absent", status=1)


def test_verify_names_every_fault(copied, run):
    assert run("verify", copied, "--json") == {
        "ok": True,
        "num_files": 48,
        "num_records": 318,
        "faults": [],
    }
    missing, cut, flipped, swapped, other, *_ = shards(copied, "train/all")
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-30])
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    shutil.copy(shards(copied, "validate/all")[0], swapped)
    shutil.copy(other, copied / "train" / "old-00000-of-00001.tfrecord.gz")
    (copied / "transform_fn" / "saved_model.pb").write_bytes(b"")
    (copied / "notes.txt").write_text("a user's file is no fault")
    faults = "\n".join(run("verify", copied, "--json", status=1)["faults"])
    assert f"{missing}: missing" in faults
    assert (
        "the GZIP stream is cut short" in faults
        and f"{cut}: {cut.stat().st_size:,} bytes" in faults
    )
    assert f"{cut}: only 8 of its 9 records can be found" in faults
    assert f"{flipped}: its SHA-256" in faults
    assert f"{swapped}: 1 records, and the manifest says 9" in faults
    assert "old-00000-of-00001.tfrecord.gz: a stray shard" in faults
    assert "saved_model.pb: 0 bytes" in faults
    assert other.name not in faults and "notes" not in faults


def test_verify_on_bare_files_goes_on_past_a_bad_record(tmp_path, run):
    path = inputs.write_records(tmp_path / "a.tfrecord", [b"aaaa", b"bbbb", b"cccc"])
    assert "OK" in run("verify", tmp_path)
    path.write_bytes(path.read_bytes().replace(b"aaaa", b"aaab").replace(b"cccc", b"cccd"))
    assert run("verify", path, "--json", status=1)["faults"] == [
        f"{path}: record {number} at offset {20 * number}: the data's checksum is wrong"
        for number in (0, 2)
    ]


def test_the_report_is_self_contained_and_names_stay_text(tmp_path, run):
    name = '<img src=x onerror="alert(1)">'
    files = {
        f"{s}/{c}/<script>{n}.wav": inputs.clip(inputs.tone(300 + n))
        for s in ("train", "eval")
        for c in (name, "a&b")
        for n in range(2)
    }
    inputs.write_files(tmp_path / "in", files | {"train/a&b/<b>broken.wav": b"no sound"})
    Audio(input=tmp_path / "in", output=tmp_path / "out", max_bad_records=1).run(quiet=True)
    assert run("report", tmp_path / "out").strip() == str(tmp_path / "out" / "report.html")
    page = Page(tmp_path / "out" / "report.html")
    assert name in page.text and "<b>broken.wav" in page.text and "unreadable clip" in page.text
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert len(sources) == 6 and all(
        source.startswith("data:image/png;base64,") for source in sources
    )
    assert [tag for tag, _ in page.tags].count("polyline") == 3  # two histograms and the means
