import numpy as np

from beam_jobs import Schema
from tests.transforms.staged import FEATURES, keys_read, random_keys, write_chunk
from transforms.decode.tally import Decoded, SplitTally, Tally
from transforms.shuffle import merging
from transforms.staging import chunks
from transforms.staging.folder import Staging
from transforms.staging.values import stage_value


def test_many_runs_become_few_for_each_key_and_keep_every_record(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "MAX_RUNS", 4)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200_000)
    staging = Staging(str(tmp_path))
    keys = [random_keys(seed, 30) for seed in range(17)]
    staged = [write_chunk(tmp_path, f"run{index}", own) for index, own in enumerate(keys)]
    tally = Tally(splits={"many": SplitTally(staged), "few": SplitTally(staged[:4])})
    decoded = Decoded(
        stage_value(staging, "schema", Schema({"*": FEATURES}), Schema),
        stage_value(staging, "tally", tally, Tally),
    )
    results = [merging.merge(task, staging) for task in merging.merge_tasks(decoded)]
    merged = merging.collected(decoded, results, staging)

    assert merged.runs_of("few") == staged[:4]
    many = merged.runs_of("many")
    assert keys_read(tmp_path, many) == sorted(np.concatenate(keys).tolist())
    assert sum(run.first_bucket <= 30_000 <= run.last_bucket for run in many) <= 4 < len(many)
