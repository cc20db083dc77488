import json
import os
import shutil
import time
from typing import ClassVar

import numpy as np
import pytest

from beam_jobs import DataWarning, JobError, Schema, Yt8m, option
from beam_jobs.cli import main
from beam_jobs.output import compacting, removal
from shardmill.format.versions import without_rollback_advice
from tests import inputs
from tests.inputs import example, write_files, write_records, write_tar
from tests.outputs import manifest, run_stage_here, tree
from tests.words import Words, words
from transforms.shuffle import repeats


def codes(summary):
    return sorted({warning["code"] for warning in summary.warnings})


def night(seed, count=40):
    return np.random.default_rng(seed).normal(np.arange(8), 1, (count, 8)).astype(np.float32)


def write_night(path, values, label=None):
    records = (
        example({"id": f"{path.stem}-{n}".encode(), "labels": [label or n % 4], "mean_rgb": row})
        for n, row in enumerate(values)
    )
    return write_records(path, records)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_night(folder / "in" / "train0.tfrecord", night(0))
    write_night(folder / "in" / "test0.tfrecord", night(1, 8))
    assert Yt8m(input=folder / "in", output=folder / "out", strict=True).run().warnings == []
    return folder


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first / "out", tmp_path / "out")


def check_warns_and_strict_refuses(arguments, out, expected, capsys):
    def run(*flags, status):
        capsys.readouterr()
        assert main([*map(str, arguments), f"--output={out}", "--json", *flags]) == status
        printed = capsys.readouterr()
        warnings = json.loads(printed.out)["warnings"]
        assert sorted({warning["code"] for warning in warnings}) == expected
        assert printed.err.splitlines()[-1].startswith(f"warning: {warnings[-1]['code']}: ")
        return warnings

    def published():
        return {name: data for name, data in tree(out).items() if not name.startswith(".")}

    before = published()
    run("--dry-run", status=0)
    run("--strict", "--allow", "other", status=1)
    assert published() == before
    warnings = run("--strict", "--allow", *expected, status=0)
    assert sorted({warning["code"] for warning in manifest(out)["warnings"]}) == expected
    assert main(["report", str(out)]) == main(["verify", str(out)]) == 0
    page = (out / "report.html").read_text()
    assert all(code in page for code in expected)
    return warnings


def test_a_flat_folder_of_clips(tmp_path, capsys):
    clips = {f"{n}.wav": inputs.clip(inputs.tone(200 * n)) for n in (1, 2)}
    arguments = ["audio", "--input", write_files(tmp_path / "recordings", clips)]
    [found] = check_warns_and_strict_refuses(arguments, tmp_path / "out", ["one_class"], capsys)
    assert "every label is 'recordings'" in found["message"]
    assert main([*map(str, arguments), f"--output={tmp_path / 'out'}", "--strict"]) == 1


def test_a_night_of_zeros(out, tmp_path, capsys):
    dead = write_night(tmp_path / "train1.tfrecord", 0 * night(2, 12), label=7)
    arguments = ["yt8m", "--append", "--input", dead]
    found, _ = check_warns_and_strict_refuses(arguments, out, ["constant", "drift"], capsys)
    assert "label 7 has 100%, had 0%" in found["message"] and found["count"] == 2
    healthy = write_night(tmp_path / "train2.tfrecord", night(3, 4))
    assert Yt8m(input=healthy, output=out, append=True, strict=True).run().warnings == []
    assert manifest(out)["warnings"][0]["message"].startswith("run 2: ")


def test_a_file_that_is_delivered_again_under_a_new_name(first, out, tmp_path, capsys):
    again = shutil.copy(first / "in" / "train0.tfrecord", tmp_path / "test9.tfrecord")
    arguments = ["yt8m", "--append", "--input", again]
    found = check_warns_and_strict_refuses(arguments, out, ["duplicates", "leak"], capsys)
    assert [warning["count"] for warning in found] == [1, 40, 1, 40]
    assert "train0.tfrecord" in found[0]["message"] and "test9.tfrecord" in found[0]["message"]


