"""The pieces of an input, and their grouping into units of work."""

import dataclasses
import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from schemas import limits
from schemas.errors import JobError
from transforms.io import storage, text

UNIT_BYTES = 32 << 20
UNIT_FILES = 1000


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
    def weight(self) -> int:
        """The bytes of input that it stands for."""
        return self.span[1] - self.span[0] if self.span else self.size

    def open(self) -> IO[bytes]:
        return storage.open_read(self.path) if self.data is None else io.BytesIO(self.data)

    def read(self) -> bytes:
        if self.data is not None:
            return self.data
        if self.size > limits.MEMBER:
            raise JobError(
                f"{self}: {limits.over(f'a file of {self.size:,} bytes', limits.MEMBER)}"
            )
        return storage.read(self.path)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Its lines, numbered from 1, whatever the encoding and the line endings."""
        with self.open() as file:
            yield from text.read_lines(file, str(self))

    def text(self) -> str:
        return text.decode_text(self.read(), str(self))

    def to_json(self) -> list[Any]:
        return [getattr(self, name) for name in _LISTED_FIELDS]


_LISTED_FIELDS = [field.name for field in dataclasses.fields(Source)][:-1]


@dataclasses.dataclass(frozen=True)
class Unit:
    """Sources that are decoded, staged and committed together.

    Attributes:
        id: A digest of the sources and of all that decoding them depends on.
        order: Sorts units the same way in every run.
        weight: Bytes of input, for the progress bar.
        unused: An archive's members that the job has no use for.
    """

    id: str
    order: str
    weight: int
    sources: Sequence[Source]
    unused: Sequence[str] = ()


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def into_units(sources: Sequence[Source], decoding_digest: str) -> list[Unit]:
    """Groups small files. The result depends on the input and options alone, not on the workers."""
    total = sum(source.weight for source in sources)
    target = min(max(1 << (total // 64).bit_length(), 1 << 19), UNIT_BYTES)
    return [
        Unit(
            digest(decoding_digest, [source.to_json() for source in group])[:20],
            f"{group[0].name}\0{group[0].path}\0{group[0].span}",
            sum(source.weight for source in group),
            group,
        )
        for group in _groups(sources, target)
    ]


def _groups(sources: Sequence[Source], target: int) -> Iterator[list[Source]]:
    group: list[Source] = []
    weight = 0
    for source in sources:
        if source.is_archive:
            yield [source]
            continue
        if group and (weight + source.weight > target or len(group) == UNIT_FILES):
            yield group
            group, weight = [], 0
        group.append(source)
        weight += source.weight
    if group:
        yield group
