import json
import shutil

import numpy as np
import pytest
import soundfile
import soxr
import tensorflow as tf

import shardmill
from beam_jobs import Audio, JobError, UsageError, load_transform
from shardmill.commands.report.page import page
from shardmill.format.manifest import read_manifest
from tests import inputs
from tests.inputs import clip, tone, write_files
from tests.outputs import by_id, decoded, manifest, stored
from tests.training import accuracy_after_training


def test_the_real_clips(real_data, tmp_path):
    clips = real_data / "audio/clips"
    Audio(input=clips, output=tmp_path, compression="none").run()
    content = manifest(tmp_path)
    assert (content["classes"], content["splits"]["train"]["label_counts"]) == (
        ["fake", "real"],
        {"0": 6, "1": 5},
    )
    assert content["splits"]["train"]["features"]["stft"]["shape"] == [124, 257]
    expected = {}
    for path in clips.glob("*/*.wav"):
        sound, rate = soundfile.read(path, dtype="float32")
        expected[f"{path.parent.name}/{path.name}"] = np.abs(
            tf.signal.stft(soxr.resample(sound, rate, 16000)[:32000], 512, 256)
        )
    records = by_id(tmp_path, "train")
    scaled = np.array(
        [tf.io.parse_tensor(records[name]["stft"][0], tf.float32) for name in expected]
    )
    assert (scaled.min(), scaled.max()) == (-1, 1)
    low, high = content["statistics"]["stft"]["min"], content["statistics"]["stft"]["max"]
    magnitudes = 10 ** (((scaled + 1) / 2 * (high - low) + low) / 20)
    np.testing.assert_allclose(magnitudes, list(expected.values()), rtol=1e-4, atol=1e-4)
    served = load_transform(tmp_path)((clips / next(iter(expected))).read_bytes())
    np.testing.assert_array_equal(served["stft"], scaled[:1])


def test_the_real_wav_encodings(real_data):
    result = decoded(Audio, real_data / "audio/wav-formats")
    assert result.counts == {"train": 15}
    assert [reject.split("5S-")[1][:21] for reject in result.rejects] == [
        f"{n}bit.wav: unreadable" for n in (36, 45, 53)
    ]


@pytest.mark.parametrize(
    ("length", "step", "fft"), [(512, 256, None), (400, 160, None), (255, 100, 300)]
)
@pytest.mark.parametrize("scale", ["magnitude", "power", "db"])
def test_the_stft_is_tensorflows(tmp_path, length, step, fft, scale):
    sound = np.random.default_rng(0).normal(0, 0.2, 12_000).astype(np.float32)
    write_files(tmp_path, {"a/x.wav": clip(sound)})
    options = {"frame_length": length, "frame_step": step, "fft_length": fft, "duration": 1}
    [record] = decoded(Audio, tmp_path, scale=scale, **options).splits["train"]
    magnitude = np.abs(tf.signal.stft(np.pad(sound, (0, 4000)).astype(float), length, step, fft))
    found = {
        "magnitude": record["stft"],
        "power": abs(record["stft"]) ** 0.5,
        "db": 10 ** (record["stft"] / 20),
    }
    np.testing.assert_allclose(found[scale], magnitude, atol=2e-5)
    assert record["stft"][-1] == pytest.approx(-100 if scale == "db" else 0)  # silence stays finite


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
def test_formats_are_mixed_down_and_resampled_without_aliasing(tmp_path, format):
    stereo = np.stack([tone(1000, rate=44100), tone(11_000, rate=44100)], axis=1)
    write_files(tmp_path, {f"a/x.{format}": clip(stereo, 44100, format)})
    [record] = decoded(Audio, tmp_path, scale="magnitude").splits["train"]
    spectrum = record["stft"][60]
    assert spectrum.argmax() == 32 and spectrum[32] == pytest.approx(0.25 * 128, rel=0.1)
    assert spectrum[150:170].max() < 0.1  # where 11 kHz would fold to


