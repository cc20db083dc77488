"""Runs bundles as the tasks of a Dask cluster."""

import concurrent.futures
import contextlib
import functools
import pickle
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import distributed

from beam_jobs.runners.bundles import Bundle, BundleResult
from beam_jobs.runners.dask import worker, worker_checks
from beam_jobs.runners.dask.settings import DaskSettings
from schemas.errors import JobError, UsageError, counted

# Beam divides a stage into bundles before it starts. There are many more bundles than threads, so
# that some are left for workers that join later.
_BUNDLES_PER_THREAD = 4
_FEWEST_BUNDLES = 64
_MOST_BUNDLES = 2048
_POLL_SECONDS = 1.0


class DaskExecutor:
    """Submits each bundle as one Dask task, and waits for its result.

    Making the executor waits until the cluster has a worker, and then checks every worker.

    Args:
        client: The `distributed.Client` that is connected to the cluster.
        run: What the workers need to know about this run.
        notice: Receives the messages for the user.

    Raises:
        UsageError: A worker has other code than the launcher, or does not see the run's files.
        JobError: The scheduler was lost, or no worker joined in time.
    """

    def __init__(
        self,
        client: Any,
        settings: DaskSettings,
        run: worker.DaskRun,
        notice: Callable[[str], None],
    ) -> None:
        self._client = client
        self._settings = settings
        self._run = run
        self._notice = notice
        self._name = settings.scheduler or "this machine"
        self._running: set[Any] = set()
        self._is_closed = False
        self._last_poll = self._last_worker = time.monotonic()
        self._told_of_waiting = False
        while not (threads := self._threads_by_worker()):
            time.sleep(_POLL_SECONDS / 4)
        replies = self._on_every_worker(worker.refusal_reason)
        for address, reply in sorted(replies.items()):
            if isinstance(reply, bytes):  # any other reply is the error of a lost worker
                _, reason = pickle.loads(reply)
                if reason:
                    raise _refusal(address, reason)
        wanted = max(_BUNDLES_PER_THREAD * sum(threads.values()), _FEWEST_BUNDLES)
        self.bundles_per_stage = settings.bundles or min(wanted, _MOST_BUNDLES)
        notice(f"on {counted(len(threads), 'Dask worker')} at {self._name}")

    def run(self, bundle: Bundle) -> BundleResult:
        call = pickle.dumps(functools.partial(worker.run_bundle, self._run, bundle))
        key = f"{bundle.stage}-{uuid.uuid4().hex}"
        try:
            future = self._client.submit(
                _task_function(), worker_checks.installed_versions(), call, key=key
            )
        except Exception as error:
            raise self._connection_error() from error
        self._running.add(future)
        try:
            address, reply = pickle.loads(self._result(future))
        finally:
            self._running.discard(future)
        if isinstance(reply, str):
            raise _refusal(address, reply)
        if isinstance(reply, BaseException):
            raise reply
        result: BundleResult = reply
        return result

    def close(self) -> None:
        self._is_closed = True
        if self._client.status == "running":
            with contextlib.suppress(OSError, JobError):
                self._client.cancel(list(self._running))
                self._on_every_worker(worker.end_run)

    def _result(self, future: Any) -> bytes:
        """Waits for a task, and meanwhile checks that the cluster is still there."""
        # `future.result(timeout)` can fail in Dask's own code when the time runs out.
        has_changed = threading.Event()
        future.add_done_callback(lambda _: has_changed.set())
        while not self._is_closed:
            try:
                if future.done():
                    return bytes(future.result())
                has_changed.wait(_POLL_SECONDS)
                has_changed.clear()
                if time.monotonic() - self._last_poll > _POLL_SECONDS:
                    self._threads_by_worker()
            except distributed.KilledWorker as error:
                raise JobError(
                    f"{error.allowed_failures + 1} Dask workers died on the same task, the last at "
                    f"{error.last_worker.address}, perhaps for lack of memory. A worker needs 1.5 "
                    "GB for each thread. The same command continues the work."
                ) from None
            except (concurrent.futures.CancelledError, OSError, RuntimeError) as error:
                raise self._connection_error() from error
        raise JobError("the run has ended")

    def _threads_by_worker(self) -> dict[str, int]:
        """Returns the number of threads of each worker, by the worker's address.

        Raises:
            JobError: The scheduler is lost, or has had no worker for `--dask_worker_timeout`.
        """
        self._last_poll = now = time.monotonic()
        if self._client.status != "running":
            raise self._connection_error()
        try:
            threads: dict[str, int] = self._client.nthreads()
        except Exception as error:
            raise self._connection_error() from error
        if threads:
            self._last_worker, self._told_of_waiting = now, False
        elif now - self._last_worker > self._settings.worker_timeout:
            raise JobError(
                f"the Dask cluster at {self._name} has had no worker for "
                f"{self._settings.worker_timeout:g} s, which is --dask_worker_timeout. The same "
                "command continues the work."
            )
        elif not self._told_of_waiting:
            self._told_of_waiting = True
            self._notice(f"waiting for a Dask worker to join {self._name}")
        return threads

    def _on_every_worker(self, function: Callable[[worker.DaskRun], Any]) -> dict[str, Any]:
        """Calls the function on every worker, and returns the pickled replies by address.

        For a worker that is lost during the call, the value is an exception.
        """
        call = pickle.dumps(functools.partial(function, self._run))
        try:
            return dict(
                self._client.run(
                    _task_function(), worker_checks.installed_versions(), call, on_error="return"
                )
            )
        except OSError as error:
            raise self._connection_error() from error

    def _connection_error(self) -> JobError:
        return JobError(
            f"the connection to the Dask scheduler at {self._name} was lost, or it dropped the "
            "run's tasks. Nothing was published. The same command continues the work."
        )


def _refusal(address: str, reason: str) -> UsageError:
    return UsageError(
        f"the Dask worker {address} is refused: {reason}. Every worker needs the launcher's "
        "shardmill and libraries, and the input and the output at the same paths."
    )


def _task_function() -> Callable[[dict[str, str], bytes], bytes]:
    """Returns the function that every Dask task runs. It compares versions, and then makes a call.

    It is a nested function because Dask pickles those with their code. So the scheduler needs no
    shardmill, and a worker that has none, or another version, can still say so. The function
    returns a pickled pair: the worker's host, and either the reason to refuse the worker or the
    result of the call.
    """

    def shardmill_task(expected: dict[str, str], call: bytes) -> bytes:
        import importlib
        import pickle
        import socket

        try:
            found = importlib.import_module(
                "beam_jobs.runners.dask.worker_checks"
            ).installed_versions()
        except ImportError as error:
            reply = f"it lacks shardmill {expected['shardmill']}: {error}"
        else:
            reply = "; ".join(
                f"it has {name} {found[name]}, and the launcher {version}"
                for name, version in expected.items()
                if found.get(name, version) != version
            )
        return pickle.dumps((f"on {socket.gethostname()}", reply or pickle.loads(call)()))

    return shardmill_task
