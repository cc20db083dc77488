"""Finds out how a sensor log is saved, and where its wanted columns are, from the file's start.

`text_blocks` gives any log as lines of text, whatever its format, compression and encoding.
`layout_of` looks at the first of those lines.
"""

import bz2
import codecs
import contextlib
import csv
import dataclasses
import io
import itertools
import lzma
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import IO, Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from schemas import limits
from schemas.errors import JobError, UsageError, first_few, hidden_rest
from shardmill.format.inflate import StreamError, inflated
from transforms.io import tables, text
from transforms.io.sources import Source
from transforms.io.tables import Table, TableRow
from transforms.sensors import log_cells

Form = Literal["plain", "stream", "parquet", "xlsx", "json"]

_HEAD_BYTES = 1 << 17
_HEAD_ROWS = 400
_WHOLE_TABLE_BYTES = 16 << 20  # A workbook or JSON Lines takes some 40 times its size in memory.
_NUMBER = re.compile(log_cells.NUMBER)
_MISSING = re.compile(log_cells.MISSING)
_ISO_TIME = re.compile(f"{log_cells.DATE}{log_cells.TIME_OF_DAY}({log_cells.ZONE})?")
_SPACED_DECIMAL_COMMA = re.compile(r"(^| )-?\d+,\d+ +-?\d|\d +-?\d+,\d+( |$)")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The columns to read. Each is a title, or a number from 1, as the user typed it."""

    channels: tuple[str, ...]
    time: str | None = None
    label: str | None = None
    group: str | None = None
    series: str | None = None
    time_unit: str | None = None

    @property
    def named(self) -> list[str]:
        """The columns that hold text."""
        return [column for column in (self.label, self.group, self.series) if column]

    @property
    def numeric(self) -> list[str]:
        return [*self.channels, *([self.time] if self.time else [])]

    @property
    def columns(self) -> list[str]:
        return [*self.numeric, *self.named]


@dataclasses.dataclass(frozen=True)
class Layout:
    """All that is needed to read any piece of one log.

    Attributes:
        wanted: The columns that were asked for.
        positions: The position in a row, counted from 0, of each of `wanted.columns`.
        width: The number of cells in a row. More are allowed only if they are empty.
        least_width: A row with fewer cells than this is cut short.
        separator: What lies between two cells. A space stands for any run of spaces and tabs.
        semicolon_ends_row: Whether `;` ends a row, so that a line may hold several, as in WISDM.
        titles: The cells of the header, or nothing if the log has none.
        decimal_commas: The positions of the columns whose numbers have a decimal comma.
        time_form: The unit of numeric times, or `iso`, or `iso with zone`. None means no times.
        form: Only `plain` text can be divided into pieces. A `stream` is text that is compressed,
            or is in UTF-16 or UTF-32.
        newline: The character after which a piece may start.
        header_lines: The number of lines above the first row.
        header_bytes: The size of those lines in a plain file.
    """

    wanted: Wanted
    positions: dict[str, int]
    width: int
    least_width: int
    separator: str = ","
    semicolon_ends_row: bool = False
    titles: tuple[str, ...] = ()
    decimal_commas: tuple[int, ...] = ()
    time_form: str | None = None
    form: Form = "plain"
    newline: str = "\n"
    header_lines: int = 0
    header_bytes: int = 0

    def place(self, line: int) -> str:
        """Returns words such as `line 7` for a line that is counted from the file's start."""
        if self.form in ("parquet", "json"):
            line -= 1  # The line of titles that `text_blocks` gives is not in the file.
        return f"row {line}" if self.form in ("parquet", "xlsx") else f"line {line}"


