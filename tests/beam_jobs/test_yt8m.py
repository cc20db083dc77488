import numpy as np
import pytest
import tensorflow as tf

import shardmill
from beam_jobs import JobError, UsageError, Yt8m, load_transform
from beam_jobs.cli import main
from tests import inputs
from tests.inputs import dequantized, frames, sequence_example, video, write_records
from tests.outputs import by_id, command, decoded, manifest, serialized, shards, values_of
from transforms.analyze.saved_transform import import_tft
from transforms.io import tfrecord_input

VIEWS = ("all", "first_half", "second_half")


def read_frame_level(paths):
    for record in serialized(sorted(paths)):
        parsed = tf.train.SequenceExample.FromString(record)
        lists = {
            name: dequantized(np.array([list(step.bytes_list.value[0]) for step in steps.feature]))
            for name, steps in parsed.feature_lists.feature_list.items()
        }
        yield values_of(parsed.context), lists


def test_the_real_video_from_the_command_line(real_data, tmp_path):
    source, out = real_data / "yt8m/frames", tmp_path / "out"
    done = command(
        "yt8m",
        "--input",
        source,
        "--output",
        out,
        "--vocabulary",
        real_data / "yt8m/vocabulary.csv",
    )
    assert {line.split(":")[0] for line in done.stderr.splitlines()} == {
        "decode",
        "analyze",
        "write",
        "warning",
    }
    assert "warning: one_class: every label is" in done.stderr
    assert "Read 1 input record: 1 written" in done.stdout
    [(_, lists)] = read_frame_level(source.iterdir())
    for view, part, first in zip(
        VIEWS, (slice(170), slice(85), slice(85, 170)), (-0.526074, -0.657747, -0.394402)
    ):
        record = by_id(out, f"train/{view}")["SjJ3"]
        assert (record["labels"], record["num_frames"]) == (11, part.stop - (part.start or 0))
        assert record["mean_rgb"][0] == pytest.approx(first, abs=1e-6)
        for name, values in lists.items():
            np.testing.assert_allclose(record[f"mean_{name}"], values[part].mean(axis=0), atol=1e-5)
            np.testing.assert_allclose(record[f"std_{name}"], values[part].std(axis=0), atol=1e-5)
    assert by_id(out, "train/all")["SjJ3"]["std_rgb"][0] == pytest.approx(1.063517, abs=1e-6)
    assert len(manifest(out)["classes"]) == 3862

    starter_spec = {
        "id": tf.io.FixedLenFeature([], tf.string),
        "labels": tf.io.VarLenFeature(tf.int64),
        "mean_rgb": tf.io.FixedLenFeature([1024], tf.float32),
        "mean_audio": tf.io.FixedLenFeature([128], tf.float32),
    }
    parsed = tf.io.parse_example(serialized(shards(out, "train/all")), starter_spec)
    assert parsed["labels"].values == 11

    # The saved transform dequantizes pooled bytes into the stored values, and so does serving.
    pooled_bytes = (lists["rgb"].mean(axis=0) + 2 - 4 / 512) * 255 / 4
    transformed = (
        import_tft()
        .TFTransformOutput(str(out))
        .transform_raw_features({"mean_rgb": tf.constant([pooled_bytes], tf.float32)})
    )
    assert list(transformed) == ["mean_rgb"]
    np.testing.assert_allclose(transformed["mean_rgb"], parsed["mean_rgb"], atol=1e-6)
    [raw] = serialized(list(source.iterdir()))
    serve = load_transform(out)
    np.testing.assert_array_equal(serve(raw)["mean_rgb"], parsed["mean_rgb"])
    assert serve(raw, view="second_half")["mean_rgb"][0, 0] == pytest.approx(-0.394402, abs=1e-6)


