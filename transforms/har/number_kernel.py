"""A clean line of decimal numbers as float32, in one compiled pass."""

import numpy as np

from transforms.kernels import kernel

_LOWEST, _HIGHEST = -60, 38
_POWERS = np.array([float(f"1e{power}") for power in range(_LOWEST, _HIGHEST + 1)])
_ZERO, _COMMA, _POINT, _MINUS, _PLUS, _E = b"0,.-+e"
_ZEROS, _PAST_NINE, _HIGH_BITS = (np.uint64(0x0101010101010101 * b) for b in (_ZERO, 0x46, 0x80))
_PAIRS, _FOURS = np.uint64(0x00FF00FF00FF00FF), np.uint64(0x0000FFFF0000FFFF)
_FULL = 10**17  # more digits than this changes no float64 by more than its last bit
_DOUBT = 1e-14  # far above the error of two roundings and the digits left out


def parse_line(line: bytes, stop: int, out: np.ndarray) -> bool:
    """Fills `out` from the bytes before `stop`, with what float64 and then float32 would give.

    False where it is not sure: for any other form or count of numbers, and for a value that lies
    so near the middle of two float32s that it takes all digits to round it.
    """
    if len(line) < 8:
        return False
    words = np.ndarray(len(line) - 7, "<u8", line, strides=(1,))  # the 8 bytes from each position
    return _parse(np.frombuffer(line, np.uint8, stop), words, out)


@kernel()
def _parse(text: np.ndarray, words: np.ndarray, out: np.ndarray) -> bool:
    at, size, one = np.uint64(0), np.uint64(len(text)), np.uint64(1)
    for cell in range(len(out)):
        if cell:
            if at == size or text[at] != _COMMA:
                return False
            at += one
        is_negative = at < size and text[at] == _MINUS
        at += np.uint64(is_negative)
        number, power, begin = 0, 0, at
        while at < size and np.uint8(text[at] - _ZERO) <= 9:
            if number >= _FULL:
                return False
            number, at = 10 * number + (text[at] - _ZERO), at + one
        if at == begin:
            return False
        if at < size and text[at] == _POINT:
            at += one
            while at + np.uint64(8) <= size and number < 10**10:
                word = words[at]
                eight = word - _ZEROS
                if (eight | (word + _PAST_NINE)) & _HIGH_BITS:
                    break
                eight = (eight * np.uint64(10) + (eight >> np.uint64(8))) & _PAIRS
                eight = (eight * np.uint64(100) + (eight >> np.uint64(16))) & _FOURS
                eight = (eight * np.uint64(10_000) + (eight >> np.uint64(32))) & np.uint64(
                    2**32 - 1
                )
                number, power, at = (
                    10**8 * number + int(np.int64(eight)),
                    power - 8,
                    at + np.uint64(8),
                )
            while at < size and np.uint8(text[at] - _ZERO) <= 9:
                if number < _FULL:
                    number, power = 10 * number + (text[at] - _ZERO), power - 1
                at += one
        if at + one < size and text[at] | 0x20 == _E:
            sign = text[at + one]
            at += one + np.uint64((sign == _MINUS) | (sign == _PLUS))
            exponent, begin = 0, at
            while at < size and exponent < 1000 and np.uint8(text[at] - _ZERO) <= 9:
                exponent, at = 10 * exponent + (text[at] - _ZERO), at + one
            if at == begin:
                return False
            power += -exponent if sign == _MINUS else exponent
        if not _LOWEST <= power <= _HIGHEST:
            return False
        value = number * _POWERS[power - _LOWEST] * (1.0 - 2.0 * is_negative)
        out[cell] = rounded = np.float32(value * (1 - _DOUBT))
        if rounded != np.float32(value * (1 + _DOUBT)):
            return False
    return bool(at == size)
