import numpy as np

from beam_jobs import Schema
from tests.transforms.staged import FEATURES, claimed_staging, keys_read, random_keys, write_chunk
from transforms.decode.tally import Decoded, SplitTally, Tally
from transforms.shuffle import merging
from transforms.staging import chunks
from transforms.staging.values import stage_value
from transforms.tasks import run_here


def test_many_chunks_become_few_for_each_key_and_keep_every_record(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "MAX_CHUNKS", 4)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200_000)
    staging = claimed_staging(tmp_path)
    keys = [random_keys(seed, 30) for seed in range(17)]
    staged = [write_chunk(tmp_path, f"chunk{index}", own) for index, own in enumerate(keys)]
    tally = Tally(splits={"many": SplitTally(staged), "few": SplitTally(staged[:4])})
    decoded = Decoded(
        stage_value(staging, "schema", Schema({"*": FEATURES}), Schema),
        stage_value(staging, "tally", tally, Tally),
    )
    merged = run_here(merging.MergeChunks(staging), decoded)

    assert merged.chunks_to_write("few") == staged[:4]
    many = merged.chunks_to_write("many")
    assert keys_read(tmp_path, many) == sorted(np.concatenate(keys).tolist())
    assert sum(chunk.first_bucket <= 30_000 <= chunk.last_bucket for chunk in many) <= 4 < len(many)
