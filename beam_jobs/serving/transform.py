"""Serves in Python: raw input goes through the job's own decoding and the saved transform."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from beam_jobs.job import Job
from beam_jobs.output.folder import transform_files
from beam_jobs.serving.data_set import chosen_view, open_data_set
from schemas import float16
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError
from schemas.step_outputs import StepOutput, finished
from shardmill.format import scaling
from shardmill.format.features import Feature
from shardmill.storage import PathLike, with_options
from transforms import columns as cols
from transforms.analyze.analysis import Statistics
from transforms.analyze.saved_transform import SavedTransform
from transforms.decode.decoder import Batch
from transforms.decode.loop import DecodeLoop
from transforms.io.ledger import Ledger
from transforms.io.sources import Source


def load_transform(
    path: PathLike,
    job: type[Job] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> "Transform":
    """Returns a function that turns raw input into the features of training, as NumPy arrays.

    Loading is slow, so load the transform once and call it many times.

        transform = beam_jobs.load_transform("out/demo/har")
        features = transform(",".join(["0.5"] * 2400))
        features["acc"].shape  # (1, 20, 60)

    Args:
        path: The data set's folder or URL.
        job: The class of the job that wrote the data set, if that job is your own.
        storage_options: The arguments of the store's client, as in `shardmill.load`.
    """
    manifest, serving_job, schema = open_data_set(with_options(path, storage_options), job)
    made, rounded = Statistics.of(manifest).step_outputs(), float16.names_in(manifest.features)
    return Transform(serving_job, schema, transform_files(manifest), made, rounded)


@runtime_checkable
class _TakesArrays(Protocol):
    """A job whose raw input may be arrays. It turns them into files, or the transform's inputs."""

    def prepared_arrays(self, raw: Any, schema: Schema) -> Any: ...


