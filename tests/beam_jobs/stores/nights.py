"""A first run, an overwrite and an append of a tiny job on a store, each from a known start."""

import contextlib
import dataclasses
import hashlib
import io
import json

import shardmill
from beam_jobs.cli.job_command import job_command
from shardmill import storage
from tests.words import Words, words

KINDS = ("first", "overwrite", "append")


@dataclasses.dataclass
class Nights:
    bucket: str

    def __post_init__(self):
        self.out = f"{self.bucket}/out"
        storage.write(f"{self.bucket}/old/cat/1.txt", b"a\nb\n")
        storage.write(f"{self.bucket}/new/dog/2.txt", b"c\n")
        storage.delete_tree(self.out)
        assert self.run("first")[0] == 0
        self._old = {found.path: storage.read(found.path) for found in storage.walk(self.out)}

    def start(self, kind):
        storage.delete_tree(self.out)
        if kind != "first":
            storage.map_in_parallel(lambda file: storage.write(*file), self._old.items(), self.out)

    def run(self, kind):
        """The exit status, and the JSON that the command printed."""
        source = f"{self.bucket}/{'old' if kind == 'first' else 'new'}"
        flags = ["--input", source, "--output", self.out, "--json"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = job_command(Words, flags + ([] if kind == "first" else [f"--{kind}"]))
        return status, json.loads(printed.getvalue())

    def published(self, kind):
        """`old` or `new`, after checking that every file of that data set is as it was written."""
        if kind == "first" and not storage.exists(f"{self.out}/manifest.json"):
            return "old"
        manifest = shardmill.read_manifest(self.out)
        transform = manifest["transform"]
        hashes = {shard.path: shard.sha256 for shard in manifest.shards}
        hashes |= {shard.index.path: shard.index.sha256 for shard in manifest.shards}
        hashes |= {entry["path"]: entry["sha256"] for entry in manifest.lists()}
        hashes |= {f"{transform['path']}/{n}": e["sha256"] for n, e in transform["files"].items()}
        assert hashes.keys() == manifest.files().keys()
        for name, sha256 in hashes.items():
            assert hashlib.sha256(storage.read(manifest.locate(name))).hexdigest() == sha256
        new = {"first": "ab", "overwrite": "c", "append": "abc"}[kind]
        return {"ab": "old", new: "new"}["".join(words(self.out))]

    def leftovers(self):
        """What should be there and is not, and the other way round."""
        manifest = shardmill.read_manifest(self.out)
        expected = {"manifest.json", *manifest.files(), *manifest["transform"]["files"]}
        return expected ^ {found.path[len(self.out) + 1 :] for found in storage.walk(self.out)}

    def expire_leases(self):
        storage.delete_tree(f"{self.out}/.shardmill-leases")
