"""Sends tf.Transform's own files through staging, so that the workers need no shared disk.

tf.Transform's steps hand each other paths in one temporary folder, and TensorFlow cannot open such
a folder on S3. There are two kinds of files:

    A SavedModel    Tracing writes one for each pass over the data, and one at the end. The step
                    that runs it, and the step that reads its metadata, get its path.
    A vocabulary    An analyzer writes it, and the next tracing copies it into the SavedModel.

`send_through_staging` wraps these steps in the pipeline. Each of them then works on a private copy,
and the path of a SavedModel becomes its name in staging. tf.Transform itself is not changed.
"""

import collections
import contextlib
import dataclasses
import glob
import io
import os
import posixpath
import threading
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam
import tensorflow as tf
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor, PTransformOverride

from shardmill import storage
from transforms.analyze.saved_transform import scratch_folder
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging, append_checksum, strip_checksum

# tf.Transform's steps are found by their labels.
TRACING_STEP = "[tf_v2_only]/CreateSavedModel"
_RUNNING_STEP = "/ApplySavedModel"
_METADATA_STEP = "/ComputeDeferredMetadata[compat_v1=False]"
_VOCABULARY_STEPS = "/VocabularyOrderAndWrite["

_FOLDER = "tft"


@dataclasses.dataclass(frozen=True)
class TftFiles:
    """tf.Transform's files in the staging folder of one run."""

    staging: Staging

    def put_model(self, folder: str) -> str:
        """Stages a local SavedModel as one file, and returns the name of that file."""
        packed, name = io.BytesIO(), self.staging.new_name(_FOLDER)
        with zipfile.ZipFile(packed, "w") as archive:
            for file in storage.files_under(folder):
                archive.writestr(file, storage.read(f"{folder}/{file}"))
        self._write(self.staging.locate(name), packed.getvalue())
        return name

    def get_model(self, name: str, folder: str) -> None:
        """Copies a staged SavedModel into a folder that TensorFlow can open."""
        with zipfile.ZipFile(io.BytesIO(self._read(self.staging.locate(name)))) as archive:
            for file in archive.namelist():
                tf.io.gfile.makedirs(posixpath.dirname(f"{folder}/{file}"))
                with tf.io.gfile.GFile(f"{folder}/{file}", "wb") as copy:
                    copy.write(archive.read(file))

    def put_vocabulary(self, path: str) -> None:
        """Stages a local vocabulary under its file name. Each try writes the same content."""
        self._write(self._vocabulary_path(path), storage.read(path))

    def get_vocabulary(self, path: str) -> None:
        """Copies the staged vocabulary that has the file name of `path` to that local path."""
        storage.write(path, self._read(self._vocabulary_path(path)))

    def _vocabulary_path(self, path: str) -> str:
        return self.staging.path(f"{_FOLDER}/vocabularies/{posixpath.basename(path)}")

    # The first tracing does not wait for its input, so the run may have no claim yet.

    def _write(self, path: str, data: bytes) -> None:
        with RunControl(self.staging).supervising(even_if_stopped=True):
            storage.write(path, append_checksum(data))

    def _read(self, path: str) -> bytes:
        with RunControl(self.staging).supervising(even_if_stopped=True):
            return strip_checksum(storage.read(path), path)


@contextlib.contextmanager
def temp_dir_while_building(staging: Staging) -> Iterator[str]:
    """Yields the `temp_dir` for tf.Transform, and removes what building the pipeline puts there.

    When the pipeline runs, only a user's own `PTransformAnalyzer` may still write to this folder.
    For its sake the folder is in staging, if TensorFlow can open that.
    """
    folder = staging.path("tft-temp")
    # TensorFlow takes some paths for glob patterns, and needs them to be UTF-8.
    is_plain = folder.isprintable() and not glob.has_magic(folder) and "\\" not in folder
    if not (is_plain and storage.is_for_tensorflow(folder)):
        with scratch_folder() as scratch:
            yield scratch
        return
    existing = folder
    while storage.is_local(existing) and not os.path.isdir(existing):
        existing = os.path.dirname(existing) or "."
    try:
        yield folder
    finally:
        storage.delete_tree(folder)
        storage.remove_empty_folders(existing, [os.path.relpath(folder, existing)])


def send_through_staging(pipeline: beam.Pipeline, label: str, files: TftFiles) -> None:
    """Makes the steps of one `AnalyzeDataset` exchange their files through staging.

    Args:
        label: The full label of the transform that has applied the `AnalyzeDataset`. Any other
            `AnalyzeDataset` in the pipeline is left as it is.
    """
    vocabularies = _ReplaceVocabularyWriters(f"{label}/", files)
    pipeline.replace_all([vocabularies])
    pipeline.visit(_WrapModelSteps(f"{label}/", files, frozenset(vocabularies.paths)))


# Vocabularies


