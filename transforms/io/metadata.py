"""Reads `--metadata` and `--split-list` into rows about input files."""

import ast
import dataclasses
import itertools
import json
import math
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from schemas import splits
from schemas.errors import JobError, first_few
from schemas.file_tables import FileTables, Row, normalized, without_extension
from schemas.warnings import DataWarning
from transforms.io.sources import Source
from transforms.io.tables import (
    ROW_NUMBERS,
    SEPARATORS,
    Table,
    TableRow,
    as_text,
    columns_titled,
    first_titled,
    has_open_quote,
    is_remark,
    unquoted,
    whole_number,
)

_KNOWN = ("label", "split", "group")
_SEPARATORS = f"{SEPARATORS} "
_COLUMN_NUMBER = re.compile(r"\d+-?")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/?A")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_BARE_VALUE = r"-?\d+\.?\d*|None|nan|NaN|null|<NA>"
# This matches an item of a list as Python or NumPy prints it: 'dog', 7 or np.str_('dog').
_ITEM = re.compile(rf"(?:np\.\w+\()?[ub]?({_QUOTED}|{_BARE_VALUE})\)?(?:\s*[,;]\s*|\s+|$)")


@dataclasses.dataclass(frozen=True)
class GivenTables:
    """One value of `--metadata` or `--split-list`.

    Attributes:
        path: The path or the glob that was given.
        split: The split that was given before the path, if any.
        sources: The files that the path leads to.
        is_list: Whether the option is `--split-list`.
    """

    path: str
    split: str | None
    sources: Sequence[Source]
    is_list: bool


class _Entry(NamedTuple):
    """The wanted cells of one row by their names, before they are checked."""

    number: int
    cells: dict[str, Any]
    is_remark: bool = False


def parse_columns(texts: Sequence[str]) -> dict[str, str]:
    """Returns each name's column, from values of `--columns` such as `label=category`."""
    columns = {}
    for text in texts:
        name, _, column = (part.strip() for part in text.partition("="))
        is_column = column and not re.fullmatch("0+-?", column)
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or not is_column or name in columns:
            raise ValueError(f"{text!r} is not NAME=COLUMN with a new name, such as label=category")
        columns[name] = column
    with_file = ({"file": "file_name"} | columns).values()
    numbers = [column for column in with_file if _COLUMN_NUMBER.fullmatch(column)]
    if 0 < len(numbers) < len(with_file):
        raise ValueError("give titles, or else numbers from 1 for all columns, `file` too")
    for rest in (column for column in numbers if column.endswith("-")):
        if sum(int(column.rstrip("-")) >= int(rest[:-1]) for column in numbers) > 1:
            raise ValueError(f"{rest} takes the rest of the line, so it must be the last column")
    return columns


def read_tables(
    given: Sequence[GivenTables],
    columns: Mapping[str, str],
    inputs: Sequence[Source],
    encoding: str | None = None,
    has_label_lists: bool = False,
) -> tuple[FileTables, list[DataWarning]]:
    """Reads the tables and lists, and matches their rows with the loose input files.

    Args:
        given: The values of `--metadata` and `--split-list`.
        columns: The result of `parse_columns`.
        inputs: The input files and archives.
        encoding: The value of `--encoding`.
        has_label_lists: Whether a cell of `labels` becomes the JSON text of a list of names.

    Returns:
        The rows, with every one of `given` in `must_match`, and the warnings about encodings.
    """
    files = [source for source in inputs if not source.is_archive]
    has_archives = len(files) < len(inputs)
    paths = _InputPaths(files)
    rows: list[Row] = []
    warnings: list[DataWarning] = []
    must_match = []
    for option in given:
        start = len(rows)
        for source in option.sources:
            table = Table(source, encoding)
            warnings += table.warnings
            own = _rows_of_table(table, option, columns, has_label_lists)
            paths.bind(own, posixpath.dirname(source.path))
            rows += [r for r in own if not r.is_remark or has_archives or paths.has_name(r.file)]
        must_match.append((option.path, start, len(rows)))
    names = dict.fromkeys(name for row in rows if not row.is_listed for name in row.values)
    has_metadata = any(not option.is_list for option in given)
    tables = FileTables(rows, list(names), has_metadata, must_match)
    tables.match_files([(source.path, source.name) for source in files], has_archives)
    return tables, warnings


def as_meant(cell: str) -> str:
    """Returns a label or a group in its plain form.

    A spreadsheet or pandas may have written the fold 10 as `10.0` or as `1.0E+01`. The code `011`
    stays as it is.
    """
    if (
        re.fullmatch(r"-?\d+([.,]0+|([.,]\d+)?[eE]\+\d+)", cell)
        and (number := whole_number(cell)) is not None
    ):
        return str(number)
    return unicodedata.normalize("NFKC" if cell.isdecimal() else "NFC", cell)


