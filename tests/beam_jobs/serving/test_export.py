import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import beam_jobs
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
