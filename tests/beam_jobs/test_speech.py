"""Whole clips, split folders such as dev-clean, and clips beyond full scale."""

import dataclasses
import json

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf

import beam_jobs
import shardmill
from beam_jobs.audio import Audio
from beam_jobs.file_job import Feature, FileJob
from beam_jobs.har import Har
from beam_jobs.launch.preparing import prepare
from schemas import limits
from schemas.dataset import Schema
from schemas.errors import UsageError
from shardmill.commands import head
from shardmill.commands.report import page
from shardmill.format.upgrades import checksum_of
from tests.outputs import decoded, manifest
from transforms.audio.representations import Stft
from transforms.io import source_splits
from transforms.io.ledger import Ledger
from transforms.io.sources import Source

LENGTHS = {"a.wav": 100, "b.wav": 3000, "c.wav": 40_000}
FRAMES = {"a.wav": 1, "b.wav": 10, "c.wav": 155}


def noise(count):
    return np.random.default_rng(count).integers(-9000, 9000, count) / np.float32(1 << 15)


def write_clip(path, count=1000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, (noise(count) * (1 << 15)).astype(np.int16), 16000)


def write_clips(folder):
    for name, count in LENGTHS.items():
        write_clip(folder / "dog" / name, count)
    return folder


def file_name(record):
    return bytes(record["id"]).decode().rpartition("/")[2]


@pytest.mark.parametrize("representation", ["stft", "mel", "waveform"])
def test_whole_clips_keep_their_lengths_and_are_served_alike(tmp_path, representation):
    options = {"duration": "full", "representation": representation}
    result = decoded(Audio, write_clips(tmp_path / "in"), **options)
    records = result.splits["train"]
    expected = LENGTHS if representation == "waveform" else FRAMES
    assert {file_name(r): len(r[representation]) for r in records} == expected
    assert {file_name(r): r["num_frames"] for r in records} == expected
    job = Audio(input="in", output="out", **options)
    assert not job.check_decoded(result.ledger.seen)

    clips = tf.ragged.constant([noise(LENGTHS[file_name(r)]) for r in records], tf.float32)
    served = job.front_end(result.plan.schema, "train").decode(clips)
    for row, record in enumerate(records):
        np.testing.assert_allclose(served[representation][row], record[representation], atol=0.05)
        assert served["num_frames"][row] == record["num_frames"]


def test_a_long_clip_has_no_seams_between_the_blocks_of_its_spectrogram():
    stft, waveform = Stft(400, 160, 512, "db"), noise(400_000).astype(np.float32)
    np.testing.assert_array_equal(stft.of_whole_clip(waveform), stft(waveform[None])[0])


