"""Writes the `croissant.json` of a Parquet conversion, in MLCommons' Croissant format 1.1.

Each split is a record set with the split's name. The ids of the files and of the class names have a
`-`, which no split's name has, so ids never clash.
"""

import json
import urllib.parse
from collections.abc import Sequence
from typing import Any

from shardmill.format.features import Feature
from transforms.converting.card import feature_notes, file_pattern
from transforms.converting.formats import Conversion, ConvertedSplit

_DATA_TYPES = {
    "float32": "cr:Float32",
    "float64": "cr:Float64",
    "int64": "cr:Int64",
    "string": "sc:Text",
}

# The JSON-LD context is the one that the format prescribes, including the terms that go unused.
_CROISSANT_TERMS = (
    "arrayShape citeAs column containedIn equivalentProperty extract field fileObject fileProperty "
    "fileSet format includes isArray isLiveDataset jsonPath key md5 parentField path recordSet "
    "references regex repeated replace samplingRate separator source subField transform"
)
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "dct": "http://purl.org/dc/terms/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "sc": "https://schema.org/",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    "description": {"@container": "@language"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    "name": {"@container": "@language"},
} | {term: f"cr:{term}" for term in _CROISSANT_TERMS.split()}


def croissant(conversion: Conversion) -> str:
    """Returns the JSON text. Its paths are relative to the folder that it lies in."""
    manifest = conversion.manifest
    record_sets = [_record_set(split) for split in conversion.splits]
    has_label = any(f.label for split in conversion.splits for f in split.features.values())
    if has_label and manifest["classes"]:
        record_sets.append(_class_names(manifest["classes"]))
    content = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.1",
        "name": manifest["job"],
        "description": "A data set that shardmill made. README.md describes it.",
        "version": f"{manifest.version}.0.0",
        "distribution": [_file_set(split) for split in conversion.splits],
        "recordSet": record_sets,
    }
    return json.dumps(content, indent=1) + "\n"


def _file_set_id(split: ConvertedSplit) -> str:
    return f"{split.name}-files"


def _file_set(split: ConvertedSplit) -> dict[str, Any]:
    return {
        "@type": "cr:FileSet",
        "@id": _file_set_id(split),
        "encodingFormat": "application/x-parquet",
        "includes": file_pattern(split),
    }


def _record_set(split: ConvertedSplit) -> dict[str, Any]:
    return {
        "@type": "cr:RecordSet",
        "@id": split.name,
        "name": split.name,
        "field": [_field(feature, split) for feature in split.features.values()],
    }


def _field(feature: Feature, split: ConvertedSplit) -> dict[str, Any]:
    field: dict[str, Any] = {
        "@type": "cr:Field",
        "@id": f"{split.name}/{urllib.parse.quote(feature.name, safe='')}",
        "dataType": _DATA_TYPES[feature.dtype],
        "source": {"fileSet": {"@id": _file_set_id(split)}, "extract": {"column": feature.name}},
    }
    if notes := feature_notes(feature, split.features):
        field["description"] = notes
    if feature.shape:
        sizes = [-1 if size is None else size for size in feature.shape]
        field |= {"isArray": True, "arrayShape": ",".join(map(str, sizes))}
    return field


def _class_names(classes: Sequence[str]) -> dict[str, Any]:
    """Returns a record set that gives the name of each label."""
    label, name = "class-names/label", "class-names/name"
    return {
        "@type": "cr:RecordSet",
        "@id": "class-names",
        "name": "class-names",
        "key": {"@id": label},
        "field": [
            {"@type": "cr:Field", "@id": label, "dataType": "sc:Integer"},
            {"@type": "cr:Field", "@id": name, "dataType": "sc:Text"},
        ],
        "data": [{label: index, name: str(text)} for index, text in enumerate(classes)],
    }
