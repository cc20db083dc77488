"""A URL's store, and the operations on it whose errors name the URL."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import IO, Any, cast

from shardmill.stores.gcs import Gcs
from shardmill.stores.s3 import S3
from shardmill.stores.store import Store, StoredObject, naming
from shardmill.stores.streams import Upload


@dataclasses.dataclass(frozen=True)
class Place:
    """An object, or a folder of them. `name` is its path within the store."""

    url: str
    store: Store
    name: str

    @classmethod
    def of(cls, url: str, **s3_options: Any) -> "Place":
        """fsspec keeps one client for each process and set of options."""
        scheme, _, name = url.partition("://")
        if scheme == "s3":
            return cls(url, S3(**s3_options), name)
        if scheme in ("gs", "gcs"):
            return cls(url, Gcs(), name)
        import fsspec

        filesystem, name = fsspec.core.url_to_fs(url)
        filesystem.invalidate_cache()  # a job may have published since the last call
        return cls(url, Store(filesystem), name)

    def about(self) -> StoredObject | None:
        """None unless it is an object."""
        if "/" not in self.name or self.name.endswith("/"):
            return None
        with contextlib.suppress(FileNotFoundError), naming(self.url):
            return self.store.about(self.name)
        return None

    def below(self) -> dict[str, StoredObject]:
        """The objects at any depth, by their sorted relative names."""
        folder = self.name.rstrip("/")
        with naming(self.url):
            found = sorted(self.store.below(folder))
        # A name that ends in a slash is a console's stand-in for an empty folder.
        return {one.name[len(folder) + 1 :]: one for one in found if not one.name.endswith("/")}

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        with naming(self.url):
            return self.store.get(self.name, start, stop)

    def open(self, size: int | None = None) -> IO[bytes]:
        with naming(self.url):
            return self.store.open(self.name, self.url, size)

    def create(self) -> IO[bytes]:
        return cast(IO[bytes], Upload(self.store, self.name, self.url))

    def write(self, data: bytes) -> None:
        with naming(self.url):
            self.store.put(self.name, data)

    def write_if(self, data: bytes, version: str | None) -> None:
        with naming(self.url):
            self.store.put_if(self.name, data, version)

    def copy_from(self, source: "Place", size: int | None) -> None:
        with naming(self.url):
            self.store.copy(source.name, self.name, size)

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError), naming(self.url):
            self.store.delete(self.name)

    def delete_batch(self, names: Sequence[str]) -> Sequence[str]:
        """Of relative names in this folder. Returns those to be deleted singly, which also tells
        why one cannot be: all of them, where the store refuses batches.
        """
        folder = self.name.rstrip("/") + "/"
        try:
            with naming(self.url):
                left = self.store.delete_batch([folder + name for name in names])
        except OSError:
            return names
        return [name.removeprefix(folder) for name in left]
