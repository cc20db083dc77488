"""Reads TFRecord files of Examples, Parquet files and CSV files as rows of named cells.

No file is read whole. The cells have no declared type yet: `fitting.py` gives them one.
"""

import csv
import dataclasses
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from schemas.errors import BadRecord, JobError, UsageError, hidden_rest
from schemas.warnings import DataWarning
from shardmill.format import protos
from transforms.decode.decoder import BATCH_BYTES
from transforms.io import tables, text, tfrecord_input
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.records import numbers

Form = Literal["examples", "parquet", "csv"]
BATCH_ROWS = 1024
_OPENING_LINES = 200  # These lines of a CSV file show its separator and its decimal mark.
_OPENING_BYTES = 1 << 20
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)


class Row(NamedTuple):
    """One input record.

    Attributes:
        cells: The values by name. Those of an Example are `protos.Values`, and those of a CSV file
            are strings. Those of a Parquet file are Python values or arrays, with None for a null.
        size: About how many bytes the row has.
        form: The kind of file that the row comes from.
        decimal_mark: The character in front of the fraction, in a number that is written as text.
    """

    origin: Origin
    cells: dict[str, Any]
    size: int
    form: Form
    decimal_mark: str = "."


def form_by_name(source: Source) -> Form | None:
    """Returns the kind of file that a source's name announces, or None if it announces none."""
    name = source.file_name.lower()
    if name.endswith((".parquet", ".pq")):
        return "parquet"
    if name.endswith((".csv", ".tsv")):
        return "csv"
    return "examples" if tfrecord_input.has_tfrecord_name(source) else None


def read_rows(
    source: Source, ledger: Ledger, wanted: Collection[str] = (), encoding: str | None = None
) -> Iterator[Row]:
    """Yields the rows of a source, counts them as read, and rejects those that cannot be parsed.

    Args:
        wanted: The names of the cells to keep. If it is empty, all cells are kept.
        encoding: The value of `--encoding`.
    """
    form = form_by_name(source)
    if form == "parquet":
        rows = _parquet_rows(source, ledger, wanted)
    elif form == "csv":
        rows = _csv_rows(source, ledger, encoding)
    else:
        rows = _example_rows(source, ledger)
    for row in rows:
        if wanted:
            row = row._replace(cells={n: cell for n, cell in row.cells.items() if n in wanted})
        yield row


