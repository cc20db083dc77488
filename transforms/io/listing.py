"""From the files, folders and globs of `--input` to a sorted list of sources."""

import fnmatch
import functools
import glob
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence

from schemas.errors import JobError
from shardmill.locations import is_url
from transforms.io import storage
from transforms.io.sources import Source


def is_hidden(name: str) -> bool:
    """Whether a relative path is, or lies in, something that a file manager left behind."""
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


def list_inputs(inputs: Sequence[str], output: str) -> tuple[list[Source], list[Source]]:
    """The files that were named or matched, and the files found in folders; each file once."""
    named: dict[str, Source] = {}
    found: dict[str, Source] = {}
    real_folder = functools.cache(lambda path: path if is_url(path) else os.path.realpath(path))
    # The shortest path comes first, so that a file's name does not depend on the flags' order.
    for given in sorted(inputs, key=lambda path: (len(path), path)):
        matched = False
        for source, is_named in _expand(given, output):
            matched = True
            folder, name = posixpath.split(source.path)
            key = f"{real_folder(folder)}/{name}"
            if is_named:
                named.setdefault(key, found.pop(key, source))
            elif key not in named:
                found.setdefault(key, source)
        if not matched:
            raise JobError(f"{given}: {_why_nothing(given)}. Check --input.")
    return in_order(named.values()), in_order(found.values())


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

    def skip(path: str) -> bool:
        return path == output or is_hidden(posixpath.basename(path))

    for entry in storage.walk(folder, skip):
        in_output = entry.path.startswith(f"{output}/")
        if not in_output and not is_hidden(entry.path[len(folder) :].lstrip("/")):
            yield _source(entry, base or folder)


def _expand(path: str, output: str) -> Iterator[tuple[Source, bool]]:
    if entry := storage.entry(path):
        yield _source(entry, posixpath.dirname(path)), True
        return
    # A name that exists is never a pattern, whatever characters it has.
    base, patterns = _split_pattern(path)
    if not patterns:
        yield from ((source, False) for source in files_in(path, output))
        return
    for source in files_in(base, output) if is_url(base) else _candidates(base, patterns, output):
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


def _candidates(base: str, patterns: list[str], output: str) -> Iterator[Source]:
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
    return Source(name, entry.path, entry.size, entry.modified, root=posixpath.basename(base))


def _why_nothing(path: str) -> str:
    if not is_url(path) and os.path.isdir(path):
        return "the folder has no files"
    return "the pattern matches nothing" if glob.has_magic(path) else "no such file or folder"
