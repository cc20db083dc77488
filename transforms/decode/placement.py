"""Gives records their labels, splits and groups, from the files' names and from tables.

This is the work behind `--name-pattern`, `--metadata`, `--split-list`, `--holdout` and `--assign`,
and any job that reads files can use it. The values that a name or a table gives are called fields.
The fields `label`, `split` and `group` have a meaning, and any other just becomes a text feature.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from schemas import name_patterns, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, UsageError, counted, first_few
from schemas.file_tables import FileTables, ambiguous_row
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from transforms.decode import fingerprints
from transforms.decode.decoder import Batch
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

# These are the kinds under which `Ledger.observe` counts rows and groups.
_SEEN_ROWS, _SEEN_GROUPS = "rows of members", "groups by split"
_MAX_GROUPS_LISTED = 30
_NO_ROW = "no row of --metadata is about it, so it is left out. Check the table and --columns."


@dataclasses.dataclass(frozen=True)
class Placement:
    """Applies the options that place records.

    If several of them give the same field, a table overrides the file's name, a `--split-list`
    overrides a `--metadata` table, and `--assign` overrides all of these.

    Attributes:
        pattern: The value of `--name-pattern`, such as `{label}_{group}.wav`.
        holdout: The values of `--holdout`, such as `eval=0.1`.
        assign: The values of `--assign`, such as `test=theo`.
    """

    pattern: str | None
    holdout: Sequence[str]
    assign: Sequence[str]

    def extended(self, schema: Schema, tables: FileTables | None) -> Schema:
        """Returns the job's schema with a text feature for each field but `label` and `split`.

        Raises:
            UsageError: The fields or `--assign` do not fit the job's own features.
        """
        names = [*name_patterns.field_names(self.pattern)] if self.pattern else []
        names = list(dict.fromkeys([*names, *(tables.columns if tables else ())]))
        groups, added = {}, []
        for pattern, features in schema.groups.items():
            if "label" in names and not any(f.label and not f.shape for f in features.values()):
                raise UsageError(
                    "--name-pattern or --metadata gives a label, but this job's records have no "
                    "single label. Give the field another name."
                )
            fields = [name for name in names if name not in ("label", "split")]
            for name in fields:
                if name in features and features[name] != Feature(name, "string"):
                    raise UsageError(
                        f"the job has a feature {name} of its own. Give the field another name "
                        "in --name-pattern or --columns."
                    )
            added += [name for name in fields if name not in features and name not in added]
            groups[pattern] = dict(features) | {name: Feature(name, "string") for name in fields}
        group = "group" if "group" in names else schema.group_feature
        if self.assign and not group:
            raise UsageError("--assign places groups. Name them with --name-pattern or --metadata.")
        return dataclasses.replace(
            schema,
            groups=groups,
            given_features=added,
            group_feature=group,
            numbered_classes="label" in names,
            tables=tables,
        )

    def described(
        self, sources: Iterable[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Source]:
        """Sets `source.given` to each file's fields, and yields the files that are to be decoded.

        A file whose fields are bad is rejected, and one that `--metadata` lacks is skipped.
        Such a file counts as one input record.
        """
        for source in sources:
            try:
                source.given = self._fields_of(source, schema, ledger)
            except BadRecord as fault:
                ledger.read()
                ledger.reject(Origin(source), fault)
                continue
            if source.given is None:
                ledger.read()
                ledger.skip("without a row in --metadata")
                ledger.warn(DataWarning("file_without_row", _NO_ROW), source)
            else:
                yield source

    def placed(self, batch: Batch, schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Adds the fields of each record's file to a batch, and yields a batch per final split."""
        given = [origin.source.given or {} for origin in batch.origins]
        columns = dict(batch.columns)
        label = schema.label(batch.split)
        for name in dict.fromkeys(name for fields in given for name in fields if name != "split"):
            values: list[Any] = [fields.get(name, "") for fields in given]
            if name == "label" and label:
                columns[label.name] = [_parse_label(value, schema) for value in values]
            else:
                columns[name] = values
        for name in schema.given_features:
            columns.setdefault(name, [""] * len(given))
        group = schema.group_feature
        groups = fingerprints.texts(columns[group]) if group else [""] * len(given)
        rows: dict[str, list[int]] = {}
        for row, origin in enumerate(batch.origins):
            split = self._final_split(
                given[row].get("split") or batch.split, groups[row], origin.source
            )
            rows.setdefault(split, []).append(row)
            if groups[row] and (self.holdout or self.assign):
                self._observe_group(split, groups[row], ledger)
        whole = dataclasses.replace(batch, columns=columns)
        for split, rows_of_split in rows.items():
            yield whole.take(rows_of_split, split)

    def notices(self, seen: Mapping[str, Counter[str]]) -> Iterator[str]:
        """Yields notices of where the groups went, and of assigned groups that are missing."""
        pairs = sorted(key.split("\0", 1) for key in seen.get(_SEEN_GROUPS, ()))
        if absent := sorted(self._assigned.keys() - {group for _, group in pairs}):
            yield f"--assign: no record of this run has the group {first_few(absent)}"
        if 0 < len(pairs) < _MAX_GROUPS_LISTED:
            by_split: dict[str, list[str]] = {}
            for split, group in pairs:
                by_split.setdefault(split, []).append(group)
            lists = (f"{split}: {', '.join(groups)}" for split, groups in by_split.items())
            yield f"the groups went to {'; '.join(lists)}"

    def _fields_of(self, source: Source, schema: Schema, ledger: Ledger) -> dict[str, str] | None:
        """Returns a file's fields, or None if `--metadata` is given and has no row for the file."""
        given: dict[str, str] = {}
        if tables := schema.tables:
            indices = tables.rows_of(source.unpacked_path, source.name)
            for index in indices:
                given |= tables.rows[index].values
                if source.data is not None:  # it is a member of an archive
                    ledger.observe(_SEEN_ROWS, str(index))
            if tables.has_metadata and all(tables.rows[index].is_listed for index in indices):
                return None
            needed = {"label", "group"} & {*tables.columns}
            if empty := sorted(name for name in needed if not given.get(name)):
                raise BadRecord(
                    f"no {empty[0]}", f"its row has none: {tables.rows[indices[0]].place}"
                )
        if self.pattern:
            given = name_patterns.fields_of(self.pattern, source.unpacked_path) | given
        try:
            if given.get("split"):
                given["split"] = splits.as_given(given["split"])
        except ValueError as error:
            raise BadRecord("not a split", str(error)) from None
        if "label" in given:
            _parse_label(given["label"], schema)  # this raises `BadRecord` for an unknown class
        return given

    def _final_split(self, split: str, group: str, source: Source) -> str:
        """Returns a record's split. A group is held out whole, and otherwise each file is."""
        if group:
            return splits.of_group(split, group, self._assigned, self.holdout)
        return splits.held_out(split, file_key(source), self.holdout)

    def _observe_group(self, split: str, group: str, ledger: Ledger) -> None:
        """Notes a group for `notices`. Once there are too many, only assigned ones are noted."""
        if group in self._assigned or len(ledger.seen.get(_SEEN_GROUPS, ())) < _MAX_GROUPS_LISTED:
            ledger.observe(_SEEN_GROUPS, f"{split}\0{group}")

    @functools.cached_property
    def _assigned(self) -> dict[str, str]:
        return splits.parse_assignments(self.assign)


