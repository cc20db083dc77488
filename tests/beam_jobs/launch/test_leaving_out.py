"""What was removed stays out of later runs. Most tests look at dry runs, which need no pipeline."""

import shutil

import apache_beam as beam
import numpy as np
import pytest

import shardmill
from beam_jobs import Audio, Feature, Har, JobError, Schema, Sensors, Sentinel2, UsageError
from beam_jobs.cli import main
from beam_jobs.output import removed_list
from beam_jobs.output.folder import OutputFolder, commit_edit, editing
from beam_jobs.ptransforms import WriteDataset
from schemas.errors import BadRecord
from tests.inputs import clip, tone, write_files, write_scene, write_tar
from tests.words import NamedWords, Words, words
from transforms.decode.decoder import Batch
from transforms.decode.loop import DecodeLoop
from transforms.decode.removed import FILES_LEFT_OUT, Removed, key
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.staging.folder import Staging

SKIPPED = "skipped, removed before"
FIRST = {"train/cat/1.txt": "a\nb\n", "train/dog/2.txt": "c\n"}
SECOND = {"train/cat/3.txt": "d\ne\n", "train/dog/twin.txt": "c\n"}


def list_as_removed(out, **what):
    """Adds to the list and leaves the records, so that only the later run is tested."""
    folder = OutputFolder(str(out))
    with editing(folder) as (manifest, lease):
        removed = removed_list.extended(manifest, **what)
        entry, staged = removed_list.stage(removed, Staging(folder.staging))
        contents = manifest.current["contents"] | {"removed": entry}
        content = manifest.current | {"contents": contents}
        commit_edit(folder, content, staged, manifest, lease, "remove")


@pytest.fixture(scope="module")
def two_nights(tmp_path_factory):
    root = tmp_path_factory.mktemp("nights")
    write_files(root / "first", FIRST)
    write_tar(root / "second.tar", SECOND, "w")
    for source in ("first", "second.tar"):
        NamedWords(input=root / source, output=root / "out", append=True).run()
    return root


@pytest.fixture
def out(two_nights, tmp_path):
    return shutil.copytree(two_nights / "out", tmp_path / "out")


def test_ids_and_groups_stay_out_until_force(out, tmp_path):
    def run(**options):
        return NamedWords(input=tmp_path / "in", output=out, **options).run()

    list_as_removed(out, ids=["b"], groups=["group4"])  # c and h are in group4
    write_files(tmp_path / "in", {"train/cat/9.txt": "b\nf\nh\n"})
    summary = run(append=True)
    assert (summary.read, summary.written, summary.notes[SKIPPED]) == (3, 1, 2)
    write_files(tmp_path / "in", FIRST)
    summary = run(overwrite=True)
    assert summary.notes[SKIPPED] == 4 and "come back" not in str(summary.notices)
    assert words(out) == ["a", "f"]
    assert run().status == "unchanged"
    assert run(overwrite=True, seed=1, dry_run=True).written == 2
    with pytest.raises(UsageError, match=r"by their id \(word\)"):
        Words(input=tmp_path / "in", output=out, overwrite=True, seed=1).run()
    assert "those records come back" in str(run(force=True).notices)
    assert words(out) == ["a", "b", "b", "c", "f", "h"]
    assert not list(out.glob("removed-*"))


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("run", [0, 1])
def test_a_removed_runs_files_stay_out_under_other_names(out, tmp_path, packs, run):
    """2.txt and twin.txt have the same content, and only the one of the removed run stays out."""
    list_as_removed(out, runs=[run])
    both = FIRST | SECOND
    renamed = {name.replace("1.", "x.").replace("3.", "y."): text for name, text in both.items()}
    source = tmp_path / ("all.tar" if packs else "in")
    write_tar(source, renamed, "w") if packs else write_files(source, renamed)
    summary = NamedWords(input=source, output=out, overwrite=True, dry_run=True).run()
    assert (summary.read, summary.notes[FILES_LEFT_OUT]) == (3, 2)


def test_an_append_of_only_removed_files_adds_nothing_and_remembers_them(out, tmp_path):
    def run(**options):
        return NamedWords(input=tmp_path / "in", output=out, **options).run()

    list_as_removed(out, runs=[1])
    write_files(tmp_path / "in", {"train/cat/renamed.txt": "d\ne\n"})
    with pytest.raises(JobError, match="all of the input was removed"):
        run(overwrite=True)
    summary = run(append=True)
    assert (summary.status, summary.notes) == ("unchanged", {FILES_LEFT_OUT: 1})
    assert run(append=True).notes == {}
    assert len(shardmill.read_manifest(out).runs) == 2


