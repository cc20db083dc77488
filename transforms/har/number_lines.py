"""Reads lines of numbers from CSV files into float32 arrays, however the files were saved.

A clean line has only numbers, with a single comma between each two. Clean lines are parsed in large
batches. Any other line, such as one with semicolons and decimal commas, is first rewritten as a
clean line.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from schemas import limits
from schemas.errors import BadRecord
from shardmill.format.file_kinds import SENSOR_LOGS
from transforms import kernels
from transforms.decode.decoder import BATCH_BYTES
from transforms.har.number_kernel import length_without_ending, parse_clean
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.io.tables import is_remark

_NUMBER = re.compile(r"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.ASCII)
# This matches a number in any spelling, such as 1'234,5. Such a cell is never taken for a title.
_NUMBER_LIKE = re.compile(r"[-+(]?\d[\d\s.,'eE+)-]*")
_CLEAN_LINE_BYTES = b"0123456789.,eE+-"
_MINUS_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-"})


class Line(NamedTuple):
    """The text of one line that is expected to be clean, and the place that it comes from."""

    origin: Origin
    text: bytes


def read_numbers(
    sources: Sequence[Source], width: int, ledger: Ledger
) -> Iterator[tuple[list[Origin], np.ndarray]]:
    """Yields batches of good lines, as their origins and float32 [lines, width].

    Every line of data is counted in `ledger`. A line that does not hold `width` numbers is rejected
    there, and so is a file without any line of data.
    """
    # Nearly every real file is one clean line. So small files are first parsed as single lines,
    # many at once, and only the files for which that fails are read line by line.
    small = [source for source in sources if source.size <= min(32 * width, limits.LINE)]
    needs_cleaning = set(sources) - set(small)
    whole = (Line(Origin(source, place="line 1"), source.read()) for source in small)
    for lines in _batched(whole):
        for part, values in _parsed_in_parts(lines, width):
            if values is None:
                needs_cleaning.add(part[0].origin.source)
            else:
                ledger.read(len(part))
                yield [line.origin for line in part], values

    cleaned = (
        line for s in sources if s in needs_cleaning for line in _clean_lines(s, width, ledger)
    )
    for lines in _batched(cleaned):
        for part, values in _parsed_in_parts(lines, width):
            if values is None:
                ledger.reject(
                    part[0].origin,
                    _line_fault(part[0].text.decode().split(","), width, part[0].origin),
                )
            else:
                yield [line.origin for line in part], values


def has_line_of(source: Source, width: int) -> bool:
    """Returns whether one of the file's first eight lines has exactly `width` cells."""
    return any(len(split_cells(line)) == width for _, line in itertools.islice(source.lines(), 8))


def parse_lines(lines: Sequence[bytes], width: int) -> np.ndarray | None:
    """Returns float32 [lines, width], or None unless each line is `width` clean numbers."""
    values = np.empty((len(lines), width), np.float32)
    unparsed = list(range(len(lines)))
    if kernels.in_use():
        unparsed = np.flatnonzero(~parse_clean(lines, values)).tolist()
    if unparsed:
        if (exact := _parse_with_arrow([lines[row] for row in unparsed], width)) is None:
            return None
        with np.errstate(over="ignore"):
            values[unparsed] = exact
    return values


