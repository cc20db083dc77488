"""Reads `manifest.json`, the one file that says what a data set consists of."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import numbers
import os
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from shardmill import storage
from shardmill.errors import ManifestError, NewerFormatError, VersionError
from shardmill.format import input_list, versions
from shardmill.format.features import Feature, features_from_json
from shardmill.format.index import IndexFile
from shardmill.format.upgrades import FORMAT_VERSION, checksum_of, upgraded

MANIFEST_NAME = "manifest.json"
STAGING_NAME = ".shardmill-staging"

_REQUIRED = ("job", "options", "splits", "statistics", "classes", "rejected", "transform")


@dataclasses.dataclass(frozen=True)
class Shard:
    """One TFRecord file of a split.

    Attributes:
        path: The file's path, relative to the data set's folder.
        num_bytes: The file's size on disk.
        index: The shard's index file, or None if it has none, as in format 1.
    """

    path: str
    num_records: int
    num_bytes: int
    sha256: str
    index: IndexFile | None = None


@dataclasses.dataclass(frozen=True)
class Split:
    """One split of a data set.

    Attributes:
        label_counts: How often each label occurs. The keys are the labels as strings.
    """

    num_records: int
    label_counts: dict[str, int]
    features: dict[str, Feature]
    shards: tuple[Shard, ...]

    @property
    def num_bytes(self) -> int:
        return sum(shard.num_bytes for shard in self.shards)


@dataclasses.dataclass(frozen=True, eq=False)
class Manifest(Mapping[str, Any]):
    """A data set's manifest, which is a read-only mapping of the keys in its JSON.

    The key `inputs` is there too. Its list is read from a file of its own when it is first used.

    Attributes:
        folder: The data set's folder or URL.
        json: The content of `manifest.json`, as it is stored.
        splits: The splits by name, with their features and shards as objects.
    """

    folder: str
    json: dict[str, Any]
    splits: dict[str, Split]

    def __getitem__(self, key: str) -> Any:
        if key == "inputs" and key not in self.json:
            return self._inputs
        return self.version if key == "dataset_version" else self.json[key]

    def __contains__(self, key: object) -> bool:
        return key == "inputs" or key in self.json

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.json, "inputs"]))

    def __len__(self) -> int:
        return len({*self.json, "inputs"})

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        """Compares the items. The manifests of two different folders are never equal."""
        if isinstance(other, Manifest):
            return self.folder == other.folder and self.json == other.json
        return self.json == other or super().__eq__(other)

    @functools.cached_property
    def _inputs(self) -> list[dict[str, Any]]:
        path = self.locate(self.json["contents"]["files"]["path"])
        return input_list.read_inputs(path, len(self.runs))

    @property
    def version(self) -> int:
        """The number of the commit that this manifest describes. Formats 1 and 2 count as 1."""
        return int(self.json.get("dataset_version", 1))

    @property
    def history(self) -> list[dict[str, Any]]:
        """The entry of each version that can be read, from the oldest to this one."""
        return list(self.current["history"])

    def at_version(self, version: int) -> "Manifest":
        """Returns the manifest of a version in this one's history, or raises `VersionError`."""
        if isinstance(version, bool) or not isinstance(version, numbers.Integral):
            raise VersionError(f"version must be a whole number, and it is {version!r}.")
        if version == self.version:
            return self
        entry = self.history_entry(version)
        later = self.kept(entry["manifest"]) if entry["manifest"] else self
        if later.version == version:
            return later
        content = versions.worked_out(later.current, entry, self.history)
        return Manifest(self.folder, content, _splits(content))

    def history_entry(self, version: int) -> dict[str, Any]:
        """Returns a version's entry in the history, or raises `VersionError`."""
        for entry in self.history:
            if entry["version"] == version:
                return entry
        kept = f"The versions that can be read are: {versions.numbers_text(self.history)}."
        if copies := [e["version"] for e in self.history if e.get("restored") == version]:
            raise VersionError(
                f"version {version} of {self.folder} is gone, but it was restored as version "
                f"{copies[-1]}, which has the same records. Use version={copies[-1]}."
            )
        if version in range(1, self.version):
            raise VersionError(
                f"version {version} of {self.folder} is gone. {kept} To keep more versions from "
                "now on, run the job with --keep-versions N."
            )
        raise VersionError(f"{self.folder} has no version {version}. {kept}")

    def kept(self, file: Mapping[str, Any]) -> "Manifest":
        """Reads an earlier manifest from the file that the history names for it."""
        path = self.locate(file["path"])
        gone = f"version {file['version']} of {self.folder} is gone"
        try:
            data = storage.read(path)
        except FileNotFoundError:
            raise VersionError(f"{gone}: {path} is missing.") from None
        if hashlib.sha256(data).hexdigest() != file["sha256"]:
            raise VersionError(f"{gone}: {path} is damaged.")
        return parse_manifest(self.folder, data)

    def kept_files(self) -> dict[str, int]:
        """Returns the sizes of the earlier manifests that are kept, and of the files they name."""
        sizes = {}
        for file in versions.kept_manifests(self.current):
            sizes[file["path"]] = file["num_bytes"]
            with contextlib.suppress(VersionError):  # `verify` reports it, and jobs go on
                sizes |= self.kept(file).files()
        return sizes

    @functools.cached_property
    def current(self) -> dict[str, Any]:
        """The JSON with every key of the current format, whichever format it is stored in."""
        return upgraded(self.json)

    def locate(self, relative: str) -> str:
        """Returns the full path or URL for a path that is relative to the data set's folder."""
        return storage.join(self.folder, relative)

    def index_of(self, shard: Shard) -> IndexFile | None:
        """Returns the shard's index file with its full path, or None if the shard has no index."""
        return shard.index and shard.index._replace(path=self.locate(shard.index.path))

    @property
    def features(self) -> dict[str, Feature]:
        """The features of all splits together, by name."""
        features: dict[str, Feature] = {}
        for split in self.splits.values():
            features |= split.features
        return features

    @property
    def shards(self) -> list[Shard]:
        """All shards. A shard that several splits list appears only once."""
        return list(dict.fromkeys(s for split in self.splits.values() for s in split.shards))

    @property
    def parts(self) -> dict[str, list[str]]:
        """For each folder whose shards several splits share, the names of those splits."""
        return dict(self.json.get("schema", {}).get("parts", {}))

    def split_sizes(self) -> dict[str, dict[str, int]]:
        """Returns `num_records`, `num_shards` and `num_bytes` for each split."""
        return {
            name: {
                "num_records": s.num_records,
                "num_shards": len(s.shards),
                "num_bytes": s.num_bytes,
            }
            for name, s in self.splits.items()
        }

    def files(self) -> dict[str, int]:
        """Returns the size in bytes of every file that the manifest names, by its relative path."""
        sizes = {s.path: s.num_bytes for split in self.splits.values() for s in split.shards}
        sizes |= {s.index.path: s.index.num_bytes for s in self.shards if s.index}
        transform = self["transform"]
        for name, entry in transform["files"].items():
            sizes[f"{transform['path']}/{name}"] = entry["num_bytes"]
        return sizes | {entry["path"]: entry["num_bytes"] for entry in self.lists()}

    def lists(self) -> list[dict[str, Any]]:
        """Returns the entries of the files that list rejects, inputs, removals and the like."""
        contents = self.current["contents"]
        entries = [self["rejected"], contents["files"], *contents["members"]]
        entries += [*contents["fingerprints"], contents.get("removed")]
        shards = (shard for split in self["splits"].values() for shard in split["shards"])
        entries += {s["runs"]["path"]: s["runs"] for s in shards if "runs" in s}.values()
        return [entry for entry in entries if entry and entry["path"]]

    @property
    def runs(self) -> list[dict[str, Any]]:
        """The entry of each run that has written records, from the oldest to the newest."""
        return list(self.current["runs"])

    def count_faults(self) -> Iterator[str]:
        """Yields a message for each shard listed twice, and each split whose counts disagree."""
        listed: dict[str, list[str]] = {}
        for name, split in self.splits.items():
            for shard in split.shards:
                listed.setdefault(shard.path, []).append(name)
        parts = self.parts
        for path, names in listed.items():
            may_share = Counter(parts.get(posixpath.dirname(path), ()))
            if len(names) > 1 and not Counter(names) <= may_share:
                yield f"{self.locate(MANIFEST_NAME)} lists the shard {path} twice"
        for name, split in self.splits.items():
            if (total := sum(shard.num_records for shard in split.shards)) != split.num_records:
                yield (
                    f"{self.locate(MANIFEST_NAME)}: the shards of {name} do not add up: they hold "
                    f"{total:,} records, and the split {split.num_records:,}"
                )

    def faults(self) -> Iterator[str]:
        """Yields the messages of `count_faults`, and one more if the checksum does not match."""
        yield from self.count_faults()
        if self.current["checksum"] != checksum_of(self.json):
            yield f"{self.locate(MANIFEST_NAME)} does not match its checksum: it has been changed"


