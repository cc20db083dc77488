"""Reads the UCI HAR data set, whose authors have already cut the signals into windows.

    train/y_train.txt                                the label of each window
    train/subject_train.txt                          its subject
    train/Inertial Signals/body_acc_x_train.txt      its 128 values of one channel, and so on

The folder `test` is the same. A window is the same line of each of these files.

The files have no times, and do not say where a recording begins. But a window that continues the
one before it starts with that one's second half. So a series is a chain of such windows, named
after its first line, as in `train-28`, and `start_ns` counts from the start of the chain.
"""

import dataclasses
import itertools
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schemas import folds
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, counted, first_few
from schemas.sensors import Sensor, Series
from transforms.decode.decoder import Batch, Plan
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.sensors.placing import SeriesPlacer

RATE_WINDOW_AND_HOP = (50, 2.56, 1.28)  # in Hz and seconds
STEPS, HOP_STEPS, _HOP_NS = 128, 64, 1_280_000_000
_SPLITS = {"y_train.txt": "train", "y_test.txt": "test"}
_BATCH_WINDOWS = 512


def plan(
    files: Sequence[Source], sensors: Sequence[Sensor], schema: Schema, placer: SeriesPlacer
) -> Plan:
    """Returns a plan with a source for each split, whose `details` say where each subject goes."""
    folders = _split_folders(files, sensors)
    subjects = [
        Series(subject, "", (), folder.name)
        for folder in folders
        for subject in sorted({text.strip() for _, text in _filled_lines(folder.parts[1])})
        if subject.isdecimal()
    ]
    places, deal = placer.placed({subject: Counter() for subject in subjects}, ())
    if deal:
        schema = dataclasses.replace(schema, deal=deal, parts=folds.parts_for(deal.num_folds))
    parts = list(schema.parts)
    for folder in folders:
        folder.details = {
            subject.group: split if fold is None else parts[fold]
            for subject, (split, fold) in places.items()
            if subject.split == folder.name
        }
    used = {part for folder in folders for part in folder.parts}
    unused = [file for file in files if file not in used]
    return Plan(folders, schema, unused=unused, notices=list(placer.notices(places, deal)))


def _split_folders(files: Sequence[Source], sensors: Sequence[Sensor]) -> list[Source]:
    """Returns a source for each split. Its parts are the labels, the subjects and the channels.

    Raises:
        JobError: There is no split, a split is there twice, or one of its files is missing.
    """
    by_path = {file.path: file for file in files}
    folders: dict[str, Source] = {}
    for labels in files:
        if not (split := _SPLITS.get(labels.file_name)):
            continue
        folder = posixpath.dirname(labels.path)
        if split in folders:
            raise JobError(
                f"{folders[split].path} and {folder} both hold the split {split} of UCI HAR. "
                "Give only one copy as --input."
            )
        channels = [f"Inertial Signals/{name}" for sensor in sensors for name in sensor.columns]
        paths = [f"{folder}/{stem}_{split}.txt" for stem in ("y", "subject", *channels)]
        if missing := [path for path in paths if path not in by_path]:
            raise JobError(f"{first_few(missing)}: missing from the split {split} of UCI HAR.")
        parts = [by_path[path] for path in paths]
        size, modified = sum(part.size for part in parts), max(part.modified for part in parts)
        folders[split] = Source(split, folder, size, modified, known_by="content", parts=parts)
    if not folders:
        raise JobError(
            "The input has neither y_train.txt nor y_test.txt, so it is not the unpacked UCI HAR "
            f"data set. There are: {first_few(file.name for file in files)}"
        )
    return [folders[split] for split in sorted(folders)]


@dataclasses.dataclass(frozen=True)
class WindowReader:
    """Turns the sources of `plan` into batches.

    Attributes:
        sensors: Their columns are the names of channels, such as `body_acc_x`.
        label_names: The class of each label. A label without one is its own class.
        dropped: The classes whose windows are left out.
    """

    sensors: Sequence[Sensor]
    label_names: Mapping[str, str]
    dropped: Collection[str]

    def batches(self, folder: Source, ledger: Ledger) -> Iterator[Batch]:
        """Yields the windows of one split. Each window counts as one input record."""
        assert folder.details is not None
        records = self._records(folder, ledger)
        for subject, own in itertools.groupby(records, lambda pair: pair[1]["group"]):
            while chunk := list(itertools.islice(own, _BATCH_WINDOWS)):
                yield Batch.of_records(folder.details[subject], *zip(*chunk, strict=True))

    def _records(self, folder: Source, ledger: Ledger) -> Iterator[tuple[Origin, dict[str, Any]]]:
        ends = np.cumsum([len(sensor.columns) for sensor in self.sensors])
        last_subject, last_half, first = "", np.empty(0), 0
        for index, lines in enumerate(_matched_lines(folder)):
            origin = Origin(folder, index, place=f"window {index + 1}")
            ledger.read()
            try:
                label, subject, values = _parsed(folder.parts, lines)
            except BadRecord as fault:
                ledger.reject(origin, fault)
                last_subject = ""
                continue
            if subject != last_subject or not np.array_equal(values[:HOP_STEPS], last_half):
                first = index
            last_subject, last_half = subject, values[HOP_STEPS:]

            name = self.label_names.get(label, label)
            if name in self.dropped:
                ledger.skip("dropped by label")
                continue
            record: dict[str, Any] = {
                "label": name,
                "group": subject,
                "series": f"{folder.name}-{first + 1}",
                "start_ns": (index - first) * _HOP_NS,
            }
            for sensor, own in zip(self.sensors, np.split(values, ends[:-1], axis=1), strict=True):
                record[sensor.name] = own
            yield origin, record


def _filled_lines(file: Source) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, text in file.lines() if text.strip())


def _matched_lines(folder: Source) -> Iterator[tuple[tuple[int, str], ...]]:
    """Yields each window's line of every file, with its number.

    Raises:
        JobError: The files differ in length, so that no line can be trusted to match.
    """
    counts = [sum(1 for _ in _filled_lines(file)) for file in folder.parts]
    for file, count in zip(folder.parts, counts, strict=True):
        if count != counts[0]:
            raise JobError(
                f"{file} has {counted(count, 'line')}, and {folder.parts[0]} has {counts[0]:,}. "
                "Each must have one line for each window. Unpack the download again."
            )
    yield from zip(*map(_filled_lines, folder.parts))


def _parsed(
    files: Sequence[Source], lines: Sequence[tuple[int, str]]
) -> tuple[str, str, np.ndarray]:
    """Returns a window's label, its subject, and its values as float32 `[steps, channels]`."""
    values = np.empty((STEPS, len(files) - 2), np.float32)
    for position, (file, (number, text)) in enumerate(zip(files, lines, strict=True)):
        place, cells = f"{file.file_name}: line {number}", text.split()
        if position < 2:
            if not text.strip().isdecimal():
                raise BadRecord("not a whole number", f"{text.strip()[:40]!r}", place)
        elif len(cells) != STEPS:
            raise BadRecord("wrong number of values", f"{len(cells)} in place of {STEPS}", place)
        else:
            try:
                values[:, position - 2] = np.array(cells, np.float64)
            except ValueError as error:
                raise BadRecord("not a number", str(error), place) from None
    return lines[0][1].strip(), lines[1][1].strip(), values
