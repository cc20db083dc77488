"""Tables as people save them: any separator, quotes, remarks, blank rows, `10.0` for `10`."""

import csv
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal

from schemas.errors import JobError
from transforms.io.sources import Source

_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,19}([.,]\d*)?([eE][+-]?\d{1,2})?")
# A row that starts with a spreadsheet's error, such as #DIV/0! or #N/A, is data gone wrong.
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/?[AV]\b|#+[,;\t|])")
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?')


def is_remark(line: str) -> bool:
    """A comment, or the line with which Excel announces the separator."""
    return bool(_COMMENT.match(line) or _EXCEL_SEPARATOR.fullmatch(line.strip()))


def whole_number(cell: str) -> int | None:
    """10 for `10`, `10.0`, `10,0` and `1e1`; None for anything else."""
    cell = cell.strip().strip("\"'").strip()
    if not _WHOLE_NUMBER.fullmatch(cell):
        return None
    value = Decimal(cell.replace(",", "."))
    return int(value) if value == int(value) and abs(value) < 2**63 else None


def read_rows(
    source: Source, separators: str = "\t;|,", long_cells: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """A table's line numbers and trimmed cells, without blank rows and remarks.

    The separator is the first of `separators` that splits most of the opening lines. Only with
    `long_cells` may a quoted cell go on over several lines; a stray quote then swallows rows.
    """
    head = (line for _, line in itertools.islice(source.lines(), 200))
    lines = [line for line in head if line.strip() and not is_remark(line)]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    separator = max(separators, key=lambda mark: sum(mark in line for line in unquoted))
    if long_cells and separator == "\t" and _has_even_tabs(source):
        for number, line in source.lines():
            cells = [_unquoted(cell.strip()) for cell in line.split("\t")]
            if any(cells) and not is_remark(line):
                yield number, cells
        return
    ended = (f"{line}\n" for _, line in source.lines())
    number = 0
    try:
        for piece in [ended] if long_cells else (iter([line]) for line in ended):
            start = number
            reader = csv.reader(piece, delimiter=separator, skipinitialspace=True)
            for row in reader:
                number = start + reader.line_num
                cells = [cell.strip() for cell in row]
                if separator == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                    raise JobError(f"{source}: line {number}: a quote has taken in several rows.")
                if any(cells) and not is_remark(separator.join(cells)):
                    yield number, cells
    except csv.Error as error:
        raise JobError(f"{source}: line {number + 1}: {error}") from None


def _has_even_tabs(source: Source) -> bool:
    """Then each line is a row, whatever its quotes: TSV is often written without quoting."""
    rows = (line for _, line in source.lines() if line.strip() and not is_remark(line))
    return len({row.count("\t") for row in rows}) == 1


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if re.fullmatch(r'"([^"]|"")*"', cell) else cell
