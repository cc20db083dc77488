"""The base of jobs whose input is files in folders or archives. A job of one's own starts here."""

import fnmatch
import itertools
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from beam_jobs.job import Job, Plan
from beam_jobs.placing import Placing
from schemas import splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, first_few, hidden_rest
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from transforms.decode.decoder import BATCH_BYTES, Batch
from transforms.io import listing, tfrecord_input
from transforms.io.ledger import Ledger, Origin
from transforms.io.packed import archives
from transforms.io.sources import Source

__all__ = ["BadRecord", "DataWarning", "Feature", "FileJob", "Origin"]


class FileJob(Placing, Job):
    """A subclass sets `name` and `patterns`, and supplies `schema` and `records`."""

    patterns: ClassVar[Sequence[str]] = ("*",)  # the file names that are input, in any letter case

    def schema(self) -> Schema:
        """The features and classes, usually as `Schema.of([Feature(...), ...])`."""
        raise NotImplementedError

    def records(self, source: Source) -> Iterable[Mapping[str, Any] | BadRecord | DataWarning]:
        """Yields each record of one file as a dict by feature, or a `BadRecord` in its place.

        It may yield a `DataWarning` too, which is no record.
        A record may name its own `split`, unless that is a feature.
        Raising `BadRecord` before the first record rejects the file as one record.
        """
        raise NotImplementedError

    def split_of(self, source: Source) -> str:
        """The nearest folder above the file that has a split's name, or else `train`.

        A shard of a shardmill data set keeps the split that it has there.
        """
        if split := tfrecord_input.split_in_data_set(source):
            return split
        return next(filter(None, map(splits.from_folder, reversed(source.lineage))), "train")

    def takes(self, source: Source) -> bool:
        name = source.file_name.lower()
        return any(fnmatch.fnmatchcase(name, pattern.lower()) for pattern in self.patterns)

    def what_is_taken(self) -> str:
        return f"files named {first_few(self.patterns, limit=20)}, in a folder or an archive"

    def plan(self) -> Plan:
        sources, unused = self.list_sources()
        warnings = list(listing.split_out_of_reach(self.input, sources))
        return Plan(sources, self.schema(), unused=unused, warnings=warnings)

    def list_sources(self) -> tuple[list[Source], list[Source]]:
        """The files and archives to read, and the files that are of no use."""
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
        used = {*packed, *loose, *filter(self.takes, named)}
        unused = [source for source in (*named, *found) if source not in used]
        if not used:
            raise JobError(
                f"{first_few(self.input)}: nothing here is input for this job, which reads "
                f"{self.what_is_taken()}. There are: {first_few(source.name for source in unused)}"
            )
        tfrecord_input.note_data_set_splits(used)
        return listing.in_order(used), unused

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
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
