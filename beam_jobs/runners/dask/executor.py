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
from schemas.errors import JobError, UsageError, counted, first_few
from shardmill.storage import retries

# Beam divides a stage into bundles before it starts. There are many more bundles than threads, so
# that some are left for workers that join later.
_BUNDLES_PER_THREAD = 4
_FEWEST_BUNDLES = 64
_MOST_BUNDLES = 2048
_POLL_SECONDS = 1.0
_PAUSED_SECONDS = 120.0  # the run fails if all workers are paused and idle for this long
_END_SECONDS = 5.0  # the end of a run waits this long for a worker that does not answer
_MEMORY_ADVICE = "Give each worker a --memory-limit of 4 GB or more for each thread."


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
        self._running: dict[str, Any] = {}  # the future of each task, by its key
        self._stranded: set[str] = set()  # the keys of tasks that wait on a paused worker
        self._told_of_pause: set[str] = set()
        self._polling = threading.Lock()
        self._is_closed = False
        self._last_poll = self._last_worker = self._last_active = time.monotonic()
        self._told_of_waiting = False
        threads = self._await_workers()
        from_workers = retries.SparseNotices(notice)
        client.subscribe_topic(run.topic, lambda event: from_workers(event[1]))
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
        versions, answer = worker_checks.installed_versions(), None
        while answer is None:
            future = self._submit(bundle.stage, _task_function(), versions, call)
            self._running[future.key] = future
            try:
                answer = self._result(future)
            finally:
                del self._running[future.key]
        address, reply = pickle.loads(answer)
        if isinstance(reply, str):
            raise _refusal(address, reply)
        if isinstance(reply, BaseException):
            raise reply
        result: BundleResult = reply
        return result

    def halt(self) -> None:
        self.close()

    def close(self) -> None:
        if self._is_closed:
            return
        futures = list(self._running.values())
        self._is_closed = True
        if self._client.status == "running":
            ending = threading.Thread(target=self._end_tasks, args=[futures], daemon=True)
            ending.start()
            ending.join(_END_SECONDS)

    def _end_tasks(self, futures: list[Any]) -> None:
        with contextlib.suppress(Exception):  # the client may be closed before a worker answers
            self._client.cancel(futures)
            self._on_every_worker(worker.end_run)

    def _submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._client.submit(function, *arguments, key=f"{name}-{uuid.uuid4().hex}")
        except Exception as error:
            raise self._connection_error() from error

    def _await_workers(self) -> dict[str, int]:
        """Waits until the cluster has a worker, and returns the number of threads of each."""
        demand = None
        while not (threads := self._poll()):
            if demand is None:  # an adaptive cluster starts workers only while a task waits
                demand = self._submit("AwaitWorker", int)
            time.sleep(_POLL_SECONDS / 4)
        return threads

    def _result(self, future: Any) -> bytes | None:
        """Waits for a task, and meanwhile checks that the cluster is still there.

        Returns None if the task was taken back from a paused worker, and must be submitted again.
        """
        # `future.result(timeout)` can fail in Dask's own code when the time runs out.
        has_changed = threading.Event()
        future.add_done_callback(lambda _: has_changed.set())
        while not self._is_closed:
            try:
                if future.done():
                    return bytes(future.result())
                has_changed.wait(_POLL_SECONDS)
                has_changed.clear()
                with self._polling:
                    if time.monotonic() - self._last_poll > _POLL_SECONDS:
                        self._poll()
                if future.key in self._stranded and not future.done():
                    future.cancel()
                    return None
            except distributed.KilledWorker as error:
                raise JobError(
                    f"{error.allowed_failures + 1} Dask workers died on the same task, the last at "
                    f"{error.last_worker.address}, perhaps for lack of memory. {_MEMORY_ADVICE} "
                    "The same command continues the work."
                ) from None
            except (concurrent.futures.CancelledError, OSError, RuntimeError) as error:
                raise self._connection_error() from error
        raise JobError("the run has ended")

    def _poll(self) -> dict[str, int]:
        """Checks the cluster, and returns the number of threads of each worker by its address.

        Raises:
            JobError: The scheduler is lost, or has had no worker for `--dask_worker_timeout`, or
                all its workers stay paused.
        """
        self._last_poll = now = time.monotonic()
        if self._client.status != "running":
            raise self._connection_error()
        try:
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
        except Exception as error:
            raise self._connection_error() from error
        self._check_paused(workers)
        if workers:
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
        return {address: about["nthreads"] for address, about in workers.items()}

    def _check_paused(self, workers: dict[str, Any]) -> None:
        """Reports the workers that Dask has paused for memory, and finds the tasks that they hold.

        A paused worker finishes the task that it has begun, but starts no other. It may never
        resume, since most of its memory is that of the libraries.
        """
        paused = [address for address, about in workers.items() if about.get("status") == "paused"]
        if new := sorted(set(paused) - self._told_of_pause):
            self._told_of_pause.update(new)
            self._notice(
                f"Dask has paused {counted(len(new), 'worker')} for lack of memory: "
                f"{first_few(new)}. {_MEMORY_ADVICE}"
            )
        held: set[str] = set()
        begun: set[str] = set()
        if paused:
            try:
                held = set().union(*self._client.processing(paused).values())
                if held:
                    begun = set().union(*self._client.call_stack(keys=list(held)).values())
            except (KeyError, OSError):  # a worker or a task has just gone
                return
        self._stranded = held - begun
        if begun or not paused or len(paused) < len(workers):
            self._last_active = time.monotonic()
        elif time.monotonic() - self._last_active > _PAUSED_SECONDS:
            raise JobError(
                f"every worker of the Dask cluster at {self._name} has been paused for lack of "
                f"memory for {_PAUSED_SECONDS:g} s. {_MEMORY_ADVICE} The same command continues "
                "the work."
            )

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
        "shardmill and libraries, the input and the output at the same paths, and its own "
        "credentials for an object store."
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