def layout_of(source: Source, wanted: Wanted) -> Layout:
    """Returns the layout of a log. A log that is empty or has only a header is no error.

    Raises:
        JobError: The file is no table, lacks a wanted column, or can be read in two ways.
    """
    with source.open() as file:
        start = file.read(2 * _HEAD_BYTES)
    form = _form_of(source, start)
    with contextlib.closing(text_blocks(source, form, _HEAD_BYTES)) as blocks:
        head = next(blocks, b"")
    table = _table(source, head)
    if table.format != "text":
        raise JobError(f"{source}: this kind of table cannot be read while it is compressed.")
    lines = [line for line in table.lines if line.strip() and not tables.is_remark(line)]
    if not lines and len(head) < _HEAD_BYTES // 2:
        positions = dict.fromkeys(wanted.columns, 0)
        return Layout(wanted, positions, 1, 1, form=form, header_lines=len(table.lines))

    lines = [re.sub(r'"[^"]*"', "_", line) for line in lines[:_HEAD_ROWS]]
    semicolon_ends_row = _most(re.fullmatch(r"([^;,]*,){2,}[^;]*;\s*", line) for line in lines)
    if semicolon_ends_row:
        table = _table(source, re.sub(rb",? *;.*", b"", head))
    errors = []
    for separator in [","] if semicolon_ends_row else _likely_separators(lines):
        split = _table(source, single_spaced(head)) if separator == " " else table
        rows = itertools.islice(split.rows(separator, long_cells=False), _HEAD_ROWS)
        try:
            layout = _layout_of_rows(split, list(rows), wanted)
        except JobError as error:
            errors.append(error)
            continue
        return dataclasses.replace(
            layout,
            separator=separator,
            semicolon_ends_row=semicolon_ends_row,
            form=form,
            newline="\r" if b"\r" in start and b"\n" not in start else "\n",
            header_bytes=sum(map(len, start.splitlines(keepends=True)[: layout.header_lines])),
        )
    raise errors[0]


def text_blocks(
    source: Source, form: Form, block_bytes: int, span: tuple[int, int] | None = None
) -> Generator[bytes, None, None]:
    """Yields a log's text in blocks of whole lines, which end in `\\n` except at the file's end.

    Args:
        span: The bytes to read from a plain file. Both ends must lie between lines.
    """
    if form == "parquet":
        chunks = _parquet_as_text(source)
    elif form in ("xlsx", "json"):
        chunks = _table_as_text(source)
    elif form == "stream":
        chunks = _stream_chunks(source, block_bytes)
    else:
        chunks = _plain_chunks(source, block_bytes, span or (0, source.size))
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        # A carriage return at the very end may be the first half of a line ending.
        end = data.rfind(b"\n") + 1
        end = max(end, data.rfind(b"\r", end, -1) + 1)
        rest = data[end:]
        if len(rest) > limits.LINE:
            raise JobError(f"{source}: {limits.over('a line', limits.LINE)}")
        if end:
            yield _without_marks(data[:end])
    if rest:
        yield _without_marks(rest)


def single_spaced(block: bytes) -> bytes:
    """Returns lines with one space for each run of spaces and tabs, and none at their ends."""
    data = np.frombuffer(b"\n" + block.replace(b"\t", b" ") + b"\n", np.uint8)
    space, newline = b" \n"
    repeats = (data[1:] == space) & ((data[:-1] == space) | (data[:-1] == newline))
    kept = data[1:][~repeats] if repeats.any() else data[1:]
    return kept.tobytes().replace(b" \n", b"\n")[:-1]


def without_empty_end(cells: Sequence[str]) -> tuple[str, ...]:
    """Returns a row without the empty cells that separators at its end have made."""
    count = max((position + 1 for position, cell in enumerate(cells) if cell), default=0)
    return tuple(cells[:count])


def titles_in(cells: Sequence[str]) -> tuple[str, ...]:
    """Returns the titles in a header's cells. NumPy writes `#` before the first one."""
    if len(cells) > 1 and cells[0].startswith("#") and cells[0] != "#":
        cells = [cells[0].lstrip("# "), *cells[1:]]
    return without_empty_end(cells)


def _form_of(source: Source, start: bytes) -> Form:
    if start.startswith(b"PAR1") and b"\0" in start:
        return "parquet"
    if start.startswith(b"PK\x03\x04"):
        return "xlsx"
    if _compression_of(start) or text.wide_encoding(start[:4096]):
        return "stream"
    return "json" if _table(source, start[:4096]).format == "json" else "plain"


def _compression_of(start: bytes) -> str | None:
    magic = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}
    return next((name for first, name in magic.items() if start.startswith(first)), None)


def _plain_chunks(source: Source, size: int, span: tuple[int, int]) -> Iterator[bytes]:
    start, stop = span
    with source.open(stop) as file:
        file.seek(start)
        for position in range(start, stop, size):
            count = min(size, stop - position)
            chunk = file.read(count)
            if len(chunk) < count:
                raise JobError(f"{source}: the file became shorter while it was being read.")
            yield chunk


