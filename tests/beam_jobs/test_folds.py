"""`--folds`, `--stratify`, `--no-labels` and lists of labels."""

from collections import Counter

import numpy as np
import pytest

import shardmill
from beam_jobs import Audio, Feature, Har, Schema, UsageError, load_transform
from beam_jobs.cli import main
from schemas import folds
from tests import inputs
from tests.inputs import write_files, write_tar
from tests.outputs import decoded, manifest
from tests.words import Words
from transforms.decode import dealing


def clips(*names):
    return {name: inputs.clip(inputs.tone(200 + 9 * n, 0.1)) for n, name in enumerate(names)}


def by_split(found):
    """Returns the records of each split, with the parts of folds listed under their splits."""
    splits = {}
    for part, records in found.splits.items():
        for split in found.plan.schema.splits_of(part):
            splits.setdefault(split, []).extend(records)
    return splits


def values(found, name):
    return {s: sorted(r[name].decode() for r in own) for s, own in by_split(found).items()}


def words(sizes):
    return {f"{c}/{n}.txt": f"{c}{n}" for c, size in sizes.items() for n in range(size)}


@pytest.mark.parametrize("packed", [False, True])
def test_groups_are_dealt_in_their_natural_order(tmp_path, packed):
    files = {f"cat/s{group}_{take}.txt": "w" for group in (1, 2, 3, 10, 11) for take in "ab"}
    files["test/cat/s4_a.txt"] = "w"
    source = write_tar(tmp_path / "in.tgz", files) if packed else write_files(tmp_path, files)

    def groups(**options):
        found = decoded(Words, source, name_pattern="{group}_*.txt", **options)
        return {split: set(own) for split, own in values(found, "group").items()}, found

    two, found = groups(folds=2)
    even, odd = {"s1", "s3", "s11"}, {"s2", "s10"}
    assert two == {
        "fold0/test": even,
        "fold0/train": odd,
        "fold1/test": odd,
        "fold1/train": even,
        "test": {"s4"},
    }
    assert "fold0: s1, s3, s11; fold1: s2, s10" in found.plan.deal_notices[-1]
    each, _ = groups(folds="groups", assign="dev=s2")
    assert [each[f"fold{k}/test"] for k in range(4)] == [{"s1"}, {"s3"}, {"s10"}, {"s11"}]
    assert each["fold3/train"] == {"s1", "s3", "s10"} and "fold4/test" not in each


def test_groups_within_a_file_are_found_by_decoding(tmp_path):
    class Users(Words):
        def schema(self):
            return Schema.of([Feature("user", "string")], group_feature="user")

        def records(self, source):
            return ({"user": line} for _, line in source.lines())

    source = write_files(tmp_path, {"log.txt": "bob\nann\nbob\ncy\n"})
    users = values(decoded(Users, source, folds="groups"), "user")
    assert [users[f"fold{k}/test"] for k in range(3)] == [["ann"], ["bob", "bob"], ["cy"]]


def test_records_are_dealt_evenly_and_alike_in_an_archive(tmp_path):
    files = words({"cat": 9, "dog": 4})
    loose = values(decoded(Words, write_files(tmp_path / "in", files), folds=5), "word")
    assert sorted(len(loose[f"fold{k}/test"]) for k in range(5)) == [2, 2, 3, 3, 3]
    for k in range(5):
        assert sorted(loose[f"fold{k}/test"] + loose[f"fold{k}/train"]) == sorted(files.values())
    assert loose == values(decoded(Words, write_tar(tmp_path / "in.tgz", files), folds=5), "word")


def test_a_large_input_is_placed_by_a_hash_and_cannot_be_stratified(tmp_path, monkeypatch):
    monkeypatch.setattr(dealing, "MAX_DEALT_RECORDS", 50)
    source = write_files(tmp_path, words({"cat": 300}))
    found = decoded(Words, source, folds=3)
    assert "follow from chance" in found.plan.deal_notices[-1]
    assert sum(found.counts.values()) == 300 and all(70 < n < 130 for n in found.counts.values())
    with pytest.raises(UsageError, match="--stratify is for up to 50 records"):
        decoded(Words, source, folds=3, stratify=True)


