"""Runs a job on a remote runner, such as Flink or Dataflow, and follows it to its end.

Such a job can outlive its launcher, so the launcher stops the job whenever it gives up waiting.
"""

import time
from collections.abc import Callable
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.runners.runner import PipelineState

from beam_jobs.runners import beam_options, flink
from beam_jobs.runners.flink import FlinkJob
from schemas.errors import JobError
from transforms.staging.control import RunControl

CONNECT_SECONDS = 60
POLL_SECONDS = 10
# The launcher gives up after this many polls in a row have had no answer. It waits longer for
# Dataflow, whose API comes back after an outage, than for a job server, which has probably died.
DATAFLOW_UNANSWERED_POLLS = 360
JOB_SERVER_UNANSWERED_POLLS = 6


class RemoteJob:
    """Submits one pipeline to a remote runner, and waits for it.

    Make this object before the pipeline. It gives the job its name in `options`, and it reads
    options that Beam changes later.

    Args:
        control: Tells the job's workers to stop if the launcher gives up.
        has_delivered: Returns whether the job's last step has left its result in staging.
        notice: Receives the messages for the user.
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
        # LOOPBACK workers run in this process, and Beam ends them as soon as its wait fails.
        self._ends_with_wait = beam_options.environment(options) == "LOOPBACK"
        self._has_ended = False

    def run(self, pipeline: Any) -> Any:
        """Runs the pipeline, and returns Beam's result when it is done, or None for a template."""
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
        """Waits for the job to end, and returns its last state.

        Beam's wait raises when the job fails, but also when it only loses contact with the job. In
        that case this method goes on by polling.
        """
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
                seconds = self._max_unanswered * POLL_SECONDS
                raise JobError(
                    f"the runner has not answered for {seconds} s, so its job is told to stop. "
                    "The same command continues the work."
                )
            time.sleep(POLL_SECONDS)
            state = _state_of(result)
        return str(state)

    def _delivered(self) -> bool:
        try:
            return self._has_delivered()
        except Exception:  # the outage that hides the runner may hide the store too
            return False

    def _abandon(self, result: Any) -> None:
        """Stops the job, both through staging and through the runner.

        Each way is tried even if another has failed. No failure is raised, because that would hide
        the error for which the launcher is giving up.
        """
        _failure_of(self._control.stop)
        failure = _failure_of(result.cancel) if result is not None else None
        if self._flink:
            failure = _failure_of(self._flink.cancel)
        if failure:
            self._notice(
                "the runner's job could not be cancelled. It cannot publish anything, but make "
                f"sure that it has ended: {failure}"
            )


def _state_of(result: Any) -> str | None:
    """Returns the job's state, or None if the runner's client raises an error of any kind."""
    try:
        return str(result.state)
    except Exception:
        return None


def _failure_of(action: Callable[[], object]) -> str | None:
    """Calls the action, and returns its error as one short line, or None if it succeeded."""
    try:
        action()
    except Exception as error:
        return " ".join(str(error).split())[:200] or repr(error)
    return None


def check(options: PipelineOptions, notice: Callable[[str], None]) -> None:
    """Checks that the remote runner can take a job. It is called only when there is work to do.

    Raises:
        JobError: The options cannot work on Flink, or the job server does not answer.
    """
    for text in flink.review(options):
        notice(text)
    _check_job_server(options)


def _check_job_server(options: PipelineOptions) -> None:
    """Raises `JobError` if no job server answers at `--job_endpoint`.

    Beam has one timeout for connecting and for the whole job, so by itself it would wait a year.
    """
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
