"""Beam's direct runner (`FnApiRunner`) on every core, with no socket and no download.

Beam's own parallel modes listen on every network interface, and its worker processes each import
TensorFlow anew and outlive a killed launcher. Here the runner's in-memory workers run in threads
or, for larger inputs, pass their bundles to processes that are forked with the imports done.
"""

import contextlib
import dataclasses
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_fn_api_pb2 as fn_api
from apache_beam.runners.portability.fn_api_runner import fn_runner

from beam_jobs.runners import worker_process
from schemas.errors import JobError

_SPAWNED = (
    "import sys; sys.path[:] = sys.argv[3:]; from beam_jobs.runners.worker_process import serve; "
    "serve(int(sys.argv[1]), int(sys.argv[2]))"
)


def may_fork() -> bool:
    """A fork keeps only the calling thread, so nothing else may be running in the process."""
    eager = sys.modules.get("tensorflow.python.eager.context")
    context = eager.context_safe() if eager else None
    tensorflow_runs = context is not None and context._initialized
    return sys.platform == "linux" and threading.active_count() == 1 and not tensorflow_runs


class LocalRunner(fn_runner.FnApiRunner):
    """`idle` has the worker processes; without it, bundles run in this process's threads."""

    def __init__(self, parallelism: int, idle: "queue.SimpleQueue[_Worker] | None") -> None:
        super().__init__()
        self._parallelism = parallelism
        self._idle = idle

    def run_stages(self, stage_context: Any, stages: Any) -> Any:
        self._num_workers = self._parallelism
        return super().run_stages(stage_context, stages)

    def _get_bundle_manager(self, bundles: Any) -> Any:
        for handler in bundles.worker_handlers:
            own = getattr(handler.worker, "own", handler.worker)
            handler.worker = _Dispatcher(
                handler, own, bundles.process_bundle_descriptor, self._idle
            )
        return super()._get_bundle_manager(bundles)


@contextlib.contextmanager
def local_runner(workers: int, start: str, options: PipelineOptions) -> Iterator[LocalRunner]:
    """`start` is `threads`, `fork` or `spawn`. No process outlives the block."""
    if start == "threads":
        yield LocalRunner(workers, None)
        return
    lifeline, held_end = os.pipe()
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    started: list[_Worker] = []
    try:
        for _ in range(workers):
            started.append(_Worker(start, lifeline, held_end))
            started[-1].pipe.send(options.get_all_options(drop_default=True))
            idle.put(started[-1])
        # Beam divides a stage's tasks in advance. More bundles than processes even out the load.
        yield LocalRunner(workers * 4, idle)
    finally:
        for worker in started:
            worker.end()
        os.close(lifeline)
        os.close(held_end)


class _Worker:
    def __init__(self, start: str, lifeline: int, held_end: int) -> None:
        self.pipe, theirs = Pipe()
        self._spawned = None
        if start == "spawn":
            ends = (theirs.fileno(), lifeline)
            command = [sys.executable, "-P", "-c", _SPAWNED, *map(str, ends), *sys.path]
            self._spawned = subprocess.Popen(command, pass_fds=ends, stdin=subprocess.DEVNULL)
            self.pid = self._spawned.pid
        else:
            sys.stdout.flush()
            self.pid = os.fork()
            if not self.pid:
                os.close(held_end)
                worker_process.serve(theirs.fileno(), lifeline)
        theirs.close()

    def end(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        if self._spawned:
            self._spawned.wait()
        else:
            os.waitpid(self.pid, 0)


@dataclasses.dataclass
class _Dispatcher:
    """Stands in for a handler's `own` in-memory worker. It drops the empty bundles, of which Beam
    makes one for each worker in most stages, and has an idle process, if any, run the others.
    """

    _handler: Any
    own: Any
    _descriptor: Any
    _idle: "queue.SimpleQueue[_Worker] | None"

    def do_instruction(self, request: Any) -> Any:
        channel = self._handler.data_conn
        inputs = fn_api.Elements(data=channel.inverse()._inputs)
        if not any(element.data for element in inputs.data):
            channel.inverse()._inputs = []
            return fn_api.InstructionResponse(instruction_id=request.instruction_id)
        if not self._idle:
            return self.own.do_instruction(request)
        channel.inverse()._inputs = []
        worker = self._idle.get()
        try:
            worker.pipe.send([m.SerializeToString() for m in (request, self._descriptor, inputs)])
            kind, *content = self._reply(worker.pipe)
        except (EOFError, OSError):
            raise JobError(
                f"the worker process {worker.pid} ended unexpectedly, perhaps for lack of memory. "
                "The same command continues the work; try fewer --workers."
            ) from None
        finally:
            self._idle.put(worker)
        if kind == "failed":
            raise content[0]
        channel._inputs += fn_api.Elements.FromString(content[1]).data
        return fn_api.InstructionResponse.FromString(content[0])

    def _reply(self, pipe: Connection) -> Any:
        while (message := pipe.recv())[0] == "state":
            key = fn_api.StateKey.FromString(message[1])
            pipe.send(self._handler.state.get_raw(key, message[2]))
        return message
