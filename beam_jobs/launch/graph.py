"""The stages that every job shares, and what passes between them."""

import dataclasses
from typing import Any

import apache_beam as beam
import numpy as np

from schemas.dataset import Schema
from transforms.analyze.analysis import Analysis, Scaling
from transforms.analyze.user_step import UserStep
from transforms.decode.decoder import DecodeSettings
from transforms.decode.stage import Decode
from transforms.shuffle.merging import MergeChunks
from transforms.shuffle.repeats import FindRepeats, FingerprintList
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue
from transforms.write.stage import WriteShards
from transforms.write.written import Outcome, ShardSettings, Written


@dataclasses.dataclass(frozen=True)
class AnalysisSettings:
    """
    Attributes:
        pattern: Of the splits to analyze; None for the default.
        given: Another run's statistics, to build the transform from.
    """

    scaling: Scaling
    pattern: str | None = None
    step: UserStep | None = None
    given: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Stages:
    """
    Attributes:
        analysis: How to analyze, or the result of another run's analysis.
        earlier: The fingerprints of the data set that the run appends to.
    """

    staging: Staging
    schema: Schema
    decoding: DecodeSettings
    analysis: AnalysisSettings | Analysis
    shards: ShardSettings
    earlier: StagedValue[list[FingerprintList]]

    def decode(
        self, planned: beam.PCollection, archive_threads: int | None = None
    ) -> beam.PCollection:
        """`Planned` to `Decoded`."""
        return planned | Decode(self.staging, self.decoding, archive_threads)

    def analyze_and_write(
        self, decoded: beam.PCollection, temp_dir: str, may_merge: bool = True
    ) -> beam.PCollection:
        """`Decoded` to `Outcome`. `temp_dir` is for tf.Transform's own files."""
        merged = decoded | MergeChunks(self.staging, may_merge)
        analysis = self._analyzed(decoded, temp_dir)
        written = (merged, analysis) | WriteShards(self.staging, self.shards)
        repeats = decoded | FindRepeats(self.staging, self.earlier)
        return written | beam.Map(_outcome, beam.pvalue.AsSingleton(repeats))

    def _analyzed(self, decoded: beam.PCollection, temp_dir: str) -> beam.PCollection:
        from transforms.analyze.graph import Preprocessing
        from transforms.analyze.stage import Analyze, Measure
        from transforms.analyze.step_tracing import traced

        how = self.analysis
        if isinstance(how, Analysis):
            frozen = decoded.pipeline | "FrozenAnalysis" >> beam.Create([how])
            if not self.schema.analyzed:
                return frozen
            return (decoded, frozen) | Measure(self.staging, self.schema, temp_dir)
        own = traced(how.step, self.schema) if how.step else None
        steps = Preprocessing(self.schema, how.scaling, own, how.given, self.staging)
        return decoded | Analyze(self.staging, steps, how.pattern, temp_dir)


def _outcome(written: Written, repeats: Any) -> Outcome:
    return Outcome(written, repeats)
