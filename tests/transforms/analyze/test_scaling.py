"""Statistics and normalization, on video-level records, whose floats arrive as they are."""

import functools
import shutil

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from beam_jobs import UsageError, Yt8m
from tests import inputs
from tests.outputs import manifest, shard_hashes
from transforms.analyze.saved_transform import import_tft

RANDOM = np.random.default_rng(0)
# The channels: ordinary, constant, far from zero, and tiny.
TRAIN = np.float32(RANDOM.normal([1, 5, 10_000, 0], [2, 0, 1, 1e-6], (200, 4)))
EVAL = np.float32(RANDOM.normal([1, 5, 10_000, 0], [9, 0, 9, 1e-5], (20, 4)))


def write(path, values):
    records = [
        inputs.example({"id": b"%03d" % n, "mean_rgb": row, "mean_audio": [7.0, 7.0]})
        for n, row in enumerate(values)
    ]
    return inputs.write_records(path, records)


def read(folder, split, name="mean_rgb"):
    return np.array(
        [
            e[name]
            for e in sorted(shardmill.iter_examples(folder, f"{split}/all"), key=lambda e: e["id"])
        ]
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    write(folder / "train0.tfrecord", TRAIN)
    write(folder / "validate0.tfrecord", EVAL)
    return folder


@pytest.fixture(scope="module")
def build(source, tmp_path_factory):
    """Builds each data set once. TensorFlow would take the name of its folder for a pattern."""

    @functools.cache
    def built(normalize, per_channel):
        output = tmp_path_factory.mktemp("scaled") / "data [1]"
        options = {"normalize": normalize, "per_channel": per_channel, "workers": 1}
        if normalize == "minmax":
            options["range"] = (2, 6)
        Yt8m(input=source, output=output, **options).run()
        return output

    return built


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("normalize", ["minmax", "zscore"])
def test_scaling_goes_by_the_training_split(build, tmp_path, normalize, per_channel):
    shutil.copytree(build(normalize, per_channel), tmp_path, dirs_exist_ok=True)
    saved = import_tft().TFTransformOutput(str(tmp_path))
    exact, axis = TRAIN.astype(float), 0 if per_channel else None
    middle = 4 if normalize == "minmax" else 0
    for split, values in (("train", TRAIN), ("validate", EVAL)):
        with np.errstate(invalid="ignore"):
            if normalize == "minmax":
                expected = 2 + 4 * (values - exact.min(axis)) / np.ptp(exact, axis)
            else:
                expected = (values - exact.mean(axis)) / exact.std(axis)
        found = read(tmp_path, split)
        np.testing.assert_allclose(found, np.nan_to_num(expected, nan=middle), atol=1e-5)
        assert (read(tmp_path, split, "mean_audio") == middle).all()
        np.testing.assert_array_equal(
            saved.transform_raw_features({"mean_rgb": tf.constant(values)})["mean_rgb"], found
        )
        np.testing.assert_allclose(
            shardmill.unscale(tmp_path, {"mean_rgb": found})["mean_rgb"], values, atol=2e-3
        )
    if normalize == "minmax":
        assert (read(tmp_path, "train").min(), read(tmp_path, "train").max()) == (2, 6)
    assert set(saved.transformed_feature_spec()) == {"id", "labels", "mean_rgb", "mean_audio"}
    statistics = manifest(tmp_path)["statistics"]["mean_rgb"]
    for key in ("min", "max", "mean", "std"):
        assert statistics[key] == pytest.approx(getattr(exact, key)(), rel=1e-9)
        np.testing.assert_allclose(
            statistics["per_channel"][key], getattr(exact, key)(axis=0), rtol=1e-6
        )


def test_analyze_chooses_the_splits(source, tmp_path):
    with pytest.raises(
        UsageError, match="--analyze tset matches none of the splits: train/all, validate/all"
    ):
        Yt8m(input=source, output=tmp_path, analyze="tset", workers=1).run()
    Yt8m(input=source, output=tmp_path, analyze="validate", workers=1).run()
    assert manifest(tmp_path)["statistics"]["mean_rgb"]["max"] == EVAL.max()


def test_transform_from_reuses_the_statistics(source, build, tmp_path):
    first, same, other = build("minmax", True), tmp_path / "same", tmp_path / "other"
    evaluation = source / "validate0.tfrecord"
    summary = Yt8m(input=evaluation, output=same, transform_from=first, workers=1).run()
    assert shard_hashes(same)["validate/all"] == shard_hashes(first)["validate/all"]
    assert summary.outside_range == {
        "mean_audio": 0,
        "mean_rgb": ((TRAIN.min(0) > EVAL) | (TRAIN.max(0) < EVAL)).mean(),
    }

    Yt8m(
        input=evaluation,
        output=other,
        transform_from=first,
        normalize="zscore",
        per_channel=False,
        features="rgb",
        workers=1,
    ).run()
    exact = TRAIN.astype(float)
    np.testing.assert_allclose(
        read(other, "validate"), (EVAL - exact.mean()) / exact.std(), atol=1e-5
    )
    assert (
        manifest(other)["statistics"]["mean_rgb"]["per_channel"]
        == manifest(first)["statistics"]["mean_rgb"]["per_channel"]
    )

    with pytest.raises(UsageError, match="mean_audio has 4 channels, and 2 in"):
        Yt8m(
            input=inputs.write_videos(tmp_path / "test0.tfrecord", 1),
            output=tmp_path / "x",
            transform_from=first,
        ).run()