def test_each_run_has_its_own_statistics_and_a_rollback_undoes_one(first, out, tmp_path):
    before, files = manifest(out), tree(out)
    own = np.concatenate([night(0), night(1, 8)]).astype(float)
    assert before["runs"][0]["statistics"]["mean_rgb"]["std"] == pytest.approx(own.std())
    source = write_night(tmp_path / "new" / "validate1.tfrecord", 3 + night(2, 9), label=2)
    write_records(tmp_path / "new" / "train1.tfrecord", [b"\xff"])
    job = {"input": source.parent, "output": out, "append": True, "max_bad_records": 1}
    with pytest.raises(JobError, match="drift is above --max-drift 1.5: mean_rgb"):
        Yt8m(**job, max_drift=1.5).run()
    summary = Yt8m(**job, max_drift=99).run()
    after = manifest(out)
    run = after["runs"][1]
    assert after["statistics"] == before["statistics"] and run["drift"] == summary.drift
    assert (run["counts"]["written"], run["label_counts"]) == (9, {"2": 9})
    assert run["statistics"]["mean_rgb"]["mean"] == pytest.approx(3 + night(2, 9).mean())

    write_records(tmp_path / "new" / "train2.tfrecord", [b"\xfe"])
    Yt8m(**job).run()
    moved = source.parent.rename(tmp_path / "gone")
    for expected in (after, before):
        assert main(["rollback", str(out)]) == main(["verify", str(out)]) == 0
        ignored = dict.fromkeys(["run_id", "checksum", "dataset_version", "history"])
        assert manifest(out) | ignored == expected | ignored
    assert tree(out).keys() == files.keys() and main(["rollback", str(out)]) == 2
    assert Yt8m(**job | {"input": moved, "max_bad_records": 2}).run().written == 9


def test_drift_advises_a_rollback_only_while_that_would_undo_the_run(out, tmp_path):
    def advises_rollback(folder):
        [found] = (found for found in manifest(folder)["warnings"] if found["code"] == "drift")
        assert "--force rebuilds the data set with new statistics." in found["message"]
        return "rollback" in found["message"]

    shifted = write_night(tmp_path / "train1.tfrecord", 3 + night(2))
    Yt8m(input=shifted, output=out, append=True).run()
    assert advises_rollback(out)

    edits = {
        "compacted": (False, None),
        "run removed": (False, removal.Request(runs=[2])),
        "earlier run removed": (False, removal.Request(runs=[1])),
        "one record removed": (True, removal.Request(ids=["train1-0"])),
    }
    for name, (is_possible, request) in edits.items():
        edited = shutil.copytree(out, tmp_path / name)
        if request:
            removal.remove(str(edited), request, run_stage_here)
        else:
            compacting.compact(str(edited), run_stage_here)
        assert advises_rollback(edited) == is_possible, name
        assert ("`shardmill rollback`" in json.dumps(manifest(edited))) == is_possible, name
        assert (main(["rollback", str(edited)]) == 0) == is_possible, name

    Yt8m(input=write_night(tmp_path / "train2.tfrecord", night(3)), output=out, append=True).run()
    assert not advises_rollback(out)
    assert main(["rollback", str(out)]) == 0 and advises_rollback(out)


def test_the_advice_is_also_found_in_the_words_of_the_last_release():
    found = {"message": "Check what made them. `shardmill rollback` undoes an append."}
    assert without_rollback_advice([found]) == [{"message": "Check what made them."}]


def test_transform_from_measures_its_own_records(first, tmp_path):
    source = write_night(tmp_path / "test1.tfrecord", 2 * night(2))
    options = {"transform_from": first / "out", "normalize": "zscore"}
    summary = Yt8m(input=source, output=tmp_path / "out", **options).run()
    [run] = manifest(tmp_path / "out")["runs"]
    assert codes(summary) == ["drift"] and summary.drift["labels"] == 0
    assert run["statistics"]["mean_rgb"]["std"] == pytest.approx(2 * night(2).std())


