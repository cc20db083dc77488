"""Runs bundles on a Dask worker, which may have several threads and may serve many runs."""

import dataclasses
import functools
import socket
import threading
from collections.abc import Mapping
from typing import Any

from beam_jobs.runners import process_settings
from beam_jobs.runners.bundles import Bundle, BundleResult
from beam_jobs.runners.dask.worker_checks import SharedFiles
from shardmill.storage import retries
from transforms.io import s3_options


@dataclasses.dataclass(frozen=True)
class DaskRun:
    """What a worker needs to know about the run to which a bundle belongs.

    Attributes:
        id: A random id, under which the worker keeps its state for this run.
        options: Those of Beam's options that configure S3.
        files: The files that the worker must be able to see.
    """

    id: str
    options: Mapping[str, Any]
    files: SharedFiles

    @property
    def topic(self) -> str:
        """The name of the Dask events in which the workers send notices to the launcher."""
        return f"shardmill-{self.id}"


_lock = threading.Lock()
_checked_runs: set[str] = set()  # the ids of the runs whose files this worker can see
_idle_harnesses: dict[str, list[Any]] = {}  # by the id of the run
_busy_harnesses: dict[Any, str] = {}  # with the id of the run that each is working for


def refusal_reason(run: DaskRun) -> str | None:
    """Applies the run's S3 options, and returns why this worker cannot take part, or None."""
    s3_options.use_in_this_process(run.options)
    if run.id not in _checked_runs:
        try:
            if found := run.files.refusal_reason():
                return found
        except retries.UnavailableError:
            return None  # the check is made again before the next bundle, which waits for the store
        _checked_runs.add(run.id)
    return None


def run_bundle(run: DaskRun, bundle: Bundle) -> BundleResult | BaseException | str:
    """Runs a bundle. Returns its result, the error that it raised, or the `refusal_reason`."""
    import distributed

    with retries.waiting(functools.partial(_send_notice, distributed.get_worker(), run)):
        return _check_and_run(run, bundle)


def _send_notice(dask_worker: Any, run: DaskRun, text: str) -> None:
    dask_worker.log_event(run.topic, f"on {socket.gethostname()}, {text}")


def _check_and_run(run: DaskRun, bundle: Bundle) -> BundleResult | BaseException | str:
    if found := refusal_reason(run):
        return found
    with _lock:  # a thread must not see TensorFlow while another is still importing it
        process_settings.own_the_process()
        from beam_jobs.runners import beam_internals, executors
        from transforms.analyze.stage import Analyze  # noqa: F401

        idle = _idle_harnesses.setdefault(run.id, [])
        harness = idle.pop() if idle else beam_internals.Harness()
    _busy_harnesses[harness] = run.id
    try:
        return harness.run(bundle)
    except Exception as error:
        return executors.picklable_error(error)
    finally:
        del _busy_harnesses[harness]
        idle.append(harness)


def end_run(run: DaskRun) -> None:
    """Halts the run's bundles, and frees everything that this worker has kept for the run."""
    for harness, run_id in _busy_harnesses.copy().items():
        if run_id == run.id:
            harness.halt()
            retries.give_up()
    _checked_runs.discard(run.id)
    for harness in _idle_harnesses.pop(run.id, ()):
        harness.close()
