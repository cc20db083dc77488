"""What a format of `shardmill convert` implements, and the description that it is given."""

import abc
import dataclasses
from collections.abc import Iterable, Mapping
from typing import IO, Any, ClassVar

from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest

# Some records, as `iter_examples` gives a batch. Each feature is an array with a row for each
# record, or a list of arrays if its length varies. A string is `bytes`, which need not be UTF-8.
Batch = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class ConvertedFile:
    """A file that holds the records of one shard.

    Attributes:
        path: The file's path, relative to the output folder.
    """

    path: str
    num_records: int
    num_bytes: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class ConvertedSplit:
    """A split as other tools see it. It has at least one record, and shares no file.

    Attributes:
        name: The new name, such as `train_all`. It has only ASCII letters, digits and `_`.
        source: The split's name in the manifest, such as `train/all`.
        features: The converted features, in the order of the columns. Their `dtype` and `shape`
            are those of the converted values. Their encoding and scale are already applied.
        files: The files, in the order of their records.
        binary: The string features of which some value, in any converted split, is not UTF-8.
    """

    name: str
    source: str
    features: dict[str, Feature]
    files: tuple[ConvertedFile, ...]
    binary: frozenset[str] = frozenset()

    @property
    def num_records(self) -> int:
        return sum(file.num_records for file in self.files)

    @property
    def num_bytes(self) -> int:
        return sum(file.num_bytes for file in self.files)


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The converted splits of one version of a data set."""

    manifest: Manifest
    splits: tuple[ConvertedSplit, ...]


class Format(abc.ABC):
    """A file format of other tools. An instance is pickled for the workers.

    Attributes:
        name: The value of `--format`.
        holds_several_schemas: Whether the splits in one folder may differ in the names, dtypes
            or shapes of their features.
    """

    name: ClassVar[str]
    holds_several_schemas: ClassVar[bool] = False

    def check(self, features: Mapping[str, Feature]) -> None:  # noqa: B027
        """Raises `UsageError` if a library is missing, or the format cannot hold these features."""

    def with_binary(self, names: frozenset[str]) -> "Format":
        """Returns the format that writes these string features as bytes, and not as text.

        If it differs from this one, the shards are converted again with it.
        """
        return self

    @abc.abstractmethod
    def file_name(self, split: str, index: int, count: int) -> str:
        """Returns the relative path of file number `index`, of the `count` files of a split."""

    @abc.abstractmethod
    def write(
        self, file: IO[bytes], features: Mapping[str, Feature], batches: Iterable[Batch]
    ) -> None:
        """Writes one shard's records, at least one. The same batches must give the same bytes.

        Args:
            file: An open file, which cannot seek. The caller closes it.
        """

    @abc.abstractmethod
    def describe(self, conversion: Conversion) -> dict[str, bytes]:
        """Returns the content of the files that describe a conversion, by their relative paths.

        They are written in this order, so the file that a tool opens first must be the last.
        """
