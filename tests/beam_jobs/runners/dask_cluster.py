"""A Dask scheduler and its workers on loopback. The workers have shardmill only as a wheel."""

import contextlib
import itertools
import sys

import distributed

from beam_jobs.runners import shipping
from tests.beam_jobs.runners import cluster_checks
from tests.beam_jobs.runners.servers import free_port, server

ON_LOOPBACK = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]


def python_with_the_wheel(folder):
    return cluster_checks.environment_with(shipping.build_wheel(str(folder)), folder / "venv")


class Cluster(contextlib.ExitStack):
    def __init__(self, python, folder, workers):
        super().__init__()
        self._python, self._folder, self._port = python, folder, free_port()
        self._numbers, self._wanted = itertools.count(), workers
        self.address = f"tcp://127.0.0.1:{self._port}"
        self.flags = ["--runner=DaskRunner", f"--dask_client_address={self.address}"]

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(super().__exit__)
            arguments = [sys.executable, "-m", "dask", "scheduler", f"--port={self._port}"]
            self.scheduler = self._started([*arguments, *ON_LOOPBACK], self._port)
            self.client = self.enter_context(
                distributed.Client(self.address, set_as_default=False, timeout=5)
            )
            for _ in range(self._wanted):
                self.add_worker()
            if self._wanted:
                self.client.wait_for_workers(self._wanted, timeout=120)
            undo.pop_all()
        return self

    def add_worker(self, python=None, threads=1):
        """Dask's nanny starts it again whenever it dies."""
        arguments = [python or self._python, "-m", "dask", "worker", self.address, *ON_LOOPBACK]
        scratch = f"--local-directory={self._folder}"
        return self._started([*arguments, f"--nthreads={threads}", "--memory-limit=0", scratch])

    def workers_by_stage(self, since):
        """Of the tasks that have finished since that time."""
        found = {}
        for task in self.client.get_task_stream(start=since):
            found.setdefault(task["key"].rpartition("-")[0], set()).add(task["worker"])
        return found

    def _started(self, arguments, port=None):
        log = self._folder / f"{self._port}-{next(self._numbers)}.log"
        return self.enter_context(server(arguments, port, log, cwd=self._folder))
