"""`load`: a data set as a `tf.data.Dataset`."""

import os
from collections.abc import Callable, Iterator, Sequence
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

# Parsing is far cheaper by the batch, so records are parsed in batches even when none is asked for.
_PARSE_BATCH = 32


@one_or_several
def load(
    path: storage.PathLike,
    split: str,
    *,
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
    augment: bool = False,
    shuffle_buffer: int | None = None,
    num_parallel_reads: int | None = None,
    num_parallel_calls: int | None = None,
    prefetch: int | None = None,
    pure_graph: bool = False,
) -> tf.data.Dataset:
    """Reads a split as dicts of tensors. With no options: one unbatched, unshuffled epoch.

    Args:
        path: The data set's folder or URL.
        split: A split's name, a pattern such as `train/*`, which mixes splits, a slice such as
            `train[:90%]`, or a sum of these with `+`. A list of them gives a list of data sets.
        batch_size: Records a batch. Features whose length varies are ragged in a batch.
        shuffle: Mix shards and records, anew each epoch.
        seed: Fixes shuffling, sampling and flips.
        repeat: The number of epochs, or None for ever.
        epoch: The first epoch's number. With a seed, each number has its own order and draws,
            which are not those that `repeat` reaches.
        drop_remainder: Leave out a last, smaller batch, so that the batch size is static.
        features: The features to return; all by default.
        classes: Labels or names of the classes to keep, which are numbered anew in this order.
        shard: `(index, count)`: one of `count` disjoint parts that make the whole. A list of such
            pairs takes a part of a part.
        equal_parts: Give all parts the same length, by leaving out fewer than `count` records.
        as_supervised: Give `(inputs, label)`. The inputs are `features`, or else the analyzed
            features: a tensor if there is one, a dict if there are several.
        one_hot: Labels as float32 one-hot vectors, or multi-hot for a list of labels.
        num_classes: The length of those vectors; by default the manifest's.
        channel_axis: Add a last axis of size 1 to analyzed features that have no channel axis.
        max_frames: Cut a time axis of varying length to this, or pad it with zeros.
        temporal_samples: Draw this many real steps of the time axis, in their order.
        augment: Flip along the axes `y` and `x`, each with probability one half.
        shuffle_buffer: The records to shuffle among; 10,000 or 256 MiB by default.
        num_parallel_reads, num_parallel_calls, prefetch: Shards read at once, batches parsed at
            once, and batches kept ready. By default all open shards are read, and the other two
            tune themselves. They change no result.
        pure_graph: Call no Python for what `shard` or a slice skips, but inflate it. For an input
            pipeline that runs in another process.

    Raises:
        DataLossError: A shard is missing or has the wrong size. Damage that shows only while
            reading raises one of `tf.errors`.
    """
    for name, count in {"batch_size": batch_size, "repeat": repeat}.items():
        if count is not None:
            require_count(name, count)
    if require_count("epoch", epoch, 0) and seed is not None:
        seed = int(np.random.PCG64([int(seed) % 2**64, epoch]).random_raw() >> 33)
    selection = select(path, split, features, shard, equal_parts, classes)
    options = ExampleOptions(
        selection,
        features_given=features is not None,
        as_supervised=as_supervised,
        one_hot=one_hot,
        num_classes=num_classes,
        channel_axis=channel_axis,
        max_frames=max_frames,
        temporal_samples=temporal_samples,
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
    dataset = batches.map(tf.autograph.experimental.do_not_convert(parse), calls, True)
    if batch_size is None:
        # The map turns what is left of a ragged batch into the plain tensor that it is.
        dataset = dataset.unbatch().map(tf.autograph.experimental.do_not_convert(_identity))
        if repeat is None and selection.num_records:
            total = tf.data.INFINITE_CARDINALITY
        else:
            total = selection.num_records * (repeat or 0)
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(total))

    options = tf.data.Options()
    policies = tf.data.experimental.AutoShardPolicy
    options.experimental_distribute.auto_shard_policy = policies.OFF if shard else policies.DATA
    return dataset.prefetch(_or_autotune(prefetch)).with_options(options)


