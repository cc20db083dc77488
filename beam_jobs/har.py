"""Defines `shardmill har`, the job for DeepSense HHAR and data sets of the same form."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from beam_jobs.file_job import FileJob
from schemas import har, limits, splits
from schemas.dataset import Schema
from schemas.options import option
from transforms import columns as cols
from transforms.decode.decoder import Batch, Plan
from transforms.har.number_lines import has_line_of, read_numbers, split_cells
from transforms.har.sensors import cut_sensors, find_faults
from transforms.io import listing, source_splits
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.io.text import decode_text

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd


class Har(FileJob):
    """Turns the DeepSense HHAR tarball, or data of its form, into sensor records.

    Each line of a CSV file is one sample: `steps` time steps of `step_size` readings each, and then
    a one-hot label. A record has the features `acc`, `gyro`, `label`, `length` and `id`. The job
    also takes the options that every job shares, such as `input` and `output`, and those that
    assign labels and splits, such as `holdout` and `metadata`.

        summary = Har(input="har.tar.gz", output="out/har", holdout="test=0.1").run()

    Args:
        layout: With `steps`, the first half of each step goes to `acc` and the second half to
            `gyro`. With `blocks`, the whole line is halved instead, for models that expect that.
        steps: The number of time steps in a sample.
        step_size: The number of readings in a step, for both sensors together. It must be even.
        classes: The class names, in the order of the one-hot label's columns.
    """

    name = "har"
    patterns = ("*.csv", "*.tsv")

    layout: str = option(
        "steps",
        "how a line is cut into the two sensors: steps halves each time step, and blocks halves "
        "the whole line, as some other converters do",
        choices=("steps", "blocks"),
    )
    steps: int = option(20, "the number of time steps in a sample", metavar="N", minimum=1)
    step_size: int = option(
        120, "the number of values in a time step, half for each sensor", metavar="N", minimum=2
    )
    classes: tuple[str, ...] = option(
        har.CLASSES, "the class names, in the order of the one-hot label", metavar="NAME"
    )

    def check(self) -> None:
        """Raises `ValueError` if the options do not describe a line that can be read."""
        super().check()
        if self.step_size % 2:
            raise ValueError("--step-size must be even: each of the two sensors has half a step")
        if 2 * self.steps * self.step_size > limits.LINE:
            what = f"--steps and --step-size: a line of {self.steps * self.step_size:,} values"
            raise ValueError(limits.over(what, limits.LINE))
        if not self.classes:
            raise ValueError("--classes needs the name of at least one class")

    def schema(self) -> Schema:
        """Returns the features and the classes, which follow from the options alone."""
        return Schema.of(
            har.features(self.steps, self.step_size, self.layout), classes=self.classes
        )

    def plan(self) -> Plan:
        """Lists the input, and adds a notice if files in several inputs would share an id."""
        plan = super().plan()
        return dataclasses.replace(plan, notices=list(listing.same_id_notices(plan.sources)))

    def takes(self, source: Source) -> bool:
        """Returns whether `source` is a CSV or TSV file whose split is known.

        The file must lie below a split's folder, unless options such as `metadata` place the files.
        """
        named = splits.from_the_split_down(source.lineage)
        if not named and self._suffixed_splits:
            named = source_splits.from_the_suffixed_split_down(source, self.classes)
        return super().takes(source) and (bool(named) or self.is_placed_by_options)

    def what_is_taken(self) -> str:
        """Returns a description of the input, for the error when no input is found."""
        return (
            ".csv files in folders named train, eval, test, dev, val or validation, packed or not"
        )

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields the samples in `sources` as batches, and rejects the bad lines in `ledger`."""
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
        """Yields batches of lines as their origins and [lines, readings + classes] values.

        If a table or the file's name gives the label, the file's lines may lack a one-hot label.
        They get the first class as a placeholder, which the given label replaces later.
        """
        size = self.steps * self.step_size
        labelled: list[Source] = []
        unlabelled: list[Source] = []
        for source in sources:
            if "label" in (source.given or ()) and has_line_of(source, size):
                unlabelled.append(source)
            else:
                labelled.append(source)
        yield from read_numbers(labelled, size + len(self.classes), ledger)
        for origins, numbers in read_numbers(unlabelled, size, ledger):
            placeholders = np.zeros((len(numbers), len(self.classes)))
            placeholders[:, 0] = 1
            yield origins, np.hstack([numbers, placeholders])

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the TensorFlow decoding of CSV lines, for `serving_module`."""
        from transforms.har.front_end import for_lines

        return for_lines(self.steps, self.step_size, self.layout, len(self.classes))

    def source_of(self, raw: bytes) -> Source:
        """Returns one CSV line as a source, for `load_transform`.

        A line that is to be classified has no label, so it gets the first class as a placeholder.
        """
        cells = split_cells(decode_text(raw, "the line").strip())
        if len(cells) == self.steps * self.step_size:
            raw = ",".join([*cells, "1", *["0"] * (len(self.classes) - 1)]).encode()
        return super().source_of(raw)
