"""Declares the classes and features of the DeepSense HHAR data, which the `har` job reads.

A sample is one line of time steps. Each step has accelerometer values and then gyroscope values.
"""

from shardmill.format.features import Feature

CLASSES = ("bike", "sit", "stand", "walk", "stairsup", "stairsdown")
SENSORS = ("acc", "gyro")


def features(steps: int, step_size: int, layout: str) -> list[Feature]:
    """Returns the features of one sample. Each sensor has the shape [steps, step_size / 2].

    Args:
        steps: The number of time steps in a sample.
        step_size: The number of values in a step, for both sensors together.
        layout: `steps` gives each sensor half of every step, and `blocks` half of the whole line.
    """
    # In the `blocks` layout a row is half a step. The rows are then no time axis, and `length` does
    # not count them. For the same reason, each sensor has its own mask.
    by_step = layout == "steps"
    sensors = [
        Feature(
            name,
            shape=(steps, step_size // 2),
            axes=("time" if by_step else "row", "value"),
            length="length" if by_step else None,
            mask=f"{name}_mask",
        )
        for name in SENSORS
    ]
    return [
        *sensors,
        *(Feature(f"{name}_mask", "int64", (steps,), stored=False) for name in SENSORS),
        Feature("label", "int64", label=True),
        Feature("length", "int64"),
        Feature("id", "string"),
    ]
