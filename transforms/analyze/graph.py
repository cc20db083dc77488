"""The tf.Transform `preprocessing_fn` that every job shares: analyze, dequantize, normalize.

The analyzers add up the reductions that decoding has made, or, behind a job's own step, those of
what that gives.

Each analyzer costs start-up time, so all features' channels are joined into one row, three
analyzers run over it, and the overall statistics are derived from the channels'. The scaling is
built from those, because `tft.scale_by_min_max` and its kin turn into a sigmoid, without a word,
where a feature is constant.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from schemas.dataset import Schema
from shardmill.format import scaling
from shardmill.format.features import Feature
from transforms.analyze.analysis import Scaling
from transforms.analyze.tensor_reduction import reduced
from transforms.analyze.tensorflow_import import import_tft
from transforms.analyze.totals import totals
from transforms.decode import reduction

tft = import_tft()

# Only the analysis gives this input: [records, analyzed features]. Bit 0 says whether a row has
# the feature. The bits above it hold the row's stamp, which as an input of its own would change
# the saved transform's signature.
PRESENT = "present_features"
# Nor this one: [1, 5, 2 * columns], a run's reduction. The first half is empty unless the run's
# split is analyzed.
REDUCED = "reduced_features"
# This output is a serialized tensor for each row of PRESENT that holds one of the requests.
# tf.Transform returns only the outputs whose inputs it is given, so users never see it.
TABLE = "figures"  # its name in the transforms that have been saved
REQUESTS = (-1, -2, -3)  # for the table of statistics, the stamps' total, and the total reduction


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """Called as a `preprocessing_fn`.

    Attributes:
        own_fn: The job's step, which comes first.
        given: [len(measurement.NAMES), channels] from another run, to scale by.
    """

    schema: Schema
    settings: Scaling
    own_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    given: np.ndarray | None = None

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        features = self.schema.analyzed
        total = stamped = tf.zeros([0], tf.float64)
        if not features:
            return _on_request(inputs, tf.zeros([12, 0], tf.float64), stamped, total)
        batch = dict(inputs)
        if self.own_fn:
            batch |= _checked(self.own_fn({name: batch[name] for name in features}), features)

        owners = np.repeat(np.arange(len(features)), [f.num_channels for f in features.values()])
        scale, offset = (
            np.concatenate(
                [np.broadcast_to(getattr(f, key), f.num_channels) for f in features.values()]
            )
            for key in ("scale", "offset")
        )
        if self.own_fn:
            total, stamped = totals(_of_records(self.schema, batch), batch[PRESENT][:, 0] // 2)
            channels, rounding = _dequantized(total, scale, offset)
        else:
            total, stamped = _of_reductions(inputs)
            spans = reduction.column_spans(features).values()
            analyzed = [total[:, s.start : s.stop - reduction.RECORD_COLUMNS] for s in spans]
            channels, rounding = _dequantized(tf.concat(analyzed, 1), scale, offset)
        if self.given is not None:
            channels, rounding = tf.unstack(tf.constant(self.given)), 0.0
        overall = _overall(channels, rounding, owners)
        factor, shift = _normalization(
            channels if self.settings.per_channel else overall, self.settings
        )
        table = tf.stack([*channels, *overall, factor, shift])

        sizes = np.bincount(owners)
        scales, offsets = tf.split(factor * scale, sizes), tf.split(factor * offset + shift, sizes)
        return _on_request(inputs, table, stamped, total) | {
            name: self._transformed(feature, batch, scales[index], offsets[index])
            for index, (name, feature) in enumerate(features.items())
        }

    def _transformed(self, feature: Feature, batch: dict[str, Any], scale: Any, offset: Any) -> Any:
        values = batch[feature.name]
        plain = feature.staged_dtype == "float32" and not feature.is_affine
        if plain and self.settings.normalize == "none" and not feature.companions:
            return tf.identity(values)
        if not feature.varies:
            return scaling.scaled(feature, batch, scale, offset, tf)
        flat = scaling.flattened(feature, batch)
        return values.with_flat_values(scaling.scaled(feature, flat, scale, offset, tf))


@tf.autograph.experimental.do_not_convert
def measuring(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A `preprocessing_fn` that only adds up reductions, where the transform is made elsewhere."""
    total, stamped = _of_reductions(inputs)
    return _on_request(inputs, tf.zeros([0], tf.float64), stamped, total)


