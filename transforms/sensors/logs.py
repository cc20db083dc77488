"""Reads the rows of a sensor log, which may be divided into pieces for several workers.

    layout = layout_of(source, Wanted(("x", "y", "z"), time="t", time_unit="ms"))
    for piece in pieces_of(source, layout):
        for rows in read_piece(source, layout, piece):
            ...

A row never goes on over several lines, so every division into pieces gives the same rows. Arrow's
CSV reader splits a block of lines at once. If a block has irregular lines, Arrow's string functions
tidy it first, and only the bad rows are looked at one by one.
"""

import csv
import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from schemas import limits
from schemas.errors import JobError
from transforms.io import tables
from transforms.io.sources import Source
from transforms.sensors import log_cells, log_layout
from transforms.sensors.log_cells import Names
from transforms.sensors.log_layout import Layout, Wanted, layout_of

__all__ = ["BadRow", "Layout", "Names", "Rows", "Wanted", "layout_of", "pieces_of", "read_piece"]

PIECE_BYTES = 32 << 20
BLOCK_BYTES = 2 << 20


class BadRow(NamedTuple):
    """A row that cannot be used.

    Attributes:
        line: Its line, counted as in `Rows.lines`.
        position: How many of the block's good rows come before it.
        reason: The kind of fault in a few words, as `BadRecord` takes it.
        detail: What exactly was found.
    """

    line: int
    position: int
    reason: str
    detail: str


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of one block of a log, in the file's order. A block may have no good rows.

    Attributes:
        times: Nanoseconds, int64 [n], or None if no time column is wanted.
        values: float32 [n, channels]. NaN is a missing sample.
        label: The rows' labels, or None if no such column is wanted. An empty cell is the name "".
        group: The rows' groups, in the same way.
        series: The rows' series, in the same way.
        lines: Each row's line, int64 [n], counted from 1 at the start of the piece. Add the
            `num_lines` of all blocks of the earlier pieces, and give the sum to `Layout.place`.
        bad: The block's bad rows, which are in none of the arrays.
        num_lines: The number of lines in the block, including headers, remarks and blank lines.
    """

    times: NDArray[np.int64] | None
    values: NDArray[np.float32]
    label: Names | None
    group: Names | None
    series: Names | None
    lines: NDArray[np.int64]
    bad: tuple[BadRow, ...]
    num_lines: int

    def __len__(self) -> int:
        return len(self.values)


def pieces_of(
    source: Source, layout: Layout, piece_bytes: int = PIECE_BYTES
) -> list[tuple[int, int]]:
    """Divides a log into ranges of bytes. A log that is not plain text is a single piece."""
    if layout.form != "plain":
        return [(0, source.size)]
    cuts = range(layout.header_bytes + piece_bytes, source.size, piece_bytes)
    return list(itertools.pairwise([0, *cuts, source.size]))


def read_piece(source: Source, layout: Layout, piece: tuple[int, int]) -> Iterator[Rows]:
    """Yields the rows whose lines start within one of the ranges that `pieces_of` has given.

    Raises:
        JobError: The file is damaged, a quoted cell goes on over several lines, or a second header
            has other columns than the first.
    """
    span = (_line_start(source, layout, piece[0]), _line_start(source, layout, piece[1]))
    to_skip = layout.header_lines if piece[0] == 0 else 0
    lines_read = 0
    for block in log_layout.text_blocks(source, layout.form, BLOCK_BYTES, span):
        *skipped, block = block.split(b"\n", to_skip)
        to_skip -= len(skipped)
        if to_skip and block:  # The file ends within its header, without a line ending.
            skipped, block = [*skipped, block], b""
        has_cut_name = block[-1:] not in (b"", b"\n") and _ends_in_cut_name(source, layout)
        try:
            rows = _read_block(block, layout, lines_read + len(skipped) + 1, has_cut_name)
        except _Unreadable as error:
            earlier = log_layout.text_blocks(source, "plain", BLOCK_BYTES, (0, span[0]))
            line = error.line + sum(map(_count_lines, earlier))
            raise JobError(f"{source}: {layout.place(line)}: {error.cause}") from None
        rows = dataclasses.replace(rows, num_lines=rows.num_lines + len(skipped))
        lines_read += rows.num_lines
        yield rows


@dataclasses.dataclass
class _Unreadable(Exception):
    """A line of a piece puts the meaning of the lines below it in doubt."""

    line: int
    cause: str


class _Split(NamedTuple):
    """A block whose rows are split into cells.

    Attributes:
        cells: The wanted columns of the rows that have the right number of cells.
        is_whole: Whether each of the block's rows is among those.
        lines: The line of each of the block's rows, counted from 0.
        texts: The text of each of the block's rows, or None if each line is a row.
    """

    cells: dict[int, pa.Array]
    is_whole: NDArray[np.bool_]
    lines: NDArray[np.int64]
    texts: pa.Array | None


def _line_start(source: Source, layout: Layout, position: int) -> int:
    """Returns the position of the first line that starts at `position` or later."""
    if not 0 < position < source.size:
        return position
    stop = min(source.size, position + limits.LINE)
    with source.open(stop) as file:
        file.seek(position - 1)
        for start in range(position - 1, stop, 4096):
            end = file.read(min(4096, stop - start)).find(layout.newline.encode())
            if end >= 0:
                return start + end + 1
    if stop < source.size:
        raise JobError(f"{source}: {limits.over(f'the line at byte {position:,}', limits.LINE)}")
    return stop


def _count_lines(block: bytes) -> int:
    endings = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
    return endings + (block[-1:] not in (b"", b"\n"))


def _read_block(block: bytes, layout: Layout, first_line: int, has_cut_name: bool) -> Rows:
    wanted = layout.wanted
    num_lines = _count_lines(block)
    if layout.separator == " ":
        block = log_layout.single_spaced(block)
    split = _split_regular(block, layout, num_lines) or _split_irregular(block, layout)
    lines = split.lines + first_line
    times, values, has_time = _numbers(split.cells, layout)

    # A fault is the position of the first bad cell in a row, or -1 if the row is good.
    faults = np.full(len(values), -1)
    for channel, column in reversed(list(zip(wanted.channels, values.T))):
        faults[np.isinf(column)] = layout.positions[channel]
    if wanted.time:
        faults[~has_time] = layout.positions[wanted.time]
    is_good = (faults < 0) & ~_lacks_everything(split.cells, layout)
    if has_cut_name:
        is_good[-1:], faults[-1:] = False, layout.width - 1

    is_kept = split.is_whole.copy()
    is_kept[split.is_whole] = is_good
    bad = []
    if not is_kept.all():
        texts = (_lines_of(block) if split.texts is None else split.texts).view(pa.binary())
        row_faults = np.full(len(is_kept), -1)
        row_faults[split.is_whole] = faults
        for count, row in enumerate(np.flatnonzero(~is_kept).tolist()):
            line = int(lines[row])
            is_last = row == len(is_kept) - 1 and not block.endswith(b"\n")
            content = log_cells.as_text(texts[row].as_py())
            if fault := _explain(content, int(row_faults[row]), layout, line, is_last):
                bad.append(BadRow(line, row - count, *fault))
        times, values, lines = times[is_good], values[is_good], lines[is_kept]

    def names(column: str | None) -> Names | None:
        if column is None:
            return None
        cells = split.cells[layout.positions[column]]
        return log_cells.names(cells if len(cells) == len(values) else cells.filter(is_good))

    label, group, series = names(wanted.label), names(wanted.group), names(wanted.series)
    return Rows(
        times if wanted.time else None, values, label, group, series, lines, tuple(bad), num_lines
    )


def _numbers(
    cells: dict[int, pa.Array], layout: Layout
) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.bool_]]:
    """Returns the rows' times, their samples, and whether each has a good time."""
    positions = [layout.positions[channel] for channel in layout.wanted.channels]
    channels = [log_cells.samples(cells[at], at in layout.decimal_commas) for at in positions]
    values = np.stack(channels, axis=1)
    if layout.wanted.time is None or layout.time_form is None:
        return np.zeros(len(values), np.int64), values, np.zeros(len(values), bool)
    at = layout.positions[layout.wanted.time]
    if layout.time_form in log_cells.UNIT_DIGITS:
        has_comma = at in layout.decimal_commas
        times, has_time = log_cells.numeric_times(cells[at], layout.time_form, has_comma)
    else:
        times, has_time = log_cells.iso_times(cells[at], layout.time_form == "iso with zone")
    return times, values, has_time


