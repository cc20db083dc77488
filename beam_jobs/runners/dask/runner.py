"""Defines shardmill's `DaskRunner`, with which Beam plans the stages and Dask runs the bundles.

Beam has a runner of the same name, which gives wrong results without an error. It has no `Impulse`,
mixes up tagged outputs, and runs only the last leaf of a pipeline.
"""

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.runner import PipelineRunner

from beam_jobs.runners import local
from beam_jobs.runners.dask import settings as dask_settings
from beam_jobs.runners.dask.settings import DaskSettings
from beam_jobs.runners.dask.worker import DaskRun
from beam_jobs.runners.dask.worker_checks import SharedFiles
from schemas.errors import JobError, UsageError
from shardmill.cores import usable_cores
from shardmill.storage import retries
from transforms.io import s3_options

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 30
_log = logging.getLogger("shardmill")


class DaskRunner(PipelineRunner):
    """A Beam runner that runs a pipeline on a Dask cluster.

    `--dask_client_address` or `--dask_scheduler_file` in the pipeline's options names the cluster.
    Without either, the runner starts a cluster on this machine for the time of the run.

        options = PipelineOptions(["--dask_client_address=tcp://scheduler:8786"])
        with beam.Pipeline(beam_jobs.DaskRunner(), options) as pipeline:
            pipeline | beam_jobs.ReadVideos("videos") | beam_jobs.WriteDataset("out/videos")

    Args:
        workers: The number of workers of the cluster that the runner starts itself. By default
            there is one for each core.
        notice: Receives the messages for the user, such as that no worker has joined yet. By
            default they are logged.

    Attributes:
        files: The files that the workers must see. Each worker is checked before it runs a bundle.
    """

    def __init__(
        self,
        workers: int | None = None,
        notice: Callable[[str], None] = _log.info,
    ) -> None:
        if not local.beam_is_tested():
            releases = " or ".join(local.TESTED_BEAM)
            raise UsageError(f"DaskRunner needs Beam {releases}, not {beam.__version__}.")
        dask_settings.declare()
        self.files = SharedFiles()
        self._workers = workers
        self._notice = notice

    def is_fnapi_compatible(self) -> bool:
        """Tells Beam that this runner takes pipelines in their portable form."""
        return True

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> Any:
        """Runs the pipeline to its end, and returns Beam's result. `pipeline.run()` calls this.

        Args:
            pipeline: The pipeline to run.
            options: The pipeline's options, including the `--dask_*` ones.
        """
        from beam_jobs.runners.beam_internals import BundleRunner
        from beam_jobs.runners.dask.executor import DaskExecutor

        settings = DaskSettings.of(options)
        given = options.get_all_options(drop_default=True)
        for_stores = {key: value for key, value in given.items() if key.startswith(("s3_", "aws_"))}
        run = DaskRun(uuid.uuid4().hex, for_stores, self.files)
        with self._markers(given), self._client(settings) as client:
            executor = DaskExecutor(client, settings, run, self._notice)
            with contextlib.closing(executor):
                return BundleRunner(executor).run_pipeline(pipeline, options)

    @contextlib.contextmanager
    def _markers(self, options: dict[str, Any]) -> Iterator[None]:
        """Leaves the markers that the workers look for, and removes them if the run is refused."""
        with s3_options.configured(options), retries.waiting():
            self.files.write_markers()
        try:
            yield
        except JobError:
            with contextlib.suppress(OSError), s3_options.configured(options):
                self.files.remove_markers()
            raise

    @contextlib.contextmanager
    def _client(self, settings: DaskSettings) -> Iterator[Any]:
        """Yields a client of the cluster. A cluster that is started here ends with the block."""
        import distributed

        with contextlib.ExitStack() as stack:
            arguments = settings.client
            if not settings.scheduler:
                arguments = arguments | {"address": stack.enter_context(self._own_cluster())}
            elif path := arguments.get("scheduler_file"):
                _await_file(path, arguments.get("timeout"))
            try:
                client = distributed.Client(set_as_default=False, **arguments)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise JobError(f"no Dask scheduler at {settings.scheduler}: {error}") from None
            stack.callback(client.close)
            yield client

    def _own_cluster(self) -> Any:
        import distributed

        return distributed.LocalCluster(
            n_workers=self._workers or usable_cores(),
            threads_per_worker=1,
            memory_limit=0,
            host=_LOOPBACK,
            dashboard_address=f"{_LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )


def _await_file(path: str, timeout: Any) -> None:
    """Waits for the scheduler's file until the timeout. Dask itself would wait for ever."""
    deadline = time.monotonic() + (timeout if isinstance(timeout, int) else _CONNECT_SECONDS)
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            raise JobError(f"no Dask scheduler has written the file {path}")
        time.sleep(0.2)


def shared_files_of(pipeline: beam.Pipeline) -> SharedFiles | None:
    """Returns the object to which a transform adds the files that Dask's workers must see.

    The result is None if the pipeline does not run on Dask.

    Raises:
        UsageError: The pipeline has Beam's own `DaskRunner`.
    """
    if type(pipeline.runner).__module__.startswith("apache_beam.runners.dask"):
        raise UsageError(
            "Beam's own DaskRunner gives wrong results. Use --runner=beam_jobs.DaskRunner."
        )
    return pipeline.runner.files if isinstance(pipeline.runner, DaskRunner) else None
