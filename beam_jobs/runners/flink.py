"""What Beam's Flink runner leaves undone: checking that artifacts can arrive, and cancelling."""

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
    """Of the cluster's REST API. None unless the job goes to a Flink that runs by itself."""
    master: str = options.view_as(pipeline_options.FlinkRunnerOptions).flink_master.strip()
    if beam_options.runner_name(options) != "flink" or master in beam_options.EMBEDDED_FLINK:
        return None
    return master.rstrip("/") if "://" in master else f"http://{master}"


def review(options: PipelineOptions) -> Iterator[str]:
    """Refuses what cannot work, and gives a notice for what may not."""
    master = master_url(options)
    if master is None:
        return
    flink = options.view_as(pipeline_options.FlinkRunnerOptions)
    environment = beam_options.environment(options)
    artifacts_arrive = (
        flink.flink_submit_uber_jar
        or options.view_as(pipeline_options.JobServerOptions).artifacts_dir
        or options.view_as(pipeline_options.PortableOptions).job_endpoint  # it has its own folder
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
    """Only an address of this machine can be bound."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(urllib.parse.urlsplit(url).hostname, 0)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class FlinkJob:
    """Known by its name, because Beam does not tell Flink's id.

    Beam's own `cancel` does not get there. Ctrl-C ends the job server before it can be asked, and
    with an uber jar the request goes to a path that Flink does not have.
    """

    master: str
    name: str

    @classmethod
    def named(cls, options: PipelineOptions, attempt: str) -> "FlinkJob | None":
        """Gives the job in `options` a name that no other has."""
        master = master_url(options)
        if master is None:
            return None
        naming = options.view_as(pipeline_options.GoogleCloudOptions)
        naming.job_name = f"{naming.job_name or 'shardmill'}-{attempt}"
        return cls(master, naming.job_name)

    def cancel(self) -> None:
        for job in self._request("GET", "jobs/overview")["jobs"]:
            if job["name"] == self.name and job["state"] not in _ENDED:
                self._request("PATCH", f"jobs/{job['jid']}?mode=cancel")

    def _request(self, method: str, path: str) -> Any:
        request = urllib.request.Request(f"{self.master}/v1/{path}", method=method)
        with urllib.request.urlopen(request, timeout=_REQUEST_SECONDS) as response:
            return json.loads(response.read() or b"{}")
