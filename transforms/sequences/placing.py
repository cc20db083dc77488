"""Gives each sequence its labels, its other fields and its final split, before it is pooled."""

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from schemas import splits
from schemas.dataset import Schema
from schemas.errors import BadRecord
from shardmill.format.features import Feature, label_among
from transforms.decode import sampling
from transforms.decode.placement import Placement, id_source, label_value, skip_without_row
from transforms.io import metadata, source_splits
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sequences.forms import Entry, holds_many, read_entries

# The `details` of a source that is being served. Its sequences get no labels, and are not placed.
SERVED = {"served": True}


@dataclasses.dataclass(frozen=True)
class SequencePlacer:
    """Applies a `Placement` to single sequences.

    Attributes:
        placement: What the options say about labels, groups and splits.
        schema: The schema of the run, with its tables and its deal.
        sample: The share of the sequences to keep, or None to keep all.
        ledger: Receives the sequences that are read, rejected or skipped.
    """

    placement: Placement
    schema: Schema
    sample: float | None
    ledger: Ledger

    def placed(
        self, sources: Sequence[Source], names: Collection[str] | None
    ) -> Iterator[tuple[str, Entry, dict[str, Any]]]:
        """Yields each sequence that goes in, between its split and the values of its fields.

        Args:
            names: The arrays that will be read, as for `read_entries`.
        """
        for source in sources:
            split = _split_of_file(source, self.schema)
            for entry in read_entries(source, names, self.ledger):
                if source.details == SERVED:
                    yield "train", dataclasses.replace(entry, context={}), self._blanks(entry)
                    continue
                try:
                    placed = self._place(entry, split)
                except BadRecord as fault:
                    self.ledger.reject(entry.origin, fault)
                    continue
                if placed:
                    yield placed

    def _place(self, entry: Entry, split: str) -> tuple[str, Entry, dict[str, Any]] | None:
        """Returns what `placed` yields for a sequence, or None if it has been skipped."""
        if not entry.id:
            raise BadRecord("no id", "the sequence has neither an id nor a video_id")
        source = entry.origin.source
        subject = id_source(source.path, entry.id) if holds_many(source) else source
        own = {name: text for name, text in entry.fields.items() if text and name in self._own}
        if "labels" in own:
            own["labels"] = _as_json_list(own["labels"])
        given = self.placement.given_to(subject, self.schema, self.ledger, own)
        if given is None:
            skip_without_row(subject, self.ledger)
            return None
        if not splits.is_sampled(entry.id, self.sample):
            self.ledger.skip(sampling.SKIPPED)
            return None
        fields = self._blanks(entry)
        for name in fields:
            if name in ("label", "group") and not given.get(name):
                raise BadRecord(f"no {name}", "other sequences have one")
            if self._label and name == self._label.name:
                fields[name] = label_value(self._label, given.get(name, ""), self.schema)
            elif name in given:
                fields[name] = given[name]
        split, group = given.get("split") or split, fields.get("group", "")
        split = self.placement.final_split(
            split, group, entry.origin, self.schema, self.ledger, entry.id
        )
        return split, entry, fields

    def _blanks(self, entry: Entry) -> dict[str, Any]:
        """Returns the sequence's id, and an empty value for each other field."""
        fields: dict[str, Any] = dict.fromkeys(self._texts, "") | {"id": entry.id}
        if label := self._label:
            fields[label.name] = [] if label.varies else "" if self.schema.labels_are_names else 0
        return fields

    @functools.cached_property
    def _texts(self) -> list[str]:
        features = next(iter(self.schema.groups.values()))
        return [name for name, feature in features.items() if feature.dtype == "string"]

    @functools.cached_property
    def _label(self) -> Feature | None:
        return label_among(next(iter(self.schema.groups.values())))

    @functools.cached_property
    def _own(self) -> set[str]:
        """The fields that count if a sequence has them. A table's labels replace its own."""
        names, tables = {"split", *self._texts}, self.schema.tables
        if self._label and not (tables and self._label.name in tables.columns):
            names.add(self._label.name)
        return names


def _as_json_list(labels: str) -> str:
    """Returns a sequence's own labels in the form that a table's labels have."""
    try:
        return json.dumps(metadata.label_names(labels, metadata.label_separator([labels])))
    except ValueError as error:
        raise BadRecord("not a list of labels", str(error)) from None


def _split_of_file(source: Source, schema: Schema) -> str:
    """Returns the split of a file's folders. Failing that, a name such as `test.h5` gives it."""
    has_folder = splits.from_the_split_down(source.lineage) or source_splits.suffixed_in(
        source, schema
    )
    if has_folder or not holds_many(source):
        return source_splits.folder_split(source, schema)
    first_word = re.split("[^a-z]", source.file_name.lower())[0]
    return splits.from_folder(first_word) or splits.from_file_name(source.file_name) or "train"
