"""`preprocessing_fn`, `--preprocess`, percentiles and `--clip`."""

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from beam_jobs import Feature, FileJob, Har, JobError, Schema, Yt8m, load_transform, serving_module
from beam_jobs.cli import main
from tests import inputs
from tests.inputs import write_files
from tests.outputs import manifest
from transforms.analyze.saved_transform import import_tft
from transforms.analyze.step_tracing import traced
from transforms.analyze.user_step import UserStep

STEP = """\
import tensorflow as tf
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    rgb = inputs["mean_rgb"]
    return dict(
        inputs,
        mean_rgb=tf.nn.l2_normalize(rgb, -1),
        mean_audio=None,
        components=tf.matmul(rgb, tft.pca(rgb, 2, tf.float32)),
        bucket=tft.bucketize(rgb[:, 0], 2, epsilon=0.001),
        ending=tft.compute_and_apply_vocabulary(tf.strings.substr(inputs["id"], -1, 1)),
        label_names=tf.strings.as_string(inputs["labels"]),
        ranks=tft.compute_and_apply_vocabulary(tf.strings.as_string(inputs["labels"])),
    )
"""


def examples(folder, split="train/all"):
    return {e["id"]: e for e in shardmill.load(folder, split).as_numpy_iterator()}


def pooled(number):
    return inputs.dequantized(inputs.frames(number, 11 + number % 7)).mean(0)


def check_step(out, count):
    found = examples(out)
    rgb = np.array([pooled(n) for n in range(count)])
    own = {name: np.array([found[b"v%d" % n][name] for n in range(count)]) for name in found[b"v0"]}
    assert "mean_audio" not in own and own["label_names"].tolist() == [
        [b"%d" % (n % 5)] for n in range(count)
    ]
    np.testing.assert_allclose(
        own["mean_rgb"], rgb / np.linalg.norm(rgb, axis=1)[:, None], atol=1e-5
    )
    axes = np.linalg.svd(rgb[:20] - rgb[:20].mean(0))[2][:2]
    np.testing.assert_allclose(abs(own["components"]), abs(rgb @ axes.T), atol=1e-3)
    assert own["bucket"].tolist() == (rgb[:, 0] >= np.sort(rgb[:20, 0])[10]).tolist()
    assert own["ending"].tolist() == [9 - n % 10 for n in range(count)]
    return found


