"""The warnings that follow from a data set as a whole, going by its manifest's content."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from schemas import splits
from schemas.errors import some
from schemas.warnings import DataWarning
from shardmill.format.split_patterns import TRAINING, is_training

_Content = Mapping[str, Any]


def warnings_of(content: _Content) -> Iterator[DataWarning]:
    yield from _classes(content)
    yield from _spellings(content)
    yield from _analyzed_splits(content)
    yield from constant(content["statistics"], "in the analyzed records", least=2)


def constant(statistics: _Content, where: str, least: int) -> Iterator[DataWarning]:
    """Fewer than `least` values may well be equal."""
    values = {
        n: s["min"] for n, s in statistics.items() if s["count"] >= least and s["min"] == s["max"]
    }
    if values:
        found = some(f"{name} is {value:g}" for name, value in values.items())
        message = f"{found} throughout, {where}. Check the sensor or program that made the input."
        yield DataWarning("constant", message, len(values))


def class_name(content: _Content, label: str) -> str:
    names = content["classes"] or ()
    return repr(names[int(label)]) if int(label) < len(names) and names[int(label)] else label


def _labels(own: Iterable[_Content]) -> set[str]:
    return {label for split in own for label in split["label_counts"]} - {"-1"}


def _untrained_labels(content: _Content) -> set[str]:
    """A split evaluates only those training splits that it shares no records with."""
    by_name = content["splits"]
    paths = {name: {shard["path"] for shard in split["shards"]} for name, split in by_name.items()}
    training = [name for name in by_name if is_training(name)]
    missing: set[str] = set()
    for name in by_name.keys() - training:
        if apart := [by_name[other] for other in training if paths[name].isdisjoint(paths[other])]:
            missing |= _labels([by_name[name]]) - _labels(apart)
    return missing


def _classes(content: _Content) -> Iterator[DataWarning]:
    if len(labels := _labels(content["splits"].values())) == 1:
        yield DataWarning(
            "one_class",
            f"every label is {class_name(content, min(labels))}, so a model has nothing to tell "
            "apart. Check where the labels come from: class folders, for one, lie below the input.",
        )
    if missing := sorted(_untrained_labels(content), key=int):
        names = some(class_name(content, label) for label in missing)
        yield DataWarning(
            "class_missing",
            f"{names}: in an evaluation split and not in training, so no model can get them right. "
            "Add training data for them, or split otherwise.",
            len(missing),
        )


def _spellings(content: _Content) -> Iterator[DataWarning]:
    spellings: dict[str, list[str]] = {}
    for name in (content["classes"] or ()) if content["schema"]["labels_are_names"] else ():
        spellings.setdefault(unicodedata.normalize("NFKC", name).casefold(), []).append(name)
    if alike := [" and ".join(map(ascii, names)) for names in spellings.values() if names[1:]]:
        yield DataWarning(
            "class_missing",
            f"{some(alike)}: classes whose names differ only by case or Unicode form. If they are "
            "one, give them one name.",
            len(alike),
        )


def _analyzed_splits(content: _Content) -> Iterator[DataWarning]:
    others = [name for name in content["transform"]["analyzed_splits"] if not is_training(name)]
    if content["options"]["analyze"] not in (None, TRAINING):  # the user may call it what they like
        others = [
            n
            for n in others
            if any(splits.from_folder(p) or splits.from_file_name(p) for p in n.split("/"))
        ]
    if others:
        yield DataWarning(
            "no_training_split",
            f"the statistics come from {some(others)}, which is no training split. Add training "
            "data, hold out less, name the training split with --analyze, or take the statistics "
            "of a training set with --transform-from.",
            len(others),
        )
