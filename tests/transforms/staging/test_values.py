import json
from collections import Counter

import pytest

from beam_jobs import Feature
from transforms.decode.tally import SplitTally, Tally
from transforms.staging.folder import Staging
from transforms.staging.values import LineFile, inflated_blocks, stage_value


def test_a_value_comes_back_with_its_types(tmp_path):
    split = SplitTally(buckets=Counter({7: 2}), extra={"a": Feature("a", "int64", (None,))})
    tally = Tally(read=2, splits={"train": split}, unused=["not UTF-8: \udcff"])
    loaded = stage_value(Staging(str(tmp_path)), "tally", tally, Tally).load()
    assert loaded == tally and loaded.splits["train"].buckets.total() == 2


@pytest.mark.parametrize("count", [1, 20_000])
def test_every_line_comes_back(tmp_path, count):
    lines = [["member", number] for number in range(count)]
    file = LineFile(str(tmp_path / "lines"))
    for line in lines:
        file.add(line)
    assert file.close() and file.close()
    text = b"".join(inflated_blocks(str(tmp_path / "lines")))
    assert list(map(json.loads, text.splitlines())) == lines
