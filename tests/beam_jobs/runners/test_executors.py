import os

import apache_beam as beam
from apache_beam.runners.worker import statesampler

from beam_jobs.cli import synthetic
from beam_jobs.runners.beam_internals import BundleRunner
from beam_jobs.runners.executors import ThreadExecutor
from tests.outputs import command


def test_worker_processes_leave_no_temporary_files(tmp_path):
    synthetic.write_videos(tmp_path / "in", 2, 50)  # enough for processes
    (temporary := tmp_path / "temporary").mkdir()
    arguments = ("--input", tmp_path / "in", "--output", tmp_path / "out", "--workers", 2)
    command("yt8m", *arguments, env=os.environ | {"TMPDIR": str(temporary)})
    assert not list(temporary.iterdir())


def test_a_bundle_does_not_wait_long_for_beams_timer(tmp_path):
    def note(_):
        period = statesampler.get_current_tracker().sampling_period_ms
        (tmp_path / "period").write_text(str(period))

    executor = ThreadExecutor(1)
    with beam.Pipeline(BundleRunner(executor)) as pipeline:
        _ = pipeline | beam.Impulse() | beam.Map(note)
    executor.close()
    assert int((tmp_path / "period").read_text()) < statesampler.DEFAULT_SAMPLING_PERIOD_MS / 10