def test_a_clip_over_the_record_limit_is_a_bad_record(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD", 1 << 20)
    write_clip(write_clips(tmp_path / "in") / "dog/long.wav", 320_000)
    result = decoded(Audio, tmp_path / "in", duration="full")
    assert result.counts == {"train": 3}
    [reject] = result.rejects
    assert "long.wav" in reject and "20 s of sound is over the limit of 1 MiB" in reject


def test_whole_clips_are_batched_by_their_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("beam_jobs.audio.BATCH_BYTES", 10_000)
    job = Audio(input=write_clips(tmp_path / "in"), output="/nowhere", duration="full")
    plan = job.plan()
    assert [len(b.origins) for b in job.decode(plan.sources, plan.schema, Ledger())] == [2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"duration": "full", "windows": True}, "does not go with --duration full"),
        ({"duration": "whole"}, "nor the word full"),
        ({"duration": -1}, "below the minimum"),
    ],
)
def test_a_duration_that_cannot_work_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Audio(input="in", output="out", **options)


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("stft", {}, 1e-3),
        ("mel", {"dtype": "float16", "normalize": "zscore", "per_channel": True}, 1e-2),
        ("waveform", {"normalize": "zscore"}, 1e-4),
    ],
)
def test_whole_clips_are_read_shown_and_served(tmp_path, capsys, name, options, tolerance):
    clips, out = write_clips(tmp_path / "in"), tmp_path / "out"
    Audio(input=clips, output=out, duration="full", representation=name, **options).run()
    lengths = LENGTHS if name == "waveform" else FRAMES
    stored = {file_name(r): r[name] for r in shardmill.iter_examples(out, "train")}
    assert {key: len(values) for key, values in stored.items()} == lengths
    flat = np.concatenate(list(stored.values()))
    if options:
        assert (flat.mean(), flat.std()) == pytest.approx((0, 1), abs=0.01)
    else:
        assert (flat.min(), flat.max()) == pytest.approx((-1, 1), abs=1e-5)

    [ragged] = shardmill.load(out, "train", batch_size=3)
    for row, clip_id in enumerate(ragged["id"].numpy()):
        expected = stored[file_name({"id": clip_id})]
        np.testing.assert_allclose(ragged[name][row], expected, atol=1e-6)
    [dense] = shardmill.load(out, "train", batch_size=3, max_frames=120)
    rows = [{key: values[row].numpy() for key, values in dense.items()} for row in range(3)]
    indexed = shardmill.source(out, "train", max_frames=120)
    for record in [*rows, *(indexed[row] for row in range(3))]:
        expected = stored[file_name(record)][:120]
        assert record["num_frames"] == len(expected) and len(record[name]) == 120
        np.testing.assert_allclose(record[name][: len(expected)], expected, atol=1e-6)
        assert not record[name][len(expected) :].any()

    assert not head.main([str(out)])
    assert name in capsys.readouterr().out
    assert not page.main([str(out), "--output", str(tmp_path / "report.html")])
    assert f"{name}: time across" in (tmp_path / "report.html").read_text()

    waveforms = [noise(count).astype(np.float32) for count in LENGTHS.values()]
    files = [(clips / "dog" / key).read_bytes() for key in LENGTHS]
    for served in (beam_jobs.load_transform(out)(files), beam_jobs.serving_module(out)(waveforms)):
        for row, key in enumerate(LENGTHS):
            np.testing.assert_allclose(served[name][row], stored[key], atol=tolerance)
    inputs = keras.Input((120, flat.shape[1]), name=name)
    model = keras.Model(inputs, keras.layers.Identity()(inputs))
    beam_jobs.export(model, out, tmp_path / "model", max_frames=120)
    exported = tf.saved_model.load(str(tmp_path / "model")).serve(waveforms[2][None])
    np.testing.assert_allclose(exported[0], stored["c.wav"][:120], atol=tolerance)


@pytest.mark.parametrize(
    ("path", "given", "options", "split", "label"),
    [
        ("in/train-clean-100/dog/a.wav", "in", {}, "train-clean-100", "dog"),
        ("in/Test_Other/dog/more/a.wav", "in", {}, "test_other", "dog"),
        ("dev-clean/dog/a.wav", "dev-clean", {}, "dev-clean", "dog"),
        ("test-data/dog/a.wav", "test-data", {}, "train", "dog"),
        ("train_audio/dog/a.wav", "train_audio", {}, "train", "dog"),
        ("in/test-tube/a.wav", "in", {}, "train", "test-tube"),
        ("in/dev-clean/train_horn/a.wav", "in", {}, "dev-clean", "train_horn"),
        ("in/test/train_horn/more/a.wav", "in", {}, "test", "train_horn"),
        ("in/test-tube/more/a.wav", "in", {"classes": "test-tube"}, "train", 0),
        ("test-data/train/dog/a.wav", "test-data", {}, "train", "dog"),
        ("test-data/a.wav", "test-data", {}, "train", "test-data"),
        ("test-data/dog/a.wav", "test-data/dog", {}, "train", "dog"),
        ("in/testing2/dog/a.wav", "in", {}, "train", "dog"),
        ("in/dev-clean/a.wav", "in", {"no_labels": True}, "dev-clean", None),
        ("test-data/a.wav", "test-data", {"no_labels": True}, "train", None),
        ("in/dev-x/dog.wav", "in", {"name_pattern": "{label}.wav"}, "dev-x", "dog"),
        ("in/dev-x/dev-x.wav", "in", {"name_pattern": "{label}.wav"}, "train", "dev-x"),
    ],
)
def test_a_suffixed_folder_is_a_split_unless_it_is_a_class_or_lies_outside(
    tmp_path, path, given, options, split, label
):
    write_clip(tmp_path / path)
    [(found, [record])] = decoded(Audio, tmp_path / given, **options).splits.items()
    expected = label.encode() if isinstance(label, str) else label
    assert (found, record.get("label")) == (split, expected)


