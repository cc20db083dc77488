"""Reads the list of classes, and converts the class ids of the input to labels.

A class id is the number that the input uses for a class, such as a crop code. A label is the
position of that class in the list of classes, and is what a record stores.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schemas.errors import BadRecord, first_few
from schemas.sentinel2 import NO_LABEL
from schemas.warnings import DataWarning
from transforms.io import listing
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.io.tables import Table
from transforms.sentinel2 import tables
from transforms.sentinel2.options import Options

MAX_LABEL = 32767  # Labels are stored as int16.

# Decoding keeps counts in the ledger under these names, and `warnings` reads them afterwards.
_LABELLED = "labelled pixels by location"
_UNLISTED = "unlisted ids"
_MAX_UNLISTED = 1000  # A ledger counts no more than this many different ids.
_FRACTION_ADVICE = (
    "A class id is a whole number, so the labels were probably resampled with interpolation. "
    "Resample the original by nearest neighbour."
)


def class_file(job: Options, side_files: list[Source]) -> Source | None:
    """Returns the file that `--classes` names, if any, and appends that file to `side_files`."""
    if not job.classes:
        return None
    source = listing.single_file(job.classes, "--classes")
    side_files.append(source)
    return source


def declared_classes(source: Source | None, encoding: str | None) -> dict[str, Any]:
    """Reads a file of classes, and returns the arguments `classes` and `class_ids` of a schema.

    Without a file, the result is empty.
    """
    classes = tables.read_classes(Table(source, encoding)) if source else {}
    return {"classes": list(classes.values()), "class_ids": list(classes)} if classes else {}


def encoding_warnings(job: Options, side_files: Sequence[Source]) -> Iterator[DataWarning]:
    """Yields a warning if the list of classes, which is among `side_files`, is not Unicode."""
    if job.classes:
        lists = [listing.single_file(job.classes, "--classes")]
    else:
        lists = [source for source in side_files if source.name == "classes.txt"]
    for source in lists:
        yield from Table(source, job.encoding).warnings


def count_labelled_pixels(location: str, ids: np.ndarray, ledger: Ledger) -> None:
    """Adds the number of pixels that have a class id, and so are not NaN, to a location's count."""
    ledger.observe(_LABELLED, location, int(np.count_nonzero(~np.isnan(ids))))


def warnings(seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
    """Yields warnings about locations without labels, and about ids that are not in the list.

    Args:
        seen: The counts that decoding has kept in the ledger.
    """
    labelled_pixels = seen.get(_LABELLED, Counter())
    unlabelled = sorted(location for location, count in labelled_pixels.items() if not count)
    if unlabelled:
        message = (
            f"no label lies on {first_few(unlabelled)}, so every pixel there is labelled -1. "
            "Check that the labels cover that area and have the right reference system."
        )
        yield DataWarning("unlabelled", message, len(unlabelled))
    if unlisted := seen.get(_UNLISTED):
        commonest_first = sorted(unlisted.items(), key=lambda item: (-item[1], item[0]))
        names = [f"{name} ({count:,} px)" for name, count in commonest_first]
        if all(float(name).is_integer() for name in unlisted):
            yield unlisted_warning(names)
        else:
            yield unlisted_warning(names, f"Some of them are fractions. {_FRACTION_ADVICE}")


def unlisted_warning(classes: Sequence[str], remedy: str = "Add them to --classes.") -> DataWarning:
    """Returns the warning for classes that the input has and the list of classes does not."""
    message = f"the list of classes lacks {first_few(classes)}, which became -1. {remedy}"
    return DataWarning("unlisted_labels", message, len(classes))


def labels_from_ids(
    ids: np.ndarray,
    class_ids: Sequence[int] | None,
    ledger: Ledger,
    file_with: Callable[[float], str] | None = None,
) -> np.ndarray:
    """Returns the int16 label of each pixel, in an array of the same shape as `ids`.

    With `class_ids=[8, 5]`, the ids `[5, 8, 77, NaN]` give the labels `[1, 0, -1, -1]`.

    Args:
        ids: The class id of each pixel, or NaN where a pixel has no class.
        class_ids: The ids in the list of classes. If there is no list, each id is its own label.
        ledger: Receives the number of pixels of each id that is not in the list.
        file_with: Finds the file from which an id came, so that an error can name the file.

    Raises:
        BadRecord: There is no list, and an id is not a whole number from -1 to 32,767.
    """
    if class_ids is None:
        has_id = ~np.isnan(ids)
        wrong = has_id & ((ids < NO_LABEL) | (ids > MAX_LABEL) | (ids != np.floor(ids)))
        if wrong.any():
            value = float(ids[wrong][0])
            where = f" in {file_with(value)}" if file_with else ""
            remedy = (
                f"Labels go from 0 to {MAX_LABEL:,}, so list the class ids with --classes."
                if value.is_integer()
                else _FRACTION_ADVICE
            )
            detail = f"{value:.15g}{where} cannot be a label. {remedy}"
            raise BadRecord("label out of range", detail)
        return np.where(has_id, ids, NO_LABEL).astype(np.int16)

    order = np.argsort(class_ids)
    sorted_ids = np.asarray(class_ids)[order]
    positions = np.minimum(np.searchsorted(sorted_ids, ids), len(sorted_ids) - 1)
    is_listed = sorted_ids[positions] == ids
    unlisted = ids[~is_listed & (ids > NO_LABEL)]
    if unlisted.size:
        for value, count in zip(*np.unique(unlisted, return_counts=True)):
            if len(ledger.seen.get(_UNLISTED, ())) < _MAX_UNLISTED:
                ledger.observe(_UNLISTED, f"{value:.15g}", int(count))
    return np.where(is_listed, order[positions], NO_LABEL).astype(np.int16)
