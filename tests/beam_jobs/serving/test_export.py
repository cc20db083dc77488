import inspect
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import beam_jobs
import shardmill
from tests.beam_jobs.serving.conftest import audioset_clip
from tests.beam_jobs.serving.records import training_records
from tests.outputs import python
from tests.release.cases import CASES
from tests.release.values import expected

SERVER = """
import pickle, sys
for name in ("shardmill", "beam_jobs", "transforms", "schemas", "tensorflow_transform"):
    sys.modules[name] = None
import tensorflow as tf

answers, models = {}, {}
for name, batch in pickle.load(open("batches", "rb")).items():
    loaded = models[name] = tf.saved_model.load(name)
    whole = loaded.serve(tf.ragged.constant(batch) if name == "mel" else tf.constant(batch))
    [first] = loaded.signatures["serving_default"](raw=tf.constant(batch[:1])).values()
    answers[name] = whole.numpy(), first.numpy()
try:
    models["har"].signatures["serving_default"](raw=tf.constant(["1,2"]))
except tf.errors.InvalidArgumentError as error:
    answers["refusal"] = error.message
pickle.dump(answers, open("answers", "wb"))
"""


def head():
    return [keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(2)]


def functional(arrays):
    given = keras.tree.map_structure(lambda values: keras.Input(values.shape[1:]), arrays)
    flat = [keras.layers.Flatten()(values) for values in keras.tree.flatten(given)]
    return keras.Model(given, keras.Sequential(head())(keras.layers.concatenate(flat)))


