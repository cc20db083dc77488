"""Import TensorFlow and tf.Transform without changing the program that calls a job."""

import os
from typing import Any

_KERAS_SWITCH = "TF_USE_LEGACY_KERAS"


def import_tft() -> Any:
    """Returns `tensorflow_transform`. A plain import would turn `tf.keras` into Keras 2."""
    import tensorflow as tf

    was_set = _KERAS_SWITCH in os.environ
    getattr(tf.keras, "version", None)  # settles which Keras the lazy name stands for
    import tensorflow_transform as tft

    if not was_set:
        os.environ.pop(_KERAS_SWITCH, None)
    return tft
