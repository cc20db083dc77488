"""The options that give records their labels, groups and splits, for the jobs that read files."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from beam_jobs.definition import JobDefinition
from schemas import name_patterns, splits
from schemas.dataset import Schema
from schemas.errors import first_few
from schemas.folds import Deal, parse_folds
from schemas.options import added_option, flag, option, split_and_path
from transforms.decode.dealing import Dealer
from transforms.decode.decoder import Batch, Plan
from transforms.decode.placement import LABEL_LIST, Placement, file_key
from transforms.io import listing, metadata
from transforms.io.ledger import Ledger
from transforms.io.sources import Source

_LIST = re.compile(r"(list|train|test|val|dev|eval)[^/]*\.(txt|lst|list)$", re.IGNORECASE)
_TABLE = re.compile(r"(\.(csv|tsv|jsonl)|(protocol|label|meta).*\.txt)$", re.IGNORECASE)


class Placing(JobDefinition):
    """Adds the options that take labels, groups and splits from file names and from tables."""

    holdout: tuple[str, ...] = option(
        (),
        "move shares of the training files to other splits: eval=0.1,test=0.1",
        metavar="NAME=SHARE",
        serving=False,
    )

    assign: tuple[str, ...] = added_option(
        (), "place groups by hand: test=theo test=lucas", metavar="SPLIT=GROUP", serving=False
    )
    name_pattern: str | None = added_option(
        None,
        "fields in the files' names: {label}_{group}_{take}.wav",
        metavar="PATTERN",
        serving=False,
    )
    metadata: tuple[str, ...] = added_option(
        (),
        "tables with a row for each file: CSV, TSV, JSON Lines, or cells between spaces",
        metavar="[SPLIT=]FILE",
        path=True,
        is_table=True,
        serving=False,
    )
    columns: tuple[str, ...] = added_option(
        (),
        "of --metadata: file=filename label=category group=fold",
        metavar="NAME=COLUMN",
        serving=False,
    )
    split_list: tuple[str, ...] = added_option(
        (),
        "lists of the files of a split",
        metavar="SPLIT=FILE",
        path=True,
        is_table=True,
        serving=False,
    )
    no_labels: bool = added_option(
        False, "write no label, and do not take folders for classes", serving=False
    )
    folds: int | str | None = added_option(
        None,
        "deal the training groups, or else the records, into this many folds for "
        "cross-validation; the word groups makes one fold for each group",
        metavar="K|groups",
        convert=parse_folds,
        serving=False,
    )
    stratify: bool = added_option(
        False,
        "keep each class's share in the splits of --holdout and --folds, if there are no groups",
        serving=False,
    )

    def check(self) -> None:
        parsers: dict[str, Callable[[Any], object]] = {
            "assign": splits.parse_assignments,
            "name_pattern": name_patterns.field_names,
            "columns": metadata.parse_columns,
        }
        given = {"holdout": self.holdout} | {name: getattr(self._options, name) for name in parsers}
        for name, parse in {"holdout": splits.parse_holdout, **parsers}.items():
            try:
                if given[name]:
                    parse(given[name])
            except ValueError as error:
                raise ValueError(f"{flag(name)}: {error}") from None
        if given["columns"] and not self._options.metadata:
            raise ValueError("--columns names the columns of --metadata, and none is given")
        if not all(split for split, _ in self.__tables("split_list")):
            raise ValueError("--split-list takes SPLIT=FILE, such as test=testing_list.txt")
        if self._options.stratify and not (self.holdout or self._options.folds):
            raise ValueError("--stratify acts on --holdout and --folds, and neither is given")
        labels = {"label", "labels"} & metadata.parse_columns(self._options.columns).keys()
        if len(labels) + self._options.no_labels > 1:
            raise ValueError("give only one of --no-labels, --columns label= and --columns labels=")

    def expected_splits(self) -> Sequence[str]:
        assigned = splits.parse_assignments(self._options.assign).values()
        return list(dict.fromkeys([*splits.parse_holdout(self.holdout), *assigned]))

    def final_plan(self) -> Plan:
        plan = self.plan()
        tables, lists = (
            [(split, listing.single_file(path, flag(name))) for split, path in self.__tables(name)]
            for name in ("metadata", "split_list")
        )
        read = None
        if tables or lists:
            columns = metadata.parse_columns(self._options.columns)
            loose = [source for source in plan.sources if not source.is_archive]
            read = metadata.read_tables(tables, lists, columns, loose)
        options = self._options
        schema = self.__placement.extended(
            plan.schema, read, options.no_labels, self.__has_label_lists
        )
        plan = dataclasses.replace(plan, schema=schema, tables=[s for _, s in (*tables, *lists)])
        if options.folds or options.stratify:
            dealer = Dealer(self, self.__placement, options.folds, options.stratify)
            plan = dealer.with_deal(plan, self.previous_schema if options.append else None)
            notices = _about_the_deal(plan.schema.deal or Deal(), options.stratify)
            plan = dataclasses.replace(plan, notices=[*plan.notices, *notices])
        return plan

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        placement = self.__placement
        options = self._options
        deals = options.folds or options.stratify
        if not (self.is_placed_by_options or schema.tables or schema.group_feature or deals):
            return super().final_batches(sources, schema, ledger)
        described = list(placement.described(sources, schema, ledger))
        batches = self._sampled(self.decode(described, schema.as_decoded(), ledger), ledger)
        return (part for b in batches if b.origins for part in placement.placed(b, schema, ledger))

    def held_out(self, split: str, source: Source) -> str:
        """Returns the split of a file's records after `--holdout`. A job's `decode` calls this.

        If groups, names or tables are in use, `final_batches` places the records instead.
        """
        if source.given is not None:
            return split
        return splits.held_out(split, file_key(source), self.holdout)

    def notices_of(self, seen: Mapping[str, Counter[str]], unused: Sequence[str]) -> Iterator[str]:
        yield from self.__placement.notices(seen)
        tables = [name for name in unused if _TABLE.search(name)]
        if tables:
            names = first_few(tables)
            yield f"tables that are not used: {names}. --metadata takes labels from one."
        if lists := [name for name in unused if _LIST.search(name) and name not in tables]:
            names = first_few(lists)
            yield f"lists that are not used: {names}. --split-list takes a split from one."

    def table_paths(self) -> set[str]:
        """Returns the paths that `--metadata` and `--split-list` name."""
        return {path for name in ("metadata", "split_list") for _, path in self.__tables(name)}

    @property
    def is_placed_by_options(self) -> bool:
        """Whether options say what the labels and splits are, so that folders need not."""
        return bool(self._options.name_pattern or self.table_paths() or self._options.no_labels)

    @property
    def __has_label_lists(self) -> bool:
        """Release 0.2.0 stored `--columns labels=` as text, and an append keeps to that."""
        if "labels" not in metadata.parse_columns(self._options.columns):
            return False
        earlier = self.previous_schema if self._options.append else None
        return earlier is None or earlier.features("train").get("labels", LABEL_LIST) == LABEL_LIST

    def __tables(self, name: str) -> list[tuple[str | None, str]]:
        return [split_and_path(text) for text in getattr(self._options, name)]

    @property
    def __placement(self) -> Placement:
        pattern, assign = self._options.name_pattern, self._options.assign
        if self._options.metadata and "{group" not in (pattern or ""):
            pairs = splits.parse_assignments(assign).items()
            assign = tuple(f"{split}={metadata.as_meant(group)}" for group, split in pairs)
        return Placement(pattern, self.holdout, assign, self._options.stratify)


def _about_the_deal(deal: Deal, stratify: bool) -> Iterator[str]:
    """Yields a notice that says what each fold tests, or that the records go by chance."""
    if deal.fold_of_group:
        tested = enumerate(deal.groups_by_fold())
        lists = (f"fold{k}: {first_few(groups, limit=8)}" for k, groups in tested)
        yield f"each fold tests these groups, and trains on the others. {'; '.join(lists)}"
    elif not deal.fold_of_record and not deal.split_of_record:
        yield (
            "an append or a large input is not dealt evenly. A hash of each record's name places "
            f"it, so the sizes of the splits{' and their classes' * stratify} follow from chance."
        )
