"""Defines `shardmill sequences`, the job for anyone's features of each frame."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from beam_jobs.file_job import FileJob
from beam_jobs.job import Plan
from beam_jobs.output import input_lists
from beam_jobs.output.folder import OutputFolder
from beam_jobs.pooling_job import PoolingJob
from schemas import name_patterns
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError, first_few
from schemas.file_tables import FileTables
from schemas.frames import POOLED_VIEWS, Dequantization, dequantization, frame_level_groups
from schemas.options import option
from shardmill.format.features import Feature
from shardmill.format.file_kinds import advice_for
from shardmill.format.split_patterns import is_training
from transforms.decode.dealing import Dealer
from transforms.decode.decoder import Batch
from transforms.decode.placement import LABEL_LIST
from transforms.frames.views import Video, ViewMaker
from transforms.io import listing
from transforms.io.ledger import Ledger, Origin
from transforms.io.packed.archives import archive_units
from transforms.io.sources import Source
from transforms.io.units import into_units
from transforms.sequences import forms, raw_input
from transforms.sequences.layout import Layout, learn_layout, with_fields
from transforms.sequences.placing import SequencePlacer

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd

_VIEWS = (*POOLED_VIEWS, "frames")
_LABEL = Feature("label", "int64", label=True)


class Sequences(PoolingJob, FileJob):
    """Turns sequences of feature vectors into pooled records, or keeps their frames.

    The input is `.npy`, `.npz`, HDF5, Parquet or TFRecord files. Each view of the sequences becomes
    a split of its own, such as `train/all`. The job also takes the options for labels and splits,
    such as `metadata` and `holdout`, and the options that every job shares.

        summary = Sequences(input="features", output="out/clips", metadata="labels.csv").run()

    Args:
        feature_name: The name of the feature in a `.npy` file or a top-level HDF5 array.
        features: The features to keep. Without it, all are kept.
        views: The views to write. The default is `all`, `first_half` and `second_half`. The view
            `frames` keeps the frames.
        stats: The statistics to compute, among `mean`, `std`, `min`, `max`, `x3`, `std_all` and
            `topK`, such as `top5`.
        quantized_range: For input of bytes, the low and high end of the values that they stand for.
        short_videos: With `whole`, a sequence that is too short to cut goes whole into each half
            and each part. With `skip`, it is left out of them.
        short_video_frames: A sequence of this many frames or fewer is not halved.
        parts: Adds the views `part0`, `part1` and so on, which cut a sequence into this many parts.
        vocabulary: The path of a table of class names, with the columns Index and Name.
        num_classes: The number of classes, if the labels are indices and there is no vocabulary.
    """

    name = "sequences"

    feature_name: str = option(
        "x", "the name of the feature in a .npy file or a top-level HDF5 array", metavar="NAME"
    )
    views: tuple[str, ...] = option(
        (),
        f"the views to write, among {', '.join(_VIEWS)} (default: the first three)",
        metavar="VIEW",
        choices=_VIEWS,
    )
    quantized_range: tuple[float, float] | None = option(
        None,
        "for input of bytes, the range of values that 0 to 255 stand for",
        metavar=("LO", "HI"),
        minimum=-1e30,
        maximum=1e30,
    )

    def check(self) -> None:
        """Raises `ValueError` if an option has a value that the job cannot use."""
        super().check()
        if not self.feature_name:
            raise ValueError("--feature-name must not be empty")
        if self.quantized_range and not self.quantized_range[0] < self.quantized_range[1]:
            raise ValueError("--quantized-range: LO must be below HI")

    def takes(self, source: Source) -> bool:
        """Tells whether the job reads a file. In an archive, it reads only NumPy files."""
        is_member = source.data is not None
        return forms.form_of(source) == "numpy" if is_member else bool(forms.form_of(source))

    def what_is_taken(self) -> str:
        return "files named *.npy, *.npz, *.h5, *.hdf5, *.parquet or *.tfrecord*"

    # Planning

    def plan(self) -> Plan:
        """Lists the input, and learns the features from its first sequences."""
        files, unused = self.list_sources()
        files = [source for source in files if source.path != self.vocabulary]
        if saved := [s.path for s in files if s.name.lower().endswith((".pt", ".pth"))]:
            # PyTorch's files are ZIP files, so they have been listed as archives.
            raise JobError(f"{first_few(saved)}: this job cannot read it.{advice_for(saved)}")
        layout, notices = self._layout(files)
        classes, side_files, warnings = self._read_vocabulary()
        context = [Feature("id", "string")]
        given = ["group"] if "group" in layout.fields else []
        context += [Feature(name, "string") for name in given]
        try:
            groups = frame_level_groups(
                layout.sizes,
                context,
                self._views,
                self.stats,
                self._dequantizations(layout),
                own_lengths=len(layout.sizes) > 1,
            )
        except ValueError as error:
            raise UsageError(f"{error} Rename one, or leave it out with --features.") from None
        schema = Schema(
            groups,
            classes=classes,
            num_classes=self.num_classes or 0,
            details=layout.to_details(),
            id_feature="id",
            group_feature="group" if given else None,
        )
        warnings += listing.split_out_of_reach(self.input, files)
        sources = list(forms.divided(files))
        return Plan(sources, schema, side_files, unused, notices, warnings=warnings)

    def final_plan(self) -> Plan:
        """Returns the plan with the labels, and with the folds of each view."""
        plan = super().final_plan()
        schema = plan.schema
        if schema.tables and self.append and self.previous_schema:
            schema.tables.earlier = self._earlier_rows()
        parts = {
            f"{part}/{view}": [f"{split}/{view}" for split in listed_in]
            for part, listed_in in schema.parts.items()
            for view in self._views
        }
        # Serving has no group, not even where the files have a column for it.
        given = list(dict.fromkeys([*schema.given_features, *filter(None, [schema.group_feature])]))
        schema = dataclasses.replace(schema, parts=parts, given_features=given)
        if not any(map(schema.label, schema.groups)) and not self.no_labels:
            if self.vocabulary or self.num_classes:
                raise UsageError(
                    "--vocabulary and --num-classes describe labels, and the input has none. Give "
                    "the labels with --metadata or --name-pattern."
                )
            notice = "the sequences have no labels. --metadata or --name-pattern can give them."
            plan = dataclasses.replace(plan, notices=[*plan.notices, notice])
        return dataclasses.replace(plan, schema=schema)

    def _layout(self, files: Sequence[Source]) -> tuple[Layout, list[str]]:
        """Returns the layout, and notices about it. An append keeps the data set's layout."""
        if self.append and self.previous_schema:
            return Layout.from_details(self.previous_schema.details), []
        settled = [source for source in files if not self.is_too_young(source)] or files
        layout = learn_layout(self._unpacked(settled), self.features, self.feature_name)
        of_bytes = [name for name, dtype in layout.dtypes.items() if dtype == "uint8"]
        if of_bytes and not self.quantized_range:
            raise UsageError(
                f"{first_few(of_bytes)}: the frames are bytes. Say which values they stand for, "
                "as in --quantized-range -2 2."
            )
        if self.quantized_range and not of_bytes:
            raise UsageError("--quantized-range is for frames of bytes, and these are floats.")
        layout, unused = with_fields(layout, (s for s in settled if not s.is_archive))
        return layout, [f"Parquet columns that are not used: {first_few(unused)}"] if unused else []

    def _unpacked(self, files: Sequence[Source]) -> Iterator[Source]:
        """Yields the files, with the members of an archive in its place."""
        for source in files:
            if source.is_archive:
                for part in archive_units(into_units([source], "")[0], self.takes):
                    yield from part.sources
            else:
                yield source

    def _with_label(self, schema: Schema, tables: FileTables | None) -> Schema:
        """Adds the label of the tables, or else of the name pattern, or else of the files."""
        layout = Layout.from_details(schema.details)
        in_tables = tables.columns if tables else []
        in_names = name_patterns.field_names(self.name_pattern) if self.name_pattern else []
        is_given = self.no_labels or "labels" in in_tables or "label" in (*in_tables, *in_names)
        if not is_given and not {"label", "labels"} & {*layout.fields}:
            return schema
        # `Placement` replaces the single label if the options ask for a list, or for no label.
        label = LABEL_LIST if not is_given and "labels" in layout.fields else _LABEL
        are_indices = schema.classes or self.num_classes or (layout.has_indices and not is_given)
        groups = {view: {**group, label.name: label} for view, group in schema.groups.items()}
        return dataclasses.replace(schema, groups=groups, labels_are_names=not are_indices)

    def _ids_by_file(self, plan: Plan) -> dict[str, list[str]]:
        files = {s.path: dataclasses.replace(s, span=None) for s in plan.sources}
        return {
            path: [entry.id for entry in forms.read_entries(file, (), Ledger(max_kept=0))]
            if not self.is_too_young(file)
            else []
            for path, file in files.items()
            if forms.holds_many(file)
        }

    def _earlier_rows(self) -> dict[str, tuple[str | None, str | None]]:
        """Returns what the tables said of each file of many sequences that is in the data set."""
        manifest = OutputFolder(self.output).manifest()
        return {
            file.path: file.table_values
            for file in (input_lists.read_files(manifest) if manifest else ())
            if file.role == "data" and not file.is_archive
            if forms.holds_many(Source(file.name, file.path, file.size))
        }

    def _dealer(self) -> Dealer:
        return dataclasses.replace(super()._dealer(), training_groups=self._training_groups)

    def _training_groups(self, sources: Sequence[Source], schema: Schema) -> Iterator[str]:
        placer = SequencePlacer(self._placement, schema, self.sample, Ledger(max_kept=0))
        return (own["group"] for split, _, own in placer.placed(sources, ()) if is_training(split))

    # Decoding

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Returns the batches of `decode`, which itself samples and places each sequence."""
        return self.decode(sources, schema, ledger)

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Returns the batches of every view of the sequences in `sources`."""
        layout = Layout.from_details(schema.details)
        placer = SequencePlacer(self._placement, schema, self.sample, ledger)

        def videos() -> Iterator[tuple[str, Origin, Video]]:
            for split, entry, fields in placer.placed(sources, self.features or None):
                try:
                    frames = layout.frames_of(entry)
                except BadRecord as fault:
                    ledger.reject(entry.origin, fault)
                    continue
                size = sum(own.nbytes for own in frames.values())
                yield split, entry.origin, Video(fields, frames, dict(entry.context), size)

        maker = ViewMaker(
            layout.sizes,
            self._dequantizations(layout),
            schema.analyzed.keys(),
            self._views,
            self.stats,
            self._cuts,
            ledger,
            self.num_classes,
            own_lengths=len(layout.sizes) > 1,
        )
        return maker.batches(videos())

    def _dequantizations(self, layout: Layout) -> dict[str, Dequantization]:
        line = dequantization(*self.quantized_range) if self.quantized_range else None
        return {name: line if dtype == "uint8" else None for name, dtype in layout.dtypes.items()}

    # Serving

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the TensorFlow pooling of sequences into the view that `split` ends in."""
        from transforms.frames.front_end import ViewPooler
        from transforms.sequences.front_end import for_sequences

        layout, view = Layout.from_details(schema.details), split.rpartition("/")[2]
        pooler = ViewPooler(view, self.stats, self._dequantizations(layout), self._cuts)
        return for_sequences(layout, pooler)

    def source_of(self, raw: bytes) -> Source:
        """Returns a file's bytes as a source in memory, for `load_transform`."""
        return raw_input.as_source(raw)

    def prepared_arrays(self, raw: Any, schema: Schema) -> Any:
        """Returns sequences that `load_transform` was given as arrays as the bytes of files."""
        return raw_input.as_files(raw, list(Layout.from_details(schema.details).sizes))
