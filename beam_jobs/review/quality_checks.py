"""Finds the warnings and the drift of a run, and decides whether the run may be published."""

import dataclasses
import datetime
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from beam_jobs.review import drift
from beam_jobs.review.drift import Sample
from schemas import splits
from schemas.errors import JobError, first_few
from schemas.warnings import DataWarning
from shardmill.commands.runs import num_records
from shardmill.format import provenance
from shardmill.format.manifest import Manifest
from shardmill.format.split_patterns import TRAINING, is_training, matching
from shardmill.format.versions import all_warnings, without_rollback_advice
from transforms.analyze.measurement import Measurement, Measurements

# A run's entry keeps statistics for at most so many channels, or they would fill the manifest.
_CHANNELS_KEPT = 32

_Content = Mapping[str, Any]


class RefusedError(JobError):
    """The data looks wrong, and the options say not to publish such data."""

    def __init__(self, message: str, warnings: Sequence[Any] = (), drift: Any = None) -> None:
        super().__init__(message)
        self.warnings = list(warnings)
        self.drift = drift or {}


@dataclasses.dataclass(frozen=True)
class Policy:
    """The options `--strict`, `--allow` and `--max-drift`, which can refuse to publish a run."""

    strict: bool = False
    allow: Sequence[str] = ()
    max_drift: float | None = None

    def enforce(self, warnings: Sequence[Mapping[str, Any]], scores: Mapping[str, float]) -> None:
        """Raises `RefusedError` if the warnings or the drift scores break the policy."""
        limit = self.max_drift
        if above := [f"{n} {s:.3g}" for n, s in scores.items() if limit is not None and s > limit]:
            message = (
                f"drift is above --max-drift {limit:g}: {first_few(above)}. Nothing was published."
            )
            raise RefusedError(message, warnings, scores)
        codes = dict.fromkeys(w["code"] for w in warnings if w["code"] not in self.allow)
        if self.strict and codes:
            message = (
                f"--strict, and there are warnings: {', '.join(codes)}. Nothing was published. "
                f"Mend the input, or accept them with --allow {' '.join(codes)}."
            )
            raise RefusedError(message, warnings, scores)


@dataclasses.dataclass(frozen=True)
class StoredParts:
    """The counts of a run's records as they are stored, so that a shared record counts once.

    Attributes:
        counts: The `num_records` and `label_counts` of each folder of shards.
        analyzed: The folders that the statistics come from.
    """

    counts: Mapping[str, Any]
    analyzed: Sequence[str]


def baseline_of(manifest: Manifest, has_own_step: bool) -> Sample:
    """Returns the summary of the analyzed records, against which drift is measured.

    Format 1 recorded statistics only after a `preprocessing_fn`. They cannot be compared with new
    input, so with `has_own_step` such a baseline has no statistics.
    """
    if entry := manifest.current["baseline"]:
        statistics = entry["statistics"] or manifest["statistics"]
        if has_own_step and not entry["statistics"]:
            statistics = {}
        measurement = Measurement(_with_values(statistics), entry["records"])
        return Sample(entry["num_records"], entry["label_shares"], measurement)
    # `remove` may have taken all records of an analyzed split.
    names = [name for name in manifest["transform"]["analyzed_splits"] if name in manifest.splits]
    analyzed = [manifest["splits"][name] for name in names or manifest.splits]
    size = _input_records(analyzed, manifest["splits"].values(), manifest["counts"]["written"])
    statistics = {} if has_own_step else _with_values(manifest["statistics"])
    return drift.sample_of(analyzed, size, Measurement(statistics))


def reviewed(
    content: dict[str, Any],
    run: dict[str, Any],
    stored: StoredParts,
    measured: Measurements,
    found: Iterable[DataWarning],
    baseline: Sample | None,
    earlier_runs: Sequence[dict[str, Any]],
    has_own_step: bool,
) -> dict[str, Any]:
    """Returns the manifest's content with the entries `runs`, `baseline` and `warnings` added.

    Args:
        content: The manifest's other entries.
        run: This run's `counts` and `splits`.
        stored: This run's counts by folder.
        measured: The statistics of this run's records.
        found: The warnings that came up while the run worked.
        baseline: The summary of the analyzed records, if an earlier run analyzed them.
        earlier_runs: The manifest's entries for the earlier runs.
        has_own_step: Whether the job has a `preprocessing_fn`.
    """
    splits = stored.counts
    # Where a record is made of many input records, as a window is of rows, it counts as one.
    written = min(run["counts"]["written"], sum(split["num_records"] for split in splits.values()))
    scores: dict[str, float] = {}
    found = list(found)
    if baseline is None:
        analyzed = [splits[name] for name in stored.analyzed]
        size = _input_records(analyzed, splits.values(), written)
        baseline = drift.sample_of(analyzed, size, measured.analyzed)
    elif written:
        new = drift.sample_of(splits.values(), written, measured.all)
        # A test set may well come without labels.
        if not new.label_shares and any("train" in name for name in splits):
            new = dataclasses.replace(new, label_shares={"-1": 1.0})
        scores = _drift(content, baseline, new, found)
    varied = {n for n, s in baseline.measurement.statistics.items() if s["min"] != s["max"]}
    own = {name: values for name, values in measured.all.statistics.items() if name in varied}
    found += constant(own, "in this run's records", least=30)
    labels = sum((Counter(split["label_counts"]) for split in splits.values()), Counter[str]())
    entry = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        **run,
        "label_counts": {label: labels[label] for label in sorted(labels, key=int)},
        "statistics": {name: _brief(values) for name, values in measured.all.statistics.items()},
        "drift": scores,
        "warnings": [vars(warning) for warning in found],
    }
    kept = {
        "num_records": baseline.size,
        "label_shares": baseline.label_shares,
        "records": baseline.measurement.records,
        "statistics": baseline.measurement.statistics if has_own_step else None,
    }
    return with_warnings(content | {"runs": [*earlier_runs, entry], "baseline": kept})


