"""Turns the files, folders and glob patterns of `--input` into a sorted list of sources."""

import fnmatch
import functools
import glob
import itertools
import json
import operator
import os
import posixpath
import sys
from collections.abc import Iterable, Iterator, Sequence

from schemas import splits
from schemas.errors import JobError, counted
from schemas.warnings import DataWarning
from shardmill import storage
from shardmill.storage import is_local
from transforms.io.sources import ListedSource, Source, is_link


def is_hidden(name: str) -> bool:
    """Returns whether any part of a relative path starts with a dot or is `__MACOSX`."""
    return "/." in f"/{name}" or "/__MACOSX/" in f"/{name}/"


def is_hidden_input(name: str) -> bool:
    """Returns whether an input file is hidden, as `is_hidden` does, but for `.` and `..`.

    An object's key or an archive's member may have those two as folders, and they hide nothing.
    """
    return is_hidden(name) and any(is_hidden(part) for part in {*name.split("/")} - {".", ".."})


def list_inputs(inputs: Sequence[str], output: str) -> tuple[list[Source], list[Source]]:
    """Lists the input files, each only once, under its path with the fewest linked folders.

    Args:
        inputs: The absolute paths of files and folders, and glob patterns.
        output: The job's output folder, whose files are never input.

    Returns:
        Two sorted lists. The first has the files that were named or that a pattern matched. The
        second has the files that were only found inside a folder.

    Raises:
        JobError: One of the inputs leads to no file.
    """
    named: dict[str, Source] = {}
    found: dict[str, Source] = {}
    real = RealPaths()
    real_output = f"{real.folder(output)}/"
    # The shortest path comes first, so that a file's name does not depend on the flags' order.
    inputs = sorted(inputs, key=lambda path: (len(path), path))
    files = {path: entry for path in inputs if (entry := storage.entry(path))}
    # A shell may have expanded a pattern. Its matches get the names that the pattern would give.
    shared = _shared_folder(list(files))
    folders = [path for path in inputs if path not in files]
    are_equally_deep = len({path.count("/") for path in folders}) == 1
    shared_by_folders = _shared_folder(folders) if are_equally_deep else None
    for given in inputs:
        if given in files:
            matches: Iterable[tuple[Source, bool]] = [
                (_source(files[given], shared or posixpath.dirname(given)), True)
            ]
        else:
            matches = _files_matching(given, output)
        matched, last_folder, above = False, None, list[str]()
        for source, is_named in matches:
            key = real.in_real_folder(source.path)
            if (real.file(source.path) if is_link(source) else key).startswith(real_output):
                continue
            matched = True
            source.root_is_one_of_several = given not in files and len(folders) > 1
            if (folder := source.path.rpartition("/")[0]) != last_folder:
                last_folder = folder
                above = _split_folders_above(source, None if given in files else shared_by_folders)
                above = [sys.intern(name) for name in above]
            source.above = above or ()  # the files of a folder share one list
            earlier = named.get(key) or found.pop(key, None)
            # Folders give splits and classes, so a link such as `latest` must not replace one.
            if earlier and real.links_above(earlier.path) <= real.links_above(source.path):
                source = earlier
            if is_named or key in named:
                named[key] = source
            else:
                found[key] = source
        if not matched:
            if f"{real.file(given)}/".startswith(real_output):
                raise JobError(
                    f"{given}: it lies in the output folder. Check --input. The two need "
                    "different paths, even if they are on different servers."
                )
            raise JobError(f"{given}: {_why_nothing(given)}. Check --input.")
    return in_order(named.values()), in_order(found.values())


def _shared_folder(paths: Sequence[str]) -> str | None:
    """Returns the deepest folder that holds all of two or more paths, or None if there is none."""
    shared_names = []
    for names in zip(*(path.split("/")[:-1] for path in paths)):
        if len(set(names)) > 1:
            break
        shared_names.append(names[0])
    shared = "/".join(shared_names)
    # Paths in different buckets share only "gs:/", which is no folder.
    return shared if len(paths) > 1 and shared and not shared.endswith("/") else None


