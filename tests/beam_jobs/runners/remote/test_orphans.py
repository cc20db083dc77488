"""Jobs that go on without their launcher or their lease. The runner keeps a job until told."""

import contextlib
import fnmatch
import os
import types

import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dataflow import dataflow_runner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import PipelineRunner

from beam_jobs import JobError
from beam_jobs.launch import run as launch
from beam_jobs.launch.execution import Execution
from beam_jobs.output import locking
from beam_jobs.runners import beam_options, remote
from tests.inputs import write_files
from tests.outputs import tree
from tests.words import Words, words
from transforms.write.stage import Written

FLAGS = [
    f"--runner={__name__}.KeepingRunner",
    *("--environment_type=PROCESS", '--environment_config={"command": "unused"}'),
]


class KeepingRunner(PipelineRunner):
    """`result` is given a function that runs the job, and returns what the launcher waits on."""

    result = None

    def run_pipeline(self, pipeline, options):
        return KeepingRunner.result(
            lambda: FnApiRunner().run_pipeline(pipeline, PipelineOptions([]))
        )


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def job(tmp_path, out):
    def job(word):
        source = write_files(tmp_path / word, {"cat/1.txt": word})
        return Words(input=source, output=out, overwrite=True)

    return job


@pytest.fixture
def launch_with(job, monkeypatch):
    monkeypatch.setattr(remote, "POLL_SECONDS", 0)
    monkeypatch.setattr(locking, "_file_lock", lambda output: contextlib.nullcontext(False))

    def launch_with(result):
        monkeypatch.setattr(KeepingRunner, "result", result)
        return job("first").run(FLAGS)

    return launch_with


def drop_leases(out):
    [lease] = (out / ".shardmill-leases").iterdir()
    lease.unlink()


def waiting_with(wait):
    return types.SimpleNamespace(wait_until_finish=wait, state="FAILED")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_failed_dataflow_poll_keeps_the_lease_until_the_job_ends(launch_with, out):
    """With Beam's own result, whose wait gives up when one call of its polling thread fails."""
    states, polls = dataflow_runner.dataflow_api.JobState, []

    def described(state):
        return dataflow_runner.dataflow_api.Job(id="job", current_state=state)

    def result(run_job):
        def get_job(job_id):
            polls.append(job_id)
            if len(polls) < 4:
                raise ConnectionError
            with pytest.raises(JobError, match="another run is writing"), locking.locked(str(out)):
                pass
            run_job()
            return described(states.JOB_STATE_DONE)

        runner = types.SimpleNamespace(dataflow_client=types.SimpleNamespace(get_job=get_job))
        running = described(states.JOB_STATE_RUNNING)
        return dataflow_runner.DataflowPipelineResult(running, runner, PipelineOptions([]))

    summary = launch_with(result)
    assert words(out) == ["first"] and len(polls) == 4
    assert any("lost sight" in notice for notice in summary.notices)


@pytest.mark.parametrize("has_finished", [False, True])
def test_a_job_that_lost_its_lease_leaves_the_later_runs_output_alone(
    launch_with, job, out, has_finished
):
    later = {}

    def result(run_job):
        def wait():
            if has_finished:
                run_job()
            drop_leases(out)
            job("later").run()
            later.update(tree(out))
            if not has_finished:
                run_job()
            return "DONE"

        return waiting_with(wait)

    with pytest.raises(JobError, match="cleared during this run"):
        launch_with(result)
    # tf.Transform saves its graph in a step that waits for no input, so the runner may get to it
    # before the first step that sees the loss of the claim.
    left = fnmatch.filter(tree(out), ".shardmill-staging/*/tft/*")
    assert words(out) == ["later"]
    assert {path: own for path, own in tree(out).items() if path not in left} == later
    job("latest").run()
    assert not (out / ".shardmill-staging").exists()


def test_a_lease_that_is_lost_while_planning_deletes_nothing(launch_with, out, monkeypatch):
    plan, theirs = launch.prepare, {".shardmill-staging/theirs/shard": "records"}

    def slow_plan(*arguments):
        prepared = plan(*arguments)
        drop_leases(out)
        write_files(out, theirs)
        return prepared

    monkeypatch.setattr(launch, "prepare", slow_plan)
    with pytest.raises(JobError, match="lease expired"):
        launch_with(None)
    assert list(tree(out)) == list(theirs)


@pytest.mark.parametrize("has_published", [False, True])
def test_a_templates_last_step_needs_the_lease(launch_with, out, monkeypatch, has_published):
    monkeypatch.setattr(beam_options, "is_template", lambda options: True)
    submit, kept = Execution.submit, []

    def without_last_step(execution, last_step):
        submit(execution)
        kept.extend([last_step, execution._control.collect(Written)])

    monkeypatch.setattr(Execution, "submit", without_last_step)
    launch_with(lambda run_job: run_job())
    last_step, written = kept
    last_step(written) if has_published else drop_leases(out)
    with locking.locked(str(out)):
        write_files(out, {".shardmill-staging/theirs/shard": "records"})
        before = tree(out)
        with contextlib.nullcontext() if has_published else pytest.raises(JobError, match="lease"):
            last_step(written)
        assert tree(out) == before
    assert (out / "manifest.json").exists() == has_published


def test_checking_a_lease_that_ran_out_unnoticed_renews_it(tmp_path):
    with locking.locked(str(tmp_path), detached=True) as lease:
        pass
    os.utime(lease.path, (0, 0))
    lease.check()
    with pytest.raises(JobError, match="another run is writing"), locking.locked(str(tmp_path)):
        pass
