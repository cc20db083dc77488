"""The list of classes, and class ids as labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from schemas.errors import BadRecord
from schemas.sentinel2 import NO_LABEL
from transforms.io import listing
from transforms.io.sources import Source
from transforms.sentinel2 import tables
from transforms.sentinel2.options import Options


def class_file(job: Options, side_files: list[Source]) -> Source | None:
    if job.classes:
        side_files.append(listing.single_file(job.classes, "--classes"))
    return side_files[-1] if job.classes else None


def declared_classes(source: Source | None) -> dict[str, Any]:
    classes = tables.read_classes(source) if source else {}
    return {"classes": list(classes.values()), "class_ids": list(classes)} if classes else {}


def label_rows(ids: np.ndarray, class_ids: Sequence[int] | None) -> np.ndarray:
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
    return np.where(ordered[at] == ids, order[at], NO_LABEL).astype(np.int16)
