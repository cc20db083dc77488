"""Served windows of raw values equal the records that training read."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import beam_jobs
import shardmill
from shardmill.format.features import Feature
from transforms.sensors.front_end import as_batch, for_windows

# The log has the rate of the data set, so each window is a run of ten of its rows.
ROWS = np.random.default_rng(0).normal([0, 5, 9, 100, -3], [1, 2, 3, 40, 1], (40, 5)).round(3)
RAW = {"acc": ROWS[:, :3].reshape(4, 10, 3), "gyro": ROWS[:, 3:].reshape(4, 10, 2)}
SENSORS = {name: Feature(name, shape=values.shape[1:]) for name, values in RAW.items()}


def test_python_and_the_exported_model_give_what_training_read(tmp_path):
    lines = (f"{100 * n},{','.join(map(str, row))},walk\n" for n, row in enumerate(ROWS))
    (tmp_path / "log.csv").write_text("t,x,y,z,p,q,doing\n" + "".join(lines))
    out = tmp_path / "out"
    options = {"sensor": ["acc=x,y,z", "gyro=p,q"], "columns": ["time=t", "label=doing"]}
    options |= {"time_unit": "ms", "rate": 10, "window": 1}
    beam_jobs.run("sensors", input=tmp_path / "log.csv", output=out, **options)
    records = sorted(shardmill.iter_examples(out, "train"), key=lambda record: record["start_ns"])
    trained = {name: np.stack([record[name] for record in records]) for name in RAW}
    assert np.abs(trained["gyro"]).max() < 5

    transform = beam_jobs.load_transform(out)
    each = [{name: values[n] for name, values in RAW.items()} for n in range(4)]
    for served in (transform(RAW), transform(each), beam_jobs.serving_module(out)(RAW)):
        assert set(served) == set(RAW)
        for name in RAW:
            np.testing.assert_allclose(served[name], trained[name], atol=1e-5)

    inputs = {name: keras.Input(values.shape[1:], name=name) for name, values in RAW.items()}
    model = keras.Model(inputs, keras.layers.Concatenate()(list(inputs.values())))
    beam_jobs.export(model, out, tmp_path / "model")
    exported = tf.saved_model.load(str(tmp_path / "model"))
    batch = {name: tf.constant(values, tf.float32) for name, values in RAW.items()}
    expected = np.concatenate(list(trained.values()), axis=2)
    np.testing.assert_allclose(exported.serve(batch), expected, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="input 0: acc is not finite"):
        exported.serve(batch | {"acc": batch["acc"] * np.nan})


def test_a_lone_sensor_needs_no_dict():
    acc, windows = {"acc": SENSORS["acc"]}, RAW["acc"].astype(np.float32)
    np.testing.assert_array_equal(as_batch(RAW["acc"], acc)["acc"], windows)
    np.testing.assert_array_equal(as_batch(RAW["acc"][2].tolist(), acc)["acc"], windows[2:3])
    front_end = for_windows(acc)
    assert front_end.specs[0].is_compatible_with(tf.constant(windows))
    np.testing.assert_array_equal(front_end.decode(tf.constant(windows))["acc"], windows)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"acc": RAW["acc"]}, r"each sensor: acc \[10, 3\], gyro \[10, 2\]"),
        ("0,1,2,3", "must be a dict"),
        (RAW | {"acc": RAW["acc"][0].T}, r"acc has the shape \[3, 10\], and a window is \[10, 3\]"),
        (RAW | {"acc": RAW["acc"][:2]}, "differ in batch size"),
        (RAW | {"acc": RAW["acc"] * [[[1]], [[1]], [[np.nan]], [[1]]]}, "input 2: acc is not fin"),
    ],
)
def test_a_bad_window_is_refused(raw, message):
    with pytest.raises(ValueError, match=message):
        as_batch(raw, SENSORS)
