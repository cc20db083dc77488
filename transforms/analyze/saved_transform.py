"""Import TensorFlow and tf.Transform without changing the program that calls a job."""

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
from transforms import columns as cols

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


# Load a saved transform from anywhere, and apply it to columns.


_LOADING = threading.Lock()


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """A local folder that TensorFlow can use: it takes a SavedModel's path for a pattern."""
    parent = "/tmp" if glob.has_magic(tempfile.gettempdir()) else None
    return tempfile.TemporaryDirectory(prefix="shardmill-", dir=parent)


def loaded(files: Mapping[str, bytes], folder: str) -> Any:
    """tf.Transform's loader. The files go into `folder`, which must last as long as it does."""
    for name, data in files.items():
        os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
        with open(os.path.join(folder, name), "wb") as file:
            file.write(data)
    with _LOADING:
        return import_tft().saved.saved_transform_io_v2.SavedModelLoader(f"{folder}/transform_fn")


class SavedTransform:
    """
    Args:
        files: The content of `transform_fn/` and `transformed_metadata/`, by relative path.
        schema: What the job declared.
    """

    def __init__(self, files: Mapping[str, bytes], schema: Schema) -> None:
        self._inputs = schema.transform_inputs
        self._folder = scratch_folder()  # a vocabulary's table may be filled from it at any time
        self._loader = loaded(files, self._folder.name)
        self._traced: dict[tuple[str, ...], Callable[[dict[str, Any]], dict[str, Any]]] = {}

    def __call__(self, columns: cols.Columns) -> cols.Columns:
        """The finished values of all that can be computed from `columns`."""
        given = {
            name: self._tensor(name, columns[name]) for name in self._inputs if name in columns
        }
        result = {}
        for name, tensor in self._apply(given).items():
            if hasattr(tensor, "flat_values"):
                result[name] = cols.with_lengths(
                    tensor.flat_values.numpy(), tensor.row_lengths().numpy()
                )
            elif tensor.dtype == "string":
                result[name] = tensor.numpy()
            else:
                result[name] = np.asarray(memoryview(tensor))
        return result

    def _apply(self, given: dict[str, Any]) -> dict[str, Any]:
        """Traced once for each set of features: a plain call costs more than a batch's work."""
        import tensorflow as tf

        from transforms.analyze.step_inputs import tensor_spec

        with _LOADING:
            if tuple(given) not in self._traced:
                specs = {name: tensor_spec(self._inputs[name]) for name in given}
                function = tf.function(self._loader.apply_transform_model, autograph=False)
                self._traced[tuple(given)] = function.get_concrete_function(specs)
        try:
            return self._traced[tuple(given)](given)
        except tf.errors.InvalidArgumentError as error:
            lines = [line for line in error.message.splitlines() if line.strip()]
            cause = next((a for a, b in itertools.pairwise(lines) if "[[{{" in b), lines[-1])
            raise JobError(f"the transform fails on these records: {cause}") from None

    def _tensor(self, name: str, column: np.ndarray) -> Any:
        import tensorflow as tf

        feature = self._inputs[name]
        if not feature.varies:
            return tf.convert_to_tensor(column, feature.staged_dtype)
        is_text = feature.dtype == "string"
        flat = [text for row in column for text in row] if is_text else cols.flat_values(column)
        values = tf.convert_to_tensor(flat, feature.staged_dtype)
        return tf.RaggedTensor.from_row_lengths(
            values, np.array([len(r) for r in column], np.int64)
        )