class Sensors(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = keras.Sequential(head())

    def call(self, inputs):
        return self.head(inputs["acc"] - inputs["gyro"])


def test_exported_models_predict_as_in_training_without_shardmill(made, tmp_path):
    def column(name, feature, view=None):
        return np.stack([record[feature] for record in training_records(made(name), view)])

    videos = [column("frames", name, "first_half") for name in ("std_rgb", "mean_audio")]
    tiles = {name: column("tiles", name) for name in ("x10", "x60", "doy")}
    sounds = column("mel", "mel")[..., None]
    convolution = [keras.Input(sounds.shape[1:]), keras.layers.Conv2D(2, 3), *head()]
    cases = {
        "frames": (
            functional(videos),
            videos,
            {"view": "first_half", "features": ["std_rgb", "mean_audio"]},
        ),
        "har": (Sensors(), {name: column("har", name) for name in ("acc", "gyro")}, {}),
        "mel": (keras.Sequential(convolution), sounds, {"channel_axis": True}),
        "tiles": (functional(tiles), tiles, {}),
    }
    predictions = {}
    for name, (model, arrays, options) in cases.items():
        model.compile("adam", "mse", run_eagerly=True)
        model.train_on_batch(arrays, np.ones((len(made(name).raw), 2)))
        predictions[name] = model.predict_on_batch(arrays)
        beam_jobs.export(model, made(name).folder, tmp_path / name, **options)
    batches = {name: made(name).batch for name in cases}
    batches["mel"] = [sound.tolist() for sound in batches["mel"]]
    (tmp_path / "batches").write_bytes(pickle.dumps(batches))

    python(SERVER, cwd=tmp_path)

    answers = pickle.loads((tmp_path / "answers").read_bytes())
    assert "input 0: wrong count of values" in answers.pop("refusal")
    for name, wanted in predictions.items():
        np.testing.assert_allclose(answers[name][0], wanted, 0, 1e-4, err_msg=name)
        np.testing.assert_allclose(answers[name][1], wanted[:1], 0, 1e-4, err_msg=name)


def test_a_sequential_model_takes_the_feature_that_its_input_names(tmp_path):
    case = CASES["yt8m"]
    model = keras.Sequential([keras.Input((2, 8), name="rgb"), keras.layers.Identity()])
    beam_jobs.export(model, case.data, tmp_path, view="frames", max_frames=2)
    served = tf.saved_model.load(str(tmp_path)).serve(tf.constant([expected(case)["raw"]]))
    wanted = np.array(expected(case)["served"]["frames"]["rgb"])[:, :2]
    np.testing.assert_allclose(served, wanted, 0, 1e-4)


def test_a_model_of_other_features_is_refused(made, tmp_path):
    model = functional({"acc": np.ones((1, 2)), "speed": np.ones((1, 2))})
    with pytest.raises(ValueError, match="the model takes speed, and serving gives"):
        beam_jobs.export(model, made("har").folder, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def echo(shapes_and_dtypes):
    """A model that returns its inputs, so that a test sees exactly what serving feeds it."""
    given = [keras.Input(shape, dtype=dtype) for shape, dtype in shapes_and_dtypes]
    return keras.Model(given, [keras.layers.Identity(dtype=own.dtype)(own) for own in given])


def exported(model, data, path, **options):
    beam_jobs.export(model, data.folder, path, **options)
    return tf.saved_model.load(str(path))


# The videos have 3, 11 and 300 frames, so `max_frames` both pads and cuts.
SHARED_OPTIONS = [
    ("frames", "frames", {"features": ["rgb", "audio", "num_frames"], "max_frames": 100}),
    (
        "frames",
        "frames",
        {"features": ["num_frames", "rgb"], "max_frames": 5, "channel_axis": True},
    ),
    ("frames", "frames", {"features": ["num_frames"], "max_frames": 5}),
    (
        "frames",
        "all",
        {
            "features": ["std_all_rgb", "top4_rgb", "num_frames"],
            "max_frames": 5,
            "channel_axis": True,
        },
    ),
    ("har", None, {"features": ["acc", "length"], "max_frames": 5, "channel_axis": True}),
    ("mel", None, {"features": ["mel", "num_frames"], "max_frames": 5, "channel_axis": True}),
    (
        "tiles",
        None,
        {"features": ["x10", "doy", "num_observations"], "max_frames": 2, "channel_axis": True},
    ),
]


def test_every_option_that_export_shares_with_load_is_compared():
    of_export, of_load = (
        inspect.signature(f).parameters for f in (beam_jobs.export, shardmill.load)
    )
    compared = {name for _, _, options in SHARED_OPTIONS for name in options}
    assert of_export.keys() & of_load.keys() == compared | {"path", "storage_options"}


@pytest.mark.parametrize(("name", "view", "options"), SHARED_OPTIONS)
def test_the_model_is_fed_what_load_gives(made, tmp_path, name, view, options):
    data, features = made(name), options["features"]
    loading = options | {"features": [data.key, *features], "batch_size": 99}
    [loaded] = shardmill.load(data.folder, f"*/{view}" if view else "*", **loading)
    keys = [key.decode() if isinstance(key, bytes) else key for key in loaded[data.key].numpy()]
    model = echo((loaded[n].shape[1:], loaded[n].dtype.name) for n in features)
    raw = [data.raw[key] for key in keys]
    batch = tf.ragged.constant([r.tolist() for r in raw]) if name == "mel" else tf.constant(raw)

    served = exported(model, data, tmp_path, view=view, **options).serve(batch)

    for feature, values in zip(features, tf.nest.flatten(served), strict=True):
        np.testing.assert_allclose(values, loaded[feature], 0, 1e-4, err_msg=feature, strict=True)


@pytest.mark.parametrize("max_frames", [0, -1, 2.5])
def test_max_frames_is_checked_as_in_load(tmp_path, max_frames):
    model = echo([((2, 8), "float32")])
    with pytest.raises(ValueError, match="max_frames must be a whole number of 1 or more"):
        beam_jobs.export(model, CASES["yt8m"].data, tmp_path, max_frames=max_frames)


def test_an_audioset_model_pools_all_frames_and_needs_no_clip_times(made, tmp_path):
    data, name = made("audioset"), "mean_audio_embedding"
    served = exported(echo([((4,), "float32")]), data, tmp_path, features=[name])
    wanted = [record[name] for record in training_records(data, "all")]
    for batch in (data.batch, [audioset_clip(seed) for seed in range(3)]):
        [values] = served.signatures["serving_default"](raw=tf.constant(batch)).values()
        np.testing.assert_allclose(values, wanted, 0, 1e-4)


def test_a_model_that_takes_a_clip_time_demands_it(made, tmp_path):
    data = made("audioset")
    served = exported(echo([((), "float32")]), data, tmp_path, features=["start_time_seconds"])
    assert np.ravel(served.serve(tf.constant(data.batch))).tolist() == [0, 30, 60]
    with pytest.raises(tf.errors.InvalidArgumentError, match="1: start_time_seconds is missing"):
        served.serve(tf.constant([data.batch[0], audioset_clip(1)]))
