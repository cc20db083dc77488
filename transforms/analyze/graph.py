"""The tf.Transform `preprocessing_fn` that every job shares: analyze, dequantize, normalize.

The analyzers add up the reductions that decoding has made, or, behind a user's step and for
percentiles, those of the records.

Each analyzer costs start-up time, so all features' channels are joined into one row, three
analyzers run over it, and the overall statistics are derived from the channels'. The scaling is
built from those, because `tft.scale_by_min_max` and its kin turn into a sigmoid, without a word,
where a feature is constant.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from schemas.dataset import Schema
from schemas.step_outputs import StepOutput
from shardmill.format.features import Feature
from transforms.analyze.analysis import Scaling
from transforms.analyze.analyzers.totals import totals
from transforms.analyze.percentiles import percentiles
from transforms.analyze.saved_transform import import_tft
from transforms.analyze.step_inputs import Inputs
from transforms.analyze.step_tracing import TracedStep, real_places, results_of
from transforms.analyze.values import Values
from transforms.decode import totals
from transforms.staging.folder import Staging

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


_NO_BOUND = 3e38


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """Called as a `preprocessing_fn`.

    Attributes:
        own: The user's step, which comes first.
        given: [len(measurement.NAMES), channels] from another run, to scale by.
        staging: Where the values wait while their percentiles are found.
    """

    schema: Schema
    settings: Scaling
    own: TracedStep | None = None
    given: np.ndarray | None = None
    staging: Staging | None = None

    @property
    def outputs(self) -> Mapping[str, StepOutput]:
        return self.own.outputs if self.own else {}

    @property
    def analyzed(self) -> dict[str, Feature]:
        """Behind the step."""
        features = self.schema.analyzed | {n: o.feature for n, o in self.outputs.items()}
        return {name: f for name, f in features.items() if f and f.analyzed}

    @property
    def by_record(self) -> bool:
        """Whether the analyzers need the records, and not only their reductions."""
        return bool(self.own or (self.settings.percentiles and self.schema.analyzed))

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        parts, results = self._behind_the_step(inputs)
        total = stamped = tf.zeros([0], tf.float64)
        if not parts:
            return _on_request(inputs, tf.zeros([16, 0], tf.float64), stamped, total) | results
        features = {part.feature.name: part.feature for part in parts}
        owners = np.repeat(np.arange(len(features)), [f.num_channels for f in features.values()])
        scale, offset = (
            np.concatenate(
                [np.broadcast_to(getattr(f, key), f.num_channels) for f in features.values()]
            )
            for key in ("scale", "offset")
        )
        if self.by_record:
            of_batch = tf.concat([part.reduced() for part in parts], 1)
            total, stamped = totals(of_batch, inputs[PRESENT][:, 0] // 2)
            channels, rounding = _dequantized(total, scale, offset)
        else:
            total, stamped = _of_reductions(inputs)
            spans = totals.column_spans(features).values()
            analyzed = [total[:, s.start : s.stop - totals.RECORD_COLUMNS] for s in spans]
            channels, rounding = _dequantized(tf.concat(analyzed, 1), scale, offset)
        if self.given is not None:
            channels, rounding = tf.unstack(tf.constant(self.given)), 0.0
        overall = _overall(channels, rounding, owners)
        count, *ends, mean, std = channels if self.settings.per_channel else overall
        if self.settings.percentiles:
            found = self._percentiles(parts)
            ends = tf.unstack(tf.minimum(tf.maximum(found, ends[0]), ends[1]))
        extremes = (channels if self.settings.per_channel else overall)[1:3]
        spanned = ends if self.settings.normalize == "percentile" else extremes
        factor, shift = _normalization([count, *spanned, mean, std], self.settings)
        bounds = [
            tf.where(count > 0, end * factor + shift, tf.constant(sign * _NO_BOUND, tf.float64))
            for sign, end in zip((-1, 1), ends, strict=True)
        ]
        ends = [tf.where(count > 0, end, tf.zeros_like(end)) for end in ends]
        table = tf.stack([*channels, *overall, factor, shift, *ends, *bounds])

        rows = (factor * scale, factor * offset + shift, *bounds)
        lines = zip(*(tf.split(row, np.bincount(owners)) for row in rows), strict=True)
        for part, (own_scale, own_offset, *own_bounds) in zip(parts, lines, strict=True):
            results[part.feature.name] = part.normalized(
                own_scale, own_offset, own_bounds, self.settings
            )
        return _on_request(inputs, table, stamped, total) | results

    def _behind_the_step(self, inputs: Mapping[str, Any]) -> tuple[list[Values], dict[str, Any]]:
        """The analyzed features, and the step's other outputs, which are finished."""
        made: dict[str, Values] = {}
        if self.own:
            given = Inputs(self.schema, inputs)
            results = results_of(self.own.step, given)
            for name, output in self.outputs.items():
                if feature := output.feature:
                    plain = dataclasses.replace(feature, length=None, mask=None, nodata=None)
                    real, present = real_places(output, given), self._present(output.needs, inputs)
                    made[name] = Values(plain, {name: results[name]}, present, real)
        parts = [
            made.get(name) or Values(feature, dict(inputs), self._present([name], inputs))
            for name, feature in self.analyzed.items()
        ]
        return parts, {n: own.blanked() for n, own in made.items() if not own.feature.analyzed}

    def _present(self, needs: Sequence[str], inputs: Mapping[str, Any]) -> tf.Tensor | None:
        """Which rows have all these features; None if every row has."""
        groups = self.schema.groups.values()
        columns = [
            index
            for index, name in enumerate(self.schema.analyzed)
            if name in needs and not all(name in group for group in groups)
        ]
        if not columns or not self.by_record:
            return None
        return tf.reduce_all(tf.gather(inputs[PRESENT], columns, axis=1) % 2 == 1, 1)

    def _percentiles(self, parts: Sequence[Values]) -> tf.Tensor:
        """[2, channels]"""
        assert self.settings.percentiles and self.staging
        widths = [part.feature.num_channels for part in parts]
        tables = [
            tf.reshape(part.dequantized(), [-1, width if self.settings.per_channel else 1])
            for part, width in zip(parts, widths, strict=True)
        ]
        found = percentiles(tables, self.settings.percentiles, self.staging)
        return tf.concat([tf.broadcast_to(f, [2, w]) for f, w in zip(found, widths)], 1)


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
    if settings.normalize != "zscore":
        start, end = settings.range
        factor = tf.where(high > low, (end - start) / (high - low), one)
        shift = tf.where(high > low, start - low * factor, (start + end) / 2 - low)
    else:
        factor = tf.where(std > 0, 1 / std, one)
        shift = -mean * factor
    return factor, tf.where(count > 0, shift, zero)