def _split_folders_above(source: Source, shared: str | None) -> list[str]:
    """Returns the folders above a source's root that decide its split, outermost first.

    A folder above the input names a split in two cases. It is the file's grandparent, as `test` is
    in `--input g/test/cat`. Or it lies below `shared`, the folder that holds all the folders that
    were given, as in `--input g/*/*`.
    """
    folders = source.path.split("/")[:-1]
    reach = len(folders) - shared.count("/") if shared else 0
    above = splits.from_the_split_down(folders[-max(reach, 2) : -len(source.folders)])
    if above and reach < 2 and above[0].lower().startswith("dev"):
        # Many people keep their work in ~/dev, so it is a split only beside a training folder.
        return above if _has_training_folder("/".join(folders[:-2])) else []
    return above


def _has_training_folder(folder: str) -> bool:
    return any(os.path.isdir(f"{folder}/{name}") for name in ("train", "training"))


def in_order(sources: Iterable[Source]) -> list[Source]:
    """Returns the sources sorted by name, and by path where the names are equal."""
    # Two stable sorts take less memory than one sort with a pair as the key of each source. The
    # second makes a string for each name, and is not needed for the files below a single folder.
    ordered = sorted(sources, key=operator.attrgetter("path"))
    name_of = operator.attrgetter("name")
    if any(first > second for first, second in itertools.pairwise(map(name_of, ordered))):
        ordered.sort(key=name_of)
    return ordered


def single_file(path: str, option: str) -> Source:
    """Returns the source for the file at `path`. If it is missing, the error names `option`."""
    entry = storage.entry(storage.absolute(path))
    if entry is None:
        raise JobError(f"{path}: no such file. Check {option}.")
    return _source(entry, posixpath.dirname(entry.path))


def files_in(folder: str, output: str, base: str | None = None) -> Iterator[Source]:
    """Yields the files below a folder, except for hidden files and those in the job's output.

    The sources' names are relative to `base`, which by default is the folder itself.
    """

    real = RealPaths()

    def skip(path: str) -> bool:
        return real.folder(path) == real.folder(output) or is_hidden(posixpath.basename(path))

    for entry in storage.walk(folder, skip):
        in_output = entry.path.startswith(f"{output}/")
        if not in_output and not is_hidden_input(entry.path[len(folder) :].lstrip("/")):
            yield _source(entry, base or folder)


def _files_matching(path: str, output: str) -> Iterator[tuple[Source, bool]]:
    """Yields the files of a folder or a pattern, each with whether the pattern matched the file.

    The flag is false for a file that only lies in a matched folder, or that a final `**` matched.
    """
    # A name that exists is never a pattern, whatever characters it has.
    base, patterns = _split_pattern(path)
    if not patterns:
        yield from ((source, False) for source in files_in(path, output))
        return
    if is_local(base):
        candidates = _local_candidates(base, patterns, output)
    else:
        candidates = files_in(base, output)
    for source in candidates:
        parts = source.name.split("/")
        if _matches(parts, patterns):
            yield source, patterns[-1] != "**"
        elif any(_matches(parts[:depth], patterns) for depth in range(1, len(parts))):
            yield source, False


def _split_pattern(path: str) -> tuple[str, list[str]]:
    """Splits a path into a base folder and the patterns for the levels below that folder.

    The base is the longest start of the path that has no wildcard, or is a folder with files.
    """
    base, patterns = path, list[str]()
    while glob.has_magic(base) and next(storage.walk(base), None) is None:
        base, last = posixpath.split(base)
        patterns.insert(0, last)
    return base, patterns


def _local_candidates(base: str, patterns: list[str], output: str) -> Iterator[Source]:
    """Yields the local files that may match, without walking the folders that cannot."""
    for path in glob.iglob("/".join([glob.escape(base), *patterns]), recursive=True):
        if entry := storage.entry(path):
            if not path.startswith(f"{output}/") and not is_hidden(path[len(base) :].lstrip("/")):
                yield _source(entry, base)
        elif patterns[-1] != "**":
            yield from files_in(path, output, base)


def _matches(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    """Returns whether the parts of a path match the patterns. `**` matches any number of parts."""
    if not parts or not patterns:
        return not parts and not patterns
    if patterns[0] == "**":
        return any(_matches(parts[depth:], patterns[1:]) for depth in range(len(parts) + 1))
    return fnmatch.fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])


@functools.lru_cache(maxsize=1)
def _root_of(base: str) -> str:
    return sys.intern(posixpath.basename(base))  # Millions of sources may share this string.


