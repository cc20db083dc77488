"""Takes bundles out of Beam's direct runner, so that shardmill's own workers can run them.

This is the only module that uses the internals of Beam's runners. Beam's `FnApiRunner` still plans
the stages and passes the elements between them. Each bundle is packed with everything that it needs
and given to an `Executor`. The executor takes it to a worker, where a `Harness` runs it.
"""

import collections
import hashlib
import threading
import types
from collections.abc import Callable
from typing import Any

from apache_beam.portability.api import beam_fn_api_pb2 as fn_api
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
from apache_beam.runners.worker import bundle_processor, statesampler
from apache_beam.utils import thread_pool_executor

from beam_jobs.runners.bundles import Bundle, BundleResult, Executor
from shardmill.storage import retries
from transforms.staging import control


class BundleRunner(fn_runner.FnApiRunner):
    """Beam's `FnApiRunner`, except that an executor runs the bundles.

    Args:
        executor: Runs the bundles. The caller closes it.
        when_planned: Is called once Beam has planned the stages, just before the first one runs.
    """

    def __init__(
        self, executor: Executor, when_planned: Callable[[], object] = lambda: None
    ) -> None:
        super().__init__()
        self._executor = executor
        self._when_planned = when_planned
        self._failures: list[Exception] = []

    def run_stages(self, stage_context: Any, stages: Any) -> Any:
        self._when_planned()
        self._num_workers = self._executor.bundles_per_stage
        try:
            return super().run_stages(stage_context, stages)
        except KeyboardInterrupt:
            retries.give_up()
            raise

    def _run_on_executor(self, bundle: Bundle) -> BundleResult:
        """Runs a bundle. The first bundle that fails halts the others, and all raise its error.

        Beam collects a stage's results in order, and so would first wait for all earlier bundles.
        """
        if not self._failures:
            try:
                return self._executor.run(bundle)
            except Exception as error:
                self._failures.append(error)
                if self._failures[0] is error:
                    retries.give_up()
                    self._executor.halt()
        raise self._failures[0]

    def _get_bundle_manager(self, stage: Any) -> Any:
        descriptor = stage.process_bundle_descriptor
        side_inputs = _side_inputs(stage.worker_handlers[0].state, descriptor)
        template = Bundle(
            _stage_name(descriptor), b"", descriptor.SerializeToString(), b"", side_inputs
        )
        for handler in stage.worker_handlers:
            handler.worker = _Dispatcher(handler.data_conn, template, self._run_on_executor)
        return super()._get_bundle_manager(stage)


def _stage_name(descriptor: Any) -> str:
    """Returns the name of the top-level transform to which most of a stage's steps belong.

    `AnalyzeAndWrite` only groups several stages of a job, so its parts count as top-level.
    """
    paths = (step.unique_name for step in descriptor.transforms.values())
    names = sorted(path.removeprefix("AnalyzeAndWrite/").partition("/")[0] for path in paths)
    return str(collections.Counter(names).most_common(1)[0][0])


def _side_inputs(state: Any, descriptor: Any) -> dict[bytes, bytes]:
    """Returns the encoded side inputs of a stage's steps, by their encoded state keys."""
    found = {}
    for packed, values in list(state._state.items()):
        key = fn_api.StateKey.FromString(packed)
        about = getattr(key, key.WhichOneof("type"))
        if getattr(about, "transform_id", None) in descriptor.transforms:
            found[packed] = b"".join(values)
    return found


