"""`load`, which reads a data set as a `tf.data.Dataset`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill import storage
from shardmill.reading.options import ExampleOptions, one_or_several
from shardmill.reading.order import Lanes
from shardmill.reading.selection import (
    Selection,
    require_count,
    select,
)
from shardmill.reading.slices import CHUNK_BYTES, Slice, fetch_records, read_slice
from shardmill.reading.subsets import WorkerPart
from shardmill.reading.tensors import parse_batch

# Parsing a batch is far cheaper than parsing its records one by one. So even when the caller asks
# for single examples, records are parsed in batches of this size.
_PARSE_BATCH = 32
_PREFETCH_BYTES = 32 << 20  # All lanes together read about this many bytes ahead.

# A function from the index of a slice in `Selection.slices` to the slice's serialized records.
_Read = Callable[[tf.Tensor], tf.data.Dataset]
_without_autograph = tf.autograph.experimental.do_not_convert


@one_or_several
def load(
    path: storage.PathLike,
    split: str,
    *,
    version: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    repeat: int | None = 1,
    epoch: int = 0,
    drop_remainder: bool = False,
    features: Sequence[str] | None = None,
    classes: Sequence[int | str] | None = None,
    shard: WorkerPart | None = None,
    equal_parts: bool = False,
    as_supervised: bool = False,
    one_hot: bool = False,
    num_classes: int | None = None,
    channel_axis: bool = False,
    max_frames: int | None = None,
    temporal_samples: int | None = None,
    temporal_crop: int | None = None,
    augment: bool = False,
    shuffle_buffer: int | None = None,
    num_parallel_reads: int | None = None,
    num_parallel_calls: int | None = None,
    prefetch: int | None = None,
    pure_graph: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: storage.PathLike | None = None,
    cache_size: float | None = None,
) -> tf.data.Dataset:
    """Returns a split as a `tf.data.Dataset` whose elements are dicts of tensors.

    Without options, the dataset gives one epoch of single examples, and does not shuffle them.

    Args:
        path: The data set's folder or URL.
        split: A split's name, a pattern such as `train/*`, which mixes the splits that it matches,
            a slice such as `train[:90%]`, or several of these joined by `+`. A list of such strings
            gives a list of datasets.
        version: The number of the data set's version to read, as `shardmill versions` lists them.
            By default the newest version is read.
        batch_size: The number of records in a batch, or None for single examples. In a batch, a
            feature whose length varies is a ragged tensor.
        shuffle: Whether to shuffle the shards and the records, differently in each epoch.
        seed: Fixes the shuffling, the sampling, the crops and the flips.
        repeat: The number of epochs, or None to repeat for ever.
        epoch: The number of the first epoch. With a seed, each number gives its own order and its
            own random draws. `epoch=1` does not give the same order as the second epoch of
            `repeat=2`.
        drop_remainder: Whether to leave out a smaller last batch, so that the batch size is static.
        features: The names of the features to return. By default all are returned.
        classes: The labels or names of the classes to keep. They are renumbered from 0 in this
            order.
        shard: `(index, count)` reads one of `count` parts, which do not overlap and together hold
            all records. A list of such pairs reads a part of a part.
        equal_parts: Whether to give all parts the same length, by leaving out fewer than `count`
            records.
        as_supervised: Whether to give `(inputs, label)`. The inputs are `features`, or by default
            the analyzed features. A single input is a tensor, and several are a dict.
        one_hot: Whether to give labels as float32 one-hot vectors. A list of labels becomes one
            multi-hot vector.
        num_classes: The length of those vectors. By default it is the number of classes.
        channel_axis: Whether to add a last axis of size 1 to each analyzed feature that has no
            channel axis.
        max_frames: Cuts each time axis of varying length to this many steps, or pads it with zeros.
        temporal_samples: Draws this many real steps from the time axis, and keeps their order.
        temporal_crop: Takes this many consecutive real steps from the time axis, from a random
            start. It cannot be combined with `temporal_samples`.
        augment: Whether to flip records along the axes `y` and `x`, each with probability one half.
        shuffle_buffer: The number of records to shuffle among. The default is 10,000, or as many as
            take 256 MiB on disk if that is fewer.
        num_parallel_reads: The number of shards that are read at once. By default all open shards
            are. This option and the next two change only the speed.
        num_parallel_calls: The number of batches that are parsed at once. By default tf.data tunes
            it.
        prefetch: The number of elements that are kept ready. By default tf.data tunes it.
        pure_graph: Whether to read with TensorFlow's operations alone, which an input pipeline
            needs if it runs in another process. The records that `shard` or a slice skips are then
            read and dropped, where Python would use the index to jump over them.
        storage_options: The arguments of the store's fsspec client, as in pandas and Dask. For
            example, `{"anon": True}` reads a public bucket on S3.
        cache_dir: A local folder that keeps a copy of each shard, so that the shard is downloaded
            only once. Processes and data sets may share the folder.
        cache_size: The most bytes to keep in `cache_dir`. Shards that do not fit are read from the
            store. By default only the disk's free space limits the cache.

    Raises:
        DataLossError: A shard is missing or has the wrong size. Damage that shows only while
            reading raises one of `tf.errors`.

    Example:
        dataset = shardmill.load("out/har", "train", batch_size=32, shuffle=True, seed=0)
        for batch in dataset:
            print(batch["acc"].shape, batch["label"])
    """
    for name, count in {"batch_size": batch_size, "repeat": repeat}.items():
        if count is not None:
            require_count(name, count)
    require_count("epoch", epoch, 0)
    if pure_graph and (storage_options or cache_dir is not None):
        raise ValueError(
            "pure_graph cannot be combined with storage_options or cache_dir, which need Python "
            "to read the records."
        )
    if epoch and seed is not None:
        # Each later epoch gets a seed of its own, which has 31 bits.
        seed = int(np.random.PCG64([int(seed) % 2**64, epoch]).random_raw() >> 33)
    path = storage.with_options(path, storage_options)
    selection = select(
        path, split, features, shard, equal_parts, classes, version, cache_dir, cache_size
    )
    options = ExampleOptions(
        selection,
        features_given=features is not None,
        as_supervised=as_supervised,
        one_hot=one_hot,
        num_classes=num_classes,
        channel_axis=channel_axis,
        max_frames=max_frames,
        temporal_samples=temporal_samples,
        temporal_crop=temporal_crop,
        augment=augment,
    )

    def parse(*batch: tf.Tensor) -> Any:
        return parse_batch(options, *batch)

    records = one_epoch(selection, shuffle, seed, num_parallel_reads, pure_graph)
    if shuffle:
        records = records.shuffle(selection.buffer_size(shuffle_buffer), seed=seed)
    if repeat != 1:
        records = records.repeat(repeat)
    batches = records.batch(batch_size or _PARSE_BATCH, bool(batch_size) and drop_remainder)
    calls = _or_autotune(num_parallel_calls)
    if options.is_random:
        seeds = tf.data.Dataset.random(seed=seed, rerandomize_each_iteration=True).batch(2, True)
        batches = tf.data.Dataset.zip(batches, seeds)
    dataset = batches.map(_without_autograph(parse), num_parallel_calls=calls, deterministic=True)
    if batch_size is None:
        # After `unbatch`, a row of a ragged batch still has a ragged spec. Passing it through a map
        # gives it the spec of a plain tensor.
        dataset = dataset.unbatch().map(_without_autograph(_identity))
        if repeat is None and selection.num_records:
            total = tf.data.INFINITE_CARDINALITY
        else:
            total = selection.num_records * (repeat or 0)
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(total))

    # With `shard`, the caller has divided the records, so tf.distribute must not divide them again.
    policies = tf.data.experimental.AutoShardPolicy
    tf_options = tf.data.Options()
    tf_options.experimental_distribute.auto_shard_policy = policies.OFF if shard else policies.DATA
    return dataset.prefetch(_or_autotune(prefetch)).with_options(tf_options)


def _or_autotune(value: int | None) -> int:
    return int(tf.data.AUTOTUNE) if value is None else value


def _identity(*parts: Any) -> Any:
    return parts if len(parts) > 1 else parts[0]


def one_epoch(
    selection: Selection,
    shuffle: bool,
    seed: int | None,
    parallel_reads: int | None,
    pure_graph: bool,
) -> tf.data.Dataset:
    """Returns the serialized records of one epoch.

    `shuffle` shuffles only the order of the shards. The caller shuffles the records.
    """
    slices = selection.slices
    if not slices:
        return tf.data.Dataset.from_tensor_slices(tf.zeros([0], tf.string))
    read = _without_autograph(_slice_reader(selection, pure_graph))
    if shuffle and (lanes := selection.lanes):
        records = _read_in_lanes(lanes, read, seed, selection.record_bytes)
    else:
        indices = tf.data.Dataset.range(len(slices))
        if shuffle:
            indices = indices.shuffle(len(slices), seed=seed)
        cycle = min(selection.cycle_length, len(slices))
        # The number of threads is given, because autotuning sometimes settles on a single one.
        records = indices.interleave(
            read, cycle, num_parallel_calls=min(parallel_reads or cycle, cycle), deterministic=True
        )
    return records.apply(tf.data.experimental.assert_cardinality(selection.num_records))


def _read_in_lanes(
    lanes: Lanes, read: _Read, seed: int | None, record_bytes: float
) -> tf.data.Dataset:
    """Returns the records of a shuffled epoch in which several runs are mixed evenly."""
    ready = min(int(_PREFETCH_BYTES / record_bytes / len(lanes.members)) + 1, 256)
    datasets = [
        tf.data.Dataset.from_tensor_slices(np.array(lane, np.int64))
        .shuffle(len(lane), seed=seed)
        .flat_map(read)
        .prefetch(ready)
        for lane in lanes.members
    ]

    def choices(round_: tf.Tensor) -> tf.Tensor:
        return tf.repeat(np.arange(len(datasets)), lanes.counts_in_round(round_))

    rounds = tf.data.Dataset.range(lanes.rounds).map(_without_autograph(choices))
    return tf.data.Dataset.choose_from_datasets(datasets, rounds.unbatch())


def _slice_reader(selection: Selection, pure_graph: bool) -> _Read:
    """Returns a function that reads each slice in the best way that is open to it.

    TensorFlow's own reader is preferred, but it can read a shard only from its start. Python
    therefore reads the slices that can skip records through an index, the slices that `classes` has
    thinned out, and the stores that TensorFlow cannot open.
    """
    slices = selection.slices
    can_open = _tensorflow_opens(slices[0].path)
    is_native = [
        can_open and part.only is None and (pure_graph or not (part.index and part.skips))
        for part in slices
    ]
    if pure_graph and not all(is_native):
        raise ValueError(
            "pure_graph cannot be combined with classes=, or with a store that TensorFlow cannot "
            "open, such as S3. Both need Python to read the records."
        )
    ways = []
    for part, native in zip(slices, is_native):
        if native:
            ways.append(_tensorflow_reader)
        elif part.index:
            ways.append(_block_reader)
        else:
            ways.append(_generator_reader)
    readers = {way: way(selection) for way in dict.fromkeys(ways)}
    if len(readers) == 1:
        return readers[ways[0]]

    def read(index: tf.Tensor) -> tf.data.Dataset:
        # The index is a tensor, so Python cannot pick the reader. All readers are chained instead,
        # and only the slice's own reader gives records: `take(-1)` takes all, and `take(0)` none.
        datasets = []
        for way, reader in readers.items():
            counts = tf.constant([-1 if used is way else 0 for used in ways], tf.int64)
            datasets.append(reader(index).take(counts[index]))
        whole, *others = datasets
        for other in others:
            whole = whole.concatenate(other)
        return whole

    return read


def _tensorflow_reader(selection: Selection) -> _Read:
    """Returns a function that reads a slice with `tf.data.TFRecordDataset`."""
    slices = selection.slices
    paths = tf.constant([os.fsencode(part.path) for part in slices])
    starts = tf.constant([part.start for part in slices], tf.int64)
    stops = tf.constant([part.stop for part in slices], tf.int64)
    compression = "GZIP" if selection.manifest["options"]["compression"] == "gzip" else ""
    # A saved iterator fits only the pipeline that it came from. Shards without an index, as release
    # 0.1.0 wrote them, therefore keep that release's pipeline, which lacks the next step.
    names_damage = any(part.index for part in slices)

    def path_in_cache(index: int) -> bytes:
        part = slices[index]
        assert part.cache
        return os.fsencode(part.cache.rehashed_path_of(part))

    def read(index: tf.Tensor) -> tf.data.Dataset:
        path = paths[index]
        if slices[0].cache:
            # Only the file's name changes, so a saved iterator fits with and without a cache.
            path = tf.ensure_shape(tf.numpy_function(path_in_cache, [index], tf.string, False), [])
        records = tf.data.TFRecordDataset(path, compression, buffer_size=1 << 18)
        if names_damage:
            # TensorFlow's error names no file. So the error is ignored, the shard ends early, and
            # the check below names it. A file that cannot be opened would be tried for ever, and
            # zipping with a range puts an end to that.
            counted = tf.data.Dataset.zip(tf.data.Dataset.range(stops[index]), records)
            records = counted.map(_drop_number).ignore_errors()
        # TensorFlow reads a GZIP file that is cut between records as a shorter file. So an element
        # that fails is put behind the file's records. `take` reaches it only if some are missing.
        behind = tf.data.Dataset.from_tensors(paths[index]).map(_fail_for_short_shard)
        return records.concatenate(behind).take(stops[index]).skip(starts[index])

    return read


def _block_reader(selection: Selection) -> _Read:
    """Returns a function that reads a slice in Python, through the shard's index.

    No state is kept in Python between the chunks, so an iterator can be checkpointed.
    """
    slices: Sequence[Slice] = selection.slices
    sizes = tf.constant([len(part) for part in slices], tf.int64)
    step = min(int(CHUNK_BYTES / selection.record_bytes) + 1, 4096)

    def fetch(index: int, position: int) -> np.ndarray:
        part = slices[index].cut(int(position), int(position) + step)
        return np.array(fetch_records(part, part.numbers()), object)

    def read(index: tf.Tensor) -> tf.data.Dataset:
        def chunk(position: tf.Tensor) -> tf.Tensor:
            records = tf.numpy_function(fetch, [index, position], tf.string, stateful=False)
            return tf.ensure_shape(records, [None])

        return tf.data.Dataset.range(0, sizes[index], step).map(_without_autograph(chunk)).unbatch()

    return read


def _generator_reader(selection: Selection) -> _Read:
    """Returns a function that reads a slice in Python, from the start of its shard."""

    def generate(index: int) -> Iterator[bytes]:
        return read_slice(selection.slices[index])

    def read(index: tf.Tensor) -> tf.data.Dataset:
        signature = tf.TensorSpec([], tf.string)
        return tf.data.Dataset.from_generator(generate, args=[index], output_signature=signature)

    return read


@_without_autograph
def _drop_number(_: tf.Tensor, record: tf.Tensor) -> tf.Tensor:
    return record


@_without_autograph
def _fail_for_short_shard(path: tf.Tensor) -> tf.Tensor:
    """Raises an error that names the shard, as soon as this element is computed."""
    cause = (
        "is damaged, cut short or not readable. It may also have been deleted, if the data set "
        "has changed since it was opened. Run `shardmill verify` to see where and why."
    )
    with tf.control_dependencies([tf.debugging.Assert(path == "", [path, cause])]):
        return tf.identity(path)


def _tensorflow_opens(path: str) -> bool:
    """Returns whether TensorFlow's own file systems may be used to read `path`."""
    if storage.options_of(path):
        return False
    scheme = path.partition("://")[0]
    has_plugin = scheme != "gs" and scheme in tf.io.gfile.get_registered_schemes()
    return has_plugin or storage.is_for_tensorflow(path)
