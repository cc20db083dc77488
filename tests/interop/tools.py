"""Opens conversions with other people's tools. It runs in `.interop/`, which has no shardmill.

    python tools.py REQUEST RESULT

REQUEST is a JSON list of `[tool, folder, split]`. RESULT gets a pickled dict from each of those to
what the tool read, or to its traceback. One process does them all, because the imports are slow.
"""

import importlib.util
import json
import pickle
import socket
import sys
import traceback
from pathlib import Path


def tfds_class_names(builder):
    """Returns the label's class names. A map of labels has them only in the metadata."""
    for feature in builder.info.features.values():
        while hasattr(feature, "feature"):
            feature = feature.feature
        if hasattr(feature, "names"):
            return feature.names
    return builder.info.metadata.get("classes")


def with_tfds(folder, split):
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(folder)
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    # Two slices give every record once only if the description has the length of each file right.
    slices = f"{split}[:1]+{split}[1:]" if builder.info.splits[split].num_examples > 1 else split
    records = tfds.as_numpy(builder.as_dataset(split=slices, read_config=in_order))
    return {"records": list(records), "classes": tfds_class_names(builder)}


def with_tfds_percent(folder, split):
    import tensorflow_datasets as tfds

    dataset = tfds.builder_from_directory(folder).as_dataset(split=f"{split}[:10%]")
    return {"records": list(tfds.as_numpy(dataset))}


def with_tfds_data_source(folder, split):
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(folder)
    source = builder.as_data_source(split=split)
    return {"records": list(source), "classes": tfds_class_names(builder)}


def with_grain(folder, split):
    import grain
    import tensorflow_datasets as tfds

    info = tfds.builder_from_directory(folder).info
    source = grain.sources.ArrayRecordDataSource(list(map(str, info.splits[split].filepaths)))
    records = grain.MapDataset.source(source).map(info.features.deserialize_example_np)
    return {"records": [records[index] for index in range(len(records))]}


def with_datasets(folder, split, streaming=False):
    import datasets

    # The default config is opened as a user would, without its name.
    configs = [None, *datasets.get_dataset_config_names(folder)[1:]]
    opened = (datasets.load_dataset(folder, config, streaming=streaming) for config in configs)
    dataset = next(splits[split] for splits in opened if split in splits)
    classes = None
    for feature in dataset.features.values():
        while hasattr(feature, "feature"):
            feature = feature.feature
        classes = getattr(feature, "names", classes)
    return {"records": list(dataset), "classes": classes}


def with_streaming_datasets(folder, split):
    return with_datasets(folder, split, streaming=True)


def with_duckdb(folder, split):
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        table = database.read_parquet(f"{folder}/{split}/*.parquet")
        return {"records": [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]}


def with_polars(folder, split):
    import polars

    return {"records": polars.read_parquet(f"{folder}/{split}/*.parquet").to_dicts()}


def with_mlcroissant(folder, split):
    import urllib.parse

    import mlcroissant

    dataset = mlcroissant.Dataset(f"{folder}/croissant.json")
    records = [
        {urllib.parse.unquote(key.removeprefix(f"{split}/")): value for key, value in row.items()}
        for row in dataset.records(split)
    ]
    classes = None
    if any(record_set.id == "class-names" for record_set in dataset.metadata.record_sets):
        classes = [row["class-names/name"] for row in dataset.records("class-names")]
    return {"records": records, "classes": classes}


# Each tool's format, and the function that reads a split with it.
TOOLS = {
    "tfds": ("tfds", with_tfds),
    "tfds-data-source": ("arrayrecord", with_tfds_data_source),
    "grain": ("arrayrecord", with_grain),
    "datasets": ("parquet", with_datasets),
    "datasets-streaming": ("parquet", with_streaming_datasets),
    "duckdb": ("parquet", with_duckdb),
    "polars": ("parquet", with_polars),
    "mlcroissant": ("parquet", with_mlcroissant),
}
READERS = {name: read for name, (_, read) in TOOLS.items()} | {"tfds-percent": with_tfds_percent}


def main(request, result):
    if importlib.util.find_spec("shardmill"):
        sys.exit("These tools must run in an environment without shardmill.")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("These tools must have no network but loopback. Run `make test-interop`.")
    results = {}
    for tool, folder, split in json.loads(Path(request).read_text()):
        try:
            results[tool, folder, split] = READERS[tool](folder, split)
        except Exception:
            results[tool, folder, split] = {"error": traceback.format_exc()}
    Path(result).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
