import io
import shutil
import zipfile

import h5py
import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from apache_beam.testing.util import assert_that

import beam_jobs
import shardmill
from beam_jobs import JobError, PoolFrames, ReadSequences, Sequences, UsageError, Yt8m
from beam_jobs.launch.preparing import prepare
from tests import inputs
from tests.beam_jobs.ptransforms.pipelines import pipeline
from tests.outputs import decoded, manifest
from transforms.decode.placement import check_rows
from transforms.io import digests, tfrecord_input, watching

FORMS = ["npy", "npz", "h5", "parquet", "tfrecord"]
STATS = ["mean", "std", "min", "max", "x3", "std_all", "top3"]


def floats(seed, count=14, size=4):
    return np.random.default_rng(seed).normal(0, 1, (count, size)).astype(np.float32)


def clips(count, first=0):
    return {f"v{n}": {"x": floats(n, 11 + n % 7)} for n in range(first, first + count)}


def save(folder, form, sequences, name="features", row_group_size=None, **columns):
    """Saves `{id: {feature: frames}}` with the libraries that a user would take."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.{form}"
    if form == "npy":
        for key, arrays in sequences.items():
            np.save(folder / f"{key}.npy", *arrays.values())
    elif form == "npz":
        for key, arrays in sequences.items():
            np.savez(folder / f"{key}.npz", **arrays)
    elif form == "h5":
        with h5py.File(path, "w") as file:
            for key, arrays in sequences.items():
                for feature, values in arrays.items():
                    file[key if list(arrays) == ["x"] else f"{key}/{feature}"] = values
    elif form == "parquet":
        names = next(iter(sequences.values()))
        lists = {n: [list(arrays[n]) for arrays in sequences.values()] for n in names}
        table = pa.table({"id": list(sequences), **lists, **columns})
        pq.write_table(table, path, row_group_size=row_group_size)
    else:
        records = []
        for row, (key, arrays) in enumerate(sequences.items()):
            record = tf.train.SequenceExample()
            context = {"id": key.encode()} | {n: own[row] for n, own in columns.items()}
            for feature, value in context.items():
                record.context.feature[feature].CopyFrom(inputs.feature(value))
            for feature, values in arrays.items():
                steps = record.feature_lists.feature_list[feature].feature
                steps.extend(map(inputs.feature, values))
            records.append(record.SerializeToString())
        inputs.write_records(path, records)
    return folder


def table(path, header, rows):
    path.write_text("\n".join([header, *rows]))
    return path


def ids(result, split):
    return sorted(record["id"].decode() for record in result.splits[split])


def values_of(result, split, name, row=0):
    feature = result.plan.schema.features(split)[name]
    return result.splits[split][row][name].astype(float) * feature.scale + feature.offset


def reference(frames, statistic):
    frames = frames.astype(np.float64)
    if statistic == "top3":
        return np.sort(frames, axis=0)[::-1][np.minimum(range(3), len(frames) - 1)]
    if statistic == "x3":
        return np.cbrt((frames**3).mean(axis=0))
    return frames.std() if statistic == "std_all" else getattr(frames, statistic)(axis=0)


def cut(frames, parts=3, short=10):
    half, is_short = len(frames) // 2, len(frames) <= short
    views = {
        "all": frames,
        "first_half": frames if is_short else frames[:half],
        "second_half": frames if is_short else frames[half:],
    }
    pieces = np.array_split(frames, parts) if len(frames) >= parts else [frames] * parts
    return views | {f"part{index}": piece for index, piece in enumerate(pieces)}


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


# Values


@pytest.mark.parametrize("form", FORMS)
def test_the_real_video_gives_the_values_of_yt8m(form, real_data, tmp_path):
    original = decoded(Yt8m, real_data / "yt8m/frames")
    [video] = decoded(Yt8m, real_data / "yt8m/frames", views="frames").splits["train/frames"]
    names = ["rgb"] if form == "npy" else ["audio", "rgb"]
    arrays = {name: inputs.dequantized(video[name]).astype(np.float32) for name in names}
    result = decoded(Sequences, save(tmp_path, form, {"SjJ3": arrays}), feature_name="rgb")
    assert result.counts == original.counts and len(result.counts) == 3
    for split in original.splits:
        assert ids(result, split) == ["SjJ3"]
        for name in ["num_frames", *(f"{stat}_{n}" for stat in ("mean", "std") for n in names)]:
            close(values_of(result, split, name), values_of(original, split, name))


@pytest.mark.parametrize("dtype", ["float16", ">f4", "float64", "uint8"])
def test_each_feature_is_cut_by_its_own_length(dtype, tmp_path):
    is_bytes = dtype == "uint8"
    make = inputs.frames if is_bytes else floats
    sequences = {
        f"v{n}": {"a": make(n, a, 4).astype(dtype), "b": make(n, b, 2).astype(dtype)}
        for n, (a, b) in enumerate([(14, 5), (2, 4), (1, 70_001)])
    }
    options = {"parts": 3, "short_video_frames": 4, "stats": STATS}
    options["quantized_range"] = (-2, 2) if is_bytes else None
    result = decoded(Sequences, save(tmp_path, "npz", sequences), **options)
    for row, arrays in enumerate(sequences.values()):
        for name, frames in arrays.items():
            for view, own in cut(inputs.dequantized(frames) if is_bytes else frames, 3, 4).items():
                for stat in STATS:
                    found = values_of(result, f"train/{view}", f"{stat}_{name}", row)
                    close(found, reference(own, stat))
                if name == "a":
                    assert result.splits[f"train/{view}"][row]["num_frames"] == len(own)
    counts = decoded(Sequences, tmp_path, short_videos="skip", **options).counts
    assert (counts["train/all"], counts["train/first_half"], counts["train/part2"]) == (3, 1, 1)


def test_float64_far_from_zero_keeps_its_spread(tmp_path):
    frames = floats(0, 301).astype(np.float64) + 1e9
    result = decoded(Sequences, save(tmp_path, "h5", {"v": {"x": frames}}), stats="std,std_all")
    close(values_of(result, "train/all", "std_x"), frames.std(axis=0))
    close(values_of(result, "train/second_half", "std_all_x"), frames[150:].std())


def test_the_new_options_of_yt8m(tmp_path):
    records = [inputs.video("a", 7, labels=[7]), inputs.video("b", labels=[8])]
    path = inputs.write_records(tmp_path / "train.tfrecord", records)
    result = decoded(Yt8m, path, parts=3, short_video_frames=6, num_classes=8)
    assert result.plan.schema.num_classes == 8
    assert "8 is not below --num-classes 8" in result.rejects[0]
    for view, own in cut(inputs.dequantized(inputs.frames(0, 7)), 3, 6).items():
        close(values_of(result, f"train/{view}", "std_rgb"), own.std(axis=0))


# Bad input


@pytest.mark.parametrize("form", FORMS)
def test_bad_sequences_are_named(form, tmp_path):
    nan = floats(0)
    nan[3, 1] = np.nan
    bad = {"w0": floats(0, 0), "w1": floats(0, size=5), "w2": nan}
    sequences = clips(3) | {key: {"x": frames} for key, frames in bad.items()}
    result = decoded(Sequences, save(tmp_path, form, sequences), stats="max")
    assert ids(result, "train/all") == ["v0", "v1", "v2"]
    endings = ["x: empty", "x has 5 values, not 4", "value 1 in frame 3 of x is nan"]
    assert [line.endswith(end) for line, end in zip(result.rejects, endings)] == [True] * 3


def test_what_cannot_be_read_is_explained(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"x": 1}]), allow_pickle=True)
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"")
    np.save(tmp_path / "bytes.npy", inputs.frames(0, 3))
    np.save(tmp_path / "flat.npy", np.zeros(3))
    (tmp_path / "cut.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    messages = {
        "a.npy": "never loads a pickle.*numpy.save",
        "a.pt": "never loads.*numpy.save",
        "bytes.npy": "--quantized-range",
        "flat.npy": r"the shape \[3\]",
        "cut.h5": "not a whole HDF5 file",
        "cut.parquet": "not a whole Parquet file",
    }
    for name, message in messages.items():
        with pytest.raises(JobError, match=message):
            decoded(Sequences, tmp_path / name)


@pytest.mark.parametrize("form", ["h5", "parquet"])
def test_a_large_file_is_divided(form, tmp_path, monkeypatch):
    save(tmp_path, form, clips(40), row_group_size=7)
    monkeypatch.setattr(tfrecord_input, "SPAN_BYTES", 3000)
    monkeypatch.setattr(digests, "BLOCK_BYTES", 1000)
    result = decoded(Sequences, tmp_path)
    assert len(result.plan.sources) > 3 and ids(result, "train/all") == sorted(clips(40))
    blocks = [b for s in result.plan.sources for b in watching.block_digests(watching.watched(s))]
    assert digests.joined(blocks) == digests.of_bytes((tmp_path / f"features.{form}").read_bytes())


# Labels and splits


def test_folders_and_names_give_splits_but_no_classes(tmp_path):
    save(tmp_path / "in/train/cat", "npy", clips(2))
    save(tmp_path / "in/test/dog", "npy", clips(1, 2))
    save(tmp_path / "in", "h5", clips(1, 3), name="val")
    result = decoded(Sequences, tmp_path / "in", views="all")
    assert result.counts == {"train/all": 2, "test/all": 1, "val/all": 1}
    assert result.plan.schema.label("train/all") is None
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "in")
    result = decoded(Sequences, archive, views="all", name_pattern="{label}/*")
    assert [record["label"] for record in result.splits["test/all"]] == [b"dog"]
    assert result.unused == [f"{archive}: val.h5"]


@pytest.mark.parametrize("form", FORMS)
def test_rows_match_ids(form, tmp_path):
    source = save(tmp_path / "in", form, clips(3))
    rows = ["v0,a;b,test", "v1.mp4,b,", "v9,a,"]
    options = {"columns": ["file=video", "labels=tags"], "views": "all"}
    options["metadata"] = table(tmp_path / "t.csv", "video,tags,split", rows)
    result = decoded(Sequences, source, **options)
    assert (ids(result, "test/all"), ids(result, "train/all")) == (["v0"], ["v1"])
    assert result.splits["test/all"][0]["labels"] == [b"a", b"b"]
    assert [warning.code for warning in result.ledger.findings.warnings()] == ["file_without_row"]
    [warning] = check_rows(result.plan.schema.tables, result.ledger.seen)
    assert warning.code == "row_without_file" and "v9" in warning.message
    table(tmp_path / "t.csv", "video,tags,split", rows[2:])
    with pytest.raises(JobError, match="matches no input file"):
        decoded(Sequences, source, **options)


def test_the_files_own_fields(tmp_path):
    columns = {"label": ["a", "b", "a", None], "group": [1, 2, 3, 3]}
    columns["split"] = ["Test", None, None, None]
    source = save(tmp_path / "p", "parquet", clips(4), **columns)
    result = decoded(Sequences, source, views="all", assign="dev=2")
    assert {s: [r["label"] for r in own] for s, own in result.splits.items()} == {
        "test/all": [b"a"],
        "dev/all": [b"b"],
        "train/all": [b"a"],
    }
    assert "row 3 (v3): no label" in result.rejects[0]
    assert "label" not in decoded(Sequences, source, no_labels=True).splits["test/all"][0]
    vocabulary = table(tmp_path / "v.csv", "Index,Name", ["0,b", "1,a"])
    assert decoded(Sequences, source, vocabulary=vocabulary).splits["test/all"][0]["label"] == 1
    for form in ("parquet", "tfrecord"):
        source = save(tmp_path / form, form, clips(2), labels=[[7, 2], [8]])
        result = decoded(Sequences, source, num_classes=8)
        assert [record["labels"].tolist() for record in result.splits["train/all"]] == [[7, 2]]
        assert "label out of range" in result.rejects[0]
    with pytest.raises(UsageError, match="has 2 classes"):
        decoded(Sequences, source, num_classes=8, vocabulary=vocabulary)


def test_each_sequence_is_placed_before_its_views_are_made(tmp_path):
    source = save(tmp_path / "p", "parquet", clips(40), label=["a"] * 30 + ["b"] * 10)
    options = {"holdout": "test=0.3", "sample": 0.8}
    result = decoded(Sequences, source, **options)
    as_files = decoded(Sequences, save(tmp_path / "n", "npy", clips(40)), **options)
    assert ids(result, "test/all") == ids(result, "test/first_half") == ids(as_files, "test/all")
    assert 0 < result.counts["test/all"] < result.counts["train/all"] and result.ledger.skipped
    even = decoded(Sequences, source, holdout="test=0.2", stratify=True)
    assert sorted(record["label"] for record in even.splits["test/all"]) == [b"a"] * 6 + [b"b"] * 2
    folds = decoded(Sequences, source, folds=4, views="all")
    assert folds.counts == dict.fromkeys(folds.plan.schema.parts, 10)


# A written data set


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    sequences = {f"v{n}": {"a": floats(n, 11 + n), "b": floats(n, 4 + n, 2)} for n in range(6)}
    save(root / "in", "h5", sequences)
    rows = [f"v{n},{'xy'[n % 2]},g{n % 3}" for n in range(6)]
    options = {
        "input": root / "in",
        "output": root / "out",
        "metadata": table(root / "t.csv", "file_name,label,group", rows),
        "views": ["all", "second_half", "frames"],
        "parts": 2,
        "short_video_frames": 5,
        "folds": 2,
        "normalize": "zscore",
    }
    Sequences(**options).run(quiet=True)
    return root, sequences, options


def stored(root, view):
    examples = shardmill.iter_examples(root / "out", f"fold0/*/{view}")
    return sorted(examples, key=lambda example: example["id"])


def test_folds_have_views(written):
    root, _, options = written
    found = manifest(root / "out")
    assert found["classes"] == ["x", "y"] and len(found["splits"]) == 2 * 2 * 5
    assert found["splits"]["fold0/train/all"]["num_records"] == 2
    first = stored(root, "frames")[0]
    assert (first["num_frames"], first["num_frames_b"], first["b"].shape) == (11, 4, (4, 2))
    assert prepare(Sequences(**options), print).decision.action == "keep"


def test_an_append_tracks_the_rows_of_ids(written, tmp_path):
    root, sequences, options = written
    more = save(tmp_path / "more", "h5", {"new": sequences["v0"]}, name="more")

    def append(rows, folders):
        path = table(tmp_path / "t.csv", "file_name,label,group", ["new,x,g0", *rows])
        return prepare(
            Sequences(**options | {"metadata": path, "input": folders}, append=True), print
        )

    for folders in ([root / "in", more], [more]):
        run = append(["v1,y,g1"], folders)
        assert [source.name for source in run.decision.sources] == ["more.h5"]
        assert not list(check_rows(run.plan.schema.tables, {}))
        with pytest.raises(JobError, match="say something else"):
            append(["v1,x,g1"], folders)


@pytest.mark.parametrize("view", ["second_half", "part1", "frames"])
def test_serving_gives_what_was_stored(written, view):
    root, sequences, _ = written
    batch = {name: [arrays[name] for arrays in sequences.values()] for name in "ab"}
    module = beam_jobs.serving_module(root / "out", view=view)
    transform = beam_jobs.load_transform(root / "out")
    file = io.BytesIO()
    np.savez(file, **sequences["v0"])
    whole = [batch, list(sequences.values()), (root / "in/features.h5").read_bytes()]
    results = [module(batch), *(transform(raw, view) for raw in whole)]
    results += [transform(raw, view) for raw in (sequences["v0"], file.getvalue())]
    results.append(module({n: tf.constant(own[0][None]) for n, own in batch.items()}))
    assert [len(result["num_frames"]) for result in results] == [6] * 4 + [1] * 3
    examples = stored(root, view)
    for result in results:
        for row, example in enumerate(examples[: len(result["num_frames"])]):
            for name in example.keys() - {"id", "label", "group"}:
                close(np.asarray(result[name][row]), example[name])
    with pytest.raises(tf.errors.InvalidArgumentError, match="input 0: a is not finite"):
        module({"a": [floats(0) * np.nan], "b": [floats(0, size=2)]})


def test_export_with_one_feature(tmp_path):
    source = save(tmp_path / "in", "parquet", clips(4), labels=[[0], [1], [], [1]], group=[1] * 4)
    Sequences(input=source, output=tmp_path / "out", views="all").run(quiet=True)
    model = keras.Sequential([keras.Input((4,), name="std_x"), keras.layers.Identity()])
    beam_jobs.export(model, tmp_path / "out", tmp_path / "model")
    saved, frames = tf.saved_model.load(str(tmp_path / "model")), tf.constant(floats(0)[None])
    for raw in (frames, {"x": frames}, tf.RaggedTensor.from_tensor(frames)):
        close(saved.serve(raw)[0], floats(0).std(axis=0))
    transform = beam_jobs.load_transform(tmp_path / "out")
    record = save(tmp_path / "r", "tfrecord", {"v": {"x": floats(0)}}) / "features.tfrecord"
    for raw in (floats(0), [floats(0)], record.read_bytes(), record.read_bytes()[12:-4]):
        close(transform(raw)["std_x"], [floats(0).std(axis=0)])


def test_pool_frames_takes_floats(tmp_path):
    arrays = {"a": floats(0, 8), "b": floats(1, 13)}

    def check(elements):
        records = dict(elements)
        for name, frames in arrays.items():
            for view, own in cut(frames, 3, 7).items():
                close(records[f"train/{view}"][f"mean_{name}"], own.mean(axis=0))
        assert sorted(records["train/all"]) == ["id", "mean_a", "mean_b", "num_frames"]

    with pipeline() as p:
        sequences = p | ReadSequences(save(tmp_path, "npz", {"v": arrays}))
        assert_that(sequences | PoolFrames(["mean"], parts=3, short_video_frames=7), check)


def test_own_columns_in_any_case_and_no_multi_hot_vectors(tmp_path):
    columns = {"Labels": [[2], [0, 1, 0]], "Split": ["test", "train"]}
    save(tmp_path, "parquet", clips(2), **columns)
    result = decoded(Sequences, tmp_path, views="all")
    assert result.counts == {"test/all": 1} and list(result.splits["test/all"][0]["labels"]) == [2]
    assert "look like a multi-hot vector" in result.rejects[0]
