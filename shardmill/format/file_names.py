"""The patterns of the names of a data set's files.

They also make it possible to recognize a data set's files in a folder that has lost its manifest.
"""

import re

INDEX_FOLDER = "indexes"
_DIGEST = "[0-9a-f]{8}"
SHARD = re.compile(rf"(?P<split>.+)/[^/]+-(?P<run>{_DIGEST})-\d{{5,}}-of-\d{{5,}}\.tfrecord(\.gz)?")
TRANSFORM_FILE = re.compile(rf"transform-{_DIGEST}/(transform_fn|(transformed_)?metadata)/.+")
LIST = re.compile(
    rf"rejected-{_DIGEST}\.jsonl|(inputs|members)-{_DIGEST}\.jsonl\.gz"
    rf"|fingerprints-{_DIGEST}(-\d+)?\.arrow|removed-{_DIGEST}\.hashes"
    rf"|version-\d+-{_DIGEST}\.json"
)
INDEX = re.compile(rf"{INDEX_FOLDER}/.+-\d{{5,}}-of-\d{{5,}}\.(index|runs)")


def index_of(shard: str) -> str:
    """Returns the relative path of the index for the shard with the relative path `shard`.

    Indexes have a folder of their own, so that a glob such as `train/*` finds only shards.
    """
    return f"{INDEX_FOLDER}/{shard.rpartition('.tfrecord')[0]}.index"