class _InputPaths:
    """The paths of the loose input files, for looking up what a row names."""

    def __init__(self, files: Sequence[Source]) -> None:
        self._paths = {normalized(file.path) for file in files}
        self._by_stem: dict[str, str | None] = {}
        for path in self._paths:
            stem = without_extension(path)
            self._by_stem[stem] = None if stem in self._by_stem else path
        self._names = {posixpath.basename(path) for path in (*self._paths, *self._by_stem)}

    def has_name(self, file: str) -> bool:
        """Returns whether an input file has the name with which the path `file` ends."""
        return posixpath.basename(file) in self._names

    def bind(self, rows: Sequence[Row], folder: str) -> None:
        """Sets `path` and `within` for the rows of one table, which lies in `folder`."""
        for row in rows:
            name, typed_name = map(posixpath.basename, (row.file, row.untrimmed))
            if name != typed_name and typed_name in self._names:
                row.file, row.untrimmed = row.untrimmed, ""
            beside = normalized(posixpath.join(folder, row.file))
            row.path = beside if beside in self._paths else self._by_stem.get(beside)
        within = f"{normalized(folder)}/"
        if any(row.path and row.path.startswith(within) for row in rows):
            for row in rows:
                row.within = within


def _rows_of_table(
    table: Table, option: GivenTables, columns: Mapping[str, str], has_label_lists: bool
) -> list[Row]:
    found = _list_entries(table, columns) if option.is_list else _table_entries(table, columns)
    # A remark is kept only if the `#` may be the start of a file's name.
    entries = [e for e in found if not e.is_remark or as_text(e.cells["file"]).startswith("#")]
    if not entries:
        fault = "the list names no files" if option.is_list else "the table has no rows"
        raise JobError(f"{table.source}: {fault}.")
    certain = [entry for entry in entries if not entry.is_remark] or entries
    separator = label_separator(as_text(entry.cells.get("labels")) for entry in certain)
    rows = []
    for entry in entries:
        try:
            row = _row(table, entry, option)
            if table.has_tabs_and_plain_quotes:  # release 0.2.0 took the quotes off such cells
                trimmed = {name: unquoted(value) for name, value in row.values.items()}
                row.recorded = {n: v for n, v in trimmed.items() if v != row.values[n]}
            if has_label_lists and "labels" in entry.cells:
                names = label_names(entry.cells["labels"], separator)
                row.values["labels"] = json.dumps(names, ensure_ascii=False)
        except ValueError as error:
            if entry.is_remark:
                continue
            raise JobError(f"{table.place(entry.number)}: {error}") from None
        rows.append(row)
    return rows


def _row(table: Table, entry: _Entry, option: GivenTables) -> Row:
    """Returns the row for an entry, or raises `ValueError` with the cause."""
    cells = entry.cells
    values = {name: as_text(cell) for name, cell in cells.items()}
    for name in (name for name in ("file", *_KNOWN) if name in cells):
        if isinstance(cells[name], dict) or (isinstance(cells[name], list) and name != "label"):
            raise ValueError(f"the {name} is not a single value.")
        if table.format == "text" and has_open_quote(values[name]):
            raise ValueError(f"a quote is not closed in the {name}.")
        if name != "file":
            values[name] = _checked_name(values[name], name)
    file = values.pop("file")
    if not file:
        raise ValueError("it names no file.")
    if option.split:
        values["split"] = as_meant(option.split)
    if values.get("split"):
        values["split"] = splits.as_given(values["split"])
    row = Row(normalized(file), values, table.place(entry.number), option.is_list)
    row.is_remark = entry.is_remark
    if isinstance(cells["file"], str) and cells["file"] != file:
        row.untrimmed = normalized(cells["file"])
    if table.format == "json":
        # A further field keeps a number as JSON spells it, because data sets have stored it so.
        for name in values.keys() - {*_KNOWN, "labels"}:
            if isinstance(cells[name], float) and math.isnan(cells[name]):
                row.recorded = (row.recorded or {}) | {name: "NaN"}
            elif isinstance(cells[name], float):
                values[name] = json.dumps(cells[name])
    return row


def _checked_name(text: str, what: str) -> str:
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"the {what} is a spreadsheet's error, {text}.")
    return as_meant(text)


# Finding the cells of each row


