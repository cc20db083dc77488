"""From the files, folders and globs of `--input` to a sorted list of sources."""

import fnmatch
import glob
import itertools
import json
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence

from schemas import splits
from schemas.errors import JobError
from schemas.warnings import DataWarning
from shardmill import storage
from shardmill.storage import is_local
from transforms.io.sources import Source


def is_hidden(name: str) -> bool:
    """Whether a relative path is, or lies in, something that a file manager left behind."""
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def list_inputs(inputs: Sequence[str], output: str) -> tuple[list[Source], list[Source]]:
    """The files that were named or matched, and the files found in folders; each file once."""
    named: dict[str, Source] = {}
    found: dict[str, Source] = {}
    real = RealPaths()
    real_output = f"{real.folder(output)}/"
    # The shortest path comes first, so that a file's name does not depend on the flags' order.
    inputs = sorted(inputs, key=lambda path: (len(path), path))
    files = {path: entry for path in inputs if (entry := storage.entry(path))}
    # A shell may have expanded a pattern. What it matched is read as the pattern would be.
    shared = _shared_folder(list(files))
    siblings = [path for path in inputs if path not in files]
    shared_by_folders = (
        _shared_folder(siblings) if len({p.count("/") for p in siblings}) == 1 else None
    )
    for given in inputs:
        if given in files:
            matches: Iterable[tuple[Source, bool]] = [
                (_source(files[given], shared or posixpath.dirname(given)), True)
            ]
        else:
            matches = _files_matching(given, output)
        matched = False
        for source, is_named in matches:
            if real.file(source.path).startswith(real_output):
                continue
            matched = True
            source.above = _split_folders_above(
                source, None if given in files else shared_by_folders
            )
            key = real.in_real_folder(source.path)
            if is_named:
                named.setdefault(key, found.pop(key, source))
            elif key not in named:
                found.setdefault(key, source)
        if not matched:
            is_output = f"{real.file(given)}/".startswith(real_output)
            cause = "it lies in the output folder" if is_output else _why_nothing(given)
            raise JobError(f"{given}: {cause}. Check --input.")
    return in_order(named.values()), in_order(found.values())


def _shared_folder(paths: Sequence[str]) -> str | None:
    """The deepest folder above all of several paths, if they are on one disk or in one bucket."""
    levels = zip(*(path.split("/")[:-1] for path in paths))
    shared = "/".join(names[0] for names in itertools.takewhile(lambda n: len({*n}) == 1, levels))
    return shared if len(paths) > 1 and shared and not shared.endswith("/") else None


def _split_folders_above(source: Source, shared: str | None) -> list[str]:
    """A split's folder counts from above the input if it is the file's grandparent, as in
    `--input g/test/cat`, or lies between the folders that were given, as in `--input g/*/*`.
    """
    folders = source.path.split("/")[:-1]
    reach = len(folders) - shared.count("/") if shared else 0
    above = splits.from_the_split_down(folders[-max(reach, 2) : -len(source.folders)])
    if above and reach < 2 and above[0].lower().startswith("dev"):
        # Many people keep all their work in ~/dev. As a split it has training data beside it.
        return above if _has_training_folder("/".join(folders[:-2])) else []
    return above


def _has_training_folder(folder: str) -> bool:
    return any(os.path.isdir(f"{folder}/{name}") for name in ("train", "training"))


def in_order(sources: Iterable[Source]) -> list[Source]:
    return sorted(sources, key=lambda source: (source.name, source.path))


def single_file(path: str, option: str) -> Source:
    """A file that an option names."""
    entry = storage.entry(storage.absolute(path))
    if entry is None:
        raise JobError(f"{path}: no such file. Check {option}.")
    return _source(entry, posixpath.dirname(entry.path))


def files_in(folder: str, output: str, base: str | None = None) -> Iterator[Source]:
    """The files below a folder that are not hidden, and not in the job's own output."""

    real = RealPaths()

    def skip(path: str) -> bool:
        return real.folder(path) == real.folder(output) or is_hidden(posixpath.basename(path))

    for entry in storage.walk(folder, skip):
        in_output = entry.path.startswith(f"{output}/")
        if not in_output and not is_hidden(entry.path[len(folder) :].lstrip("/")):
            yield _source(entry, base or folder)