def test_any_step_goes_through_appends_transform_from_and_serving(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    step = write_files(tmp_path, {"step.py": STEP}) / "step.py"
    options = {"input": source, "views": "all", "normalize": "none"}
    inputs.write_videos(source / "train0.tfrecord", 20)
    Yt8m(output=out, preprocess=step, **options).run()
    assert {*manifest(out)["statistics"]} == {"mean_rgb", "std_rgb", "std_audio", "components"}
    inputs.write_videos(source / "train1.tfrecord", 3, first=20)
    Yt8m(output=out, preprocess=step, append=True, **options).run()
    Yt8m(output=tmp_path / "other", transform_from=out, **options).run()
    check_step(tmp_path / "other", 23)
    stored = check_step(out, 23)[b"v21"]
    assert main(["verify", str(out)]) == main(["info", str(out)]) == 0
    assert main(["report", str(out), "--output", str(tmp_path / "report.html")]) == 0

    video = inputs.video("v21", 11, 21)
    served = load_transform(out)(video)
    module = serving_module(out)
    tf.saved_model.save(module, str(tmp_path / "saved"))
    exported = tf.saved_model.load(str(tmp_path / "saved")).serve(tf.constant([video]))
    assert served.keys() == stored.keys() - {"labels", "label_names", "ranks"}
    for name in ("mean_rgb", "components", "bucket", "ending"):
        np.testing.assert_allclose(served[name][0], stored[name], atol=1e-6)
        np.testing.assert_allclose(exported[name][0], stored[name], atol=1e-4)
    spec = import_tft().TFTransformOutput(str(out)).raw_feature_spec()
    assert spec["mean_rgb"] == tf.io.FixedLenFeature([8], tf.float32)

    step.write_text(STEP.replace("rgb, 2", "rgb, 3"))
    with pytest.raises(JobError, match="1 changed input: .*step.py"):
        Yt8m(output=out, preprocess=step, **options).run()
    with pytest.raises(JobError, match="was not made with this --preprocess"):
        Yt8m(output=out, preprocess=step, append=True, **options).run()


class Standardized(Har):
    def preprocessing_fn(self, given):
        assert list(given) == ["acc", "gyro"]
        tft, real = import_tft(), given.without_padding("acc")
        return {
            "acc": (given["acc"] - tft.mean(real)) / tf.sqrt(tft.var(real)),
            "energy": tf.math.log(tf.reduce_sum(given["gyro"] ** 2, -1)),
        }


def test_padding_is_left_out_and_comes_out_zero(tmp_path):
    files = {f"train/{n}.csv": inputs.csv_line(inputs.har_values(n, length=8)) for n in range(6)}
    Standardized(
        input=write_files(tmp_path / "in", files), output=tmp_path / "out", normalize="none"
    ).run()
    batch = next(shardmill.load(tmp_path / "out", "train", batch_size=6).as_numpy_iterator())
    assert (batch["acc"][:, :8].mean(), batch["acc"][:, :8].std()) == pytest.approx(
        (0, 1), abs=1e-4
    )
    assert not batch["acc"][:, 8:].any() and not batch["energy"][:, 8:].any()
    energy = np.log((batch["gyro"][:, :8] ** 2).sum(-1))
    np.testing.assert_allclose(batch["energy"][:, :8], energy, rtol=1e-5)
    assert manifest(tmp_path / "out")["statistics"]["energy"]["count"] == 48


def test_a_step_sees_reflectances_and_integers_are_clipped_at_percentiles(tmp_path):
    arrays = inputs.write_scene(tmp_path / "in/S2A_20230601T100031_N0509_R122", 0, size=24)
    step = "def preprocessing_fn(x): return {'red': x['x10'][..., 2:3] + 1, 'x60': None}"
    write_files(tmp_path, {"step.py": step})
    flags = [
        "--normalize",
        "percentile",
        "--percentiles",
        "10",
        "90",
        "--range",
        "0",
        "1",
        "--per-channel",
        "--clip",
    ]
    paths = ["--input", "in", "--output", "out", "--preprocess", "step.py"]
    assert (
        main(["sentinel2", *flags, *(p if p[0] == "-" else str(tmp_path / p) for p in paths)]) == 0
    )
    values = np.where(arrays["x10"] > 0, (arrays["x10"] - 1000) / 1e4, np.nan)
    low, high = np.nanpercentile(values, [10, 90], axis=(0, 1))
    expected = np.nan_to_num(((values - low) / (high - low)).clip(0, 1))
    out = tmp_path / "out"
    for [example] in shardmill.iter_examples(out, "train"), shardmill.load(out, "train"):
        np.testing.assert_allclose(example["x10"][0], expected, atol=1e-5)
        np.testing.assert_allclose(example["red"][0], expected[..., 2:3], atol=1e-5)
        assert "x60" not in example
    assert manifest(out)["splits"]["train"]["features"]["x10"]["stored_dtype"] == "uint16"
    assert manifest(out)["statistics"]["red"]["max"] == pytest.approx(np.nanmax(values[..., 2]) + 1)


@pytest.mark.parametrize(
    ("make", "is_padded"),
    [
        (lambda given, x: tf.norm(x[..., ::-1], axis=-1) + tf.zeros_like(x)[:, :, 0], True),
        (lambda given, x: tf.reshape(x, [-1, 4, 2, 2]), True),
        (lambda given, x: x @ tf.ones([4, 2]), True),
        (lambda given, x: given.with_padding_of("x", tf.tensordot(x, tf.ones([4, 2]), 1)), True),
        (lambda given, x: tf.reduce_max(x, 1), False),
        (lambda given, x: tf.reshape(x, [-1, 16])[:, :4], False),
        (lambda given, x: tf.reverse(x, [1]), False),
        (lambda given, x: x[:, ::-1], False),
        (lambda given, x: tf.transpose(x, [0, 2, 1]), False),
    ],
)
def test_sizes_that_are_equal_by_chance_make_no_padding(make, is_padded):
    schema = Schema.of([Feature("x", shape=(4, 4), length="n"), Feature("n", "int64")])
    step = UserStep("step.py", lambda given: {"y": make(given, given["x"])})
    assert traced(step, schema).outputs["y"].padded_like == ["x"] * is_padded


@pytest.mark.parametrize(
    ("make", "is_padded"),
    [
        (lambda x: x - tf.reduce_mean(x, 1, keepdims=True), True),
        (lambda x: tf.reverse(x, [-1])[..., ::-1] + 1, True),
        (lambda x: tf.reverse(tf.cumsum(x[:, ::-1], 1), [1]), True),
        (lambda x: tf.reverse(x, [1]) + 1, False),
        (lambda x: x[:, ::-1], False),
        (lambda x: tf.roll(x, 2, -2), False),
    ],
)
def test_an_input_that_is_replaced_by_moved_steps_loses_none_to_its_padding(make, is_padded):
    schema = Schema.of([Feature("x", shape=(4, 4), length="n"), Feature("n", "int64")])
    step = UserStep("step.py", lambda given: {"x": make(given["x"])})
    assert traced(step, schema).outputs["x"].padded_like == ["x"] * is_padded


class Tags(FileJob):
    name = "tags"
    preprocessing_inputs = ("tags",)

    def schema(self):
        return Schema.of([Feature("tags", "string", (None,)), Feature("id", "string")])

    def records(self, source):
        for _, line in source.lines():
            yield {"tags": line.split(), "id": line}

    def preprocessing_fn(self, given):
        [tags] = given.values()
        return {"tags": import_tft().compute_and_apply_vocabulary(tags)}


def test_a_job_without_floats_names_its_inputs(tmp_path):
    source = write_files(tmp_path / "in", {"train/a": "a b b\nb\n", "test/b": "a c\n"})
    Tags(input=source, output=tmp_path / "out").run()
    found = {key: e["tags"].tolist() for key, e in examples(tmp_path / "out", "*").items()}
    assert found == {b"a b b": [1, 0, 0], b"b": [0], b"a c": [1, -1]}


def test_clip_holds_other_splits_within_the_analyzed_range(tmp_path):
    for name, values in {"train": [1, 2, 3], "test": [-5, 2.5, 9]}.items():
        records = (inputs.example({"id": b"%d" % v, "mean_rgb": np.float32([v])}) for v in values)
        inputs.write_records(tmp_path / f"in/{name}0.tfrecord", records)
    Yt8m(input=tmp_path / "in", output=tmp_path / "out", normalize="zscore", clip=True).run()
    found = sorted(e["mean_rgb"][0] for e in examples(tmp_path / "out", "test*").values())
    np.testing.assert_allclose(found, np.array([-1, 0.5, 1]) / np.std([1, 2, 3]), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {'a': x['mean_rbg']}", "step.py: line 3: KeyError: 'mean_rbg'"),
        ("return {", "step.py: line 3: SyntaxError"),
        ("return {'a': x['mean_rgb'] + x['mean_audio']}", "line 3: ValueError: Dimensions must"),
        ("return [x]", "must return a dict"),
        ("return {'a': tf.reduce_sum(x['mean_rgb'], 0)}", "with the batch as its first axis"),
        ("return {'labels': x['labels'] + 1}", "is the label"),
        ("return {'audio': None}", "is None, and no feature"),
    ],
)
def test_a_dry_run_names_the_error(tmp_path, body, message):
    write_files(
        tmp_path, {"step.py": f"import tensorflow as tf\ndef preprocessing_fn(x):\n  {body}\n"}
    )
    source = inputs.write_videos(tmp_path / "train0.tfrecord", 2)
    job = Yt8m(input=source, output=tmp_path / "out", preprocess=tmp_path / "step.py", dry_run=True)
    with pytest.raises(JobError, match=message):
        job.run()


def test_a_narrow_channel_far_from_zero_gets_its_own_percentiles(tmp_path):
    values = np.random.default_rng(0).normal(size=(2500, 128)).astype(np.float32)
    values[:, 0] = 1000 + 0.03 * values[:, 0]
    values[7, 0] = 0
    records = (inputs.example({"id": b"%d" % n, "mean_rgb": row}) for n, row in enumerate(values))
    inputs.write_records(tmp_path / "in/train0.tfrecord", records)
    out = tmp_path / "out"
    Yt8m(input=tmp_path / "in", output=out, normalize="percentile", per_channel=True).run()
    found = manifest(out)["transform"]["normalization"]["mean_rgb"]["percentiles"]
    np.testing.assert_allclose(found, np.percentile(np.float64(values), (2, 98), 0), rtol=1e-12)
