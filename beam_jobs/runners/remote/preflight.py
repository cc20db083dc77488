"""The checks of a remote runner that wait until there is work to submit."""

from collections.abc import Callable

from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions

from beam_jobs.runners import beam_options
from beam_jobs.runners.remote import flink
from schemas.errors import JobError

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
