"""A bundle of a Beam pipeline as plain bytes, and whatever can run one."""

from typing import NamedTuple, Protocol


class Bundle(NamedTuple):
    """Messages of Beam's Fn API. `descriptor` has the stage's steps, with their code."""

    stage: str  # the outermost transform that most of them belong to
    request: bytes
    descriptor: bytes
    inputs: bytes
    side_inputs: dict[bytes, bytes]


class BundleResult(NamedTuple):
    response: bytes
    outputs: bytes


class Executor(Protocol):
    bundles_per_stage: int

    def run(self, bundle: Bundle) -> BundleResult:
        """Called from as many threads at once as a stage has bundles."""

    def close(self) -> None: ...
