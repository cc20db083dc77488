"""A job of one's own: WISDM-style accelerometer logs to one record for each footstep.

`shardmill sensors` cuts logs by the clock. This job cuts them where the signal says so: a record
starts at each impact of a foot, so the records differ in length, and are padded.

A reading is `user,activity,timestamp,x,y,z`, and ends with a semicolon or with its line. Run the
job like any built-in one:

    python accelerometer_job.py --input logs/ --output out/steps --holdout eval=0.2

`--holdout` then moves whole users, so that nobody is on both sides.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from beam_jobs import BadRecord, Feature, FileJob, Schema, Source, option


class Reading(NamedTuple):
    user: str
    activity: str
    xyz: tuple[float, float, float]


class Accelerometer(FileJob):
    """Accelerometer logs to labelled footsteps."""

    name = "accelerometer"
    patterns = ("*.txt", "*.csv")

    window: int = option(80, "the most readings in a record", minimum=1)
    impact: float = option(15.0, "a step starts where the acceleration rises to this, in m/s²")

    def schema(self) -> Schema:
        features = [
            Feature("xyz", shape=(self.window, 3), axes=("time", "channel"), length="length"),
            Feature("length", "int64"),
            Feature("activity", "int64", label=True),
            Feature("user", "string"),
        ]
        return Schema.of(features, labels_are_names=True, group_feature="user")

    def records(self, source: Source) -> Iterator[dict[str, Any] | BadRecord]:
        step: list[Reading] = []
        for reading in read_log(source):
            if isinstance(reading, BadRecord):
                yield reading
                continue
            if step and self.ends_before(step, reading):
                yield self.record_of(step)
                step = []
            step.append(reading)
        if step:
            yield self.record_of(step)

    def ends_before(self, step: list[Reading], reading: Reading) -> bool:
        last = step[-1]
        is_impact = math.hypot(*last.xyz) < self.impact <= math.hypot(*reading.xyz)
        is_same_walk = (last.user, last.activity) == (reading.user, reading.activity)
        return is_impact or not is_same_walk or len(step) == self.window

    def record_of(self, step: list[Reading]) -> dict[str, Any]:
        xyz = np.pad([reading.xyz for reading in step], [(0, self.window - len(step)), (0, 0)])
        return {"xyz": xyz, "length": len(step), "user": step[0].user, "activity": step[0].activity}


def read_log(source: Source) -> Iterator[Reading | BadRecord]:
    for number, line in source.lines():
        for text in filter(str.strip, line.split(";")):
            try:
                user, activity, _, x, y, z = text.strip(" ,").split(",")
                yield Reading(user, activity, (float(x), float(y), float(z)))
            except ValueError as error:
                yield BadRecord("bad reading", str(error), f"line {number}")


if __name__ == "__main__":
    Accelerometer.main()