def _stream_chunks(source: Source, size: int) -> Iterator[bytes]:
    with source.open() as file, contextlib.ExitStack() as stack:
        compression = _compression_of(file.read(8))
        file.seek(0)
        stream: IO[bytes] = file
        if compression == "gzip":
            stream = inflated(file, "gzip")
        elif compression:
            stream = stack.enter_context((bz2 if compression == "bzip2" else lzma).open(file))
        try:
            start = stream.read(4096)
            chunks = itertools.chain(
                [start + stream.read(size)], iter(lambda: stream.read(size), b"")
            )
            if encoding := text.wide_encoding(start):
                yield from map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
            else:
                yield from chunks
        except (StreamError, EOFError, lzma.LZMAError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # The disk or the store has failed. A damaged bzip2 stream has no errno.
            raise hidden_rest(f"{source}: {error}") from None


def _parquet_as_text(source: Source) -> Iterator[bytes]:
    with source.open() as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for number, batch in enumerate(parquet.iter_batches(1 << 13, use_threads=False)):
                sink = io.BytesIO()
                options = pyarrow.csv.WriteOptions(include_header=number == 0)
                pyarrow.csv.write_csv(batch, sink, options)
                yield sink.getvalue()
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # The disk or the store has failed. Damaged content has no errno.
            raise JobError(
                f"{source}: the Parquet file is damaged, or is no table of single values ({error})."
            ) from None


def _table_as_text(source: Source) -> Iterator[bytes]:
    if source.size > _WHOLE_TABLE_BYTES:
        excess = limits.over("a log that is a workbook or JSON Lines", _WHOLE_TABLE_BYTES)
        raise JobError(f"{source}: {excess}. Save it as CSV or Parquet.")
    table = Table(source)
    sink = io.StringIO()
    writer = csv.writer(sink, lineterminator="\n")
    next_number = 0 if table.has_own_titles else 1
    for row in table.rows():
        sink.write("\n" * (row.number - next_number))  # Blank lines keep the rows' numbers.
        writer.writerow(re.sub(r"[\r\n]", " ", cell) for cell in row.texts)
        next_number = row.number + 1
    yield sink.getvalue().encode()


def _without_marks(block: bytes) -> bytes:
    """Removes carriage returns, byte-order marks, and the Ctrl-Z with which DOS ended a file."""
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not block.isascii():
        block = block.replace(codecs.BOM_UTF8, b"")
    return block.replace(b"\x1a", b"")


def _table(source: Source, data: bytes) -> Table:
    return Table(Source(str(source), str(source), len(data), data=data))


def _most(findings: Iterable[object]) -> bool:
    found = [bool(finding) for finding in findings]
    return any(found) and 2 * sum(found) >= len(found)


def _likely_separators(lines: Sequence[str]) -> list[str]:
    """Returns the separators to try on lines whose quoted cells are hidden, the likeliest first."""
    lines = [re.sub(r"([,;|])\s+", r"\1", line) for line in lines]
    found = [mark for mark in tables.SEPARATORS if _most(mark in line for line in lines)]
    if found == [","] and _most(map(_SPACED_DECIMAL_COMMA.search, lines)):
        return [" ", ","]
    if found == ["\t"]:
        return ["\t", " "]  # Runs of tabs and spaces may line the columns up.
    return found or sorted([" ", *tables.SEPARATORS], key=lambda mark: mark not in "".join(lines))


def _layout_of_rows(table: Table, rows: list[TableRow], wanted: Wanted) -> Layout:
    """Returns the part of the layout that follows from the first rows, once they are split."""
    titled = [column for column in wanted.columns if not column.isdecimal()]
    positions = {column: int(column) - 1 for column in wanted.columns if column.isdecimal()}
    if -1 in positions.values():
        raise UsageError("Columns are numbered from 1, so there is no column 0.")
    numeric = wanted.numeric
    if titled:
        header: TableRow | None = _header_with_titles(table, rows, titled)
    else:
        header = _header_above_numbers(rows, [positions[column] for column in numeric])
    header_lines = header.number if header else 0
    body = [row for row in rows if row.number > header_lines and not row.is_remark]
    body = [row for row in body if not header or row.cells != header.cells]
    cells = [row.texts for row in body]
    titles = titles_in(header.texts) if header else ()

    width = _commonest(map(len, cells), len(titles))
    filled_width = _commonest((len(without_empty_end(row)) for row in cells), 0)
    if header and titled:
        shift = _row_name_columns(table, header, titles, body)
        header = header._replace(cells=titles)
        positions |= {title: table.column(header, title) + shift for title in titled}
        filled_width = len(titles) + shift
        width = filled_width
    last = max(positions.values())
    if last >= width:
        raise JobError(f"{table.source}: there is no column {last + 1}, as a row has {width}.")

    columns = {
        column: [row[positions[column]] for row in cells if len(row) > last] for column in numeric
    }
    for channel in wanted.channels:
        present = [cell for cell in columns[channel] if not _MISSING.fullmatch(cell)]
        if len(present) > 1 and not any(map(_is_number, present)):
            raise JobError(
                f"{table.source}: column {channel} should hold a channel's numbers, and it holds "
                f"{first_few(map(repr, present), limit=3)}."
            )
    if not body and not titled:
        raise JobError(
            f"{table.source}: none of the first rows has a number in the columns "
            f"{first_few(numeric)}. Check the columns."
        )
    return Layout(
        wanted,
        positions,
        width,
        least_width=max(filled_width, last + 1),
        titles=titles,
        decimal_commas=tuple(positions[column] for column in _with_commas(table, columns)),
        time_form=_time_form(table, columns[wanted.time], wanted) if wanted.time else None,
        header_lines=header_lines,
    )


def _commonest(counts: Iterable[int], default: int) -> int:
    """Returns the commonest count. Of two that are equally common, it returns the larger."""
    frequency = Counter(counts)
    return max(frequency, key=lambda count: (frequency[count], count), default=default)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.replace(",", ".")))


