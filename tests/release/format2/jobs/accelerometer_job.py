"""A job of one's own: WISDM-style accelerometer logs to windows of 80 readings.

Each line of a log is `user,activity,timestamp,x,y,z`. Run it like any built-in job:

    python accelerometer_job.py --input logs/ --output out/wisdm --holdout eval=0.2

`--holdout` then moves whole users, so that nobody is on both sides.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from beam_jobs import BadRecord, Feature, FileJob, Schema, Source, option


class Accelerometer(FileJob):
    """Accelerometer logs to labelled windows."""

    name = "accelerometer"
    patterns = ("*.txt", "*.csv")

    window: int = option(80, "readings in a record", minimum=1)

    def schema(self) -> Schema:
        features = [
            Feature("xyz", shape=(self.window, 3), axes=("time", "channel"), length="length"),
            Feature("length", "int64"),
            Feature("activity", "int64", label=True),
            Feature("user", "string"),
        ]
        return Schema.of(features, labels_are_names=True, group_feature="user")

    def records(self, source: Source) -> Iterator[dict[str, Any] | BadRecord]:
        rows = [(number, line.strip(" ;").split(",")) for number, line in source.lines() if line]
        for key, stretch in itertools.groupby(rows, lambda row: row[1][:2]):
            while window := list(itertools.islice(stretch, self.window)):
                try:
                    readings = [[float(x), float(y), float(z)] for _, (_, _, _, x, y, z) in window]
                except ValueError as error:
                    place = f"lines {window[0][0]} to {window[-1][0]}"
                    yield BadRecord("bad reading", str(error), place)
                    continue
                xyz = np.pad(readings, [(0, self.window - len(readings)), (0, 0)])
                yield {"xyz": xyz, "length": len(readings), "user": key[0], "activity": key[1]}


if __name__ == "__main__":
    Accelerometer.main()
