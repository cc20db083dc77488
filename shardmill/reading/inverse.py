"""Back from what a model sees to the units and class ids of the source."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from shardmill.format.manifest import read_manifest


def unscale(path: storage.PathLike, values: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes a data set's `--normalize` on an example or a batch, as arrays or tensors.

    The result is in the units of the manifest's statistics. Other features pass through. In a
    feature that has padding or no-data, an exact zero marks them and stays zero; with its
    length feature at hand, the length decides.
    """
    manifest = read_manifest(path)
    normalization = manifest["transform"]["normalization"]
    features = manifest.features
    result = dict(values)
    for name in values.keys() & normalization.keys() & features.keys():
        line = normalization[name]
        result[name] = _unscaled(features[name], values, line["scale"], line["offset"])
    return result


def _unscaled(feature: Feature, batch: Mapping[str, Any], scale: Any, offset: Any) -> Any:
    given = batch[feature.name]
    if (
        feature.varies
        and isinstance(given, list)
        and given
        and np.ndim(given[0]) >= len(feature.shape)
    ):
        return [_unscaled(feature, {feature.name: row}, scale, offset) for row in given]
    xp: Any = sys.modules["tensorflow"] if _is_tensor(given) else np
    is_ragged = hasattr(given, "flat_values")
    if xp is np:
        batch = {
            n: np.asarray(batch[n]) for n in (feature.name, feature.length or "") if n in batch
        }
    dense = given.flat_values if is_ragged else batch[feature.name]
    scale, offset, rank = np.array(scale), np.array(offset), len(feature.shape)
    if feature.num_channels > 1 and dense.shape[-1] == 1:  # from the reader's `channel_axis`
        scale, offset, rank = scale[..., None], offset[..., None], rank + 1
    restored = scaling.cast((scaling.cast(dense, "float64", xp) - offset) / scale, "float32", xp)
    if feature.shape and not is_ragged:  # the reader's options may have changed its steps
        shape = tuple(dense.shape[-rank:])
        feature = dataclasses.replace(feature, shape=shape, axes=())
    real = padding.real_values_after_scaling(feature, {**batch, feature.name: dense}, xp)
    if real is not None:
        restored = xp.where(real, restored, np.float32(0))
    return given.with_flat_values(restored) if is_ragged else restored


def original_class_ids(path: storage.PathLike, labels: Any) -> np.ndarray:
    """Maps labels or predicted class indices to the ids of the source's class list. -1 stays."""
    class_ids = read_manifest(path).json.get("class_ids")
    if class_ids is None:
        raise ValueError(f"{path} has no class ids of its own: its labels are the source's")
    return ids_of(class_ids, labels)


def ids_of(class_ids: Sequence[int], labels: Any, no_label: int = -1) -> np.ndarray:
    """Each label's entry in `class_ids`, as int64. The label -1 becomes `no_label`."""
    indices = np.asarray(labels)
    if indices.dtype.kind not in "iu" or ((indices < -1) | (indices >= len(class_ids))).any():
        raise ValueError(
            f"labels must be whole numbers from -1 to {len(class_ids) - 1}; "
            "take the argmax of class scores first"
        )
    return np.asarray(np.array([*class_ids, no_label], np.int64)[indices])


def _is_tensor(value: Any) -> bool:
    return "tensorflow" in sys.modules and sys.modules["tensorflow"].is_tensor(value)