class Transform:
    """Decodes raw input and applies a data set's saved transform. `load_transform` builds it.

    A pickle of a `Transform` holds the transform's files, so it works without the data set.

    Args:
        job: The job whose `decode` reads the raw input.
        schema: The features that the job decodes.
        files: The contents of the saved transform's files, by path.
        made: The outputs of the user's `preprocessing_fn`, by name.
        rounded: The names of the features that are stored as float16.
    """

    def __init__(
        self,
        job: Job,
        schema: Schema,
        files: Mapping[str, bytes],
        made: Mapping[str, StepOutput],
        rounded: Sequence[str] = (),
    ) -> None:
        self._float16_names = rounded
        self._job, self._schema, self._files, self._step_outputs = job, schema, files, made
        self._saved_transform = SavedTransform(files, schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transform, (
            self._job,
            self._schema,
            self._files,
            self._step_outputs,
            self._float16_names,
        )

    def __call__(
        self,
        raw: bytes | str | np.ndarray | Sequence[Any] | Mapping[str, Any],
        view: str | None = None,
    ) -> dict[str, Any]:
        """Returns the features that a model takes, as NumPy arrays with a batch axis.

            pooled = transform([first_video, second_video], view="first_half")

        Args:
            raw: One raw input, or a list of them. A raw input is a HAR line with or without its
                label, a serialized video, an audio file's bytes or a serialized MTLCC tile, and may
                give several records. For `sequences`, it is an array [frames, size], a dict of such
                arrays by feature, or a file's bytes. For `sensors`, it is a dict of windows
                [steps, channels] by sensor. `raw` may also be a dict of the transform's inputs, as
                batched arrays in the form in which the job stages them.
            view: The view of a `yt8m` or `sequences` data set, such as `first_half` or `frames`.
                The default is `all` if the data set has that view, and otherwise its first view.

        Raises:
            ValueError: The input is a bad record.
        """
        if isinstance(self._job, _TakesArrays):
            raw = self._job.prepared_arrays(raw, self._schema)
        if isinstance(raw, Mapping):
            inputs = self._schema.transform_inputs
            if unknown := [name for name in raw if name not in inputs]:
                raise ValueError(f"The transform takes {', '.join(inputs)}, not {unknown[0]}.")
            return self._apply_transform(
                {name: cols.as_column(inputs[name], raw[name]) for name in raw}
            )
        if isinstance(raw, list | tuple | np.ndarray):
            split, columns = self._decode_list(raw, view)
        else:
            split, columns = self._decode_one(raw, view)
        unlabelled = {n: f for n, f in self._schema.features(split).items() if not f.label}
        transformed = self._apply_transform(columns)
        result = {}
        for name, feature in finished(unlabelled, self._step_outputs).items():
            if not feature.stored:
                continue
            is_transformed = feature.analyzed or name in self._step_outputs
            values = transformed[name] if is_transformed else _read_back(feature, columns)
            if feature.varies and len(values) == 1:
                # A single record needs no ragged column, so it becomes a plain array.
                values = np.stack(list(values))
            result[name] = values
        return result

    def _apply_transform(self, columns: cols.Columns) -> cols.Columns:
        """Returns the saved transform's outputs, rounded where the shards store float16."""
        try:
            values = self._saved_transform(columns)
        except JobError as error:
            raise ValueError(str(error)) from None
        return values | {
            name: _rounded_to_float16(values[name])
            for name in self._float16_names
            if name in values
        }

    def _decode_list(self, raws: Any, view: str | None) -> tuple[str, cols.Columns]:
        """Decodes each raw input, and returns the served split and the joined columns."""
        parts = []
        for index, raw in enumerate(raws):
            try:
                split, columns = self._decode_one(raw, view)
            except ValueError as error:
                raise ValueError(f"input {index}: {error}") from None
            parts.append(columns)
        if not parts:
            raise ValueError("The list of inputs is empty.")
        return split, {name: np.concatenate([part[name] for part in parts]) for name in columns}

    def _decode_one(self, raw: Any, view: str | None) -> tuple[str, cols.Columns]:
        """Decodes one raw input, and returns the served split and its staged columns."""
        if not isinstance(raw, str | bytes | bytearray | memoryview):
            raise ValueError(f"A raw input must be bytes or text, not {type(raw).__name__}.")
        raw = raw.encode() if isinstance(raw, str) else bytes(raw)
        ledger = Ledger()
        parts: dict[str, list[cols.Columns]] = {}
        try:
            sources = [self._job.source_of(raw)]
            for batch in DecodeLoop(self._schema, ledger).run(
                self._decode_with_blank_labels, sources
            ):
                parts.setdefault(batch.split, []).append(batch.columns)
        except (BadRecord, JobError) as error:
            raise ValueError(str(error)) from None
        if ledger.rejects:
            reject = ledger.rejects[0]
            texts = [reject["position"], reject["reason"], reject["detail"]]
            raise ValueError(": ".join(text for text in texts if text))
        split = self._job.served_split(self._schema, list(parts), chosen_view(self._schema, view))
        names = self._schema.features(split)
        return split, {
            name: np.concatenate([part[name] for part in parts[split]]) for name in names
        }

    def _decode_with_blank_labels(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Runs the job's `decode`, and adds a blank label to each batch that has none.

        In training, such a label came from a file's name or a table, which serving does not have.
        """
        for batch in self._job.decode(sources, schema, ledger):
            label = schema.label(batch.split)
            columns = {n: c for n, c in batch.columns.items() if n != schema.dropped_label}
            if label and label.name not in columns:
                columns[label.name] = ["" if schema.labels_are_names else 0] * len(batch.origins)
            yield dataclasses.replace(batch, columns=columns)


def _rounded_to_float16(column: np.ndarray) -> np.ndarray:
    """Returns a column as float32 values that are clipped and rounded to float16."""
    held = np.clip(cols.flat_values(column), -float16.LARGEST, float16.LARGEST)
    flat = np.asarray(held, np.float16).astype(np.float32)
    return cols.as_records(flat, column) if column.dtype == object else flat


def _read_back(feature: Feature, columns: cols.Columns) -> np.ndarray:
    """Returns a feature that the transform leaves alone, as the reader would give it."""
    if not feature.varies or feature.encoding != "raw":
        return np.asarray(scaling.read_back(feature, columns, np))
    flat = cols.flattened(feature, columns)
    return cols.as_records(scaling.read_back(feature, flat, np), columns[feature.name])
