"""Text files as people save them: any line ending, a byte-order mark, UTF-16, Windows-1252."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from decimal import Decimal

from schemas import limits
from schemas.errors import JobError
from transforms.sources import Source

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,19}([.,]\d*)?([eE][+-]?\d{1,2})?")
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?')


def encoding_of(head: bytes) -> str:
    """From a file's first bytes. `utf-8-sig` stands for any encoding that extends ASCII."""
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head.count(0) > len(head) // 4:  # UTF-16 without its mark
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return encoding


def stream_lines(source: Source) -> Iterator[tuple[int, str]]:
    """The numbered lines of a file of any size. Letters beyond ASCII may come out wrong."""
    with source.open() as file:
        encoding = encoding_of(file.read(200))
        file.seek(0)
        text = io.TextIOWrapper(file, encoding, errors="replace")
        for number, line in enumerate(iter(lambda: text.readline(limits.LINE + 1), ""), start=1):
            _check_length(source, number, line)
            yield number, line.replace("\ufeff", "").rstrip("\x1a\n")


def decode_text(data: bytes) -> str:
    """The text, with `\\n` for every line ending."""
    encoding = encoding_of(data[:200])
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if encoding == "utf-8-sig" else encoding, errors="replace")
    # Files that were joined keep a mark in the middle; DOS ended files with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def is_remark(line: str) -> bool:
    """A comment, or the line with which Excel announces the separator."""
    return line.lstrip().startswith("#") or bool(_EXCEL_SEPARATOR.fullmatch(line.strip()))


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
    text = decode_text(source.read())
    lines = [line for line in text.split("\n", 200)[:200] if line.strip() and not is_remark(line)]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    separator = max(separators, key=lambda mark: sum(mark in line for line in unquoted))
    number = 0
    try:
        for piece in [_lines(source, text)] if long_cells else ([n] for n in _lines(source, text)):
            start = number
            reader = csv.reader(piece, delimiter=separator, skipinitialspace=True)
            for row in reader:
                number = start + reader.line_num
                cells = [cell.strip() for cell in row]
                if any(cells) and not is_remark(separator.join(cells)):
                    yield number, cells
    except csv.Error as error:
        raise JobError(f"{source}: line {number + 1}: {error}") from None


def _lines(source: Source, text: str) -> Iterator[str]:
    for number, line in enumerate(io.StringIO(text), start=1):
        _check_length(source, number, line)
        yield line


def _check_length(source: Source, number: int, line: str) -> None:
    if len(line) > limits.LINE:
        raise JobError(f"{source}: line {number}: {limits.over('the line', limits.LINE)}")