def _parse_with_arrow(lines: Sequence[bytes], width: int) -> np.ndarray | None:
    """Returns float64 [lines, width] for clean lines, or None if one is not clean.

    The lines become one Arrow array of byte strings, in which cells and commas alternate and the
    commas are marked as nulls. Arrow then parses the cells where they lie. That is over twice as
    fast as splitting the lines first, and it runs outside the interpreter's lock.
    """
    bare = [memoryview(line)[: length_without_ending(line)] for line in lines]
    data = b",".join([*bare, b""])
    commas = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(","))
    line_ends = np.cumsum([len(line) + 1 for line in bare]) - 1
    if len(commas) != len(bare) * width or (commas[width - 1 :: width] != line_ends).any():
        return None
    offsets = np.zeros(2 * len(commas) + 1, np.int32)
    offsets[1::2] = commas
    offsets[2::2] = commas + 1
    every_other = b"\x55" * (len(commas) // 4 + 1)  # The bits 01010101 mark the commas as nulls.
    buffers = [pa.py_buffer(part) for part in (every_other, offsets, data)]
    try:
        numbers = pa.Array.from_buffers(pa.binary(), 2 * len(commas), buffers).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    values = np.frombuffer(numbers.buffers()[1], np.float64, 2 * len(commas))
    return values[::2].reshape(len(bare), width)


def _parsed_in_parts(
    lines: Sequence[Line], width: int
) -> Iterator[tuple[Sequence[Line], np.ndarray | None]]:
    """Yields runs of lines with their values, and each line that does not parse alone with None.

    A batch that does not parse is halved again and again, until the bad lines stand alone.
    """
    values = parse_lines([line.text for line in lines], width)
    if values is not None or len(lines) == 1:
        yield lines, values
    else:
        yield from _parsed_in_parts(lines[: len(lines) // 2], width)
        yield from _parsed_in_parts(lines[len(lines) // 2 :], width)


def _batched(lines: Iterator[Line]) -> Iterator[list[Line]]:
    """Groups lines into batches of about `BATCH_BYTES` of text."""
    batch: list[Line] = []
    size = 0
    for line in lines:
        batch.append(line)
        size += len(line.text)
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _clean_lines(source: Source, width: int, ledger: Ledger) -> Iterator[Line]:
    """Yields the file's lines of data, rewritten as clean lines, and counts them in the ledger.

    Blank lines, comments, titles and header rows are passed over. A line with the wrong count of
    cells is rejected.
    """
    headers: set[tuple[str, ...]] = set()
    first_title = ""
    num_headers = 0
    has_row_names = False
    count = 0
    for number, text in source.lines():
        origin = Origin(source, count, place=f"line {number}")
        data = text.encode()
        cells = None
        if not count or not _looks_clean(data, width):  # The first row may number the columns.
            cells = [] if is_remark(text) else split_cells(text)
            if not cells:
                continue
            if tuple(cells) in headers or (not count and _is_header(cells, width)):
                first_title = first_title if headers else cells[0]
                headers.add(tuple(cells))
                num_headers += 1
                # pandas and R write each row's name first, under an empty title.
                has_row_names = len(cells) == width + 1 and not cells[0]
                continue
            cells = cells[1:] if has_row_names else cells
            data = ",".join(cells).encode()
        count += 1
        ledger.read()
        if cells is not None and (len(cells) != width or data.count(b",") != width - 1):
            ledger.reject(origin, _line_fault(cells, width, origin))
        else:
            yield Line(origin, data)
    ledger.note("title and header rows passed over", num_headers if count else 0)
    if not count:
        ledger.read()
        found = f"its first row starts with {first_title[:30]!r}" if headers else "it is empty"
        ledger.reject(Origin(source), BadRecord("no samples", f"no row holds numbers; {found}"))


def _looks_clean(line: bytes, width: int) -> bool:
    """Returns whether a line has `width` cells between commas, and only the bytes of numbers."""
    has_other_bytes = bool(line.translate(None, _CLEAN_LINE_BYTES))
    return not has_other_bytes and line.count(b",") == width - 1 and b",," not in line


def split_cells(line: str) -> list[str]:
    """Returns the cells of a line, whichever separator it uses.

    Spaces and quotes around a cell are removed, decimal commas become points, and empty cells at
    the end of the line are dropped. For example, `1,5; 2;` gives `["1.5", "2"]`.
    """
    line = line.translate(_MINUS_SIGNS).replace(",\t", ",").strip(" ")
    if line.count('"') == 2 and line[0] == line[-1] == '"':  # The whole row is quoted.
        line = line[1:-1]
    # A line can have as many decimal commas as separators, so another mark that is frequent
    # enough is taken for the separator before the comma is.
    others = [mark for mark in ";\t|" if 4 * line.count(mark) > line.count(",")]
    separator = max(others, key=line.count, default="," if "," in line else None)
    if separator and '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            cells = line.split(separator)
    else:
        cells = line.split(separator)
    cells = [cell.strip().strip("\"'").strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    # In a line that also has decimal points, a comma could mark thousands, so it is left alone.
    if not any("." in cell for cell in cells):
        cells = [cell.replace(",", ".") for cell in cells]
    return cells


def _is_header(cells: list[str], width: int) -> bool:
    """Returns whether a row holds titles: it has no number, or it only numbers the columns."""
    titles = cells[-width:]
    numbered = len(titles) == width and any(
        all(title == str(number) for number, title in enumerate(titles, first)) for first in (0, 1)
    )
    return numbered or not any(_NUMBER.fullmatch(c) or _NUMBER_LIKE.fullmatch(c) for c in cells)


def _line_fault(cells: list[str], width: int, origin: Origin) -> BadRecord:
    """Returns the reason why a line did not parse, with the column in which it goes wrong."""
    if len(cells) != width:
        place = f"{origin.place}, column {min(len(cells), width) + 1}"
        detail = f"{len(cells):,} instead of {width:,}"
        # A line of a raw log has at least a time and three axes, and is far shorter than a sample.
        if 4 <= len(cells) < width / 10:
            detail += f". If each line is one reading, {SENSOR_LOGS}"
        return BadRecord("wrong count of values", detail, place)
    wrong = (i for i, cell in enumerate(cells) if not _NUMBER.fullmatch(cell))
    column = next(wrong, 0)
    detail = repr(cells[column][:40]) if cells[column] else "the cell is empty"
    return BadRecord("not a number", detail, f"{origin.place}, column {column + 1}")
