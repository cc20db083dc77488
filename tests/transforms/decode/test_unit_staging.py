import gc
import json
import tracemalloc
import weakref

import numpy as np
import pytest

from beam_jobs import BadRecord, Batch, Feature, Origin, Schema, Source
from schemas.shared_options import SharedOptions
from tests.transforms.staged import claimed_staging
from transforms.decode.stage import Decode, RejectLimit
from transforms.io.units import Unit
from transforms.staging import chunks
from transforms.staging.values import inflated_blocks

SCHEMA = Schema.of([Feature("x")])
UNIT = Unit("unit", "", 1, [Source("a", "a", 1)])


class Windows:
    """Three input records of three windows each, a window to a batch."""

    def __init__(self, fault):
        self.fault = fault

    def final_batches(self, sources, schema, ledger):
        for number in range(3):
            ledger.read()
            for part in range(3):
                origin, is_bad = Origin(sources[0], number, part), (number, part) == (1, 2)
                if is_bad and self.fault == "found by the job":
                    ledger.reject(origin, BadRecord("late"))
                else:
                    yield Batch(
                        "train", [origin], {"x": [np.nan if is_bad and self.fault else number]}
                    )


def staged(folder, decoder, unit=UNIT):
    """Runs a unit through the decode stage, which reuses an earlier try if that is intact."""
    settings = SharedOptions(input="in", output="out")
    stage = Decode(claimed_staging(folder), settings, decoder, RejectLimit(1e9))
    return stage.run_unit(unit, SCHEMA)


def values(folder, tally):
    own = tally.splits["train"].chunks
    batches = chunks.read_sorted(str(folder), own, SCHEMA.analyzed, [0, chunks.NUM_BUCKETS])
    return sorted(x for batch in batches for x in batch["x"].tolist())


@pytest.mark.parametrize("fault", ["found by the loop", "found by the job"])
def test_a_record_that_goes_bad_late_is_one_reject_and_none_of_it_is_staged(
    tmp_path, monkeypatch, fault
):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    tally = staged(tmp_path, Windows(fault))
    assert tally.counts() == {"read": 3, "written": 2, "skipped": 0, "rejected": 1}
    assert values(tmp_path, tally) == [0, 0, 0, 2, 2, 2] and not tally.failures


@pytest.mark.parametrize("ending", [".chunks", ".json", ".jsonl.gz"])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_a_unit_whose_files_are_damaged_is_done_again(tmp_path, ending, share):
    job = Windows("found by the job")
    committed = staged(tmp_path, job)
    assert staged(tmp_path, job).resumed_units == 1
    named = {".chunks": committed.splits["train"].chunks[0].path, ".json": "units/unit.json"}
    path = tmp_path / named.get(ending, committed.reject_files[0].path)
    data = bytearray(path.read_bytes())
    data[int(share * len(data))] ^= 1
    path.write_bytes(data)
    tally = staged(tmp_path, job)
    assert tally.resumed_units == 0 and values(tmp_path, tally) == [0, 0, 0, 2, 2, 2]


def test_rejects_are_listed_and_not_held(tmp_path):
    class AllBad:
        def final_batches(self, sources, schema, ledger):
            for number in range(20_000):
                ledger.read()
                ledger.reject(Origin(sources[0], number), BadRecord("bad", f"{number:0200d}"))
            yield from ()

    tracemalloc.start()
    tally = staged(tmp_path, AllBad())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    lines = b"".join(inflated_blocks(str(tmp_path / tally.reject_files[0].path))).splitlines()
    assert [json.loads(line)["record"] for line in lines] == list(range(20_000))
    assert peak < 2_000_000


def test_a_finished_unit_lets_go_of_its_members_without_a_garbage_collection(tmp_path):
    class Member(Source):
        """Can be referred to weakly."""

    unit = Unit("unit", "", 1, [Member("a", "a", 1, data=b"a")])
    member = weakref.ref(unit.sources[0])
    gc.disable()
    try:
        assert staged(tmp_path, Windows(None), unit).accepted == 3
        del unit
        assert member() is None
    finally:
        gc.enable()
