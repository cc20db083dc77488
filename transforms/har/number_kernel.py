"""Clean lines of decimal numbers as float32, in one compiled pass."""

from collections.abc import Sequence

import numpy as np

from transforms.kernels import kernel

_LOWEST_POWER, _HIGHEST_POWER = -60, 38
_POWERS = np.array([float(f"1e{power}") for power in range(_LOWEST_POWER, _HIGHEST_POWER + 1)])
_ZERO, _COMMA, _POINT, _MINUS, _PLUS, _E = b"0,.-+e"
_ZEROS, _PAST_NINE, _HIGH_BITS = (np.uint64(0x0101010101010101 * b) for b in (_ZERO, 0x46, 0x80))
_PAIRS, _FOURS, _EIGHTS = map(np.uint64, (0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF, 0xFFFFFFFF))
_ENOUGH_DIGITS = 10**17  # more digits than this changes no float64 by more than its last bit
_ERROR_MARGIN = 1e-14  # far above the error of two roundings and the digits left out


def parse_clean(lines: Sequence[bytes | memoryview], out: np.ndarray) -> np.ndarray:
    """Fills the rows of `out` with what float64 and then float32 would give.

    Gives False for a line where it is not sure: for any other form or count of numbers, and for a
    value that lies so near the middle of two float32s that it takes all digits to round it.
    """
    # Every loop stops at the zero behind a line, so none needs to look for the end.
    text = b"\0".join([*lines, bytes(8)])
    starts = np.cumsum([0, *(len(line) + 1 for line in lines)], dtype=np.uint64)
    words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))  # the 8 bytes from each position
    return _parse(np.frombuffer(text, np.uint8), words, starts, out)


@kernel()
def _parse(text: np.ndarray, words: np.ndarray, starts: np.ndarray, out: np.ndarray) -> np.ndarray:
    (rows, width), one = out.shape, np.uint64(1)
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
            if text[at] | 0x20 == _E:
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
            out[row, cell] = rounded = np.float32(value * (1 - _ERROR_MARGIN))
            if rounded != np.float32(value * (1 + _ERROR_MARGIN)):
                break
            if text[at] != _COMMA:
                is_sure[row] = cell == width - 1 and at + one == starts[row + 1]
                break
            at += one
    return is_sure