def test_stratify_keeps_each_class_s_share(tmp_path):
    source = write_files(tmp_path, words({"cat": 50, "dog": 10}))

    def counts(**options):
        labels = values(decoded(Words, source, stratify=True, **options), "word")
        return {split: dict(Counter(word[:3] for word in own)) for split, own in labels.items()}

    assert counts(holdout="test=0.2,dev=0.1") == {
        "train": {"cat": 35, "dog": 7},
        "test": {"cat": 10, "dog": 2},
        "dev": {"cat": 5, "dog": 1},
    }
    both = counts(holdout="eval=0.2", folds=4)
    assert both["eval"] == {"cat": 10, "dog": 2}
    assert all(
        (both[f"fold{k}/test"]["cat"], both[f"fold{k}/test"]["dog"]) == (10, 2) for k in range(4)
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_class_s_share_is_only_rounded(seed):
    sizes = [16, 6, 4, *np.random.default_rng(seed).integers(3, 30, 5)]
    cards = [
        folds.Card(f"{c}/{n}", f"{c}/{n}", (str(c),))
        for c, size in enumerate(sizes)
        for n in range(size)
    ]
    dealt = folds.deal_records(cards, 0, {"test": 0.25}).split_of_record
    held = Counter(int(name[0]) for name, split in dealt.items() if split)
    assert all(size // 4 <= held[c] <= -(-size // 4) for c, size in enumerate(sizes))
    assert abs(held.total() - sum(sizes) / 4) <= 0.5


def test_a_fold_of_only_bad_files_gets_a_warning(tmp_path):
    source = write_files(tmp_path / "in", {"cat/a.txt": "w", "dog/b.txt": "x", "cat/c.txt": "bad"})
    options = {"name_pattern": "{group}.txt", "folds": "groups", "max_bad_records": 1}
    warnings = Words(input=source, output=tmp_path / "o", dry_run=True, **options).run().warnings
    [message] = [warning["message"] for warning in warnings if warning["code"] == "empty_fold"]
    assert message.startswith("fold2/test: ")


def test_a_class_folder_that_becomes_a_split_gets_a_warning(tmp_path):
    def warnings(*folders):
        source = write_files(tmp_path / folders[0], clips(*(f"{name}/1.wav" for name in folders)))
        return [(w.code, w.count) for w in decoded(Audio, source, no_labels=True).plan.warnings]

    assert warnings("dog", "train_horn", "test_tone") == [("split_from_folder", 2)]
    assert warnings("train", "dev-clean", "test-other") == []


def test_a_class_of_one_record_stays_in_training():
    cards = [folds.Card(name, name, (name,)) for name in "abcd"]
    assert set(folds.deal_records(cards, 0, {"test": 0.5}).split_of_record.values()) == {""}


def test_the_windows_of_a_clip_stay_in_one_fold(tmp_path):
    files = {f"a/{n}.wav": inputs.clip(inputs.tone(200 + n, 0.3)) for n in range(4)}
    found = decoded(Audio, write_files(tmp_path, files), duration=0.1, windows=True, folds=4)
    ids = values(found, "id")
    assert all(
        len(ids[f"fold{k}/test"]) == 3 == ids[f"fold{k}/test"].count(ids[f"fold{k}/test"][0])
        for k in range(4)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "neither a number from 2 to 100"),
        ({"folds": 4}, "only 3 training records"),
        ({"folds": "groups"}, "needs groups"),
        ({"folds": 4, "name_pattern": "{group}.txt"}, "have 3 groups"),
        ({"folds": 2, "name_pattern": "{group}.txt", "stratify": True}, "without groups"),
        ({"stratify": True}, "neither is given"),
        ({"stratify": True, "folds": 2, "no_labels": True}, "needs labels"),
        ({"no_labels": True, "metadata": "t.csv", "columns": "label=a"}, "only one of"),
    ],
)
def test_options_that_cannot_be_met_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        decoded(Words, write_files(tmp_path, words({"cat": 3})), **options)


