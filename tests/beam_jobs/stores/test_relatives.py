"""Servers that differ from Amazon's S3 or from a usual web server, and the pool of connections."""

import functools
import http.server
import random
import threading

import pytest

import shardmill
from beam_jobs.output.manifest_swap import ChangedError, ManifestSwap
from shardmill import storage
from shardmill.storage import objects
from tests.beam_jobs.output.test_convert import NIGHTLY
from tests.beam_jobs.stores.proxy import Answer, refusal


def like_ceph(request):
    if '"' in request.headers.get("if-match", ""):
        return refusal(request, 412, "PreconditionFailed")
    return None


def test_a_commit_on_a_store_that_refuses_a_quoted_etag(s3_proxy):
    folder = f"{s3_proxy.bucket}/ceph"
    storage.write(f"{folder}/manifest.json", b"old")
    first, late = (ManifestSwap(folder, f"{folder}/staging") for _ in range(2))
    with s3_proxy.watching(like_ceph) as requests:
        first.to(b"ours")
        with pytest.raises(ChangedError):
            late.to(b"a rival's")
    assert storage.read(f"{folder}/manifest.json") == b"ours"
    assert all("if-match" in request.headers for request in requests if request.kind == "put")


def test_an_upload_to_a_store_that_wants_equal_parts(s3_proxy, monkeypatch):
    block = 5 << 20  # the smallest part that S3 takes
    monkeypatch.setattr(objects, "BLOCK_BYTES", block)
    sizes, path = [], f"{s3_proxy.bucket}/r2"
    pieces = [random.Random(size).randbytes(size) for size in (block + 1, block + 700, 9)]

    def like_r2(request):
        if "partNumber" in request.query:
            sizes.append(
                int(request.headers.get("x-amz-decoded-content-length", len(request.body)))
            )
        elif "uploadId" in request.query and len(set(sizes[:-1])) > 1:
            return refusal(request, 400, "InvalidPart")
        return None

    with s3_proxy.watching(like_r2), storage.create(path) as file:
        for piece in pieces:
            file.write(piece)
    assert sizes == [block, block, 710]
    assert storage.read(path) == b"".join(pieces)


def test_64_threads_have_a_connection_each(proxy):
    path, everyone = f"{proxy.bucket}/pool", threading.Barrier(64, timeout=60)

    def waits_for_everyone(request):
        everyone.wait()
        return Answer(200, b"here")

    with proxy.watching(waits_for_everyone), storage.InheritingThreadPool(64) as pool:
        assert list(pool.map(storage.read, [path] * 64)) == [b"here"] * 64


@pytest.fixture(params=[False, True], ids=["silent", "says so"])
def without_ranges(request, tmp_path):
    """The address of a server for `tmp_path`. Python's own server ignores `Range`."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            if request.param:
                self.send_header("Accept-Ranges", "none")
            super().end_headers()

        def log_message(self, *arguments):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_whole_file_is_never_taken_for_a_range(without_ranges, tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    url = f"{without_ranges}/a"
    assert storage.read(url, 0, 4) == b"0123"
    assert storage.read(url, 0, 40) == b"0123456789"
    for start, stop in [(2, 4), (2, 40), (2, None)]:
        with pytest.raises(OSError, match="ignores the header Range") as caught:
            storage.read(url, start, stop)
        assert caught.value.filename == url


def test_a_file_of_many_blocks_is_read_without_ranges(without_ranges, tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "BLOCK_BYTES", 20_000)
    data = random.Random(0).randbytes(100_000)
    (tmp_path / "a").write_bytes(data)
    with storage.open_read(f"{without_ranges}/a") as file:
        assert b"".join(iter(lambda: file.read(7000), b"")) == data
    with storage.open_read(f"{without_ranges}/a") as file:
        file.seek(90_000)
        assert file.read() == data[90_000:]


def test_a_reader_names_the_cause_and_its_remedy_works(without_ranges, tmp_path):
    (tmp_path / "data").symlink_to(NIGHTLY)
    url = f"{without_ranges}/data"
    with pytest.raises(OSError, match="ignores the header Range.*cache_dir="):
        list(shardmill.iter_examples(url, "train"))
    cached = shardmill.iter_examples(url, "train", cache_dir=tmp_path / "cache")
    local = shardmill.iter_examples(NIGHTLY, "train")
    assert [record["id"] for record in cached] == [record["id"] for record in local]
