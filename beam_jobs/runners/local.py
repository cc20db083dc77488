"""The runner on one machine: which executor it has, or Beam's stock engine."""

import contextlib
import dataclasses
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions

from beam_jobs.runners.bundles import Executor

# The releases whose internals beam_internals.py is known to fit. setup.py allows only these.
TESTED_BEAM = ("2.78", "2.79")
# Below this much input, threads finish before processes would have paid for their start.
_PROCESSES_FROM = {"fork": 16 << 20, "spawn": 1 << 30}
_MAX_THREADS = 8  # they share one interpreter, and one process's memory limit


class RememberingOptions(PipelineOptions):
    """Beam asks for a view at each transform, and builds an argument parser for each view."""

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})  # they share their values with this one
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


@dataclasses.dataclass(frozen=True)
class LocalEngine:
    """`start` is `threads`, `fork`, `spawn`, or `stock` for the engine as Beam has it."""

    start: str
    workers: int
    options: PipelineOptions

    @classmethod
    def choose(
        cls, workers: int | None, input_bytes: int, fork: bool, options: PipelineOptions
    ) -> "LocalEngine":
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
        return min(self.workers, _MAX_THREADS)

    @property
    def notice(self) -> str | None:
        if self.start != "stock":
            return None
        return (
            f"shardmill's worker processes need Beam {' or '.join(TESTED_BEAM)}, and this is "
            f"{beam.__version__}. The job runs on Beam's stock engine, in one process."
        )

    @contextlib.contextmanager
    def runner(self, when_planned: Callable[[], object] = lambda: None) -> Iterator[Any]:
        """For one pipeline. No process outlives the block.

        `when_planned` is called before the first stage runs: on the stock engine, at once.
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
    return any(beam.__version__.startswith(f"{release}.") for release in TESTED_BEAM)


def may_fork() -> bool:
    """A fork keeps only the calling thread, so nothing else may be running in the process."""
    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager.context_safe() if eager else None
    tensorflow_runs = context is not None and context._initialized
    return sys.platform == "linux" and threading.active_count() == 1 and not tensorflow_runs


def usable_cores() -> int:
    """The cores that this process may use, within a container's CPU quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