class _Dispatcher:
    """Takes the place of one of Beam's in-memory workers, and sends its bundles to the executor.

    `template` is a bundle of the stage that still lacks its request and its input elements.
    """

    def __init__(
        self, channel: Any, template: Bundle, run: Callable[[Bundle], BundleResult]
    ) -> None:
        self._channel = channel
        self._template = template
        self._run = run

    def do_instruction(self, request: Any) -> Any:
        inputs = fn_api.Elements(data=self._channel.inverse()._inputs)
        self._channel.inverse()._inputs = []
        # Most stages have a single element, so most of their bundles are empty.
        if not any(element.data for element in inputs.data):
            return fn_api.InstructionResponse(instruction_id=request.instruction_id)
        bundle = self._template._replace(
            request=request.SerializeToString(), inputs=inputs.SerializeToString()
        )
        result = self._run(bundle)
        self._channel._inputs += fn_api.Elements.FromString(result.outputs).data
        return fn_api.InstructionResponse.FromString(result.response)


class Harness:
    """Runs one bundle at a time on a worker, and keeps each stage's DoFns for its next bundle."""

    def __init__(self) -> None:
        self._halt = threading.Event()
        self._state = worker_handlers.StateServicer()
        self._descriptors: dict[str, Any] = {}
        manager = types.SimpleNamespace(_process_bundle_descriptors=self._descriptors)
        self._handler = worker_handlers.EmbeddedWorkerHandler(None, self._state, None, manager)

    def run(self, bundle: Bundle) -> BundleResult:
        """Runs a bundle, and waits for the store if that is unavailable.

        Most requests are repeated where they fail. A part of an upload cannot be, so the whole
        bundle then runs again.
        """
        with retries.waiting(), control.stopped_by(self._halt):
            return self._attempt(bundle)

    def halt(self) -> None:
        """Makes the running bundle leave its remaining tasks undone. Any thread may call this."""
        self._halt.set()

    @retries.retried
    def _attempt(self, bundle: Bundle) -> BundleResult:
        request = fn_api.InstructionRequest.FromString(bundle.request)
        # Beam's own ids repeat in each pipeline, so a stage is named by its content.
        name = hashlib.sha256(bundle.descriptor).hexdigest()
        if name not in self._descriptors:
            self._prepare(name, bundle.descriptor)
        request.process_bundle.process_bundle_descriptor_id = name
        # This turns off Beam's cache of side inputs. It measures a value's size by walking through
        # all imported modules, which costs more than decoding our small side inputs again.
        del request.process_bundle.cache_tokens[:]
        self._state._state.clear()
        self._state._state.update({key: [data] for key, data in bundle.side_inputs.items()})
        channel = self._handler.data_conn
        channel._inputs = []
        channel.inverse()._inputs = list(fn_api.Elements.FromString(bundle.inputs).data)
        response = self._handler.push(request).get()
        outputs = fn_api.Elements(data=channel._inputs)
        return BundleResult(response.SerializeToString(), outputs.SerializeToString())

    def close(self) -> None:
        self._handler.stop_worker()

    def _prepare(self, name: str, encoded: bytes) -> None:
        """Builds the processor for a stage, and puts it into Beam's cache under `name`."""
        cache = self._handler.bundle_processor_cache
        parse = fn_api.ProcessBundleDescriptor.FromString
        state = cache.state_handler_factory.create_state_handler(None)
        processor = _PromptProcessor(
            cache.runner_capabilities, parse(encoded), state, cache.data_channel_factory
        )
        cache.cached_bundle_processors[name].append(processor)
        self._descriptors[name] = parse(encoded)


class _PromptProcessor(bundle_processor.BundleProcessor):
    """A bundle processor that does not keep a finished bundle waiting.

    A bundle ends only when the thread that times its steps wakes up. By default that happens every
    0.2 s, and here every 5 ms.
    """

    def create_execution_tree(self, descriptor: Any) -> Any:
        self.state_sampler = statesampler.StateSampler(
            f"fnapi-step-{descriptor.id}", self.counter_factory, sampling_period_ms=5
        )
        return super().create_execution_tree(descriptor)


def after_fork() -> None:
    """Resets Beam's shared thread pool, whose threads do not exist in a forked process."""
    shared_pool: Any = thread_pool_executor.shared_unbounded_instance()
    shared_pool.__init__()