def test_an_append_keeps_the_groups_folds_and_adds_none():
    first = folds.deal_groups("bcd", 2, None)
    assert folds.deal_groups("ab", 2, first).groups_by_fold() == [["b", "d"], ["a", "c"]]
    with pytest.raises(UsageError, match="'a' is new, and an append cannot add a fold"):
        folds.deal_groups("ab", "groups", folds.deal_groups("bc", "groups", None))


def test_folds_are_stored_once_and_can_be_appended_to(tmp_path):
    def run(groups):
        files = clips(*(f"{c}/{g}_1.wav" for g in groups for c in "xy"))
        new = {name: data for name, data in files.items() if not (tmp_path / "in" / name).exists()}
        write_files(tmp_path / "in", new)
        options = {"name_pattern": "{group}_*", "folds": 3, "duration": 0.1, "append": True}
        return Audio(input=tmp_path / "in", output=tmp_path / "out", **options).run(quiet=True)

    def groups(split):
        return sorted(e["group"].decode() for e in shardmill.iter_examples(tmp_path / "out", split))

    first = run("bcd")
    assert first.warnings == []
    assert any("the statistics cover the 6 records of fold0/train" in n for n in first.notices)
    assert run("bcda").written == 2
    assert (groups("fold0/test"), groups("fold0/train")) == (list("aabb"), list("ccdd"))
    assert sum(s.num_records for s in shardmill.read_manifest(tmp_path / "out").shards) == 8
    assert main(["verify", str(tmp_path / "out")]) == 0


def test_no_labels(tmp_path):
    source = write_files(tmp_path / "in", clips("test/1.wav", "19/198/2.wav", "3.wav"))
    summary = Audio(input=source, output=tmp_path / "out", no_labels=True, duration=0.1).run()
    assert summary.warnings == [] and not any("classes" in text for text in summary.notices)
    assert (manifest(tmp_path / "out")["classes"], summary.written) == (None, 3)
    [example] = shardmill.iter_examples(tmp_path / "out", "test")
    assert set(example) == {"stft", "id", "num_frames"}
    served = load_transform(tmp_path / "out")((source / "test/1.wav").read_bytes())
    np.testing.assert_allclose(served["stft"][0], example["stft"], atol=1e-6)


def test_har_lines_need_no_label_without_labels(tmp_path):
    line = inputs.har_values(0, label=2)
    files = {"a.csv": inputs.csv_line(line[:-6]), "b.csv": inputs.csv_line(line)}
    records = decoded(Har, write_files(tmp_path, files), no_labels=True).splits["train"]
    assert len(records) == 2 and "label" not in records[0]


def test_classes_from_folders_get_a_notice(tmp_path):
    job = {"input": write_files(tmp_path, clips("19/1.wav", "26/2.wav")), "output": tmp_path / "o"}
    notices = Audio(**job, dry_run=True, duration=0.1).run(quiet=True).notices
    assert any("classes are the names of folders: 19, 26. " in text for text in notices)


def test_lists_of_labels(tmp_path):
    table = 'fname,tags\na,"dog,rain"\nb,dog\nc,"rain,dog"\nd,\n'
    source = write_files(
        tmp_path / "in", clips("a.wav", "b.wav", "c.wav", "d.wav") | {"t.csv": table}
    )
    options = {"metadata": source / "t.csv", "columns": "file=fname,labels=tags", "duration": 0.1}
    out = tmp_path / "out"
    Audio(input=source, output=out, strict=True, **options).run(quiet=True)
    assert manifest(out)["classes"] == ["dog", "rain"]
    assert manifest(out)["splits"]["train"]["label_counts"] == {"0": 3, "1": 2}
    hot = {
        e["id"]: e["labels"].tolist() for e in shardmill.iter_examples(out, "train", one_hot=True)
    }
    assert hot == {b"a.wav": [1, 1], b"b.wav": [1, 0], b"c.wav": [1, 1], b"d.wav": [0, 0]}
    assert len(shardmill.source(out, "train", classes=["rain"])) == 2
    assert "stft" in load_transform(out)((source / "a.wav").read_bytes())
    assert main(["report", str(out)]) == 0 and "rain" in (out / "report.html").read_text()

    listed = decoded(Audio, source, classes=["dog"], **options)
    assert listed.counts == {"train": 2} and "'rain' is not among dog" in listed.rejects[0]
