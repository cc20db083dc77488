"""Parses the text files of an MTLCC folder: `dataset.ini`, classes, geotransforms and tile ids.

People edit these files by hand and in spreadsheets, so the parsers accept header rows, empty
columns and several separators.
"""

import configparser
import math
import re
from collections.abc import Iterator, Mapping

from schemas.errors import JobError, first_few
from schemas.sentinel2 import TileShape
from transforms.io.sources import Source
from transforms.io.tables import read_rows, whole_number

# This matches the title of a column of ids, such as "class_id" or "Tile Nr".
_ID_TITLE = re.compile(r"\D*(id|class|klasse|code|tile|index|label|value|number|nr)\D*", re.I)
_MAX_CLASSES = 1 << 15  # Labels are stored as int16.


def read_sections(source: Source) -> dict[str, dict[str, str]]:
    """Reads `dataset.ini`, and returns the keys and values of each section by its name."""
    lines = [line.strip() for _, line in source.lines()]
    first = next((i for i, line in enumerate(lines) if line.startswith("[")), len(lines))
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    try:
        # Any title above the first section becomes empty lines, which keeps the line numbers right.
        parser.read_string("\n" * first + "\n".join(lines[first:]), source.path)
    except configparser.Error as error:
        raise JobError(f"{source}: {' '.join(error.message.split())}") from None
    if not parser.sections():
        raise JobError(f"{source}: the file has no section, such as [2016].")
    return {
        name.strip(): {key: value.strip("\"'") for key, value in parser[name].items()}
        for name in parser.sections()
    }


def section_layout(source: Source, name: str, section: Mapping[str, str]) -> tuple[str, TileShape]:
    """Returns the `datadir` of one section of `dataset.ini`, and the shape of its tiles.

    Args:
        source: The file `dataset.ini`, for error messages.
        name: The name of the section, for error messages.
        section: The keys and values of the section.
    """
    numbers = {}
    for key in ("datadir", "pix10", "nobs", "nbands10", "nbands20", "nbands60"):
        if key not in section:
            known = first_few(section, limit=20)
            raise JobError(f"{source}: [{name}] has no key {key}. Its keys: {known}")
        numbers[key] = whole_number(section[key]) or 0
        if key != "datadir" and numbers[key] < 1:
            raise JobError(
                f"{source}: [{name}] {key} is {section[key]!r}, but must be a whole number of 1 "
                "or more."
            )
    bands = [numbers[f"nbands{meters}"] for meters in (10, 20, 60)]
    try:
        shape = TileShape(numbers["nobs"], numbers["pix10"], bands)
    except ValueError as error:
        raise JobError(f"{source}: [{name}] pix10: {error}.") from None
    return section["datadir"].replace("\\", "/"), shape


def read_classes(source: Source) -> dict[int, str]:
    """Reads lines of the form `id|name`, and returns the names by id in the file's order.

    A file without any `|` may use another separator. A line with only one cell is skipped.
    """
    table = read_rows(source, "|") if "|" in source.text() else read_rows(source)
    rows = ((line, _trim_empty_cells(cells)) for line, cells in table if len(cells) > 1)
    classes: dict[int, str] = {}
    for line, number, cells in _rows_with_ids(source, rows, "a class id"):
        if number in classes:
            raise JobError(f"{source}: line {line}: the class id {number} is listed twice.")
        classes[number] = "|".join(cells)
    if not 0 < len(classes) < _MAX_CLASSES:
        raise JobError(
            f"{source}: {len(classes)} lines have the form id|name, but there must be from 1 "
            "to 32,767 such lines."
        )
    return classes


def read_tile_ids(source: Source) -> list[int]:
    """Reads a file with one tile id on each line, and returns the ids in order without repeats."""
    ids: dict[int, None] = {}
    # A comma does not separate cells here, because `10,0` is the number 10 with a decimal comma.
    rows = (
        (n, _trim_empty_cells([c.strip(",") for c in cells]))
        for n, cells in read_rows(source, "\t;")
    )
    for line, number, rest in _rows_with_ids(source, rows, "a tile id"):
        if rest:
            raise JobError(f"{source}: line {line}: a line must hold one tile id and no more.")
        ids[number] = None
    return list(ids)


def read_geotransforms(source: Source) -> dict[int, tuple[list[float], int]]:
    """Reads `geotransforms.csv`, and returns each tile's geotransform and EPSG code by its id.

    A geotransform has six terms, in GDAL's order.
    """
    table: dict[int, tuple[list[float], int]] = {}
    rows = ((line, _trim_empty_cells(cells)) for line, cells in read_rows(source, "\t;|, "))
    for line, tile, cells in _rows_with_ids(source, rows, "a tile id"):
        if len(cells) != 7:
            raise JobError(
                f"{source}: line {line}: {len(cells) + 1} values instead of 8: "
                "tile id, xmin, xres, 0, ymax, 0, -yres, srid."
            )
        decimal_comma = not any("." in cell for cell in cells)
        terms = [_parse_float(cell, decimal_comma) for cell in cells[:6]]
        srid = whole_number(cells[6].upper().removeprefix("EPSG:"))
        if srid is None or not all(map(math.isfinite, terms)):
            at = next((i for i, term in enumerate(terms) if not math.isfinite(term)), 6)
            raise JobError(
                f"{source}: line {line}, column {at + 2}: {cells[at]!r} is not a number."
            )
        if table.setdefault(tile, (terms, srid)) != (terms, srid):
            raise JobError(f"{source}: line {line}: the tile {tile} has two geotransforms.")
    return table


def _parse_float(cell: str, decimal_comma: bool) -> float:
    """Returns the number in a cell, which may have a typographic minus, or NaN if there is none."""
    cell = cell.replace("\u2212", "-")
    try:
        return float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return math.nan


def _trim_empty_cells(cells: list[str]) -> list[str]:
    """Returns a row without the empty columns that spreadsheets leave on either side."""
    filled = [index for index, cell in enumerate(cells) if cell]
    if not filled:
        return []
    # An empty cell before the only filled cell is a missing id. It stays, so that it is reported.
    start = filled[0] if len(filled) > 1 else 0
    return cells[start : filled[-1] + 1]


def _rows_with_ids(
    source: Source, rows: Iterator[tuple[int, list[str]]], what: str
) -> Iterator[tuple[int, int, list[str]]]:
    """Yields the line number, the leading id and the other cells of each row that is no header.

    Args:
        source: The file, for error messages.
        rows: The line number and the cells of each row.
        what: What an error message calls the id, such as "a tile id".
    """
    headers: list[list[str]] = []
    started = False
    for line, cells in rows:
        if not cells or cells in headers:
            continue
        number = whole_number(cells[0])
        if number is not None:
            started = True
            yield line, number, cells[1:]
        elif started or not _is_header(cells):
            raise JobError(f"{source}: line {line}: {cells[0][:40]!r} is not {what}.")
        else:
            headers.append(cells)


def _is_header(cells: list[str]) -> bool:
    """Returns whether a row at the top of a file is a title or a row of column titles.

    The test is strict. If a first row with a damaged id passed for a header, every later class
    would get the wrong label.
    """
    is_title = len(cells) == 1 and len(re.findall(r"[^\W\d]{2,}", cells[0])) > 1
    return is_title or bool(_ID_TITLE.fullmatch(cells[0]))