def test_a_rebuild_does_not_warn_of_dropping_a_removed_runs_files(out, two_nights):
    def notices():
        job = NamedWords(input=two_nights / "first", output=out, overwrite=True, dry_run=True)
        return " ".join(job.run().notices)

    assert "drops the records of 1 file" in notices()
    assert main(["remove", str(out), "--run", "2"]) == 0
    assert "drops" not in notices()


def test_a_removed_run_that_is_restored_no_longer_stays_out(out, two_nights):
    def rebuilt():
        both = [two_nights / "first", two_nights / "second.tar"]
        return NamedWords(input=both, output=out, overwrite=True, seed=1, dry_run=True).run().read

    NamedWords(input=two_nights / "second.tar", output=out, append=True, keep_versions=5).run()
    assert main(["remove", str(out), "--run", "2"]) == 0
    removal = shardmill.read_manifest(out).version
    assert rebuilt() == 3
    for version, count in ((removal - 1, 6), (removal, 3), (1, 3)):
        assert main(["restore", str(out), str(version)]) == 0
        assert rebuilt() == count
    assert main(["verify", str(out)]) == 0


def test_a_removed_runs_file_may_be_corrected_in_its_place(out, tmp_path):
    def append(text):
        write_files(tmp_path / "in", {"train/cat/today.txt": text})
        return NamedWords(input=tmp_path / "in", output=out, append=True).run()

    append("wrong\n")
    assert main(["remove", str(out), "--run", "3"]) == 0
    assert append("wrong\n").status == "unchanged"
    append("right\n")
    assert words(out) == ["a", "b", "c", "c", "d", "e", "right"]
    with pytest.raises(JobError, match=r"today\.txt.*changed"):
        append("later\n")


def test_a_removed_group_gets_no_fold(out, two_nights):
    list_as_removed(out, groups=["group3"])  # that of b
    options = {"overwrite": True, "folds": "groups", "dry_run": True}
    summary = NamedWords(input=two_nights / "first", output=out, **options).run()
    assert {name: split["num_records"] for name, split in summary.splits.items()} == {
        f"fold{fold}/{side}": 1 for fold in (0, 1) for side in ("train", "test")
    }


def test_a_damaged_list_stops_a_rebuild(out, two_nights):
    list_as_removed(out, ids=["a"])
    [path] = out.glob("removed-*")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(JobError, match="is missing or damaged"):
        NamedWords(input=two_nights / "first", output=out, overwrite=True).run()


def test_write_dataset_leaves_removed_records_out_of_its_statistics(out):
    list_as_removed(out, ids=["7"])
    schema = Schema.of([Feature("id", "int64"), Feature("x", shape=(1,))])
    with beam.Pipeline() as pipeline:
        records = beam.Create([("train", {"id": n, "x": [float(n)]}) for n in (1, 3, 7)])
        _ = pipeline | records | WriteDataset(out, schema, overwrite=True)
    manifest = shardmill.read_manifest(out)
    assert manifest["statistics"]["x"]["mean"] == 2
    assert manifest["counts"] == {"read": 3, "written": 2, "skipped": 1, "rejected": 0}
    assert removed_list.read(manifest).has_any(key("id", 7))


def test_an_input_record_is_counted_once_whatever_becomes_of_its_parts():
    source, ledger = Source("a", "a", 0), Ledger()

    def decode(sources, schema, ledger):
        ledger.read(3)
        origins = [Origin(source, number) for number in (0, 0, 1, 1, 2)]
        ids = ["gone", "gone", "gone", "kept", "gone"]
        yield Batch("train", origins, {"id": ids, "x": [np.nan, 1, 2, 3, 4]})
        ledger.reject(origins[-1], BadRecord("cut short"))

    schema = Schema.of([Feature("id", "string"), Feature("x")])
    loop = DecodeLoop(schema, ledger, removed=Removed.of([key("id"), key("id", "gone")]))
    assert [batch.columns["x"].tolist() for batch in loop.run(decode, [source])] == [[3]]
    loop.finish([source])
    assert (ledger.skipped, ledger.rejected) == ({"removed before": 1}, {"cut short": 1})


