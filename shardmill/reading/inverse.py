"""Converts the values that a model sees back to the units and class ids of the source."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from shardmill.format.manifest import read_manifest


def unscale(
    path: storage.PathLike,
    values: Mapping[str, Any],
    *,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Undoes a data set's `--normalize`, and returns the values in the units of its statistics.

    Padding and no-data stay zero. If `values` includes a feature's length feature, the length says
    which steps are padding. Otherwise a step of exact zeros counts as padding. In a feature that
    can have no-data, an exact zero counts as no-data.

    Args:
        path: The data set's folder or URL.
        values: An example or a batch, as a dict of arrays or tensors. Normalized features come back
            as float32, and all others come back unchanged.
        version: The number of the data set's version. By default it is the newest.
        storage_options: The arguments of the store's client, as in `shardmill.load`.

    Example:
        example = next(shardmill.iter_examples("out/har", "train"))
        acceleration = shardmill.unscale("out/har", example)["acc"]
    """
    manifest = read_manifest(path, version, storage_options=storage_options)
    normalization = manifest["transform"]["normalization"]
    features = manifest.features
    result = dict(values)
    for name in values.keys() & normalization.keys() & features.keys():
        applied = normalization[name]
        result[name] = _unscaled(features[name], values, applied["scale"], applied["offset"])
    return result


def _unscaled(feature: Feature, batch: Mapping[str, Any], scale: Any, offset: Any) -> Any:
    """Returns `(values - offset) / scale` for one feature, with 0 for padding and no-data."""
    given = batch[feature.name]
    is_list = isinstance(given, list) and len(given) > 0
    if feature.varies and is_list and np.ndim(given[0]) >= len(feature.shape):
        # This is a batch from `iter_examples`, which has an array for each record.
        return [_unscaled(feature, {feature.name: row}, scale, offset) for row in given]
    xp: Any = sys.modules["tensorflow"] if _is_tensor(given) else np
    is_ragged = hasattr(given, "flat_values")
    if xp is np:
        names = (feature.name, feature.length or "")
        batch = {name: np.asarray(batch[name]) for name in names if name in batch}
    dense = given.flat_values if is_ragged else batch[feature.name]
    scale, offset, rank = np.array(scale), np.array(offset), len(feature.shape)
    if feature.num_channels > 1 and dense.shape[-1] == 1:
        # The reader's option `channel_axis` has added an axis behind the channels.
        scale, offset, rank = scale[..., None], offset[..., None], rank + 1
    restored = scaling.cast((scaling.cast(dense, "float64", xp) - offset) / scale, "float32", xp)
    if feature.shape and not is_ragged:
        # The reader's options may have changed the number of steps.
        shape = tuple(dense.shape[-rank:])
        feature = dataclasses.replace(feature, shape=shape, axes=())
    real = padding.real_values_after_scaling(feature, {**batch, feature.name: dense}, xp)
    if real is not None:
        restored = xp.where(real, restored, np.float32(0))
    return given.with_flat_values(restored) if is_ragged else restored


def original_class_ids(
    path: storage.PathLike,
    labels: Any,
    *,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> np.ndarray:
    """Returns the ids that labels have in the source's class list, as an int64 array.

    Args:
        path: The data set's folder or URL.
        labels: Labels or predicted class indices, as whole numbers in any shape. The label -1 stays
            -1.
        version: The number of the data set's version. By default it is the newest.
        storage_options: The arguments of the store's client, as in `shardmill.load`.

    Raises:
        ValueError: The data set has no class ids of its own, or a label is out of range.

    Example:
        example = next(shardmill.iter_examples("out/tiles", "eval"))
        ids = shardmill.original_class_ids("out/tiles", example["labels"])
    """
    class_ids = read_manifest(path, version, storage_options=storage_options).json.get("class_ids")
    if class_ids is None:
        raise ValueError(
            f"{path} has no class ids of its own. Its labels already are the ids of the source."
        )
    return ids_of(class_ids, labels)


def ids_of(class_ids: Sequence[int], labels: Any, no_label: int = -1) -> np.ndarray:
    """Returns each label's entry in `class_ids`, as int64. The label -1 becomes `no_label`."""
    indices = np.asarray(labels)
    if indices.dtype.kind not in "iu" or ((indices < -1) | (indices >= len(class_ids))).any():
        raise ValueError(
            f"The labels must be whole numbers from -1 to {len(class_ids) - 1}. "
            "If you have class scores, take the argmax first."
        )
    return np.asarray(np.array([*class_ids, no_label], np.int64)[indices])


def _is_tensor(value: Any) -> bool:
    return "tensorflow" in sys.modules and sys.modules["tensorflow"].is_tensor(value)
