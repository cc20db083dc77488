"""Defines `Source`, the piece of input that a job's decoder reads."""

import dataclasses
import io
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import IO, Any, Literal, NamedTuple

from schemas import limits
from schemas.errors import JobError
from shardmill import storage
from transforms.io import read_failures, text
from transforms.io.compressed_list import CompressedList
from transforms.io.digests import Digester

ARCHIVE_ENDING = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz|zip)$", re.IGNORECASE)


class Fetch(NamedTuple):
    """A request for a whole file. It fails if the file is no longer as it was listed."""

    path: str
    content: Future[bytes]

    def succeeds(self) -> bool:
        """Waits for the request, and returns whether it has given the listed file's bytes."""
        return not self.content.cancelled() and self.content.exception() is None


@dataclasses.dataclass(eq=False, slots=True)
class Source:
    """One piece of a job's input: a file, a part of a file, or a member of an archive.

    A job gets its sources from shardmill, and reads each with `lines`, `text`, `read` or `open`. To
    try a decoder on bytes that are in memory, make a source yourself:

        source = Source("train/a.csv", "train/a.csv", size=4, data=b"1,2\\n")
        assert list(source.lines()) == [(1, "1,2")]

    Args:
        name: The path relative to the input folder or within the archive. Together with the seed,
            it decides where the source's records go in the shards.
        path: The whole path of the file, or of the archive that holds the member.
        size: The size in bytes.
        modified: The file's modification time, in seconds since 1970.
        root: The name of the folder or archive that `name` is relative to.
        is_archive: The file is an archive, whose members become sources while it is read.
        span: A start and a stop in bytes. Only the records that start between them belong to this
            source.
        details: Whatever the job's `plan` wants to tell its `decode` about this source. It is
            stored as JSON.
        data: The content, if the source is an archive's member.
        above: The folders above `root` that decide the split, outermost first.
        known_by: How a later run recognizes the file. `content` means by its digest. `time` means
            by its size and modification time, which is for a file that is only read in windows. It
            is None for a source that a job has made itself.
        parts: The files that the source consists of, if `path` is a folder.
        digest: The digest of `data`.
        digester: Computes the file's digest from the bytes that the decoder reads.
        given: The `label`, `split`, `group` and other fields that the file's name or a table gives
            to this source.
        root_is_one_of_several: Whether `root` is one of several folders that were given as input.
        fetch: The request for the file's content, if that is fetched ahead from an object store.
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
    root_is_one_of_several: bool = False
    fetch: Fetch | None = None

    def __str__(self) -> str:
        is_member = self.data is not None and self.path != self.name
        return f"{self.path}: {self.name}" if is_member else self.path

    @property
    def address(self) -> str:
        """Where the file is fetched from. A signed URL is kept out of `path`, which is recorded."""
        return str((self.details or {}).get("signed_url", self.path))

    @property
    def side_paths(self) -> Sequence[str]:
        """The side files that bear only on the sources which list them, such as a patch's masks."""
        paths: Sequence[str] = (self.details or {}).get("side_paths", ())
        return paths

    @property
    def file_name(self) -> str:
        """The last part of `name`, such as `a.csv` for `train/a.csv`."""
        return self.name.rpartition("/")[2]

    @property
    def folders(self) -> tuple[str, ...]:
        """The folders from `root` down to the file, such as `("data", "train")`."""
        return (self.root, *self.name.split("/")[:-1])

    @property
    def lineage(self) -> tuple[str, ...]:
        """The folders that decide the split and the class: those in `above`, then `folders`."""
        return (*self.above, *self.folders)

    @property
    def unpacked_path(self) -> str:
        """The whole path, as if an archive were a folder: `har/a.csv` for `a.csv` in `har.zip`."""
        return self.path if self.data is None else unpacked_path(self.path, self.name)

    @property
    def weight(self) -> int:
        """How many bytes of input the source stands for: those of its span, or else all."""
        return self.span[1] - self.span[0] if self.span else self.size

    def open(self, stop: int | None = None) -> IO[bytes]:
        """Opens the source as a binary file in which you can seek.

            with source.open() as file:
                header = file.read(44)

        Args:
            stop: A promise that nothing will be read from this byte on, so that an object store
                need not send the rest.
        """
        if (content := self._in_memory()) is not None:
            return io.BytesIO(content)

        def open_file() -> IO[bytes]:
            file = storage.open_read(self.path, stop)
            return self.digester.wrap(file) if self.digester else file

        return read_failures.opened(self.path, open_file)

    def read(self) -> bytes:
        """Returns the whole content as bytes. Use `open` for a file that may be large.

            values = np.frombuffer(source.read(), "<f4")

        Raises:
            JobError: The file is larger than 256 MiB.
        """
        if (content := self._in_memory()) is not None:
            return content
        if self.size > limits.MEMBER:
            raise JobError(
                f"{self}: {limits.over(f'a file of {self.size:,} bytes', limits.MEMBER)}"
            )
        with read_failures.reading(self.path):
            data = storage.read(self.path)
        if self.digester:
            self.digester.offer(0, memoryview(data))
        return data

    def _in_memory(self) -> bytes | None:
        """Returns the content of a member or of a file that is fetched ahead, and else None."""
        # A job may have copied the source with another path, to read a file beside this one.
        if self.data is None and self.fetch and self.fetch.path == self.path:
            with read_failures.reading(self.path):
                return self.fetch.content.result()
        return self.data

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yields each line's number, counted from 1, and its text without the line ending.

        The encoding is recognized, and any kind of line ending is accepted.

            for number, line in source.lines():
                cells = line.split(",")
        """
        with self.open() as file:
            yield from text.read_lines(file, str(self))

    def text(self) -> str:
        """Returns the whole content as text, which is decoded in the same way as by `lines`.

        settings = json.loads(source.text())
        """
        return text.decode_text(self.read(), str(self))

    def to_json(self) -> list[Any]:
        """Returns the fields that planning sets, as a list that `from_json` reads back."""
        parts = [part.to_json() for part in self.parts]
        return [*_planned_values(self), parts]

    @classmethod
    def from_json(cls, entry: Sequence[Any]) -> "Source":
        """Returns the source that `to_json` has described.

            copy = Source.from_json(source.to_json())

        Args:
            entry: The result of `to_json`.
        """
        source = cls(*entry[:-4])
        source.above, source.known_by, source.root_is_one_of_several, parts = entry[-4:]
        source.parts = [cls.from_json(part) for part in parts]
        return source


class ListedSource(Source):
    """A source whose name is the end of its path, so that it need not hold that text twice.

    A listing may have millions of sources. In place of the name, each holds where the name starts.

    Attributes:
        plain_path: The path, if the listing has found that it is no symbolic link. A copy that
            `dataclasses.replace` has made lacks this attribute.
    """

    __slots__ = ("plain_path",)
    plain_path: str | None
    # These are the slots of `Source` that the properties below stand in front of.
    _held_name: Any = vars(Source)["name"]
    _held_path: Any = vars(Source)["path"]

    @classmethod
    def below(cls, folder: str, entry: storage.Entry, root: str) -> "ListedSource":
        """Returns the source for a listed file, with its name relative to `folder`."""
        source = cls("", entry.path, entry.size, entry.modified, root)
        name = entry.path[len(folder) :].lstrip("/")
        # An object's key may have doubled slashes or a `.` between slashes. Neither is a folder.
        if "//" in name or "./" in name:
            source.name = plain_name(name)
        else:
            source._held_name = len(entry.path) - len(name)
        source.plain_path = None if entry.is_link else entry.path
        return source

    def _get_name(self) -> str:
        held = self._held_name
        name: str = self._held_path[held:] if isinstance(held, int) else held
        return name

    def _set_path(self, path: str) -> None:
        if isinstance(self._held_name, int):  # the name must not change with the path
            self.name = self.name
        self._held_path = path

    name = property(_get_name, _held_name.__set__)
    path = property(operator.attrgetter("_held_path"), _set_path)


class SourceList(CompressedList[Source]):
    """Planned sources, in little memory. It keeps the fields that `Source.to_json` keeps."""

    to_row = staticmethod(Source.to_json)
    from_row = staticmethod(Source.from_json)


def is_link(source: Source) -> bool:
    """Tells whether a source's path is a symbolic link.

    The disk is not asked if the listing has already found a plain file at that path.
    """
    return getattr(source, "plain_path", None) != source.path and storage.is_link(source.path)


def plain_name(name: str) -> str:
    """Returns a relative path without empty parts and `.` parts, so `./a//b` becomes `a/b`."""
    return "/".join([part for part in name.split("/") if part not in ("", ".")])


def unpacked_path(archive: str, member: str) -> str:
    """Returns a member's path as if its archive were a folder, without the archive's ending."""
    return f"{ARCHIVE_ENDING.sub('', archive)}/{member}"


_planned_values = operator.attrgetter(
    *("name", "path", "size", "modified", "root", "is_archive", "span", "details"),
    *("above", "known_by", "root_is_one_of_several"),
)
