"""Cross-validation from one copy: which fold tests a record, and where such records are stored.

A record belongs to the test split of one fold and to the training splits of the others. Records
that the same splits list form a *part*, which is stored once. `--folds` and MTLCC's `--fold all`
both name their parts here, and `Schema.parts` then lists the splits of each part.

To *deal* groups or records is to give them to the folds in turn, as one deals playing cards, so
that the folds come out even. A `Card` stands for one record, and a `Deal` holds the result.
"""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from schemas import splits
from schemas.errors import UsageError, counted

MAX_FOLDS = 100
_LONGEST_NAME = 100  # A part's name goes into a path, and file systems allow 255 bytes.


def part_name(listed_in: Sequence[str]) -> str:
    """Returns the folder for the records that exactly these splits list.

    `["fold0/train", "fold1/test", "fold2/train"]` gives `folds/train-0-2_test-1`. The name contains
    `train` exactly if some fold trains on the part, and the search for leaks relies on that.
    """
    folds: dict[str, list[str]] = {"train": [], "test": []}
    for split in listed_in:
        fold, _, side = split.partition("/")
        folds[side].append(fold.removeprefix("fold"))
    name = "_".join("-".join([side, *own]) for side, own in folds.items() if own)
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}_{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return f"folds/{name}"


def parts_for(num_folds: int) -> dict[str, list[str]]:
    """Returns the splits of each part. Fold 0 tests the first part, and so on."""
    parts = {}
    for tested_by in range(num_folds):
        listed_in = [f"fold{k}/{'test' if k == tested_by else 'train'}" for k in range(num_folds)]
        parts[part_name(listed_in)] = listed_in
    return parts


def parse_folds(value: Any) -> int | str:
    """Returns the value of `--folds`, which is a number of folds or the word `groups`."""
    text = str(value).strip().lower()
    if text == "groups":
        return text
    if not text.isdecimal() or not 2 <= int(text) <= MAX_FOLDS:
        raise ValueError(f"{value!r} is neither a number from 2 to {MAX_FOLDS} nor the word groups")
    return int(text)


class Card(NamedTuple):
    """An input record that is to be dealt.

    Attributes:
        name: Identifies the record within this run.
        key: Its hash gives the record's turn. It stays the same when the input is moved or packed.
        labels: The record's classes. They are empty unless the deal is to be stratified.
    """

    name: str
    key: str
    labels: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Deal:
    """The folds and held-out splits that planning has dealt. What it has not dealt goes by a hash.

    Attributes:
        num_folds: The number of folds, which is 0 without `--folds`.
        fold_of_group: The fold that tests each group.
        fold_of_record: The fold that tests each record, by `Card.name`.
        split_of_record: With `--holdout --stratify`, each record's held-out split, or an empty
            string if the record stays in training.
    """

    num_folds: int = 0
    fold_of_group: Mapping[str, int] = dataclasses.field(default_factory=dict)
    fold_of_record: Mapping[str, int] = dataclasses.field(default_factory=dict)
    split_of_record: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def fold_of(self, group: str, card: Card) -> int:
        """Returns the fold that tests a record. `group` is empty if the record has none."""
        dealt = self.fold_of_group.get(group) if group else self.fold_of_record.get(card.name)
        if dealt is not None:
            return dealt
        return int(splits.hash_fraction(f"fold/{group or card.key}") * self.num_folds)

    def without_records(self) -> "Deal":
        """Returns what the manifest keeps, so that an append gives old groups their old folds."""
        return Deal(self.num_folds, self.fold_of_group)

    def groups_by_fold(self) -> list[list[str]]:
        """Returns the groups that each fold tests."""
        tested: list[list[str]] = [[] for _ in range(self.num_folds)]
        for group in in_natural_order(self.fold_of_group):
            tested[self.fold_of_group[group]].append(group)
        return tested


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Sorts names so that `fold2` comes before `fold10`."""

    def padded(name: str) -> tuple[str, str]:
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(30), name), name

    return sorted(names, key=padded)


def deal_groups(groups: Iterable[str], folds: int | str, earlier: Deal | None) -> Deal:
    """Deals groups into folds in their sorted order, as one deals cards.

    Args:
        groups: The groups of the training records.
        folds: The value of `--folds`.
        earlier: The deal of the data set that the run appends to. Its groups keep their folds.

    Raises:
        UsageError: The number of groups does not fit `folds`.
    """
    dealt = dict(earlier.fold_of_group) if earlier else {}
    new = in_natural_order({*groups} - dealt.keys())
    total = len(dealt) + len(new)
    if earlier and new and folds == "groups":
        raise UsageError(
            f"--folds groups: the group {new[0]!r} is new, and an append cannot add a fold. "
            "Rebuild the data set with --overwrite, or use a number of folds."
        )
    num_folds = total if folds == "groups" else int(folds)
    if not 2 <= num_folds <= min(total, MAX_FOLDS):
        raise UsageError(
            f"--folds {folds}: the training records have {counted(total, 'group')}. There must be "
            f"from 2 to {MAX_FOLDS} folds, and each needs a group to test."
        )
    for group in new:
        dealt[group] = len(dealt) % num_folds
    return Deal(num_folds, dealt)


def deal_records(cards: Sequence[Card], num_folds: int, holdout: Mapping[str, float]) -> Deal:
    """Holds out shares of the records, and deals the others into folds, one class after another.

    Each class's count in a split or a fold is then within one record of its exact share.

    Args:
        cards: The training records.
        num_folds: The number of folds, or 0.
        holdout: The share of each split to hold out.

    Raises:
        UsageError: There are fewer records than folds.
    """
    split_of: dict[str, str] = {}
    kept: list[Card] = []
    owed = dict.fromkeys(sorted(holdout), 0.0)  # fractions are carried over from class to class
    for stratum in _strata(cards):
        size = len(stratum)
        for split in owed:
            whole, fraction = divmod(round(holdout[split] * size, 9), 1)
            owed[split] += fraction
            wanted = int(whole) + (fraction > 0 and owed[split] >= 0.5)
            # One record of each class stays in training, or no model could learn the class.
            count = min(wanted, len(stratum) - 1)
            owed[split] -= count - whole
            split_of |= {card.name: split for card in stratum[:count]}
            stratum = stratum[count:]
        kept += stratum
    if len(kept) < num_folds:
        raise UsageError(
            f"--folds {num_folds}: the input has only {counted(len(kept), 'training record')}, and "
            "each fold needs a record to test."
        )
    if holdout:
        split_of |= {card.name: "" for card in kept}
    fold_of = {card.name: turn % num_folds for turn, card in enumerate(kept)} if num_folds else {}
    return Deal(num_folds, {}, fold_of, split_of)


def _strata(cards: Sequence[Card]) -> list[list[Card]]:
    """Groups the records by class, in a random order. Of several labels, the rarest counts."""
    counts = collections.Counter(label for card in cards for label in card.labels)
    strata: dict[str, list[Card]] = {}
    for card in sorted(cards, key=lambda card: (splits.hash_fraction(card.key), card.name)):
        rarest = min(card.labels, key=lambda label: (counts[label], label), default="")
        strata.setdefault(rarest, []).append(card)
    return [strata[label] for label in sorted(strata)]
