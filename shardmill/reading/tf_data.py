"""`load`: a data set as a `tf.data.Dataset`."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from shardmill import locations
from shardmill.reading.parsing import BatchParser
from shardmill.reading.selection import (
    Selection,
    read_slice,
    require_positive,
    select,
)

# Parsing is far cheaper by the batch, so records are parsed in batches even when none is asked for.
_PARSE_BATCH = 32


def load(
    path: locations.PathLike,
    split: str,
    *,
    batch_size: int | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    repeat: int | None = 1,
    drop_remainder: bool = False,
    features: Sequence[str] | None = None,
    shard: tuple[int, int] | None = None,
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
) -> tf.data.Dataset:
    """Reads a split as dicts of tensors. With no options: one unbatched, unshuffled epoch.

    Args:
        path: The data set's folder or URL.
        split: A split's name, or a pattern such as `train/*`, which mixes splits.
        batch_size: Records a batch. Features whose length varies are ragged in a batch.
        shuffle: Mix shards and records, anew each epoch.
        seed: Fixes shuffling, sampling and flips.
        repeat: The number of epochs, or None for ever.
        drop_remainder: Leave out a last, smaller batch, so that the batch size is static.
        features: The features to return; all by default.
        shard: `(index, count)`: one of `count` disjoint parts that make the whole.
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
            once, and batches kept ready. They tune themselves unless set, and change no result.

    Raises:
        DataLossError: A shard is missing or has the wrong size. Damage that shows only while
            reading raises one of `tf.errors`.
    """
    counts = {
        "batch_size": batch_size,
        "repeat": repeat,
        "num_classes": num_classes,
        "max_frames": max_frames,
        "temporal_samples": temporal_samples,
    }
    for name, count in counts.items():
        if count is not None:
            require_positive(name, count)
    selection = select(path, split, features, shard)
    parse = BatchParser(
        selection,
        features_given=features is not None,
        as_supervised=as_supervised,
        one_hot=one_hot,
        num_classes=num_classes or selection.manifest.json.get("num_classes"),
        channel_axis=channel_axis,
        max_frames=max_frames,
        temporal_samples=temporal_samples,
        augment=augment,
    )

    records = _records(selection, shuffle, seed, num_parallel_reads)
    if shuffle:
        records = records.shuffle(selection.buffer_size(shuffle_buffer), seed=seed)
    if repeat != 1:
        records = records.repeat(repeat)
    batches = records.batch(batch_size or _PARSE_BATCH, bool(batch_size) and drop_remainder)
    calls = _tuned(num_parallel_calls)
    if parse.is_random:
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
    return dataset.prefetch(_tuned(prefetch)).with_options(options)


def _tuned(value: int | None) -> int:
    return int(tf.data.AUTOTUNE) if value is None else value


def _identity(*parts: Any) -> Any:
    return parts if len(parts) > 1 else parts[0]


def _records(
    selection: Selection, shuffle: bool, seed: int | None, parallel_reads: int | None
) -> tf.data.Dataset:
    """One epoch of serialized records."""
    slices = selection.slices
    if not slices:
        return tf.data.Dataset.from_tensor_slices(tf.zeros([0], tf.string))
    paths = tf.constant([os.fsencode(part.path) for part in slices])
    starts = tf.constant([part.start for part in slices], tf.int64)
    stops = tf.constant([part.stop for part in slices], tf.int64)
    compression = "GZIP" if selection.manifest["options"]["compression"] == "gzip" else ""

    def through_tensorflow(index: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(paths[index], compression, buffer_size=1 << 18)
        # TensorFlow reads a GZIP file that is cut between records as a shorter file. The element
        # behind the file is reached only then, and costs nothing otherwise.
        behind = tf.data.Dataset.from_tensors(paths[index]).map(_report_cut)
        return records.concatenate(behind).take(stops[index]).skip(starts[index])

    def generate(index: int) -> Iterator[bytes]:
        return read_slice(slices[index])

    def through_fsspec(index: tf.Tensor) -> tf.data.Dataset:
        signature = tf.TensorSpec([], tf.string)
        return tf.data.Dataset.from_generator(generate, args=[index], output_signature=signature)

    indices = tf.data.Dataset.range(len(slices))
    if shuffle:
        indices = indices.shuffle(len(slices), seed=seed)
    read = through_tensorflow if _tensorflow_reads(slices[0].path) else through_fsspec
    cycle = min(selection.cycle_length, len(slices))
    records = indices.interleave(
        tf.autograph.experimental.do_not_convert(read),
        cycle_length=cycle,
        num_parallel_calls=min(_tuned(parallel_reads), cycle),
        deterministic=True,
    )
    return records.apply(tf.data.experimental.assert_cardinality(selection.num_records))


@tf.autograph.experimental.do_not_convert
def _report_cut(path: tf.Tensor) -> tf.Tensor:
    cause = "is cut short: it has fewer records than the manifest lists"
    with tf.control_dependencies([tf.debugging.Assert(path == "", [path, cause])]):
        return tf.identity(path)


def _tensorflow_reads(path: str) -> bool:
    scheme = path.partition("://")[0]
    has_plugin = scheme != "gs" and scheme in tf.io.gfile.get_registered_schemes()
    return has_plugin or locations.is_for_tensorflow(path)
