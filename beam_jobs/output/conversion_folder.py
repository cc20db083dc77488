"""The output folder of `shardmill convert`: checks that it is ours, and publishes files in it.

Other tools have no manifest that could be replaced in one step. Many of them read whichever files
match a pattern, and would take half of a split for the whole. So before any file changes, each
split's first file and the describing files become placeholders, which no tool can parse. The real
files replace the placeholders last. That works on every store.

A hidden record lists the files that conversions have written. No other file is ever deleted.
"""

import dataclasses
import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence

from schemas.errors import JobError, UsageError
from shardmill import storage
from shardmill.errors import ManifestError, NewerFormatError
from shardmill.format.manifest import STAGING_NAME, read_manifest
from shardmill.storage import join
from transforms.converting.formats import Conversion
from transforms.io.listing import is_hidden

RECORD_NAME = ".shardmill-conversion.json"
_STAGING_NAME = ".shardmill-converting"
# The dashes make Hugging Face take the sentence for a card's metadata, which it then refuses.
_PLACEHOLDER = b"---\nThis conversion is unfinished. Run `shardmill convert` again.\n---\n"


@dataclasses.dataclass(frozen=True)
class _Record:
    """What conversions have written into a folder.

    Attributes:
        files: The relative paths of all their files.
        key_files: The files without which no tool opens the folder, in the order of writing.
    """

    is_finished: bool
    files: list[str]
    key_files: list[str]


@dataclasses.dataclass(frozen=True)
class ConversionFolder:
    """The folder or URL that `shardmill convert --output` names."""

    path: str

    @property
    def staging(self) -> str:
        return join(self.path, _STAGING_NAME)

    def check_place(self) -> None:
        """Raises `UsageError` if the folder is a file, or is a data set or lies inside one."""
        if storage.exists(self.path):
            raise UsageError(f"--output {self.path} is a file, not a folder.")
        for folder in _folders_up_from(storage.real_path(self.path)):
            if _is_data_set(folder):
                raise UsageError(
                    f"--output {self.path} would write into the data set {folder}. Choose a "
                    "folder outside it."
                )

    def check_content(self, overwrite: bool) -> None:
        """Raises `UsageError` unless the folder is empty, or has a conversion that may go."""
        record = self._record()
        if record and record.is_finished and not overwrite:
            raise UsageError(
                f"{self.path} already has a conversion. Pass --overwrite to replace it."
            )
        if not record and (foreign := next(iter(self._visible_files()), None)):
            raise UsageError(
                f"{self.path} is not the output of a conversion and has other content, such as "
                f"{foreign}. It is never cleared, not even with --overwrite. Choose a new or empty "
                "folder."
            )

    def check_are_free(self, names: Iterable[str]) -> None:
        """Raises `UsageError` if one of these names is that of a file which is not ours."""
        record = self._record()
        foreign = set(self._visible_files()) - set(record.files if record else ())
        if taken := sorted(foreign.intersection(names)):
            raise UsageError(
                f"{join(self.path, taken[0])} is in the way, and no conversion wrote it. Move it, "
                "or choose another --output. Nothing was changed."
            )

    def publish(
        self, conversion: Conversion, staged: Mapping[str, str], described: Mapping[str, bytes]
    ) -> None:
        """Replaces the folder's conversion, so that no tool ever opens a part or a mixture.

        Args:
            staged: The staged path of each of the conversion's files, by its final name.
            described: The describing files, from `Format.describe`.
        """
        sizes = {file.path: file.num_bytes for split in conversion.splits for file in split.files}
        first_files = [split.files[0].path for split in conversion.splits]
        new = _Record(True, sorted([*sizes, *described]), [*first_files, *described])
        self.check_are_free(new.files)
        self._make_room(new)

        def place(name: str) -> None:
            if storage.size(staged[name]) != sizes[name]:
                raise JobError(f"{staged[name]}: this staged file was cut. Convert again.")
            storage.put_in_place(staged[name], join(self.path, name), sizes[name])

        for names in (sorted(set(sizes) - set(first_files)), first_files):
            storage.map_in_parallel(place, names, self.path)
            self._flush_folders_of(names)
        for name, data in described.items():
            self._write(name, data)
        self._write_record(new)

    def clear_staging(self) -> None:
        storage.delete_tree(self.staging)

    def _make_room(self, new: _Record) -> None:
        """Puts placeholders at the old and the new key files, and then deletes the old files."""
        old = self._record() or _Record(False, [], [])
        key_files = list(dict.fromkeys([*new.key_files, *old.key_files]))
        self._write_record(_Record(False, sorted({*old.files, *new.files}), key_files))
        for name in dict.fromkeys(reversed([*new.key_files, *old.key_files])):
            self._write(name, _PLACEHOLDER)
        self._flush_folders_of(key_files)
        storage.delete_all(self.path, sorted(set(old.files) - set(key_files)))
        storage.delete_all(self.path, sorted(set(key_files) - set(new.key_files)))
        storage.remove_empty_folders(self.path, old.files)

    def _record(self) -> _Record | None:
        path = join(self.path, RECORD_NAME)
        try:
            record = _Record(**json.loads(storage.read(path)))
            if not all(map(_is_inside, [*record.files, *record.key_files])):
                raise ValueError("it names a file outside the folder")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} is damaged ({error}), so it is not known which files a conversion wrote. "
                "Delete the folder, or choose another --output."
            ) from None
        return record

    def _write_record(self, record: _Record) -> None:
        self._write(RECORD_NAME, json.dumps(dataclasses.asdict(record), indent=1).encode())
        storage.flush(self.path)

    def _write(self, name: str, data: bytes) -> None:
        storage.replace(join(self.path, name), data, self.staging)

    def _flush_folders_of(self, names: Sequence[str]) -> None:
        for folder in {posixpath.dirname(name) for name in names}:
            storage.flush(join(self.path, folder))

    def _visible_files(self) -> list[str]:
        """Returns the relative paths of the files that are not hidden."""
        found = storage.walk(self.path, lambda folder: posixpath.basename(folder) == "lost+found")
        names = (entry.path.removeprefix(join(self.path, "")) for entry in found)
        return [name for name in names if not is_hidden(name)]


def _is_inside(name: str) -> bool:
    return not {"", ".."} & set(name.split("/"))


def _folders_up_from(path: str) -> Iterator[str]:
    """Yields a folder and each folder above it, up to the root or the bucket."""
    while path and not path.endswith((":", "/")):
        yield path
        path = posixpath.dirname(path)


def _is_data_set(folder: str) -> bool:
    """Tells whether a folder has a data set, or a job has begun to write one there."""
    try:
        if not storage.exists(join(folder, STAGING_NAME, "README")):
            read_manifest(folder)
    except NewerFormatError:
        return True
    except (OSError, ManifestError):  # a folder above may be closed, or have another's manifest
        return False
    return True
