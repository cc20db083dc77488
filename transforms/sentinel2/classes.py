"""The list of classes, and class ids as labels."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schemas.errors import BadRecord, first_few
from schemas.sentinel2 import NO_LABEL
from schemas.warnings import DataWarning
from transforms.io import listing
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2 import tables
from transforms.sentinel2.options import Options

_LABELLED, _UNLISTED = "labelled pixels by location", "unlisted ids"
_MAX_UNLISTED = 1000


def class_file(job: Options, side_files: list[Source]) -> Source | None:
    if job.classes:
        side_files.append(listing.single_file(job.classes, "--classes"))
    return side_files[-1] if job.classes else None


def declared_classes(source: Source | None) -> dict[str, Any]:
    classes = tables.read_classes(source) if source else {}
    return {"classes": list(classes.values()), "class_ids": list(classes)} if classes else {}


def count_labelled_pixels(location: str, ids: np.ndarray, ledger: Ledger) -> None:
    ledger.observe(_LABELLED, location, int(np.count_nonzero(ids == ids)))


def warnings(seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
    if bare := sorted(name for name, count in seen.get(_LABELLED, Counter()).items() if not count):
        message = (
            f"no label lies on {first_few(bare)}, so every pixel there is -1. Check the labels' place "
            "and reference system."
        )
        yield DataWarning("unlabelled", message, len(bare))
    if unlisted := seen.get(_UNLISTED):
        ids = (
            f"{name} ({count:,} px)"
            for name, count in sorted(unlisted.items(), key=lambda i: (-i[1], i[0]))
        )
        message = (
            f"the list of classes lacks {first_few(ids)}, which became -1. Add them to --classes."
        )
        yield DataWarning("unlisted_labels", message, len(unlisted))


def labels_from_ids(ids: np.ndarray, class_ids: Sequence[int] | None, ledger: Ledger) -> np.ndarray:
    """Each id's row in the class list, or -1. With no list an id is its own label. NaN is no id."""
    known = ids == ids
    if class_ids is None:
        wrong = known & ((ids < NO_LABEL) | (ids > 32767) | (ids != np.floor(ids)))
        if wrong.any():
            detail = f"{ids[wrong][0]:g} cannot be a label; list the class ids with --classes"
            raise BadRecord("label out of range", detail)
        return np.where(known, ids, NO_LABEL).astype(np.int16)
    order = np.argsort(class_ids)
    ordered = np.asarray(class_ids)[order]
    at = np.minimum(np.searchsorted(ordered, ids), len(ordered) - 1)
    unlisted = ids[(ordered[at] != ids) & (ids > NO_LABEL)]
    for value, count in zip(*np.unique(unlisted, return_counts=True)) if unlisted.size else ():
        if len(ledger.seen.get(_UNLISTED, ())) < _MAX_UNLISTED:
            ledger.observe(_UNLISTED, f"{value:.15g}", int(count))
    return np.where(ordered[at] == ids, order[at], NO_LABEL).astype(np.int16)
