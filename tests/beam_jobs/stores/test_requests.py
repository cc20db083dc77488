"""What each operation asks of a store, and what it makes of odd answers."""

import errno
import json
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from beam_jobs.launch.progress import Progress
from shardmill import storage
from shardmill.storage import objects
from tests.beam_jobs.stores.proxy import Answer, refusal

DATA = random.Random(0).randbytes(100_000)


@pytest.fixture
def folder(proxy, request):
    return f"{proxy.bucket}/{request.node.originalname} [1]"


def kinds(requests):
    return [request.kind for request in requests]


def fill(folder, names):
    storage.map_in_parallel(lambda name: storage.write(f"{folder}/{name}", b"x"), names, folder)


def test_a_listing_goes_on_behind_an_empty_page(proxy, folder):
    fill(folder, "abc")
    prefix = folder.partition("bucket/")[2]

    def pages(request):
        number = int(request.query.get("continuation-token") or request.query.get("pageToken") or 0)
        keys, has_more = [f"{prefix}/{name}" for name in ("a", "", "bc")[number]], number < 2
        when = "2020-01-01T00:00:00.000Z"
        if proxy.bucket.startswith("gs"):
            items = [{"name": key, "size": "1", "updated": when, "generation": "1"} for key in keys]
            page = {"items": items} if items else {}
            return Answer(
                200,
                json.dumps(
                    page | {"nextPageToken": str(number + 1)} if has_more else page
                ).encode(),
            )
        about = f"<Size>1</Size><LastModified>{when}</LastModified>"
        listed = "".join(f"<Contents><Key>{key}</Key>{about}</Contents>" for key in keys)
        if has_more:
            listed += "<IsTruncated>true</IsTruncated>"
            listed += f"<NextContinuationToken>{number + 1}</NextContinuationToken>"
        return Answer(200, f"<ListBucketResult>{listed}</ListBucketResult>".encode())

    with proxy.watching(pages) as requests:
        assert [found.path for found in storage.walk(folder)] == [f"{folder}/{n}" for n in "abc"]
        assert storage.files_under(folder) == list("abc")
    assert kinds(requests) == ["list"] * 6


@pytest.mark.parametrize("zone", ["WEST+8", "EAST-9"])
def test_times_do_not_depend_on_the_time_zone(proxy, folder, zone):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            before = int(time.time())
            fill(folder, "a")
            found = [storage.entry(f"{folder}/a"), *storage.walk(folder)]
    finally:
        time.tzset()
    assert [before <= entry.modified <= time.time() for entry in found] == [True, True]


def test_a_process_has_one_client(proxy, folder):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(storage.store_of, [f"{folder}/{number}" for number in range(8)]))
    stores.append(storage.store_of(folder))
    assert len({id(store.filesystem) for store in stores}) == 1


def test_each_operation_is_one_request(proxy, folder):
    path = f"{folder}/a+b #1?.bin"
    with proxy.watching() as requests:
        with storage.create(path) as file:
            file.write(DATA)
        assert storage.read(path) == DATA
        assert storage.read_range(path, 70_000, 5) == DATA[70_000:70_005]
        assert storage.entry(path).size == len(DATA)
        assert not storage.exists(f"{folder}/absent")
        assert not list(storage.walk(f"{folder}/absent"))
        storage.put_in_place(path, f"{folder}/copy", len(DATA))
        storage.delete(path)
    assert kinds(requests) == ["put", "get", "get", "head", "head", "list", "copy", "delete"]
    assert storage.read(f"{folder}/copy") == DATA


@pytest.mark.parametrize("size", [None, len(DATA)])
def test_an_open_file_asks_once_for_each_range(proxy, folder, size, monkeypatch):
    storage.write(f"{folder}/a", DATA)
    monkeypatch.setattr(objects, "BLOCK_BYTES", 20_000)
    with proxy.watching() as requests, storage.open_read(f"{folder}/a", size) as file:
        file.seek(50_000)
        assert file.read(10) + file.raw.read(0) + file.read(9_990) == DATA[50_000:60_000]
        file.seek(-5, os.SEEK_END)
        assert (file.read(), file.read(1)) == (DATA[-5:], b"")
    assert kinds(requests) == ["head"] * (size is None) + ["get", "get"]
    assert [request.received for request in requests[-2:]] == [20_000, 5]


def test_an_object_of_several_blocks(proxy, folder):
    data = DATA * 180
    with storage.create(f"{folder}/large") as file:
        file.writelines(data[at : at + 5_000_000] for at in range(0, len(data), 5_000_000))
    with proxy.watching() as requests, storage.open_read(f"{folder}/large") as file:
        assert b"".join(iter(lambda: file.read(1 << 20), b"")) == data
    assert kinds(requests) == ["head", "get", "get"]


@pytest.mark.parametrize("copies", [1, 180])
def test_a_write_that_is_given_up_leaves_no_object(proxy, folder, copies):
    with pytest.raises(KeyError), storage.create(f"{folder}/half") as file:
        file.write(DATA * copies)
        raise KeyError
    del file
    assert not storage.exists(f"{folder}/half")


def test_errors_name_the_object_and_the_cause(proxy, folder):
    path = f"{folder}/a"
    with pytest.raises(FileNotFoundError, match=re.escape(path)):
        storage.open_read(path)
    storage.write(path, DATA)
    with storage.open_read(path, len(DATA) + 1) as file, pytest.raises(OSError, match="no longer"):
        file.read()
    with proxy.watching(refusal), pytest.raises(OSError, match="ServiceUnavailable") as caught:
        storage.read(path)
    behind = storage.io_error_behind(caught.value)
    assert (behind.errno, behind.filename) == (errno.EIO, path)


def test_deletes_go_in_batches_and_show_progress(proxy, folder, monkeypatch, capsys):
    names = [f"{number} *&<é" for number in range(40)]
    fill(folder, [*names, "kept"])
    monkeypatch.setattr(type(storage.store_of(folder)), "delete_batch_size", 2)
    monkeypatch.setattr("beam_jobs.launch.progress.MANY_OBJECTS", 10)
    with proxy.watching() as requests:
        storage.delete_all(folder, [*names, "absent"], Progress(quiet=False).deleted)
    assert kinds(requests) == ["delete batch"] * 21
    assert storage.files_under(folder) == ["kept"]
    assert re.findall(r"clear up: (\d+) of 41 objects", capsys.readouterr().err) == ["32", "41"]


def test_a_key_that_a_batch_leaves_is_tried_again_and_named(proxy, folder):
    key = folder.partition("bucket/")[2] + "/b"

    def partly(request):
        if request.kind != "delete batch":
            return refusal(request, 403, "AccessDenied") if request.kind == "delete" else None
        if proxy.bucket.startswith("gs"):
            parts = (f"--x\r\n\r\nHTTP/1.1 {status} Text\r\n\r\n" for status in (204, 403, 404))
            return Answer(200, "".join(parts).encode())
        error = f"<Error><Key>{key}</Key><Code>AccessDenied</Code></Error>"
        return Answer(200, f"<DeleteResult>{error}</DeleteResult>".encode())

    with proxy.watching(partly) as requests, pytest.raises(OSError, match="AccessDenied") as caught:
        storage.delete_all(folder, "abc")
    assert kinds(requests) == ["delete batch", "delete"] and caught.value.filename == f"{folder}/b"


def test_a_store_without_batches(proxy, folder):
    fill(folder, "abc")
    with proxy.watching(lambda r: r.kind == "delete batch" and refusal(r, 400, "BadRequest")):
        storage.delete_tree(folder)
    assert not storage.files_under(folder)