class Named(Words):
    def schema(self):
        features = list(super().schema().features("train").values())
        return Schema.of(features, labels_are_names=True, group_feature="word")

    def records(self, source):
        yield from super().records(source)
        if "odd" in source.name:
            yield DataWarning("odd_name", "its name is odd. Rename it.", 2)


@pytest.mark.parametrize(
    ("files", "code", "count", "message"),
    [
        ({"test/c/1.txt": "z"}, "class_missing", 1, "'c': in an evaluation split and not in train"),
        ({"train/A/1.txt": "z"}, "class_missing", 1, "'A' and 'a': classes whose names differ"),
        ({"train/\xe9/1.txt": "y", "train/e\u0301/1.txt": "z"}, "class_missing", 1, "Unicode form"),
        ({"train/b/2.txt": "p"}, "duplicates", 1, "train/a/1.txt, "),
        ({"test/a/1.txt": "z\nq"}, "leak", 1, "q (test, train): the same group"),
        (
            {"train/a/odd.txt": "y", "train/b/odd.txt": "z"},
            "odd_name",
            4,
            "odd.txt: its name is odd",
        ),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_each_warning(tmp_path, monkeypatch, files, code, count, message, packed):
    monkeypatch.setattr(repeats, "_TASK_RECORDS", 2)
    files = files | {"train/a/1.txt": "p", "train/b/1.txt": "q"}
    source = (
        write_tar(tmp_path / "in.tgz", files) if packed else write_files(tmp_path / "in", files)
    )
    [found] = Named(input=source, output=tmp_path / "out", dry_run=True).run().warnings
    assert (found["code"], found["count"]) == (code, count) and message in found["message"]


def test_short_videos_no_training_split_and_a_constant(tmp_path, real_data):
    def warned(source, **options):
        return codes(Yt8m(input=source, output=tmp_path / "out", dry_run=True, **options).run())

    assert warned(real_data / "audioset/bal_train") == ["identical_views"]
    assert warned(real_data / "audioset/bal_train", views="all") == []
    assert warned(real_data / "audioset/eval", views="all") == ["no_training_split"]
    assert warned(write_night(tmp_path / "train0.tfrecord", 0 * night(0))) == ["constant"]
    assert warned(write_night(tmp_path / "a.tfrecord", night(0)), split="fit", analyze="fit") == []


def test_min_age_leaves_young_files_for_the_next_run(tmp_path):
    source = write_files(tmp_path / "in", {"cat/1.txt": "a", "dog/2.txt": "b"})
    job = Words(input=source, output=tmp_path / "out", append=True, min_age="10m")
    assert job.run().notes == {"files younger than --min-age": 2}
    assert not (tmp_path / "out").exists()
    for name, expected in (("cat/1.txt", ["a"]), ("dog/2.txt", ["a", "b"])):
        os.utime(source / name, (time.time() - 700,) * 2)
        job.run()
        assert words(tmp_path / "out") == expected
    os.utime(source / "cat/1.txt")
    for rebuild in ("overwrite", "force"):
        again = Words(input=source, output=tmp_path / "out", min_age="10m", **{rebuild: True})
        assert again.run().status == "unchanged"


def test_training_records_without_labels_are_drift(out, tmp_path):
    def warned(name):
        records = (example({"id": b"%d" % n, "mean_rgb": row}) for n, row in enumerate(night(3)))
        source = write_records(tmp_path / name, records)
        return codes(Yt8m(input=source, output=out, append=True, dry_run=True).run())

    assert warned("train1.tfrecord") == ["drift"] and warned("test1.tfrecord") == []


def test_a_job_may_have_taken_a_later_options_name(tmp_path):
    class Early(Words):
        strict: str = option("very", "an option of its own")
        allow: ClassVar = {"a": "b"}

        def min_age(self):
            return "c"

        def records(self, source):
            yield {"word": self.strict + self.allow["a"] + self.min_age(), "folder": "cat"}

    summary = Early(
        input=write_files(tmp_path / "in", {"1.txt": "a"}), output=tmp_path / "out"
    ).run()
    assert codes(summary) == ["one_class"] and words(tmp_path / "out") == ["verybc"]
