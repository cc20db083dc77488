"""What a program gets from a data set: asked of the release once, and of this code in the tests."""

import base64
import functools
import gzip
import hashlib
import json

import numpy as np
import tensorflow as tf

import beam_jobs
import shardmill
from tests.outputs import manifest, shards
from tests.release.cases import printed_json, rejects

SHUFFLED = {"shuffle": True, "seed": 11, "repeat": 2, "shuffle_buffer": 3}


def _by_split(data, read):
    return {split: read(split) for split in manifest(data)["splits"]}


def examples(data):
    return _by_split(data, lambda split: list(shardmill.iter_examples(data, split)))


def loaded(data, split):
    return list(shardmill.load(data, split))


def training_batch(data, split):
    options = {"as_supervised": True, "one_hot": True, "channel_axis": True, "max_frames": 12}
    return next(iter(shardmill.load(data, split, batch_size=2, **options)))


def training_batches(data):
    return _by_split(data, lambda split: training_batch(data, split))


def shuffled(data, position=0):
    """Both halves of each split, as the records' places in the unshuffled order."""

    def halves(split):
        records = [plain(example) for example in shardmill.iter_examples(data, split)]
        parts = (
            shardmill.iter_examples(data, split, shard=(index, 2), position=position, **SHUFFLED)
            for index in (0, 1)
        )
        return [[records.index(plain(example)) for example in part] for part in parts]

    return _by_split(data, halves)


def unscaled(data):
    return _by_split(
        data, lambda s: shardmill.unscale(data, next(shardmill.iter_examples(data, s)))
    )


def _opened_for_serving(function, case, **options):
    if case.is_built_in or case.is_pipeline:
        return function(case.data, **options)
    return function(case.data, case.job_class, **options)


def served(case, raw):
    """Every case that has views lists `all` first, so that its default view is not in doubt."""
    transform = _opened_for_serving(beam_jobs.load_transform, case)
    views = {view: transform(raw, view=view) for view in case.options.get("views", ())}
    return {"default": transform(raw), **views}


def serving_module(case, view=None):
    return _opened_for_serving(beam_jobs.serving_module, case, view=view)


def served_by_module(case, batch):
    """Returns each view's features as lists of rows, which ragged tensors can be too."""

    def rows(view):
        features = serving_module(case, view)(batch)
        return {name: list(tensor) for name, tensor in features.items()}

    return {view or "default": rows(view) for view in case.options.get("views", [None])}


def random_access(data):
    """Reads each split through `source`, backwards, and returns the records in stored order."""

    def records(split):
        source = shardmill.source(data, split)
        return [source[position] for position in reversed(range(len(source)))][::-1]

    return _by_split(data, records)


def places(records, among):
    """Returns the number that each of the records has in the list `among`."""
    known = plain(among)
    return [known.index(plain(record)) for record in records]


def selections(data):
    """Returns the records that a slice and a choice of classes take, which the index locates."""
    return {
        "slice": list(shardmill.iter_examples(data, "train[70%:90%]", features=["id"])),
        "classes": list(
            shardmill.iter_examples(data, "train", classes=[2, 0], features=["id", "label"])
        ),
    }


def shuffled_batches(data, position=0):
    return shardmill.iter_examples(
        data, "train", features=["id"], batch_size=4, position=position, **SHUFFLED
    )


def shard_digests(data):
    """Returns the SHA-256 of each shard's uncompressed content, by split and position.

    The compressed bytes will not do, because they depend on the compressor's version and on the
    processor's instructions.
    """

    def digest(path):
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        return hashlib.sha256(content).hexdigest()

    return _by_split(data, lambda split: [digest(path) for path in shards(data, split)])


def heads(data):
    return _by_split(data, lambda split: printed_json("head", data, "--split", split, "-n", 1))


def tallies(data):
    """What an append must carry on from the earlier runs."""
    content = manifest(data)
    keys = ("num_records", "label_counts")
    return {
        **{key: content[key] for key in ("counts", "classes", "class_ids", "num_classes")},
        "splits": {n: {key: split[key] for key in keys} for n, split in content["splits"].items()},
        "inputs": [entry["name"] for entry in shardmill.read_manifest(data)["inputs"]],
        "rejected": {key: content["rejected"][key] for key in ("count", "reasons")},
        "rejects": [
            [reject["file"].rpartition("/")[2], reject["record"], reject["reason"]]
            for reject in rejects(data)
        ],
    }


def plain(value):
    """As JSON. An array keeps its dtype and its shape."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, tf.Tensor):
        return plain(value.numpy())
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic):
        flat = plain(value.ravel().tolist())
        return {"$array": flat, "dtype": value.dtype.name, "shape": list(value.shape)}
    return value


def _restored(entry):
    if "$bytes" in entry:
        return base64.b64decode(entry["$bytes"])
    if "$array" in entry:
        return np.array(entry["$array"], entry["dtype"]).reshape(entry["shape"])
    return entry


def save_expected(case, values):
    text = json.dumps(plain(values))
    (case.folder / "expected.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


@functools.cache
def _expected(folder):
    text = gzip.decompress((folder / "expected.json.gz").read_bytes())
    return json.loads(text, object_hook=_restored)


def expected(case):
    return _expected(case.folder)


def assert_same(actual, wanted, tolerance=1e-6, *, may_add_keys=False, where=""):
    """Keys, lengths, dtypes, shapes and values. Only float32 and JSON's floats may be rounded."""
    if isinstance(actual, tf.Tensor):
        actual = actual.numpy()
    if isinstance(wanted, dict | list):
        if isinstance(wanted, list):
            assert len(actual) == len(wanted), where
            actual, wanted = dict(enumerate(actual)), dict(enumerate(wanted))
        assert set(actual) >= set(wanted) if may_add_keys else set(actual) == set(wanted), where
        for key, item in wanted.items():
            place = f"{where}/{key}"
            assert_same(actual[key], item, tolerance, may_add_keys=may_add_keys, where=place)
    elif isinstance(wanted, np.ndarray):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), where
        if wanted.dtype == np.float32:
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(actual, wanted, where)
    elif isinstance(wanted, float):
        np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=where)
    else:
        assert actual == wanted, where
