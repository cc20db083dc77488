"""Local paths and URLs for the readers. URLs go through fsspec."""

import errno
import glob
import os
import re
import urllib.parse
from typing import IO

from shardmill.stores.objects import Place
from shardmill.stores.store import naming

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def plain_path(path: PathLike) -> str:
    """Returns the local path that a `file://` URL stands for, and any other path as it is."""
    text = os.fspath(path)
    if not text.lower().startswith("file://"):
        return text
    rest = re.sub("^localhost(?=/)", "", text[len("file://") :])
    # `Path.as_uri` writes a space as %20. People who type the URL do not, and may mean a real %.
    return rest if os.path.lexists(rest) else urllib.parse.unquote(rest, errors="surrogateescape")


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def open_binary(path: str) -> IO[bytes]:
    return Place.of(path).open() if is_url(path) else open(path, "rb")


def read(path: str, start: int | None = None, stop: int | None = None) -> bytes:
    """All, or a range with both its ends. Of one version, even if it is replaced meanwhile."""
    if is_url(path):
        return Place.of(path).read(start, stop)
    size = -1 if stop is None else stop - (start or 0)
    with open(path, "rb", buffering=0 if size < 1 << 30 else -1) as file:  # one call reads 2 GiB
        file.seek(start or 0)
        return file.read(size)


def size(path: str) -> int:
    if not is_url(path):
        return os.path.getsize(path)
    if found := Place.of(path).about():
        return found.size
    raise FileNotFoundError(errno.ENOENT, "No such object", path)


def is_file(path: str) -> bool:
    return Place.of(path).about() is not None if is_url(path) else os.path.isfile(path)


def files_under(folder: str) -> list[str]:
    """The relative names of all files below `folder`, sorted."""
    if is_url(folder):
        return list(Place.of(folder).below())
    return sorted(
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, _, names in os.walk(folder)
        for name in names
    )


def matching(pattern: str) -> list[str]:
    if not is_url(pattern):
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    place = Place.of(pattern)
    filesystem = place.store.filesystem
    with naming(pattern):
        return sorted(filesystem.unstrip_protocol(name) for name in filesystem.glob(place.name))


def is_for_tensorflow(path: str) -> bool:
    """Whether TensorFlow's own file system reaches it. Its client for GCS knows no emulator."""
    if path.startswith("gs://"):
        return not os.environ.get("STORAGE_EMULATOR_HOST")
    return not is_url(path)