def _header_with_titles(table: Table, rows: list[TableRow], titled: list[str]) -> TableRow:
    """Returns the first row that has all the titles. A remark counts only if no other row does."""

    def lacking(row: TableRow) -> list[str]:
        titles = titles_in(row.texts)
        return [title for title in titled if not tables.columns_titled(titles, title)]

    if not rows:
        raise JobError(f"{table.source}: there is no header at the start of the file.")
    candidates = sorted(rows, key=lambda row: row.is_remark)
    header = next((row for row in candidates if not lacking(row)), None)
    if header is None:
        nearest = min(candidates, key=lambda row: len(lacking(row)))
        raise JobError(
            f"{table.place(nearest.number)}: there is no column {lacking(nearest)[0]!r} among "
            f"{first_few(nearest.texts, limit=20)}. Check the titles, or give the columns of a "
            "file without a header as numbers from 1."
        )
    for row in rows[: rows.index(header)]:
        is_as_wide = len(without_empty_end(row.texts)) >= len(titles_in(header.texts))
        if not row.is_remark and is_as_wide and sum(map(_is_number, row.texts)) > 1:
            raise JobError(
                f"{table.place(row.number)}: this row of numbers is above the header, which is on "
                f"line {header.number}. Move the header to the top."
            )
    if table.lines[header.number - 1].startswith("# ") and header.texts[0] == "#":
        return header._replace(cells=header.cells[1:])  # NumPy's mark, in a file of spaces
    return header


def _header_above_numbers(rows: list[TableRow], numeric: list[int]) -> TableRow | None:
    """Returns the last row of text above the first row with a number in a numeric column."""
    rows = [row for row in rows if not row.is_remark]
    header = None
    for index, row in enumerate(rows):
        cells = [row.texts[position] for position in numeric if position < len(row.cells)]
        if any(_is_number(cell) or _ISO_TIME.fullmatch(cell) for cell in cells):
            return row if _are_default_titles(row, rows[index + 1 :], numeric) else header
        if len(cells) < len(numeric) or not all(map(_MISSING.fullmatch, cells)):
            header = row
    return header


