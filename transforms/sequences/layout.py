"""Learns which features the sequences of an input have, and checks each sequence against that."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from schemas.errors import BadRecord, JobError, first_few
from transforms.io.ledger import Ledger, describe_reject
from transforms.io.sources import Source
from transforms.sequences.forms import UNNAMED, Entry, form_of, read_entries

_DTYPES = ("float16", "float32", "float64", "uint8")
# The layout is learned from this many good sequences, among at most this many in all.
_VOTES, _MOST_TRIED = 16, 1000
_CHOOSE = "choose what all sequences have with --features"


@dataclasses.dataclass(frozen=True)
class Layout:
    """What the sequences of an input hold. The manifest keeps it in `schema.details`.

    Attributes:
        sizes: The count of values in a frame of each feature. `num_frames` is that of the first.
        dtypes: The dtype of each feature in the first sequences. Floats may later have another.
        fields: Those of `label`, `labels`, `split` and `group` that the files themselves hold.
        has_indices: Whether the files hold their labels as integers.
    """

    sizes: Mapping[str, int]
    dtypes: Mapping[str, str]
    fields: Sequence[str] = ()
    has_indices: bool = False

    def to_details(self) -> dict[str, object]:
        """Returns the layout as JSON, in a form that keeps the order of the features."""
        features = [[name, size, self.dtypes[name]] for name, size in self.sizes.items()]
        return {"features": features, "fields": list(self.fields), "has_indices": self.has_indices}

    @classmethod
    def from_details(cls, details: Mapping[str, Any]) -> "Layout":
        """Returns the layout that `to_details` has described."""
        sizes = {name: size for name, size, _ in details["features"]}
        dtypes = {name: dtype for name, _, dtype in details["features"]}
        return cls(sizes, dtypes, details["fields"], details["has_indices"])

    def frames_of(self, entry: Entry) -> dict[str, np.ndarray]:
        """Reads a sequence's features as [frames, size], or raises `BadRecord` if they misfit."""
        arrays = _arrays_of(entry, next(iter(self.sizes)) if len(self.sizes) == 1 else "one array")
        _check_has(self.sizes, arrays)
        if unexpected := [name for name in arrays if name not in self.sizes]:
            detail = f"the first sequences have no {unexpected[0]}: {_CHOOSE}"
            raise BadRecord("unexpected feature", detail)
        for name, size in self.sizes.items():
            frames, dtype = arrays[name], self.dtypes[name]
            if frames.shape[1] != size:
                detail = f"a frame of {name} has {frames.shape[1]} values, not {size}"
                raise BadRecord("wrong frame size", detail)
            if (frames.dtype == np.uint8) != (dtype == "uint8"):
                raise BadRecord("wrong type", f"{name} is {frames.dtype}, not {dtype}")
            if dtype != "uint8" and not np.isfinite(frames).all():
                frame, channel = np.argwhere(~np.isfinite(frames))[0]
                detail = f"value {channel} in frame {frame} of {name} is {frames[frame, channel]}"
                raise BadRecord("not finite", detail)
        return {name: arrays[name] for name in self.sizes}


def learn_layout(sources: Iterable[Source], chosen: Sequence[str], unnamed: str) -> Layout:
    """Returns the features that most of the first sequences have, so one odd one does no harm.

    Args:
        chosen: The names given with `--features`. If there are none, all features are kept.
        unnamed: The name for an array that its file does not name.
    """
    ledger, seen = Ledger(), []
    entries = (e for source in sources for e in read_entries(source, chosen or None, ledger))
    for entry in itertools.islice(entries, _MOST_TRIED):
        try:
            arrays = _arrays_of(entry, unnamed)
            _check_has(chosen, arrays)
        except BadRecord as fault:
            ledger.reject(entry.origin, fault)
            continue
        names = chosen or sorted(arrays)
        seen.append(tuple((n, arrays[n].shape[1], arrays[n].dtype.name) for n in names))
        if len(seen) == _VOTES:
            break
    if not seen:
        faults = [describe_reject(reject) for reject in ledger.rejects[:3]]
        raise JobError("\n".join(faults) or "There are no sequences in the input. Check --input.")
    [(features, _)] = collections.Counter(seen).most_common(1)
    return Layout({n: size for n, size, _ in features}, {n: dtype for n, _, dtype in features})


def with_fields(layout: Layout, sources: Iterable[Source]) -> tuple[Layout, list[str]]:
    """Returns the layout with the fields that any file has, and the columns that are not used.

    Every file is asked, because a test split often has no labels.
    """
    files = (source for source in sources if form_of(source) in ("parquet", "tfrecord"))
    firsts = [e for file in files for e in itertools.islice(read_entries(file, (), Ledger()), 1)]
    fields = sorted({name for entry in firsts for name in entry.fields})
    labelled = [entry for entry in firsts if {"label", "labels"} & entry.fields.keys()]
    has_indices = bool(labelled) and all(entry.has_indices for entry in labelled)
    unused = sorted({name for entry in firsts for name in entry.unused})
    return dataclasses.replace(layout, fields=fields, has_indices=has_indices), unused


def _arrays_of(entry: Entry, unnamed: str) -> dict[str, np.ndarray]:
    """Reads a sequence's arrays, and raises `BadRecord` unless all of them are frames."""
    arrays = {unnamed if name == UNNAMED else name: own for name, own in entry.arrays().items()}
    if not arrays:
        raise BadRecord("no frames", "the sequence has no array, or none that --features names")
    remedy = "; --features can leave it out" if len(arrays) > 1 else ""
    for name, frames in arrays.items():
        if frames.ndim and not frames.size:
            raise BadRecord("no frames", f"{name}: empty")
        if frames.ndim != 2:
            detail = f"{name} has the shape {list(frames.shape)}, not [frames, size]{remedy}"
            raise BadRecord("wrong shape", detail)
        if frames.dtype.name not in _DTYPES:
            detail = f"{name} is {frames.dtype}, and not one of {first_few(_DTYPES)}{remedy}"
            raise BadRecord("wrong type", detail)
    return arrays


def _check_has(names: Iterable[str], arrays: Mapping[str, np.ndarray]) -> None:
    if missing := [name for name in names if name not in arrays]:
        detail = f"the sequence has no {missing[0]}. It has {first_few(arrays)}; {_CHOOSE}"
        raise BadRecord("missing feature", detail)
