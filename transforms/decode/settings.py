"""What the decode stage is told."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from schemas.dataset import Schema
from schemas.warnings import DataWarning
from transforms.decode.batches import Batch
from transforms.io.ledger import Ledger
from transforms.io.packed.known_members import KnownMembers
from transforms.io.sources import Source


class Decoder(Protocol):
    """The part of a job that runs on the workers."""

    def takes(self, source: Source) -> bool: ...

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]: ...

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterable[DataWarning]: ...

    def histograms_of(self, seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]: ...


@dataclasses.dataclass(frozen=True)
class RejectLimit:
    """`--max-bad-records`.

    Attributes:
        count: What it amounts to, as far as planning can tell.
        share: Of the records read, if it was given that way.
    """

    count: float
    share: float | None = None

    @classmethod
    def of(cls, option: int | str, max_records: int | None) -> "RejectLimit":
        if isinstance(option, int):
            return cls(option)
        share = float(option.removesuffix("%")) / 100
        return cls(share * max_records if max_records else math.inf, share)

    def allows(self, rejected: int, read: int) -> bool:
        return rejected <= (self.count if self.share is None else self.share * read)

    def __str__(self) -> str:
        return f"{self.count:.0f}" if self.share is None else f"{100 * self.share:g}%"


@dataclasses.dataclass(frozen=True)
class DecodeSettings:
    """
    Attributes:
        may_be_empty: The records join a data set, so it is no fault if there are none.
        known: What that data set has, if an archive is among the input.
        is_large: The input repays loading the compiled kernels.
        cores: For each unit. More than one where there are fewer units than local workers.
    """

    decoder: Decoder
    seed: int
    reject_limit: RejectLimit
    may_be_empty: bool = False
    known: KnownMembers | None = None
    has_archives: bool = False
    is_large: bool = False
    cores: int = 1
