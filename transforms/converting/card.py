"""Writes the `README.md` of a Parquet conversion, which is a Hugging Face dataset card.

Its YAML header tells `datasets.load_dataset` the splits, features and class names. The text below
the header is for people. Names and messages come from users' files, so the text has them only in
code blocks, where Markdown and HTML mean nothing.
"""

import hashlib
import json
import posixpath
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import yaml

from shardmill.commands.display import number_text, shape_text, size_text, table
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest
from transforms.converting.class_names import distinct_names
from transforms.converting.formats import Conversion, ConvertedSplit

_CLASSES_SHOWN = 100
_STATISTICS = ("min", "max", "mean", "std")
_HIDDEN_FOLDER = ".../"
# An option's value that is an absolute path or a URL, which may follow `SPLIT=`.
_PATH_VALUE = re.compile(r"(?P<split>[^=/][^=]*=)??(?P<path>(?:\w+://|/).*)", re.DOTALL)
# The start of an absolute path or a URL in a sentence, up to its last `/` before a space.
_FOLDER_IN_TEXT = re.compile(r"(?<![\w./])(?:\w+://|/(?=[^\s/]))(?:\S*/)?")


def card(conversion: Conversion) -> str:
    """Returns the text of the card. It names no folder of the machine that made the data set."""
    configs = _configs(conversion)
    header = yaml.dump(_header(conversion, configs), Dumper=_QuotingDumper, sort_keys=False)
    return f"---\n{header}---\n\n" + "\n\n".join(_paragraphs(conversion, configs)) + "\n"


def file_pattern(split: ConvertedSplit) -> str:
    """Returns a glob for the files of a split, such as `train/train-*-of-00003.parquet`."""
    return re.sub(r"-\d+-of-", "-*-of-", split.files[0].path)


def feature_notes(feature: Feature, converted: Mapping[str, Feature]) -> str:
    """Returns what a user must know beyond a feature's dtype and shape, such as its padding."""
    notes = []
    if feature.label:
        notes.append("Holds class indices, in which -1 means no label.")
    if not feature.varies and (feature.mask or feature.length):
        if feature.mask in converted:
            notes.append(f"A step is padding where {feature.mask} is 0.")
        elif feature.length in converted and not feature.mask:
            notes.append(f"The steps after the first {feature.length} are padding.")
        else:
            notes.append("Steps that are padding hold zeros.")
    if feature.nodata is not None:
        notes.append("A missing value is 0.")
    if feature.channels:
        notes.append(f"The channels are {', '.join(feature.channels)}.")
    return " ".join(notes)


class _QuotingDumper(yaml.SafeDumper):
    """Quotes all text but plain names, since newer YAML reads text such as `1e3` as a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None if data.isidentifier() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_QuotingDumper.add_representer(str, _QuotingDumper.represent_str)

# A config is what Hugging Face calls a group of splits with the same columns.
Configs = Mapping[str, Sequence[ConvertedSplit]]


def _configs(conversion: Conversion) -> Configs:
    """Groups the splits by their columns. Of several groups, each is named for its first split."""
    groups: dict[str, list[ConvertedSplit]] = {}
    for split in conversion.splits:
        groups.setdefault(json.dumps(_columns(split, ())), []).append(split)
    if len(groups) == 1:
        return {"default": conversion.splits}
    return {splits[0].name: splits for splits in groups.values()}


def _header(conversion: Conversion, configs: Configs) -> dict[str, Any]:
    classes = distinct_names(conversion.manifest["classes"] or ())
    entries: list[dict[str, Any]] = []
    infos = []
    for name, splits in configs.items():
        files = [{"split": split.name, "path": file_pattern(split)} for split in splits]
        # Hugging Face keys its cache on this header, so the header must change with the values.
        hashes = "".join(file.sha256 for split in splits for file in split.files)
        description = f"Content {hashlib.sha256(hashes.encode()).hexdigest()[:16]}"
        entries.append({"config_name": name, "description": description, "data_files": files})
        sizes = [
            {"name": s.name, "num_examples": s.num_records, "num_bytes": s.num_bytes}
            for s in splits
        ]
        features = _columns(splits[0], classes)
        infos.append({"config_name": name, "features": features, "splits": sizes})
    entries[0]["default"] = True
    return {"configs": entries, "dataset_info": infos}


def _columns(split: ConvertedSplit, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Returns a split's features in the notation of Hugging Face."""
    columns = []
    for name, feature in split.features.items():
        column: dict[str, Any] = {"dtype": _dtype(feature, split)}
        if feature.label and classes:
            names = {str(index): text for index, text in enumerate(classes)}
            column = {"dtype": {"class_label": {"names": names}}}
        for size in reversed(feature.shape):
            column = {"list": column} if size is None else {"list": column, "length": size}
        columns.append({"name": name} | column)
    return columns


