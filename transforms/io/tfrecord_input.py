"""Reads TFRecord files as a job's input, and divides large files among several workers."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from schemas import limits, splits
from schemas.errors import BadRecord, UsageError, counted, first_few, hidden_rest
from schemas.warnings import DataWarning
from shardmill import storage
from shardmill.errors import DataLossError, ManifestError
from shardmill.format import file_names, records
from shardmill.format.manifest import MANIFEST_NAME, Manifest, read_manifest
from shardmill.format.split_patterns import is_training
from shardmill.storage import join
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source

SPAN_BYTES = 64 << 20
_DATA_SET_SPLIT = "data_set_split"


def has_tfrecord_name(source: Source) -> bool:
    """Returns whether the file's name contains `.tfrecord`, in upper or lower case."""
    return ".tfrecord" in source.file_name.lower()


def split_in_data_set(source: Source) -> str | None:
    """Returns the split of a shard that `note_data_set_splits` has found in a manifest."""
    return (source.details or {}).get(_DATA_SET_SPLIT)


def note_data_set_splits(sources: Iterable[Source]) -> None:
    """Notes in the `details` of each shard of a shardmill data set which split it belongs to.

    Raises:
        UsageError: The data set's manifest lists a shard in several splits, or in none. Or
            the shards come from data sets whose labels or values do not mean the same.
    """
    manifests: dict[str, Manifest] = {}

    @functools.cache
    def splits_by_shard(folder: str) -> dict[str, list[str]] | None:
        """Returns each shard's splits by the nearest manifest in or above the folder, if any."""
        if storage.exists(join(folder, MANIFEST_NAME)):
            with contextlib.suppress(ManifestError):  # other tools use that file name too
                manifest, found = read_manifest(folder), collections.defaultdict(list)
                manifests[folder] = manifest
                for name, split in manifest.splits.items():
                    for shard in split.shards:
                        found[manifest.locate(shard.path)].append(name)
                return found
        parent = folder.rpartition("/")[0]
        return splits_by_shard(parent) if parent and not parent.endswith("/") else None

    for source in sources:
        # The first test is there because it is many times as fast as the pattern.
        if ".tfrecord" not in source.path or not file_names.SHARD.fullmatch(source.path):
            continue
        listed = splits_by_shard(source.path.rpartition("/")[0])
        if listed is None:
            continue
        if len(names := listed.get(source.path, [])) != 1:
            raise UsageError(
                f"{source} lies in a shardmill data set, whose manifest lists it in "
                f"{counted(len(names), 'split')}, so its records have no one split. Leave it out "
                "of --input, or copy it into a folder that is named after the split."
            )
        source.details = {**(source.details or {}), _DATA_SET_SPLIT: names[0]}
    for first, second in itertools.pairwise(manifests.values()):
        _check_mean_the_same(first, second)


def _check_mean_the_same(first: Manifest, second: Manifest) -> None:
    """Raises `UsageError` if joining two data sets would mix up their classes or their scales."""
    scalings = [manifest["transform"]["normalization"] for manifest in (first, second)]
    if first["classes"] != second["classes"] or scalings[0] != scalings[1]:
        what = "classes" if first["classes"] != second["classes"] else "scalings"
        raise UsageError(
            f"{first.folder} and {second.folder} are shardmill data sets with different {what}, "
            "so their records cannot be joined as they are stored. Convert their raw input "
            "together instead."
        )


def name_and_folder_disagree(sources: Iterable[Source]) -> Iterator[DataWarning]:
    """Warns of files such as `train/test-1.tfrecord`, which may or may not be training data."""
    ambiguous = []
    for source in sources:
        folder = source.folders[-1]
        split = splits.from_file_name(source.file_name, folder)
        if split and splits.from_folder(folder) and is_training(split) != is_training(folder):
            ambiguous.append(source)
    if ambiguous:
        message = (
            f"{first_few(ambiguous, limit=3)}: the file's name gives one split and its folder "
            "another, and the name counts. If the folder is right, rename the file."
        )
        yield DataWarning("split_unclear", message, len(ambiguous))


def divided(sources: Sequence[Source]) -> Iterator[Source]:
    """Yields the sources, with each large, uncompressed local file cut into several spans.

    Otherwise one worker would be busy with that file while the others wait. A span finds its first
    record by jumping from header to header. An object store is too slow for that, and a compressed
    file does not allow it.
    """
    span = max(SPAN_BYTES, sum(source.size for source in sources) // 32)
    for source in sources:
        if (
            source.size < 2 * span
            or not storage.has_fast_seeks(source.path)
            or not _is_plain(source)
        ):
            yield source
            continue
        count = source.size // span
        for start, stop in itertools.pairwise(source.size * i // count for i in range(count + 1)):
            yield dataclasses.replace(source, span=[start, stop])


def read_source(source: Source, ledger: Ledger) -> Iterator[tuple[Origin, bytes]]:
    """Yields the origin and the serialized bytes of each intact record, and counts it as read.

    A record whose data has a wrong checksum is rejected in the ledger.

    Raises:
        JobError: The file has any other damage, which hides the records after it.
    """
    start, stop = source.span or (0, float("inf"))
    with source.open() as file:
        # Damage in front of a span is reported by the span that holds it.
        first = records.record_at_or_after(file, start) if start else (0, 0)
        if first is None:
            return
        first_offset, first_number = first
        if first_offset >= stop:
            return
        file.seek(0)
        numbers = itertools.count(first_number)

        def origin_of(record: records.Record) -> Origin:
            ledger.read()
            number = next(numbers)
            return Origin(source, number, place=f"record {number} at offset {record.offset}")

        def reject(record: records.Record) -> None:
            if record.offset < stop:
                fault = BadRecord("bad checksum", "the data's checksum is wrong")
                ledger.reject(origin_of(record), fault)

        try:
            for record in records.read_records(
                file,
                str(source),
                offset=first_offset,
                number=first_number,
                max_record_size=limits.RECORD,
                on_bad_checksum=reject,
            ):
                if record.offset < stop:
                    yield origin_of(record), record.data
                if record.next_offset >= stop:
                    return
        except DataLossError as error:
            raise hidden_rest(error) from None
    if not start and next(numbers) == 0:
        ledger.note("input files without any record")


def first_records(sources: Sequence[Source], ledger: Ledger) -> Iterator[tuple[Origin, bytes]]:
    """Yields up to 16 records from the start of the input, for planning. It stops past 16 MiB."""
    count = size = 0
    for source in (source for source in sources if source.size):
        for origin, data in read_source(source, ledger):
            yield origin, data
            count, size = count + 1, size + len(data)
            if count == 16 or size > 16 << 20:
                return


def _is_plain(source: Source) -> bool:
    """Returns whether a TFRecord file is uncompressed."""
    with source.open() as file:
        return records.compression_of_records(file.read(12)) is None