def _files_matching(path: str, output: str) -> Iterator[tuple[Source, bool]]:
    # A name that exists is never a pattern, whatever characters it has.
    base, patterns = _split_pattern(path)
    if not patterns:
        yield from ((source, False) for source in files_in(path, output))
        return
    for source in (
        files_in(base, output) if not is_local(base) else _local_candidates(base, patterns, output)
    ):
        parts = source.name.split("/")
        if _matches(parts, patterns):
            yield source, patterns[-1] != "**"
        elif any(_matches(parts[:depth], patterns) for depth in range(1, len(parts))):
            yield source, False


def _split_pattern(path: str) -> tuple[str, list[str]]:
    """The longest start of `path` that is a real folder or has no wildcard, and the rest."""
    base, patterns = path, list[str]()
    while glob.has_magic(base) and next(storage.walk(base), None) is None:
        base, last = posixpath.split(base)
        patterns.insert(0, last)
    return base, patterns


def _local_candidates(base: str, patterns: list[str], output: str) -> Iterator[Source]:
    for path in glob.iglob("/".join([glob.escape(base), *patterns]), recursive=True):
        if entry := storage.entry(path):
            if not path.startswith(f"{output}/") and not is_hidden(path[len(base) :].lstrip("/")):
                yield _source(entry, base)
        elif patterns[-1] != "**":
            yield from files_in(path, output, base)


def _matches(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    if not parts or not patterns:
        return not parts and not patterns
    if patterns[0] == "**":
        return any(_matches(parts[depth:], patterns[1:]) for depth in range(len(parts) + 1))
    return fnmatch.fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])


def _source(entry: storage.Entry, base: str) -> Source:
    name = entry.path[len(base) :].lstrip("/")
    source = Source(name, entry.path, entry.size, entry.modified, root=posixpath.basename(base))
    if entry.size or entry.modified:  # a link to nothing has neither
        source.known_by = "content"
    return source


def _why_nothing(path: str) -> str:
    if is_local(path) and os.path.isdir(path):
        return "the folder has no files"
    return "the pattern matches nothing" if glob.has_magic(path) else "no such file or folder"


def split_out_of_reach(inputs: Sequence[str], sources: Sequence[Source]) -> Iterator[DataWarning]:
    """A shell's list of files does not tell whether the pattern began in the folder above them."""
    for source in sources[:1] if len(inputs) > 1 and sources[0].path in inputs else ():
        *_, outer = ["", *source.path.split("/")[: -1 - len(source.lineage)]]
        if splits.from_folder(outer) and not splits.from_the_split_down(source.lineage):
            message = (
                f"the folder {outer} lies above all the files that were given, so it names no "
                "split. If it is one, pass the folder, or the pattern in quotes, as --input."
            )
            yield DataWarning("split_above_input", message)


# Symbolic links: a file that has several paths is one file.


class RealPaths:
    """Resolves each folder once."""

    def __init__(self) -> None:
        self._folders: dict[str, str] = {}

    def folder(self, path: str) -> str:
        if path not in self._folders:
            self._folders[path] = storage.real_path(path)
        return self._folders[path]

    def in_real_folder(self, path: str) -> str:
        """In its real folder, under its own name."""
        folder, name = posixpath.split(path)
        return f"{self.folder(folder)}/{name}"

    def file(self, path: str) -> str:
        return storage.real_path(path) if storage.is_link(path) else self.in_real_folder(path)


def without_second_paths(sources: Sequence[Source]) -> tuple[list[Source], list[str]]:
    """The sources with each file once, under its own name if it is listed by that, and the links
    that were left out. A link stays where planning gave it another meaning, such as a tile's id.
    """
    links = {source for source in sources if source.known_by and storage.is_link(source.path)}
    if not links:
        return list(sources), []
    real = RealPaths()
    first: dict[tuple[str, str], str] = {}
    left_out = set()
    for source in sorted(sources, key=lambda source: source in links):
        key = real.file(source.path), json.dumps(source.details)
        if first.setdefault(key, source.path) != source.path and source in links:
            left_out.add(source.path)
    return [source for source in sources if source.path not in left_out], sorted(left_out)
