import json

from tests.shardmill.commands.data_sets import edited, write_nights


def test_a_data_set_is_like_itself(nights, run):
    assert run("diff", nights, nights, "--json")["same"]
    assert "No differences" in run("diff", nights, nights)
    assert "has no manifest.json" in run("diff", nights, nights / "absent", status=1)


def test_counts_are_compared_by_class_name(nights, tmp_path, run):
    other = write_nights(tmp_path / "other", ["train", "test"])
    found = run("diff", nights, other, "--json")
    assert found["splits"] == {
        "train": {"a": 24, "b": 6},
        "eval": {"a": 24, "b": None},
        "test": {"a": None, "b": 6},
    }
    assert found["label_counts"] == {"train": {"sit": {"a": 9, "b": 3}, "walk": {"a": 15, "b": 3}}}
    found = run("diff", other, edited(other, tmp_path / "b", classes=["walk", "sit"]), "--json")
    assert found["classes"] == {"sit": {"a": 0, "b": 1}, "walk": {"a": 1, "b": 0}}
    assert not found["same"] and not found["label_counts"]


def test_one_splits_feature_and_swapped_channels_are_found(nights, tmp_path, run):
    content = json.loads((nights / "manifest.json").read_text())
    content["splits"]["train"]["features"]["acc"]["shape"] = [9, 3]
    content["statistics"]["acc"]["per_channel"]["mean"].reverse()
    content["options"]["normalize"] = "zscore"
    text = run("diff", nights, edited(nights, tmp_path / "b", **content | {"job": "other"}))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "acc train shape [8, 3] [9, 3]" in lines and "normalize none zscore" in lines
    assert "per_channel.mean" in text and "Job: nights in A, other in B" in lines


def test_thousands_of_classes_stay_readable(nights, tmp_path, run):
    names = [f"class {n}" for n in range(4000)]
    a = edited(nights, tmp_path / "a", classes=names)
    b = edited(nights, tmp_path / "b", classes=[*names[:5], "new\x1b", *names[5:]])
    text = run("diff", a, b)
    assert "0 only in A, 1 only in B, 3,995 with another label" in text
    assert r"new\x1b" in text and len(text.splitlines()) < 30
    assert len(run("diff", a, b, "--json")["classes"]) == 3996