def _of_reductions(inputs: Mapping[str, Any]) -> tuple[tf.Tensor, tf.Tensor]:
    return totals(inputs[REDUCED][0], inputs[PRESENT][:, 0] // 2)


def _on_request(inputs: Mapping[str, Any], *results: tf.Tensor) -> dict[str, Any]:
    answers = tf.stack(["", *map(tf.io.serialize_tensor, results)])
    return {TABLE: tf.gather(answers, tf.clip_by_value(-inputs[PRESENT][:, 0], 0, len(results)))}


def _checked(outputs: dict[str, Any], features: Mapping[str, Feature]) -> dict[str, Any]:
    for name, tensor in outputs.items():
        feature = features.get(name)
        if feature is None or feature.encoding == "raw":
            raise ValueError(f"preprocessing_fn gives {name!r}, which is no analyzed float feature")
        if tensor.dtype != tf.float32 or not tensor.shape[1:].is_compatible_with(feature.shape):
            raise ValueError(f"preprocessing_fn must keep {name!r} float32 {list(feature.shape)}")
    return outputs


def _of_records(schema: Schema, batch: dict[str, Any]) -> tf.Tensor:
    """One batch's reduction, of the channels alone."""
    per_feature = []
    for index, (name, feature) in enumerate(schema.analyzed.items()):
        in_every_row = all(name in group for group in schema.groups.values())
        present = None if in_every_row else batch[PRESENT][:, index] % 2 == 1
        per_feature.append(tf.stack(reduced(feature, batch, present)))
    return tf.concat(per_feature, 1)


def _dequantized(
    total: tf.Tensor, scale: np.ndarray, offset: np.ndarray
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """`measurement.NAMES` for each channel, and what rounding took off each mean."""
    low, high, count, above, m2 = tf.unstack(total)
    start = tf.where(count > 0, low, tf.zeros_like(low)) * scale + offset
    mean = start + above * scale
    rounding = (start - mean) + above * scale
    std = tf.sqrt(tf.math.divide_no_nan(m2, count)) * np.abs(scale)
    low, high = tf.where(scale < 0, high, low), tf.where(scale < 0, low, high)
    return [count, low * scale + offset, high * scale + offset, mean, std], rounding


def _overall(channels: list[tf.Tensor], rounding: Any, owners: np.ndarray) -> list[tf.Tensor]:
    """The same statistics over whole features, repeated for each of a feature's channels."""
    count, low, high, mean, std = channels

    def over(operation: Callable[..., tf.Tensor], values: tf.Tensor) -> tf.Tensor:
        return tf.gather(operation(values, owners), owners)

    total = over(tf.math.segment_sum, count)
    share = tf.math.divide_no_nan(count, total)
    low, high = over(tf.math.segment_min, low), over(tf.math.segment_max, high)
    middle = over(tf.math.segment_sum, share * mean)
    # Far from zero, the means' last digits are not small next to the spread.
    apart = (mean - middle) + rounding
    apart -= over(tf.math.segment_sum, share * apart)
    spread = tf.sqrt(over(tf.math.segment_sum, share * (std**2 + apart**2)))
    constant = low == high
    spread = tf.where(constant, tf.zeros_like(spread), spread)
    return [total, low, high, tf.where(constant, low, middle), spread]


def _normalization(statistics: list[tf.Tensor], settings: Scaling) -> tuple[tf.Tensor, tf.Tensor]:
    """The factor and shift that normalize a dequantized value.

    A constant is moved to the middle and not stretched, so the scaling can always be undone. With
    no values to go by, nothing changes.
    """
    count, low, high, mean, std = statistics
    one, zero = tf.ones_like(count), tf.zeros_like(count)
    if settings.normalize == "none":
        return one, zero
    if settings.normalize == "minmax":
        start, end = settings.range
        factor = tf.where(high > low, (end - start) / (high - low), one)
        shift = tf.where(high > low, start - low * factor, (start + end) / 2 - low)
    else:
        factor = tf.where(std > 0, 1 / std, one)
        shift = -mean * factor
    return factor, tf.where(count > 0, shift, zero)
