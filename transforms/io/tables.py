"""Reads the rows of a table, which may be text, Parquet, an Excel workbook or JSON Lines.

A file's content decides its format, and its name plays no part. A text table may have any usual
separator, quotes, remarks and blank rows.
"""

import csv
import datetime
import functools
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from schemas.errors import JobError, first_few
from schemas.warnings import DataWarning
from transforms.io import text
from transforms.io.sources import Source

SEPARATORS = "\t;|,"
ROW_NUMBERS = re.compile(r"|Unnamed: 0|__index_level_0__")  # pandas gives its index these titles.

_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,19}([.,]\d*)?([eE][+-]?\d{1,2})?")
# A row that starts with a spreadsheet's error, such as #DIV/0! or #N/A, is data gone wrong.
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/?[AV]\b|#+[,;\t|])")
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?')
_JSON_START = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*(\{|$))""")
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_FORMATS = "Save it as CSV, JSON Lines, Parquet or .xlsx."


class TableRow(NamedTuple):
    """One row of a table.

    Attributes:
        number: The number of the line or of the row, counted from 1.
        cells: In a text table these are strings, with the spaces that were typed around them. In
            other formats they are Python values. `as_text` turns either kind into plain text.
        is_remark: Whether the row starts with `#`. It may still be about a file with such a name.
    """

    number: int
    cells: Sequence[Any]
    is_remark: bool = False

    @property
    def texts(self) -> list[str]:
        return [as_text(cell) for cell in self.cells]


class Table:
    """A table in any format.

    Args:
        source: The file.
        encoding: The value of `--encoding`.

    Raises:
        JobError: The file is in none of the formats.
    """

    def __init__(self, source: Source, encoding: str | None = None) -> None:
        self.source = source
        self.format: Literal["text", "json", "parquet", "xlsx"]
        self.lines: list[str] = []
        self.warnings: list[DataWarning] = []
        with source.open() as file:
            data = file.read()
        self._data = b""
        if data.startswith(b"PAR1") and b"\0" in data:
            self.format, self._data = "parquet", data
        elif data.startswith(b"PK\x03\x04"):
            self.format, self._data = "xlsx", data
        elif data.startswith(_OLD_EXCEL):
            raise JobError(f"{source}: this is an old .xls file, or it has a password. {_FORMATS}")
        else:
            self._read_text(data, encoding)
            first = next((line for line in self.lines if line.strip() and not is_remark(line)), "")
            self.format = "json" if _JSON_START.match(first) else "text"

    @property
    def has_own_titles(self) -> bool:
        """Whether the format itself names the columns. `rows` then gives those names first."""
        return self.format in ("json", "parquet")

    def place(self, number: int) -> str:
        """Returns the file and the line or row, for a message."""
        return f"{self.source}: {'line' if self.format in ('text', 'json') else 'row'} {number}"

    def rows(self, separators: str = SEPARATORS, long_cells: bool = True) -> Iterator[TableRow]:
        """Yields the rows that are not blank, including the header and the remarks.

        Args:
            separators: In a text table, the first of these that splits most lines is used.
            long_cells: Whether a quoted cell of a text table may go on over several lines.
        """
        if self.format == "text":
            rows = self._text_rows(self._ranked(separators)[0], long_cells)
        elif self.format == "json":
            rows = self._json_rows()
        else:
            rows = iter(self._binary_rows)
        return (row for row in rows if any(map(as_text, row.cells)))

    def header(
        self, is_header: Callable[[list[str]], bool], separators: str = SEPARATORS
    ) -> tuple[TableRow, Iterator[TableRow]] | None:
        """Returns the first row that `is_header` accepts and the rows below it, or else None.

        A remark counts only if no other row does, because NumPy writes `#` before its header.
        """
        if self.has_own_titles:
            rows = self.rows()
            first = next(rows, None)
            return (first, rows) if first and is_header(first.texts) else None
        for in_remarks in (False, True):
            for separator in self._ranked(separators) if self.format == "text" else ",":
                rows = self.rows(separator)
                for row in rows:
                    if row.is_remark == in_remarks and is_header(row.texts):
                        return row, rows
        return None

    def column(self, header: TableRow, title: str, loosely: bool = True) -> int:
        """Returns the position of the column that has a title. See `columns_titled`.

        Raises:
            JobError: There is no such column, or there are several.
        """
        titles = header.texts
        if self.has_own_titles and titles.count(title) == 1:
            return titles.index(title)
        found = columns_titled(titles, title, loosely)
        if len(found) != 1:
            raise JobError(
                f"{self.place(header.number) if header.number else self.source}: there is not one "
                f"column {title!r} among {first_few(titles, limit=20)}. Check the titles."
            )
        return found[0]

    def _read_text(self, data: bytes, encoding: str | None) -> None:
        name = str(self.source)
        if encoding:
            data = text.recoded(data, name, encoding)
        if _is_binary(text.decode_text(data[:4096], name)):
            raise JobError(f"{name}: this is a binary file, and not a table. {_FORMATS}")
        self.lines = [line for _, line in text.read_lines(io.BytesIO(data), name)]
        if line := text.first_line_not_unicode(data):
            message = (
                f"{name} is not Unicode, so it was read as Windows-1252. Line {line} then says "
                f"{self.lines[line - 1][:60]!r}. Name the file's encoding with --encoding, such "
                "as --encoding cp1251, or --encoding cp1252 if that line is right."
            )
            self.warnings.append(DataWarning("encoding", message))

    @functools.cached_property
    def _data_lines(self) -> list[str]:
        return [line for line in self.lines if line.strip() and not is_remark(line)]

    def _ranked(self, separators: str) -> list[str]:
        """Returns the separators in the order of how many of the opening lines each one splits."""
        lines = [re.sub(r'"[^"]*"', "", line) for line in (self._data_lines or self.lines)[:200]]
        return sorted(separators, key=lambda mark: -sum(mark in line for line in lines))

    def _text_rows(self, separator: str, long_cells: bool) -> Iterator[TableRow]:
        is_unquoted = long_cells and self._is_unquoted(separator)
        # A table between bars that quotes no first cell has only quotes that belong to its text.
        keeps_quotes = separator == "|" and not any(line[:1] == '"' for line in self.lines)
        keeps_quotes |= separator == "\t" and self.has_tabs_and_plain_quotes
        numbered = enumerate(self.lines, start=1)
        for number, line in numbered:
            if _EXCEL_SEPARATOR.fullmatch(line.strip()):
                continue
            if is_unquoted or (separator != " " and '"' not in line):
                cells = line.split(separator)
                if is_unquoted and not keeps_quotes:
                    cells = [unquoted(cell) for cell in cells]
            else:
                goes_on = long_cells and not is_remark(line)
                lines = _continued(line, numbered if goes_on else ())
                try:
                    cells = next(csv.reader(lines, delimiter=separator, skipinitialspace=True))
                except csv.Error as error:
                    raise JobError(f"{self.place(number)}: {error}") from None
                if separator == "\t" and any("\n" in c.strip() and "\t" in c for c in cells):
                    raise JobError(f"{self.place(number)}: a quote has taken in several rows.")
            yield TableRow(number, cells, is_remark(separator.join(cells)))

    @functools.cached_property
    def has_tabs_and_plain_quotes(self) -> bool:
        """Whether the cells lie between tabs, and an unclosed quote shows that quotes are text."""
        if self.format != "text" or any(line[:1] == '"' for line in self._data_lines):
            return False
        cells = (cell for line in self._data_lines if "\t" in line for cell in line.split("\t"))
        return any(map(has_open_quote, cells)) and self._is_unquoted("\t")

    def _is_unquoted(self, separator: str) -> bool:
        """Returns whether each line is a row, whatever its quotes.

        That is so if all lines have equally many separators, and the quotes do not pair up as in
        CSV. Tables between tabs are written without quoting so often that the first is enough.
        """
        lines = self._data_lines
        if separator == " " or len({line.count(separator) for line in lines}) != 1:
            return False
        if separator == "\t":
            return True
        padding = re.compile(rf'"\s+(?={re.escape(separator)}|$)')
        trimmed = (padding.sub('"', line) for line in lines)
        reader = csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            num_rows = sum(1 for _ in reader)
        except csv.Error:
            return True
        return separator == "|" and num_rows < len(lines)

    def json_objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields the number and the object of each line of a table in JSON Lines."""
        for number, line in enumerate(self.lines, start=1):
            if not line.strip() or is_remark(line):
                continue
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError):
                entry = None
            if not isinstance(entry, dict):
                raise JobError(
                    f"{self.place(number)}: not a JSON object on one line. pandas writes JSON "
                    'Lines with to_json(orient="records", lines=True).'
                )
            yield number, entry

    def _json_rows(self) -> Iterator[TableRow]:
        objects = list(self.json_objects())
        keys = list(dict.fromkeys(key for _, entry in objects for key in entry))
        yield TableRow(0, keys)
        for number, entry in objects:
            yield TableRow(number, [entry.get(key) for key in keys])

    @functools.cached_property
    def _binary_rows(self) -> list[TableRow]:
        read = self._parquet_rows if self.format == "parquet" else self._workbook_rows
        try:
            return read()
        except (JobError, ImportError, MemoryError):
            raise
        except Exception as error:  # For a damaged file, the libraries raise errors of many kinds.
            kind = "Parquet file" if self.format == "parquet" else ".xlsx workbook"
            raise JobError(
                f"{self.source}: the file is damaged, or it is no {kind} "
                f"({type(error).__name__}). {_FORMATS}"
            ) from None

    def _parquet_rows(self) -> list[TableRow]:
        import pyarrow.parquet

        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(self._data)).read()
        rows = zip(*(column.to_pylist() for column in table.columns))
        return [TableRow(n, cells) for n, cells in enumerate([table.column_names, *rows])]

    def _workbook_rows(self) -> list[TableRow]:
        import openpyxl

        book = openpyxl.load_workbook(io.BytesIO(self._data), read_only=True, data_only=True)
        sheets = {}
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # Some programs store a wrong size, which would hide rows.
            rows = [[_excel_value(cell) for cell in row] for row in sheet.iter_rows()]
            if any(as_text(cell) for row in rows for cell in row):
                sheets[sheet.title] = rows
        if len(sheets) > 1:
            raise JobError(
                f"{self.source}: several sheets have cells: {first_few(sheets)}. Hide the sheets "
                "that are not the table, or save each table as a file of its own."
            )
        rows = next(iter(sheets.values()), [])
        width = max(map(len, rows), default=0)
        padded = (row + [None] * (width - len(row)) for row in rows)
        return [TableRow(n, row, is_remark(as_text(row[0]))) for n, row in enumerate(padded, 1)]


