import numpy as np
import pytest

from beam_jobs import Feature, Origin, Source
from tests.transforms.staged import FEATURES, keys_read, random_keys, write_chunk
from transforms.columns import as_column
from transforms.staging import chunks


@pytest.mark.parametrize(
    "bounds", [(0, 65536), (0, 1, 9000, 9001, 65536), (20_000, 30_000), (5, 5)]
)
def test_a_range_of_buckets_comes_from_all_chunks_in_key_order(tmp_path, bounds):
    keys = [random_keys(seed, count) for seed, count in enumerate((300, 1, 77))]
    staged = [write_chunk(tmp_path, f"chunk{index}", own) for index, own in enumerate(keys)]
    assert staged[0].num_pages > 10 and staged[0].num_records == 300
    expected = [k for k in np.concatenate(keys).tolist() if bounds[0] <= k >> 48 < bounds[-1]]
    assert keys_read(tmp_path, staged, bounds) == sorted(expected)


def test_batches_hold_each_record_once(tmp_path):
    keys = random_keys(0, 300)
    reader = chunks.ChunkReader(str(tmp_path), write_chunk(tmp_path, "chunk", keys), FEATURES)
    batches = [batch[chunks.KEY] for batch in reader.batches(200_000)]
    assert len(batches) > 4
    assert np.concatenate(batches).tolist() == sorted(keys.tolist())


def test_a_key_depends_on_the_name_and_the_seed_and_not_on_the_path():
    def key(name="a", path="/in/a", number=0, part=0, seed=0):
        return int(chunks.sort_keys([Origin(Source(name, path, 1), number, part)], seed)[0])

    assert key() == key(path="/moved/a")
    assert len({key(), key(name="b"), key(number=1), key(part=1), key(seed=1)}) == 5


@pytest.mark.parametrize("rows", [None, 1, 7])
def test_chunks_with_different_lists_are_mixed(tmp_path, rows):
    tags = {"tags": Feature("tags", "int64", (None,))}
    staged, expected = [], {}
    for number, extra in enumerate([tags, {}, {}, tags]):
        keys = random_keys(number, 40)
        columns = {chunks.KEY: keys, "x": np.zeros((40, 500), np.int64)}
        columns["tags"] = as_column(tags["tags"], [[key % 99] * 2 for key in keys.tolist()])
        expected |= {key: [key % 99] * 2 * len(extra) for key in keys.tolist()}
        columns = chunks.in_key_order(FEATURES | extra, [columns])
        with open(tmp_path / str(number), "wb") as file:
            staged.append(chunks.write_chunk(file, 0, str(number), "", FEATURES | extra, columns))
    batches = list(
        chunks.read_sorted(str(tmp_path), staged, FEATURES | tags, (0, 9000, 65536), rows)
    )
    found = [(k, t.tolist()) for b in batches for k, t in zip(b[chunks.KEY].tolist(), b["tags"])]
    assert found == sorted(expected.items())
    assert max(len(batch["x"]) for batch in batches) == rows if rows else len(batches) == 2
