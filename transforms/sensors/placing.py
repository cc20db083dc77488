"""Names the series of each log, and gives each series its split.

Windows overlap, so nothing here ever places a single window. A whole group moves at once, and where
there are no groups, a whole series does.
"""

import dataclasses
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from schemas import folds, name_patterns, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, first_few
from schemas.folds import Card, Deal
from schemas.sensors import COMPRESSED_ENDING, LOG_ENDINGS, Sensor, Series
from shardmill.format.split_patterns import is_training
from transforms.io import source_splits
from transforms.io.sources import Source

_FEW_NAMES = 30  # With fewer groups or series than this, a notice says where each went.
_ENDING = re.compile(rf"({'|'.join(map(re.escape, LOG_ENDINGS))})(\.gz|\.bz2|\.xz)?$", re.I)


def series_of_file(source: Source, pattern: str | None, paired_by: Sensor | None) -> Series:
    """Returns what a log's path says about its series. Columns may replace the group and the name.

    Unless `--name-pattern` names the series, each log is a series, named by its path in the input.

    Args:
        pattern: The value of `--name-pattern`.
        paired_by: A sensor of this log, if other sensors have files of their own. The name then
            leaves out what `--sensor` spells out, so that `ann_acc.csv` and `ann_gyro.csv` both
            belong to the series `ann`.

    Raises:
        JobError: The path does not fit the pattern.
    """
    try:
        fields = name_patterns.fields_of(pattern, source.path) if pattern else {}
        by_folders = source_splits.folder_split(
            source, Schema({}, classes=[fields.get("label", "")])
        )
        split = splits.as_given(fields.pop("split", by_folders))
    except (BadRecord, ValueError) as fault:
        raise JobError(
            f"{source}: {fault}. Change --name-pattern, or leave the file out with the FILES of "
            "--sensor."
        ) from None
    group = fields.pop("group", "")
    name = fields.pop("series", None) or _name_from_path(source, paired_by)
    return Series(group, name, tuple(fields.items()), split)


def _name_from_path(source: Source, paired_by: Sensor | None) -> str:
    *folders, file_name = source.name.split("/")
    if source.root_is_one_of_several:
        folders.insert(0, source.root)
    if paired_by is None or paired_by.files is None:
        return "/".join([*folders, posixpath.splitext(COMPRESSED_ENDING.sub("", file_name))[0]])
    above = folders[: max(len(folders) - paired_by.files.count("/"), 0)]
    varying = (
        _ENDING.sub("", text).strip("_-. ") for text in paired_by.wildcard_texts(source.path) or ()
    )
    return "/".join(filter(None, [*above, *varying])) or source.root


class Place(NamedTuple):
    """Where the windows of a series go.

    Attributes:
        fold: The fold that tests them, or None if they are in no fold.
    """

    split: str
    fold: int | None


@dataclasses.dataclass(frozen=True)
class SeriesPlacer:
    """The options that place series, with the values of the flags of the same names.

    Attributes:
        earlier_deal: The deal of the data set that the run appends to, if it has one.
    """

    holdout: Sequence[str]
    assign: Sequence[str]
    folds: int | str | None
    stratify: bool
    earlier_deal: Deal | None = None

    def placed(
        self, labels: Mapping[Series, Counter[str]], earlier: Sequence[Mapping[str, Any]]
    ) -> tuple[dict[Series, Place], Deal | None]:
        """Returns the place of each series, and the deal if there are folds.

        Args:
            labels: For each series that may give windows, how many of its rows have each label.
            earlier: The manifest's descriptions of the series that are already in the data set.
        """
        assigned = splits.parse_assignments(self.assign)
        dealt, deal = {}, None
        if self.stratify and earlier:
            dealt = {old["series"]: old["split"] for old in earlier if "split" in old}
        elif self.stratify:
            dealt, deal = self._stratified(labels, assigned)

        split_of = {}
        for series in labels:
            name = series.moves_with
            if name in dealt and name not in assigned and is_training(series.split):
                split_of[series] = dealt[name] or series.split
            else:
                split_of[series] = splits.of_group(series.split, name, assigned, self.holdout)
        if not self.folds:
            return {series: Place(split, None) for series, split in split_of.items()}, None

        training = {series.moves_with for series, split in split_of.items() if is_training(split)}
        deal = deal or folds.deal_groups(training, self.folds, self.earlier_deal)
        return {
            series: Place(
                split, deal.fold_of_group[series.moves_with] if is_training(split) else None
            )
            for series, split in split_of.items()
        }, deal

    def notices(self, places: Mapping[Series, Place], deal: Deal | None) -> Iterator[str]:
        """Yields remarks that say where the groups went, or the series if there are no groups."""
        noun = "groups" if any(series.group for series in places) else "series"
        names = {series.moves_with for series in places}
        if absent := sorted(splits.parse_assignments(self.assign).keys() - names):
            yield (
                f"--assign: {first_few(absent)} is not among the {noun} that give windows. They "
                f"are: {first_few(folds.in_natural_order(names))}"
            )
        if (self.holdout or self.assign) and 0 < len(names) < _FEW_NAMES:
            by_split: dict[str, set[str]] = {}
            for series, place in places.items():
                by_split.setdefault(place.split, set()).add(series.moves_with)
            lists = (
                f"{split}: {', '.join(folds.in_natural_order(by_split[split]))}"
                for split in sorted(by_split)
            )
            yield f"the {noun} went to {'; '.join(lists)}"
        if deal:
            tested = enumerate(deal.groups_by_fold())
            lists = (f"fold{k}: {first_few(own, limit=8)}" for k, own in tested)
            yield f"each fold tests these {noun}, and trains on the others. {'; '.join(lists)}"

    def _stratified(
        self, labels: Mapping[Series, Counter[str]], assigned: Mapping[str, str]
    ) -> tuple[dict[str, str], Deal | None]:
        """Deals the training series class by class. A series counts as its most frequent class.

        Returns:
            The held-out split of each name, which is empty if it stays, and the deal of the folds.
        """
        counts: dict[str, Counter[str]] = {}
        for series in sorted(labels):
            if is_training(assigned.get(series.name, series.split)):
                counts.setdefault(series.name, Counter()).update(labels[series])
        cards = {
            name: Card(name, name, (max(sorted(own), key=own.__getitem__),))
            for name, own in counts.items()
        }
        free = [card for name, card in cards.items() if name not in assigned]
        held_out = folds.deal_records(free, 0, splits.parse_holdout(self.holdout)).split_of_record
        if not isinstance(self.folds, int):
            return dict(held_out), None
        kept = [card for name, card in cards.items() if not held_out.get(name)]
        return dict(held_out), Deal(
            self.folds, folds.deal_records(kept, self.folds, {}).fold_of_record
        )
