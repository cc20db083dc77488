import shardmill
from shardmill import storage
from tests.outputs import tree
from tests.release.cases import CASES, printed_json


def test_a_data_set_on_a_store_is_indexed(proxy):
    data, url = CASES["har"].data, f"{proxy.bucket}/old"
    for name, content in tree(data).items():
        storage.write(f"{url}/{name}", content)
    assert printed_json("index", url)["status"] == "indexed"
    assert printed_json("verify", url)["faults"] == []
    storage.delete(f"{url}/{shardmill.read_manifest(url).shards[0].index.path}")
    assert printed_json("index", url)["indexed"] == 1
    ids = [[e["id"] for e in shardmill.iter_examples(at, "train")] for at in (data, url)]
    assert ids[0] == ids[1]