@pytest.fixture(scope="module")
def audioset(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("audioset")
    return out, Yt8m(input=real_data / "audioset", output=out, normalize="minmax").run()


def test_a_data_set_of_videos_as_input_keeps_its_splits(audioset):
    out, _ = audioset
    assert decoded(Yt8m, out / "*/all").counts == {"bal_train/all": 176, "eval/all": 169}
    assert decoded(Yt8m, out / "eval/all").counts == {"eval/all": 169}
    with pytest.raises(UsageError, match="split bal_train/first_half of a shardmill data set"):
        decoded(Yt8m, out)


def test_real_audioset_is_scaled_by_its_training_split(real_data, audioset):
    out, summary = audioset
    assert summary.notes == {
        "short videos (10 frames or fewer) whole in each half": 345,
        "unused files": 1,
    }
    assert "class_labels_indices.csv" in summary.notices[0]
    clips = {
        s: list(read_frame_level((real_data / "audioset" / s).iterdir()))
        for s in ("bal_train", "eval")
    }
    for statistic in ("mean", "std"):
        name = f"{statistic}_audio_embedding"
        pooled = {
            s: np.array([getattr(x["audio_embedding"], statistic)(axis=0) for _, x in c])
            for s, c in clips.items()
        }
        low, high = pooled["bal_train"].min(), pooled["bal_train"].max()
        for split, count in (("bal_train", 176), ("eval", 169)):
            for view in VIEWS:
                records = by_id(out, f"{split}/{view}")
                assert len(records) == count
                for (context, _), values in zip(clips[split], pooled[split], strict=True):
                    record = records[context["video_id"][0].decode()]
                    np.testing.assert_allclose(
                        record[name], 2 * (values - low) / (high - low) - 1, atol=1e-5
                    )
                    for key in ("labels", "start_time_seconds", "end_time_seconds"):
                        np.testing.assert_array_equal(record[key], context[key])
    assert manifest(out)["num_classes"] == 527


def test_real_video_level_files_are_restated(real_data, tmp_path):
    summary = Yt8m(input=real_data / "yt8m/video", output=tmp_path, shard_size="1MB").run()
    assert "no training split" in summary.notices[0]
    assert list(summary.splits) == ["validate/all"]
    sizes = [path.stat().st_size for path in shards(tmp_path, "validate/all")]
    assert len(sizes) == 3 and 0.7e6 < min(sizes) <= max(sizes) < 1e6
    records = by_id(tmp_path, "validate/all")
    assert len(records) == 589
    for record in serialized(list((real_data / "yt8m/video").iterdir())):
        expected = values_of(tf.train.Example.FromString(record).features)
        np.testing.assert_equal(records[expected["id"][0].decode()], expected)
    with pytest.raises(UsageError, match="video-level.*--views needs frame-level"):
        decoded(Yt8m, real_data / "yt8m/video", views="frames")


def test_all_views_with_segments_and_context_that_only_some_records_have(tmp_path):
    segments = {
        "segment_labels": [7, 9],
        "segment_start_times": [0, 10],
        "segment_end_times": [5, 15],
        "segment_scores": [1.0, 0.0],
    }
    records = [video(f"plain{n}", 12, n) for n in range(20)]
    records += [
        video("rated", 14, 99, **segments),
        video("noted", 5, 98, note=b"hello", mean_rgb=[0.5]),
    ]
    write_records(tmp_path / "in" / "validate0.tfrecord", records)
    out = tmp_path / "out"
    views = "all,first_half,frames,segments"
    summary = Yt8m(
        input=tmp_path / "in",
        output=out,
        views=views,
        stats="mean,top5,std_all",
        short_videos="skip",
        num_shards=3,
    ).run()
    counts = {name: split["num_records"] for name, split in summary.splits.items()}
    assert counts == {
        "validate/all": 22,
        "validate/first_half": 21,
        "validate/frames": 22,
        "validate/segments": 2,
    }
    assert summary.notes == {"short videos (10 frames or fewer) left out of the halves": 1}

    pooled = {e["id"]: e for e in shardmill.iter_examples(out, "validate/all")}
    assert (pooled[b"noted"]["note"].tolist(), pooled[b"noted"]["source_mean_rgb"].tolist()) == (
        [b"hello"],
        [0.5],
    )
    assert (
        pooled[b"rated"]["segment_labels"].tolist() == [7, 9] and not pooled[b"rated"]["note"].size
    )
    values = dequantized(frames(99, 14))
    np.testing.assert_allclose(
        pooled[b"rated"]["top5_rgb"], np.sort(values, axis=0)[:-6:-1], atol=1e-5
    )
    assert pooled[b"rated"]["std_all_rgb"] == pytest.approx(values.std(), abs=1e-5)
    assert by_id(out, "validate/frames")["rated"]["rgb"] == [frames(99, 14).tobytes()]
    assert len(list(shardmill.load(out, "validate/all"))) == 22

    present, absent = sorted(
        shardmill.iter_examples(out, "validate/segments"), key=lambda e: e["segment_label"]
    )
    assert (
        present["labels"].tolist(),
        absent["labels"].tolist(),
        absent["video_labels"].tolist(),
    ) == ([7], [], [3])
    np.testing.assert_allclose(present["mean_rgb"], values[:5].mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(absent["mean_rgb"], values[10:].mean(axis=0), atol=1e-5)

    # A split that lacks a feature adds nothing to that feature's statistics.
    statistics = manifest(out)["statistics"]
    assert statistics["mean_rgb"]["count"] == (22 + 21 + 2) * 8
    assert statistics["rgb"]["count"] == (20 * 12 + 14 + 5) * 8


def test_releases_compressions_and_split_names(tmp_path):
    old = sequence_example({"video_id": b"old"}, {"rgb": frames(0, 3), "audio": frames(1, 3, 4)})
    write_records(tmp_path / "test7.tfrecord", [old], "GZIP")
    write_records(tmp_path / "train0.tfrecord.gz", [video("plain")])
    write_records(tmp_path / "mine" / "x.tfrecords", [video("zlib")], "ZLIB")
    (tmp_path / "notes.txt").write_text("")
    twin = write_records(tmp_path / "train0.tfrecord", [video("plain")])
    assert decoded(Yt8m, tmp_path).plan.notices == [
        f"both the plain file and its .gz are read: {twin}"
    ]
    twin.unlink()
    result = decoded(Yt8m, tmp_path, views="all", features="rgb")
    assert result.counts == {"mine/all": 1, "test/all": 1, "train/all": 1}
    [record] = result.splits["test/all"]
    assert (record["id"], len(record["labels"])) == (b"old", 0)
    assert set(record) == {"id", "labels", "num_frames", "mean_rgb", "std_rgb"}
    assert [source.name for source in result.plan.unused] == ["notes.txt"]
    assert decoded(Yt8m, tmp_path / "*" / "*.tfrecords", views="all", split="dev").counts == {
        "dev/all": 1
    }
    with pytest.raises(UsageError, match="no 'flow'. It has: audio, rgb"):
        decoded(Yt8m, tmp_path, features="flow")


def with_lists(**lists):
    return sequence_example({"id": b"bad"}, lists)


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (
            with_lists(rgb=[bytes(8), bytes(7), bytes(9)], audio=frames(0, 3, 4)),
            "frame 1 of rgb has 7 bytes, not 8",
        ),
        (
            with_lists(rgb=frames(0, 3, 9), audio=frames(0, 3, 4)),
            "frame 0 of rgb has 9 bytes, not 8",
        ),
        (with_lists(rgb=[], audio=[]), "no frames"),
        (with_lists(), "no frames"),
        (
            with_lists(rgb=frames(0, 3), audio=frames(0, 2, 4)),
            "audio has 2 frames, rgb has 3 frames",
        ),
        (with_lists(rgb=frames(0, 3)), "has no audio"),
        (with_lists(rgb=frames(0, 3), audio=frames(0, 3, 4), flow=frames(0, 3)), "have no flow"),
        (video("bad", labels=[-4]), "label out of range: -4"),
        (video("bad", score=[np.nan]), "value 0 of score is nan"),
        (inputs.example({"id": b"x", "mean_rgb": [1.0]}), "video-level record"),
        (b"\xff\xff", "not an Example"),
    ],
)
def test_a_bad_record_is_named_wherever_it_stands(tmp_path, record, cause, position):
    records = [video(f"v{n}") for n in range(3)]
    records.insert(position, record)
    result = decoded(Yt8m, write_records(tmp_path / "train0.tfrecord", records))
    offset = sum(len(before) + 16 for before in records[:position])
    [reject] = result.rejects
    assert reject.startswith(f"{tmp_path}/train0.tfrecord: record {position} at offset {offset}: ")
    assert cause in reject
    assert result.counts == {f"train/{view}": 3 for view in VIEWS}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.replace(b"v1", b"v9"), "record 1 at offset {offset}: bad checksum"),
        (lambda data: data[:-9], "record 1 at offset {offset}: the file is cut"),
        (lambda data: b"<html>404 Not Found</html>", "record 0 at offset 0: not a TFRecord file"),
    ],
)
def test_a_damaged_file_exits_1_and_leaves_no_manifest(tmp_path, capsys, damage, message):
    path = write_records(tmp_path / "train0.tfrecord", [video("v0"), video("v1")])
    path.write_bytes(damage(path.read_bytes()))
    assert main(["yt8m", "--input", str(path), "--output", str(tmp_path / "out")]) == 1
    assert f"{path}: {message.format(offset=len(video('v0')) + 16)}" in capsys.readouterr().err
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_a_large_plain_file_is_divided_and_each_record_read_once(tmp_path, monkeypatch):
    path = inputs.write_videos(tmp_path / "train0.tfrecord", 60)
    path.write_bytes(path.read_bytes().replace(b"v31", b"v99"))
    whole = decoded(Yt8m, path, views="all")
    monkeypatch.setattr(tfrecord_input, "SPAN_BYTES", 300)
    divided = decoded(Yt8m, path, views="all")
    assert len(divided.plan.sources) > 20
    np.testing.assert_equal(divided.splits, whole.splits)
    assert divided.rejects == whole.rejects and "record 31 " in whole.rejects[0]
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(JobError, match="record 59 .* cut"):
        decoded(Yt8m, path)
