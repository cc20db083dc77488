"""The options that give records their labels, groups and splits, for the jobs that read files."""

import dataclasses
import glob
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from beam_jobs.definition import JobDefinition
from schemas import name_patterns, splits
from schemas.dataset import Schema
from schemas.errors import JobError, first_few
from schemas.file_tables import FileTables
from schemas.folds import Deal, parse_folds
from schemas.options import added_option, flag, option, split_and_path
from schemas.warnings import DataWarning
from shardmill import storage
from transforms.decode.dealing import Dealer
from transforms.decode.decoder import Batch, Plan
from transforms.decode.placement import LABEL_LIST, Placement, file_key, id_source
from transforms.io import listing, metadata, source_splits
from transforms.io.ledger import Ledger
from transforms.io.metadata import GivenTables
from transforms.io.sources import Source

_LIST = re.compile(r"(list|train|test|val|dev|eval)[^/]*\.(txt|lst|list)$", re.IGNORECASE)
_TABLE = re.compile(r"(\.(csv|tsv|jsonl|parquet|xlsx)|(protocol|label|meta).*\.txt)$", re.I)


class Placing(JobDefinition):
    """Adds the options that take labels, groups and splits from file names and from tables."""

    holdout: tuple[str, ...] = option(
        (),
        "move shares of the training files to other splits, as in eval=0.1,test=0.1",
        metavar="NAME=SHARE",
        serving=False,
    )

    assign: tuple[str, ...] = added_option(
        (), "put groups into splits, as in test=theo", metavar="SPLIT=GROUP", serving=False
    )
    name_pattern: str | None = added_option(
        None,
        "take fields from the files' names, as in {label}_{group}_{take}.wav",
        metavar="PATTERN",
        serving=False,
    )
    metadata: tuple[str, ...] = added_option(
        (),
        "tables with a row for each file, or globs of them: CSV, TSV, JSON Lines, Parquet, .xlsx, "
        "or cells between spaces",
        metavar="[SPLIT=]FILE",
        path=True,
        is_table=True,
        serving=False,
    )
    columns: tuple[str, ...] = added_option(
        (),
        "the columns of --metadata: file=filename label=category group=fold; labels= takes "
        "several labels, and text=2- takes the rest of a line",
        metavar="NAME=COLUMN",
        serving=False,
    )
    split_list: tuple[str, ...] = added_option(
        (),
        "put the files that a list names into a split, as in test=testing_list.txt",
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
        options, read = self._options, None
        if given := self.__given_tables():
            read, warnings = self.__read_tables(given, plan.sources, self._ids_by_file(plan))
            sources = [source for option in given for source in option.sources]
            plan = dataclasses.replace(plan, tables=sources, warnings=[*plan.warnings, *warnings])
        schema = self._placement.extended(
            self._with_label(plan.schema, read), read, options.no_labels, self.__has_label_lists
        )
        plan = dataclasses.replace(plan, schema=schema)
        if self.is_placed_by_options and self._suffixed_splits:
            doubts = source_splits.doubtful_splits(plan.sources, schema)
            plan = dataclasses.replace(plan, warnings=[*plan.warnings, *doubts])
        if options.folds or options.stratify:
            plan = self._dealer().with_deal(plan, self.previous_schema if options.append else None)
            is_append = bool(options.append and self.previous_schema)
            notices = about_the_deal(plan.schema.deal or Deal(), is_append)
            plan = dataclasses.replace(plan, deal_notices=list(notices))
        return plan

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        placement = self._placement
        options = self._options
        deals = options.folds or options.stratify
        if not (self.is_placed_by_options or schema.tables or schema.group_feature or deals):
            return super().final_batches(sources, schema, ledger)
        described = list(placement.described(sources, schema, ledger))
        batches = self._sampled(self.decode(described, schema.as_decoded(), ledger), ledger)
        return (part for b in batches if b.origins for part in placement.placed(b, schema, ledger))

    # A job whose files hold records with ids overrides these three methods.

    def _ids_by_file(self, plan: Plan) -> dict[str, list[str]]:
        """Returns the ids in each file whose records have rows of their own, by the file's path."""
        return {}

    def _with_label(self, schema: Schema, tables: FileTables | None) -> Schema:
        """Returns the schema with its label, for a job whose label depends on the tables."""
        return schema

    def _dealer(self) -> Dealer:
        options = self._options
        return Dealer(self, self._placement, options.folds, options.stratify, self._removed)

    def held_out(self, split: str, source: Source) -> str:
        """Returns the split of a file's records after `--holdout`. A job's `decode` calls this.

        If groups, names or tables are in use, `final_batches` places the records instead.
        """
        if source.given is not None or not self.holdout:
            return split
        return splits.held_out(split, file_key(source), self.holdout)

    def notices_of(self, seen: Mapping[str, Counter[str]], unused: Sequence[str]) -> Iterator[str]:
        yield from self._placement.notices(seen)
        tables = [name for name in unused if _TABLE.search(name)]
        if tables:
            names = first_few(tables)
            yield f"tables that are not used: {names}. --metadata takes labels from one."
        if lists := [name for name in unused if _LIST.search(name) and name not in tables]:
            names = first_few(lists)
            yield f"lists that are not used: {names}. --split-list takes a split from one."

    def table_paths(self) -> set[str]:
        """Returns the paths of the files that `--metadata` and `--split-list` name."""
        return {source.path for option in self.__given_tables() for source in option.sources}

    @property
    def is_placed_by_options(self) -> bool:
        """Whether options say what the labels and splits are, so that folders need not."""
        options = self._options
        has_tables = options.metadata or options.split_list
        return bool(options.name_pattern or has_tables or options.no_labels)

    @property
    def __has_label_lists(self) -> bool:
        """Release 0.2.0 stored `--columns labels=` as text, and an append keeps to that."""
        if "labels" not in metadata.parse_columns(self._options.columns):
            return False
        earlier = self.previous_schema if self._options.append else None
        groups = earlier.groups.values() if earlier else ()
        return all(group.get("labels", LABEL_LIST) == LABEL_LIST for group in groups)

    def __given_tables(self) -> list[GivenTables]:
        return [
            GivenTables(path, split, _files_at(path, flag(name), self.output), name == "split_list")
            for name in ("metadata", "split_list")
            for split, path in self.__tables(name)
        ]

    def __read_tables(
        self, given: Sequence[GivenTables], sources: Sequence[Source], ids: dict[str, list[str]]
    ) -> tuple[FileTables, list[DataWarning]]:
        """Reads the tables, and on a first run sees to it that each one names an input file."""
        options = self._options
        columns = metadata.parse_columns(options.columns)
        inputs = [source for source in sources if source.path not in ids]
        inputs += [id_source(path, own) for path in ids for own in ids[path]]
        tables, warnings = metadata.read_tables(
            given, columns, inputs, options.encoding, self.__has_label_lists
        )
        tables.ids = ids
        if not (options.no_labels or self.__has_label_lists):
            warnings += metadata.label_list_warnings(tables.rows)
        archives = [source for source in inputs if source.is_archive]
        tables.keep_to_exact_names(lambda name: self.takes(Source(name, name, 0, data=b"")))
        is_first_run = not (options.append and self.previous_schema)
        if is_first_run and inputs and not archives:
            tables.check_each_matches()
        # What archives hold is known only after decoding, and only if all of them are read.
        reads_all = not options.dry_run and not any(map(self.is_too_young, archives))
        if not (is_first_run and archives and reads_all):
            tables.must_match = []
        return tables, warnings

    def __tables(self, name: str) -> list[tuple[str | None, str]]:
        return [split_and_path(text) for text in getattr(self._options, name)]

    @property
    def _placement(self) -> Placement:
        pattern, assign = self._options.name_pattern, self._options.assign
        if self._options.metadata and "{group" not in (pattern or ""):
            pairs = splits.parse_assignments(assign).items()
            assign = tuple(f"{split}={metadata.as_meant(group)}" for group, split in pairs)
        return Placement(pattern, self.holdout, assign, self._options.stratify)


def _files_at(path: str, option: str, output: str) -> list[Source]:
    """Returns the file at `path`, or the files that it matches if it is a glob."""
    if not glob.has_magic(path) or storage.entry(path):
        return [listing.single_file(path, option)]
    try:
        named, found = listing.list_inputs([path], output)
    except JobError:
        raise JobError(f"{path}: the pattern matches nothing. Check {option}.") from None
    return named or found


def about_the_deal(deal: Deal, is_append: bool) -> Iterator[str]:
    """Yields a notice that says what each fold tests, or that the records go by chance."""
    if deal.fold_of_group:
        tested = enumerate(deal.groups_by_fold())
        lists = (f"fold{k}: {first_few(groups, limit=8)}" for k, groups in tested)
        yield f"each fold tests these groups, and trains on the others. {'; '.join(lists)}"
    elif not deal.fold_of_record and not deal.split_of_record:
        yield (
            f"the records of {'an append' if is_append else 'an input this large'} are not dealt. "
            "A hash of each record's name places it, so the sizes of the splits follow from chance."
        )
