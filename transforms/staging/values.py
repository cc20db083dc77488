"""Values and lists that are kept in staging, so that only their paths travel through the pipeline.

That keeps the pipeline's graph the same size for any input, and the local runner's memory small.
A value is stored as JSON with a checksum. A list that may be too long for memory is stored as a
GZIP file of JSON lines.
"""

import dataclasses
import functools
import hashlib
import json
import typing
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, Any, Generic, TypeVar

from cattrs.preconf.json import make_converter
from isal import isal_zlib

from schemas.dataset import Schema
from shardmill import storage
from shardmill.format.features import Feature, features_from_json, features_to_json
from shardmill.format.inflate import StreamError, inflated
from transforms.io.compressed_list import CompressedList
from transforms.io.sources import Source, SourceList
from transforms.staging.folder import DamagedStagingError, Staging, append_checksum, strip_checksum

_T = TypeVar("_T")
_PENDING_BYTES = 1 << 16  # a `LineFile` collects this much text before it compresses any


@dataclasses.dataclass(frozen=True)
class StagedValue(Generic[_T]):
    """A small handle of a value in staging.

    The file's name holds a hash of its content, so a step that runs twice changes no file.

    Attributes:
        kind: The value's type, such as `Tally` or `list[Unit]`.
    """

    path: str
    kind: Any

    def load(self) -> _T:
        """Returns the value. The callers in one process share it, so they must not change it."""
        value: _T = _load(self)
        return value


def stage_value(staging: Staging, name: str, value: _T, kind: type[_T]) -> StagedValue[_T]:
    """Writes a value of the type `kind` into staging, and returns the handle that loads it."""
    files = PendingFiles(staging)
    staged = files.add_value(name, value, kind)
    files.write()
    return staged


class PendingFiles:
    """Files whose paths in staging are known now, and which are written later.

    This is what lets a pipeline be built without writing anything.
    """

    def __init__(self, staging: Staging) -> None:
        self.staging = staging
        self._contents: dict[str, bytes] = {}

    def add(self, name: str, data: bytes) -> str:
        """Adds a file to the run's own subfolder, and returns its whole path."""
        self._contents[self.staging.path(name)] = data
        return self.staging.path(name)

    def add_value(self, name: str, value: _T, kind: type[_T]) -> StagedValue[_T]:
        """Adds a value, and returns the handle that loads it once it is written."""
        data = to_bytes(value, kind)
        path = self.add(f"{name}-{hashlib.sha256(data).hexdigest()[:16]}.json", data)
        return StagedValue(path, kind)

    def write(self) -> None:
        """Writes all the files that were added."""
        for path, data in self._contents.items():
            storage.write(path, data)


def to_bytes(value: _T, kind: type[_T]) -> bytes:
    """Returns the content of a staged file that holds a value of the type `kind`."""
    return append_checksum(
        json.dumps(_converter.unstructure(value, kind), allow_nan=False).encode()
    )


def to_plain(value: Any, kind: Any) -> Any:
    """Returns a value of the type `kind` as the dicts, lists and scalars that JSON has."""
    return json.loads(json.dumps(_converter.unstructure(value, kind)))


def from_plain(entry: Any, kind: type[_T]) -> _T:
    """Undoes `to_plain`."""
    return _converter.structure(entry, kind)


def read_value(path: str, kind: type[_T]) -> _T:
    """Reads a file that `to_bytes` made, or raises `DamagedStagingError`."""
    return _converter.structure(json.loads(strip_checksum(storage.read(path), path)), kind)


@functools.lru_cache(8)
def _load(staged: StagedValue[Any]) -> Any:
    return read_value(staged.path, staged.kind)


def _is_staged_value(kind: Any) -> bool:
    return typing.get_origin(kind) is StagedValue


def _is_compressed_list(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, CompressedList)


def _sources_to_json(sources: Sequence[Source]) -> Any:
    return (sources if isinstance(sources, SourceList) else SourceList(sources)).to_json()


def _counter_from_json(entry: dict[str, int], kind: Any) -> Counter[int]:
    return Counter(dict(zip(map(int, entry), entry.values())))  # the keys of JSON are strings


_converter = make_converter(detailed_validation=False)
_converter.register_unstructure_hook_func(_is_staged_value, lambda staged: staged.path)
_converter.register_structure_hook_func(
    _is_staged_value, lambda path, kind: StagedValue(path, typing.get_args(kind)[0])
)
# A split's `buckets` have up to 65,536 entries, and cattrs would convert them one at a time.
_converter.register_unstructure_hook_func(lambda kind: kind == Counter[int], dict)
_converter.register_structure_hook_func(lambda kind: kind == Counter[int], _counter_from_json)
_converter.register_unstructure_hook_func(_is_compressed_list, CompressedList.to_json)
_converter.register_structure_hook_func(_is_compressed_list, lambda e, kind: kind.from_json(e))
# The sources of the planned units stay compressed until a worker decodes them.
_converter.register_unstructure_hook_func(lambda kind: kind == Sequence[Source], _sources_to_json)
_converter.register_structure_hook_func(
    lambda kind: kind == Sequence[Source], lambda entry, _: SourceList.from_json(entry)
)
_converter.register_unstructure_hook(Source, Source.to_json)
_converter.register_structure_hook(Source, lambda entry, _: Source.from_json(entry))
_converter.register_unstructure_hook(Schema, Schema.to_json)
_converter.register_structure_hook(Schema, lambda entry, _: Schema.from_json(entry))
_converter.register_unstructure_hook(Feature, lambda f: features_to_json({f.name: f}))
_converter.register_structure_hook(Feature, lambda e, _: features_from_json(e).popitem()[1])


class LineFile:
    """Writes a GZIP file of JSON lines. The file is only created when the first line is added."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self._compressor = isal_zlib.compressobj(1, wbits=31)
        self._pending = bytearray()

    def add(self, line: Any) -> None:
        """Appends a value as one line of JSON."""
        self._file = self._file or storage.create(self._path)
        self._pending += json.dumps(line).encode() + b"\n"
        if len(self._pending) >= _PENDING_BYTES:
            self._file.write(self._compressor.compress(self._pending))
            self._pending.clear()

    def close(self) -> bool:
        """Finishes the file, and returns whether any line was added. It may be called twice."""
        if self._file and not self._file.closed:
            with self._file:
                self._file.write(self._compressor.compress(self._pending))
                self._file.write(self._compressor.flush())
        return self._file is not None


def inflated_blocks(path: str) -> Iterator[bytes]:
    """Yields the text of a `LineFile` in blocks, which need not end where a line ends.

    Raises:
        DamagedStagingError: The file does not match GZIP's own checksum.
    """
    with storage.open_read(path) as file:
        stream = inflated(file, "gzip")
        try:
            yield from iter(lambda: stream.read(1 << 20), b"")
        except StreamError:
            raise DamagedStagingError(path) from None
