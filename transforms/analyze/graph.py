"""The tf.Transform `preprocessing_fn` that every job shares: dequantize, analyze, scale.

In effect, it takes `x = stored * scale + offset`, analyzes `x`, and returns `x * factor + shift`.
There are two full-pass analyzers: `tft.max` finds the minimum and the maximum, and our own
`analyzers.moments` finds the mean and the standard deviation.

Three things differ from a textbook `preprocessing_fn`, all for speed:

- The channels of all features are joined into one row, because every analyzer adds start-up time.
- The analyzers are usually not fed the records, but the totals of each chunk, which decoding has
  already worked out. The minimum of the chunks' minima is the minimum of all values.
- Only a user's step gets dequantized values. Otherwise `_analyze` dequantizes the totals, and
  `_scale` dequantizes and scales each value in a single multiplication.

The scaling is written out here, because `tft.scale_by_min_max` and its kin silently turn into a
sigmoid where a feature is constant, and cannot leave padding at zero.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from schemas.dataset import Schema
from schemas.shared_options import SharedOptions
from schemas.step_outputs import StepOutput
from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms.analyze import analyzers
from transforms.analyze.analysis import percentiles_to_find
from transforms.analyze.percentiles import exact_percentiles
from transforms.analyze.saved_transform import dequantized, import_tft
from transforms.analyze.step_tracing import Inputs, TracedStep, call_step, mask_of_output
from transforms.decode import totals
from transforms.staging.folder import Staging

tft = import_tft()

# Only the analysis gives these inputs.
CHUNK_TOTALS = "analysis_chunk_totals"  # float64 [1, rows of totals, channels], of one chunk
HAS_FEATURES = "analysis_has_features"  # int64 [records, features]: 1 if a record has a feature
ROW_IDS = "analysis_row_ids"  # int64 [rows]: for checking that each row was counted once
# These outputs pass the results of the analysis on to the manifest, as serialized tensors. They are
# computed from ROW_IDS, and tf.Transform returns only the outputs whose inputs it is given. So
# those who apply the transform never see them.
FOUND_TOTALS = "analysis_totals"
FOUND_ROW_COUNT = "analysis_row_count"
FOUND_SCALING = "analysis_scaling"
RESULT_OUTPUTS = (FOUND_TOTALS, FOUND_ROW_COUNT, FOUND_SCALING)

_NO_BOUND = 3e38  # nearly the largest float32


class FoundStatistics(NamedTuple):
    """What the analysis found, as float64 `[channels]` for all features in a row.

    Without `--per-channel`, each feature's overall value is repeated for each of its channels.
    """

    count_of_values: Any
    minimum: Any
    maximum: Any
    mean: Any
    std: Any


class ScalingTable(NamedTuple):
    """How values are scaled, as float64 `[channels]` for all features in a row.

    Attributes:
        factor, shift: A dequantized value `x` becomes `x * factor + shift`.
        low, high: The two percentiles if there are any, or else the minimum and the maximum.
        clip_low, clip_high: `low` and `high` after scaling. `--clip` holds values between them.
    """

    factor: Any
    shift: Any
    low: Any
    high: Any
    clip_low: Any
    clip_high: Any


@dataclasses.dataclass(frozen=True)
class Column:
    """One feature of a batch, in the units that it is staged in.

    Attributes:
        tensors: The feature's tensor by name, beside those that mark its padding.
        has_feature: bool `[records]`, False for the records of a split that lacks the feature. It
            is None if every split has it.
        is_real: For an output of a user's step, bools that are False at its padding.
    """

    feature: Feature
    tensors: Mapping[str, Any]
    has_feature: tf.Tensor | None
    is_real: tf.Tensor | None = None

    def totals(self) -> tf.Tensor:
        """Returns the totals of the values that are not padding, in the rows that `totals` has."""
        return analyzers.totals_of_batch(self.feature, self.tensors, self.has_feature, self.is_real)

    def dequantized_or_nan(self) -> tf.Tensor:
        """Returns the dequantized values as a dense tensor, with NaN for padding."""
        values, tensors = dequantized(self.feature, self.tensors), self.tensors
        if self.feature.varies:
            values, tensors = values.flat_values, scaling.flattened(self.feature, tensors)
        is_real = self.is_real
        if is_real is None:
            is_real = padding.real_values(self.feature, tensors, tf)
        if is_real is not None:
            values = tf.where(is_real, values, np.nan)
        if self.has_feature is None or self.feature.varies:
            return values
        return tf.boolean_mask(values, self.has_feature)

    def scaled(self, scale: tf.Tensor, offset: tf.Tensor, bounds: Any) -> Any:
        """Returns `stored * scale + offset`, held within `bounds` if given, and 0 for padding."""
        feature = self.feature
        if feature.varies:
            steps = scaling.flattened(feature, self.tensors)
            result = scaling.scaled(feature, steps, scale, offset, tf, bounds)
            return self.tensors[feature.name].with_flat_values(result)
        return self._zero_padding(scaling.scaled(feature, self.tensors, scale, offset, tf, bounds))

    def unscaled(self) -> Any:
        """Returns the values as they are, with 0 for the padding of a step's output."""
        return self._zero_padding(tf.identity(self.tensors[self.feature.name]))

    def _zero_padding(self, values: Any) -> Any:
        if self.is_real is None:
            return values
        return tf.where(self.is_real, values, tf.zeros_like(values))


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """The `preprocessing_fn` of one run.

    Attributes:
        step: The user's own `preprocessing_fn`, which runs on the dequantized features.
        given_statistics: Another data set's statistics. With them, nothing is analyzed.
        staging: Where the values wait while their percentiles are found.
    """

    schema: Schema
    settings: SharedOptions
    staging: Staging
    step: TracedStep | None = None
    given_statistics: Mapping[str, Any] | None = None

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        columns, outputs = self._run_user_step(inputs)
        results = {FOUND_SCALING: tf.zeros([0], tf.float64)}
        if columns:
            statistics, results = self._analyze(inputs, columns)
            table = self._scaling_table(statistics, columns)
            outputs |= self._scale(columns, table)
            results[FOUND_SCALING] = tf.stack(table)
        # A transform's outputs need a row for each input row, so each result is repeated as text.
        for name, result in results.items():
            outputs[name] = tf.fill(tf.shape(inputs[ROW_IDS]), tf.io.serialize_tensor(result))
        return outputs

    @property
    def step_outputs(self) -> Mapping[str, StepOutput]:
        """What the user's step adds, changes and drops."""
        return self.step.outputs if self.step else {}

    @property
    def analyzed_features(self) -> dict[str, Feature]:
        """The features that are analyzed and scaled, as they are after the user's step."""
        features = self.schema.analyzed | {n: o.feature for n, o in self.step_outputs.items()}
        return {name: f for name, f in features.items() if f and f.analyzed}

    @property
    def needs_records(self) -> bool:
        """Whether the analyzers must be fed the records, because chunk totals are not enough."""
        has_percentiles = bool(percentiles_to_find(self.settings) and self.schema.analyzed)
        return bool(self.step) or has_percentiles

    def _run_user_step(self, inputs: Mapping[str, Any]) -> tuple[list[Column], dict[str, Any]]:
        """Returns the features to analyze, and the step's other outputs, which are finished.

        The step is given dequantized values. A feature that it leaves alone stays in its staged
        units, so that one multiplication can later both dequantize and scale it.
        """
        from_step: dict[str, Column] = {}
        if self.step:
            dequantized_inputs = Inputs(self.schema, inputs)
            results = call_step(self.step.step, dequantized_inputs)
            for name, output in self.step_outputs.items():
                if output.feature:
                    from_step[name] = Column(
                        dataclasses.replace(output.feature, length=None, mask=None, nodata=None),
                        {name: results[name]},
                        self._records_with(output.needs, inputs),
                        mask_of_output(output, dequantized_inputs),
                    )
        to_analyze = [
            from_step.get(name) or Column(feature, inputs, self._records_with([name], inputs))
            for name, feature in self.analyzed_features.items()
        ]
        finished = {
            n: made.unscaled() for n, made in from_step.items() if not made.feature.analyzed
        }
        return to_analyze, finished

    def _analyze(
        self, inputs: Mapping[str, Any], columns: Sequence[Column]
    ) -> tuple[FoundStatistics, dict[str, tf.Tensor]]:
        """Returns the dequantized statistics of the whole data set, and results to record."""
        features, per_channel = [column.feature for column in columns], self.settings.per_channel
        if self.given_statistics is not None:
            given = [self.given_statistics[feature.name] for feature in features]
            return FoundStatistics(
                *tf.unstack(analyzers.statistics_table(given, bool(per_channel)))
            ), {}
        if self.needs_records:
            batch_totals = tf.concat([column.totals() for column in columns], axis=1)
        else:
            batch_totals = inputs[CHUNK_TOTALS][0]

        scale, offset = _dequantization(features)
        stored_low, stored_high = batch_totals[totals.MINIMUM], batch_totals[totals.MAXIMUM]
        lowest = tf.where(scale < 0, stored_high, stored_low) * scale + offset
        highest = tf.where(scale < 0, stored_low, stored_high) * scale + offset
        # A minimum is the negated maximum of the negated values, so one analyzer finds both.
        negated_minimum, maximum = tf.unstack(
            tft.max(tf.stack([-lowest, highest])[None], reduce_instance_dims=False)
        )
        minimum = -negated_minimum
        if not per_channel:
            feature_of_channel = np.repeat(range(len(features)), _num_channels(features))
            minimum = tf.gather(
                tf.math.segment_min(minimum, feature_of_channel), feature_of_channel
            )
            maximum = tf.gather(
                tf.math.segment_max(maximum, feature_of_channel), feature_of_channel
            )

        moments = analyzers.moments(batch_totals, inputs[ROW_IDS], features, bool(per_channel))
        statistics = FoundStatistics(
            moments.count_of_values, minimum, maximum, moments.mean, moments.std
        )
        return statistics, {FOUND_TOTALS: moments.totals, FOUND_ROW_COUNT: moments.row_count}

    def _scaling_table(
        self, statistics: FoundStatistics, columns: Sequence[Column]
    ) -> ScalingTable:
        """Works out the scaling that the options ask for.

        A constant is moved to the middle of the range and is not stretched, so the scaling can
        always be undone. A channel without any value is left as it is.
        """
        low, high = statistics.minimum, statistics.maximum
        if percents := percentiles_to_find(self.settings):
            found = self._percentiles(columns, percents)
            low, high = tf.unstack(tf.minimum(tf.maximum(found, low), high))

        one, zero = tf.ones_like(low), tf.zeros_like(low)
        if self.settings.normalize == "none":
            factor, shift = one, zero
        elif self.settings.normalize == "zscore":
            factor = tf.where(statistics.std > 0, 1 / statistics.std, one)
            shift = -statistics.mean * factor
        else:
            assert self.settings.range
            start, end = self.settings.range
            by_percentiles = self.settings.normalize == "percentile"
            first, last = (
                (low, high) if by_percentiles else (statistics.minimum, statistics.maximum)
            )
            factor = tf.where(last > first, (end - start) / (last - first), one)
            shift = tf.where(last > first, start - first * factor, (start + end) / 2 - first)

        has_values = statistics.count_of_values > 0
        shift = tf.where(has_values, shift, zero)
        return ScalingTable(
            factor,
            shift,
            low=tf.where(has_values, low, zero),
            high=tf.where(has_values, high, zero),
            clip_low=tf.where(has_values, low * factor + shift, zero - _NO_BOUND),
            clip_high=tf.where(has_values, high * factor + shift, zero + _NO_BOUND),
        )

    def _scale(self, columns: Sequence[Column], table: ScalingTable) -> dict[str, Any]:
        """Returns each feature dequantized and scaled, which together is `stored * a + b`."""
        features = [column.feature for column in columns]
        scale, offset = _dequantization(features)
        rows = [table.factor * scale, table.factor * offset + table.shift]
        if self.settings.clip:
            rows += [table.clip_low, table.clip_high]
        changes_nothing = self.settings.normalize == "none" and not self.settings.clip

        outputs = {}
        for column, own in zip(columns, tf.split(tf.stack(rows), _num_channels(features), 1)):
            feature = column.feature
            is_plain_float = feature.staged_dtype == "float32" and not feature.is_affine
            if changes_nothing and is_plain_float and not feature.companions:
                outputs[feature.name] = column.unscaled()
            else:
                own_scale, own_offset, *bounds = tf.unstack(own)
                outputs[feature.name] = column.scaled(own_scale, own_offset, bounds or None)
        return outputs

    def _percentiles(self, columns: Sequence[Column], percents: Sequence[float]) -> tf.Tensor:
        """Returns the lower and the upper percentile of each channel, as `[2, channels]`."""
        widths = _num_channels([column.feature for column in columns])
        tables = [
            tf.reshape(column.dequantized_or_nan(), [-1, width if self.settings.per_channel else 1])
            for column, width in zip(columns, widths, strict=True)
        ]
        found = exact_percentiles(tables, percents, self.staging)
        return tf.concat([tf.broadcast_to(f, [2, width]) for f, width in zip(found, widths)], 1)

    def _records_with(self, names: Sequence[str], inputs: Mapping[str, Any]) -> tf.Tensor | None:
        """Returns which records have all of these features, or None if every record has."""
        groups = self.schema.groups.values()
        columns = [
            column
            for column, name in enumerate(self.schema.analyzed)
            if name in names and not all(name in group for group in groups)
        ]
        if not columns or not self.needs_records:
            return None
        return tf.reduce_all(tf.gather(inputs[HAS_FEATURES], columns, axis=1) == 1, axis=1)


def _num_channels(features: Sequence[Feature]) -> list[int]:
    return [feature.num_channels for feature in features]


def _dequantization(features: Sequence[Feature]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scale and the offset that dequantize each channel, for all features in a row."""
    scales = [np.broadcast_to(feature.scale, feature.num_channels) for feature in features]
    offsets = [np.broadcast_to(feature.offset, feature.num_channels) for feature in features]
    return np.concatenate(scales, dtype=np.float64), np.concatenate(offsets, dtype=np.float64)