def file_key(source: Source) -> str:
    """Returns `folder/name`, which stays the same if the input is moved or put into an archive."""
    return f"{source.folders[-1]}/{source.file_name}"


def check_rows(tables: FileTables, seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
    """Yields a warning if some rows of the tables match no input file.

    This can only be checked after decoding, because only then are all members of archives known.

    Raises:
        JobError: One row matches several members.
    """
    members = seen.get(_SEEN_ROWS, Counter())
    for index, count in members.items():
        if count > 1:
            raise ambiguous_row(tables.rows[int(index)], f"{count} members of archives")
    rows = [row for i, row in enumerate(tables.rows) if not row.has_file and str(i) not in members]
    if rows:
        examples = first_few((f"{row.file} ({row.place})" for row in rows[:3]), len(rows))
        message = f"{counted(len(rows), 'row')} about no input file: {examples}. Check --input."
        yield DataWarning("row_without_file", message, len(rows))


def _parse_label(text: str, schema: Schema) -> str | int:
    """Returns a label field in the form in which the job gives labels: as a name or as an index."""
    if schema.labels_are_names:
        return text
    if text in (schema.classes or ()):
        return list(schema.classes or ()).index(text)
    if not text.isdecimal() or len(text) > 9:
        known = first_few(schema.classes, limit=12) if schema.classes else "whole numbers"
        raise BadRecord("unknown class", f"{text!r} is not among {known}")
    return int(text)
