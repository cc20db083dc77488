"""What a feature of a data set is: declared by a job, kept in the manifest, used by the reader."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

_DTYPES = {
    "list": ("float32", "int64", "string"),
    "raw": ("float32", "float64", "int64"),
    "tensor": ("float32",),
    "float16": ("float32",),
}


@dataclasses.dataclass(frozen=True)
class Feature:
    """One feature of a record.

    Attributes:
        dtype: What the reader returns: `float32`, `int64`, `string`, or (raw only) `float64`.
        shape: Of one record. The first size may be None, for a length that varies.
        axes: A name for each size. The reader samples along `time`, flips along `y` and `x`,
            and takes a last axis `channel` or `band` for a channel axis.
        encoding: `list` (a flat float, int64 or bytes list), `raw` (little-endian bytes of
            `stored_dtype`) or `tensor` (as `tf.io.serialize_tensor` writes it). In the manifest
            also `float16`: the little-endian bytes of finished values, from `--dtype float16`.
        scale, offset: A value is `stored * scale + offset`: one number, or one for each channel.
            In a job's declaration they dequantize. In the manifest they are what is left for the
            reader to apply, normalization included.
        analyzed: Whether it has statistics and is normalized. By default, every float32 is.
        label: Whether it holds class indices.
        length: The int64 feature that counts the real steps along the first axis. They come first.
        mask: A feature with 1 for each real step and 0 for padding, where padding can lie anywhere.
        stored: False for a feature that only serves the transform, as a mask does.
        nodata: A stored value that stands for no value.
        shift: A feature with an integer for each step, or for the record, to add to stored values.
        channels: Names along the last axis.
        clip_low, clip_high: In the manifest: the reader holds the scaled values between these.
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
        if self.encoding not in _DTYPES:
            return f"the encoding must be one of {', '.join(_DTYPES)}"
        if self.dtype not in _DTYPES[self.encoding]:
            return f"a {self.encoding} has one of the dtypes {', '.join(_DTYPES[self.encoding])}"
        if (self.encoding == "raw") != (self.stored_dtype is not None):
            return "stored_dtype goes with the raw encoding, which needs it"
        if len(self.axes) != len(self.shape):
            return f"{len(self.axes)} axes are named for the shape {list(self.shape)}"
        if None in self.shape[1:] or (self.varies and self.encoding == "tensor"):
            return "only the first size of a list or of raw bytes may be None"
        if self.varies and self.encoding == "list" and len(self.shape) > 1:
            return "a list whose length varies has one axis; use the raw encoding for more"
        if self.analyzed and self.dtype != "float32":
            return "only float32 features are analyzed"
        if self.label and self.dtype != "int64":
            return "a label is int64"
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
        return math.prod(self.fixed_shape)

    @property
    def num_channels(self) -> int:
        return self.fixed_shape[-1] if self.fixed_shape else 1

    @property
    def is_affine(self) -> bool:
        return (self.scale, self.offset) != (1.0, 0.0)

    @property
    def staged_dtype(self) -> str:
        """The dtype in which a job hands the values over."""
        return self.stored_dtype or self.dtype

    @property
    def companions(self) -> tuple[str, ...]:
        """The features that its values cannot be computed without."""
        padding = None if self.varies else self.mask or self.length
        return tuple(name for name in (padding, self.shift) if name)

    def to_json(self) -> dict[str, Any]:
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
    """A split has at most one."""
    return next((feature for feature in features.values() if feature.label), None)


def features_from_json(entries: Mapping[str, Mapping[str, Any]]) -> dict[str, Feature]:
    known = {field.name for field in dataclasses.fields(Feature)}
    return {
        name: Feature(name, **{key: value for key, value in entry.items() if key in known})
        for name, entry in entries.items()
    }


def features_to_json(features: Mapping[str, Feature]) -> dict[str, dict[str, Any]]:
    return {name: feature.to_json() for name, feature in features.items()}