def test_windows_cover_a_long_clip_and_never_part(tmp_path):
    sound = np.concatenate([tone(1000, 1), tone(2000, 1), tone(3000, 0.5)])
    files = {f"a/{n}.wav": clip(sound) for n in range(30)}
    options = {"duration": 1, "windows": True, "holdout": "eval=0.3,test=0.3"}
    result = decoded(Audio, write_files(tmp_path / "in", files), **options)
    assert len(result.splits) == 3
    for records in result.splits.values():
        for name in {record["id"] for record in records}:
            own = [(r["window"], r["stft"][5].argmax()) for r in records if r["id"] == name]
            assert own == [(0, 32), (1, 64), (2, 96)]
    packed = decoded(
        Audio,
        inputs.write_tar(tmp_path / "in.tgz", {f"top/{n}": c for n, c in files.items()}),
        seed=9,
        **options,
    )
    for split, records in result.splits.items():
        assert {b"top/" + r["id"] for r in records} == {r["id"] for r in packed.splits[split]}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty clip"),
        (clip(np.zeros(0)), "empty clip"),
        (b"RIFF and then no sound", "unreadable clip"),
        (clip(tone(440))[:-5000], "cut clip"),
        (clip(tone(440), format="FLAC")[:-5000], "clip"),
        (clip(np.array([0, np.nan])), "not finite"),
    ],
    ids=range(6),
)
def test_a_bad_clip_is_named(tmp_path, content, reason):
    result = decoded(
        Audio, write_files(tmp_path, {"a/bad.wav": content, "a/good.wav": clip(tone(440))})
    )
    assert result.counts == {"train": 1}
    assert (
        result.rejects[0].startswith(f"{tmp_path}/a/bad.wav: ")
        and reason in result.ledger.rejects[0]["reason"]
    )


def test_classes_can_be_ordered_and_others_are_refused(tmp_path):
    write_files(
        tmp_path, {f"Training/{name}/x.wav": clip(tone(440)) for name in ("fake", "odd", "real")}
    )
    result = decoded(Audio, tmp_path, classes="real,fake")
    assert [(r["id"], r["label"]) for r in result.splits["training"]] == [
        (b"Training/fake/x.wav", 1),
        (b"Training/real/x.wav", 0),
    ]
    assert "'odd' is not among real, fake" in result.rejects[0]


