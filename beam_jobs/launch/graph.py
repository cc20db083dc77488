"""The stages that every job shares, and what passes between them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import apache_beam as beam
import numpy as np

from schemas.dataset import Schema
from transforms.analyze.analysis import Analysis, Scaling
from transforms.decode.settings import DecodeSettings
from transforms.decode.stage import Decode
from transforms.shuffle.merging import MergeRuns
from transforms.staging.folder import Staging
from transforms.write.stage import WriteShards
from transforms.write.written import ShardSettings


@dataclasses.dataclass(frozen=True)
class AnalysisSettings:
    """
    Attributes:
        pattern: Of the splits to analyze; None for the default.
        own_fn: The job's `preprocessing_fn`.
        given: Another run's statistics, to build the transform from.
    """

    schema: Schema
    scaling: Scaling
    pattern: str | None = None
    own_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    given: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Stages:
    """`analysis` says how to analyze, or is the result of another run's analysis."""

    staging: Staging
    decoding: DecodeSettings
    analysis: AnalysisSettings | Analysis
    shards: ShardSettings

    def decode(
        self, planned: beam.PCollection, archive_threads: int | None = None
    ) -> beam.PCollection:
        """`Planned` to `Decoded`."""
        return planned | Decode(self.staging, self.decoding, archive_threads)

    def analyze_and_write(self, decoded: beam.PCollection, temp_dir: str) -> beam.PCollection:
        """`Decoded` to `Written`. `temp_dir` is for tf.Transform's own files."""
        merged = decoded | MergeRuns(self.staging)
        analysis = self._analyzed(decoded, temp_dir)
        return (merged, analysis) | WriteShards(self.staging, self.shards)

    def _analyzed(self, decoded: beam.PCollection, temp_dir: str) -> beam.PCollection:
        how = self.analysis
        if isinstance(how, Analysis):
            return decoded.pipeline | "FrozenAnalysis" >> beam.Create([how])
        from transforms.analyze.graph import Preprocessing
        from transforms.analyze.stage import Analyze

        steps = Preprocessing(how.schema, how.scaling, how.own_fn, how.given)
        return decoded | Analyze(self.staging, steps, how.pattern, temp_dir)
