"""Feed a data set straight into Keras 3."""

import keras
import tensorflow as tf

import shardmill


def accuracy_after_training(folder, epochs=12):
    """Trains a tiny model on `train`, and returns its accuracy on `eval`."""
    keras.utils.set_random_seed(0)
    options = {"batch_size": 16, "as_supervised": True, "one_hot": True, "channel_axis": True}
    training = shardmill.load(folder, "train", shuffle=True, seed=0, **options)
    specs, label = training.element_spec
    assert all(spec.shape[-1] == 1 for spec in tf.nest.flatten(specs))
    named = specs if isinstance(specs, dict) else {"x": specs}
    given = {name: keras.Input(spec.shape[1:], name=name) for name, spec in named.items()}
    # The first steps are real in every record.
    starts = [keras.layers.Flatten()(keras.ops.mean(x[:, :4], axis=1)) for x in given.values()]
    hidden = keras.layers.Dense(32, "relu")(keras.ops.concatenate(starts, axis=1))
    output = keras.layers.Dense(label.shape[-1], "softmax")(hidden)
    model = keras.Model(given if isinstance(specs, dict) else given["x"], output)
    model.compile(keras.optimizers.Adam(0.01), "categorical_crossentropy", metrics=["accuracy"])
    model.fit(training, epochs=epochs, verbose=0)
    return model.evaluate(shardmill.load(folder, "eval", **options), verbose=0)[1]
