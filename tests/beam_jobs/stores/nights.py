"""Each command that commits to a tiny data set on a store, from a known start."""

import contextlib
import dataclasses
import hashlib
import io
import json

import shardmill
from beam_jobs.cli import main
from beam_jobs.cli.job_command import job_command
from shardmill import storage
from tests.words import NamedWords, words

# The words that the data set holds before and after each kind of commit.
WORDS = {
    "first": ("", "ab"),
    "overwrite": ("ab", "c"),
    "append": ("ab", "abc"),
    "remove": ("abc", "bc"),
    "compact": ("abc", "abc"),
    "restore": ("c", "ab"),
}
KINDS = tuple(WORDS)
# The arguments of the commands that are not jobs, and the run that they follow.
EDITS = {
    "remove": (["--id", "a"], "append"),
    "compact": ([], "append"),
    "restore": (["1"], "overwrite"),
}


@dataclasses.dataclass
class Nights:
    bucket: str

    def __post_init__(self):
        self.out = f"{self.bucket}/out"
        storage.write(f"{self.bucket}/old/cat/1.txt", b"a\nb\n")
        storage.write(f"{self.bucket}/new/dog/2.txt", b"c\n")
        self._starts = {"first": {}}
        self._starts["overwrite"] = self._starts["append"] = self._files_after("first")

    def _files_after(self, kind, *flags):
        self.start(kind)
        assert self.run(kind, *flags)[0] == 0
        return {found.path: storage.read(found.path) for found in storage.walk(self.out)}

    def start(self, kind):
        if kind not in self._starts:
            self._starts[kind] = self._files_after(EDITS[kind][1], "--keep-versions=2")
        storage.delete_tree(self.out)
        storage.map_in_parallel(
            lambda file: storage.write(*file), self._starts[kind].items(), self.out
        )

    def run(self, kind, *flags):
        """The exit status, and the JSON that the command printed.

        The commands that are not jobs print their errors and notices as text.
        """
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if kind in EDITS:
                with contextlib.redirect_stderr(io.StringIO()) as said:
                    status = main([kind, self.out, *EDITS[kind][0], "--json"])
                return status, {"error": said.getvalue(), "notices": [said.getvalue()]}
            source = f"{self.bucket}/{'old' if kind == 'first' else 'new'}"
            flags = ["--input", source, "--output", self.out, "--json", *flags]
            status = job_command(NamedWords, flags + ([] if kind == "first" else [f"--{kind}"]))
        return status, json.loads(printed.getvalue())

    def published(self, kind):
        """`old` or `new`, after checking that every file of that data set is as it was written."""
        path = f"{self.out}/manifest.json"
        if kind == "first" and not storage.exists(path):
            return "old"
        for manifest in self._versions():
            transform = manifest["transform"]
            hashes = {shard.path: shard.sha256 for shard in manifest.shards}
            hashes |= {shard.index.path: shard.index.sha256 for shard in manifest.shards}
            hashes |= {entry["path"]: entry["sha256"] for entry in manifest.lists()}
            for name, entry in transform["files"].items():
                hashes[f"{transform['path']}/{name}"] = entry["sha256"]
            assert hashes.keys() == manifest.files().keys()
            for name, sha256 in hashes.items():
                assert hashlib.sha256(storage.read(manifest.locate(name))).hexdigest() == sha256
        is_new = storage.read(path) != self._starts[kind].get(path)
        assert "".join(words(self.out)) == WORDS[kind][is_new]
        return "new" if is_new else "old"

    def _versions(self):
        manifest = shardmill.read_manifest(self.out)
        return [manifest.at_version(entry["version"]) for entry in manifest.history]

    def leftovers(self):
        """What should be there and is not, and the other way round."""
        manifest = shardmill.read_manifest(self.out)
        expected = {"manifest.json", *manifest["transform"]["files"]}
        expected |= {entry["manifest"]["path"] for entry in manifest.history if entry["manifest"]}
        expected |= {name for version in self._versions() for name in version.files()}
        return expected ^ {found.path[len(self.out) + 1 :] for found in storage.walk(self.out)}

    def expire_leases(self):
        storage.delete_tree(f"{self.out}/.shardmill-leases")
