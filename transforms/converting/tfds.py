"""The format `tfds`: plain TFRecords, with the files that TensorFlow Datasets describes them by.

The describing files are the JSON forms of TFDS's `DatasetInfo` and `Feature` messages. They are
written here so that a conversion does not need TFDS. `make test-interop` opens them with TFDS.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, ClassVar

from shardmill.format.features import Feature, label_among
from shardmill.format.records import framed
from transforms.converting.class_names import distinct_names
from transforms.converting.formats import Batch, Conversion, Format
from transforms.write.example_encoder import encode_examples

_FILE_TEMPLATE = "{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"  # TFDS fills in the same three fields
_FEATURES_PACKAGE = "tensorflow_datasets.core.features"
_VARIES = -1  # the size that TFDS gives an axis whose length varies


class TfdsFormat(Format):
    """A folder for `tfds.builder_from_directory`.

    Attributes:
        file_format: TFDS's name for the kind of file that holds the Examples.
    """

    name: ClassVar[str] = "tfds"
    file_format: ClassVar[str] = "tfrecord"

    def file_name(self, split: str, index: int, count: int) -> str:
        digits = max(5, len(str(count)))
        place = f"{index:0{digits}d}-of-{count:0{digits}d}"
        return _FILE_TEMPLATE.format(SPLIT=split, FILEFORMAT=self.file_format, SHARD_X_OF_Y=place)

    def write(
        self, file: IO[bytes], features: Mapping[str, Feature], batches: Iterable[Batch]
    ) -> None:
        for example in serialized_examples(features, batches):
            file.write(b"".join(framed(example)))

    def describe(self, conversion: Conversion) -> dict[str, bytes]:
        manifest = conversion.manifest
        features = conversion.splits[0].features  # all splits have the same schema
        files = {}
        label = label_among(features)
        if label and manifest["classes"] and _is_class_label(label, manifest["num_classes"]):
            lines = "".join(f"{name}\n" for name in distinct_names(manifest["classes"]))
            files[f"{label.name.replace('/', '.')}.labels.txt"] = lines.encode()
        files["metadata.json"] = _as_json(_metadata(conversion))
        files["features.json"] = _as_json(_features_entry(features, manifest["num_classes"]))
        files["dataset_info.json"] = _as_json(self._dataset_info(conversion))
        return files

    def _dataset_info(self, conversion: Conversion) -> dict[str, Any]:
        job = conversion.manifest["job"]
        name = re.sub(r"\W", "_", job, flags=re.ASCII)
        return {
            "name": name if name[:1].isalpha() else f"job_{name}",
            "version": f"{conversion.manifest.version}.0.0",
            "description": f"Converted from the output of the shardmill job {name}.",
            "fileFormat": self.file_format,
            "splits": [
                {
                    "name": split.name,
                    "filepathTemplate": _FILE_TEMPLATE,
                    "numBytes": split.num_bytes,
                    "shardLengths": [file.num_records for file in split.files],
                }
                for split in conversion.splits
            ],
        }


def serialized_examples(
    features: Mapping[str, Feature], batches: Iterable[Batch]
) -> Iterator[bytes]:
    """Yields each record as the serialized Example that `features.json` describes."""
    stored = {name: _as_stored(feature) for name, feature in features.items()}
    for batch in batches:
        yield from encode_examples(stored, dict(batch))


def _as_stored(feature: Feature) -> Feature:
    """Returns a feature with the encoding that it has in a converted Example."""
    if _is_bare_bytes(feature):
        return Feature(
            feature.name, feature.dtype, feature.shape, encoding="raw", stored_dtype=feature.dtype
        )
    return Feature(feature.name, feature.dtype, feature.shape)


def _is_bare_bytes(feature: Feature) -> bool:
    """Tells whether a feature is stored as the bytes of its array, and not as a list of values.

    Without TensorFlow, TFDS makes a Python object of each value in a list, which is slow for large
    arrays. A list of floats would also round float64 values.
    """
    if feature.dtype == "float32":
        return bool(feature.shape)
    if feature.dtype == "int64":
        return len(feature.shape) > 1
    return feature.dtype == "float64"


def _is_class_label(feature: Feature, num_classes: int | None) -> bool:
    """Tells whether TFDS can hold a feature as a `ClassLabel` or as a sequence of them.

    A map of labels stays a tensor, because TFDS reads a sequence of sequences as a ragged tensor.
    """
    return feature.label and bool(num_classes) and len(feature.shape) <= 1


def _features_entry(features: Mapping[str, Feature], num_classes: int | None) -> dict[str, Any]:
    entries = {name: _feature_entry(feature, num_classes) for name, feature in features.items()}
    return _connector("features_dict.FeaturesDict", featuresDict={"features": entries})


def _feature_entry(feature: Feature, num_classes: int | None) -> dict[str, Any]:
    sizes = [_VARIES if size is None else size for size in feature.shape]
    if _is_class_label(feature, num_classes):
        label = _connector("class_label_feature.ClassLabel", classLabel={"numClasses": num_classes})
        if not sizes:
            return label
        sequence = {"feature": label, "length": sizes[0]}
        return _connector("sequence_feature.Sequence", sequence=sequence)
    tensor = {
        "shape": {"dimensions": sizes},
        "dtype": feature.dtype,
        "encoding": "bytes" if _is_bare_bytes(feature) else "none",
    }
    return _connector("tensor_feature.Tensor", tensor=tensor)


def _connector(class_name: str, **content: Any) -> dict[str, Any]:
    """Returns the entry for one of TFDS's feature classes, which it calls connectors."""
    return {"pythonClassName": f"{_FEATURES_PACKAGE}.{class_name}", **content}


def _metadata(conversion: Conversion) -> dict[str, Any]:
    """Returns what TFDS has no field for. It gives this to users as `builder.info.metadata`."""
    return {
        "classes": conversion.manifest["classes"],
        "source_splits": {split.name: split.source for split in conversion.splits},
        "features": {
            name: {"axes": f.axes, "channels": f.channels, "length": f.length, "mask": f.mask}
            for name, f in conversion.splits[0].features.items()
        },
    }


def _as_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=1) + "\n").encode()
