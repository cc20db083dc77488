"""Turns HAR lines into the job's staged features with TensorFlow operations, for serving."""

import tensorflow as tf

from schemas.har import SENSORS
from transforms.front_end import STRINGS, FrontEnd, all_in_row, required


def for_lines(steps: int, step_size: int, layout: str, num_classes: int) -> FrontEnd:
    """Returns a front end for a batch of CSV lines, each with or without its one-hot label.

    `steps`, `step_size` and `layout` are the options of `beam_jobs.Har`.
    """

    def decode(lines: tf.Tensor) -> dict[str, tf.Tensor]:
        values = _numbers(lines, steps * step_size, num_classes)
        return _sensors(values, steps, step_size // 2, layout)

    return FrontEnd([STRINGS], decode)


def _numbers(lines: tf.Tensor, size: int, num_classes: int) -> tf.Tensor:
    """Parses and checks the lines, and returns float32 [lines, size] without the labels."""
    plain = tf.strings.regex_full_match(lines, r"[-+0-9eE., \t]*\s*")
    with required(plain, "the line is not numbers between commas"):
        cells = tf.strings.split(tf.strings.strip(lines), ",")
    counts = cells.row_lengths()
    fault = f"wrong count of values: a line has {size:,}, or {size + num_classes:,} with its label"
    with required((counts == size) | (counts == size + num_classes), fault):
        numbers = tf.strings.to_number(cells, tf.float64)
    values = tf.cast(numbers.to_tensor(shape=[None, size + num_classes]), tf.float32)
    hot = values[:, size:]
    one_hot = all_in_row((hot == 0) | (hot == 1)) & (tf.reduce_sum(hot, 1) == 1)
    with required((counts == size) | one_hot, "label is not one-hot"):
        return values[:, :size]


def _sensors(values: tf.Tensor, steps: int, width: int, layout: str) -> dict[str, tf.Tensor]:
    """Returns each sensor as float32 [lines, steps, width], with its mask, and `length`.

    The result equals that of `sensors.cut_sensors`, without the label.
    """
    readings = tf.reshape(values, [-1, steps, 2, width])
    real = tf.cast(tf.reduce_any(readings != 0, [2, 3]), tf.int64)
    masks = tf.stack([real, real], 2)
    axis = 2
    if layout == "blocks":
        readings = tf.reshape(readings, [-1, 2, steps, width])
        masks, axis = tf.reshape(masks, [-1, 2, steps]), 1
    features = {"length": tf.reduce_sum(real, 1)}
    for index, name in enumerate(SENSORS):
        features[name] = tf.gather(readings, index, axis=axis)
        features[f"{name}_mask"] = tf.gather(masks, index, axis=axis)
    return features
