"""The base class of jobs that read files in folders or archives. A user's job starts here."""

import fnmatch
import itertools
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from beam_jobs.job import Job, Plan
from beam_jobs.placing import Placing
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, first_few, hidden_rest
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from shardmill.format.file_kinds import advice_for
from transforms.decode.decoder import BATCH_BYTES, Batch
from transforms.io import listing, source_splits, tfrecord_input
from transforms.io.ledger import Ledger, Origin
from transforms.io.packed import archives
from transforms.io.sources import Source

__all__ = ["BadRecord", "DataWarning", "Feature", "FileJob", "Origin"]


class FileJob(Placing, Job):
    """A job that turns each input file into records.

    A subclass sets `name` and `patterns`, and supplies `schema` and `records`. It gets archives,
    splits, tables of labels, appends and every runner from this class.

        class Vectors(FileJob):
            name = "vectors"
            patterns = ("*.txt",)

            def schema(self):
                return Schema.of([Feature("x", "float32", (3,), analyzed=True)])

            def records(self, source):
                for line in source.read().splitlines():
                    yield {"x": [float(word) for word in line.split()]}

    Attributes:
        patterns: The names of the files to read. They match in any letter case.
    """

    patterns: ClassVar[Sequence[str]] = ("*",)
    # This is the schema of the run that is being decoded. `split_of` needs its classes and rule.
    __decoded_schema: ClassVar[Schema | None] = None

    def schema(self) -> Schema:
        """Returns the features and classes, usually as `Schema.of([Feature(...), ...])`."""
        raise NotImplementedError

    def records(self, source: Source) -> Iterable[Mapping[str, Any] | BadRecord | DataWarning]:
        """Yields each record of one file as a dict of its features, or a `BadRecord` in its place.

        A `DataWarning` may be yielded too, and does not count as a record. A record may choose its
        split with the key `split`, unless a feature has that name. Raising `BadRecord` before the
        first record rejects the whole file as one bad record.

        Args:
            source: The file, or the member of an archive.
        """
        raise NotImplementedError

    def split_of(self, source: Source) -> str:
        """Returns a file's split: the nearest folder above it with a split's name, or `train`.

        Where no folder has a usual name such as `test`, a folder such as `dev-clean` is a split,
        unless it is the file's class. A shard of a shardmill data set keeps the split that it has
        there.
        """
        if split := tfrecord_input.split_in_data_set(source):
            return split
        schema = self.__decoded_schema or Schema({}, labels_are_names=True)
        return source_splits.folder_split(source, schema)

    def takes(self, source: Source) -> bool:
        """Tells whether the job reads this file or member of an archive."""
        name = source.file_name.lower()
        return any(fnmatch.fnmatchcase(name, pattern.lower()) for pattern in self.patterns)

    def what_is_taken(self) -> str:
        """Describes the files that the job reads, for the error about an input without any."""
        return f"files named {first_few(self.patterns, limit=20)}, in a folder or an archive"

    def plan(self) -> Plan:
        """Lists the input, and returns it with the schema."""
        sources, unused = self.list_sources()
        warnings = list(listing.split_out_of_reach(self.input, sources))
        return Plan(sources, self.schema(), unused=unused, warnings=warnings)

    def list_sources(self) -> tuple[list[Source], list[Source]]:
        """Returns the files and archives to read, and the files that the job does not use."""
        named, found = listing.list_inputs(self.input, self.output)
        tables = self.table_paths()
        named, found = ([s for s in own if s.path not in tables] for own in (named, found))
        packed = [
            s
            for s in named
            if archives.has_archive_name(s.name) or (not self.takes(s) and archives.is_archive(s))
        ]
        loose = [s for s in found if not archives.has_archive_name(s.name) and self.takes(s)]
        if not loose:  # beside loose files, an archive is most likely what they were unpacked from
            packed += [source for source in found if archives.has_archive_name(source.name)]
        for source in packed:
            source.is_archive = True
        # Unlike a set, a dict keeps the order of the listing, which leaves little to sort.
        used = dict.fromkeys([*packed, *loose, *filter(self.takes, named)])
        unused = [source for source in (*named, *found) if source not in used]
        if not used:
            raise JobError(
                f"{first_few(self.input)}: nothing here is input for this job, which reads "
                f"{self.what_is_taken()}. There are: {first_few(source.name for source in unused)}"
                + advice_for(source.path for source in unused)
            )
        tfrecord_input.note_data_set_splits(used)
        has_only_loose_files = len(used) == len(loose)  # those are in order already
        return loose if has_only_loose_files else listing.in_order(used), unused

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Returns the batches of `decode`, after the shared options have acted on them."""
        object.__setattr__(self, "_FileJob__decoded_schema", schema)
        return super().final_batches(sources, schema, ledger)

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Calls `records` for each file, and yields the records in batches of one split each."""

        def split_of(source: Source) -> str:
            return self.held_out(self.split_of(source), source)

        for split, own in itertools.groupby(sorted(sources, key=split_of), split_of):
            features = schema.features(split)
            fixed_bytes = sum(4 * feature.fixed_size for feature in features.values())
            count = min(max(BATCH_BYTES // fixed_bytes, 1), 256)
            rows = (row for source in own for row in self._sound_records(source, ledger))
            while chunk := list(itertools.islice(rows, count)):
                by_split: dict[str, list[tuple[Origin, Any]]] = {}
                for origin, record in chunk:
                    named = None if "split" in features else record.get("split")
                    rest = {k: v for k, v in record.items() if k != "split" or k in features}
                    final = self.held_out(str(named), origin.source) if named else split
                    by_split.setdefault(final, []).append((origin, rest))
                for final, records in by_split.items():
                    yield Batch.of_records(final, *zip(*records, strict=True))

    def _sound_records(self, source: Source, ledger: Ledger) -> Iterator[tuple[Origin, Any]]:
        """Yields a file's good records, and notes its bad records and warnings in the ledger."""
        number = 0
        try:
            for record in self.records(source):
                if isinstance(record, DataWarning):
                    ledger.warn(record, source)
                    continue
                origin = Origin(source, number, place=f"record {number}")
                number += 1
                ledger.read()
                if isinstance(record, BadRecord):
                    ledger.reject(origin, record)
                else:
                    yield origin, record
        except BadRecord as fault:
            if number:
                raise hidden_rest(f"{source}: after record {number - 1}: {fault}") from None
            ledger.read()
            ledger.reject(Origin(source), fault)
            return
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise JobError(
                f"{source}: record {number}: {type(self).__name__}.records raised {error!r}"
                f"{_raised_at(error)}. Yield a BadRecord where input cannot be used."
            ) from error
        if not number:
            ledger.note("input files without any record")


def _raised_at(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    return f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
