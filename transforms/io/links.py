"""Symbolic links: a file that has several paths is one file."""

import json
import posixpath
from collections.abc import Sequence

from shardmill import storage
from transforms.io.sources import Source


class RealPaths:
    """Resolves each folder once."""

    def __init__(self) -> None:
        self._folders: dict[str, str] = {}

    def folder(self, path: str) -> str:
        if path not in self._folders:
            self._folders[path] = storage.real_path(path)
        return self._folders[path]

    def beside(self, path: str) -> str:
        """In its real folder, under its own name."""
        folder, name = posixpath.split(path)
        return f"{self.folder(folder)}/{name}"

    def file(self, path: str) -> str:
        return storage.real_path(path) if storage.is_link(path) else self.beside(path)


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
