"""The one module that uses Beam's internals: it takes bundles out of the direct runner's engine.

`FnApiRunner` plans the stages and passes elements between them. Each bundle is packed with all that
it needs and given to an `Executor`, at whose other end a `Harness` runs it.
"""

import collections
import hashlib
import types
from collections.abc import Callable
from typing import Any

from apache_beam.portability.api import beam_fn_api_pb2 as fn_api
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
from apache_beam.runners.worker import bundle_processor, statesampler
from apache_beam.utils import thread_pool_executor

from beam_jobs.runners.bundles import Bundle, BundleResult, Executor


class BundleRunner(fn_runner.FnApiRunner):
    def __init__(
        self, executor: Executor, when_planned: Callable[[], object] = lambda: None
    ) -> None:
        super().__init__()
        self._executor = executor
        self._when_planned = when_planned

    def run_stages(self, stage_context: Any, stages: Any) -> Any:
        self._when_planned()
        self._num_workers = self._executor.bundles_per_stage
        return super().run_stages(stage_context, stages)

    def _get_bundle_manager(self, stage: Any) -> Any:
        descriptor = stage.process_bundle_descriptor
        side_inputs = _side_inputs(stage.worker_handlers[0].state, descriptor)
        template = Bundle(
            _stage_name(descriptor), b"", descriptor.SerializeToString(), b"", side_inputs
        )
        for handler in stage.worker_handlers:
            handler.worker = _Dispatcher(handler.data_conn, template, self._executor)
        return super()._get_bundle_manager(stage)


def _stage_name(descriptor: Any) -> str:
    names = sorted(step.unique_name.partition("/")[0] for step in descriptor.transforms.values())
    return str(collections.Counter(names).most_common(1)[0][0])


def _side_inputs(state: Any, descriptor: Any) -> dict[bytes, bytes]:
    found = {}
    for packed, values in list(state._state.items()):
        key = fn_api.StateKey.FromString(packed)
        about = getattr(key, key.WhichOneof("type"))
        if getattr(about, "transform_id", None) in descriptor.transforms:
            found[packed] = b"".join(values)
    return found


class _Dispatcher:
    """Stands in for one of the engine's in-memory workers."""

    def __init__(self, channel: Any, template: Bundle, executor: Executor) -> None:
        self._channel = channel
        self._template = template
        self._executor = executor

    def do_instruction(self, request: Any) -> Any:
        inputs = fn_api.Elements(data=self._channel.inverse()._inputs)
        self._channel.inverse()._inputs = []
        if not any(element.data for element in inputs.data):  # most stages have one element
            return fn_api.InstructionResponse(instruction_id=request.instruction_id)
        bundle = self._template._replace(
            request=request.SerializeToString(), inputs=inputs.SerializeToString()
        )
        result = self._executor.run(bundle)
        self._channel._inputs += fn_api.Elements.FromString(result.outputs).data
        return fn_api.InstructionResponse.FromString(result.response)


class Harness:
    """Runs one bundle at a time, and keeps each stage's DoFns for its next bundle."""

    def __init__(self) -> None:
        self._state = worker_handlers.StateServicer()
        self._descriptors: dict[str, Any] = {}
        manager = types.SimpleNamespace(_process_bundle_descriptors=self._descriptors)
        self._handler = worker_handlers.EmbeddedWorkerHandler(None, self._state, None, manager)

    def run(self, bundle: Bundle) -> BundleResult:
        request = fn_api.InstructionRequest.FromString(bundle.request)
        # Beam's own ids start anew in each pipeline.
        name = hashlib.sha256(bundle.descriptor).hexdigest()
        if name not in self._descriptors:
            self._prepare(name, bundle.descriptor)
        request.process_bundle.process_bundle_descriptor_id = name
        # Beam's cache weighs a side input by walking all that is imported, and ours are small.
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
        cache, parse = (
            self._handler.bundle_processor_cache,
            fn_api.ProcessBundleDescriptor.FromString,
        )
        state = cache.state_handler_factory.create_state_handler(None)
        processor = _PromptProcessor(
            cache.runner_capabilities, parse(encoded), state, cache.data_channel_factory
        )
        cache.cached_bundle_processors[name].append(processor)
        self._descriptors[name] = parse(encoded)


class _PromptProcessor(bundle_processor.BundleProcessor):
    """A bundle ends only when the thread that times its steps wakes, by default every 0.2 s."""

    def create_execution_tree(self, descriptor: Any) -> Any:
        self.state_sampler = statesampler.StateSampler(
            f"fnapi-step-{descriptor.id}", self.counter_factory, sampling_period_ms=5
        )
        return super().create_execution_tree(descriptor)


def after_fork() -> None:
    """A forked copy of Beam's thread pool would count on threads that were left behind."""
    shared_pool: Any = thread_pool_executor.shared_unbounded_instance()
    shared_pool.__init__()
