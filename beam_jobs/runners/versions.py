"""Looks up the versions of shardmill and of the libraries that its workers need."""

import contextlib
import importlib.metadata

import shardmill

_LIBRARIES = (
    *("apache-beam", "tensorflow", "tensorflow-transform", "tensorflow-metadata", "tfx-bsl"),
    *("tf-keras", "numpy", "pyarrow", "protobuf", "isal", "google-crc32c", "fsspec", "rich"),
    *("soundfile", "soxr", "av", "rasterio", "pyogrio", "shapely", "pillow", "ml-dtypes"),
    *("numba", "cattrs", "xxhash", "beautifulsoup4", "charset-normalizer", "openpyxl", "h5py"),
    *("pystac", "pyyaml", "array-record", "deflate"),
    *("gcsfs", "s3fs", "aiobotocore", "botocore"),  # each aiobotocore needs a certain botocore
)


def library_versions() -> dict[str, str]:
    """Returns the version of each installed library by its name, and shardmill's own."""
    versions = {"shardmill": shardmill.__version__}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
