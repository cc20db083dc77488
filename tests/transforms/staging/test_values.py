from collections import Counter

from beam_jobs import Feature
from transforms.decode.tally import SplitTally, Tally
from transforms.staging.control import Marks
from transforms.staging.folder import Staging
from transforms.staging.values import stage_value


def test_a_value_comes_back_with_its_types(tmp_path):
    split = SplitTally(buckets=Counter({7: 2}), extra={"a": Feature("a", "int64", (None,))})
    tally = Tally(read=2, splits={"train": split}, unused=["not UTF-8: \udcff"])
    loaded = stage_value(Staging(str(tmp_path)), "tally", tally, Tally).load()
    assert loaded == tally and loaded.splits["train"].buckets.total() == 2


def test_a_task_that_runs_twice_is_marked_once(tmp_path):
    marks = Marks(Staging(str(tmp_path)), "decode")
    marks.begin(10)
    for task in ("a_1", "a_1", "b"):
        marks.finish_task(task, 3, rejects=1)
    assert marks.read() == (6, 10, 2, False)
    marks.end()
    assert marks.read().has_ended
