"""Reads text files as people save them, with any line ending and in the usual encodings."""

import codecs
import io
from collections.abc import Iterator
from typing import IO

from charset_normalizer import from_bytes

from schemas import limits
from schemas.errors import JobError


def read_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    """Yields each line's number, counted from 1, and its text without the line ending.

    The file may have any size. It may be UTF-8, UTF-16 or UTF-32, and a line that is none of these
    is read as Windows-1252.

    Args:
        name: What error messages call the file.
    """
    encoding = wide_encoding(file.read(4096))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding or "utf-8", "replace" if encoding else "surrogateescape")
    for number, line in enumerate(iter(lambda: text.readline(limits.LINE + 1), ""), start=1):
        if len(line) > limits.LINE:
            raise JobError(f"{name}: line {number}: {limits.over('the line', limits.LINE)}")
        # Files that were joined keep a byte-order mark in the middle. DOS ended files with Ctrl-Z.
        yield number, _as_text(line).replace("\ufeff", "").rstrip("\x1a\n\ufffd")


def decode_text(data: bytes, name: str) -> str:
    """Returns the text that `read_lines` reads, with `\\n` for every line ending."""
    return "\n".join(line for _, line in read_lines(io.BytesIO(data), name))


def recoded(data: bytes, name: str, encoding: str) -> bytes:
    """Converts a file from the encoding that `--encoding` names to UTF-8, for `read_lines`.

    The option applies to all tables of a job, so a file that plainly is Unicode stays as it is.

    Raises:
        JobError: The file has bytes that the encoding does not define.
    """
    has_mark = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if has_mark or (not data.isascii() and first_line_not_unicode(data) is None and 0 not in data):
        return data
    try:
        return data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = _line_at(data, error.start)
        raise JobError(f"{name}: line {line} is not {encoding}. Check --encoding.") from None


def first_line_not_unicode(data: bytes) -> int | None:
    """Returns the number of the first line that `read_lines` reads as Windows-1252, if any."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return None if wide_encoding(data[:4096]) else _line_at(data, error.start)
    return None


def _line_at(data: bytes, position: int) -> int:
    return len(data[: position + 1].splitlines())


def wide_encoding(head: bytes) -> str | None:
    """Returns the name of a form of UTF-16 or UTF-32, or None if the file is in neither.

    The start of such a file always has a zero byte or a byte-order mark.
    """
    if {0, 0xFE}.isdisjoint(head):
        return None
    forms = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    best = from_bytes(head[: len(head) & ~1], cp_isolation=forms, threshold=100).best()
    return best.encoding if best and best.encoding in forms[2:] else None


def _as_text(line: str) -> str:
    """Returns a line as UTF-8 if it is valid as such, and otherwise as Windows-1252.

    The encodings are tried in a fixed order. Libraries that guess take valid UTF-8, such as `50€`,
    for Windows-1252 in 2% of short tables, and a class would then be named wrongly in silence.
    """
    if line.isascii():
        return line
    from bs4.dammit import UnicodeDammit

    data = line.encode(errors="surrogateescape")
    return str(UnicodeDammit(data, ["utf-8", "windows-1252", "latin-1"]).unicode_markup)