@dataclasses.dataclass
class _ReplaceVocabularyWriters(PTransformOverride):
    """Replaces Beam's `Write`, whose own steps need a shared folder.

    Attributes:
        paths: Collects the paths at which tf.Transform expects its vocabularies.
    """

    prefix: str
    files: TftFiles
    paths: set[str] = dataclasses.field(default_factory=set)

    def matches(self, node: AppliedPTransform) -> bool:
        is_ours = node.full_label.startswith(self.prefix) and _VOCABULARY_STEPS in node.full_label
        return is_ours and isinstance(node.transform, beam.io.Write)

    def get_replacement_transform_for_applied_ptransform(self, node: Any) -> beam.PTransform:
        sink = node.transform.sink
        self.paths.add(sink.file_path_prefix.get())
        return _StageVocabulary(sink, self.files)


@dataclasses.dataclass(eq=False)
class _StageVocabulary(beam.PTransform):
    sink: Any
    files: TftFiles

    def expand(self, lines: beam.PCollection) -> beam.PCollection:
        # Beam's `Write` also groups the lines by one key, when it is to write a single file.
        return (
            lines
            | beam.WithKeys(0)
            | beam.GroupByKey()
            | beam.Values()
            | beam.Map(_write_vocabulary, self.sink, self.files)
        )


def _write_vocabulary(lines: Any, sink: Any, files: Any) -> str:
    name: str = posixpath.basename(sink.file_path_prefix.get())
    with scratch_folder() as folder:
        file = sink.open(f"{folder}/{name}")
        for line in lines:
            sink.write_record(file, line)
        sink.close(file)
        files.put_vocabulary(f"{folder}/{name}")
    return name


# SavedModels


@dataclasses.dataclass
class _WrapModelSteps(PipelineVisitor):
    prefix: str
    files: TftFiles
    vocabularies: frozenset[str]

    def visit_transform(self, node: AppliedPTransform) -> None:
        label, step = node.full_label, node.transform
        if not label.startswith(self.prefix):
            return
        if label.endswith(TRACING_STEP):
            step.fn = step.dofn = _TraceModel(step.fn, self.files, self.vocabularies)
        elif label.endswith(_RUNNING_STEP):
            step.fn = step.dofn = _RunModel(step.fn, self.files)
        elif label.endswith(_METADATA_STEP):
            step.fn = step.dofn = _ReadMetadata(step.fn, self.files)


class _TraceModel(beam.DoFn):
    """Traces in a private folder, with copies of the vocabularies, and stages the SavedModel."""

    def __init__(self, step: beam.DoFn, files: TftFiles, vocabularies: frozenset[str]) -> None:
        self._step = step
        self._files = files
        self._vocabularies = {path.encode() for path in vocabularies}

    def process(self, analyzer_results: Any, unused_temp_dir: Any, *args: Any) -> list[str]:
        with scratch_folder() as folder:
            results = analyzer_results and self._with_local_vocabularies(analyzer_results, folder)
            [model] = self._step.process(results, f"{folder}/tracing", *args)
            return [self._files.put_model(model)]

    def _with_local_vocabularies(self, results: Mapping[str, Any], folder: str) -> dict[str, Any]:
        replaced = dict(results)
        for name, tensor in results.items():
            is_text = tensor.dtype == tf.string and tensor.shape.rank == 0
            if is_text and tensor.numpy() in self._vocabularies:
                copy = f"{folder}/vocabularies/{posixpath.basename(tensor.numpy().decode())}"
                self._files.get_vocabulary(copy)
                replaced[name] = tf.constant(copy)
        return replaced


class _ReadMetadata(beam.DoFn):
    """Reads the metadata from a private copy of the SavedModel."""

    def __init__(self, step: beam.DoFn, files: TftFiles) -> None:
        self._step = step
        self._files = files

    def process(self, model: Any, *args: Any) -> list[Any]:
        with scratch_folder() as folder:
            self._files.get_model(model, folder)
            return list(self._step.process(folder, *args))


_COPIES_LOCK = threading.RLock()  # garbage collection may release a copy while the lock is held
_USERS_OF_COPY: collections.Counter[str] = collections.Counter()


class _RunModel(beam.DoFn):
    """Runs a SavedModel on batches, from a copy in TensorFlow's file system in memory.

    The threads of a process share the loaded model, and tf.Transform insists that they all give it
    the same path. So they share the copy too, until the last of them is gone. A copy on disk would
    be left behind, because a runner may end a worker without telling its steps.
    """

    def __init__(self, step: beam.DoFn, files: TftFiles) -> None:
        self._step = step
        self._files = files
        self._copy = ""

    def setup(self) -> None:
        self._step.setup()

    def process(self, batch: Any, saved_model_dir: Any) -> Any:
        self._copy = self._copy or self._hold_copy(saved_model_dir)
        return self._step.process(batch, self._copy)

    def _hold_copy(self, model: str) -> str:
        copy = f"ram://shardmill-{posixpath.basename(model)}"
        with _COPIES_LOCK:
            _USERS_OF_COPY[copy] += 1
            try:
                if _USERS_OF_COPY[copy] == 1:
                    self._files.get_model(model, copy)
            except BaseException:
                _release_copy(copy)
                raise
        weakref.finalize(self, _release_copy, copy)
        return copy


def _release_copy(copy: str) -> None:
    with _COPIES_LOCK:
        _USERS_OF_COPY[copy] -= 1
        if not _USERS_OF_COPY[copy]:
            del _USERS_OF_COPY[copy]
            with contextlib.suppress(tf.errors.NotFoundError):
                tf.io.gfile.rmtree(copy)
