"""The options that all three readers share, which say what an example looks like."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from shardmill.format.features import Feature
from shardmill.reading.selection import Selection, require_count
from shardmill.storage import PathLike

_CHANNEL_AXES = ("channel", "band")


@dataclasses.dataclass(eq=False)
class ExampleOptions:
    """A reader's options, checked against the features of the selected splits.

    `shardmill.load` describes the fields from `as_supervised` on.

    Attributes:
        selection: The records and features that the reader was asked for.
        features_given: Whether the caller passed `features=`. If not, `as_supervised` takes the
            analyzed features as the inputs.
        returned: The names of the features that an example has. With `as_supervised`, the label is
            the last.
        features: The features to decode: the returned ones, and those needed to compute them.
    """

    selection: Selection
    features_given: bool = True
    as_supervised: bool = False
    one_hot: bool = False
    num_classes: int | None = None
    channel_axis: bool = False
    max_frames: int | None = None
    temporal_samples: int | None = None
    augment: bool = False

    def __post_init__(self) -> None:
        for name in ("num_classes", "max_frames", "temporal_samples"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        available, label = self.selection.features, self.selection.label
        self.num_classes = self.num_classes or self.selection.num_classes
        self.returned = list(self.selection.wanted)
        if (self.as_supervised or self.one_hot) and not label:
            raise ValueError("as_supervised and one_hot need labels, and this split has none.")
        if self.one_hot and not self.num_classes:
            raise ValueError(
                "one_hot needs the number of classes, which the manifest does not have. "
                "Pass num_classes=."
            )
        if self.as_supervised and label:
            if not self.features_given:
                self.returned = [name for name in available if available[name].analyzed]
            self.returned = [*(name for name in self.returned if name != label.name), label.name]
        timed = with_time_axis(available)
        if self.temporal_samples and not timed:
            raise ValueError("temporal_samples needs a time axis, and no feature has one.")
        if self.augment and not any({"y", "x"} & set(f.axes) for f in available.values()):
            raise ValueError("augment needs the axes y or x, and no feature has them.")
        needed = list(self.returned)
        if self.temporal_samples or self.max_frames:
            needed += [f.length for f in timed.values() if f.length]
        if self.max_frames:
            needed += _counted_features(timed, self.returned)
        if self.temporal_samples:
            # The steps that are drawn must not depend on which features the caller asks for.
            needed += [name for name, f in timed.items() if f.mask]
            needed += [next(iter(timed))]
        self.features = self.selection.with_companions(needed)

    @property
    def is_random(self) -> bool:
        """Whether decoding draws random numbers, to sample steps or to flip images."""
        return bool(self.temporal_samples or self.augment)

    def adds_channel_axis(self, feature: Feature) -> bool:
        return bool(self.channel_axis) and lacks_channel_axis(feature)

    def arrange(self, values: dict[str, Any]) -> Any:
        """Returns `values` as they are, or as `(inputs, label)` with `as_supervised`."""
        if not self.as_supervised:
            return values
        label = values.pop(self.returned[-1])
        inputs = next(iter(values.values())) if len(values) == 1 else values
        return inputs, label


def lacks_channel_axis(feature: Feature) -> bool:
    """Returns whether the option `channel_axis` adds an axis to this feature."""
    has_channels = bool(feature.axes) and feature.axes[-1] in _CHANNEL_AXES
    return bool(feature.analyzed) and not has_channels


def _counted_features(timed: dict[str, Feature], returned: list[str]) -> list[str]:
    """Returns the features that must be decoded only so that `max_frames` cuts their lengths.

    A length feature such as `num_frames` is cut together with a feature whose steps it counts, such
    as `rgb`. If the caller asks for `num_frames` alone, `rgb` is still needed.
    """
    counted = []
    for length in returned:
        names = [name for name, f in timed.items() if f.varies and f.length == length]
        if names and not set(names) & set(returned):
            counted.append(names[0])
    return counted


def with_time_axis(features: dict[str, Feature]) -> dict[str, Feature]:
    """Returns the features whose first axis is `time`."""
    return {name: feature for name, feature in features.items() if feature.axes[:1] == ("time",)}


def with_fixed_steps(feature: Feature, count: int, **changes: Any) -> Feature:
    """Returns `feature` with exactly `count` steps, and a length that counts the real steps."""
    length = feature.length or f"{feature.name}/length"
    return dataclasses.replace(feature, shape=(count, *feature.shape[1:]), length=length, **changes)


_Options = ParamSpec("_Options")
_Reader = TypeVar("_Reader")


class _Opener(Protocol[_Options, _Reader]):
    """The type of a reader that takes either one split or a list of splits."""

    @overload
    def __call__(
        self, path: PathLike, split: str, *args: _Options.args, **options: _Options.kwargs
    ) -> _Reader: ...

    @overload
    def __call__(
        self,
        path: PathLike,
        split: list[str] | tuple[str, ...],
        *args: _Options.args,
        **options: _Options.kwargs,
    ) -> list[_Reader]: ...


def one_or_several(
    open_one: Callable[Concatenate[PathLike, str, _Options], _Reader],
) -> _Opener[_Options, _Reader]:
    """Lets a reader take a list of splits and return a list of results, as TFDS does."""

    @functools.wraps(open_one)
    def opened(path: PathLike, split: Any, **options: Any) -> Any:
        open_split = functools.partial(cast(Any, open_one), path, **options)
        if isinstance(split, list | tuple):
            return [open_split(name) for name in split]
        return open_split(split)

    return cast(_Opener[_Options, _Reader], opened)
