"""`load`: a data set as a `tf.data.Dataset`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill import storage
from shardmill.reading.form import Form
from shardmill.reading.records.parts import Part
from shardmill.reading.selection import (
    require_count,
    select,
)
from shardmill.reading.several import one_or_several
from shardmill.reading.tensors.epochs import one_epoch
from shardmill.reading.tensors.parsing import parse_batch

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
    shard: Part | None = None,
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
    form = Form(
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
        return parse_batch(form, *batch)

    records = one_epoch(selection, shuffle, seed, num_parallel_reads, pure_graph)
    if shuffle:
        records = records.shuffle(selection.buffer_size(shuffle_buffer), seed=seed)
    if repeat != 1:
        records = records.repeat(repeat)
    batches = records.batch(batch_size or _PARSE_BATCH, bool(batch_size) and drop_remainder)
    calls = _tuned(num_parallel_calls)
    if form.is_random:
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
