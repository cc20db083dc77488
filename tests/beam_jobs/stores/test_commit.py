"""The one request that publishes, and what comes after it."""

import dataclasses

import pytest

import shardmill
from beam_jobs.cli import main
from beam_jobs.output.manifest_swap import ChangedError, ManifestSwap
from shardmill import storage
from tests.beam_jobs.stores.nights import Nights
from tests.beam_jobs.stores.proxy import refusal


@pytest.fixture(scope="module")
def nights(proxy):
    return Nights(proxy.bucket)


@pytest.fixture(params=[None, b"old"], ids=["first", "later"])
def swap(proxy, request):
    storage.delete_tree(f"{proxy.bucket}/swap")
    if request.param:
        storage.write(f"{proxy.bucket}/swap/manifest.json", request.param)
    return ManifestSwap(f"{proxy.bucket}/swap", f"{proxy.bucket}/swap/staging")


def is_commit(request):
    return request.kind == "put" and request.name.endswith("/manifest.json")


def test_a_rivals_manifest_is_not_replaced(proxy, swap):
    storage.write(f"{proxy.bucket}/swap/manifest.json", b"theirs")
    with pytest.raises(ChangedError, match="swap was changed during this run"):
        swap.to(b"ours")
    assert storage.read(f"{proxy.bucket}/swap/manifest.json") == b"theirs"


def test_a_retry_that_is_refused_because_the_first_try_took_effect(proxy, swap):
    def loses_first(request):
        return len(requests) == 1 and dataclasses.replace(proxy.forward(request), is_lost=True)

    with proxy.watching(loses_first) as requests:
        swap.to(b"ours")
    assert [request.status for request in requests if is_commit(request)] == [200, 412]
    assert storage.read(f"{proxy.bucket}/swap/manifest.json") == b"ours"


def test_a_store_that_has_no_preconditions(proxy, swap):
    def refuses(request):
        has_one = {"if-match", "if-none-match"} & request.headers.keys()
        return refusal(request, 501, "NotImplemented") if has_one else None

    with proxy.watching(refuses):
        swap.to(b"ours")
    assert storage.read(f"{proxy.bucket}/swap/manifest.json") == b"ours"


def test_a_refused_commit_keeps_the_old_data_set(proxy, nights):
    nights.start("overwrite")
    with proxy.watching(lambda request: is_commit(request) and refusal(request)):
        status, result = nights.run("overwrite")
    assert (status, nights.published("overwrite")) == (1, "old")
    assert result["error"].startswith(f"{nights.out}/manifest.json: ")


def test_a_store_that_stays_down_after_the_commit(proxy, nights):
    def goes_down(request):
        if any(is_commit(earlier) and earlier.status for earlier in requests):
            return refusal(request)
        return is_commit(request) and dataclasses.replace(proxy.forward(request), is_lost=True)

    nights.start("overwrite")
    with proxy.watching(goes_down) as requests:
        status, result = nights.run("overwrite")
    assert (status, nights.published("overwrite")) == (3, "new")
    assert "it is not known whether the new data set is published" in result["error"]
    nights.expire_leases()
    assert nights.run("overwrite")[0] == 0 and not nights.leftovers()


def test_clearing_up_that_fails_is_a_notice(proxy, nights):
    def refuses_deletes(request):
        is_late = any(map(is_commit, requests))
        return is_late and request.kind.startswith("delete") and refusal(request, 403, "Denied")

    nights.start("append")
    with proxy.watching(refuses_deletes) as requests:
        status, result = nights.run("append")
    assert (status, nights.published("append")) == (0, "new")
    assert "is published, but clearing up failed" in " ".join(result["notices"])
    nights.expire_leases()
    assert nights.run("append")[0] == 0 and not nights.leftovers()


def test_verify_reads_each_shard_once(proxy, nights):
    nights.start("overwrite")
    (shard,) = shardmill.read_manifest(nights.out).shards
    with proxy.watching() as requests:
        assert main(["verify", nights.out]) == 0
    own = [request for request in requests if request.name.endswith(shard.path)]
    assert [request.kind for request in own] == ["head", "get"]
    assert own[1].received == shard.num_bytes