def _lacks_everything(cells: dict[int, pa.Array], layout: Layout) -> NDArray[np.bool_]:
    """Returns which rows have only empty cells, where that cannot mean a missing sample."""
    wanted = layout.wanted
    is_empty = np.full(len(next(iter(cells.values()))), False)
    if wanted.time is None and wanted.named:
        lengths = [pc.binary_length(column).to_numpy() for column in cells.values()]
        is_empty = ~np.any(lengths, axis=0)
    return is_empty


def _ends_in_cut_name(source: Source, layout: Layout) -> bool:
    """Returns whether a log ends in only the start of the name that the row above ends in."""
    named = [layout.positions[column] for column in layout.wanted.named]
    if layout.form != "plain" or layout.width - 1 not in named:
        return False
    with source.open(source.size) as file:
        start = file.seek(max(layout.header_bytes, source.size - 4096))
        lines = file.read(source.size - start).splitlines()
    if layout.separator == " ":
        lines = [log_layout.single_spaced(line) for line in lines[-2:]]
    rows = [line.split(layout.separator.encode()) for line in lines[-2:]]
    ends = [row[-1].strip() for row in rows if len(row) == layout.width]
    return len(ends) == 2 and ends[0] != ends[1] and ends[0].startswith(ends[1])


def _split_regular(block: bytes, layout: Layout, num_lines: int) -> _Split | None:
    """Splits a block in which every line is a row of the right width, or else returns None."""
    if layout.semicolon_ends_row or (b"#" in block and re.search(rb"(?m)^\s*#", block)):
        return None
    if b'"' in block and block.count(b'"') % 2:
        return None
    try:
        cells = _read_csv(block, layout)
    except pa.ArrowInvalid:
        return None
    if len(next(iter(cells.values()))) != num_lines:
        return None
    return _Split(cells, np.full(num_lines, True), np.arange(num_lines), None)


