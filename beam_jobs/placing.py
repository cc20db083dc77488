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
from schemas.options import added_option, flag, option, split_and_path
from transforms.decode.decoder import Batch, Plan
from transforms.decode.placement import Placement, file_key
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
        schema = self.__placement.extended(plan.schema, read)
        return dataclasses.replace(plan, schema=schema, tables=[s for _, s in (*tables, *lists)])

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        placement = self.__placement
        if not (placement.pattern or schema.tables or schema.group_feature):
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
        """Whether file names or tables give labels and splits, so that folders need not."""
        return bool(self._options.name_pattern or self.table_paths())

    def __tables(self, name: str) -> list[tuple[str | None, str]]:
        return [split_and_path(text) for text in getattr(self._options, name)]

    @property
    def __placement(self) -> Placement:
        pattern, assign = self._options.name_pattern, self._options.assign
        if self._options.metadata and "{group" not in (pattern or ""):
            pairs = splits.parse_assignments(assign).items()
            assign = tuple(f"{split}={metadata.as_meant(group)}" for group, split in pairs)
        return Placement(pattern, self.holdout, assign)
