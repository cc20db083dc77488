"""Reading `--metadata` and `--split-list`."""

import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

from schemas import splits
from schemas.errors import JobError, first_few
from schemas.file_tables import FileTables, Row, ambiguous_row, normalized, without_extension
from transforms.io.sources import Source
from transforms.io.tables import is_remark, read_rows, whole_number

_KNOWN = ("label", "split", "group")
_Cells = Iterator[tuple[int, dict[str, str]]]


def parse_columns(texts: Sequence[str]) -> dict[str, str]:
    """`["file=filename", "label=5"]` as each name's column."""
    columns = {}
    for text in texts:
        name, _, column = (part.strip() for part in text.partition("="))
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or column in ("", "0") or name in columns:
            raise ValueError(f"{text!r} is not NAME=COLUMN with a new name, such as label=category")
        columns[name] = column
    if len({column.isdecimal() for column in ({"file": "file_name"} | columns).values()}) > 1:
        raise ValueError("give titles, or else numbers from 1 for all columns, `file` too")
    return columns


def read_tables(
    tables: Sequence[tuple[str | None, Source]],
    lists: Sequence[tuple[str | None, Source]],
    columns: Mapping[str, str],
    files: Sequence[Source],
) -> FileTables:
    """Each table and list comes with its split, if any. `files` are the loose input files."""
    paths = {normalized(file.path) for file in files}
    by_stem: dict[str, str | None] = {}
    for path in paths:
        by_stem[without_extension(path)] = None if without_extension(path) in by_stem else path
    rows: list[Row] = []
    for is_listed, own in ((False, tables), (True, lists)):
        for split, source in own:
            start, folder = len(rows), normalized(posixpath.dirname(source.path)) + "/"
            for line, values in _listed(source) if is_listed else _table(source, columns):
                place = f"{source}: line {line}"
                file = normalized(values.pop("file"))
                beside = normalized(posixpath.join(posixpath.dirname(source.path), file))
                bound = beside if beside in paths else by_stem.get(beside)
                values |= {"split": split} if split else {}
                rows.append(Row(file, _checked(values, place), place, is_listed, bound))
            if any(row.path and row.path.startswith(folder) for row in rows[start:]):
                for row in rows[start:]:
                    row.within = folder
    names = dict.fromkeys(name for row in rows if not row.is_listed for name in row.values)
    result = FileTables(rows, list(names), bool(tables))
    matched: dict[int, Source] = {}
    for source in files:
        for index in result.rows_of(source.path, source.name):
            if matched.setdefault(index, source).path != source.path:
                raise ambiguous_row(rows[index], f"{matched[index]} and {source}")
            rows[index].has_file = True
    return result


def _checked(values: dict[str, str], place: str) -> dict[str, str]:
    for name in values.keys() & _KNOWN:
        values[name] = as_meant(values[name])
        if re.fullmatch(r"#[A-Z/0]+[!?]|#N/?A", values[name]):
            raise JobError(f"{place}: the {name} is a spreadsheet's error, {values[name]}.")
    if values.get("split"):
        try:
            values["split"] = splits.as_given(values["split"])
        except ValueError as error:
            raise JobError(f"{place}: {error}") from None
    return values


def as_meant(cell: str) -> str:
    """A spreadsheet or pandas may have written the fold 10 as 10.0 or as 1.0E+01."""
    if (
        re.fullmatch(r"-?\d+([.,]0+|[.,]\d+[eE]\+\d+)", cell)
        and (n := whole_number(cell)) is not None
    ):
        return str(n)
    return unicodedata.normalize("NFKC" if cell.isdecimal() else "NFC", cell)


def _title(cell: str) -> str:
    """`File Name` is `file_name`."""
    return re.sub(r"[\s_-]+", "_", cell.casefold())


