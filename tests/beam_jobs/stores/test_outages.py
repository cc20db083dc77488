"""A store that is away for longer than its client retries. No test waits out a real pause."""

import dataclasses
import types

import apache_beam as beam
import pytest

import shardmill
from beam_jobs.output import locking
from beam_jobs.runners.beam_internals import BundleRunner
from beam_jobs.runners.executors import ThreadExecutor
from shardmill import storage
from shardmill.storage import objects, retries
from tests.beam_jobs.stores.nights import Nights
from tests.beam_jobs.stores.proxy import Answer, refusal


@pytest.fixture(scope="module")
def nights(proxy):
    return Nights(proxy.bucket)


@pytest.fixture
def pauses(proxy, monkeypatch):
    """The list of pauses between tries. Each moves the clock on by 10 s, and takes no time."""
    made = []
    clock = types.SimpleNamespace(sleep=made.append, monotonic=lambda: 10.0 * len(made))
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(retries, "LIMIT_SECONDS", 120)
    return made


def cut(request):
    return Answer(0, is_lost=True)


@pytest.mark.parametrize("fault", [refusal, cut])
def test_each_kind_of_request_outlasts_an_outage(proxy, pauses, fault):
    folder = f"{proxy.bucket}/outage"
    first, second = f"{folder}/a", f"{folder}/b"
    steps = [
        (lambda: storage.write(first, b"one"), None),
        (lambda: storage.replace_if(second, b"two", folder, None), None),
        (lambda: storage.put_in_place(first, second, 3), None),
        (lambda: storage.open_read(second).read(), b"one"),
        (lambda: storage.read(second, 1, 3), b"ne"),
        (lambda: storage.size(second), 3),
        (lambda: storage.delete_all(folder, ["a"]), None),
        (lambda: storage.files_under(folder), ["b"]),
        (lambda: storage.delete(second), None),
    ]
    notices = []
    for step, expected in steps:
        pauses.clear()
        with proxy.watching(lambda r: not pauses and fault(r)), retries.waiting(notices.append):
            assert step() == expected
        assert len(pauses) == 1
    assert len(notices) == len(steps)
    assert f"tries again for up to 120 s. {first}: " in notices[0]


def test_waiting_has_a_limit_and_clearing_up_does_not_wait_again(proxy, pauses):
    path, notices = f"{proxy.bucket}/a", []
    with proxy.watching(refusal), retries.waiting(notices.append):
        with pytest.raises(OSError, match=rf"\(tried for 120 s\): '{path}'"):
            storage.read(path)
        with pytest.raises(OSError, match=path):
            storage.delete(path)
    assert (len(pauses), len(notices)) == (12, 2)


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (404, "NoSuchBucket")])
def test_a_lasting_error_is_not_waited_on(proxy, pauses, status, code):
    rule = proxy.watching(lambda request: refusal(request, status, code))
    with rule, retries.waiting(), pytest.raises(OSError, match=f"{proxy.bucket}/a"):
        storage.read(f"{proxy.bucket}/a")
    assert not pauses


def test_a_reader_does_not_wait(proxy, pauses):
    with proxy.watching(refusal), pytest.raises(OSError, match="manifest.json"):
        shardmill.read_manifest(f"{proxy.bucket}/out")
    assert not pauses


def test_a_run_that_lost_its_lease_in_the_outage_does_not_commit(proxy, pauses):
    output = f"{proxy.bucket}/taken"
    with locking.locked(output) as lease:
        storage.delete(lease.path)  # as the run does that takes over
        rule = proxy.watching(lambda request: not pauses and refusal(request))
        with rule, pytest.raises(OSError, match="another run took the output over"):
            storage.replace_if(f"{output}/manifest.json", b"ours", output, None)
    assert storage.files_under(output) == []


def test_a_bundle_runs_again_when_an_upload_in_parts_fails(proxy, pauses):
    path, size = f"{proxy.bucket}/large", objects.BLOCK_BYTES + 1

    def upload(_):
        with storage.create(path) as file:
            file.write(bytes(size))

    rule = proxy.watching(lambda request: not pauses and refusal(request))
    with rule, beam.Pipeline(BundleRunner(ThreadExecutor(1))) as pipeline:
        _ = pipeline | beam.Impulse() | beam.Map(upload)
    assert (len(pauses), storage.size(path)) == (1, size)


def test_a_job_outlasts_outages_from_its_lease_to_its_commit(proxy, nights, pauses):
    def hashes():
        return [shard.sha256 for shard in shardmill.read_manifest(nights.out).shards]

    nights.start("append")
    assert nights.run("append")[0] == 0
    expected = hashes()
    places = [".shardmill-leases/", "/units/", "/shards/", "journal.json", "out/manifest.json"]
    ends = [0]  # for each outage, the number of pauses after which it is over

    def goes_down(request):
        """Each outage begins with a write that takes effect, but whose answer is lost."""
        if len(pauses) < ends[-1]:
            return refusal(request)
        if places and request.kind == "put" and places[0] in request.name:
            del places[0]
            ends.append(len(pauses) + 2)
            return dataclasses.replace(proxy.forward(request), is_lost=True)
        return None

    nights.start("append")
    with proxy.watching(goes_down):
        status, result = nights.run("append")
    assert (status, places) == (0, []), result
    assert hashes() == expected and not nights.leftovers()
    assert "the store is unavailable" in " ".join(result["notices"])
