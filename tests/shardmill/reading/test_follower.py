import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmill
from tests.inputs import write_records

RECORDS = [b"first", b"", b"third" * 9, b"last"]


def new_data(follower, path):
    return [record.data for record in follower.read(path)]


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_file_that_grows_byte_by_byte_gives_each_record_once(tmp_path, compression):
    whole = write_records(tmp_path / "whole", RECORDS, compression).read_bytes()
    follower, seen = shardmill.Follower(), []
    for size in range(len(whole) + 1):
        (tmp_path / "log").write_bytes(whole[:size])
        seen += new_data(follower, tmp_path / "log")
        follower = shardmill.Follower(json.loads(json.dumps(follower.state())))
    assert seen == RECORDS


def test_half_a_header_that_looks_compressed_is_waited_out(tmp_path):
    whole = write_records(tmp_path / "whole", [bytes(0x9C78)]).read_bytes()
    for size in range(13):
        (tmp_path / "log").write_bytes(whole[:size])
        assert new_data(shardmill.Follower(), tmp_path / "log") == []


def test_files_are_followed_apart_and_an_unfinished_call_loses_nothing(tmp_path):
    one, other = (write_records(tmp_path / name, RECORDS) for name in "ab")
    follower = shardmill.Follower()
    assert next(follower.read(one)).data == b"first"
    assert new_data(follower, other) == RECORDS
    assert new_data(follower, one) == RECORDS[1:]
    assert new_data(follower, one) == []


def test_real_damage_and_shrinking_raise(tmp_path):
    path = write_records(tmp_path / "log", RECORDS[:2])
    follower = shardmill.Follower()
    new_data(follower, path)
    path.write_bytes(path.read_bytes() + b"this is not a header")
    with pytest.raises(shardmill.DataLossError, match="record 2 at offset 37"):
        new_data(follower, path)
    write_records(path, RECORDS[:1])
    with pytest.raises(shardmill.DataLossError, match="ends at 21, before offset 37"):
        new_data(follower, path)


def test_threads_share_the_records(tmp_path):
    records = [b"%d" % number for number in range(20_000)]
    path = write_records(tmp_path / "log", records)
    follower = shardmill.Follower()
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda _: new_data(follower, path), range(8)))
    assert sorted(data for part in parts for data in part) == sorted(records)
