"""DeepSense HHAR: a line of steps, each with accelerometer and then gyroscope values."""

from shardmill.format.features import Feature

CLASSES = ("bike", "sit", "stand", "walk", "stairsup", "stairsdown")
SENSORS = ("acc", "gyro")


def features(steps: int, step_size: int, layout: str) -> list[Feature]:
    # The rows of the blocks layout are half steps, so they are no time axis and `length` does not
    # count them. Each sensor has its own mask for the same reason.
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
