"""Beam's own client of the job API, against a job server that runs nothing."""

from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import grpc
import pytest
from apache_beam.portability.api import beam_job_api_pb2 as api
from apache_beam.portability.api import beam_job_api_pb2_grpc as api_grpc

from beam_jobs import JobError
from beam_jobs.runners import beam_options, remote
from tests.beam_jobs.runners.servers import free_port
from tests.inputs import write_files
from tests.words import Words
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging


class JobServer(api_grpc.JobServiceServicer):
    def __init__(self):
        self.deadline, self.polls, self.cancelled = None, None, False

    def DescribePipelineOptions(self, request, context):
        return api.DescribePipelineOptionsResponse()

    def Prepare(self, request, context):
        return api.PrepareJobResponse(preparation_id="job")

    def Run(self, request, context):
        return api.RunJobResponse(job_id="job")

    def GetMessageStream(self, request, context):
        return iter(())

    def GetStateStream(self, request, context):
        """It breaks if there are `polls` to answer."""
        self.deadline = context.time_remaining()
        yield api.JobStateEvent(state=api.JobState.RUNNING)
        if self.polls is not None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the stream broke")
        yield api.JobStateEvent(state=api.JobState.DONE)

    def GetState(self, request, context):
        if not self.polls or (state := self.polls.pop(0)) is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, "no answer")
        return api.JobStateEvent(state=state)

    def Cancel(self, request, context):
        self.cancelled = True
        return api.CancelJobResponse()


def flags(port):
    workers = ["--environment_type=PROCESS", '--environment_config={"command": "unused"}']
    return ["--runner=PortableRunner", f"--job_endpoint=localhost:{port}", *workers]


@pytest.fixture
def service():
    service, server = JobServer(), grpc.server(ThreadPoolExecutor(4))
    api_grpc.add_JobServiceServicer_to_server(service, server)
    service.port = server.add_insecure_port("localhost:0")
    server.start()
    yield service
    server.stop(0)


@pytest.fixture
def control(tmp_path):
    control = RunControl(Staging(str(tmp_path)))
    control.claim()
    return control


@pytest.fixture
def follow(service, control, monkeypatch):
    monkeypatch.setattr(remote, "POLL_SECONDS", 0)

    def follow(*more, has_delivered=False):
        options = beam_options.parse([*flags(service.port), *more], Words(input="a", output="b"))
        job = remote.RemoteJob(options, control, lambda: has_delivered, print)
        pipeline = beam.Pipeline(options=options)
        _ = pipeline | beam.Impulse()
        job.run(pipeline)

    return follow


def test_a_job_may_run_for_months_unless_a_timeout_is_given(service, follow):
    follow()
    assert service.deadline > 300 * 24 * 3600
    follow("--job_server_timeout=300")
    assert service.deadline < 400


def test_a_job_server_that_is_not_there_fails_before_anything_is_staged(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "CONNECT_SECONDS", 0.1)
    source = write_files(tmp_path / "in", {"cat/1.txt": "a"})
    with pytest.raises(JobError, match="no job server answered within"):
        Words(input=source, output=tmp_path / "out").run(flags(free_port()))
    assert not (tmp_path / "out").exists()


def test_a_broken_stream_and_missed_polls_do_not_end_the_wait(service, follow, control):
    gap = [None] * remote.JOB_SERVER_UNANSWERED_POLLS
    service.polls = [*gap, "RUNNING", *gap, "DONE"]
    follow()
    assert not service.polls and not service.cancelled and not control.is_stopped()


def test_a_job_that_fails_out_of_sight_fails_the_run(service, follow):
    service.polls = ["RUNNING", "FAILED"]
    with pytest.raises(JobError, match="ended in the state FAILED"):
        follow()


def test_a_job_that_stays_out_of_sight_is_stopped_unless_it_has_delivered(service, follow, control):
    service.polls = []
    follow(has_delivered=True)
    assert not service.cancelled and not control.is_stopped()
    with pytest.raises(JobError, match="has not answered"):
        follow()
    assert service.cancelled and control.is_stopped()
