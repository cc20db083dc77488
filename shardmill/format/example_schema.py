"""Describes the stored Examples as a TensorFlow Metadata schema, by which Ray and TFX parse them.

The schema follows from the manifest alone. So it stays right when an append or a rollback changes
the features, and when the transform came from another data set.
"""

from collections.abc import Mapping, Sequence

from google.protobuf import text_encoding

from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest

SCHEMA_PATH = "transformed_metadata/schema.pbtxt"

_FIRST_FORMAT = 3  # the releases that wrote earlier formats verify an exact copy of the transform
_LIST_TYPES = {"float32": "FLOAT", "int64": "INT", "string": "BYTES"}


def schema_files(manifest: Manifest) -> dict[str, bytes]:
    """Returns the files beside the manifest that replace those of the transform, by their path."""
    if manifest["format_version"] < _FIRST_FORMAT:
        return {}
    return {SCHEMA_PATH: schema_text([s.features for s in manifest.splits.values()]).encode()}


def schema_text(splits: Sequence[Mapping[str, Feature]]) -> str:
    """Returns the schema, in protobuf's text format, that fits the records of all these splits.

    A feature has a shape only if every record has it in that shape. Any other feature is a flat
    list of any length. A feature has no type if the splits store it in different kinds of list.
    """
    lines = []
    for name in sorted({name for features in splits for name in features}):
        found = [features[name] for features in splits if name in features]
        types, shapes = set(map(_list_type, found)), set(map(_list_shape, found))
        lines += ["feature {", f'  name: "{text_encoding.CEscape(name.encode(), as_utf8=False)}"']
        if len(types) == 1:
            lines.append(f"  type: {types.pop()}")
        if len(found) == len(splits) and len(shapes) == 1 and None not in (shape := shapes.pop()):
            dimensions = "".join(f" dim {{ size: {size} }}" for size in shape)
            lines += ["  presence { min_fraction: 1.0 }", f"  shape {{{dimensions} }}"]
        lines.append("}")
    return "".join(f"{line}\n" for line in lines)


def _list_type(feature: Feature) -> str:
    return _LIST_TYPES[feature.dtype] if feature.encoding == "list" else "BYTES"


def _list_shape(feature: Feature) -> tuple[int | None, ...]:
    """Returns the shape of the list in an Example. Encodings other than `list` store one string."""
    return feature.shape if feature.encoding == "list" else ()