def _list_entries(table: Table, columns: Mapping[str, str]) -> Iterator[_Entry]:
    """Yields the files of a split list, which has one on each line or has a column of files."""
    choices = [columns.get("file", "file_name"), "file_name", "file", "path"]
    opening = itertools.islice(table.rows(long_cells=False), 1 if table.has_own_titles else 10)
    if title := next(filter(None, (_title_of_files(row, choices) for row in opening)), None):
        yield from _table_entries(table, {"file": title}, optional=())
    elif table.format == "text":
        for number, line in enumerate(table.lines, start=1):
            cell = line.strip("\t,;|")
            trimmed = cell.strip(" \t\xa0,;|")
            if quoted := re.fullmatch(r"""(["'])(.*)\1""", trimmed):
                cell = quoted[2]
            elif trimmed != cell.strip():
                cell = trimmed
            if cell.strip():
                yield _Entry(number, {"file": cell}, is_remark(line))
    else:
        rows = table.rows()
        titles = next(rows, TableRow(0, [])).texts if table.has_own_titles else []
        ignored = {at for at, own in enumerate(titles) if ROW_NUMBERS.fullmatch(own)}
        for row in rows:
            cells = [c for at, c in enumerate(row.cells) if at not in ignored and as_text(c)]
            if len(cells) > 1 and not row.is_remark:
                raise JobError(
                    f"{table.place(row.number)}: the list has several columns. Give the column of "
                    "the files the title file_name."
                )
            if cells:
                yield _Entry(row.number, {"file": cells[0]}, row.is_remark)


def _title_of_files(row: TableRow, choices: Sequence[str]) -> str | None:
    titles = (title for title in choices if not _COLUMN_NUMBER.fullmatch(title))
    return None if row.is_remark else first_titled(row.texts, titles)


def _table_entries(
    table: Table, columns: Mapping[str, str], optional: Sequence[str] = _KNOWN
) -> Iterator[_Entry]:
    """Yields the cells of `columns`, and of the columns that have one of the titles `optional`."""
    if table.format == "json":
        # Each line has its own keys.
        places_by_keys: dict[tuple[str, ...], dict[str, int]] = {}
        for number, entry in table.json_objects():
            keys, cells = tuple(entry), list(entry.values())
            if keys not in places_by_keys:
                places_by_keys[keys] = _places(table, TableRow(number, keys), columns, optional)
            yield _Entry(number, {name: cells[at] for name, at in places_by_keys[keys].items()})
    elif _COLUMN_NUMBER.fullmatch(columns.get("file", "")):
        places = {name: int(column.rstrip("-")) - 1 for name, column in columns.items()}
        if any(column.endswith("-") for column in columns.values()):
            rows = _rows_between_spaces(table, max(places.values()))
        else:
            rows = itertools.islice(table.rows(_SEPARATORS), table.has_own_titles, None)
        yield from _entries(table, rows, places, [])
    else:
        title = columns.get("file", "file_name")
        found = table.header(lambda titles: bool(columns_titled(titles, title)), _SEPARATORS)
        if not found:
            first = next((row.texts for row in table.rows(_SEPARATORS) if not row.is_remark), [])
            raise JobError(
                f"{table.source}: no row has the title {title!r}; the first is "
                f"{first_few(first, limit=12)}. Name the column with --columns file=TITLE, or "
                "number the columns if there is no header."
            )
        header, rows = found
        yield from _entries(table, rows, _places(table, header, columns, optional), header.texts)


def _places(
    table: Table, header: TableRow, columns: Mapping[str, str], optional: Sequence[str]
) -> dict[str, int]:
    """Returns the position of each wanted column in the header."""
    wanted = {"file": "file_name"} | dict(columns)
    named = {name: table.column(header, title) for name, title in wanted.items()}
    found = {
        name: table.column(header, name)
        for name in optional
        if name not in named and columns_titled(header.texts, name, loosely=False)
    }
    places = {name: at for name, at in found.items() if at not in named.values()} | named
    return {name: places[name] for name in (*_KNOWN, *named) if name in places}


def _rows_between_spaces(table: Table, last: int) -> Iterator[TableRow]:
    """Yields rows whose cell at the position `last` is the rest of the line, as it was typed."""
    if table.format != "text":
        raise JobError(f"{table.source}: only a text table has a rest of the line. See --columns.")
    for number, line in enumerate(table.lines, start=1):
        if cells := line.split(maxsplit=last):
            yield TableRow(number, [*cells, ""] if len(cells) == last else cells, is_remark(line))


