"""A piece of an input."""

import dataclasses
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, Literal

from schemas import limits
from schemas.errors import JobError
from shardmill import storage
from transforms.io import read_failures, text
from transforms.io.digests import Digester

ARCHIVE_ENDING = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz|zip)$", re.IGNORECASE)


@dataclasses.dataclass(eq=False, slots=True)
class Source:
    """A file, a part of one, or a member of an archive.

    Attributes:
        name: Its path within the input. With the seed it decides where its records go.
        path: Where the file, or the archive around it, is.
        size: In bytes.
        modified: The file's modification time, in seconds since 1970.
        root: The name of the folder or archive that `name` is relative to.
        is_archive: The file is an archive, whose members become sources while it is read.
        span: Only the records that start within these bytes belong to this source.
        details: What planning learned about it. It must survive JSON.
        data: The content of a member.
        above: Folders above `root` that bear on its split, outermost first.
        known_by: How a listed file is told from another: by its `content`, or, where it is only
            read in windows, by its size and `time`. None for a source that a job has made up.
        parts: The files that it consists of, if `path` is a folder.
        digest: Of a member's content.
        given: Its `label`, `split`, `group` and other fields, where its name or a table says.
        digester: Sees what is read of a file while it is decoded.
    """

    name: str
    path: str
    size: int
    modified: float = 0.0
    root: str = ""
    is_archive: bool = False
    span: Sequence[int] | None = None
    details: Mapping[str, Any] | None = None
    data: bytes | None = None
    above: Sequence[str] = ()
    known_by: Literal["content", "time"] | None = None
    parts: Sequence["Source"] = ()
    digest: str | None = None
    digester: Digester | None = None
    given: Mapping[str, str] | None = None

    def __str__(self) -> str:
        is_member = self.data is not None and self.path != self.name
        return f"{self.path}: {self.name}" if is_member else self.path

    @property
    def file_name(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def folders(self) -> tuple[str, ...]:
        """The folders above it, from the input's own folder down."""
        return (self.root, *self.name.split("/")[:-1])

    @property
    def lineage(self) -> tuple[str, ...]:
        """The folders that its split and class come from, however the input was spelled."""
        return (*self.above, *self.folders)

    @property
    def unpacked_path(self) -> str:
        """Its path, with an archive taken for a folder."""
        return self.path if self.data is None else unpacked_path(self.path, self.name)

    @property
    def weight(self) -> int:
        """The bytes of input that it stands for."""
        return self.span[1] - self.span[0] if self.span else self.size

    def open(self, stop: int | None = None) -> IO[bytes]:
        """Nothing from `stop` on will be read, so an object is not fetched beyond it."""
        if self.data is not None:
            return io.BytesIO(self.data)

        def open_file() -> IO[bytes]:
            file = storage.open_read(self.path, stop)
            return self.digester.wrap(file) if self.digester else file

        return read_failures.opened(self.path, open_file)

    def read(self) -> bytes:
        if self.data is not None:
            return self.data
        if self.size > limits.MEMBER:
            raise JobError(
                f"{self}: {limits.over(f'a file of {self.size:,} bytes', limits.MEMBER)}"
            )
        with read_failures.reading(self.path):
            data = storage.read(self.path)
        if self.digester:
            self.digester.offer(0, memoryview(data))
        return data

    def lines(self) -> Iterator[tuple[int, str]]:
        """Its lines, numbered from 1, whatever the encoding and the line endings."""
        with self.open() as file:
            yield from text.read_lines(file, str(self))

    def text(self) -> str:
        return text.decode_text(self.read(), str(self))

    def to_json(self) -> list[Any]:
        parts = [part.to_json() for part in self.parts]
        return [*(getattr(self, name) for name in _PLANNED_FIELDS), parts]

    @classmethod
    def from_json(cls, entry: Sequence[Any]) -> "Source":
        parts = [cls.from_json(part) for part in entry[-1]]
        return cls(**dict(zip(_PLANNED_FIELDS, entry)), parts=parts)


def unpacked_path(archive: str, member: str) -> str:
    return f"{ARCHIVE_ENDING.sub('', archive)}/{member}"


_PLANNED_FIELDS = (
    *("name", "path", "size", "modified", "root", "is_archive", "span", "details"),
    *("above", "known_by"),
)
