"""Turns the text cells of a sensor log's columns into samples, exact times and names.

Each function takes a whole column as an Arrow array of strings. It first lets Arrow convert the
column as it is, and looks for padding and for bad cells only if that fails.
"""

import contextlib
import re
from decimal import ROUND_HALF_UP, Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from transforms.io import tables, text

# A time in each unit becomes nanoseconds when its decimal point moves by this many digits.
UNIT_DIGITS = {"s": 9, "ms": 6, "us": 3, "ns": 0}
# This is a little less than 2**63, so that a float64 is precise enough to compare a time with it.
LARGEST_NS = 9.22e18

NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
MISSING = r"(?i:|[+-]?nan|na|#?n/a|<na>|null|none|\?)"
DATE = r"\d{4}[-/]\d\d[-/]\d\d"
TIME_OF_DAY = r"[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?"
ZONE = r" ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)"

_PADDING = ' \t"'
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d*)[.,]\d+([eE][+-]?\d+)?")
# These replacements bring other spellings of an ISO date into the one that Arrow reads.
_DATE_SPELLINGS = (("/", "-"), (",", "."), ("UTC", "Z"), (" Z", "Z"), (" +", "+"), (" -", "-"))


class Names(NamedTuple):
    """A column of text. Row `i` has the text `names[codes[i]]`, and every name is used."""

    codes: NDArray[np.int32]
    names: tuple[str, ...]


def samples(cells: pa.Array, decimal_comma: bool) -> NDArray[np.float32]:
    """Returns a channel's values. A missing sample is NaN, and a bad cell is infinite."""
    values: NDArray[np.float32] = _floats(_with_points(cells, decimal_comma), pa.float32())[0]
    return values


def numeric_times(
    cells: pa.Array, unit: str, decimal_comma: bool
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the nanoseconds that the cells state, and which of the cells are good.

    The result is exact. Only digits beyond the nanosecond are rounded.
    """
    digits = UNIT_DIGITS[unit]
    if len(cells) and pc.all(pc.ascii_is_decimal(cells)).as_py():
        with contextlib.suppress(pa.ArrowInvalid):  # A cell may have too many digits.
            whole = cells.cast(pa.int64()).to_numpy()
            return whole * 10**digits, whole < LARGEST_NS / 10**digits
    floats, cells = _floats(_with_points(cells, decimal_comma), pa.float64())
    is_good = np.abs(floats) < LARGEST_NS / 10**digits
    estimates = np.where(is_good, floats, 0) * 10**digits
    times = estimates.astype(np.int64)

    # Arrow's decimals hold 38 digits, and wrap around in silence if a cell has more.
    is_nonzero = np.abs(estimates) > 0.1
    is_long = is_nonzero & (pc.binary_length(cells).to_numpy() > 36)
    for row in np.flatnonzero(is_long):
        exact = Decimal(cells[row].as_py()).scaleb(digits)
        times[row] = int(exact.to_integral_value(ROUND_HALF_UP))

    # The estimate is off by at most a few microseconds, and the decimal corrects it. The decimal
    # counts tenths of a nanosecond. Its low 64 bits are enough to give so small a difference.
    is_usual = is_nonzero & ~is_long
    to_tenths = pc.CastOptions(pa.decimal128(38, digits + 1), allow_decimal_truncate=True)
    decimals = pc.cast(cells if is_usual.all() else cells.filter(is_usual), options=to_tenths)
    if len(decimals):
        low_bits = np.frombuffer(decimals.buffers()[1], np.int64, 2 * len(decimals))[::2]
        times[is_usual] += (low_bits - times[is_usual] * 10 + 5) // 10
    return times, is_good


def iso_times(cells: pa.Array, has_zone: bool) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns ISO dates as nanoseconds since 1970, and which of the cells are good.

    Dates without a zone are taken as UTC. A date is bad if it differs from `has_zone`.
    """
    kind = pa.timestamp("ns", "UTC" if has_zone else None)
    try:
        stamps = cells.cast(kind)
    except pa.ArrowInvalid:
        cells = pc.ascii_trim(cells, _PADDING)
        form = f"{DATE}{TIME_OF_DAY}{ZONE}" if has_zone else f"{DATE}(?:{TIME_OF_DAY})?"
        cells = pc.if_else(_matches(cells, form), cells, None)
        for spelling, usual in _DATE_SPELLINGS:
            cells = pc.replace_substring(cells, spelling, usual)
        stamps = _cast_or_null(pc.replace_substring_regex(cells, r"(\.\d{9})\d+", r"\1"), kind)
    is_good = stamps.is_valid().to_numpy(zero_copy_only=False)
    return stamps.cast(pa.int64()).fill_null(0).to_numpy(), is_good


def names(cells: pa.Array) -> Names:
    """Returns a column of labels, groups or series as text, without padding and quotes.

    Words such as `null` and `NA` stay, and so do `007` and the empty name. Only `1.0` becomes `1`,
    because pandas and NumPy save whole numbers in that way.
    """
    # A name stays the same for many rows, so it is quicker to look up each run of rows once.
    runs = pc.run_end_encode(cells)
    encoded = runs.values.dictionary_encode()
    code_of: dict[str, int] = {}
    codes = []
    for data in encoded.dictionary.view(pa.binary()).to_pylist():
        name = tables.unquoted(as_text(data)).strip()
        if _WHOLE_FLOAT.fullmatch(name) and (number := tables.whole_number(name)) is not None:
            name = str(number)
        codes.append(code_of.setdefault(name, len(code_of)))
    run_codes = np.array(codes, np.int32)[encoded.indices.to_numpy()]
    run_lengths = np.diff(runs.run_ends.to_numpy(), prepend=0)
    return Names(np.repeat(run_codes, run_lengths), tuple(code_of))


def as_text(data: bytes) -> str:
    """Returns a line or a cell as text, in the way that every text file is decoded."""
    return data.decode() if data.isascii() else text.decode_text(data, "a cell")


def _with_points(cells: pa.Array, decimal_comma: bool) -> pa.Array:
    if not decimal_comma:
        return cells
    # Beside decimal commas, a point may group thousands. A cell that has one must fail to convert.
    return pc.replace_substring(pc.replace_substring(cells, ".", "!"), ",", ".")


def _floats(cells: pa.Array, kind: pa.DataType) -> tuple[np.ndarray, pa.Array]:
    """Returns floats, which are NaN if missing and infinite if bad, and the unpadded cells."""
    try:
        return cells.cast(kind).to_numpy(), cells
    except pa.ArrowInvalid:
        cells = pc.ascii_trim(cells, _PADDING)
    is_number = _matches(cells, NUMBER)
    values = pc.if_else(is_number, cells, "nan").cast(kind).to_numpy().copy()
    others = np.flatnonzero(~is_number)
    values[others[~_matches(cells.take(others), MISSING)]] = np.inf
    return values, cells


def _matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    found = pc.match_substring_regex(cells, f"^(?:{pattern})$")
    return np.asarray(found.to_numpy(zero_copy_only=False))


def _cast_or_null(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Converts cells, and finds the few that fail, such as February 30, by halving the column."""
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        if len(cells) == 1:
            return pa.nulls(1, kind)
    half = len(cells) // 2
    return pa.concat_arrays([_cast_or_null(cells[:half], kind), _cast_or_null(cells[half:], kind)])
