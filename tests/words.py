"""A tiny job whose records tell where they came from: each line of a file is one word."""

import shardmill
from beam_jobs import BadRecord, Feature, FileJob, Schema


class Words(FileJob):
    name = "words"
    patterns = ("*.txt",)

    def schema(self):
        features = [Feature("word", "string"), Feature("folder", "int64", label=True)]
        return Schema.of(features, classes=["cat", "dog"], labels_are_names=True)

    def records(self, source):
        for _, line in source.lines():
            if line.startswith("bad"):
                yield BadRecord("bad word")
            else:
                yield {"word": line, "folder": source.folders[-1]}


class NamedWords(Words):
    """Each word is its record's id, and has a group."""

    def schema(self):
        features = [*super().schema().features("train").values(), Feature("group", "string")]
        names = {"id_feature": "word", "group_feature": "group"}
        return Schema.of(features, classes=["cat", "dog"], labels_are_names=True, **names)

    def records(self, source):
        for record in super().records(source):
            yield record | {"group": group_of(record["word"])}


def group_of(word):
    return f"group{ord(word[-1]) % 5}"


def held(folder):
    """Each record's word, split and class, sorted."""
    manifest = shardmill.read_manifest(folder)
    return sorted(
        (example["word"].decode(), split, manifest["classes"][example["folder"]])
        for split in manifest.splits
        for example in shardmill.iter_examples(folder, split)
    )


def words(folder):
    return [word for word, _, _ in held(folder)]
