"""Whichever request fails, a whole data set is left, and the exit status tells which."""

import collections
import dataclasses
import itertools
import random
import re
import threading

import pytest

from tests.beam_jobs.stores.nights import KINDS, Nights
from tests.beam_jobs.stores.proxy import refusal

WAYS = ("once", "for good", "answer lost", "answer lost, then down")
SEEDED = [
    ("s3", "overwrite", "for good"),
    ("s3", "append", "answer lost, then down"),
    ("s3", "remove", "answer lost, then down"),
    ("s3", "compact", "for good"),
    ("gcs", "restore", "answer lost"),
    ("gcs", "first", "answer lost"),
]
WRITES = ("put", "copy", "delete", "delete batch")


def label(request):
    """The same in each run, although names have random parts and threads change the order."""
    if request.kind == "delete batch":  # which name comes first depends on those parts
        return request.kind, "staging" if ".shardmill-staging/" in request.name else "output"
    return request.kind, re.sub(r"[0-9a-f]{8,}", "*", request.name)


def numbered(requests):
    seen = collections.Counter()
    for request in requests:
        seen[label(request)] += 1
        yield (*label(request), seen[label(request)])


class Fault:
    def __init__(self, proxy, target, way):
        self._proxy, self._way = proxy, way
        self._label, self._left = target[:2], target[2]
        self._lock = threading.Lock()
        self.has_struck = False

    def __call__(self, request):
        with self._lock:
            matches = label(request) == self._label
            self._left -= matches
            strikes = matches and self._left == 0
            self.has_struck |= strikes
        if strikes and self._way.startswith("answer lost"):
            return dataclasses.replace(self._proxy.forward(request), is_lost=True)
        lasts = self._way.endswith("down") or (self._way == "for good" and matches)
        return refusal(request) if strikes or (self.has_struck and lasts) else None


@pytest.fixture(scope="module")
def nights(proxy):
    return Nights(proxy.bucket)


def pytest_generate_tests(metafunc):
    cases = SEEDED
    if metafunc.config.getoption("requests") != "seeded":
        cases = list(itertools.product(("s3", "gcs"), KINDS, WAYS))
    metafunc.parametrize(("proxy", "kind", "way"), cases, indirect=["proxy"], scope="module")


def test_each_request_fails_in_turn(proxy, nights, kind, way, pytestconfig, subtests):
    nights.start(kind)
    with proxy.watching() as requests:
        assert nights.run(kind)[0] == 0
    targets = list(numbered(requests))
    extent = pytestconfig.getoption("requests")
    if extent == "commit":
        targets = targets[targets.index(("put", "out/.shardmill-staging/journal.json", 1)) :]
    # A read has no effect, so a store that goes down after one is down before the next write.
    targets = [t for t in targets if t[0] in WRITES or not way.endswith("down")]
    # How often the launcher looks at the progress depends on the clock.
    targets = [t for t in targets if "/progress/" not in t[1] or t[0] != "list" or t[2] == 1]
    if extent == "seeded":
        targets = random.Random(f"{kind} {way}").sample(sorted(targets), 1)
    for target in targets:
        with subtests.test(str(target)):
            check(proxy, nights, kind, way, target)


def check(proxy, nights, kind, way, target):
    nights.start(kind)
    fault = Fault(proxy, target, way)
    with proxy.watching(fault):
        status, result = nights.run(kind)
    assert fault.has_struck
    published = nights.published(kind)
    if status == 3:
        assert way.endswith("down") and target[:2] == ("put", "out/manifest.json")
    else:
        assert (status, published) in ((0, "new"), (1, "old")), result
    if way in ("once", "answer lost"):
        assert status == 0 and not nights.leftovers(), result
        return
    if status == 1:
        assert proxy.bucket in result["error"]
    nights.expire_leases()
    if status == 0 and nights.leftovers():
        assert "clearing up failed" in " ".join(result["notices"])
    assert nights.run(kind)[0] == 0
    assert nights.published(kind) == "new" and not nights.leftovers()
