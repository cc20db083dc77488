"""A local worker process: it runs the bundles that Beam's direct runner hands it over a pipe."""

import contextlib
import os
import pickle
import signal
import threading
import traceback
import types
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_fn_api_pb2 as fn_api
from apache_beam.runners.portability.fn_api_runner.worker_handlers import EmbeddedWorkerHandler
from apache_beam.utils import thread_pool_executor

from beam_jobs.runners import process_settings
from beam_jobs.runners.beam_shortcuts import beam_shortcuts
from transforms.io import storage


def serve(pipe: int, lifeline: int) -> NoReturn:
    """Serves until the launcher is gone, which closes the `lifeline`, however it ended."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_end_with_launcher, args=[lifeline], daemon=True).start()
        # A forked copy of this pool would count on threads that were left behind.
        shared_pool: Any = thread_pool_executor.shared_unbounded_instance()
        shared_pool.__init__()
        process_settings.own_the_process()
        with beam_shortcuts():
            _serve(Connection(pipe))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _serve(launcher: Connection) -> None:
    storage.configure(PipelineOptions.from_dictionary(launcher.recv()))
    descriptors: dict[str, Any] = {}
    manager = types.SimpleNamespace(_process_bundle_descriptors=descriptors)
    harness = EmbeddedWorkerHandler(None, _LaunchersState(launcher), None, manager)
    channel = harness.data_conn
    while True:
        request, descriptor, inputs = launcher.recv()
        descriptor = fn_api.ProcessBundleDescriptor.FromString(descriptor)
        descriptors.setdefault(descriptor.id, descriptor)
        channel.inverse()._inputs = list(fn_api.Elements.FromString(inputs).data)
        try:
            response = harness.push(fn_api.InstructionRequest.FromString(request)).get()
        except Exception as error:
            launcher.send(("failed", _portable(error)))
        else:
            outputs = fn_api.Elements(data=channel._inputs)
            launcher.send(("done", response.SerializeToString(), outputs.SerializeToString()))
        channel._inputs = []


def _portable(error: BaseException) -> BaseException:
    trace = "In a worker process:\n" + "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(storage.io_error_behind(error) or error))
    except Exception:
        error = RuntimeError(str(error))
    error.add_note(trace)
    return error


class _LaunchersState:
    """Side inputs stay with the runner, and are fetched from there."""

    def __init__(self, launcher: Connection) -> None:
        self._launcher = launcher

    def get_raw(self, key: Any, continuation: bytes | None = None) -> Any:
        self._launcher.send(("state", key.SerializeToString(), continuation))
        return self._launcher.recv()

    @contextlib.contextmanager
    def process_instruction_id(self, _: str) -> Iterator[None]:
        yield

    def done(self) -> None:
        pass
