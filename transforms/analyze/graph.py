"""The tf.Transform `preprocessing_fn` that every job shares: analyze, dequantize, normalize.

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
from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms.analyze.analysis import Scaling
from transforms.analyze.tensorflow_import import import_tft
from transforms.analyze.totals import totals

tft = import_tft()

# Only the analysis gives this input: [records, analyzed features]. Bit 0 says whether a row has
# the feature. The bits above it hold the row's stamp, which as an input of its own would change
# the saved transform's signature.
PRESENT = "present_features"
# This output is a serialized tensor for each row of PRESENT that holds one of the requests.
# tf.Transform returns only the outputs whose inputs it is given, so users never see it.
TABLE = "figures"  # its name in the transforms that have been saved
REQUEST_STATISTICS, REQUEST_STAMPS = -1, -2


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """Called as a `preprocessing_fn`.

    Attributes:
        own_fn: The job's step, which comes first.
        given: [len(statistics.NAMES), channels] from another run, to use in place of the analyzers.
    """

    schema: Schema
    settings: Scaling
    own_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    given: np.ndarray | None = None

    @property
    def reads_records(self) -> bool:
        return bool(self.schema.analyzed) and self.given is None

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        features = self.schema.analyzed
        stamped = tf.zeros([2], tf.float64)
        if not features:
            return _on_request(tf.zeros([12, 0], tf.float64), stamped, inputs)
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
        if self.given is None:
            channels, rounding, stamped = _analyzed(self.schema, batch, scale, offset)
        else:
            channels, rounding = tf.unstack(tf.constant(self.given)), 0.0
        overall = _overall(channels, rounding, owners)
        factor, shift = _normalization(
            channels if self.settings.per_channel else overall, self.settings
        )
        table = tf.stack([*channels, *overall, factor, shift])

        sizes = np.bincount(owners)
        scales, offsets = tf.split(factor * scale, sizes), tf.split(factor * offset + shift, sizes)
        return _on_request(table, stamped, inputs) | {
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


def _on_request(table: tf.Tensor, stamped: tf.Tensor, inputs: Mapping[str, Any]) -> dict[str, Any]:
    answers = tf.stack(["", tf.io.serialize_tensor(table), tf.io.serialize_tensor(stamped)])
    return {TABLE: tf.gather(answers, tf.clip_by_value(-inputs[PRESENT][:, 0], 0, 2))}


def _checked(outputs: dict[str, Any], features: Mapping[str, Feature]) -> dict[str, Any]:
    for name, tensor in outputs.items():
        feature = features.get(name)
        if feature is None or feature.encoding == "raw":
            raise ValueError(f"preprocessing_fn gives {name!r}, which is no analyzed float feature")
        if tensor.dtype != tf.float32 or not tensor.shape[1:].is_compatible_with(feature.shape):
            raise ValueError(f"preprocessing_fn must keep {name!r} float32 {list(feature.shape)}")
    return outputs


def _analyzed(
    schema: Schema, batch: dict[str, Any], scale: np.ndarray, offset: np.ndarray
) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
    """`statistics.NAMES` for each channel, dequantized; what rounding took off each mean; and the
    total of the stamps.
    """
    has_pieces = any(feature.varies for feature in schema.analyzed.values())  # of long records
    per_feature = []
    for index, (name, feature) in enumerate(schema.analyzed.items()):
        in_every_row = not has_pieces and all(name in group for group in schema.groups.values())
        present = None if in_every_row else batch[PRESENT][:, index] % 2 == 1
        per_feature.append(_reduced(feature, batch, present))
    lows, highs, *moments = (tf.concat(parts, 0) for parts in zip(*per_feature, strict=True))
    low = tft.min(lows[None], reduce_instance_dims=False)
    high = tft.max(highs[None], reduce_instance_dims=False)
    (count, above, m2), stamped = totals(tf.stack([lows, *moments]), batch[PRESENT][:, 0] // 2)
    start = tf.where(count > 0, low, tf.zeros_like(low)) * scale + offset
    mean = start + above * scale
    rounding = (start - mean) + above * scale
    std = tf.sqrt(tf.math.divide_no_nan(m2, count)) * np.abs(scale)
    low, high = tf.where(scale < 0, high, low), tf.where(scale < 0, low, high)
    return [count, low * scale + offset, high * scale + offset, mean, std], rounding, stamped


def _reduced(feature: Feature, batch: dict[str, Any], present: tf.Tensor | None) -> list[tf.Tensor]:
    """One batch's min, max, count, mean above the min, and M2 for each channel, without padding."""
    real = None  # which single values count
    is_float32 = feature.staged_dtype == "float32" and not feature.shift
    dtype = "float32" if is_float32 or scaling.is_narrow(feature, batch) else "float64"
    if feature.varies:
        flat = scaling.flattened(feature, batch)
        rows, real = (
            scaling.shifted(feature, flat, dtype, tf),
            padding.real_values(feature, flat, tf),
        )
    else:
        rows = scaling.shifted(feature, batch, dtype, tf) if feature.shift else batch[feature.name]
        steps = padding.real_steps(feature, batch, tf)
        if feature.nodata is not None or (steps is not None and len(feature.shape) == 1):
            real = tf.broadcast_to(padding.real_values(feature, batch, tf), tf.shape(rows))
            keep = present
        elif steps is None or present is None:
            keep = present if steps is None else steps
        else:
            keep = steps & present[:, None]
        if keep is not None:
            rows = tf.boolean_mask(rows, keep)
            real = None if real is None else tf.boolean_mask(real, keep)
        rows = tf.cast(rows, dtype)

    # Reducing wide rows first, and their few channels last, keeps the kernels vectorized.
    width, channels = rows.shape[1:].num_elements(), feature.num_channels
    rows = tf.reshape(rows, [-1, width])
    real = None if real is None else tf.reshape(real, [-1, width])

    def reduce(operation: Callable[..., tf.Tensor], values: tf.Tensor) -> tf.Tensor:
        narrow = operation(values, axis=0)
        if width > channels:
            narrow = operation(tf.reshape(narrow, [-1, channels]), axis=0)
        return tf.cast(narrow, tf.float64)

    def masked(values: tf.Tensor, fill: float) -> tf.Tensor:
        return values if real is None else tf.where(real, values, tf.constant(fill, values.dtype))

    def minus(values: tf.Tensor, per_channel: tf.Tensor) -> tf.Tensor:
        wide = tf.tile(per_channel, [width // channels]) if width > channels else per_channel
        return masked(values - wide, 0.0)

    if real is None:
        count = tf.fill([channels], tf.cast(tf.size(rows, tf.int64) // channels, tf.float64))
    else:
        count = reduce(tf.reduce_sum, tf.cast(real, tf.int32))
    low = reduce(tf.reduce_min, masked(rows, np.inf))
    high = reduce(tf.reduce_max, masked(rows, -np.inf))
    above = minus(tf.cast(rows, tf.float64), low)
    mean = tf.math.divide_no_nan(reduce(tf.reduce_sum, above), count)
    return [low, high, count, mean, reduce(tf.reduce_sum, tf.square(minus(above, mean)))]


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
