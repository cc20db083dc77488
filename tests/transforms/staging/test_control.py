import contextlib

import pytest

from beam_jobs import JobError, Yt8m
from beam_jobs.output.folder import OutputFolder
from tests import inputs
from transforms.analyze import stage as analyze
from transforms.shuffle import merging, repeats
from transforms.staging.control import Mailbox, StopFlag, StoppedError
from transforms.staging.folder import Staging
from transforms.write.shard_writer import ShardWriter


def test_a_later_run_stops_an_earlier_ones_workers_and_they_leave_nothing(tmp_path):
    folder = OutputFolder(str(tmp_path))
    staging = Staging(folder.staging, revocable=True)
    stop = StopFlag(staging)
    stop.claim()
    assert not stop.is_set()
    folder.open_staging(())
    assert stop.is_set()
    stop.set()
    with contextlib.suppress(JobError), Mailbox(staging).reporting_errors():
        raise JobError("too late")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["README"]


@pytest.mark.parametrize(
    "task",
    [
        lambda staging: merging.merge(None, staging),
        lambda staging: repeats.find_repeats(None, None, staging),
        lambda staging: next(analyze._batches(None, None, staging)),
        lambda staging: ShardWriter(merging.Merged(None, None), None, staging, None).write(None),
    ],
    ids=["merge", "repeats", "analyze", "write"],
)
def test_a_stopped_task_does_not_look_at_its_input(tmp_path, task):
    staging = Staging(str(tmp_path))
    StopFlag(staging).set()
    with pytest.raises(StoppedError):
        task(staging)


def test_a_stop_while_writing_leaves_the_other_shards_unwritten(tmp_path, monkeypatch):
    write = ShardWriter.write

    def then_stop(writer, task):
        receipt = write(writer, task)
        StopFlag(writer._staging).set()
        return receipt

    monkeypatch.setattr(ShardWriter, "write", then_stop)
    source, out = inputs.write_videos(tmp_path / "train0.tfrecord", 8), tmp_path / "out"
    with pytest.raises(JobError, match="the run was stopped"):
        Yt8m(input=source, output=out, views="all", num_shards=4, workers=1).run()
    assert len(list(out.glob(".shardmill-staging/*/shards/*"))) == 2  # one, and its index
    assert not (out / "manifest.json").exists()
