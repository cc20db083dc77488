"""The names of a data set's own files, by which a folder that has lost its manifest is known."""

import re

INDEX_FOLDER = "indexes"
_DIGEST = "[0-9a-f]{8}"
SHARD = re.compile(rf"(?P<split>.+)/[^/]+-(?P<run>{_DIGEST})-\d{{5,}}-of-\d{{5,}}\.tfrecord(\.gz)?")
TRANSFORM_FILE = re.compile(rf"transform-{_DIGEST}/(transform_fn|(transformed_)?metadata)/.+")
LIST = re.compile(
    rf"rejected-{_DIGEST}\.jsonl|(inputs|members)-{_DIGEST}\.jsonl\.gz"
    rf"|fingerprints-{_DIGEST}(-\d+)?\.arrow"
)
INDEX = re.compile(rf"{INDEX_FOLDER}/.+-\d{{5,}}-of-\d{{5,}}\.index")


def index_of(shard: str) -> str:
    """In a folder of its own, so that a pattern such as `train/*` still finds only shards."""
    return f"{INDEX_FOLDER}/{shard.rpartition('.tfrecord')[0]}.index"
