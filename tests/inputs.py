"""Inputs written with stock TensorFlow, NumPy and rasterio, which owe nothing to our code."""

import io
import tarfile

import numpy as np
import rasterio
import soundfile
import tensorflow as tf


def feature(value):
    if isinstance(value, bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
    values = np.atleast_1d(value)
    if values.dtype.kind == "f" and values.size:
        return tf.train.Feature(float_list=tf.train.FloatList(value=values.ravel()))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values.astype(int).tolist()))


def _features(values):
    return tf.train.Features(feature={name: feature(value) for name, value in values.items()})


def example(values):
    return tf.train.Example(features=_features(values)).SerializeToString()


def sequence_example(context, lists):
    encoded = {
        name: tf.train.FeatureList(feature=[feature(bytes(frame)) for frame in frames])
        for name, frames in lists.items()
    }
    return tf.train.SequenceExample(
        context=_features(context), feature_lists=tf.train.FeatureLists(feature_list=encoded)
    ).SerializeToString()


def write_records(path, records, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def frames(seed, count, size=8):
    return np.random.default_rng(seed).integers(0, 256, (count, size), np.uint8)


def video(name, count=14, seed=0, labels=(3,), **context):
    lists = {"rgb": frames(seed, count), "audio": frames(seed + 10**6, count, 4)}
    return sequence_example({"id": name.encode(), "labels": labels, **context}, lists)


def write_videos(path, count, first=0):
    """The video `v<n>` has the seed n and 11 + n % 7 frames."""
    numbers = range(first, first + count)
    return write_records(path, [video(f"v{n}", 11 + n % 7, n, [n % 5]) for n in numbers])


def dequantized(values, low=-2.0, high=2.0):
    return values.astype(np.float64) * (high - low) / 255 + (high - low) / 512 + low


def har_values(seed, label=0, length=20):
    values = np.zeros((20, 120))
    values[:length] = np.random.default_rng(seed).normal(3 * label + 5, 2, (length, 120))
    return np.concatenate([values.ravel(), np.eye(6)[label]])


def csv_line(values):
    return ",".join(f"{value:.18e}" for value in values) + "\n"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_tar(path, files, mode="w:gz", **options):
    with tarfile.open(path, mode, **options) as archive:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def tone(hertz, seconds=2.0, rate=16000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def clip(sound, rate=16000, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, sound, rate, subtype or {"WAV": "FLOAT"}.get(format), format=format)
    return file.getvalue()


CLASS_IDS = [0, 1, 2, 3, 5, 8]


def tile_arrays(seed, nobs=46, size=24, real=40):
    random = np.random.default_rng(seed)
    arrays = {
        name: random.integers(1, 12000, (nobs, size // factor, size // factor, bands))
        for name, factor, bands in (("x10", 1, 4), ("x20", 2, 6), ("x60", 6, 3))
    }
    arrays["doy"], arrays["year"] = 3 + 7 * np.arange(nobs), np.full(nobs, 2016)
    for values in arrays.values():
        values[real:] = -1
    ids = random.choice([*CLASS_IDS, 99], (size, size))
    return arrays | {"labels": np.repeat(ids[None], nobs, axis=0)}


def tile_example(arrays, **replaced):
    values = {"dates/shape": arrays["doy"].shape}
    for name, array in arrays.items():
        if name in ("doy", "year"):
            values[f"dates/{name}"] = array.astype("<i8").tobytes()
        else:
            values |= {f"{name}/data": array.astype("<i8").tobytes(), f"{name}/shape": array.shape}
    return example(values | replaced)


def geotransform(tile):
    return [690000.123456789 + 240 * tile, 10.0, 0.0, 5360000.987654321, 0.0, -10.0]


def write_mtlcc(root, sections, train, test=(), evaluation=(), size=24):
    """`sections` maps a name to its `nobs` and its tiles' arrays by id. Odd ids are compressed."""
    ini = "".join(
        f"[{name}]\ndatadir=data{name}\ntiletable=tiles\npix10={size}\nnobs={nobs}\n"
        "nbands10=4\nnbands20=6\nnbands60=3\n"
        for name, (nobs, _) in sections.items()
    )
    lists = {"train_fold0": train, "test_fold0": test, "eval": evaluation}
    rows = ([tile, *geotransform(tile), 32632] for tile in range(40))
    write_files(
        root,
        {
            "dataset.ini": ini,
            "classes.txt": "".join(f"{i}|crop {i}\n" for i in CLASS_IDS),
            "geotransforms.csv": "".join(",".join(map(repr, row)) + "\n" for row in rows),
            **{f"tileids/{n}.tileids": "".join(f"{t}\n" for t in ids) for n, ids in lists.items()},
        },
    )
    for name, (_, tiles) in sections.items():
        for tile, arrays in tiles.items():
            path = root / f"data{name}" / f"{tile}.tfrecord{'.gz' * (tile % 2)}"
            write_records(path, [tile_example(arrays)], "GZIP" * (tile % 2))
    return root


def write_raster(path, pixels, terms, dtype="uint16", crs="EPSG:32632", **profile):
    """`pixels` is [y, x] or [y, x, bands]."""
    pixels = np.moveaxis(np.atleast_3d(pixels), -1, 0).astype(dtype)
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = pixels.shape
    profile = {"driver": "GTiff", "transform": rasterio.Affine.from_gdal(*terms)} | profile
    with rasterio.open(
        path, "w", width=width, height=height, count=count, dtype=dtype, crs=crs, **profile
    ) as file:
        file.write(pixels)
    return path


SCENE_BANDS = {
    "x10": (1, ["B02", "B03", "B04", "B08"]),
    "x20": (2, ["B05", "B06", "B07", "B8A", "B11", "B12"]),
    "x60": (6, ["B01", "B09", "B10"]),
}


def write_scene(folder, seed, size=48, west=500000, without=(), name="T32_{band}.tif", **profile):
    """Returns x10, x20 and x60 as [y, x, bands]. The top left corner is no-data."""
    random = np.random.default_rng(seed)
    arrays = {}
    for key, (factor, bands) in SCENE_BANDS.items():
        pixels = arrays[key] = random.integers(
            1200, 9000, (size // factor, size // factor, len(bands))
        )
        pixels[: 6 // factor, : 6 // factor] = 0
        for index, band in enumerate(bands):
            if band in without:
                pixels[..., index] = 0
            else:
                path = folder / name.format(band=band, meters=10 * factor)
                terms = (west, 10 * factor, 0, 5000000, 0, -10 * factor)
                write_raster(path, pixels[..., index], terms, **profile)
    return arrays
