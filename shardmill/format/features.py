"""Describes a feature. A job declares it, the manifest records it, and the readers decode by it."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

# The dtypes that each encoding can hold.
_DTYPES = {
    "list": ("float32", "int64", "string"),
    "raw": ("float32", "float64", "int64"),
    "tensor": ("float32",),
    "float16": ("float32",),
}


@dataclasses.dataclass(frozen=True)
class Feature:
    """The name, type, shape and encoding of one feature of a record.

    Args:
        name: The feature's key in a record.
        dtype: The dtype that the readers return: `float32`, `int64` or `string`. The raw encoding
            also allows `float64`, but not `string`.
        shape: The shape in one record. The first size may be None, for a length that varies.
        axes: A name for each axis. The readers sample along `time` and flip along `y` and `x`. They
            treat a last axis named `channel` or `band` as a channel axis.
        encoding: How the values are stored. `list` is a flat list of floats, integers or byte
            strings. `raw` is the little-endian bytes of `stored_dtype`. `tensor` is what
            `tf.io.serialize_tensor` writes. A manifest may also say `float16`, which `--dtype
            float16` gives: the little-endian bytes of values that are already scaled.
        stored_dtype: The NumPy dtype of the raw encoding's bytes, such as `uint8`.
        scale, offset: A value is `stored * scale + offset`. Each is one number, or a number for
            each channel. In a job's declaration they dequantize the values. In the manifest they
            are the scaling that is left for the readers to apply, which includes normalization.
        analyzed: Whether the feature gets statistics and is normalized. By default this is true of
            every stored float32 feature.
        label: Whether the feature holds class indices.
        length: The name of an int64 feature that counts the real steps along the first axis. The
            real steps come first, and the rest is padding.
        mask: The name of a feature that has 1 for each real step and 0 for padding. Use a mask
            where padding can lie between real steps.
        stored: Whether the feature is written to the shards. It is False for a feature that only
            the transform needs, such as a mask.
        nodata: A stored value that marks a missing value.
        shift: The name of a feature with an integer for each step, or one for the whole record. The
            integer is added to the stored values before they are scaled.
        channels: The names of the entries along the last axis.
        clip_low, clip_high: Only a manifest has these. The readers clip the scaled values to this
            range.

    Example:
        Feature("acc", shape=(128, 3), axes=("time", "channel"), length="length")
        Feature("length", "int64")
        Feature("steps", shape=(None, 16))
        Feature("label", "int64", label=True)
    """

    name: str
    dtype: str = "float32"
    shape: tuple[int | None, ...] = ()
    axes: tuple[str, ...] = ()
    _: dataclasses.KW_ONLY
    encoding: str = "list"
    stored_dtype: str | None = None
    scale: float | tuple[float, ...] = 1.0
    offset: float | tuple[float, ...] = 0.0
    analyzed: bool | None = None
    label: bool = False
    length: str | None = None
    mask: str | None = None
    stored: bool = True
    nodata: int | None = None
    shift: str | None = None
    channels: tuple[str, ...] | None = None
    clip_low: float | tuple[float, ...] | None = None
    clip_high: float | tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for field in ("shape", "axes", "scale", "offset", "channels", "clip_low", "clip_high"):
            if isinstance(getattr(self, field), list):
                object.__setattr__(self, field, tuple(getattr(self, field)))
        if self.analyzed is None:
            object.__setattr__(self, "analyzed", self.dtype == "float32" and self.stored)
        if not self.axes:
            object.__setattr__(self, "axes", tuple(f"axis{i}" for i in range(len(self.shape))))
        if fault := self._fault():
            raise ValueError(f"feature {self.name!r}: {fault}")

    def _fault(self) -> str | None:
        """Returns why the fields contradict each other, or None if they do not."""
        if self.encoding not in _DTYPES:
            return f"the encoding must be one of {', '.join(_DTYPES)}"
        if self.dtype not in _DTYPES[self.encoding]:
            return (
                f"the {self.encoding} encoding needs one of the dtypes "
                f"{', '.join(_DTYPES[self.encoding])}, not {self.dtype}"
            )
        if (self.encoding == "raw") != (self.stored_dtype is not None):
            return "the raw encoding needs a stored_dtype, and no other encoding takes one"
        if len(self.axes) != len(self.shape):
            return f"{len(self.axes)} axes are named for the shape {list(self.shape)}"
        if None in self.shape[1:] or (self.varies and self.encoding == "tensor"):
            return (
                "only the first size may be None, and the tensor encoding does not allow even that"
            )
        if self.varies and self.encoding == "list" and self.shape[1:] and self.dtype != "float32":
            return (
                "a list whose length varies can have only one axis, unless it is of float32. Use "
                "the raw encoding for more"
            )
        if self.analyzed and self.dtype != "float32":
            return "only float32 features can be analyzed"
        if self.label and self.dtype != "int64":
            return "a label must have the dtype int64"
        if self.is_affine and not self.analyzed and self.encoding != "raw":
            return "scale and offset need a feature that is analyzed or raw"
        return None

    @functools.cached_property
    def varies(self) -> bool:
        """Whether the first size differs from record to record."""
        return self.shape[:1] == (None,)

    @functools.cached_property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape without the size that varies."""
        return tuple(size for size in self.shape if size is not None)

    @functools.cached_property
    def fixed_size(self) -> int:
        """The number of values in a record, or in one step if the length varies."""
        return math.prod(self.fixed_shape)

    @property
    def num_channels(self) -> int:
        """The size of the last axis, or 1 if the feature has no axis of a fixed size."""
        return self.fixed_shape[-1] if self.fixed_shape else 1

    @property
    def is_affine(self) -> bool:
        """Whether `scale` or `offset` differs from its default."""
        return (self.scale, self.offset) != (1.0, 0.0)

    @property
    def staged_dtype(self) -> str:
        """The dtype in which a job hands the values over: `stored_dtype`, or else `dtype`."""
        return self.stored_dtype or self.dtype

    @property
    def companions(self) -> tuple[str, ...]:
        """The names of the mask, length or shift features needed to compute this one's values."""
        padding = None if self.varies else self.mask or self.length
        return tuple(name for name in (padding, self.shift) if name)

    def to_json(self) -> dict[str, Any]:
        """Returns the feature's entry in the manifest, which omits most fields at their default."""
        always = {"dtype", "shape", "axes", "encoding", "analyzed", "length"}
        if self.encoding == "raw":
            always |= {"scale", "offset"}
        entry = {}
        for field in dataclasses.fields(self)[1:]:
            value = getattr(self, field.name)
            if field.name in always or value != field.default:
                entry[field.name] = list(value) if isinstance(value, tuple) else value
        return entry


def label_among(features: Mapping[str, Feature]) -> Feature | None:
    """Returns the feature that is the label, or None. A split has at most one label."""
    return next((feature for feature in features.values() if feature.label), None)


def features_from_json(entries: Mapping[str, Mapping[str, Any]]) -> dict[str, Feature]:
    """Returns the features that a manifest lists. Keys that `Feature` lacks are ignored."""
    known = {field.name for field in dataclasses.fields(Feature)}
    return {
        name: Feature(name, **{key: value for key, value in entry.items() if key in known})
        for name, entry in entries.items()
    }


def features_to_json(features: Mapping[str, Feature]) -> dict[str, dict[str, Any]]:
    return {name: feature.to_json() for name, feature in features.items()}