def read_rows(source: Source, separators: str = SEPARATORS) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the trimmed cells of each row that is neither blank nor a remark."""
    rows = Table(source).rows(separators, long_cells=False)
    return ((row.number, row.texts) for row in rows if not row.is_remark)


def columns_titled(titles: Sequence[str], title: str, loosely: bool = True) -> list[int]:
    """Returns the positions of the columns that have a title.

    Letter case plays no part, and `File Name` is `file_name`. If no column has the title in that
    sense and `loosely` is true, punctuation is ignored too, so that `filename` is `file_name`.
    """
    forms = (_plain_title, _bare_title) if loosely else (_plain_title,)
    for form in forms:
        wanted = form(title)
        if wanted and (found := [at for at, own in enumerate(titles) if form(own) == wanted]):
            return found
    return []


def first_titled(titles: Sequence[str], choices: Iterable[str]) -> str | None:
    """Returns the first of `choices` that is the title of a column, or None."""
    return next((choice for choice in choices if columns_titled(titles, choice)), None)


def as_text(cell: Any) -> str:
    """Returns a cell as trimmed text. A missing value is empty, and the float 10.0 is `10`."""
    if isinstance(cell, str):
        return cell.strip()
    if cell is None:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace").strip()
    if isinstance(cell, float | Decimal):
        if math.isnan(cell):
            return ""
        return str(int(cell)) if math.isfinite(cell) and cell == int(cell) else str(cell)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())  # Excel stores a date as its midnight.
    if isinstance(cell, int | list | Mapping):
        return json.dumps(cell, ensure_ascii=False, default=as_text)
    return str(cell)


def has_open_quote(cell: str) -> bool:
    """Returns whether a cell that should be a short name has a quote that was never closed."""
    return "\n" in cell or (cell.startswith('"') and cell.count('"') == 1)


def is_remark(line: str) -> bool:
    """Returns whether a line is a comment, or the line with which Excel announces the separator."""
    return bool(_COMMENT.match(line) or _EXCEL_SEPARATOR.fullmatch(line.strip()))


def whole_number(cell: str) -> int | None:
    """Returns 10 for `10`, `10.0`, `10,0` and `1e1`, and None for what is no whole number."""
    cell = cell.strip().strip("\"'").strip()
    if not _WHOLE_NUMBER.fullmatch(cell):
        return None
    value = Decimal(cell.replace(",", "."))
    return int(value) if value == int(value) and abs(value) < 2**63 else None


def _plain_title(title: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", title).casefold())


def _bare_title(title: str) -> str:
    # Separators stay, so that a header which was split at the wrong one is not accepted.
    return re.sub(r"[^\w,;|]|_", "", _plain_title(title))


def _continued(line: str, later: Iterable[tuple[int, str]]) -> Iterator[str]:
    """Yields a line, and then as many later lines as the CSV reader asks for to end a quote."""
    yield f"{line}\n"
    for _, next_line in later:
        yield f"{next_line}\n"


def unquoted(cell: str) -> str:
    found = re.fullmatch(r'\s*"((?:[^"]|"")*)"\s*', cell)
    return found[1].replace('""', '"') if found else cell


def _is_binary(start: str) -> bool:
    """Returns whether the decoded start of a file has more than a few characters that no text has.

    The controls from 0x80 up do not count, because text in a wrong encoding is full of them.
    """
    start = start.rstrip("\0")
    count = sum(
        (char < " " and not char.isspace()) or unicodedata.category(char) in ("Co", "Cn")
        for char in start
    )
    return count > max(1, len(start) // 50)


def _excel_value(cell: Any) -> Any:
    """Returns a cell's value, or None for an error. The number 11 shown as `011` is that text."""
    if cell.data_type == "e":
        return None
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value
