"""Parses clean lines of decimal numbers into float32, in one pass that Numba compiles.

A clean line has only numbers, such as `-1.25e+01`, with a single comma between each two.
"""

from collections.abc import Sequence

import numpy as np

from transforms.kernels import kernel

_LOWEST_POWER, _HIGHEST_POWER = -60, 38
_POWERS = np.array([float(f"1e{power}") for power in range(_LOWEST_POWER, _HIGHEST_POWER + 1)])
_ZERO, _COMMA, _POINT, _MINUS, _PLUS, _E = b"0,.-+e"
# These constants repeat a byte eight times, to test at once whether eight bytes are all digits.
_ZEROS, _PAST_NINE, _HIGH_BITS = (np.uint64(0x0101010101010101 * b) for b in (_ZERO, 0x46, 0x80))
# These masks keep the partial results while eight digits are combined into one number.
_PAIRS, _FOURS, _EIGHTS = map(np.uint64, (0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF, 0xFFFFFFFF))
# Once a number is this large, further digits change a float64 by no more than its last bit.
_ENOUGH_DIGITS = 10**17
# This relative error is far above that of two roundings and of the digits that are left out.
_ERROR_MARGIN = 1e-14


def parse_clean(lines: Sequence[bytes], out: np.ndarray) -> np.ndarray:
    """Parses each line into its row of `out`, and returns bool [lines]: which rows are right.

    A row that is right has the bits that parsing to float64 and rounding to float32 would give. The
    caller must parse the other lines in another way. Those are lines that are not clean, that have
    the wrong count of numbers, or that hold a value so near the middle between two float32 values
    that all of its digits are needed to round it.

    Args:
        lines: The lines, with or without their line endings.
        out: The float32 [lines, numbers in a line] array to fill.
    """
    # Every loop stops at the zero byte after a line, so no loop has to check for the line's end.
    # The endings stay, because `join` releases the GIL only if it is given whole `bytes` objects.
    text = b"\0".join([*lines, bytes(8)])
    starts = np.cumsum([0, *(len(line) + 1 for line in lines)], dtype=np.uint64)[:-1]
    stops = starts + np.fromiter(map(length_without_ending, lines), np.uint64)
    words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    return _parse(np.frombuffer(text, np.uint8), words, starts, stops, out)


def length_without_ending(line: bytes) -> int:
    """Returns the length of a line without the LF or CRLF that it may end with."""
    return len(line) - line.endswith(b"\n") - line.endswith(b"\r\n")


@kernel()
def _parse(
    text: np.ndarray, words: np.ndarray, starts: np.ndarray, stops: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Does the work of `parse_clean`. Each cell is read as a whole `number` times 10 ** `power`.

    Args:
        text: The lines as uint8, with a zero byte after each line.
        words: For each position in `text`, the eight bytes from there on as one uint64.
        starts: The position at which each line begins.
        stops: The position after each line's last number, if the line is clean.
    """
    rows, width = out.shape
    one = np.uint64(1)  # Adding a plain 1 would change the type of an unsigned position.
    is_sure = np.zeros(rows, np.bool_)
    for row in range(rows):
        at = starts[row]
        for cell in range(width):
            is_negative = text[at] == _MINUS
            at += np.uint64(is_negative)
            number, power, begin = 0, 0, at
            while np.uint8(text[at] - _ZERO) <= 9 and number < _ENOUGH_DIGITS:
                number, at = 10 * number + (text[at] - _ZERO), at + one
            if at == begin:
                break
            if text[at] == _POINT:
                at += one
                # The fraction is read eight digits at a time for as long as that is possible.
                while number < 10**10:
                    eight = words[at] - _ZEROS
                    if (eight | (words[at] + _PAST_NINE)) & _HIGH_BITS:
                        break
                    eight = (eight * np.uint64(10) + (eight >> np.uint64(8))) & _PAIRS
                    eight = (eight * np.uint64(100) + (eight >> np.uint64(16))) & _FOURS
                    eight = (eight * np.uint64(10_000) + (eight >> np.uint64(32))) & _EIGHTS
                    number, power = 10**8 * number + int(np.int64(eight)), power - 8
                    at += np.uint64(8)
                while np.uint8(text[at] - _ZERO) <= 9:
                    if number < _ENOUGH_DIGITS:
                        number, power = 10 * number + (text[at] - _ZERO), power - 1
                    at += one
            if text[at] | 0x20 == _E:  # Setting this bit makes a letter lower case.
                sign = text[at + one]
                at += one + np.uint64((sign == _MINUS) | (sign == _PLUS))
                exponent, begin = 0, at
                while np.uint8(text[at] - _ZERO) <= 9 and exponent < 1000:
                    exponent, at = 10 * exponent + (text[at] - _ZERO), at + one
                if at == begin:
                    break
                power += exponent * (1 - 2 * (sign == _MINUS))
            if not _LOWEST_POWER <= power <= _HIGHEST_POWER:
                break
            value = number * _POWERS[power - _LOWEST_POWER] * (1.0 - 2.0 * is_negative)
            # The rounding is certain if both ends of the margin round to the same float32.
            out[row, cell] = rounded = np.float32(value * (1 - _ERROR_MARGIN))
            if rounded != np.float32(value * (1 + _ERROR_MARGIN)):
                break
            if text[at] != _COMMA:
                is_sure[row] = cell == width - 1 and at == stops[row]
                break
            at += one
    return is_sure