def _split_irregular(block: bytes, layout: Layout) -> _Split:
    """Splits any block. Blank lines are left out, and remarks count as rows that are not whole."""
    separator = layout.separator
    padding = " \t".replace(separator, "")
    texts = _lines_of(block)
    lines = np.arange(len(texts))
    if layout.semicolon_ends_row:
        is_remark = pc.starts_with(texts, "#")
        parts = pc.split_pattern(pc.if_else(is_remark, "", texts), ";")
        lines = pc.list_parent_indices(parts).to_numpy()
        texts = parts.flatten()
    texts = pc.ascii_trim(texts, padding)
    is_filled = pc.binary_length(texts).to_numpy() > 0
    texts, lines = texts.filter(is_filled), lines[is_filled]

    is_whole = ~_as_numpy(pc.starts_with(texts, "#"))
    bare = texts
    if b'"' in block:
        # Arrow takes a quote for one only at the very start of a cell.
        mark = f"[{separator}]"
        quoted = f'(^|{mark})[{padding}]*("(?:[^"]|"")*")'
        data = texts.view(pa.binary())
        if any(f'{space}"'.encode() in block for space in padding):
            data = pc.replace_substring_regex(data, quoted, r"\1\2")
        hidden = pc.replace_substring_regex(data, quoted, r"\1_")
        is_whole &= ~_as_numpy(pc.match_substring_regex(hidden, f'(^|{mark})[{padding}]*_?"'))
        texts, bare = data.view(pa.string()), hidden.view(pa.string())

    # Every row gets the same number of cells, by adding or removing empty ones at its end.
    widths = pc.count_substring(bare, separator).to_numpy() + 1
    rows = texts
    if (is_whole & (widths != layout.width) & (widths >= layout.least_width)).any():
        trimmed = pc.ascii_rtrim(bare, separator + padding)
        lacking = layout.width - 1 - pc.count_substring(trimmed, separator).to_numpy()
        is_whole &= lacking >= 0
        ends = pc.binary_repeat(separator, np.maximum(lacking, 0))
        rows = pc.binary_join_element_wise(pc.ascii_rtrim(texts, separator + padding), ends, "")
    is_whole &= widths >= layout.least_width
    rows = rows.filter(is_whole)
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "\n")
    return _Split(_read_csv(joined[0].as_buffer(), layout), is_whole, lines, texts)


