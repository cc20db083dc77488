"""Chooses how a pipeline runs on one machine: in threads, in processes, or on stock Beam."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions

from beam_jobs.runners.bundles import Executor
from shardmill.cores import usable_cores

# The releases whose internals beam_internals.py is known to fit. setup.py allows only these.
TESTED_BEAM = ("2.78", "2.79")
# With fewer bytes of input than this, starting processes takes longer than they save.
_PROCESSES_FROM = {"fork": 16 << 20, "spawn": 1 << 30}
_MAX_THREADS = 8  # threads share one interpreter and the memory limit of one process


class RememberingOptions(PipelineOptions):
    """Beam's options with a cache for `view_as`.

    Beam asks for a view of the options at each transform, and otherwise builds a new argument
    parser every time.
    """

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})  # all views share the same values
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


@dataclasses.dataclass(frozen=True)
class LocalEngine:
    """The way in which this machine runs a job's pipelines.

    Attributes:
        start: `threads` for threads, and `fork` or `spawn` for processes that are started in that
            way. `stock` is Beam's unchanged runner, for a release of Beam that is not tested.
        workers: The number of threads or processes.
        options: Beam's options.
    """

    start: str
    workers: int
    options: PipelineOptions

    @classmethod
    def choose(
        cls, workers: int | None, input_bytes: int, fork: bool, options: PipelineOptions
    ) -> "LocalEngine":
        """Returns the engine that suits the size of the input.

        Args:
            workers: The value of `--workers`. Without it, Beam's `--direct_num_workers` counts, and
                then the number of usable cores.
            input_bytes: How much input the run has to decode.
            fork: Whether this process can safely be forked, as `may_fork` says.
        """
        asked = options.get_all_options(drop_default=True).get("direct_num_workers")
        workers = workers or asked or usable_cores()
        start = "fork" if fork else "spawn"
        if not beam_is_tested():
            return cls("stock", min(workers, _MAX_THREADS), options)
        if workers == 1 or input_bytes < _PROCESSES_FROM[start]:
            return cls("threads", min(workers, _MAX_THREADS), options)
        return cls(start, workers, options)

    @property
    def threads(self) -> int:
        """How many threads a single process of this engine may keep busy."""
        return min(self.workers, _MAX_THREADS)

    @property
    def notice(self) -> str | None:
        """The message for the user if the job has to run on Beam's stock engine, or else None."""
        if self.start != "stock":
            return None
        return (
            f"shardmill's worker processes need Beam {' or '.join(TESTED_BEAM)}, and this is "
            f"{beam.__version__}. The job runs on Beam's stock engine, in one process."
        )

    @contextlib.contextmanager
    def runner(self, when_planned: Callable[[], object] = lambda: None) -> Iterator[Any]:
        """Yields the runner for one pipeline. No worker process outlives the block.

        Args:
            when_planned: Is called just before the first stage runs. The stock engine offers no
                such moment, so there it is called at once.
        """
        if self.start == "stock":
            when_planned()
            self.options.view_as(DirectOptions).direct_num_workers = self.workers
            # The name `DirectRunner` would have Beam download Prism.
            yield "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
            return
        from beam_jobs.runners import beam_internals, executors

        executor: Executor
        if self.start == "threads":
            executor = executors.ThreadExecutor(self.workers)
        else:
            given = self.options.get_all_options(drop_default=True)
            executor = executors.ProcessExecutor(self.workers, self.start, given)
        with contextlib.closing(executor):
            yield beam_internals.BundleRunner(executor, when_planned)


def beam_is_tested() -> bool:
    """Returns whether `beam_internals` is known to fit the installed release of Beam."""
    return any(beam.__version__.startswith(f"{release}.") for release in TESTED_BEAM)


def may_fork() -> bool:
    """Returns whether this process can safely be forked.

    A fork keeps only the calling thread, so neither Python nor TensorFlow may have other threads.
    """
    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager.context_safe() if eager else None
    tensorflow_runs = context is not None and context._initialized
    return sys.platform == "linux" and threading.active_count() == 1 and not tensorflow_runs