def test_the_folder_that_given_files_share_is_no_suffixed_split(tmp_path):
    files = [tmp_path / "test-data" / name / "a.wav" for name in ("dog", "cat")]
    for path in files:
        write_clip(path)
    assert decoded(Audio, files).counts == {"train": 2}


def test_each_of_several_input_folders_may_be_a_suffixed_split(tmp_path):
    folders = [tmp_path / "train_a", tmp_path / "test_b"]
    for folder in folders:
        write_clip(folder / "dog/a.wav")
    assert decoded(Audio, folders).counts == {"train_a": 1, "test_b": 1}


class Steps(FileJob):
    name = "steps"

    def schema(self):
        return Schema.of([Feature("x", shape=(None, 16))])

    def records(self, source):
        yield {"x": np.ones((source.size, 16))}


def write_lines(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{number + 1},2,1\n")
    return folder


HAR = {"steps": 1, "step_size": 2, "classes": "sit"}


@pytest.mark.parametrize(("job", "options"), [(Steps, {}), (Har, HAR)])
def test_other_jobs_have_suffixed_splits_too(tmp_path, job, options):
    folder = write_lines(tmp_path / "in", "train_a/1.csv", "test-b/more/2.csv")
    assert decoded(job, folder, **options).counts == {"train_a": 1, "test-b": 1}


def test_a_schema_that_does_not_state_the_rule_has_the_old_one():
    schema = Schema.of([Feature("x")], labels_are_names=True)
    entry = {key: value for key, value in schema.to_json().items() if key != "suffixed_splits"}
    source = Source("dev-clean/dog/a.tif", "a.tif", 1, root="in")
    new, old = Schema.from_json(schema.to_json()), Schema.from_json(entry)
    assert source_splits.split_and_class(source, new, "patch") == ("dev-clean", "dog")
    assert source_splits.split_and_class(source, old, "patch") == ("train", "dog")


def test_an_earlier_data_set_keeps_its_rule_until_it_is_rebuilt(tmp_path):
    folder, out = write_lines(tmp_path / "in", "train/1.csv"), tmp_path / "out"
    job = Har(input=folder, output=out, **HAR)
    job.run()
    content = manifest(out)
    del content["schema"]["suffixed_splits"]
    content["checksum"] = checksum_of(content)
    (out / "manifest.json").write_text(json.dumps(content))

    def decision(**options):
        return prepare(dataclasses.replace(job, **options), print).decision

    write_lines(folder, "train/2.csv", "dev-clean/3.csv")
    appended, rebuilt = decision(append=True), decision(overwrite=True)
    assert [source.name for source in appended.sources] == ["train/2.csv"]
    assert not appended.schema.suffixed_splits
    assert len(rebuilt.sources) == 3 and rebuilt.schema.suffixed_splits
    (folder / "train/2.csv").unlink()
    assert decision().action == "keep"


def test_a_float_clip_far_beyond_full_scale_gets_a_warning(tmp_path):
    (tmp_path / "dog").mkdir()
    for name, peak in {"hot.wav": 1.5, "loud.wav": 32767}.items():
        soundfile.write(tmp_path / "dog" / name, np.linspace(0, -peak, 1000), 16000, "FLOAT")
    [warning] = decoded(Audio, tmp_path).ledger.findings.warnings()
    assert (warning.code, warning.count) == ("beyond_full_scale", 1)
    assert "loud.wav" in warning.message and "peaks at 32,767" in warning.message


def test_a_real_librispeech_utterance_comes_out_whole_with_its_transcript(real_data):
    folder = real_data / "audio/librispeech"
    result = decoded(
        Audio,
        folder,
        duration="full",
        representation="waveform",
        no_labels=True,
        metadata=f"{folder}/*/*/*/*.trans.txt",
        columns=["file=1", "text=2-"],
    )
    assert result.counts == {"dev-clean": 1}
    [record], [clip] = result.splits["dev-clean"], folder.rglob("*.flac")
    np.testing.assert_array_equal(record["waveform"][:, 0], soundfile.read(clip, dtype="int16")[0])
    lines = next(folder.rglob("*.trans.txt")).read_text().splitlines()
    assert record["text"].decode() == dict(line.split(" ", 1) for line in lines)[clip.stem]
    assert "label" not in record
