"""Which of a data set's inputs a file is, if any. No I/O."""

from collections.abc import Collection, Iterable

from beam_jobs.output.contents import InputFile
from shardmill.locations import is_url
from transforms.io.packed.known_members import content_key


class Holdings:
    """`present` has the paths of this run's input."""

    def __init__(self, files: Iterable[InputFile], present: Collection[str]) -> None:
        self._by_path: dict[str, InputFile] = {}
        self._by_content: dict[str, InputFile] = {}
        self._undigested: dict[tuple[str, int], list[InputFile]] = {}
        for file in files:
            self._by_path[file.path] = file
            for name in file.file_names:
                if file.digest:
                    key = content_key(name, file.folder, file.digest, file.records != 0)
                    self._by_content.setdefault(key, file)
                elif file.path not in present:
                    self._undigested.setdefault((name, file.size), []).append(file)

    def at(self, path: str) -> InputFile | None:
        """What was last seen there."""
        return self._by_path.get(path)

    def untouched(self, file: InputFile) -> InputFile | None:
        """The entry that has this file's path, size and time, which saves reading it."""
        known = self.at(file.path)
        return (
            known if known and (known.size, known.modified) == (file.size, file.modified) else None
        )

    def same_as(self, file: InputFile) -> InputFile | None:
        if known := self.untouched(file):
            return known
        for name in sorted(file.file_names) if file.digest else ():
            for gave_records in (True, False):
                key = content_key(name, file.folder, str(file.digest), gave_records)
                if key in self._by_content:
                    return self._by_content[key]
        here = self.at(file.path)
        alike = [here] if here and not here.digest and here.size == file.size else []
        return next((k for k in (*alike, *self.look_alikes(file)) if _is_same_time(k, file)), None)

    def look_alikes(self, file: InputFile) -> list[InputFile]:
        """Entries without a digest that have left the input, and have this file's name and size."""
        return [
            known
            for name in sorted(file.file_names)
            for known in self._undigested.get((name, file.size), ())
            if f"/{known.name}".endswith(f"/{file.name}")
            or f"/{file.name}".endswith(f"/{known.name}")
        ]


def _is_same_time(known: InputFile, file: InputFile) -> bool:
    gap = abs(known.modified - file.modified)
    if known.lineage is None and is_url(file.path) and known.path == file.path:
        # Format 1 has an object's time as if it were local time, in a zone that is not known.
        return gap < 15 * 3600 and abs(gap - 900 * round(gap / 900)) < 1
    return gap == 0 or (gap < 2 and file.modified % 1 == 0)  # tar and ZIP round times