def _or_autotune(value: int | None) -> int:
    return int(tf.data.AUTOTUNE) if value is None else value


def _identity(*parts: Any) -> Any:
    return parts if len(parts) > 1 else parts[0]


# An epoch of serialized records as a `tf.data.Dataset`.


_Read = Callable[[tf.Tensor], tf.data.Dataset]  # a slice's records, from its index
_PREFETCH_BYTES = 32 << 20  # that all lanes together read ahead
_without_autograph = tf.autograph.experimental.do_not_convert


def one_epoch(
    selection: Selection,
    shuffle: bool,
    seed: int | None,
    parallel_reads: int | None,
    pure_graph: bool,
) -> tf.data.Dataset:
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
        # Left to tune itself, it sometimes settles on one thread.
        records = indices.interleave(
            read, cycle, num_parallel_calls=min(parallel_reads or cycle, cycle), deterministic=True
        )
    return records.apply(tf.data.experimental.assert_cardinality(selection.num_records))


def _read_in_lanes(
    lanes: Lanes, read: _Read, seed: int | None, record_bytes: float
) -> tf.data.Dataset:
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
    """TensorFlow reads a shard only from its start, so Python takes the slices that skip."""
    slices = selection.slices
    can_open = _tensorflow_opens(slices[0].path)
    is_native = [
        can_open and part.only is None and (pure_graph or not (part.index and part.skips))
        for part in slices
    ]
    if pure_graph and not all(is_native):
        raise ValueError("pure_graph goes neither with classes= nor with a store such as S3")
    ways = [
        _tensorflow_reader if native else _block_reader if part.index else _generator_reader
        for part, native in zip(slices, is_native)
    ]
    reads = {way: way(selection) for way in dict.fromkeys(ways)}
    if len(reads) == 1:
        return reads[ways[0]]

    def read(index: tf.Tensor) -> tf.data.Dataset:
        whole, *others = (
            own(index).take(tf.constant([-(w is way) for w in ways], tf.int64)[index])
            for way, own in reads.items()
        )
        for other in others:
            whole = whole.concatenate(other)
        return whole

    return read


def _tensorflow_reader(selection: Selection) -> _Read:
    slices = selection.slices
    paths = tf.constant([os.fsencode(part.path) for part in slices])
    starts = tf.constant([part.start for part in slices], tf.int64)
    stops = tf.constant([part.stop for part in slices], tf.int64)
    compression = "GZIP" if selection.manifest["options"]["compression"] == "gzip" else ""
    # A saved iterator fits only the pipeline that it came from, so format 1's stays as it is.
    names_damage = any(part.index for part in slices)

    def read(index: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(paths[index], compression, buffer_size=1 << 18)
        if names_damage:
            # TensorFlow's error names no file, so it only ends the shard. Opening one is tried
            # again and again, until the range ends.
            counted = tf.data.Dataset.zip(tf.data.Dataset.range(stops[index]), records)
            records = counted.map(_drop_number).ignore_errors()
        # TensorFlow reads a GZIP file that is cut between records as a shorter file. The element
        # behind the file is reached only then, and costs nothing otherwise.
        behind = tf.data.Dataset.from_tensors(paths[index]).map(_fail_for_short_shard)
        return records.concatenate(behind).take(stops[index]).skip(starts[index])

    return read


def _block_reader(selection: Selection) -> _Read:
    """It keeps no state in Python, so an iterator can be saved."""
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
    cause = "is damaged, cut short or not readable. `shardmill verify` tells where and why"
    with tf.control_dependencies([tf.debugging.Assert(path == "", [path, cause])]):
        return tf.identity(path)


def _tensorflow_opens(path: str) -> bool:
    scheme = path.partition("://")[0]
    has_plugin = scheme != "gs" and scheme in tf.io.gfile.get_registered_schemes()
    return has_plugin or storage.is_for_tensorflow(path)
