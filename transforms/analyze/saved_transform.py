"""Load a saved transform from anywhere, and apply it to columns."""

import glob
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from schemas.dataset import Schema
from transforms import columns as cols
from transforms.analyze.tensorflow_import import import_tft

_LOADING = threading.Lock()


def scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    """A local folder that TensorFlow can use: it takes a SavedModel's path for a pattern."""
    parent = "/tmp" if glob.has_magic(tempfile.gettempdir()) else None
    return tempfile.TemporaryDirectory(prefix="shardmill-", dir=parent)


class SavedTransform:
    """
    Args:
        files: The content of `transform_fn/` and `transformed_metadata/`, by relative path.
        schema: What the job declared.
    """

    def __init__(self, files: Mapping[str, bytes], schema: Schema) -> None:
        self._inputs = schema.transform_inputs
        with _LOADING, scratch_folder() as folder:
            tft = import_tft()
            for name, data in files.items():
                os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
                with open(os.path.join(folder, name), "wb") as file:
                    file.write(data)
            loader = tft.saved.saved_transform_io_v2.SavedModelLoader(f"{folder}/transform_fn")
        self._loader = loader
        self._traced: dict[tuple[str, ...], Callable[[dict[str, Any]], dict[str, Any]]] = {}

    def __call__(self, columns: cols.Columns) -> cols.Columns:
        """The analyzed features among `columns`, dequantized and normalized."""
        given = {
            name: self._tensor(name, columns[name]) for name in self._inputs if name in columns
        }
        result = {}
        for name, tensor in self._apply(given).items():
            if self._inputs[name].varies:
                result[name] = cols.as_records(tensor.flat_values.numpy(), columns[name])
            else:
                result[name] = np.asarray(memoryview(tensor))
        return result

    def _apply(self, given: dict[str, Any]) -> dict[str, Any]:
        """Traced once for each set of features: a plain call costs more than a batch's work."""
        import tensorflow as tf

        with _LOADING:
            if tuple(given) not in self._traced:
                specs = {name: self._spec(name) for name in given}
                function = tf.function(self._loader.apply_transform_model, autograph=False)
                self._traced[tuple(given)] = function.get_concrete_function(specs)
        return self._traced[tuple(given)](given)

    def _spec(self, name: str) -> Any:
        import tensorflow as tf

        feature = self._inputs[name]
        shape = [None, *feature.shape]
        if feature.varies:
            return tf.RaggedTensorSpec(shape, feature.staged_dtype, ragged_rank=1)
        return tf.TensorSpec(shape, feature.staged_dtype)

    def _tensor(self, name: str, column: np.ndarray) -> Any:
        import tensorflow as tf

        if not self._inputs[name].varies:
            return tf.convert_to_tensor(column)
        return tf.RaggedTensor.from_row_lengths(cols.flat_values(column), [len(r) for r in column])
