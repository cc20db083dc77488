"""`shardmill har`"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from beam_jobs.file_job import FileJob
from schemas import har, limits, splits
from schemas.dataset import Schema
from schemas.options import option
from transforms import columns as cols
from transforms.decode.decoder import Batch
from transforms.har.number_lines import has_line_of, read_numbers, split_cells
from transforms.har.sensors import cut_sensors, find_faults
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.io.text import decode_text

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd


class Har(FileJob):
    """The DeepSense HHAR tarball, or data of its form, to accelerometer and gyroscope records."""

    name = "har"
    patterns = ("*.csv", "*.tsv")

    layout: str = option(
        "steps",
        "steps parts each step into its two sensors; blocks halves the line, as a converter in "
        "circulation does",
        choices=("steps", "blocks"),
    )
    steps: int = option(20, "time steps in a sample", metavar="N", minimum=1)
    step_size: int = option(
        120, "values in a step, half of them each sensor's", metavar="N", minimum=2
    )
    classes: tuple[str, ...] = option(har.CLASSES, "names in the label's order", metavar="NAME")

    def check(self) -> None:
        super().check()
        if self.step_size % 2:
            raise ValueError("--step-size must be even: each of the two sensors has half a step")
        if 2 * self.steps * self.step_size > limits.LINE:
            what = f"--steps and --step-size: a line of {self.steps * self.step_size:,} values"
            raise ValueError(limits.over(what, limits.LINE))
        if not self.classes:
            raise ValueError("--classes names nothing")

    def schema(self) -> Schema:
        return Schema.of(
            har.features(self.steps, self.step_size, self.layout), classes=self.classes
        )

    def takes(self, source: Source) -> bool:
        has_split = bool(splits.from_the_split_down(source.lineage)) or self.is_placed_by_options
        return super().takes(source) and has_split

    def what_is_taken(self) -> str:
        return (
            ".csv files in folders named train, eval, test, dev, val or validation, packed or not"
        )

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        for origins, numbers in self._read_lines(sources, ledger):
            values = numbers.astype(np.float32, copy=False)
            faults = find_faults(values, len(self.classes), origins)
            rows: dict[str, list[int]] = {}
            for row, origin in enumerate(origins):
                if row in faults:
                    ledger.reject(origin, faults[row])
                else:
                    split = self.held_out(self.split_of(origin.source), origin.source)
                    rows.setdefault(split, []).append(row)
            columns = cut_sensors(values, self.steps, self.step_size, self.layout)
            for split, own in rows.items():
                ids = {"id": [origins[row].source.name for row in own]}
                chosen = columns if len(own) == len(origins) else cols.take(columns, own)
                yield Batch(split, [origins[row] for row in own], {**chosen, **ids})

    def _read_lines(
        self, sources: Sequence[Source], ledger: Ledger
    ) -> Iterator[tuple[list[Origin], np.ndarray]]:
        """Where a label is given, a line need not have one. It is lent one until that is set."""
        size = self.steps * self.step_size
        bare = {s for s in sources if "label" in (s.given or ()) and has_line_of(s, size)}
        yield from read_numbers(
            [s for s in sources if s not in bare], size + len(self.classes), ledger
        )
        for origins, numbers in read_numbers([s for s in sources if s in bare], size, ledger):
            yield origins, np.hstack([numbers, np.eye(len(self.classes))[[0] * len(numbers)]])

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        from transforms.har.front_end import for_lines

        return for_lines(self.steps, self.step_size, self.layout, len(self.classes))

    def source_of(self, raw: bytes) -> Source:
        """A line to be classified has no label, so it is lent one."""
        cells = split_cells(decode_text(raw, "the line").strip())
        if len(cells) == self.steps * self.step_size:
            raw = ",".join([*cells, "1", *["0"] * (len(self.classes) - 1)]).encode()
        return super().source_of(raw)
