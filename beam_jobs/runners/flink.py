"""Does two things that Beam's Flink runner leaves undone.

It checks that the workers can get the files that Beam stages, and it cancels a job.
"""

import dataclasses
import json
import os
import socket
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

from apache_beam.options import pipeline_options
from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs.runners import beam_options
from schemas.errors import UsageError

_ENDED = ("FINISHED", "FAILED", "CANCELED")
_REQUEST_SECONDS = 15


def master_url(options: PipelineOptions) -> str | None:
    """Returns the URL of the Flink cluster's REST API, or None if the job uses no such cluster."""
    master: str = options.view_as(pipeline_options.FlinkRunnerOptions).flink_master.strip()
    if beam_options.runner_name(options) != "flink" or master in beam_options.EMBEDDED_FLINK:
        return None
    return master.rstrip("/") if "://" in master else f"http://{master}"


def review(options: PipelineOptions) -> Iterator[str]:
    """Yields a notice for each Flink option that may not work as the user expects.

    Raises:
        UsageError: The workers certainly cannot get the files that Beam stages for them.
    """
    master = master_url(options)
    if master is None:
        return
    flink = options.view_as(pipeline_options.FlinkRunnerOptions)
    environment = beam_options.environment(options)
    artifacts_arrive = (
        flink.flink_submit_uber_jar
        or options.view_as(pipeline_options.JobServerOptions).artifacts_dir
        # A job server that runs by itself has its own folder for the artifacts.
        or options.view_as(pipeline_options.PortableOptions).job_endpoint
    )
    if not artifacts_arrive and environment != "LOOPBACK":
        message = (
            "Beam stages the workers' files in this machine's temporary folder, which "
            "TaskManagers elsewhere cannot open. Pass --flink_submit_uber_jar, or "
            "--artifacts_dir with a folder that all of them can read."
        )
        # Workers that are not containers may fetch nothing, and TMPDIR may be a shared folder.
        if (
            environment == "DOCKER"
            and not os.environ.get("TMPDIR")
            and not _is_this_machine(master)
        ):
            raise UsageError(message)
        yield message
    if flink.parallelism < 1:
        yield (
            "without --parallelism, Flink uses its configured default, which is 1 unless it was "
            "changed. Pass the number of task slots that the job may use."
        )


def _is_this_machine(url: str) -> bool:
    """Returns whether the URL's host is this machine. Only a local address can be bound."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(urllib.parse.urlsplit(url).hostname, 0)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class FlinkJob:
    """A job on a Flink cluster. It is found by its name, because Beam does not give Flink's id.

    Beam's own `cancel` does not reach Flink. Ctrl-C ends Beam's job server before it can be asked,
    and with an uber jar the request goes to a path that Flink does not have.
    """

    master: str
    name: str

    @classmethod
    def named(cls, options: PipelineOptions, attempt: str) -> "FlinkJob | None":
        """Makes the job's name in `options` unique by appending the run's id, and returns the job.

        The result is None, and the options stay as they are, if the job uses no Flink cluster.
        """
        master = master_url(options)
        if master is None:
            return None
        naming = options.view_as(pipeline_options.GoogleCloudOptions)
        naming.job_name = f"{naming.job_name or 'shardmill'}-{attempt}"
        return cls(master, naming.job_name)

    def cancel(self) -> None:
        """Asks Flink to cancel the job, unless it has already ended."""
        for job in self._request("GET", "jobs/overview")["jobs"]:
            if job["name"] == self.name and job["state"] not in _ENDED:
                self._request("PATCH", f"jobs/{job['jid']}?mode=cancel")

    def _request(self, method: str, path: str) -> Any:
        request = urllib.request.Request(f"{self.master}/v1/{path}", method=method)
        with urllib.request.urlopen(request, timeout=_REQUEST_SECONDS) as response:
            return json.loads(response.read() or b"{}")
