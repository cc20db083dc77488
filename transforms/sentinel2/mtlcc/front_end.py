"""Decodes serialized MTLCC tiles with TensorFlow operations, so that a SavedModel can serve them.

The results must equal the values that the module `tiles` computes with NumPy.
"""

import math

import tensorflow as tf

from schemas.sentinel2 import SATURATED, TileShape
from transforms.front_end import STRINGS, FrontEnd, required

_DATE_LIMITS = {"doy": 366, "year": 9999}


def for_tiles(shape: TileShape) -> FrontEnd:
    """Returns the front end that turns a batch of serialized tiles into the staged features.

    A tile may have fewer observations than `shape` has, as the tiles of a shorter section do.
    """
    dtypes = {
        **dict.fromkeys(shape.images(), tf.uint16),
        **dict.fromkeys([*_DATE_LIMITS, "offset"], tf.int16),
        "num_observations": tf.int64,
    }

    def record(numbered: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        row, tile = numbered
        values = _in_date_order(_parse_arrays(tile, shape, row), shape.observations, row)
        values["offset"] = tf.zeros([shape.observations])
        return {name: tf.cast(values[name], dtype) for name, dtype in dtypes.items()}

    def decode(tiles: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(
            tf.map_fn(record, (tf.range(tf.size(tiles)), tiles), fn_output_signature=dtypes)
        )

    return FrontEnd([STRINGS], decode)


def _parse_arrays(tile: tf.Tensor, shape: TileShape, row: tf.Tensor) -> dict[str, tf.Tensor]:
    """Parses one tile, and returns int64 `[observations, ...]` for each image, `doy` and `year`.

    `row` is the position of the tile in its batch, for error messages.
    """
    layout = {name: (name, "data", sizes[1:]) for name, sizes in shape.images().items()}
    layout |= {name: ("dates", name, ()) for name in _DATE_LIMITS}
    wanted = {}
    for group, key, sizes in layout.values():
        wanted[f"{group}/{key}"] = tf.io.FixedLenFeature([], tf.string)
        wanted[f"{group}/shape"] = tf.io.FixedLenFeature([1 + len(sizes)], tf.int64)
    parsed = tf.io.parse_single_example(tile, wanted)
    count = parsed["dates/shape"][0]
    arrays = {}
    for name, (group, key, sizes) in layout.items():
        data, expected = parsed[f"{group}/{key}"], tf.stack([count, *sizes])
        fits = (
            (count <= shape.observations)
            & tf.reduce_all(parsed[f"{group}/shape"] == expected)
            & (tf.cast(tf.strings.length(data), tf.int64) == 8 * math.prod(sizes) * count)
        )
        fault = f"wrong shape: {name} is not int64 {[shape.observations, *sizes]}, or shorter"
        with required(fits, fault, row):
            arrays[name] = tf.reshape(tf.io.decode_raw(data, tf.int64), [-1, *sizes])
    return arrays


def _in_date_order(
    arrays: dict[str, tf.Tensor], observations: int, row: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Puts the real observations first, in date order, and pads them as `tile_record` does."""
    real = tf.where(arrays["doy"] > 0)[:, 0]
    dates = tf.gather(arrays["year"] * (_DATE_LIMITS["doy"] + 1) + arrays["doy"], real)
    real = tf.gather(real, tf.argsort(dates, stable=True))
    record = {"num_observations": tf.size(real)}
    for name, array in arrays.items():
        values, limit = tf.gather(array, real), _DATE_LIMITS.get(name, SATURATED)
        padding = [[0, observations - tf.size(real)], *[[0, 0]] * (array.shape.rank - 1)]
        fault = f"{name} has a value that is not from 0 to {limit}"
        with required(tf.reduce_all((values >= 0) & (values <= limit)), fault, row):
            padded = tf.pad(values, padding)
        record[name] = tf.ensure_shape(padded, [observations, *array.shape[1:]])
    return record