def divided(sources: Sequence[Source]) -> Iterator[Source]:
    """Yields the sources, with large plain TFRecord files and Parquet files cut into spans."""
    examples = [source for source in sources if form_by_name(source) in ("examples", None)]
    yield from tfrecord_input.divided(examples)
    yield from (source for source in sources if form_by_name(source) == "csv")
    span = max(tfrecord_input.SPAN_BYTES, sum(source.size for source in sources) // 32)
    for source in (source for source in sources if form_by_name(source) == "parquet"):
        count = source.size // span
        if count < 2:
            yield source
            continue
        for start, stop in itertools.pairwise(source.size * i // count for i in range(count + 1)):
            yield dataclasses.replace(source, span=[start, stop])


def _example_rows(source: Source, ledger: Ledger) -> Iterator[Row]:
    for origin, data in tfrecord_input.read_source(source, ledger):
        try:
            features, feature_lists = protos.parse_record(data)
        except ValueError:
            ledger.reject(origin, BadRecord("not an Example", "the bytes are no tf.Example"))
            continue
        if feature_lists:
            raise UsageError(
                f"{source}: {origin.place} is a SequenceExample, and this job reads only Examples. "
                "Use `shardmill yt8m` for YouTube-8M and AudioSet, or `shardmill sequences` for "
                "lists of floats."
            )
        yield Row(origin, features, len(data), "examples")


# Parquet


def _parquet_rows(source: Source, ledger: Ledger, wanted: Collection[str]) -> Iterator[Row]:
    try:
        for first, batch in _parquet_batches(source):
            columns = _parquet_columns(source, batch, wanted)
            size = batch.nbytes // max(batch.num_rows, 1)
            for at in range(batch.num_rows):
                ledger.read()
                number = first + at
                cells = {name: column[at] for name, column in columns.items()}
                yield Row(Origin(source, number, place=f"row {number + 1}"), cells, size, "parquet")
    except (pa.ArrowException, OSError) as error:
        raise hidden_rest(f"{source}: the file cannot be read as Parquet: {error}") from None


def _parquet_batches(source: Source) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yields the batches of a source's row groups, each with the number of its first row.

    A row group belongs to the span in which it would start if all rows were equally large.
    """
    import pyarrow.parquet

    start, stop = source.span or (0, source.size)
    with source.open() as opened:
        file = pyarrow.parquet.ParquetFile(opened, buffer_size=1 << 20, pre_buffer=False)
        first = 0
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if group.num_rows and start <= first * source.size // file.metadata.num_rows < stop:
                fitting = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                count, number = min(max(fitting, 1), BATCH_ROWS), first
                for batch in file.iter_batches(count, [index], use_threads=False):
                    yield number, batch
                    number += batch.num_rows
            first += group.num_rows


def _parquet_columns(
    source: Source, batch: pa.RecordBatch, wanted: Collection[str]
) -> dict[str, Sequence[Any]]:
    """Returns the cells of each column. The field `b` of a struct `a` is the column `a.b`."""
    table = pa.Table.from_batches([batch])
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    _check_titles_differ(table.column_names, str(source))
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if tables.ROW_NUMBERS.fullmatch(name) or (wanted and name not in wanted):
            continue
        plain = _plain_type(column.type)
        if plain is None:
            raise UsageError(
                f"{source}: the column {name!r} has the type {column.type}, which an Example "
                "cannot hold. Name the other columns with --features."
            )
        columns[name] = _parquet_cells(column.combine_chunks().cast(plain))
    return columns


def _plain_type(kind: pa.DataType) -> pa.DataType | None:
    """Returns the type of numbers, of text or of lists that a column is read as, if any."""
    types = pa.types
    if types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        item = _plain_type(kind.value_type)
        return None if item is None else pa.large_list(item)
    if types.is_nested(kind):
        return None
    if types.is_decimal(kind):
        return pa.float64() if kind.scale else pa.string()
    if types.is_float16(kind):
        return pa.float32()
    if types.is_boolean(kind):
        return pa.int64()
    return pa.string() if types.is_temporal(kind) else kind


def _parquet_cells(array: pa.Array) -> Sequence[Any]:
    """Returns a column's cells. Whole lists of numbers become arrays, which is much faster."""
    if pa.types.is_large_list(array.type) and not array.null_count:
        flat = array.flatten()
        is_numeric = pa.types.is_floating(flat.type) or pa.types.is_integer(flat.type)
        if is_numeric and not flat.null_count:
            return np.split(flat.to_numpy(), np.cumsum(array.value_lengths().to_numpy())[:-1])
    return list(array.to_pylist())


# CSV


def _csv_rows(source: Source, ledger: Ledger, encoding: str | None) -> Iterator[Row]:
    lines = _lines(source, ledger, encoding)
    lines = itertools.dropwhile(lambda line: _is_blank_or_remark(line[1]), lines)
    opening_lines = list(itertools.islice(lines, _OPENING_LINES))
    separator = _separator([line for _, line in opening_lines])
    rows = _split_lines(source, itertools.chain(opening_lines, lines), separator)
    opening = list(itertools.islice(rows, _OPENING_LINES))
    if not opening:
        ledger.note("input files without any record")
        return
    above = _count_rows_above_header([cells for _, cells in opening])
    ledger.note("lines above a table's header", above)
    (line, titles), opening = opening[above], opening[above + 1 :]
    _check_is_header(titles, f"{source}: line {line}")
    mark = "."  # between commas, a quoted "1,2" may as well be a list as a number
    if separator != ",":
        mark = numbers.decimal_mark(cell for _, cells in opening for cell in cells)
    kept = [at for at, title in enumerate(titles) if not tables.ROW_NUMBERS.fullmatch(title)]
    untitled = [at for at, title in enumerate(titles) if at and not title]

    with_next = itertools.pairwise(itertools.chain(opening, rows, [(0, list[str]())]))
    for number, ((line, cells), (_, next_cells)) in enumerate(with_next):
        ledger.read()
        origin = Origin(source, number, place=f"line {line}")
        if len(cells) < len(titles) or any(cells[len(titles) :]):
            detail = f"the row has {len(cells)} cells, and the header has {len(titles)}"
            ledger.reject(origin, BadRecord("wrong number of cells", detail))
        elif cells == titles:
            ledger.reject(origin, BadRecord("repeated header", "the row repeats the titles"))
        elif not next_cells and _TOTAL.fullmatch(next(filter(None, cells))):
            detail = "the last row looks like a spreadsheet's sums. If it is data, move it up"
            ledger.reject(origin, BadRecord("row of totals", detail))
        elif stray := [at for at in untitled if cells[at]]:
            detail = f"column {stray[0] + 1} has a value, but no title"
            ledger.reject(origin, BadRecord("column without a title", detail))
        else:
            named = {titles[at]: cells[at] for at in kept}
            yield Row(origin, named, sum(map(len, cells)), "csv", mark)


def _lines(source: Source, ledger: Ledger, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. `--encoding` applies to a file that is not Unicode."""
    with source.open() as file:
        opening = file.read(_OPENING_BYTES)
        if len(opening) == _OPENING_BYTES:
            opening = opening.rpartition(b"\n")[0]  # The cut may have gone through a character.
        file.seek(0)
        first_other = text.first_line_not_unicode(opening)
        if encoding and (first_other or opening.isascii()):
            try:
                for number, line in enumerate(io.TextIOWrapper(file, encoding), start=1):
                    yield number, line.rstrip("\n")
            except UnicodeError:
                raise JobError(f"{source}: the file is not {encoding}. Check --encoding.") from None
            return
        if first_other:
            message = (
                f"line {first_other} is not Unicode, so it was read as Windows-1252. Name the "
                "file's encoding with --encoding, such as --encoding cp1251."
            )
            ledger.warn(DataWarning("encoding", message), source)
        yield from text.read_lines(file, str(source))


def _is_blank_or_remark(line: str) -> bool:
    """Returns whether a line above the header says nothing. A column may be titled `#`."""
    return not line.strip() or (tables.is_remark(line) and not re.match(r"#[,;\t|]", line))


def _separator(lines: Sequence[str]) -> str:
    """Returns the separator that splits most of the lines, or a comma for a single column."""
    unquoted = re.sub(r'"[^"]*"', '""', "\n".join(lines)).split("\n")
    counts = {mark: sum(mark in line for line in unquoted) for mark in tables.SEPARATORS}
    # A header has the separator, so a mark that only the cells below it contain is none.
    in_header = [mark for mark in counts if any(mark in line for line in unquoted[:1])]
    best = max(counts, key=lambda mark: (counts[mark], mark in in_header))
    if in_header and 2 * max(counts[mark] for mark in in_header) > counts[best]:
        return max(in_header, key=lambda mark: counts[mark])
    return best if 2 * counts[best] > sum(map(bool, unquoted)) else ","


def _split_lines(
    source: Source, lines: Iterable[tuple[int, str]], separator: str
) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line's number and the trimmed cells of each row that is not blank."""
    taken: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            taken.append(number)
            yield f"{line.rstrip(' ')}\n"

    try:
        for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True):
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed):
                yield taken[0], trimmed
            taken.clear()
    except csv.Error as error:
        raise hidden_rest(
            f"{source}: line {taken[0]}: the row is not valid CSV ({error}). Check its quotes."
        ) from None


def _count_rows_above_header(rows: Sequence[Sequence[str]]) -> int:
    """Returns how many captions open a table of several columns. A caption is one cell alone."""
    [(usual_width, _)] = Counter(map(len, rows)).most_common(1)
    if usual_width == 1:
        return 0
    return next((at for at, cells in enumerate(rows) if any(cells[1:])), 0)


def _check_is_header(titles: Sequence[str], place: str) -> None:
    """Raises `JobError` if a row looks like data. Titles such as 0, 1, 2 count up, and pass."""
    numeric = [title for title in titles if numbers.is_like_a_number(title)]
    whole = [int(title) for title in numeric if title.isdecimal()]
    counts_up = whole == sorted(set(whole)) and (len(whole) > 2 or whole in ([0], [0, 1]))
    if numeric and not (len(whole) == len(numeric) and counts_up):
        raise JobError(
            f"{place}: the first row must have the columns' titles, but it has the number "
            f"{numeric[0]}. Add a row of titles, or make each title a name."
        )
    _check_titles_differ(titles, place)


def _check_titles_differ(titles: Sequence[str], place: str) -> None:
    if twice := [title for title, count in Counter(titles).items() if title and count > 1]:
        raise JobError(f"{place}: two columns have the title {twice[0]!r}. Rename one of them.")
