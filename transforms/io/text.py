"""Text files as people save them: any line ending, a byte-order mark, UTF-16, Windows-1252."""

import codecs
import io
from collections.abc import Iterator
from typing import IO

from schemas import limits
from schemas.errors import JobError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return bytes(error.object[error.start : error.end]).decode("cp1252", "replace"), error.end


codecs.register_error("windows-1252", _as_windows_1252)


def read_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    """The lines of a file of any size, numbered from 1 and without their endings."""
    encoding = _encoding_of(file.read(200))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="windows-1252")
    for number, line in enumerate(iter(lambda: text.readline(limits.LINE + 1), ""), start=1):
        if len(line) > limits.LINE:
            raise JobError(f"{name}: line {number}: {limits.over('the line', limits.LINE)}")
        # Files that were joined keep a mark in the middle; DOS ended files with Ctrl-Z.
        yield number, line.replace("\ufeff", "").rstrip("\x1a\n")


def decode_text(data: bytes, name: str) -> str:
    """The text, with `\\n` for every line ending."""
    return "\n".join(line for _, line in read_lines(io.BytesIO(data), name))


def _encoding_of(head: bytes) -> str:
    """From a file's first bytes. `utf-8-sig` stands for any encoding that extends ASCII."""
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head.count(0) > len(head) // 4:  # UTF-16 without its mark
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return encoding
