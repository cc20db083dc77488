"""Tells numbers from text in the cells of a CSV file, without guessing where it is unclear."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

# These are the ways in which programs and people write that a number is missing.
MISSING = re.compile(r"|-+|\?|\.|nan|#?n/?a|<na>|null|none|\\N|#[A-Z/0]+[!?]", re.IGNORECASE)
_NUMBER = {
    mark: re.compile(rf"[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d{{1,3}})?|inf)", re.I | re.A)
    for mark in ".,"
}
_WHOLE = re.compile(r"[+-]?\d+", re.ASCII)
# A code has leading zeros, is a telephone number, or has more digits than an int64 can have.
_CODE = re.compile(r"0\d+(\.\d+)?|\+\d{7,}|\d{20,}", re.ASCII)
# This also matches numbers with separators of thousands, a currency, a percent sign or brackets.
_LIKE_A_NUMBER = re.compile(
    r"['(]?[+\u2212-]?[$€£]?\s?(\d+|\d{1,3}([,.'\u2019\s]\d{2,3})*[,.'\u2019\s]\d{3})"
    r"([.,]\d+)?([eE][+-]?\d+)?\s?[%$€£]?[)-]?"
)
_WITH_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_WITH_POINT = re.compile(r"[+-]?\d+\.\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")


def decimal_mark(cells: Iterable[str]) -> str:
    """Returns a comma if some cell, such as `1,5`, has a decimal comma and none has only a point.

    `1,234` says nothing, because its comma may separate thousands. For the same reason, `1.234`
    does not speak against a comma.
    """
    has_comma = False
    for cell in cells:
        if _WITH_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell):
            has_comma = True
        elif _WITH_POINT.fullmatch(cell) and not _THOUSANDS.fullmatch(cell):
            return "."
    return "," if has_comma else "."


def is_like_a_number(cell: str) -> bool:
    """Returns whether a person would take the cell for a number, in whatever spelling."""
    return bool(_LIKE_A_NUMBER.fullmatch(cell))


def is_code(cell: str) -> bool:
    """Returns whether the cell has digits that would not survive as a number, as `011` has."""
    if _CODE.fullmatch(cell):
        return True
    return len(cell) == 19 and cell.isdecimal() and int(cell) >= 2**63


def parse(cell: str, mark: str) -> int | float | None:
    """Returns the number in a cell whose decimal mark is `mark`, or None if it holds no number."""
    if len(cell) < 100 and _WHOLE.fullmatch(cell):
        return int(cell)
    return float(cell.replace(",", ".")) if _NUMBER[mark].fullmatch(cell) else None


def exact_whole(cell: str) -> int | None:
    """Returns the whole number in a cell that `parse` reads as a float, such as `12.0`, or None.

    A spreadsheet shortens a long id to `1.23457E+17`. Its digits are lost, so that gives None too.
    """
    value = Decimal(cell.replace(",", "."))
    if not value.is_finite() or value != value.to_integral_value():
        return None
    return None if int(value.as_tuple().exponent) > 0 else int(value)


def dtype_of(cells: Sequence[tuple[str, str]]) -> str:
    """Returns `int64`, `float32` or `string` for the sampled cells of a column.

    Args:
        cells: Each cell, with the decimal mark of its file.

    Raises:
        ValueError: Most cells look like numbers, and one cannot be read. The argument is its index.
    """
    present = {at: pair for at, pair in enumerate(cells) if not MISSING.fullmatch(pair[0])}
    if not present or any(is_code(cell) for cell, _ in present.values()):
        return "string"
    parsed = {at: parse(cell, mark) for at, (cell, mark) in present.items()}
    unread = [at for at, number in parsed.items() if number is None]
    if not unread:
        return "int64" if all(isinstance(n, int) for n in parsed.values()) else "float32"
    num_texts = sum(not is_like_a_number(cells[at][0]) for at in unread)
    if 2 * num_texts < len(present):
        raise ValueError(unread[0])
    return "string"
