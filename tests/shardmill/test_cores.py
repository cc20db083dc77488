import io
import os

import pytest

from shardmill import cores


@pytest.mark.parametrize(
    ("quota", "expected"), [("max 100000", 8), ("250000 100000", 3), ("50000 100000", 1)]
)
def test_the_affinity_and_a_containers_quota_limit_the_cores(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(cores, "open", lambda path: io.StringIO(quota), raising=False)
    assert cores.usable_cores() == expected
