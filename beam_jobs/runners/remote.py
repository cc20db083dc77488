"""Follow a submitted job to its end. The launcher never leaves one without stopping it."""

import time
from collections.abc import Callable
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.runners.runner import PipelineState

from beam_jobs.runners import beam_options, flink
from beam_jobs.runners.flink import FlinkJob
from schemas.errors import JobError
from transforms.staging.control import RunControl

POLL_SECONDS = 10
# Polls in a row without an answer. Dataflow's API comes back; a job server that died does not.
DATAFLOW_UNANSWERED_POLLS = 360
JOB_SERVER_UNANSWERED_POLLS = 6


class RemoteJob:
    """Make it before the pipeline: it names the job in `options`, and Beam changes them later.

    Args:
        has_delivered: Whether the job's last step has run, as staging shows it.
    """

    def __init__(
        self,
        options: PipelineOptions,
        control: RunControl,
        has_delivered: Callable[[], bool],
        notice: Callable[[str], None],
    ) -> None:
        self._control = control
        self._has_delivered = has_delivered
        self._notice = notice
        self._is_template = beam_options.is_template(options)
        self._flink = FlinkJob.named(options, control.staging.attempt)
        on_dataflow = beam_options.runner_name(options) == "dataflow"
        self._max_unanswered = (
            DATAFLOW_UNANSWERED_POLLS if on_dataflow else JOB_SERVER_UNANSWERED_POLLS
        )
        # Beam ends the workers in this process as soon as its wait fails.
        self._ends_with_wait = beam_options.environment(options) == "LOOPBACK"
        self._has_ended = False

    def run(self, pipeline: Any) -> Any:
        """Returns Beam's result once the job is done, or None for a template."""
        result = None
        try:
            result = pipeline.run()
            if self._is_template:
                return None
            if self._flink:
                self._notice(f"the runner's job is {self._flink.name}")
            elif hasattr(result, "job_id"):
                self._notice(f"the runner's job is {result.job_id()}")
            state = self._final_state(result)
        except BaseException:
            if not self._has_ended:
                self._abandon(result)
            raise
        if state != PipelineState.DONE:
            raise JobError(f"the runner's job ended in the state {state}")
        return result

    def _final_state(self, result: Any) -> str:
        """Beam's wait raises when the job fails, and also when it only loses sight of the job."""
        try:
            state: str | None = result.wait_until_finish()
        except Exception as error:
            state = _state_of(result)
            self._has_ended = PipelineState.is_terminal(state)
            if state != PipelineState.DONE and (self._has_ended or self._ends_with_wait):
                raise
            if not self._has_ended:
                cause = str(error).strip().partition("\n")[0] or repr(error)
                self._notice(f"lost sight of the runner's job, and still waiting for it: {cause}")
        unanswered = 0
        while not PipelineState.is_terminal(state):
            if state is None and self._delivered():
                return str(PipelineState.DONE)
            unanswered = unanswered + 1 if state is None else 0
            if unanswered > self._max_unanswered:
                raise JobError(
                    f"the runner has not answered for {self._max_unanswered * POLL_SECONDS} s, so its "
                    "job is told to stop. The same command continues the work."
                )
            time.sleep(POLL_SECONDS)
            state = _state_of(result)
        return str(state)

    def _delivered(self) -> bool:
        try:
            return self._has_delivered()
        except Exception:  # what hides the runner may hide the store too
            return False

    def _abandon(self, result: Any) -> None:
        """Each way is tried whatever became of the others, and none hides why we are leaving."""
        _failure_of(self._control.stop)
        failure = _failure_of(result.cancel) if result is not None else None
        if self._flink:
            failure = _failure_of(self._flink.cancel)
        if failure:
            self._notice(
                "the runner's job could not be cancelled. It cannot publish, but see that it "
                f"has ended: {failure}"
            )


def _state_of(result: Any) -> str | None:
    """None if the runner does not answer. Each runner's client has errors of its own."""
    try:
        return str(result.state)
    except Exception:
        return None


def _failure_of(action: Callable[[], object]) -> str | None:
    try:
        action()
    except Exception as error:
        return " ".join(str(error).split())[:200] or repr(error)
    return None


# The checks of a remote runner that wait until there is work to submit.


CONNECT_SECONDS = 60


def check(options: PipelineOptions, notice: Callable[[str], None]) -> None:
    for text in flink.review(options):
        notice(text)
    _check_job_server(options)


def _check_job_server(options: PipelineOptions) -> None:
    """Beam would wait for the connection as long as we let it wait for the whole job."""
    import grpc

    portable = options.view_as(PortableOptions)
    endpoint, seconds = portable.job_endpoint, portable.job_server_timeout
    if endpoint in (None, "", "embed") or beam_options.runner_name(options) == "dataflow":
        return
    if seconds == beam_options.JOB_SECONDS:
        seconds = CONNECT_SECONDS
    with grpc.insecure_channel(endpoint) as channel:
        try:
            grpc.channel_ready_future(channel).result(timeout=seconds)
        except grpc.FutureTimeoutError:
            raise JobError(
                f"--job_endpoint {endpoint}: no job server answered within {seconds} s."
            ) from None
