"""Turns raw input into the same features that a model saw in training.

`transform` does so in Python, with the job's own decoding. `module` does so in TensorFlow
operations, and `exporting` saves those operations together with a Keras model.
"""

from beam_jobs.serving.transform import Transform, load_transform

__all__ = ["Transform", "load_transform"]
