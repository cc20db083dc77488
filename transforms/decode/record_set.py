"""A set of input records, at about a bit for each."""

from collections import Counter

from transforms.io.ledger import Origin
from transforms.io.sources import Source

_BITS = 1024


class RecordSet:
    def __init__(self) -> None:
        self._bits: dict[tuple[Source, int], int] = {}

    def add(self, origin: Origin) -> bool:
        """Returns whether it is new."""
        block, bit = divmod(int(origin.number), _BITS)
        bits = self._bits.get((origin.source, block), 0)
        self._bits[origin.source, block] = bits | 1 << bit
        return not bits >> bit & 1

    def __contains__(self, origin: Origin) -> bool:
        block, bit = divmod(int(origin.number), _BITS)
        return bool(self._bits.get((origin.source, block), 0) >> bit & 1)

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self._bits.values())

    def by_source(self) -> Counter[Source]:
        counts: Counter[Source] = Counter()
        for (source, _), bits in self._bits.items():
            counts[source] += bits.bit_count()
        return counts
