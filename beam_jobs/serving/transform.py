"""Give a model in service what it saw in training: raw input through the saved transform."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from beam_jobs import registry
from beam_jobs.job import Job
from beam_jobs.options import declared
from beam_jobs.output.folder import OutputFolder, transform_files
from beam_jobs.recipe import Recipe
from schemas import step_outputs
from schemas.dataset import Schema
from schemas.errors import JobError
from shardmill.format import scaling
from shardmill.format.features import Feature
from shardmill.locations import PathLike
from transforms import columns as cols
from transforms.analyze.analysis import Statistics
from transforms.analyze.saved_transform import SavedTransform
from transforms.decode.admission import Admission
from transforms.io import storage
from transforms.io.ledger import Ledger


def load_transform(path: PathLike, job: type[Job] | None = None) -> "Transform":
    """Loads a data set's transform once. `job` is needed for a job of one's own."""
    return Transform(storage.absolute(os.fspath(path)), job)


class Transform:
    def __init__(self, folder: str, job_class: type[Recipe] | None) -> None:
        manifest = OutputFolder(folder).manifest()
        if not manifest:
            raise FileNotFoundError(f"{folder} has no manifest.json")
        if job_class is None and manifest["job"] not in registry.JOBS:
            raise ValueError(
                f"{folder} was made by the job {manifest['job']}: pass its class as job="
            )
        job_class = job_class or registry.job_class(manifest["job"])
        known = {f.name for f in dataclasses.fields(job_class) if declared(f).serving}
        options = {name: value for name, value in manifest["options"].items() if name in known}
        self._job = job_class(input=(folder,), output=folder, **options)
        self._schema = Schema.from_json(manifest["schema"]).as_decoded()
        self._made = Statistics.of(manifest).made()
        self._saved = SavedTransform(transform_files(manifest), self._schema)

    def __call__(
        self, raw: bytes | str | Mapping[str, Any], view: str | None = None
    ) -> dict[str, Any]:
        """Returns the features that a model takes, as NumPy arrays with a batch axis.

        Args:
            raw: One raw input, which may give several records: a HAR line with or without its
                label, a serialized frame-level record, an audio file's bytes, a serialized MTLCC
                tile. Or batched arrays by feature, as the job stages them.
            view: For `yt8m`: `first_half`, `frames`, ...; by default the data set's first.

        Raises:
            ValueError: The input is a bad record.
        """
        if isinstance(raw, Mapping):
            inputs = self._schema.transform_inputs
            if unknown := [name for name in raw if name not in inputs]:
                raise ValueError(f"the transform takes {', '.join(inputs)}, not {unknown[0]}")
            return self._saved({name: cols.as_column(inputs[name], raw[name]) for name in raw})
        split, columns = self._decoded(raw.encode() if isinstance(raw, str) else raw, view)
        features = self._schema.features(split)
        unlabelled = {name: feature for name, feature in features.items() if not feature.label}
        features = step_outputs.finished(unlabelled, self._made)
        transformed = self._saved(columns)
        result = {}
        for name, feature in features.items():
            if feature.stored:
                values = (
                    transformed[name]
                    if feature.analyzed or name in self._made
                    else _read_back(feature, columns)
                )
                result[name] = (
                    np.stack(list(values)) if feature.varies and len(values) == 1 else values
                )
        return result

    def _decoded(self, raw: bytes, view: str | None) -> tuple[str, cols.Columns]:
        ledger = Ledger()
        admission = Admission(self._schema, ledger)
        parts: dict[str, list[cols.Columns]] = {}
        try:
            for batch in self._job.decode([self._job.source_of(raw)], self._schema, ledger):
                label = self._schema.label(batch.split)
                if label and label.name not in batch.columns:  # names or tables gave it in training
                    blank = ["" if self._schema.labels_are_names else 0] * len(batch.origins)
                    batch = dataclasses.replace(batch, columns={**batch.columns, label.name: blank})
                parts.setdefault(batch.split, []).append(admission.admit(batch)[1])
        except JobError as error:
            raise ValueError(str(error)) from None
        if ledger.rejects:
            reject = ledger.rejects[0]
            raise ValueError(
                ": ".join(filter(None, (reject[k] for k in ("position", "reason", "detail"))))
            )
        split = self._job.served_split(self._schema, list(parts), view)
        names = self._schema.features(split)
        return split, {
            name: np.concatenate([part[name] for part in parts[split]]) for name in names
        }


def _read_back(feature: Feature, columns: cols.Columns) -> np.ndarray:
    if not feature.varies or feature.encoding != "raw":
        return np.asarray(scaling.read_back(feature, columns, np))
    flat = cols.flattened(feature, columns)
    return cols.as_records(scaling.read_back(feature, flat, np), columns[feature.name])
