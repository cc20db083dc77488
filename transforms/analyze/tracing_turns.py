"""Makes the steps in which tf.Transform traces take turns within a process.

tf.Transform keeps the state of a tracing in a global. Each `AnalyzeDataset` begins one without
waiting for its input, so on a runner whose workers have threads, two of them would collide.
"""

import threading
from typing import Any

import apache_beam as beam
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor

_TRACING_STEP = "[tf_v2_only]/CreateSavedModel"  # how tf.Transform ends the label of each
_TURN = threading.Lock()


def trace_in_turns(pipeline: beam.Pipeline) -> None:
    """Applies to every `AnalyzeDataset` that the pipeline has so far."""
    pipeline.visit(_Visitor())


class _InTurn(beam.DoFn):
    def __init__(self, tracing: beam.DoFn) -> None:
        self._tracing = tracing

    def process(self, element: Any, *args: Any) -> list[str]:
        with _TURN:
            return list(self._tracing.process(element, *args))


class _Visitor(PipelineVisitor):
    def visit_transform(self, node: AppliedPTransform) -> None:
        step = node.transform
        if node.full_label.endswith(_TRACING_STEP) and not isinstance(step.fn, _InTurn):
            step.fn = step.dofn = _InTurn(step.fn)
