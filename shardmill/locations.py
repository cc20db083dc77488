"""Local paths and URLs for the readers. URLs go through fsspec."""

import glob
import os
import re
from typing import IO, Any

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def open_binary(path: str) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    filesystem, inner = filesystem_of(path)
    stream: IO[bytes] = filesystem.open(inner, "rb")
    return stream


def size(path: str) -> int:
    if not is_url(path):
        return os.path.getsize(path)
    filesystem, inner = filesystem_of(path)
    return int(filesystem.size(inner))


def is_file(path: str) -> bool:
    if not is_url(path):
        return os.path.isfile(path)
    filesystem, inner = filesystem_of(path)
    return bool(filesystem.isfile(inner))


def files_under(folder: str) -> list[str]:
    """The relative names of all files below `folder`, sorted."""
    if is_url(folder):
        filesystem, inner = filesystem_of(folder)
        prefix = inner.rstrip("/") + "/"
        found = filesystem.find(inner)
        return sorted(name[len(prefix) :] for name in found if name.startswith(prefix))
    return sorted(
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, _, names in os.walk(folder)
        for name in names
    )


def matching(pattern: str) -> list[str]:
    if not is_url(pattern):
        return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    filesystem, inner = filesystem_of(pattern)
    return sorted(filesystem.unstrip_protocol(name) for name in filesystem.glob(inner))


def filesystem_of(url: str, **options: Any) -> tuple[Any, str]:
    """The URL's fsspec file system, and the path within it. fsspec keeps one for each process."""
    import fsspec

    scheme, _, inner = url.partition("://")
    if scheme == "s3":
        return fsspec.filesystem("s3", use_listings_cache=False, **options), inner
    if scheme in ("gs", "gcs"):
        # The class that fsspec picks first asks Google for the bucket's kind, even of an emulator.
        from gcsfs.core import GCSFileSystem

        if os.environ.get("STORAGE_EMULATOR_HOST"):
            options["token"] = "anon"  # an emulator needs no credentials, so look for none
        as_stored = {"auto_decompress": False}  # whatever an object's content encoding says
        return GCSFileSystem(use_listings_cache=False, session_kwargs=as_stored, **options), inner
    filesystem, inner = fsspec.core.url_to_fs(url, **options)
    filesystem.invalidate_cache()  # a job may have published since the last call
    return filesystem, inner


def is_for_tensorflow(path: str) -> bool:
    """Whether TensorFlow's own file system reaches it. Its client for GCS knows no emulator."""
    if path.startswith("gs://"):
        return not os.environ.get("STORAGE_EMULATOR_HOST")
    return not is_url(path)
