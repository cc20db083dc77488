"""Reads the data sets that shardmill writes, and any other TFRecord file.

There are three readers. `load` returns a `tf.data.Dataset`, `iter_examples` streams NumPy arrays,
and `source` returns NumPy examples by their position. This package never imports Beam or
tf.Transform, and only `load` imports TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any, NoReturn

from shardmill.errors import DataLossError, ManifestError, VersionError

if TYPE_CHECKING:
    from shardmill.format.manifest import read_manifest
    from shardmill.format.records import Record, iter_records
    from shardmill.reading.examples import iter_examples
    from shardmill.reading.follower import Follower
    from shardmill.reading.inverse import original_class_ids, unscale
    from shardmill.reading.maps import write_geotiff
    from shardmill.reading.mixing import mix
    from shardmill.reading.random_access import source
    from shardmill.reading.tf_data import load
    from shardmill.reading.weights import class_weights

__version__ = "0.3.0"

__all__ = [
    "DataLossError",
    "Follower",
    "ManifestError",
    "Record",
    "VersionError",
    "class_weights",
    "iter_examples",
    "iter_records",
    "load",
    "mix",
    "original_class_ids",
    "read_manifest",
    "source",
    "unscale",
    "write_geotiff",
]

# The module of each exported name. It is imported on first use, so that the commands start quickly.
_MODULES = {
    "Follower": "reading.follower",
    "Record": "format.records",
    "class_weights": "reading.weights",
    "iter_examples": "reading.examples",
    "iter_records": "format.records",
    "load": "reading.tf_data",
    "mix": "reading.mixing",
    "original_class_ids": "reading.inverse",
    "read_manifest": "format.manifest",
    "source": "reading.random_access",
    "unscale": "reading.inverse",
    "write_geotiff": "reading.maps",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"shardmill.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if (name, error.name) != ("load", "tensorflow"):
            raise
        return _load_without_tensorflow


def _load_without_tensorflow(*arguments: Any, **options: Any) -> NoReturn:
    """Takes the place of `load` where TensorFlow is not installed.

    The error is raised by the call, and not by the import, so that `help(shardmill)` and `from
    shardmill import *` still work.
    """
    raise ModuleNotFoundError(
        "shardmill.load needs TensorFlow: pip install tensorflow. To read a data set without "
        "TensorFlow, use shardmill.iter_examples or shardmill.source.",
        name="tensorflow",
    )


def __dir__() -> list[str]:
    return sorted(__all__)