def _are_default_titles(row: TableRow, below: list[TableRow], numeric: list[int]) -> bool:
    """Returns whether a row is the header `0,1,2` that pandas gives to columns without names."""
    titles = row.texts[1:] if row.texts[0] == "" else row.texts
    if len(titles) < 3 or titles != [str(number) for number in range(len(titles))]:
        return False
    cells = (other.texts[at] for other in below for at in numeric if at < len(other.cells))
    return _most(not cell.isdecimal() for cell in cells)


def _row_name_columns(
    table: Table, header: TableRow, titles: Sequence[str], body: list[TableRow]
) -> int:
    """Returns 1 if each row starts with a name that has no title, as R writes it, and else 0.

    Raises:
        JobError: The rows do not fit the header, so a title may belong to another column.
    """
    width = _commonest((len(row.cells) for row in body), len(titles))
    longer = [row for row in body if any(row.texts[len(titles) :])]
    if len(body) < 2 and width < len(titles):
        return 0  # The only row is cut short.
    if width == len(titles) or (width > len(titles) and 10 * len(longer) <= len(body)):
        return 0
    if width == len(titles) + 1:
        names = [row.texts[0] for row in body]
        are_quoted = all(table.lines[row.number - 1].startswith('"') for row in body)
        are_quoted &= not any(table.lines[row.number - 1].count('"') == 2 * width for row in body)
        if are_quoted or names == [str(number + 1) for number in range(len(names))]:
            return 1
    advice = "Give each column one title, or name the columns by number."
    lines = [table.lines[row.number - 1] for row in body]
    has_commas_and_no_points = all("," in line and not re.search(r"\d\.\d", line) for line in lines)
    if width > len(titles) and has_commas_and_no_points:
        advice = (
            "If the numbers have decimal commas, those cannot be told from the separators, so save "
            "the log with decimal points or with semicolons between the cells. Otherwise give "
            "each column one title."
        )
    raise JobError(
        f"{table.place(header.number)}: the header has {len(titles)} titles, and the rows below it "
        f"have {width} cells. {advice}"
    )


def _with_commas(table: Table, columns: dict[str, list[str]]) -> list[str]:
    """Returns the columns that have decimal commas. Where a column does not tell, the others do."""

    def marks_in(cells: list[str]) -> Counter[str]:
        clear = (c for c in cells if _is_number(c) and not _MAYBE_THOUSANDS.fullmatch(c))
        return Counter(mark for cell in clear for mark in ".," if mark in cell)

    own_marks = {column: marks_in(cells) for column, cells in columns.items()}
    all_marks = sum(own_marks.values(), Counter[str]())
    found = []
    for column, cells in columns.items():
        marks = own_marks[column] or all_marks
        if marks[","] > marks["."]:
            found.append(column)
        elif not marks and (unclear := [c for c in cells if "," in c and _is_number(c)]):
            raise JobError(
                f"{table.source}: the comma of {unclear[0]!r} in column {column} may mark decimals "
                "or thousands. Save the numbers with a decimal point and without grouping."
            )
    return found


def _time_form(table: Table, cells: list[str], wanted: Wanted) -> str:
    """Returns how the times are written, judging by the first cells of their column."""
    present = [cell for cell in cells if not _MISSING.fullmatch(cell)]
    numbers = [cell for cell in present if _is_number(cell)]
    dates = [found for found in map(_ISO_TIME.fullmatch, present) if found]
    where = f"{table.source}: column {wanted.time}"
    if len(dates) > len(numbers):
        return "iso with zone" if _most(found[1] for found in dates) else "iso"
    if present and not numbers:
        raise JobError(
            f"{where} has the time {present[0]!r}. A time must be a number, or an ISO date such as "
            "2024-01-31 13:45:00.25, because other dates can be read in more than one way."
        )
    if wanted.time_unit is None:
        if not numbers:
            return "iso"
        raise UsageError(
            f"{where} has times such as {numbers[0]}. Give their unit with --time-unit s, ms, us "
            "or ns."
        )
    largest = log_cells.LARGEST_NS / 10 ** log_cells.UNIT_DIGITS[wanted.time_unit]
    if _most(abs(float(cell.replace(",", "."))) >= largest for cell in numbers):
        raise UsageError(
            f"{where} has times such as {numbers[-1]}, which is more than 292 years with "
            f"--time-unit {wanted.time_unit}. The times are probably in a smaller unit."
        )
    return wanted.time_unit
