import contextlib

import pytest

from beam_jobs import JobError, Yt8m
from beam_jobs.output.folder import OutputFolder
from tests import inputs
from tests.transforms.staged import claimed_staging
from transforms import tasks
from transforms.analyze import stage as analyze
from transforms.analyze.feeding import Feed
from transforms.analyze.graph import Preprocessing
from transforms.analyze.measurement import MeasureRecords
from transforms.shuffle.merging import MergeChunks
from transforms.shuffle.repeats import FindRepeats
from transforms.staging.control import RunControl, StoppedError
from transforms.write.stage import WriteShards

TASK = tasks.Task("0", 1, None)


def test_a_later_run_stops_an_earlier_ones_workers_and_they_leave_nothing(tmp_path):
    folder = OutputFolder(str(tmp_path))
    control = RunControl(claimed_staging(folder.staging))
    assert not control.is_stopped()
    folder.open_staging(())
    assert control.is_stopped()
    control.stop()
    with contextlib.suppress(JobError), control.supervising(even_if_stopped=True):
        raise JobError("too late")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["README"]


@pytest.mark.parametrize(
    "run_task",
    [
        lambda staging: tasks.run_task(MergeChunks(staging), None, TASK),
        lambda staging: tasks.run_task(FindRepeats(staging, None), None, TASK),
        lambda staging: tasks.run_task(MeasureRecords(staging, None, True), None, TASK),
        lambda staging: next(
            analyze._read_batches((None, TASK), Feed(Preprocessing(None, None, staging)))
        ),
        lambda staging: tasks.run_task(WriteShards(staging, None), None, TASK),
    ],
    ids=["merge", "repeats", "measure", "analyze", "write"],
)
def test_a_stopped_task_does_not_look_at_its_input(tmp_path, run_task):
    staging = claimed_staging(tmp_path)
    RunControl(staging).stop()
    with pytest.raises(StoppedError):
        run_task(staging)


def test_a_stop_while_writing_leaves_the_other_shards_unwritten(tmp_path, monkeypatch):
    write_shard = WriteShards.run_task

    def write_and_then_stop(stage, state, place):
        shard = write_shard(stage, state, place)
        RunControl(stage.staging).stop()
        return shard

    monkeypatch.setattr(WriteShards, "run_task", write_and_then_stop)
    source, out = inputs.write_videos(tmp_path / "train0.tfrecord", 8), tmp_path / "out"
    with pytest.raises(JobError, match="the run was stopped"):
        Yt8m(input=source, output=out, views="all", num_shards=4, workers=1).run()
    assert len(list(out.glob(".shardmill-staging/*/shards/*"))) == 2  # one shard, and its index
    assert not (out / "manifest.json").exists()


def test_a_task_that_runs_twice_is_marked_once(tmp_path):
    control = RunControl(claimed_staging(tmp_path))
    control.mark_stage_begun("decode", 10)
    for task_id in ("a_1", "a_1", "b"):
        control.mark_task_done("decode", task_id, 3, rejects=1)
    assert control.progress_of("decode") == (6, 10, 2, False)
    control.mark_stage_ended("decode")
    assert control.progress_of("decode").has_ended
