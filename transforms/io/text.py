"""Text files as people save them: any line ending, UTF-8, UTF-16, UTF-32 or Windows-1252."""

import io
from collections.abc import Iterator
from typing import IO

from charset_normalizer import from_bytes

from schemas import limits
from schemas.errors import JobError


def read_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    """The lines of a file of any size, numbered from 1 and without their endings."""
    encoding = _wide_encoding(file.read(4096))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding or "utf-8", "replace" if encoding else "surrogateescape")
    for number, line in enumerate(iter(lambda: text.readline(limits.LINE + 1), ""), start=1):
        if len(line) > limits.LINE:
            raise JobError(f"{name}: line {number}: {limits.over('the line', limits.LINE)}")
        # Files that were joined keep a mark in the middle; DOS ended files with Ctrl-Z.
        yield number, _as_text(line).replace("\ufeff", "").rstrip("\x1a\n\ufffd")


def decode_text(data: bytes, name: str) -> str:
    """The text, with `\\n` for every line ending."""
    return "\n".join(line for _, line in read_lines(io.BytesIO(data), name))


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, which always have a zero byte or a byte-order mark."""
    if {0, 0xFE}.isdisjoint(head):
        return None
    forms = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    best = from_bytes(head[: len(head) & ~1], cp_isolation=forms, threshold=100).best()
    return best.encoding if best and best.encoding in forms[2:] else None


def _as_text(line: str) -> str:
    """Encodings are tried in order. The libraries that guess one took valid UTF-8, such as `50€`,
    for Windows-1252 in 2% of short tables, and a class would then be named wrongly in silence.
    """
    if line.isascii():
        return line
    from bs4.dammit import UnicodeDammit

    data = line.encode(errors="surrogateescape")
    return str(UnicodeDammit(data, ["utf-8", "windows-1252", "latin-1"]).unicode_markup)
