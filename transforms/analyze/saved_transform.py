"""Loads a saved transform, and applies it to records in memory.

The functions here import TensorFlow only when they are called. The import takes seconds, and the
launcher and the decode stage import this module without needing it.
"""

import glob
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError
from shardmill.format import scaling
from shardmill.format.features import Feature
from transforms import columns as cols

_KERAS_SWITCH = "TF_USE_LEGACY_KERAS"
_LOADING = threading.Lock()  # only one thread at a time loads or traces a transform


def import_tft() -> Any:
    """Imports and returns `tensorflow_transform`.

    A plain import would switch `tf.keras` to Keras 2, in the whole program that runs the job.
    """
    import tensorflow as tf

    was_set = _KERAS_SWITCH in os.environ
    getattr(tf.keras, "version", None)  # `tf.keras` is lazy, and this first use fixes its version
    import tensorflow_transform as tft

    if not was_set:
        os.environ.pop(_KERAS_SWITCH, None)
    return tft


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """Returns a temporary folder without `*`, `?` or `[` in its path.

    TensorFlow takes the path of a SavedModel for a glob pattern.
    """
    parent = "/tmp" if glob.has_magic(tempfile.gettempdir()) else None
    return tempfile.TemporaryDirectory(prefix="shardmill-", dir=parent)


def loaded(files: Mapping[str, bytes], folder: str) -> Any:
    """Writes a saved transform to a local folder, and returns tf.Transform's loader for it.

    Args:
        files: The content of each of the transform's files, by its relative path.
        folder: A `scratch_folder`, which must exist for as long as the loader is used.
    """
    for name, data in files.items():
        os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        with open(os.path.join(folder, name), "wb") as file:
            file.write(data)
    with _LOADING:
        return import_tft().saved.saved_transform_io_v2.SavedModelLoader(f"{folder}/transform_fn")


class SavedTransform:
    """A saved transform that takes and returns NumPy columns. Several threads may call it at once.

    Args:
        files: The content of `transform_fn/` and `transformed_metadata/`, by relative path.
        schema: The features as the job declared them, before the transform.
    """

    def __init__(self, files: Mapping[str, bytes], schema: Schema) -> None:
        self._inputs = schema.transform_inputs
        # The folder is kept, because TensorFlow may read a vocabulary from it at any later time.
        self._folder = scratch_folder()
        self._loader = loaded(files, self._folder.name)
        self._traced: dict[tuple[str, ...], Callable[[dict[str, Any]], dict[str, Any]]] = {}

    def __call__(self, columns: cols.Columns) -> cols.Columns:
        """Takes staged columns, and returns every output that can be computed from them.

        Raises:
            JobError: An operation of the transform fails on these records.
        """
        given = {
            name: self._tensor(name, columns[name]) for name in self._inputs if name in columns
        }
        result = {}
        for name, tensor in self._apply(given).items():
            if hasattr(tensor, "flat_values"):
                lengths = tensor.row_lengths().numpy()
                result[name] = cols.with_lengths(tensor.flat_values.numpy(), lengths)
            elif tensor.dtype == "string":
                result[name] = tensor.numpy()
            else:
                result[name] = np.asarray(memoryview(tensor))  # `numpy()` would copy the values
        return result

    def _apply(self, given: dict[str, Any]) -> dict[str, Any]:
        """Runs the transform, which is traced once for each set of input features.

        Without that trace, the overhead of each call would be more than the work on its batch.
        """
        import tensorflow as tf

        with _LOADING:
            if tuple(given) not in self._traced:
                specs = {name: tensor_spec(self._inputs[name]) for name in given}
                function = tf.function(self._loader.apply_transform_model, autograph=False)
                self._traced[tuple(given)] = function.get_concrete_function(specs)
        try:
            return self._traced[tuple(given)](given)
        except tf.errors.InvalidArgumentError as error:
            cause = _cause_in(error.message)
            raise JobError(f"the transform fails on these records: {cause}") from None

    def _tensor(self, name: str, column: np.ndarray) -> Any:
        import tensorflow as tf

        feature = self._inputs[name]
        if not feature.varies:
            return tf.convert_to_tensor(column, feature.staged_dtype)
        is_text = feature.dtype == "string"
        flat = [text for row in column for text in row] if is_text else cols.flat_values(column)
        values = tf.convert_to_tensor(flat, feature.staged_dtype)
        lengths = np.array([len(row) for row in column], np.int64)
        return tf.RaggedTensor.from_row_lengths(values, lengths)


def _cause_in(message: str) -> str:
    """Returns the line of a TensorFlow error that says what went wrong."""
    lines = [line for line in message.splitlines() if line.strip()]
    for line, next_line in itertools.pairwise(lines):
        if "[[{{" in next_line:  # the cause is followed by a line such as `[[{{node Substr}}]]`
            return line
    return lines[-1]


# Staged features as tensors, for the analysis, a user's `preprocessing_fn` and serving.


def dequantized(feature: Feature, staged: Mapping[str, Any]) -> Any:
    """Returns a feature's dequantized values, with zero for padding and no-data.

    Args:
        staged: A batch of dense or ragged tensors by name, in their staged units. It has the
            feature, and the features that give its length, its mask or its shift.
    """
    import tensorflow as tf

    batch = scaling.flattened(feature, staged) if feature.varies else staged
    is_plain = not (feature.is_affine or feature.companions) and feature.nodata is None
    if feature.encoding == "raw" or not feature.analyzed or is_plain:
        result = scaling.read_back(feature, batch, tf)
    else:
        scale, offset = np.array(feature.scale), np.array(feature.offset)
        result = scaling.scaled(feature, batch, scale, offset, tf)
    return staged[feature.name].with_flat_values(result) if feature.varies else result


def tensor_spec(feature: Feature, name: str | None = None) -> Any:
    """Returns the spec of a staged batch of the feature. It is ragged if the length varies."""
    import tensorflow as tf

    shape = [None, *feature.shape]
    if feature.varies:
        return tf.RaggedTensorSpec(shape, feature.staged_dtype, ragged_rank=1)
    return tf.TensorSpec(shape, feature.staged_dtype, name)