def with_warnings(content: dict[str, Any]) -> dict[str, Any]:
    """Sets the entry `warnings` to those of the whole data set and those of each of its runs."""
    warnings = [vars(warning) for warning in warnings_of(content)]
    return content | {"warnings": all_warnings(warnings, content["runs"])}


def with_warnings_after_edit(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest's content that `remove` or `compact` has made, with its warnings.

    A run's warnings stop advising `rollback` if that command can no longer take the run out. That
    is so if the run shares shards with others, has no records left, or is the first with any.
    """
    runs, has_earlier_records = list(content["runs"]), False
    for number, run in enumerate(content["runs"]):
        has_records = num_records(run) > 0
        is_mixed = provenance.is_mixed_in(content["splits"], runs, number)
        if is_mixed or not (has_records and has_earlier_records):
            runs[number] = run | {"warnings": without_rollback_advice(run["warnings"])}
        has_earlier_records |= has_records
    return with_warnings(content | {"runs": runs})


def last_runs_warnings(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the warnings of the whole data set and of its last run, but not of earlier runs."""
    return [*map(vars, warnings_of(content)), *content["runs"][-1]["warnings"]]


def _drift(
    content: Mapping[str, Any], old: Sample, new: Sample, found: list[DataWarning]
) -> dict[str, float]:
    """Returns the drift score of each feature, and adds a warning to `found` if one is too high."""
    scores = drift.feature_scores(old, new)
    if moved := drift.label_score(old, new):
        value, label = moved
        now, was = (sample.label_shares.get(label, 0) for sample in (new, old))
        name = "no label" if label == "-1" else f"label {class_name(content, label)}"
        features = (f for split in content["splits"].values() for f in split["features"].items())
        key = next((n for n, feature in features if feature.get("label")), "labels")
        scores[key] = drift.Score(value, f"{name} has {now:.0%}, had {was:.0%}")
    worst = sorted(scores.items(), key=lambda item: -item[1].value)
    if above := [
        f"{n} ({s.reason}; score {s.value:,.1f})" for n, s in worst if s.value > drift.LIMIT
    ]:
        message = (
            f"the new records are unlike the analyzed ones: {first_few(above)}. Check what made "
            "them. If the change is real, --force rebuilds the data set with new statistics. "
            "If this run was an append, `shardmill rollback` undoes it."
        )
        found.append(DataWarning("drift", message, len(above)))
    return {name: round(score.value, 4) for name, score in scores.items()}


def _input_records(some_splits: Iterable[Any], all_splits: Iterable[Any], written: int) -> int:
    """Estimates how many of the `written` input records went into `some_splits`."""
    part, whole = (sum(s["num_records"] for s in splits) for splits in (some_splits, all_splits))
    return max(1, round(written * part / max(whole, 1)))


def _with_values(statistics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in statistics.items() if values["count"]}


def _brief(statistics: dict[str, Any]) -> dict[str, Any]:
    if len(statistics["per_channel"]["count"]) <= _CHANNELS_KEPT:
        return statistics
    return {key: value for key, value in statistics.items() if key != "per_channel"}


def warnings_of(content: _Content) -> Iterator[DataWarning]:
    """Yields the warnings about a data set as a whole, from its manifest's content."""
    yield from _classes(content)
    yield from _spellings(content)
    yield from _analyzed_splits(content)
    yield from _empty_folds(content)
    yield from constant(content["statistics"], "in the analyzed records", least=2)


def constant(statistics: _Content, where: str, least: int) -> Iterator[DataWarning]:
    """Yields a warning about the features that have at least `least` values, all of them equal."""
    values = {
        n: s["min"] for n, s in statistics.items() if s["count"] >= least and s["min"] == s["max"]
    }
    if values:
        found = first_few(f"{name} is {value:g}" for name, value in values.items())
        message = f"{found} throughout, {where}. Check the sensor or program that made the input."
        yield DataWarning("constant", message, len(values))


def class_name(content: _Content, label: str) -> str:
    """Returns a label's class name in quotes, or the label's number if it has no name."""
    names = content["classes"] or ()
    return repr(names[int(label)]) if int(label) < len(names) and names[int(label)] else label


def _labels(own: Iterable[_Content]) -> set[str]:
    return {label for split in own for label in split["label_counts"]} - {"-1"}


def _untrained_labels(content: _Content) -> set[str]:
    """Returns the labels that an evaluation split has and its training splits lack.

    With folds, an evaluation split belongs to the training splits that share no records with it.
    """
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
            "apart. Check where the labels come from. If they come from class folders, those must "
            "lie below the input.",
        )
    if missing := sorted(_untrained_labels(content), key=int):
        names = first_few(class_name(content, label) for label in missing)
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
            f"{first_few(alike)}: classes whose names differ only by case or Unicode form. If "
            "they are the same class, give them one name.",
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
            f"the statistics come from {first_few(others)}, which is no training split. Add "
            "training data, hold out less, name the training split with --analyze, or take the "
            "statistics of a training set with --transform-from.",
            len(others),
        )


def _empty_folds(content: _Content) -> Iterator[DataWarning]:
    num_folds = (content["schema"].get("deal") or {}).get("num_folds", 0)
    tests = (f"fold{number}/test" for number in range(num_folds))
    if missing := [name for name in tests if not matching(name, content["splits"])]:
        message = (
            f"{first_few(missing)}: no record is in these splits, because all that were meant for "
            "them are bad or were skipped. Take those files out of the input, and rebuild."
        )
        yield DataWarning("empty_fold", message, len(missing))