def _entries(
    table: Table, rows: Iterable[TableRow], places: Mapping[str, int], header: list[str]
) -> Iterator[_Entry]:
    """Yields the cells at `places`, after checking that each row is as wide as the table."""
    width = len(header)
    for row in rows:
        cells = row.cells
        if header and as_text(cells[0]) == header[0] and row.texts == header:
            continue  # Files that were joined repeat the header.
        if row.is_remark:
            if len(cells) <= max(places.values()) or (width and len(cells) != width):
                continue
        elif table.format == "text" or len(cells) <= max(places.values()):
            width = width or max(len(cells) - (not as_text(cells[-1])), max(places.values()) + 1)
            least = width - (bool(header) and not header[-1])
            # A cell that is too many or is missing may have moved the others.
            if len(cells) < least or any(map(as_text, cells[width:])):
                raise JobError(
                    f"{table.place(row.number)}: {len(cells)} cells instead of {width}. Put quotes "
                    "around a cell that holds the separator."
                )
        yield _Entry(row.number, {name: cells[at] for name, at in places.items()}, row.is_remark)


# Lists of labels


def label_list_warnings(rows: Iterable[Row]) -> Iterator[DataWarning]:
    """Yields a warning if cells that were read as one label look like lists of labels."""
    places: dict[str, str] = {}
    for row in rows:
        if "label" in row.values and not row.is_remark:
            places.setdefault(row.values["label"], row.place)
    first_with_parts: dict[frozenset[str], str] = {}
    lists = []
    for label in places:
        parts = [part.strip() for part in re.split("[,;|]", label)]
        # A name such as "Male speech, man speaking" has a space after its comma, its parts are no
        # classes, and it does not come in another order.
        is_joined = len(parts) > 1 and (
            re.search(r"[^\d][,;]\S|[,;][^\d\s]|;\d|\S\|\S", label)
            or any(part and part in places for part in parts)
            or first_with_parts.setdefault(frozenset(parts), label) != label
        )
        if is_joined or _printed_list(label) is not None:
            lists.append(label)
    if lists:
        examples = first_few((f"{label!r} ({places[label]})" for label in lists), limit=3)
        message = (
            f"some labels look like lists, and each became one class: {examples}. To give a "
            "record several labels, name the column with --columns labels=COLUMN."
        )
        yield DataWarning("label_lists", message, len(lists))


def label_separator(cells: Iterable[str]) -> str:
    """Returns the mark between the names in a column of labels. Names may contain commas."""
    text = "".join(cells)
    return next((mark for mark in ";|" if mark in text), ",")


def label_names(cell: Any, separator: str) -> list[str]:
    """Returns the names in a cell of `labels`, without repeats, or raises `ValueError`."""
    text = as_text(cell)
    items = cell if isinstance(cell, list) else _printed_list(text)
    if items is None and not isinstance(cell, dict):
        bracketed = re.fullmatch(r"\[([^][]*)\]", text)
        is_broken = re.match(r"""[\[({]\s*["'\[]|\[[^]]*$""", text) or has_open_quote(text)
        if not is_broken:
            listed = bracketed[1] if bracketed else text
            items = [unquoted(name) for name in listed.split(separator)]
    if items is None or any(isinstance(item, list | dict) for item in items):
        raise ValueError(f"the labels {text[:60]!r} are not a plain, whole list of names.")
    names = [_checked_name(as_text(item), "label") for item in items]
    check_is_not_multi_hot(names)
    return list(dict.fromkeys(filter(None, names)))


def check_is_not_multi_hot(names: Sequence[str]) -> None:
    """Raises `ValueError` for labels such as `[0, 1, 0]`, which do not mean classes 0 and 1."""
    if {*names} <= {"0", "1", "true", "false"} and len({*names}) < len(names):
        raise ValueError(
            f"the labels [{first_few(names, limit=12)}] look like a multi-hot vector. List the "
            "names or the numbers of the record's classes instead."
        )


def _printed_list(text: str) -> list[Any] | None:
    """Returns the items of a list as JSON, Python or NumPy prints it, or None for other text."""
    found = re.fullmatch(r"(?:array\()?[\[({](.*?)[\])}](?:(?:,\s*dtype=.*)?\))?", text, re.DOTALL)
    if not found:
        return None
    try:
        if text.startswith("["):
            return list(json.loads(text))
    except (ValueError, RecursionError):
        pass
    inner, items, position = found[1].strip(), list[Any](), 0
    while position < len(inner):
        item = _ITEM.match(inner, position)
        if not item:
            return None
        position = item.end()
        if item[1][0] in "'\"":
            try:
                items.append(ast.literal_eval(item[1]))
            except (ValueError, SyntaxError):
                return None
        elif re.match(r"-?\d", item[1]):
            items.append(item[1].removesuffix("."))
    return items