def _dtype(feature: Feature, split: ConvertedSplit) -> str:
    return "binary" if feature.name in split.binary else feature.dtype


def _paragraphs(conversion: Conversion, configs: Configs) -> Iterator[str]:
    manifest = conversion.manifest
    yield "# Data set card"
    yield "`shardmill convert` wrote these Parquet files from the following data set."
    yield _block(["job", "version"], [(manifest["job"], manifest.version)])
    yield "Pass this folder to `datasets.load_dataset`, or a split's files to any Parquet reader."
    yield from _splits(conversion, configs)
    yield from _features(configs)
    yield from _classes(conversion)
    yield from _scaling(conversion)
    yield from _warnings(conversion)
    yield "## Options"
    yield f"The job ran with these options. `{_HIDDEN_FOLDER}` stands for the folder of a file."
    rows = [
        (name, json.dumps(_option_without_folders(value), ensure_ascii=False))
        for name, value in manifest["options"].items()
        if value not in (None, [])
    ]
    yield _block(["option", "value"], rows)


def _block(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a table as an indented code block, which no text in a cell can end."""
    return textwrap.indent(textwrap.dedent(table(titles, rows)), "    ")


def _splits(conversion: Conversion, configs: Configs) -> Iterator[str]:
    yield "## Splits"
    rows = [
        (s.name, s.source, config, f"{s.num_records:,}", size_text(s.num_bytes), file_pattern(s))
        for config, splits in configs.items()
        for s in splits
    ]
    yield _block(["split", "in shardmill", "config", ">records", ">size", "files"], rows)
    if len(configs) > 1:
        yield (
            "The splits differ in their features. `load_dataset` opens the first config, unless "
            "its second argument names another."
        )
    shards = [
        shard.path
        for split in conversion.splits
        for shard in conversion.manifest.splits[split.source].shards
    ]
    if len(set(shards)) < len(shards):
        yield "Some splits are folds that share records. Each split has its own copy of them."


def _features(configs: Configs) -> Iterator[str]:
    yield "## Features"
    rows = []
    for config, (split, *_) in configs.items():
        for name, feature in split.features.items():
            has_default_axes = feature.axes[:1] == ("axis0",)
            shape = shape_text(feature.shape, () if has_default_axes else feature.axes)
            notes = feature_notes(feature, split.features)
            rows.append((config, name, _dtype(feature, split), shape, notes))
    yield _block(["config", "feature", "dtype", "shape", "notes"], rows)


def _classes(conversion: Conversion) -> Iterator[str]:
    classes = conversion.manifest["classes"]
    labelled = [s for s in conversion.splits if any(f.label for f in s.features.values())]
    if not (classes and labelled):
        return
    yield "## Classes"
    if len(classes) > _CLASSES_SHOWN:
        yield (
            f"These are the first {_CLASSES_SHOWN} of {len(classes):,} classes. The header of "
            "this file names them all."
        )
    counts = [conversion.manifest.splits[split.source].label_counts for split in labelled]
    rows = [
        (index, name, *(f"{count.get(str(index), 0):,}" for count in counts))
        for index, name in enumerate(classes[:_CLASSES_SHOWN])
    ]
    yield _block([">label", "class", *(f">{split.name}" for split in labelled)], rows)


def _scaling(conversion: Conversion) -> Iterator[str]:
    options = conversion.manifest["options"]
    yield "## Scaling and statistics"
    if options["normalize"] == "none":
        yield "The values are not normalized."
    else:
        yield "The values are already normalized, with these options."
        names = ["normalize", "per_channel", "percentiles", "clip"]
        if options["normalize"] != "zscore":
            names.append("range")
        rows = [(name, json.dumps(options[name])) for name in names if options.get(name)]
        yield _block(["option", "value"], rows)
    converted = {name for split in conversion.splits for name in split.features}
    statistics = [
        (name, *(number_text(values[key]) for key in _STATISTICS))
        for name, values in conversion.manifest["statistics"].items()
        if name in converted
    ]
    if statistics:
        yield "These statistics are of the analyzed records, before normalization, without padding."
        yield _block(["feature", *(f">{key}" for key in _STATISTICS)], statistics)


def _warnings(conversion: Conversion) -> Iterator[str]:
    yield "## Warnings"
    manifest = conversion.manifest
    warnings = manifest.current["warnings"]
    if warnings is None:
        yield "The release that wrote the data set did not record warnings."
    elif not warnings:
        yield "The job gave no warnings."
    elif _leaves_something_out(conversion):
        yield (
            "The job gave these warnings. Their messages are not shown, because they may quote "
            "records or features that this copy does not have."
        )
        yield _block(["code"], [(code,) for code in dict.fromkeys(w["code"] for w in warnings)])
    else:
        folders = _folders_with_spaces(manifest)
        rows = [(w["code"], _text_without_folders(w["message"], folders)) for w in warnings]
        yield _block(["code", "message"], rows)
    if count := manifest["rejected"]["count"]:
        yield f"The job rejected {count:,} of the input's records."


def _leaves_something_out(conversion: Conversion) -> bool:
    """Tells whether records were removed, or some splits or features were not converted."""
    manifest = conversion.manifest
    converted = {split.source: split.features.keys() for split in conversion.splits}
    whole = {name: s.features.keys() for name, s in manifest.splits.items() if s.num_records}
    return converted != whole or any(run.get("removed") for run in manifest.runs)


def _option_without_folders(value: Any) -> Any:
    """Returns an option's value with only the last name of each path in it."""
    if isinstance(value, list):
        return [_option_without_folders(item) for item in value]
    if isinstance(value, dict):
        return {key: _option_without_folders(item) for key, item in value.items()}
    if isinstance(value, str) and (match := _PATH_VALUE.fullmatch(value)):
        name = posixpath.basename(match["path"].rstrip("/"))
        return f"{match['split'] or ''}{_HIDDEN_FOLDER}{name}"
    return value


def _folders_with_spaces(manifest: Manifest) -> set[str]:
    """Returns the folders above the job's files whose paths have a space, each with a final `/`."""
    paths = [entry["path"] for entry in manifest["inputs"]]
    paths += [f"{value}/" for value in manifest["options"].values() if isinstance(value, str)]
    folders = {posixpath.dirname(path) + "/" for path in paths}
    above = {folder[: slash.end()] for folder in folders for slash in re.finditer("/", folder)}
    return {folder for folder in above if re.search(r"\s", folder)}


def _text_without_folders(text: str, folders: set[str]) -> str:
    """Returns a message with only the last name of each path in it.

    A path in a sentence ends at a space, so the known `folders` first lose their spaces.
    """
    for folder in sorted(folders, key=len, reverse=True):
        text = text.replace(folder, re.sub(r"\s", "_", folder))
    return _FOLDER_IN_TEXT.sub(_HIDDEN_FOLDER, text)
