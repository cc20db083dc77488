import tracemalloc

import numpy as np
import pytest

from tests.outputs import serialized
from transforms.write.shard_file import ShardFile


@pytest.mark.parametrize(("compression", "name"), [("gzip", "shard.gz"), ("none", "shard")])
def test_a_huge_record_is_written_without_a_copy(tmp_path, compression, name):
    records = [b"first", np.random.default_rng(0).bytes(40 << 20), b""]
    with (tmp_path / name).open("wb") as file:
        shard = ShardFile(file, compression)
        tracemalloc.start()
        shard.write(records)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        shard.finish()
    assert peak < 16 << 20
    assert serialized([tmp_path / name]) == records