def _read_csv(data: bytes | pa.Buffer, layout: Layout) -> dict[int, pa.Array]:
    """Returns the wanted columns as strings, which may be in an encoding other than UTF-8."""
    positions = sorted(set(layout.positions.values()))
    if not len(data):
        return {position: pa.array([], pa.string()) for position in positions}
    names = [str(position) for position in range(layout.width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=layout.separator),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[position] for position in positions],
        ),
    )
    return {
        position: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for position, column in zip(positions, table.columns)
    }


def _lines_of(block: bytes) -> pa.Array:
    return pc.split_pattern(pa.array([block], pa.binary()), "\n").flatten().view(pa.string())


def _as_numpy(flags: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(flags.to_numpy(zero_copy_only=False))


def _explain(
    content: str, fault: int, layout: Layout, line: int, is_last: bool
) -> tuple[str, str] | None:
    """Returns why a row is bad, or None if it is a blank row, a remark or the header once more.

    Args:
        fault: The position of the row's bad cell, or -1 if no single cell is to blame.
        is_last: Whether the row ends the file, and has no line ending.
    """
    wanted = layout.wanted
    shown = repr(content[:80])
    try:
        reader = csv.reader([f"{content}\n"], delimiter=layout.separator, skipinitialspace=True)
        raw_cells = next(reader, [])
    except csv.Error:
        return "unreadable row", shown
    cells = [cell.strip() for cell in raw_cells]
    if not any(cells) or _is_header(cells, layout, line):
        return None
    if tables.is_remark(content):
        named = [layout.positions[column] for column in wanted.named]
        if 0 in named and len(cells) == layout.width and re.match(r"#\S", content):
            return "row starts with #", f"{shown} may be a remark. Put a name with # in quotes."
        return None
    if raw_cells[-1].endswith("\n") and not is_last:
        raise _Unreadable(
            line,
            f"a quote is not closed in {shown}. Each row of a sensor log must be on one line, so "
            "close the quote or remove the line breaks from the cell.",
        )
    if not 0 <= fault < len(cells):
        if layout.least_width <= len(cells) <= layout.width:
            return "unreadable row", shown
        amount = "few" if len(cells) < layout.least_width else "many"
        return f"too {amount} columns", f"{len(cells)} of {layout.width} in {shown}"

    column = next(name for name, position in layout.positions.items() if position == fault)
    found = f"column {column} has {cells[fault][:40]!r}"
    if column in wanted.channels:
        return "not a finite number", found
    if column != wanted.time:
        return "last line is cut", f"{found}. If the name is whole, end the file with a line break."
    if layout.time_form not in log_cells.UNIT_DIGITS:
        zone = "with" if layout.time_form == "iso with zone" else "without"
        return "bad time", f"{found}, and the first rows have ISO dates {zone} a zone"
    if re.fullmatch(log_cells.NUMBER, cells[fault]) and fault not in layout.decimal_commas:
        return "bad time", f"{found}, which is too large for --time-unit {layout.time_form}"
    return "bad time", found


def _is_header(cells: list[str], layout: Layout, line: int) -> bool:
    """Returns whether a row repeats the header, as it does where files were joined.

    Raises:
        _Unreadable: The row has the wanted titles in other columns than the first header.
    """
    titles = log_layout.titles_in(cells)
    if not layout.titles or titles in (layout.titles, ("#", *layout.titles)):
        return bool(layout.titles)
    shift = max(0, layout.least_width - len(layout.titles))
    needed = {layout.titles[at - shift] for at in layout.positions.values() if at >= shift}
    if cells[0].startswith("#"):  # A remark may well mention a few of the titles.
        needed = set(layout.titles)
    if needed and needed <= set(titles):
        raise _Unreadable(
            line,
            "this header has other columns than the first one. Keep the tables in separate files.",
        )
    return False
