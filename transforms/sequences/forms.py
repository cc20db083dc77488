"""Reads the sequences of a file, in any of the five forms that `shardmill sequences` takes."""

import dataclasses
import functools
import io
import itertools
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from schemas import limits
from schemas.errors import BadRecord, JobError, first_few, hidden_rest
from schemas.file_tables import without_extension
from shardmill.format import file_kinds, protos
from transforms.io import tfrecord_input
from transforms.io.ledger import Ledger, Origin
from transforms.io.metadata import as_meant
from transforms.io.sources import Source
from transforms.io.tables import as_text

UNNAMED = ""  # the name of an array that its file does not name, as in a `.npy` file
_ID_KEYS = ("id", "video_id")
_FIELDS = ("label", "labels", "split", "group")
_FORMS = {"npy": "numpy", "npz": "numpy", "h5": "hdf5", "hdf5": "hdf5", "parquet": "parquet"}
_PARQUET_BATCH_VALUES = 1 << 21
_PARQUET_BATCH_ROWS = 64
_NUMPY_ERRORS = (
    *(ValueError, EOFError, MemoryError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One sequence of a file, whose frames are not read until they are asked for.

    Attributes:
        id: It is empty if the sequence lacks an id.
        arrays: Returns the sequence's arrays by name, or raises `BadRecord`. It must be called
            before the file's next entry is taken.
        fields: The sequence's own `label`, `labels`, `split` and `group`, as a table's row would
            give them.
        has_indices: Whether the file holds its labels as integers.
        context: The other context features of a SequenceExample.
        unused: The columns of a Parquet file that are neither frames nor fields.
    """

    origin: Origin
    id: str
    arrays: Callable[[], dict[str, np.ndarray]]
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    has_indices: bool = False
    context: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    unused: Sequence[str] = ()


def form_of(source: Source) -> str | None:
    """Returns `numpy`, `hdf5`, `parquet` or `tfrecord` by the file's name, or None."""
    _, dot, ending = source.name.rpartition(".")
    if dot and (form := _FORMS.get(ending.lower())):
        return form
    return "tfrecord" if tfrecord_input.has_tfrecord_name(source) else None


def holds_many(source: Source) -> bool:
    """Returns whether the source is a file of many sequences, each of which has an id."""
    return not source.is_archive and form_of(source) != "numpy"


def divided(sources: Sequence[Source]) -> Iterator[Source]:
    """Yields the sources in their order, with each large file of many sequences cut into spans.

    A span of an HDF5 or Parquet file stands for the same share of the file's names or row groups
    as it has of the file's bytes. The spans cover every byte, so together they give its digest.
    """
    span = max(tfrecord_input.SPAN_BYTES, sum(source.size for source in sources) // 32)
    records = [s for s in sources if form_of(s) == "tfrecord" and not s.is_archive]
    parts_of_records: dict[str, list[Source]] = {}
    for part in tfrecord_input.divided(records):
        parts_of_records.setdefault(part.path, []).append(part)
    for source in sources:
        if source.path in parts_of_records:
            yield from parts_of_records[source.path]
            continue
        count = source.size // span
        if count < 2 or not holds_many(source):
            yield source
            continue
        for start, stop in itertools.pairwise(source.size * i // count for i in range(count + 1)):
            yield dataclasses.replace(source, span=[start, stop])


def read_entries(source: Source, names: Collection[str] | None, ledger: Ledger) -> Iterator[Entry]:
    """Yields the sequences of a source, and counts each as read.

    Args:
        names: The named arrays to read, or None for all. With none, only ids and fields are read.

    Raises:
        JobError: The file is damaged in a way that hides some of its sequences.
    """
    form = form_of(source)
    if form == "tfrecord":
        yield from _record_entries(source, names, ledger)
        return
    if form == "numpy":
        arrays = functools.partial(_numpy_arrays, source, names)
        entries = iter([Entry(Origin(source), without_extension(source.name), arrays)])
    else:
        entries = (_hdf5_entries if form == "hdf5" else _parquet_entries)(source, names)
    for entry in entries:
        ledger.read()
        yield entry


def _share(source: Source, count: int) -> range:
    """Returns which of a file's `count` names or row groups belong to the source's span."""
    if not source.span:
        return range(count)
    return range(count * source.span[0] // source.size, count * source.span[1] // source.size)


def _check_size(size: int) -> None:
    if size > limits.MEMBER:
        raise BadRecord("too large", limits.over(f"a sequence of {size:,} bytes", limits.MEMBER))


def _is_wanted(name: str, names: Collection[str] | None) -> bool:
    return names is None or name in names


# NumPy


def _numpy_arrays(source: Source, names: Collection[str] | None) -> dict[str, np.ndarray]:
    _check_size(source.size)
    with source.open() as file:
        data = file.read()
    if not data.startswith((b"\x93NUMPY", b"PK")):
        kind = file_kinds.describe("", data[: file_kinds.HEAD_BYTES])
        raise BadRecord("not a NumPy file", f"it is {kind}" if kind else "")
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {UNNAMED: loaded}
        with loaded:
            _check_size(sum(member.file_size for member in loaded.zip.infolist()))
            if any(name.endswith(".pkl") for name in loaded):  # as `torch.save` writes them
                raise ValueError("it holds a pickle")
            return {name: np.asarray(loaded[name]) for name in loaded if _is_wanted(name, names)}
    except _NUMPY_ERRORS as error:
        if "pickle" in str(error):
            detail = (
                "shardmill never loads a pickle. Save each sequence as a plain array, with "
                'numpy.save("clip.npy", numpy.asarray(frames, "float32"))'
            )
            raise BadRecord("pickled objects", detail) from None
        raise BadRecord("damaged NumPy file", str(error)) from None


# HDF5


def _hdf5_entries(source: Source, names: Collection[str] | None) -> Iterator[Entry]:
    import h5py

    with source.open() as file:
        try:
            with h5py.File(file, "r") as top:
                keys = list(top)
                for number in _share(source, len(keys)):
                    key = keys[number]
                    name = key.decode(errors="surrogateescape") if isinstance(key, bytes) else key
                    arrays = functools.partial(_hdf5_arrays, top, key, names)
                    yield Entry(Origin(source, number, place=name), name, arrays)
        except (OSError, RuntimeError, ValueError) as error:
            raise hidden_rest(f"{source}: not a whole HDF5 file: {error}") from None


def _hdf5_arrays(top: Any, key: str, names: Collection[str] | None) -> dict[str, np.ndarray]:
    import h5py

    try:
        item = top[key]
        members = {UNNAMED: item}
        if isinstance(item, h5py.Group):
            members = {name: item[name] for name in item if _is_wanted(name, names)}
        for name, member in members.items():
            if not isinstance(member, h5py.Dataset):
                detail = f"{name or key} is no array. Each top-level group must hold only arrays"
                raise BadRecord("not an array", detail)
            if member.is_virtual or member.external:
                raise BadRecord("not an array", f"the values of {name or key} lie in another file")
        _check_size(sum(member.nbytes for member in members.values()))
        return {name: np.asarray(member[()]) for name, member in members.items()}
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise BadRecord("unreadable HDF5 array", str(error)) from None


# Parquet


def _parquet_entries(source: Source, names: Collection[str] | None) -> Iterator[Entry]:
    with source.open() as file:
        try:
            # With a buffer, a column is read a page at a time, however large its row group is.
            table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from _parquet_rows(source, table, names)
        except (OSError, pa.ArrowException) as error:
            raise hidden_rest(f"{source}: not a whole Parquet file: {error}") from None


def _parquet_rows(source: Source, table: Any, names: Collection[str] | None) -> Iterator[Entry]:
    types = {field.name: field.type for field in table.schema_arrow}
    titles = {name.lower(): name for name in sorted(types)}  # the lower-case title wins
    id_key = next((titles[key] for key in _ID_KEYS if key in titles), None)
    lists = [name for name, kind in types.items() if _is_list(kind) and _is_list(kind.value_type)]
    if not id_key or not lists:
        raise JobError(
            f"{source}: a table of sequences needs a column id, and a list of lists for each "
            f"feature. Its columns are {first_few(types, limit=12)}. If it holds labels, pass it "
            "as --metadata."
        )
    fields = [titles[name] for name in _FIELDS if name in titles]
    unused = [name for name in types if name not in (id_key, *lists, *fields)]
    lists = [name for name in lists if _is_wanted(name, names)]
    label = types.get(titles.get("labels") or titles.get("label"), pa.null())
    has_indices = pa.types.is_integer(label.value_type if _is_list(label) else label)

    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    firsts = [0, *itertools.accumulate(group.num_rows for group in groups)]
    for index in _share(source, len(groups)):
        size = _rows_per_batch(groups[index]) if lists else 4096
        numbers = itertools.count(firsts[index])
        for batch in table.iter_batches(size, [index], [id_key, *fields, *lists], False):
            for at, row in enumerate(batch.select([id_key, *fields]).to_pylist()):
                number, own_id = next(numbers), as_text(row.pop(id_key))
                yield Entry(
                    Origin(source, number, place=f"row {number}" + f" ({own_id})" * bool(own_id)),
                    own_id,
                    functools.partial(_parquet_arrays, batch, lists, at),
                    {name.lower(): _as_field(name.lower(), cell) for name, cell in row.items()},
                    has_indices,
                    unused=unused,
                )


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _rows_per_batch(group: Any) -> int:
    """Returns how many rows of a row group make a batch of some megabytes."""
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    rows = _PARQUET_BATCH_VALUES * int(group.num_rows) // max(int(values), 1)
    return min(max(rows, 1), _PARQUET_BATCH_ROWS)


def _parquet_arrays(batch: Any, names: Sequence[str], at: int) -> dict[str, np.ndarray]:
    arrays = {}
    for name in names:
        frames = batch.column(name)[at].values
        if frames is None or not len(frames):
            raise BadRecord("no frames", f"{name}: empty")
        flat = frames.flatten()
        if frames.null_count or flat.null_count:
            raise BadRecord("not finite", f"{name} has a missing value")
        if not isinstance(frames.type, pa.FixedSizeListType):
            _check_widths(name, np.diff(frames.offsets.to_numpy()))
        arrays[name] = flat.to_numpy(zero_copy_only=False).reshape(len(frames), -1)
    return arrays


def _check_widths(name: str, widths: np.ndarray) -> None:
    """Raises `BadRecord` unless all frames of a feature have the same number of values."""
    if len(odd := np.flatnonzero(widths != widths[0])):
        detail = (
            f"frame {odd[0]} of {name} has {widths[odd[0]]} values, and frame 0 has {widths[0]}"
        )
        raise BadRecord("wrong frame size", detail)


def _as_field(name: str, cell: Any) -> str:
    """Returns a cell as text. A list of labels becomes JSON."""
    return as_text(cell) if name == "labels" else as_meant(as_text(cell))


# TFRecord


def _record_entries(
    source: Source, names: Collection[str] | None, ledger: Ledger
) -> Iterator[Entry]:
    for origin, data in tfrecord_input.read_source(source, ledger):
        try:
            features, lists = protos.parse_record(data)
        except ValueError as error:
            ledger.reject(origin, BadRecord("not a SequenceExample", str(error)))
            continue
        context: dict[str, Any] = {n: v for n, v in features.items() if v is not None}
        ids: Any = next((context.pop(key) for key in _ID_KEYS if key in context), [])
        fields = {}
        if protos.kind_of(context.get("labels")) == "int64":
            fields["labels"] = _as_field("labels", context.pop("labels").tolist())
        own_id = as_text(ids[0]) if len(ids) == 1 and isinstance(ids, list) else ""
        if len(ids) == 1 and protos.kind_of(ids) == "int64":
            own_id = str(ids[0])
        arrays = functools.partial(_record_arrays, lists, names)
        yield Entry(origin, own_id, arrays, fields, has_indices=True, context=context)


def _record_arrays(
    lists: Mapping[str, bytes], names: Collection[str] | None
) -> dict[str, np.ndarray]:
    if not lists:
        raise BadRecord("no frames", "the record has no feature lists")
    arrays = {}
    for name in (name for name in lists if _is_wanted(name, names)):
        try:
            steps: list[Any] = protos.parse_feature_list(lists[name])
        except ValueError as error:
            raise BadRecord("not a SequenceExample", f"{name} is {error}") from None
        if not steps:
            raise BadRecord("no frames", f"{name}: empty")
        kinds = set(map(protos.kind_of, steps))
        if kinds == {"string"} and all(len(step) == 1 for step in steps):
            steps = [np.frombuffer(step[0], np.uint8) for step in steps]
        elif kinds != {"float32"}:
            detail = f"not every frame of {name} is a float list; --features can leave it out"
            raise BadRecord("wrong type", detail)
        _check_widths(name, np.array([len(step) for step in steps]))
        arrays[name] = np.stack(steps)
    return arrays
