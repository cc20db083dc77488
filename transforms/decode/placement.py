"""Gives records the labels, splits and groups that file names, tables and options say they have.

This works for any job that reads files. It wraps the job's `decode`: before it, each file is looked
up, and after it, the records get their fields and their final splits. A job whose files hold
records with ids places each record itself, with `given_to`, `label_value` and `final_split`.
"""

import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from schemas import folds, name_patterns, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, UsageError, counted, first_few
from schemas.file_tables import FileTables, ambiguous_row, id_path
from schemas.folds import Card
from schemas.warnings import DataWarning
from shardmill.format.features import Feature, label_among
from shardmill.format.split_patterns import is_training
from transforms.decode import fingerprints
from transforms.decode.decoder import Batch
from transforms.io import source_splits
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

LABEL_LIST = Feature("labels", "int64", (None,), label=True)
# The ledger counts under these names the rows that members of archives match, and where groups go.
_ROWS, _GROUPS = "rows of members", "groups by split"
CLASS_FOLDERS = "classes from folders"  # A job counts a class under this name if a folder gave it.
_FEW_GROUPS = 30  # With fewer groups than this, a notice says where each went.
_NO_ROW = "no row of --metadata is about it, so it is left out. Check the table and --columns."


@dataclasses.dataclass(frozen=True)
class Placement:
    """The options that place records.

    Where they disagree, `--assign` wins over a list, a list over a table, a table over a file's
    name, and the name over the folders.

    Attributes:
        pattern: The value of `--name-pattern`.
        holdout: The values of `--holdout`.
        assign: The values of `--assign`.
        stratify: Whether the held-out records are dealt by planning, and not chosen by a hash.
    """

    pattern: str | None
    holdout: Sequence[str]
    assign: Sequence[str]
    stratify: bool = False

    def extended(
        self, schema: Schema, tables: FileTables | None, no_labels: bool, has_label_lists: bool
    ) -> Schema:
        """Returns the job's schema with the features that names and tables give.

        Args:
            no_labels: Drop the job's label.
            has_label_lists: Put the list feature `labels` in the place of the job's label.
        """
        names = [*name_patterns.field_names(self.pattern)] if self.pattern else []
        names = list(dict.fromkeys([*names, *(tables.columns if tables else ())]))
        replaces_label = no_labels or has_label_lists
        not_fields = ("label", "split", "labels") if has_label_lists else ("label", "split")
        fields = {name: Feature(name, "string") for name in names if name not in not_fields}
        if has_label_lists:
            fields["labels"] = LABEL_LIST

        added: dict[str, Feature] = {}
        groups, dropped = {}, None
        for pattern, features in schema.groups.items():
            label = label_among(features)
            if "label" in names and not replaces_label and (label is None or label.shape):
                raise UsageError("a label is given, and this job's records have no single label.")
            if replaces_label and label:
                features = {name: f for name, f in features.items() if f != label}
                dropped = label.name
            if taken := [name for name, f in fields.items() if features.get(name, f) != f]:
                raise UsageError(
                    f"the job has a feature {taken[0]} of its own. Give the field another name."
                )
            added |= {name: f for name, f in fields.items() if name not in features}
            groups[pattern] = dict(features) | fields
        group = "group" if "group" in names else schema.group_feature
        if self.assign and not group:
            raise UsageError("--assign places groups. Name them with --name-pattern or --metadata.")
        if no_labels:
            schema = dataclasses.replace(schema, classes=None, class_ids=None, num_classes=0)
        elif has_label_lists and not dropped:
            schema = dataclasses.replace(schema, labels_are_names=True)
        return dataclasses.replace(
            schema,
            groups=groups,
            given_features=list(added),
            group_feature=group,
            numbered_classes="label" in names or has_label_lists,
            tables=tables,
            dropped_label=dropped,
        )

    def described(
        self, sources: Iterable[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Source]:
        """Sets each source's `given`, and yields the sources that are to be decoded.

        A source that has no row, or a bad one, counts as one input record that is left out.
        """
        for source in sources:
            try:
                source.given = self.given_to(source, schema, ledger)
            except BadRecord as fault:
                ledger.read()
                ledger.reject(Origin(source), fault)
                continue
            if source.given is None:
                ledger.read()
                skip_without_row(source, ledger)
            else:
                yield source

    def placed(self, batch: Batch, schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Adds the given fields to a decoded batch, and yields a batch for each final split."""
        given = [origin.source.given or {} for origin in batch.origins]
        columns = {name: c for name, c in batch.columns.items() if name != schema.dropped_label}
        features, label = schema.features(batch.split), schema.label(batch.split)
        for name in dict.fromkeys(name for own in given for name in own if name != "split"):
            values: list[Any] = [own.get(name, "") for own in given]
            if features.get(name) == LABEL_LIST:
                columns[name] = [_labels(value, schema) for value in values]
            elif name != "label":
                columns[name] = values
            elif label and label != LABEL_LIST:
                columns[label.name] = [_label(value, schema) for value in values]
        for name in schema.given_features:
            columns.setdefault(name, [""] * len(given))

        group = schema.group_feature
        groups = fingerprints.texts(columns[group]) if group else [""] * len(given)
        rows: dict[str, list[int]] = {}
        for row, origin in enumerate(batch.origins):
            split = given[row].get("split") or batch.split
            split = self.final_split(split, groups[row], origin, schema, ledger)
            rows.setdefault(split, []).append(row)
        whole = dataclasses.replace(batch, columns=columns)
        yield from (whole.take(own, split) for split, own in rows.items())

    def folder_split(self, source: Source, schema: Schema) -> str:
        """Returns the split that a file's folders give, for when the file is not decoded."""
        folders = [name for name in source.lineage if name not in (schema.classes or ())]
        named = splits.from_the_split_down(folders) or source_splits.suffixed_in(source, schema)
        return named[0].lower() if named else "train"

    def split_of_group(self, split: str, group: str) -> str:
        """Returns the split of a group after `--assign` and `--holdout`."""
        return splits.of_group(split, group, self._assigned, self.holdout)

    def notices(self, seen: Mapping[str, Counter[str]]) -> Iterator[str]:
        """Yields remarks on classes that are folders' names, and on where the groups went."""
        if classes := sorted(seen.get(CLASS_FOLDERS, ())):
            yield (
                f"this run's classes are the names of folders: {first_few(classes)}. If those are "
                "no classes, pass --no-labels, or take the labels from --name-pattern, or from "
                "--metadata with --columns label=COLUMN or labels=COLUMN."
            )
        pairs = sorted(key.split("\0", 1) for key in seen.get(_GROUPS, ()))
        if absent := sorted(self._assigned.keys() - {group for _, group in pairs}):
            yield f"--assign: no record of this run has the group {first_few(absent)}"
        if 0 < len(pairs) < _FEW_GROUPS:
            by_split: dict[str, list[str]] = {}
            for split, group in pairs:
                by_split.setdefault(split, []).append(group)
            lists = (f"{split}: {', '.join(groups)}" for split, groups in by_split.items())
            yield f"the groups went to {'; '.join(lists)}"

    def given_to(
        self, source: Source, schema: Schema, ledger: Ledger, own: Mapping[str, str] | None = None
    ) -> dict[str, str] | None:
        """Returns the fields of a file, or None if `--metadata` has no row about it.

        Args:
            source: The file, or what `id_source` gives for one of its records.
            own: The fields that the record itself holds. They win over a name, but not a table.

        Raises:
            BadRecord: A field is missing, or is no split or class.
        """
        given: dict[str, str] = {}
        if tables := schema.tables:
            indices = tables.rows_of(source.unpacked_path, source.name)
            for index in indices:
                given |= tables.rows[index].values
                if source.data is not None:
                    ledger.observe(_ROWS, str(index))
            if tables.has_metadata and all(tables.rows[index].is_listed for index in indices):
                return None
            needed = {"group"} if schema.dropped_label else {"label", "group"}
            if empty := sorted(name for name in needed & {*tables.columns} if not given.get(name)):
                raise BadRecord(
                    f"no {empty[0]}", f"its row has none: {tables.rows[indices[0]].place}"
                )
        for name, value in (own or {}).items():
            given[name] = given.get(name) or value
        if self.pattern:
            given = name_patterns.fields_of(self.pattern, source.unpacked_path) | given
        try:
            given |= {"split": splits.as_given(given["split"])} if given.get("split") else {}
        except ValueError as error:
            raise BadRecord("not a split", str(error)) from None
        if schema.dropped_label:
            given["label"] = ""  # so the job does not look for a label, which would be dropped
        elif "label" in given and any(map(schema.label, schema.groups)):
            _label(given["label"], schema)
        if "labels" in given and any(g.get("labels") == LABEL_LIST for g in schema.groups.values()):
            _labels(given["labels"], schema)
        return given

    def final_split(
        self, split: str, group: str, origin: Origin, schema: Schema, ledger: Ledger, key: str = ""
    ) -> str:
        """Applies `--assign` and `--holdout` to one record, and then `--folds`.

        Args:
            key: What a hash places the record by. The default is the name of its file.
        """
        deal, card = schema.deal, card_of(origin)
        card = card._replace(key=key or card.key)
        if group:
            split = self.split_of_group(split, group)
            if self.holdout or self.assign:
                self._observe(split, group, ledger)
        elif deal and card.name in deal.split_of_record:
            split = deal.split_of_record[card.name] or split
        elif deal or not self.stratify:  # with --stratify and no deal yet, planning is looking
            split = splits.held_out(split, key or file_key(origin.source), self.holdout)
        if deal and deal.num_folds and is_training(split):
            return _part_names(deal.num_folds)[deal.fold_of(group, card)]
        return split

    def _observe(self, split: str, group: str, ledger: Ledger) -> None:
        if group in self._assigned or len(ledger.seen.get(_GROUPS, ())) < _FEW_GROUPS:
            ledger.observe(_GROUPS, f"{split}\0{group}")

    @functools.cached_property
    def _assigned(self) -> dict[str, str]:
        return splits.parse_assignments(self.assign)


@functools.cache  # `final_split` asks for each record
def _part_names(num_folds: int) -> list[str]:
    return list(folds.parts_for(num_folds))


def id_source(path: str, record_id: str) -> Source:
    """Returns what stands for one record of a file, where rows and patterns look for a file."""
    own_path, name = id_path(path, record_id)
    return Source(name, own_path, 0)


def skip_without_row(source: Source, ledger: Ledger) -> None:
    """Counts one input record as skipped because `--metadata` has no row about it."""
    ledger.skip("without a row in --metadata")
    ledger.warn(DataWarning("file_without_row", _NO_ROW), source)


def file_key(source: Source) -> str:
    """Returns the names of a file and of its folder, which moving or packing the input keeps."""
    return f"{source.folders[-1]}/{source.file_name}"


def card_of(origin: Origin) -> Card:
    """Returns the names by which an input record is dealt. The windows of a clip share them."""
    return Card(f"{origin.source}#{origin.number}", f"{file_key(origin.source)}#{origin.number}")


def check_rows(tables: FileTables, seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
    """Yields a warning about rows without a file. It can run only once every archive is read.

    Raises:
        JobError: A row matches several members of archives, or a table matches no input file.
    """
    members = seen.get(_ROWS, Counter())
    for index, count in members.items():
        if count > 1:
            raise ambiguous_row(tables.rows[int(index)], f"{count} members of archives")
    matched = {int(index) for index in members}
    tables.check_each_matches(matched)
    rows = [
        row
        for index, row in enumerate(tables.rows)
        if not (row.has_file or row.is_remark or index in matched)
    ]
    if rows:
        examples = first_few((f"{row.file} ({row.place})" for row in rows[:3]), len(rows))
        message = f"{counted(len(rows), 'row')} about no input file: {examples}. Check --input."
        yield DataWarning("row_without_file", message, len(rows))


def label_value(label: Feature, text: str, schema: Schema) -> str | int | list[str | int]:
    """Returns the value of a label feature, given the field `label` or `labels`."""
    return _labels(text, schema) if label.varies else _label(text, schema)


def _labels(cell: str, schema: Schema) -> list[str | int]:
    """Returns the labels in a row's `labels`, which the table reader has made a JSON list."""
    return [_label(name, schema) for name in json.loads(cell or "[]")]


def _label(text: str, schema: Schema) -> str | int:
    """Returns a given label in the form of the job's own labels, which is a name or an index."""
    if schema.labels_are_names:
        return text
    if text in (schema.classes or ()):
        return list(schema.classes or ()).index(text)
    if not text.isdecimal() or len(text) > 9:
        known = (
            first_few(schema.classes, limit=12)
            if schema.classes
            else "the class indices 0, 1, 2 and so on"
        )
        raise BadRecord("unknown class", f"{text!r} is not among {known}")
    return int(text)
