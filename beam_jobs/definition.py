"""What a job tells shardmill: its options, how to list its input, and how to decode it."""

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from schemas import options
from schemas.dataset import Schema
from schemas.errors import UsageError, first_few
from schemas.input_access import InputAccess
from schemas.options import Effect
from schemas.shared_options import SharedOptions, check_together
from schemas.warnings import DataWarning
from shardmill.format.manifest import Manifest
from transforms.decode import sampling
from transforms.decode.decoder import Batch, Plan
from transforms.decode.regrouping import Regroup
from transforms.decode.removed import Removed
from transforms.decode.stage import RejectLimit
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.staging.values import PendingFiles


class JobDefinition(SharedOptions):
    """The part of `Job` that the launcher relies on. `Job` adds the methods that start a run.

    Attributes:
        name: Goes into the manifest and the names of the shards.
        default_normalize: What `--normalize` is if the user does not give it.
        default_per_channel: What `--per-channel` is if the user does not give it.
        previous_schema: While `plan` runs, this is the schema of the data set that the job has
            written to the output before. It is None if there is no such data set.
        later_features: Features that were added to the job after it was first used. An older data
            set goes on without them, so `decode` gives one only if the schema has it.
        preprocessing_inputs: The features that `preprocessing_fn` gets besides the analyzed ones.
    """

    name: ClassVar[str]
    default_normalize: ClassVar[str] = "minmax"
    default_per_channel: ClassVar[bool] = False
    previous_schema: ClassVar[Schema | None] = None
    later_features: ClassVar[Sequence[str]] = ()
    preprocessing_inputs: ClassVar[Sequence[str]] = ()
    # Whether folders such as `dev-clean` name splits. Planning sets this to False for a data set
    # that an older release wrote, because such a data set keeps its own rule.
    _suffixed_splits: ClassVar[bool] = True
    # While `plan` runs, this is what was removed from the data set, and is not dealt into folds.
    _removed: ClassVar[Removed | None] = None
    # While `plan` runs, these are the classes of the data set whose statistics the run takes, by
    # their ids. There are none unless that data set has `class_ids`.
    _reference_classes: ClassVar[Mapping[int, str]] = {}

    # Every job supplies these two methods.

    def plan(self) -> Plan:
        """Lists and checks the input, and returns the sources to decode with their schema.

        This runs in the launcher, so it should read no more than names and headers.
        """
        raise NotImplementedError

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Turns some of the planned sources into batches of records. This runs on the workers.

        Args:
            sources: The files, or the members of an archive, that make up one unit of work.
            schema: The schema that `plan` returned.
            ledger: Count each input record with `ledger.read()`. The record must then end in a
                batch, in `ledger.skip` or in `ledger.reject`, or the job fails.
        """
        raise NotImplementedError

    # A job may override these.

    def check(self) -> None:
        """Raises `ValueError` if the job's own options contradict each other."""

    def takes(self, source: Source) -> bool:
        """Tells whether a file in a folder, or a member of an archive, is input for this job."""
        return True

    def preprocessing_fn(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """A tf.Transform step that runs before the statistics and the scaling.

        Args:
            inputs: Batched tensors of the analyzed features, dequantized, and of the features
                that `preprocessing_inputs` names.

        Returns:
            The features to change or to add, by name. None in place of a tensor drops a feature.
        """
        return {}

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterable[DataWarning]:
        """Judges the input as a whole, once all of it is decoded, and returns any warnings.

        Raise `JobError` to publish nothing.

        Args:
            seen: For each kind of thing that `ledger.observe` was told of, how often each value
                came up in the whole input.
        """
        return ()

    def histograms_of(self, seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]:
        """Returns histograms for the summary and the report, as `{title: {bin: count}}`.

        Args:
            seen: As for `check_decoded`.
        """
        return {}

    def notices_of(self, seen: Mapping[str, Counter[str]], unused: Sequence[str]) -> Iterable[str]:
        """Returns remarks to print when the run ends. Unlike warnings, they never fail a run.

        Args:
            seen: As for `check_decoded`.
            unused: The files and the members of archives that the job did not take.
        """
        return ()

    def expected_splits(self) -> Sequence[str]:
        """Returns patterns of the splits that the options ask for. An empty one gets a notice."""
        return ()

    def source_of(self, raw: bytes) -> Source:
        """Wraps one raw input that is to be served in a source that `decode` accepts."""
        return Source("input", "input", len(raw), root="train", data=raw)

    def served_split(self, schema: Schema, splits: Sequence[str], view: str | None) -> str:
        """Chooses the split to serve, if one raw input has given records in several.

        A video, for example, gives `train/all` and `train/first_half`. The last part of such a
        name is the view. Without a `view`, the schema's first one is chosen.
        """
        view = view or next(iter(schema.groups)).rpartition("/")[2]
        by_view = {split.rpartition("/")[2]: split for split in splits}
        if view == "*" and splits:
            return splits[0]
        if view not in by_view:
            raise ValueError(
                f"the input gives no record in {view!r}; it does in: {first_few(by_view)}"
            )
        return by_view[view]

    # shardmill calls these. They add the work of the shared options to `plan` and `decode`.

    def final_plan(self) -> Plan:
        """Returns `plan`, with what options such as `--metadata` add to it."""
        return self.plan()

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Returns the batches of `decode`, after options such as `--sample` have acted on them."""
        return self._sampled(self.decode(sources, schema, ledger), ledger)

    def _regroup_stage(
        self, files: PendingFiles, reject_limit: RejectLimit, appended_to: Manifest | None
    ) -> Regroup | None:
        """Returns the stage before decoding, for a built-in job whose records span its files.

        Args:
            files: The staging folder, and the files that the launcher will write into it.
            reject_limit: The value of `--max-bad-records`.
            appended_to: The data set that the run appends to, if it appends.
        """
        return None

    def _sampled(self, batches: Iterator[Batch], ledger: Ledger) -> Iterator[Batch]:
        share = self._options.sample
        return sampling.sampled(batches, share, ledger) if share else batches

    # The options

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = options.checked_value(type(self), field, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
        check_together(self._options)
        InputAccess.of(self)  # raises if it is not clear which store the options are for
        if self._options.preprocess and self.__overrides_preprocessing_fn:
            raise UsageError("--preprocess does not go with this job's own preprocessing_fn")
        try:
            self.check()
        except ValueError as error:
            raise UsageError(str(error)) from None

    @property
    def _options(self) -> Self:
        """The options, for built-in code to read. A subclass may have taken a name for itself."""
        return options.option_values(self) if options.taken_names(self) else self

    def options_with_effect(self, *effects: Effect) -> dict[str, Any]:
        """Returns the options that have one of these effects, with values that fit JSON."""
        values = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if options.declaration_of(field).effect in effects
        }
        return dict(json.loads(json.dumps(values)))

    def recorded_options(self) -> dict[str, Any]:
        """Returns the options that the manifest keeps: all that have an effect on the output."""
        return self.options_with_effect("records", "transform", "shards")

    def path_options(self) -> dict[str, tuple[str, ...]]:
        """Returns the paths of each option that names files on which all the records depend."""
        recorded, paths = self.recorded_options(), {}
        for field in dataclasses.fields(self):
            declaration, value = options.declaration_of(field), recorded.get(field.name)
            is_tracked = declaration.path and not declaration.is_table
            if is_tracked and value and field.name != "transform_from":
                paths[field.name] = (value,) if isinstance(value, str) else tuple(value)
        return paths

    def is_too_young(self, source: Source) -> bool:
        """Tells whether `--min-age` leaves a file for the next run."""
        min_age = self._options.min_age
        return min_age is not None and min_age > 0 and source.modified > time.time() - min_age

    @property
    def has_preprocessing(self) -> bool:
        """Whether there is a `preprocessing_fn`, as a method or from `--preprocess`."""
        return self.__overrides_preprocessing_fn or bool(self._options.preprocess)

    @property
    def __overrides_preprocessing_fn(self) -> bool:
        return type(self).preprocessing_fn is not JobDefinition.preprocessing_fn