def test_a_removed_clip_stays_out_when_its_path_changes(tmp_path):
    clips = {f"yes/{hertz}.wav": clip(tone(hertz, 0.2)) for hertz in (300, 400)}
    write_files(tmp_path / "in", clips)
    options = {"output": tmp_path / "out", "duration": 0.2}
    Audio(input=tmp_path / "in", **options).run()
    list_as_removed(tmp_path / "out", ids=["yes/300.wav"])
    write_tar(tmp_path / "all.tar", {f"clips/{name}": data for name, data in clips.items()})
    summary = Audio(input=tmp_path / "all.tar", overwrite=True, dry_run=True, **options).run()
    assert (summary.written, summary.notes[FILES_LEFT_OUT]) == (1, 1)


@pytest.mark.parametrize("job_class", [Audio, Har])
def test_files_that_share_an_id_get_a_notice_whose_advice_works(tmp_path, job_class):
    name, content = (
        ("dog/1.wav", clip(tone(300, 0.2))) if job_class is Audio else ("train/1.csv", "1\n")
    )
    write_files(tmp_path, {f"in/{night}/{name}": content for night in "ab"})
    nights = [tmp_path / "in/a", tmp_path / "in/b"]
    [notice] = job_class(input=nights, output=tmp_path / "out").plan().notices
    assert f"{nights[0] / name} and {nights[1] / name} are both {name}" in notice
    assert not job_class(input=tmp_path / "in", output=tmp_path / "out").plan().notices


def test_the_rows_of_removed_series_and_groups_count_as_skipped(tmp_path):
    lengths = {"ann_walk": 10, "ann_sit": 20, "bob_walk": 40, "eve_walk": 80}
    logs = {f"{name}.csv": "x\n" + "1\n2\n" * (count // 2) for name, count in lengths.items()}
    write_files(tmp_path / "in", logs)
    options = {"input": tmp_path / "in", "output": tmp_path / "out", "sensor": ["acc=x"]}
    options |= {"name_pattern": "{group}_{series}.csv", "source_rate": 10, "rate": 10, "window": 1}
    Sensors(**options).run()
    list_as_removed(tmp_path / "out", ids=["ann/walk"], groups=["bob"])
    summary = Sensors(overwrite=True, seed=1, dry_run=True, **options).run()
    assert (summary.read, summary.written, summary.notes[SKIPPED]) == (150, 100, 50)
    assert [(own["group"], own["windows"]) for own in summary.series] == [("ann", 2), ("eve", 8)]


def test_a_removed_series_stays_out_when_its_path_changes(tmp_path):
    logs = {
        f"{name}.csv": "".join(f"{step},{step * factor}\n" for step in range(0, 2000, 100))
        for name, factor in (("n1/gone", 1), ("n1/twin", 2), ("n1/kept", 2), ("n2/new", 3))
    }
    write_files(tmp_path, logs)
    options = {"sensor": "a=2", "columns": "time=1", "time_unit": "ms", "rate": 10, "window": 1}
    options |= {"output": tmp_path / "out"}
    Sensors(input=tmp_path / "n1", **options).run()
    assert main(["remove", str(tmp_path / "out"), "--id", "gone", "twin"]) == 0
    options |= {"sensor": "both=2,1", "dry_run": True}
    summary = Sensors(input=[tmp_path / "n1", tmp_path / "n2"], overwrite=True, **options).run()
    names = {series["series"] for series in summary.series}
    # The twin's log equals that of a series which stays, so it is not recognized under a new name.
    assert names == {"n1/twin", "n1/kept", "n2/new"}
    assert summary.notes[SKIPPED] == 20


def test_the_location_of_a_removed_run_stays_out_of_a_rebuild(tmp_path):
    def run(source="in", **options):
        return Sentinel2(input=tmp_path / source, output=tmp_path / "out", **options).run()

    for number in range(2):
        write_scene(tmp_path / f"in/site{number}/20200102", number, 48, 500000 + 9000 * number)
        run(append=True)
    list_as_removed(tmp_path / "out", ids=["site0/3"], runs=[1])
    write_scene(tmp_path / "in/site1/20200101", 5, 48, 509000)
    (tmp_path / "in").rename(tmp_path / "moved")
    summary = run("moved", overwrite=True, dry_run=True)
    assert (summary.read, summary.written, summary.notes[SKIPPED]) == (4, 3, 1)
