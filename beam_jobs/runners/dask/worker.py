"""What runs on a Dask worker, which may have several threads and serve one run after another."""

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

from beam_jobs.runners import process_settings
from beam_jobs.runners.bundles import Bundle, BundleResult
from beam_jobs.runners.dask.worker_checks import SharedFiles
from transforms.io import s3_options


@dataclasses.dataclass(frozen=True)
class DaskRun:
    """`options` are Beam's, for the object stores."""

    id: str
    options: Mapping[str, Any]
    files: SharedFiles


_lock = threading.Lock()
_checked_runs: set[str] = set()
_idle_harnesses: dict[str, list[Any]] = {}  # by run


def refusal_reason(run: DaskRun) -> str | None:
    """Why this worker cannot take part, if it cannot."""
    s3_options.use_in_this_process(run.options)
    if run.id not in _checked_runs:
        if found := run.files.refusal_reason():
            return found
        _checked_runs.add(run.id)
    return None


def run_bundle(run: DaskRun, bundle: Bundle) -> BundleResult | BaseException | str:
    """Gives the result, what the bundle raised, or the worker's `refusal_reason`."""
    if found := refusal_reason(run):
        return found
    with _lock:  # threads that import TensorFlow at once can each see half of it
        process_settings.own_the_process()
        from beam_jobs.runners import beam_internals, executors
        from transforms.analyze.stage import Analyze  # noqa: F401

        idle = _idle_harnesses.setdefault(run.id, [])
        harness = idle.pop() if idle else beam_internals.Harness()
    try:
        return harness.run(bundle)
    except Exception as error:
        return executors.picklable_error(error)
    finally:
        idle.append(harness)


def end_run(run: DaskRun) -> None:
    _checked_runs.discard(run.id)
    for harness in _idle_harnesses.pop(run.id, ()):
        harness.close()