def _listed(source: Source) -> _Cells:
    count = 0
    for number, line in source.lines():
        if not is_remark(line) and (file := line.strip(" \t\xa0,;|").strip("\"'").strip()):
            count += 1
            yield number, {"file": file}
    if not count:
        raise JobError(f"{source}: the list names no files.")


def _table(source: Source, columns: Mapping[str, str]) -> _Cells:
    first = next((line for _, line in source.lines() if line.strip()), "")
    is_json = first.lstrip().startswith(("{", "["))
    count = 0
    for line, values in (_json_lines if is_json else _delimited)(source, columns):
        count += 1
        if not values["file"] or any("\n" in values.get(name, "") for name in ("file", *_KNOWN)):
            raise JobError(f"{source}: line {line}: it names no file, or a quote is not closed.")
        yield line, values
    if not count:
        raise JobError(f"{source}: the table has no rows.")


def _wanted(columns: Mapping[str, str], titles: Sequence[str]) -> dict[str, str]:
    """Columns that have one of our own names need not be asked for."""
    taken = {_title(column) for column in columns.values()}
    free = (name for name in _KNOWN if name in titles and name not in taken)
    return {"file": "file_name"} | {name: name for name in free} | dict(columns)


def _json_lines(source: Source, columns: Mapping[str, str]) -> _Cells:
    for number, line in source.lines():
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            cells = {name: row[key] for name, key in _wanted(columns, list(row.keys())).items()}
        except KeyError as error:
            keys = first_few(row, limit=12)
            raise JobError(
                f"{source}: line {number}: no key {error}, only {keys}. See --columns."
            ) from None
        except (ValueError, AttributeError):
            raise JobError(f"{source}: line {number}: not a JSON object on one line.") from None
        if nested := [
            n for n in cells.keys() & {"file", *_KNOWN} if isinstance(cells[n], list | dict)
        ]:
            raise JobError(f"{source}: line {number}: the {nested[0]} is not a single value.")
        yield number, {name: _text(value) for name, value in cells.items()}


def _text(value: object) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _delimited(source: Source, columns: Mapping[str, str]) -> _Cells:
    rows = read_rows(source, "\t;|, ", long_cells=True)
    header: list[str] = []
    if columns.get("file", "").isdecimal():
        places = {name: int(column) - 1 for name, column in columns.items()}
    else:
        header, places = _header(source, rows, columns)
    width = len(header)
    for line, cells in rows:
        if cells == header:  # files that were joined
            continue
        filled = len(cells) - next(i for i, cell in enumerate(reversed(cells)) if cell)
        width = width or max(len(cells) - (not cells[-1]), max(places.values()) + 1)
        # A cell that is too many or is missing may have moved the others.
        if filled > width or len(cells) < width - (bool(header) and not header[-1]):
            raise JobError(
                f"{source}: line {line}: {len(cells)} cells instead of {width}. Put quotes around "
                "a cell that holds the separator."
            )
        yield line, {name: cells[place] for name, place in places.items()}


def _header(
    source: Source, rows: Iterator[tuple[int, list[str]]], columns: Mapping[str, str]
) -> tuple[list[str], dict[str, int]]:
    """The first row that has the title of the files' column, and the wanted columns' places."""
    first: list[str] = []
    file_title = columns.get("file", "file_name")
    for line, cells in rows:
        first = first or cells
        titles = [_title(cell) for cell in cells]
        if _title(file_title) in titles:
            wanted = _wanted(columns, titles)
            if wrong := [title for title in wanted.values() if titles.count(_title(title)) != 1]:
                raise JobError(
                    f"{source}: line {line}: there is not one column {wrong[0]!r} among "
                    f"{first_few(cells, limit=20)}. Check --columns."
                )
            return cells, {name: titles.index(_title(title)) for name, title in wanted.items()}
    raise JobError(
        f"{source}: no row has the title {file_title!r}; the first is "
        f"{first_few(first, limit=12)}. Name the column with --columns file=TITLE, or number the "
        "columns if there is no header."
    )
