"""Defines `shardmill records`, the job for existing Examples and for tables."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from beam_jobs.job import Job, Plan
from beam_jobs.placing import about_the_deal
from schemas import splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, first_few
from schemas.folds import Deal, parse_folds
from schemas.options import option
from shardmill.format.file_kinds import advice_for, describe
from shardmill.format.records import framed
from transforms.decode import fingerprints
from transforms.decode.dealing import Dealer
from transforms.decode.decoder import BATCH_BYTES, Batch
from transforms.decode.placement import Placement, card_of, file_key
from transforms.io import listing, source_splits, tfrecord_input
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.records import inference, rows
from transforms.records.fitting import Fitter
from transforms.records.options import ROLES, Choices, joined_shapes

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd

_SERVED = "served"  # This key of a source's details marks an Example that is being served.


class Records(Job):
    """Turns existing tf.Example TFRecords, or Parquet or CSV tables, into a data set.

    The features are inferred from the first records. Floats are analyzed, and are scaled only if
    `normalize` is given. Integers and bytes pass through unchanged. The job also takes the options
    that every job shares, such as `input` and `output`.

        summary = Records(input="old/train-*", output="out/new", columns="label=class").run()

    Args:
        columns: The features that play a role, such as `label=class`. The roles are `label`,
            `labels`, `id`, `split` and `group`.
        features: The features to keep, besides those with a role. Without it, all are kept.
        shape: The shapes of features, such as `image=28,28`. A first size of -1 varies.
        types: The types of features, such as `price=float`, `count=int` or `zip=string`.
        split: The split of all input. Without it, the names of the files and folders decide.
        holdout: Shares of the training records to move to other splits, such as `eval=0.1`. A hash
            of the group decides, or else of the id, or else of the record's place in its file.
        assign: The groups to put into splits, such as `test=theo`.
        folds: The number of folds for cross-validation, or `groups` for one fold for each group.
        stratify: Whether `holdout` and `folds` keep each class's share.
    """

    name = "records"
    default_normalize = "none"

    columns: tuple[str, ...] = option(
        (),
        f"the features that play a role, as in label=class; the roles are {', '.join(ROLES)}",
        metavar="ROLE=FEATURE",
    )
    features: tuple[str, ...] = option((), "the features to keep (default: all)", metavar="NAME")
    shape: tuple[str, ...] = option(
        (),
        "the shape of a feature, as in image=28,28; tokens=-1 is a list of any length",
        metavar="NAME=SIZES",
        convert=joined_shapes,
    )
    types: tuple[str, ...] = option(
        (), "the type of a feature: float, int or string, as in zip=string", metavar="NAME=TYPE"
    )
    split: str | None = option(
        None, "the split of all input (default: from file or folder names)", metavar="NAME"
    )
    holdout: tuple[str, ...] = option(
        (),
        "move shares of the training records to other splits, as in eval=0.1; the group decides, "
        "or else the id",
        metavar="NAME=SHARE",
        serving=False,
    )
    assign: tuple[str, ...] = option(
        (), "put groups into splits, as in test=theo", metavar="SPLIT=GROUP", serving=False
    )
    folds: int | str | None = option(
        None,
        "deal the training groups, or else the records, into this many folds for "
        "cross-validation; the word groups makes one fold for each group",
        metavar="K|groups",
        convert=parse_folds,
        serving=False,
    )
    stratify: bool = option(
        False,
        "keep each class's share in the splits of --holdout and --folds, if there are no groups",
        serving=False,
    )

    def check(self) -> None:
        """Raises `ValueError` if an option has a value that the job cannot use."""
        roles = self._choices.roles
        splits.parse_holdout(self.holdout)
        if splits.parse_assignments(self.assign) and "group" not in roles:
            raise ValueError("--assign places groups. Name them with --columns group=FEATURE.")
        if self.stratify and not (self.holdout or self.folds):
            raise ValueError("--stratify acts on --holdout and --folds, and neither is given")
        if self.split:
            splits.checked(self.split)

    def takes(self, source: Source) -> bool:
        """Returns whether a file in a folder is named as a TFRecord, Parquet or CSV file."""
        return rows.form_by_name(source) is not None

    def plan(self) -> Plan:
        """Lists the input files, and infers the schema from their first records."""
        files, unused = self._list_files()
        warnings = []
        if not self.split:
            tfrecord_input.note_data_set_splits(files)
            warnings = list(tfrecord_input.name_and_folder_disagree(files))
        if self.append and self.previous_schema:
            # The classes and the folds of an append are worked out anew, as for any job.
            schema = dataclasses.replace(self.previous_schema, classes=None, deal=None, parts={})
        else:
            settled = [source for source in files if not self.is_too_young(source)] or files
            sample = inference.sample_rows(settled, self._choices, self.encoding)
            schema = inference.inferred_schema(sample, self._choices)
        sources, notices = list(rows.divided(files)), list(self._notices_about(schema))
        return Plan(sources, schema, unused=unused, notices=notices, warnings=warnings)

    def final_plan(self) -> Plan:
        """Returns `plan`, with the deal of `--folds` and `--stratify`."""
        plan = self.plan()
        if not (self.folds or self.stratify):
            return plan
        placement = Placement(None, self.holdout, self.assign, self.stratify)
        dealer = Dealer(self, placement, self.folds, self.stratify, self._removed)
        plan = dealer.with_deal(plan, self.previous_schema if self.append else None)
        is_append = bool(self.append and self.previous_schema)
        notices = about_the_deal(plan.schema.deal or Deal(), is_append)
        return dataclasses.replace(plan, deal_notices=list(notices))

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields the records of `sources`, in batches of one split each."""
        fitter = Fitter(schema, self._choices, ledger)
        for source in sources:
            pending: dict[str, list[tuple[Origin, dict[str, Any]]]] = {}
            count = size = 0
            for row, split, record in self._records(source, schema, fitter, ledger):
                pending.setdefault(split, []).append((row.origin, record))
                count, size = count + 1, size + row.size
                if count == rows.BATCH_ROWS or size >= BATCH_BYTES:
                    yield from _batches(pending)
                    pending, count, size = {}, 0, 0
            yield from _batches(pending)

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Returns the batches of `decode`, with groups and dealt records in their splits."""
        batches = super().final_batches(sources, schema, ledger)
        if not (schema.group_feature or schema.deal):
            return batches
        placement = self._placement
        return (part for b in batches if b.origins for part in placement.placed(b, schema, ledger))

    def expected_splits(self) -> Sequence[str]:
        """Returns the splits that `--holdout` and `--assign` ask to have records."""
        assigned = splits.parse_assignments(self.assign).values()
        return list(dict.fromkeys([*splits.parse_holdout(self.holdout), *assigned]))

    def notices_of(self, seen: Mapping[str, Counter[str]], unused: Sequence[str]) -> Iterator[str]:
        """Yields remarks on where the groups went."""
        return self._placement.notices(seen)

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the TensorFlow decoding of serialized Examples."""
        from transforms.records.front_end import example_front_end

        return example_front_end(schema)

    def source_of(self, raw: bytes) -> Source:
        """Returns one serialized Example as a TFRecord file in memory, for `load_transform`."""
        source = super().source_of(b"".join(framed(raw)))
        return dataclasses.replace(source, details={_SERVED: True})

    @property
    def _choices(self) -> Choices:
        return Choices.parse(self.features, self.shape, self.types, self.columns)

    @property
    def _placement(self) -> Placement:
        """The placement of groups and dealt records. `_held_out` moves records without a group."""
        holdout = self.holdout if "group" in self._choices.roles else ()
        return Placement(None, holdout, self.assign, self.stratify)

    def _list_files(self) -> tuple[list[Source], list[Source]]:
        """Returns the files to read, and the files that the job does not use.

        A file that is named or matched by a glob is a TFRecord file unless its name says otherwise.
        Of the files in folders, only one kind is read, because a table that lies beside TFRecords
        is most likely about them.
        """
        named, found = listing.list_inputs(self.input, self.output)
        used = [source for source in named if self.takes(source) or not describe(source.name, b"")]
        for form in ("examples", "parquet", "csv"):
            if of_form := [source for source in found if rows.form_by_name(source) == form]:
                used += of_form
                break
        paths = {source.path for source in used}
        unused = [source for source in (*named, *found) if source.path not in paths]
        if not used:
            raise JobError(
                f"{first_few(self.input)}: no file is named *.tfrecord*, *.parquet, *.csv or "
                "*.tsv. For TFRecord files with other names, give a glob such as 'DIR/train-*'. "
                f"There are: {first_few(source.name for source in unused)}"
                + advice_for(source.path for source in unused)
            )
        return listing.in_order(used), unused

    def _notices_about(self, schema: Schema) -> Iterator[str]:
        """Yields the schema in a dry run, and a hint about features that are named like roles."""
        features, roles = schema.features("train"), self._choices.roles
        if self.dry_run:
            yield "the schema has these features:"
            for name, feature in features.items():
                sizes = ", ".join(str(size or -1) for size in feature.shape)
                own = [role for role, player in roles.items() if player == name]
                remarks = [f"the {role}" for role in own] + ["analyzed"] * bool(feature.analyzed)
                yield ", ".join([f"  {name}: {feature.dtype} [{sizes}]", *remarks])
        taken = {*roles, *roles.values(), *(("label", "labels") if self._choices.label else ())}
        idle = [role for role in ("label", "labels", "split", "group") if role in features]
        if pairs := [f"{r}={r}" for r in idle if r not in taken and not features[r].analyzed]:
            yield (
                "a feature plays no role by its name alone. To give it that role, pass "
                f"--columns {' '.join(pairs)}"
            )

    def _records(
        self, source: Source, schema: Schema, fitter: Fitter, ledger: Ledger
    ) -> Iterator[tuple[rows.Row, str, dict[str, Any]]]:
        """Yields each good row of a source with its split and its record, and rejects the rest."""
        file_split, is_served = self._split_of(source, schema), _SERVED in (source.details or {})
        for row in rows.read_rows(source, ledger, self._choices.wanted, self.encoding):
            try:
                record = fitter.served_record(row) if is_served else fitter.record(row)
                own_split = None if is_served or self.split else fitter.split(row)
            except BadRecord as fault:
                ledger.reject(row.origin, fault)
                continue
            yield row, self._held_out(own_split or file_split, row.origin, record, schema), record

    def _split_of(self, source: Source, schema: Schema) -> str:
        """Returns a file's split, from `--split`, a manifest, its name or its folders, in order."""
        words = re.findall("[a-z]+", source.file_name.lower())
        return (
            self.split
            or tfrecord_input.split_in_data_set(source)
            or splits.from_file_name(source.file_name, source.folders[-1])
            or next(filter(splits.from_folder, words), None)
            or source_splits.folder_split(source, schema)
        )

    def _held_out(
        self, split: str, origin: Origin, record: Mapping[str, Any], schema: Schema
    ) -> str:
        """Returns a record's split after `--holdout`, unless its group or a deal will place it."""
        if not self.holdout or schema.group_feature:
            return split
        # With --stratify and no deal yet, planning is looking through the records to deal them.
        if self.stratify and (
            not schema.deal or card_of(origin).name in schema.deal.split_of_record
        ):
            return split
        if schema.id_feature:
            [key] = fingerprints.texts([record[schema.id_feature]])
        else:
            key = f"{file_key(origin.source)}#{origin.number}"
        return splits.held_out(split, key, self.holdout)


def _batches(by_split: Mapping[str, Sequence[tuple[Origin, dict[str, Any]]]]) -> Iterator[Batch]:
    for split, records in by_split.items():
        yield Batch.of_records(split, *zip(*records, strict=True))
