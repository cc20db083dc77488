"""`shardmill convert` writes the same files into an object store as into a folder."""

from shardmill import storage
from tests.beam_jobs.output.test_convert import NIGHTLY, convert
from tests.outputs import tree

FOLDS = NIGHTLY.parents[1] / "folds" / "data"


def test_a_conversion_from_a_store_replaces_another_in_the_store(proxy, tmp_path):
    data, output = f"{proxy.bucket}/data", f"{proxy.bucket}/parquet"
    for name, content in tree(FOLDS).items():
        storage.write(f"{data}/{name}", content)
    convert(NIGHTLY, output, splits=["test"])
    convert(data, output, splits=["fold0/train", "fold1"], overwrite=True)
    convert(FOLDS, tmp_path, splits=["fold0/train", "fold1"])
    found = {name: storage.read(f"{output}/{name}") for name in storage.files_under(output)}
    assert found == tree(tmp_path)
