"""Looks through the input while a run is planned, to deal it for `--folds` or `--stratify`.

A fair deal needs to know all groups or records before the first is placed. Groups that file names
or tables give are known without decoding. Anything else is decoded here, in the launcher, and then
again by the workers.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from schemas import folds, splits
from schemas.dataset import Schema
from schemas.errors import UsageError
from schemas.folds import Card, Deal
from shardmill.format.split_patterns import is_training
from transforms.decode import fingerprints
from transforms.decode.decoder import Decoder, Plan
from transforms.decode.loop import CheckedBatch, DecodeLoop
from transforms.decode.placement import Placement, card_of
from transforms.decode.removed import Removed, key
from transforms.io.fetching import fetched_ahead
from transforms.io.ledger import Ledger
from transforms.io.packed.archives import archive_units
from transforms.io.sources import Source
from transforms.io.units import into_units

# Above these sizes, a hash spreads the records evenly enough, and decoding twice costs too much.
MAX_DEALT_RECORDS = 100_000
MAX_DEALT_BYTES = 256 << 20
MAX_STRATIFIED_BYTES = 16 << 30


@dataclasses.dataclass(frozen=True)
class Dealer:
    """Deals the training records of one plan.

    Attributes:
        job: The job, whose `final_batches` deals nothing while its schema has no deal.
        placement: What the options say about each file.
        folds: The value of `--folds`.
        stratify: The value of `--stratify`.
        removed: The ids and groups that were removed from the data set, and are not dealt.
        training_groups: For a job that places each record itself, yields the group of each training
            record in some sources, without decoding any.
    """

    job: Decoder
    placement: Placement
    folds: int | str | None
    stratify: bool
    removed: Removed | None = None
    training_groups: Callable[[Sequence[Source], Schema], Iterator[str]] | None = None

    def with_deal(self, plan: Plan, appended_to: Schema | None) -> Plan:
        """Returns the plan with the deal and the folds' parts in its schema.

        Args:
            appended_to: The schema of the data set that the run appends to, if it appends.
        """
        if plan.schema.group_feature:
            deal = self._deal_groups(plan, appended_to.deal if appended_to else None)
        elif self.folds == "groups":
            raise UsageError(
                "--folds groups needs groups. Name them with {group} in --name-pattern, or with "
                "--columns group=COLUMN."
            )
        elif appended_to:  # dealing old and new records together would move the old ones
            deal = Deal(int(self.folds or 0))
        else:
            deal = self._deal_records(plan)
        parts = folds.parts_for(deal.num_folds)
        schema = dataclasses.replace(plan.schema, deal=deal, parts=parts)
        return dataclasses.replace(plan, schema=schema)

    def _deal_groups(self, plan: Plan, earlier: Deal | None) -> Deal:
        if self.stratify:
            raise UsageError(
                "--stratify is for records without groups. A group moves as a whole, so the "
                "shares of the classes cannot be chosen."
            )
        assert self.folds
        name, groups = plan.schema.group_feature, set[str]()
        if self.training_groups:
            for sources in self._units(plan):
                groups.update(self.training_groups(sources, plan.schema))
        elif name in plan.schema.given_features:
            groups.update(self._given_groups(plan))
        else:
            for batch in self._training_batches(plan):
                groups.update(fingerprints.texts(batch.columns[str(name)]))
        if self.removed:
            groups = {group for group in groups if not self.removed.has_any(key("group", group))}
        return folds.deal_groups(groups - {""}, self.folds, earlier)

    def _given_groups(self, plan: Plan) -> Iterator[str]:
        """Yields the group of each file that stays in training, without decoding any."""
        for sources in self._units(plan):
            for source in self.placement.described(sources, plan.schema, Ledger(max_kept=0)):
                given = source.given or {}
                split = given.get("split") or self.placement.folder_split(source, plan.schema)
                if is_training(self.placement.split_of_group(split, given["group"])):
                    yield given["group"]

    def _deal_records(self, plan: Plan) -> Deal:
        num_folds, size = int(self.folds or 0), sum(source.weight for source in plan.sources)
        if self.stratify and not any(map(plan.schema.label, plan.schema.groups)):
            raise UsageError("--stratify needs labels, and these records have none.")
        cards: dict[str, Card] = {}
        is_small = size <= (MAX_STRATIFIED_BYTES if self.stratify else MAX_DEALT_BYTES)
        is_small = is_small and (plan.max_records or 0) <= MAX_DEALT_RECORDS
        for batch in self._training_batches(plan) if is_small else ():
            for row in batch.first_rows:
                card = card_of(batch.origins[row])
                cards[card.name] = card._replace(labels=self._labels(batch, row, plan.schema))
            if len(cards) > MAX_DEALT_RECORDS:
                is_small = False
                break
        if is_small:
            holdout = splits.parse_holdout(self.placement.holdout) if self.stratify else {}
            return folds.deal_records(list(cards.values()), num_folds, holdout)
        if self.stratify:
            raise UsageError(
                f"--stratify is for up to {MAX_DEALT_RECORDS:,} records and "
                f"{MAX_STRATIFIED_BYTES >> 30} GiB of input, and this input is larger. Leave it "
                "out: at this size, chance keeps the shares of all but the rarest classes."
            )
        return Deal(num_folds)

    def _labels(self, batch: CheckedBatch, row: int, schema: Schema) -> tuple[str, ...]:
        label = schema.label(batch.split)
        if not self.stratify or label is None:
            return ()
        return tuple(sorted({str(value) for value in np.ravel(batch.columns[label.name][row])}))

    def _training_batches(self, plan: Plan) -> Iterator[CheckedBatch]:
        """Yields the good training records. The workers will report the bad ones."""
        for sources in self._units(plan):
            loop = DecodeLoop(plan.schema, Ledger(max_kept=0), removed=self.removed)
            with fetched_ahead(sources) as fetched:
                for batch in loop.run(self.job.final_batches, fetched):
                    if is_training(batch.split):
                        yield batch

    def _units(self, plan: Plan) -> Iterator[Sequence[Source]]:
        """Yields copies of the sources, a few at a time, and the members of archives."""
        for unit in into_units([dataclasses.replace(source) for source in plan.sources], ""):
            parts = archive_units(unit, self.job.takes) if unit.sources[0].is_archive else [unit]
            yield from (part.sources for part in parts if part.sources)
