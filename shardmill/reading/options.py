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
        timelines: The names of the decoded features that have a time axis, in groups that always
            get the same steps.
    """

    selection: Selection
    features_given: bool = True
    as_supervised: bool = False
    one_hot: bool = False
    num_classes: int | None = None
    channel_axis: bool = False
    max_frames: int | None = None
    temporal_samples: int | None = None
    temporal_crop: int | None = None
    augment: bool = False

    def __post_init__(self) -> None:
        for name in ("num_classes", "max_frames", "temporal_samples", "temporal_crop"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.temporal_samples and self.temporal_crop:
            raise ValueError(
                "temporal_samples and temporal_crop both choose the steps of the time axis. Pass "
                "temporal_samples for scattered steps, or temporal_crop for consecutive steps."
            )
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
        for name in ("temporal_samples", "temporal_crop"):
            if getattr(self, name) and not timed:
                raise ValueError(f"{name} needs a time axis, and no feature has one.")
        if self.augment and not any({"y", "x"} & set(f.axes) for f in available.values()):
            raise ValueError("augment needs the axes y or x, and no feature has them.")
        self.features = self.selection.with_companions(self._needed(timed))
        decoded = ([name for name in names if name in self.features] for names in _timelines(timed))
        self.timelines = [names for names in decoded if names]

    def _needed(self, timed: dict[str, Feature]) -> list[str]:
        """Returns the names of the returned features, and of those that decide their steps."""
        needed = list(self.returned)
        chooses_steps = self.temporal_samples or self.temporal_crop
        if chooses_steps or self.max_frames:
            needed += [f.length for f in timed.values() if f.length]
            cut = {name: f for name, f in timed.items() if chooses_steps or f.varies}
            needed += _counted_features(cut, self.returned)
        # The steps that are chosen must not depend on which features the caller asks for.
        if chooses_steps:
            needed += [name for name, f in timed.items() if f.mask]
        if self.temporal_samples:
            needed += [next(iter(timed))]
        if self.temporal_crop:
            for names in _timelines(timed):
                if set(names) & set(needed):
                    needed += marking_padding(timed, names)[:1]
        return needed

    @property
    def is_random(self) -> bool:
        """Whether decoding draws random numbers, to choose steps or to flip images."""
        return bool(self.temporal_samples or self.temporal_crop or self.augment)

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
    """Returns the features that must be decoded only so that their lengths are updated.

    A length feature such as `num_frames` is cut together with a feature whose steps it counts, such
    as `rgb`. If the caller asks for `num_frames` alone, `rgb` is still needed.
    """
    counted = []
    for length in returned:
        names = [name for name, f in timed.items() if f.length == length]
        if names and not set(names) & set(returned):
            counted.append(names[0])
    return counted


def with_time_axis(features: dict[str, Feature]) -> dict[str, Feature]:
    """Returns the features whose first axis is `time`."""
    return {name: feature for name, feature in features.items() if feature.axes[:1] == ("time",)}


def _timelines(timed: dict[str, Feature]) -> list[list[str]]:
    """Returns the names of the features, in groups that have the same steps in every record.

    Features of a fixed size belong together if they have the same number of steps and the same
    length feature. A feature that names no length feature joins the first group of its size. Each
    feature whose length varies is alone, because only a record can tell how many steps it has.
    """
    groups: dict[object, list[str]] = {}
    for name, feature in timed.items():
        steps = feature.shape[0]
        lengths = (f.length for f in timed.values() if f.length and f.shape[0] == steps)
        key = name if feature.varies else (steps, feature.length or next(lengths, None))
        groups.setdefault(key, []).append(name)
    return list(groups.values())


def marking_padding(features: dict[str, Feature], timeline: list[str]) -> list[str]:
    """Returns the names in `timeline` that have a mask or a length, or all names if none has."""
    return [name for name in timeline if features[name].mask or features[name].length] or timeline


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