def read_manifest(
    path: storage.PathLike,
    version: int | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Manifest:
    """Returns a data set's manifest, as a read-only mapping of its JSON.

    Args:
        path: The data set's folder or URL, or the path of its `manifest.json`.
        version: The number of a version that `shardmill versions` lists. None is the current one.
        storage_options: The arguments of the store's client, as in `shardmill.load`.

    Raises:
        FileNotFoundError: The folder has no manifest.
        ManifestError: The manifest is malformed, or its format is newer than this release.
        VersionError: The data set does not have that version, or does not keep it any more.

    Example:
        manifest = shardmill.read_manifest("out/har")
        print(manifest["classes"], manifest.splits["train"].num_records)
    """
    folder = storage.with_options(path, storage_options)
    if os.path.basename(folder) == MANIFEST_NAME:
        folder = storage.with_options_of(folder, os.path.dirname(folder) or ".")
    try:
        manifest = parse_manifest(folder, storage.read(storage.join(folder, MANIFEST_NAME)))
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"{folder} has no {MANIFEST_NAME}: it is not the output of a finished shardmill job"
        ) from None
    return manifest if version is None else manifest.at_version(version)


def parse_manifest(folder: str, data: bytes) -> Manifest:
    """Checks and returns the manifest whose bytes `data` were read from `folder`."""
    where = storage.join(folder, MANIFEST_NAME)
    try:
        content = json.loads(data)
    except ValueError as error:
        raise ManifestError(f"{where} is not valid JSON: {error}") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ManifestError(f"{where} is not a shardmill manifest: it has no format_version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{where} has format version {version}, and this shardmill reads up to "
            f"{FORMAT_VERSION}. Upgrade shardmill."
        )
    try:
        if missing := [key for key in _REQUIRED if key not in content]:
            raise KeyError(missing[0])
        manifest = Manifest(folder, content, _splits(content))
        if "inputs" not in content and not manifest.current["contents"]["files"]:
            raise KeyError("inputs")
        names = [*manifest.files(), *content["transform"]["files"]]
        names += [file["path"] for file in versions.kept_manifests(manifest.current)]
    except KeyError as error:
        raise ManifestError(f"{where} lacks the key {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise ManifestError(f"{where} is malformed: {error}") from None
    for name in names:
        if name.startswith("/") or ".." in name.split("/"):
            raise ManifestError(f"{where} names {name!r}, which is outside the data set")
    return manifest


def _splits(content: Mapping[str, Any]) -> dict[str, Split]:
    return {name: _split(entry) for name, entry in content["splits"].items()}


def _split(entry: dict[str, Any]) -> Split:
    shards = tuple(map(_shard, entry["shards"]))
    features = features_from_json(entry["features"])
    return Split(entry["num_records"], entry["label_counts"], features, shards)


def _shard(entry: dict[str, Any]) -> Shard:
    listed = entry.get("index")
    index = IndexFile(listed["path"], listed["num_bytes"], listed["sha256"]) if listed else None
    return Shard(entry["path"], entry["num_records"], entry["num_bytes"], entry["sha256"], index)