def _source(entry: storage.Entry, base: str) -> Source:
    source = ListedSource.below(base, entry, _root_of(base))
    if entry.size or entry.modified:  # a broken link has neither a size nor a time
        source.known_by = "content"
    return source


def _why_nothing(path: str) -> str:
    """Returns the reason why an input gave no file, for an error message."""
    if is_local(path) and os.path.isdir(path):
        return "the folder has no files"
    return "the pattern matches nothing" if glob.has_magic(path) else "no such file or folder"


def split_out_of_reach(inputs: Sequence[str], sources: Sequence[Source]) -> Iterator[DataWarning]:
    """Warns if several files were given, and the folder just above their root is a split's.

    A shell replaces a pattern with a list of files, and that list does not show in which folder the
    pattern began. So the folder is not taken for a split, although the user may have meant it.
    """
    if len(inputs) < 2 or sources[0].path not in inputs:
        return
    source = sources[0]
    outer_folders = source.path.split("/")[: -1 - len(source.lineage)]
    outer = outer_folders[-1] if outer_folders else ""
    if splits.from_folder(outer) and not splits.from_the_split_down(source.lineage):
        message = (
            f"the folder {outer} lies above all the files that were given, so it names no "
            "split. If it is a split, pass the folder, or the pattern in quotes, as --input."
        )
        yield DataWarning("split_above_input", message)


def same_id_notices(sources: Sequence[Source]) -> Iterator[str]:
    """Yields a notice if files in different inputs have one name, for a job whose ids are names.

    The sources must be sorted by name.
    """
    files = (source for source in sources if not source.is_archive)
    pairs = [(a, b) for a, b in itertools.pairwise(files) if a.name == b.name]
    if pairs:
        first, second = pairs[0]
        yield (
            f"{counted(len(pairs), 'file')} with the id of another, because an id is the path "
            f"within --input: {first.path} and {second.path} are both {first.name}. `shardmill "
            "remove --id` would take out both. For ids of their own, give the folder above them "
            "as --input."
        )


# Symbolic links. A file that has several paths counts as one file.


class RealPaths:
    """Resolves symbolic links, and remembers the result for each folder."""

    def __init__(self) -> None:
        self._folders: dict[str, str] = {}
        self._num_links: dict[str, int] = {}

    def folder(self, path: str) -> str:
        """Returns the folder's path with all links resolved."""
        if path not in self._folders:
            self._folders[path] = storage.real_path(path)
        return self._folders[path]

    def in_real_folder(self, path: str) -> str:
        """Returns the file's path with its folder resolved, even if the file itself is a link."""
        folder, slash, name = path.rpartition("/")
        resolved = self.folder(folder or slash)
        # Where the folder is no link, a caller keeps no second copy of the path.
        return path if resolved == folder else f"{resolved}/{name}"

    def links_above(self, path: str) -> int:
        """Returns how many of the folders in a path are links."""
        folder = path.rpartition("/")[0]
        if folder and folder not in self._num_links:
            self._num_links[folder] = storage.is_link(folder) + self.links_above(folder)
        return self._num_links.get(folder, 0)

    def file(self, path: str) -> str:
        """Returns the file's path with all links resolved."""
        return storage.real_path(path) if storage.is_link(path) else self.in_real_folder(path)


def without_second_paths(sources: Sequence[Source]) -> tuple[list[Source], list[str]]:
    """Leaves out the symbolic links that lead to a file which is already among the sources.

    If the file is also listed under its own name, that name is the one that stays. A link stays too
    if planning gave it other `details` than the file, such as the id of another tile.

    Returns:
        The remaining sources, and the sorted paths of the links that were left out.
    """
    links = {source for source in sources if source.known_by and is_link(source)}
    if not links:
        return list(sources), []
    real = RealPaths()
    first: dict[tuple[str, str], str] = {}
    left_out = set()
    for source in sorted(sources, key=lambda source: source in links):
        path = real.file(source.path) if is_link(source) else real.in_real_folder(source.path)
        key = path, json.dumps(source.details)
        if first.setdefault(key, source.path) != source.path and source in links:
            left_out.add(source.path)
    return [source for source in sources if source.path not in left_out], sorted(left_out)
