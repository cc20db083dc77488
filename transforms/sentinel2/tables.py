"""Parses the text files of an MTLCC folder: `dataset.ini`, classes, geotransforms and tile ids.

People edit these files by hand and in spreadsheets, so the parsers accept header rows, empty
columns and several separators.
"""

import configparser
import math
import re
from collections.abc import Callable, Iterator, Mapping

from schemas.errors import JobError, first_few
from schemas.sentinel2 import TileShape
from transforms.io.sources import Source
from transforms.io.tables import (
    ROW_NUMBERS,
    SEPARATORS,
    Table,
    TableRow,
    first_titled,
    is_remark,
    read_rows,
    whole_number,
)

# This matches the title of a column of ids, such as "class_id" or "Tile Nr".
_ID_TITLE = re.compile(r"\D*(id|class|klasse|code|tile|index|label|value|number|nr)\D*", re.I)
# These are the usual titles in a table of classes. An earlier one wins over a later one.
_ID_TITLES = ("id", "class_id", "label_id", "code", "class_code", "value")
_NAME_TITLES = ("name", "class_name", "label_name", "display_name", "label", "class", "description")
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


def read_classes(table: Table) -> dict[int, str]:
    """Reads a table of class ids and names, and returns the names by id in the table's order.

    A header's titles say which columns those are. Without a header, each line has the form
    `id|name`. A file without any `|` may use another separator. A line with one cell is skipped.
    """
    has_bars = any("|" in line and not is_remark(line) for line in table.lines)
    rows = table.rows("|" if has_bars else SEPARATORS, long_cells=False)
    pairs = _ids_and_names(table, [row for row in rows if len(row.cells) > 1])
    classes: dict[int, str] = {}
    for line, number, cells in _rows_with_ids(table.place, pairs, "a class id"):
        if number in classes:
            raise JobError(f"{table.place(line)}: the class id {number} is listed twice.")
        classes[number] = "|".join(cells)
    if not 0 < len(classes) < _MAX_CLASSES:
        raise JobError(
            f"{table.source}: {len(classes)} lines have the form id|name, but there must be from 1 "
            "to 32,767 such lines."
        )
    if len(classes) > 1 and not any(classes.values()):
        raise JobError(f"{table.source}: no class has a name. Check the column of the names.")
    if not has_bars and all(re.match(r"\d+\|", name) for name in classes.values()):
        raise JobError(
            f"{table.source}: each row starts with two numbers, so either may be the class id. "
            "Give every column a title, and call two of them id and name."
        )
    return classes


def _ids_and_names(table: Table, rows: list[TableRow]) -> Iterator[tuple[int, list[str]]]:
    """Yields the number of each row of classes, and its cells from the id to the name."""
    header, columns = None, None
    for row in rows:
        if not row.is_remark and any(whole_number(cell) is not None for cell in row.texts):
            break
        # A remark is a header only if it has a title for each column.
        is_eligible = not row.is_remark or (not header and len(row.cells) == len(rows[-1].cells))
        if is_eligible and (found := _class_columns(table, row)):
            header, columns = row, found
    if not header or not columns:
        yield from ((r.number, _trim_empty_cells(r.texts)) for r in rows if not r.is_remark)
        return
    id_at, name_at = columns
    titles = header.texts
    for row in rows:
        if row.number <= header.number or row.is_remark or row.texts == titles:
            continue
        cells = row.texts + [""] * len(titles)
        # A name in the last column may hold the separator.
        name = _trim_empty_cells(cells[name_at:]) if name_at == len(titles) - 1 else []
        if not name and any(cells[len(titles) :]):
            raise JobError(
                f"{table.place(row.number)}: {len(row.cells)} cells under {len(titles)} titles. "
                "Put quotes around a name that holds the separator."
            )
        yield row.number, [cells[id_at], *(name or [cells[name_at]])]


def _class_columns(table: Table, row: TableRow) -> tuple[int, int] | None:
    """Returns the positions of the ids and of the names, or None if the row is no header."""
    titles = row.texts
    titled = [at for at, title in enumerate(titles) if not ROW_NUMBERS.fullmatch(title)]
    id_title, name_title = first_titled(titles, _ID_TITLES), first_titled(titles, _NAME_TITLES)
    name_at = table.column(row, name_title) if name_title else None
    others = [at for at in titled if at != name_at]
    if id_title:
        id_at = table.column(row, id_title)
    elif row.is_remark:
        return None
    elif likely := [at for at in others if _ID_TITLE.fullmatch(titles[at])]:
        id_at = likely[0]
    elif name_at is not None and others and _ID_TITLE.fullmatch(titles[name_at]):
        id_at, name_at = name_at, None  # In "label, Bezeichnung", the label is the id.
    elif name_at == 1 and not others:
        id_at = 0  # pandas has written the ids as its index.
    else:
        return None
    if name_at is None:
        name_at = next((at for at in titled if at > id_at), titled[0])
    return (id_at, name_at) if id_at != name_at else None


def read_tile_ids(source: Source) -> list[int]:
    """Reads a file with one tile id on each line, and returns the ids in order without repeats."""
    ids: dict[int, None] = {}
    # A comma does not separate cells here, because `10,0` is the number 10 with a decimal comma.
    rows = (
        (n, _trim_empty_cells([c.strip(",") for c in cells]))
        for n, cells in read_rows(source, "\t;")
    )
    for line, number, rest in _rows_with_ids(lambda n: f"{source}: line {n}", rows, "a tile id"):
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
    for line, tile, cells in _rows_with_ids(lambda n: f"{source}: line {n}", rows, "a tile id"):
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
    place: Callable[[int], str], rows: Iterator[tuple[int, list[str]]], what: str
) -> Iterator[tuple[int, int, list[str]]]:
    """Yields the line number, the leading id and the other cells of each row that is no header.

    Args:
        place: Returns the file and the line for an error message, given the line's number.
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
            raise JobError(f"{place(line)}: {cells[0][:40]!r} is not {what}.")
        else:
            headers.append(cells)


def _is_header(cells: list[str]) -> bool:
    """Returns whether a row at the top of a file is a title or a row of column titles.

    The test is strict. If a first row with a damaged id passed for a header, every later class
    would get the wrong label.
    """
    is_title = len(cells) == 1 and len(re.findall(r"[^\W\d]{2,}", cells[0])) > 1
    return is_title or bool(_ID_TITLE.fullmatch(cells[0]))
