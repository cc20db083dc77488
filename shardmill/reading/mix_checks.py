"""Checks that the readers given to `mix` return examples that one model can take."""

import warnings
from collections.abc import Sequence
from typing import Any

from shardmill.reading.options import ExampleOptions

# These options change the form of an example, so all readers must agree on them.
_FORM_OPTIONS = ("as_supervised", "one_hot", "channel_axis")


def check_alike(readers: Sequence[ExampleOptions]) -> None:
    """Raises `ValueError` if the readers' features or classes differ, and warns if scaling does.

    What counts is what the readers return. So data sets may store a feature in different encodings,
    and may differ in the features and classes that `features=` and `classes=` leave out.
    """
    first = readers[0]
    for number, other in enumerate(readers[1:], 1):
        pair = (
            f"Reader 0 ({first.selection.manifest.folder}) and "
            f"reader {number} ({other.selection.manifest.folder})"
        )
        for difference_of in (_form_difference, _feature_difference, _class_difference):
            if difference := difference_of(first, other):
                raise ValueError(f"{pair} cannot be mixed. {difference}")
        if unlike := [n for n in first.returned if _scaling(first, n) != _scaling(other, n)]:
            warnings.warn(
                f"{pair} differ in the scaling of {', '.join(unlike)}, so the same raw value "
                "reaches the model as different numbers. To scale alike, write one data set with "
                "--transform-from and the other's folder.",
                stacklevel=3,
            )


def _form_difference(first: ExampleOptions, other: ExampleOptions) -> str | None:
    for name in _FORM_OPTIONS:
        if bool(getattr(first, name)) != bool(getattr(other, name)):
            return f"Only one of them has {name}=True. Pass it to both readers, or to neither."
    return None


def _feature_difference(first: ExampleOptions, other: ExampleOptions) -> str | None:
    if unshared := sorted({*first.returned} ^ {*other.returned}):
        return (
            f"Only one of them has the features {', '.join(unshared)}. Pass features= to both "
            "readers, with the features that they share."
        )
    for name in first.returned:
        ours, theirs = _as_returned(first, name), _as_returned(other, name)
        for key in ours:
            if ours[key] != theirs[key]:
                return (
                    f"The feature {name!r} has {key}={ours[key]!r} in the first, and "
                    f"{key}={theirs[key]!r} in the second."
                )
    return None


def _as_returned(options: ExampleOptions, name: str) -> dict[str, Any]:
    """Describes a feature as the reader returns it, after the time axis is cut or sampled."""
    feature = options.features[name]
    shape = list(feature.shape)
    if feature.axes[:1] == ("time",):
        whole_length = options.max_frames if feature.varies else shape[0]
        shape[0] = options.temporal_samples or options.temporal_crop or whole_length
    return {
        "dtype": feature.dtype,
        "shape": shape,
        "axes": feature.axes,
        "channels": feature.channels,
        "label": feature.label,
        "channel_axis": options.adds_channel_axis(feature),
    }


def _class_difference(first: ExampleOptions, other: ExampleOptions) -> str | None:
    label = first.selection.label
    if not label or label.name not in first.returned:
        return None
    remedy = "Pass classes= to both readers, with the classes that they share in the same order."
    ours, theirs = _classes(first), _classes(other)
    if len(ours) != len(theirs):
        return f"The first has {len(ours)} classes, and the second has {len(theirs)}. {remedy}"
    for number, (our_class, their_class) in enumerate(zip(ours, theirs)):
        if our_class != their_class:
            return (
                f"The label {number} means the class {our_class!r} in the first, and "
                f"{their_class!r} in the second. {remedy}"
            )
    if first.one_hot and first.num_classes != other.num_classes:
        return f"They have num_classes={first.num_classes} and num_classes={other.num_classes}."
    return None


def _classes(options: ExampleOptions) -> list[Any]:
    """Returns what each label stands for: a name, or else the source's id, or else its number."""
    content, table = options.selection.manifest.json, options.selection.classes
    stored = (
        content.get("classes") or content.get("class_ids") or range(content.get("num_classes") or 0)
    )
    if table is None:
        return list(stored)
    kept = {number: stored[label] for label, number in enumerate(table.tolist()) if number >= 0}
    return [kept[number] for number in sorted(kept)]


def _scaling(options: ExampleOptions, name: str) -> list[Any]:
    """Returns a feature's normalization, and the inputs from which a `preprocessing_fn` made it."""
    transform = options.selection.manifest["transform"]
    applied = transform.get("normalization", {}).get(name, {})
    inputs = (transform.get("outputs") or {}).get(name, {}).get("needs")
    return [applied.get("scale", 1.0), applied.get("offset", 0.0), applied.get("clip"), inputs]