def test_a_model_learns_from_an_archive_whose_classes_are_found_while_reading(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.05, (90, 4000))
    files = {
        f"c/{'zma'[n // 30]}/{n}.wav": clip(tone(500 + 2000 * (n // 30), 0.25) + noise[n])
        for n in range(90)
    }
    Audio(
        input=inputs.write_tar(tmp_path / "c.tgz", files),
        output=tmp_path / "out",
        duration=0.25,
        holdout="eval=0.25",
    ).run()
    assert manifest(tmp_path / "out")["classes"] == ["a", "m", "z"]
    for example in shardmill.iter_examples(tmp_path / "out", "*"):
        assert "amz"[example["label"]] == example["id"].decode()[2]
    assert accuracy_after_training(tmp_path / "out") > 0.9


def write_stfts(path, tensors, label):
    records = [
        inputs.example({"stft": tf.io.serialize_tensor(t).numpy(), "label": label}) for t in tensors
    ]
    return inputs.write_records(path, records)


STFTS = np.random.default_rng(0).uniform(0, 9, (2, 30, 4, 6)).astype(np.float32)


def write_flat_stfts(folder):
    for label in (0, 1):
        write_stfts(folder / f"class{label}.tfrecord", STFTS[label].reshape(30, -1), label)
    return folder


@pytest.fixture(scope="module")
def restated(tmp_path_factory):
    """A data set made from `STFTS`, with a split whose name no folder rule knows."""
    folder = tmp_path_factory.mktemp("stfts")
    source = write_flat_stfts(folder / "in")
    Audio(input=source, output=folder / "out", shape="4x6", holdout="unseen=0.2").run()
    return folder / "out"


def test_flat_stft_records_need_a_shape(tmp_path):
    with pytest.raises(UsageError, match="stored flat, with 24 values.*--shape"):
        decoded(Audio, write_flat_stfts(tmp_path))


def test_existing_stft_records_are_scaled_and_mixed(restated):
    examples = list(shardmill.load(restated, "train").as_numpy_iterator())
    labels = [record["label"][0] for record in stored(restated, "train")]
    assert set(labels[:10]) == set(labels[-10:]) == {0, 1}
    given = np.array([STFTS[e["label"], int(e["id"].split(b"#")[1])] for e in examples])
    expected = 2 * (given - given.min()) / np.ptp(given) - 1
    np.testing.assert_allclose([example["stft"] for example in examples], expected, atol=1e-6)


def test_a_data_set_of_spectrograms_as_input_keeps_its_splits(restated):
    counts = {name: split["num_records"] for name, split in manifest(restated)["splits"].items()}
    assert decoded(Audio, restated).counts == counts
    assert set(counts) == {"train", "unseen"} and sum(counts.values()) == 60


@pytest.mark.parametrize("what", ["classes", "scalings"])
def test_data_sets_that_mean_different_things_are_not_joined(restated, tmp_path, what):
    other = shutil.copytree(restated, tmp_path / "other")
    assert sum(decoded(Audio, [restated, other]).counts.values()) == 120
    content = manifest(other)
    if what == "classes":
        content["classes"] = ["cat", "dog"]
    else:
        content["transform"]["normalization"]["stft"]["scale"] = 3.0
    (other / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(UsageError, match=f"data sets with different {what}"):
        decoded(Audio, [restated, other])


def test_stft_records_that_do_not_fit(tmp_path):
    ones = np.ones((4, 6), np.float32)
    result = decoded(
        Audio,
        write_stfts(
            tmp_path / "a.tfrecord", [ones.T, ones, ones, ones * np.inf, ones.astype(float)], 0
        ),
    )
    assert result.counts == {"train": 2}
    assert sorted(r["reason"] for r in result.ledger.rejects) == [
        "not an STFT record",
        "not finite",
        "wrong shape",
    ]
    with pytest.raises(JobError, match="record 0 at offset 0: not an STFT record"):
        decoded(Audio, inputs.write_videos(tmp_path / "b.tfrecord", 1))


@pytest.mark.parametrize("scale", ["magnitude", "power", "db"])
@pytest.mark.parametrize(("mels", "edges"), [(80, None), (40, (125, 3800))])
def test_mel_is_tensorflows(tmp_path, scale, mels, edges):
    sound = np.random.default_rng(0).normal(0, 0.2, 32_000).astype(np.float32)
    write_files(tmp_path, {"a/x.wav": clip(sound)})
    options = {"representation": "mel", "mels": mels, "mel_range": edges, "scale": scale}
    [record] = decoded(Audio, tmp_path, **options).splits["train"]
    weights = tf.signal.linear_to_mel_weight_matrix(mels, 257, 16000, *edges or (0, 8000))
    spectrum = np.abs(tf.signal.stft(sound, 512, 256)) ** (2 if scale == "power" else 1)
    found = 10 ** (record["mel"] / 20) if scale == "db" else record["mel"]
    np.testing.assert_allclose(found, spectrum @ weights.numpy(), rtol=1e-3)


def test_num_frames_ends_where_only_padding_is_left(tmp_path):
    write_files(tmp_path, {"a/x.wav": clip(tone(440, 2.5))})
    records = decoded(Audio, tmp_path, windows=True).splits["train"]
    assert [r["num_frames"] for r in records] == [124, 32]
    assert [(r["stft"].max(axis=1) > -99).sum() for r in records] == [124, 32]


def test_waveforms_are_read_served_and_reported(tmp_path):
    sound = np.random.default_rng(0).integers(-9000, 20_000, 12_000) / 32768
    files = {"a/x.wav": clip(sound), "b/loud.wav": clip(np.tile([2.0, -2.0], 8000))}
    out = tmp_path / "out"
    summary = Audio(
        input=write_files(tmp_path / "in", files), output=out, representation="waveform", duration=1
    ).run()
    quiet, loud = sorted(shardmill.iter_examples(out, "train"), key=lambda record: record["id"])
    assert (quiet["waveform"].dtype, quiet["num_frames"]) == (np.float32, 12_000)
    np.testing.assert_array_equal(quiet["waveform"][:, 0], np.pad(sound, (0, 4000)))
    assert {*loud["waveform"].ravel()} == {-1, 32767 / 32768}
    assert summary.notes == {"clips that were clipped to full scale": 1}
    served = load_transform(out)(files["a/x.wav"])
    np.testing.assert_array_equal(served["waveform"], [quiet["waveform"]])
    assert next(iter(shardmill.load(out, "train", as_supervised=True)))[0].shape == (16_000, 1)

    histograms = {"durations": {"0.5 to 1 s": 2}, "sample rates": {"16000 Hz": 2}}
    assert summary.histograms == manifest(out)["runs"][0]["histograms"] == histograms
    assert "sample rates: 16000 Hz (2)" in str(summary) and not summary.warnings
    report = page(read_manifest(out))
    assert "16000 Hz" in report and "waveform over time" in report and len(report) < 100_000


def test_lost_and_missing_sound_is_warned_of(tmp_path):
    files = {
        "a/long.wav": clip(tone(440, 7)),
        "a/silent.wav": clip(np.zeros(1600)),
        "b/opposite.wav": clip(np.stack([tone(440, 0.4), -tone(440, 0.4)], axis=1)),
    }
    summary = Audio(input=write_files(tmp_path / "in", files), output=tmp_path / "out").run()
    found = {warning["code"]: warning["message"] for warning in summary.warnings}
    assert found["cut"].startswith("5 s of 7.5 s were left out")
    assert found["mostly_padding"].startswith("58%")
    assert "opposite.wav: the channels cancel" in found["silent"]
    assert "silent.wav" in found["silent"] and "long.wav" not in found["silent"]


@pytest.mark.parametrize(
    "options",
    [
        {"mels": 40},
        {"representation": "waveform", "scale": "power"},
        {"representation": "waveform", "mel_range": (0, 100)},
        {"representation": "mel", "mel_range": (0, 8001)},
    ],
)
def test_options_that_do_not_apply_are_refused(options):
    with pytest.raises(UsageError, match=list(options)[-1].replace("_", "-")):
        Audio(input="in", output="out", **options)
