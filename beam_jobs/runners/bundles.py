"""Defines a bundle of a Beam pipeline as plain bytes, and the interface of what runs bundles.

A bundle is the share of one stage's input elements that a worker processes in one go.
"""

from typing import NamedTuple, Protocol


class Bundle(NamedTuple):
    """Everything that a worker needs to run a bundle, as serialized messages of Beam's Fn API.

    Attributes:
        stage: The name of the top-level transform to which most of the stage's steps belong.
        request: The `InstructionRequest` that starts the bundle.
        descriptor: The `ProcessBundleDescriptor`, which has the stage's steps with their code.
        inputs: The input `Elements`.
        side_inputs: The encoded values of each side input, by its `StateKey`.
    """

    stage: str
    request: bytes
    descriptor: bytes
    inputs: bytes
    side_inputs: dict[bytes, bytes]


class BundleResult(NamedTuple):
    """The serialized `InstructionResponse` and the output `Elements` of a finished bundle."""

    response: bytes
    outputs: bytes


class Executor(Protocol):
    """Runs bundles on threads, on local processes or on a Dask cluster.

    Attributes:
        bundles_per_stage: The number of bundles into which Beam divides each stage's input.
    """

    bundles_per_stage: int

    def run(self, bundle: Bundle) -> BundleResult:
        """Runs a bundle and waits for it. Each bundle of a stage calls this from its own thread."""

    def halt(self) -> None:
        """Ends the running bundles as soon as possible, because another bundle has failed."""

    def close(self) -> None:
        """Frees the workers. No bundle can be run afterwards."""
