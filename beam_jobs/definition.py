"""What every job declares, and the options that all jobs share."""

import dataclasses
import inspect
import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, dataclass_transform

from schemas import options
from schemas.dataset import Schema
from schemas.errors import UsageError, first_few
from schemas.options import Effect, added_option, option
from schemas.warnings import DataWarning
from transforms.decode import sampling
from transforms.decode.decoder import Batch, Plan
from transforms.io.ledger import Ledger
from transforms.io.sources import Source


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(option, added_option)
)
class _Declared:
    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls)
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            if options.declared(field).is_added and name in vars(cls) and name not in annotations:
                annotations[name] = ClassVar  # a method or constant of the job's, not the option
        cls.__annotations__ = annotations
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class JobDefinition(_Declared):
    """A job without the means to run it. The launcher knows no more of a job than this."""

    name: ClassVar[str]
    default_normalize: ClassVar[str] = "minmax"
    # While `plan` runs: the schema of the data set that this job has written to the output before.
    previous_schema: ClassVar[Schema | None] = None
    # Features that the job did not always write. A data set without one keeps its own features on
    # an append and in serving, so `decode` gives such a feature only if its schema has it.
    later_features: ClassVar[Sequence[str]] = ()
    # What `preprocessing_fn` gets besides the analyzed features.
    preprocessing_inputs: ClassVar[Sequence[str]] = ()

    input: tuple[str, ...] = option(
        help="files, folders or globs; may be repeated", metavar="PATH", path=True, effect="none"
    )
    output: str = option(help="the data set's folder", metavar="DIR", path=True, effect="none")
    normalize: str | None = option(
        None, "how to scale", choices=("minmax", "zscore", "percentile", "none"), effect="transform"
    )
    range: tuple[float, float] | None = option(
        None,
        "the target of minmax and percentile (default: -1 1)",
        metavar=("LO", "HI"),
        minimum=-1e30,
        maximum=1e30,
        effect="transform",
    )
    per_channel: bool | None = option(
        None, "scale along the last axis, not over the whole feature", effect="transform"
    )
    percentiles: tuple[float, float] | None = added_option(
        None,
        "those that percentile maps onto --range (default: 2 98), or that --clip cuts at",
        metavar=("LO", "HI"),
        minimum=0,
        maximum=100,
        effect="transform",
    )
    clip: bool | None = added_option(
        None, "hold values within the analyzed range, or within --percentiles", effect="transform"
    )
    preprocess: str | None = added_option(
        None,
        "a Python file with a tf.Transform preprocessing_fn",
        metavar="FILE.py",
        path=True,
        effect="transform",
        serving=False,
    )
    analyze: str | None = option(
        None,
        "the splits that statistics come from (default: *train*, or all if there is none)",
        metavar="PATTERN",
        effect="transform",
    )
    transform_from: str | None = option(
        None, "reuse another output's statistics", metavar="DIR", path=True, effect="transform"
    )
    compression: str = option("gzip", "of the shards", choices=("gzip", "none"), effect="shards")
    dtype: str | None = added_option(
        None,
        "how analyzed floats are stored; readers give float32 (default: float32)",
        choices=("float32", "float16"),
        effect="shards",
        serving=False,
    )
    shard_size: int | None = option(
        None,
        "about this much a shard, on disk (default: 128MiB)",
        metavar="SIZE",
        convert=options.byte_size,
        effect="shards",
    )
    num_shards: int | None = option(
        None,
        "shards for each split, in place of a size",
        metavar="N",
        minimum=1,
        maximum=99_999,
        effect="shards",
    )
    seed: int = option(0, "fixes the order of the records", metavar="N")
    sample: float | None = added_option(
        None,
        "keep only this share of the input records, the same ones in every run",
        metavar="P%",
        convert=options.share,
        serving=False,
    )
    max_bad_records: int | str = option(
        0,
        "skip and list up to this many bad records, or this share",
        metavar="N|P%",
        convert=options.count_or_share,
        effect="shards",
    )
    workers: int | None = option(
        None,
        "local parallelism (default: all usable cores)",
        metavar="N",
        minimum=1,
        maximum=1024,
        effect="none",
    )
    runner_option: tuple[str, ...] = option(
        (), "an option that only the runner's job server knows", metavar="NAME=VALUE", effect="none"
    )
    overwrite: bool = option(False, "replace the data set if anything changed", effect="none")
    force: bool = option(False, "replace the data set even if nothing changed", effect="none")
    append: bool = option(False, "add the new input files to the data set", effect="none")
    dry_run: bool = option(False, "check a sample of the input and print the plan", effect="none")
    strict: bool = added_option(False, "publish nothing if there is a warning", effect="none")
    allow: tuple[str, ...] = added_option(
        (), "warnings that --strict accepts", metavar="CODE", effect="none"
    )
    max_drift: float | None = added_option(
        None,
        "publish nothing if a drift score is above this",
        metavar="X",
        minimum=0,
        effect="none",
    )
    min_age: float | None = added_option(
        None,
        "leave files that were modified more recently for the next run: 10m",
        metavar="TIME",
        convert=options.seconds,
        effect="none",
    )

    def plan(self) -> Plan:
        """Lists and checks the input. It runs in the launcher, so it reads no bulk data."""
        raise NotImplementedError

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Turns one unit's sources into batches, and enters every input record in the ledger."""
        raise NotImplementedError

    def final_plan(self) -> Plan:
        """`plan`, with the options that place records."""
        return self.plan()

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """`decode`, with the options that choose and place records. This is what is staged."""
        return self._sampled(self.decode(sources, schema, ledger), ledger)

    def _sampled(self, batches: Iterator[Batch], ledger: Ledger) -> Iterator[Batch]:
        share = options.shared(self, "sample")
        return sampling.sampled(batches, share, ledger) if share else batches

    def notices_of(self, seen: Mapping[str, Counter[str]], unused: Sequence[str]) -> Iterable[str]:
        """Given all that `ledger.observe` counted, and files or members that were not used."""
        return ()

    def histograms_of(self, seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]:
        """From all that `ledger.observe` counted: by title, the input records in each bin.

        The summary, the run's entry in the manifest and the report show them.
        """
        return {}

    def takes(self, source: Source) -> bool:
        """Whether a file in a folder, or a member of an archive, is input."""
        return True

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterable[DataWarning]:
        """Gets all that `ledger.observe` counted. Raises `JobError` to publish nothing."""
        return ()

    def preprocessing_fn(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """A tf.Transform step in front of the shared analysis and scaling.

        It gets the analyzed features, dequantized, and `preprocessing_inputs` as batched tensors.
        It returns those that it changes or adds, and None for one to drop.
        """
        return {}

    def source_of(self, raw: bytes) -> Source:
        """For serving: one raw input, dressed as a source that `decode` accepts."""
        return Source("input", "input", len(raw), root="train", data=raw)

    def served_split(self, schema: Schema, splits: Sequence[str], view: str | None) -> str:
        """For serving: which of the splits that one raw input gave records in is meant.

        Where the schema has features for `*/a` and `*/b`, those are views, by default the first.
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

    def expected_splits(self) -> Sequence[str]:
        """Patterns of the splits that the options ask for. One that stays empty gets a notice."""
        return ()

    def check(self) -> None:
        """Raises `ValueError` where options are wrong together."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = options.checked(type(self), field, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
        if not self.input:
            raise UsageError("--input names nothing")
        if self.append and (self.overwrite or self.force):
            raise UsageError("--append does not go with --overwrite or --force")
        if self.shard_size and self.num_shards:
            raise UsageError("give --shard-size or --num-shards, not both")
        if self.range and not self.range[0] < self.range[1]:
            raise UsageError("--range: LO must be below HI")
        if (ends := options.shared(self, "percentiles")) and not ends[0] < ends[1]:
            raise UsageError("--percentiles: LO must be below HI")
        if options.shared(self, "preprocess") and self.__has_own_step:
            raise UsageError("--preprocess does not go with this job's own preprocessing_fn")
        if self.analyze and self.transform_from:
            raise UsageError("--analyze has no use with --transform-from, which analyzes nothing")
        try:
            self.check()
        except ValueError as error:
            raise UsageError(str(error)) from None

    def options_with_effect(self, *effects: Effect) -> dict[str, Any]:
        """As JSON would give them back."""
        fields = (f for f in dataclasses.fields(self) if options.declared(f).effect in effects)
        return dict(json.loads(json.dumps({f.name: getattr(self, f.name) for f in fields})))

    def is_too_young(self, source: Source) -> bool:
        """Whether `--min-age` leaves it for the next run."""
        age = options.shared(self, "min_age")
        return bool(age) and source.modified > time.time() - age

    def recorded_options(self) -> dict[str, Any]:
        """Those that bear on what is written."""
        return self.options_with_effect("records", "transform", "shards")

    def path_options(self) -> dict[str, tuple[str, ...]]:
        """The paths of each option that names files on which the output depends."""
        fields = (
            f.name
            for f in dataclasses.fields(self)
            if options.declared(f).path and not options.declared(f).is_table
        )
        recorded = self.recorded_options()
        values = {name: recorded.get(name) for name in fields if name != "transform_from"}
        return {n: (v,) if isinstance(v, str) else tuple(v) for n, v in values.items() if v}

    @property
    def has_preprocessing(self) -> bool:
        return self.__has_own_step or bool(options.shared(self, "preprocess"))

    @property
    def __has_own_step(self) -> bool:
        return type(self).preprocessing_fn is not JobDefinition.preprocessing_fn
