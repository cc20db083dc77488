"""An epoch of serialized records as a `tf.data.Dataset`."""

import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from shardmill import storage
from shardmill.reading.records import fetching
from shardmill.reading.records.order import Lanes
from shardmill.reading.records.slices import Slice
from shardmill.reading.selection import Selection

_Read = Callable[[tf.Tensor], tf.data.Dataset]  # a slice's records, from its index
_READY_BYTES = 32 << 20  # that all lanes together read ahead
_as_it_is = tf.autograph.experimental.do_not_convert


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
    read = _as_it_is(_reader(selection, pure_graph))
    if shuffle and (lanes := selection.lanes):
        records = _in_lanes(lanes, read, seed, selection.record_bytes)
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


def _in_lanes(lanes: Lanes, read: _Read, seed: int | None, record_bytes: float) -> tf.data.Dataset:
    ready = min(int(_READY_BYTES / record_bytes / len(lanes.members)) + 1, 256)
    datasets = [
        tf.data.Dataset.from_tensor_slices(np.array(lane, np.int64))
        .shuffle(len(lane), seed=seed)
        .flat_map(read)
        .prefetch(ready)
        for lane in lanes.members
    ]

    def choices(round_: tf.Tensor) -> tf.Tensor:
        return tf.repeat(np.arange(len(datasets)), lanes.takes(round_))

    rounds = tf.data.Dataset.range(lanes.rounds).map(_as_it_is(choices))
    return tf.data.Dataset.choose_from_datasets(datasets, rounds.unbatch())


def _reader(selection: Selection, pure_graph: bool) -> _Read:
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
        _through_tensorflow if native else _by_blocks if part.index else _from_a_generator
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


def _through_tensorflow(selection: Selection) -> _Read:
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
            records = counted.map(_second).ignore_errors()
        # TensorFlow reads a GZIP file that is cut between records as a shorter file. The element
        # behind the file is reached only then, and costs nothing otherwise.
        behind = tf.data.Dataset.from_tensors(paths[index]).map(_report_short)
        return records.concatenate(behind).take(stops[index]).skip(starts[index])

    return read


def _by_blocks(selection: Selection) -> _Read:
    """It keeps no state in Python, so an iterator can be saved."""
    slices: Sequence[Slice] = selection.slices
    sizes = tf.constant([len(part) for part in slices], tf.int64)
    step = min(int(fetching.CHUNK_BYTES / selection.record_bytes) + 1, 4096)

    def fetch(index: int, position: int) -> np.ndarray:
        part = slices[index].cut(int(position), int(position) + step)
        return np.array(fetching.fetch(part, part.numbers()), object)

    def read(index: tf.Tensor) -> tf.data.Dataset:
        def chunk(position: tf.Tensor) -> tf.Tensor:
            records = tf.numpy_function(fetch, [index, position], tf.string, stateful=False)
            return tf.ensure_shape(records, [None])

        return tf.data.Dataset.range(0, sizes[index], step).map(_as_it_is(chunk)).unbatch()

    return read


def _from_a_generator(selection: Selection) -> _Read:
    def generate(index: int) -> Iterator[bytes]:
        return fetching.read_slice(selection.slices[index])

    def read(index: tf.Tensor) -> tf.data.Dataset:
        signature = tf.TensorSpec([], tf.string)
        return tf.data.Dataset.from_generator(generate, args=[index], output_signature=signature)

    return read


@_as_it_is
def _second(_: tf.Tensor, record: tf.Tensor) -> tf.Tensor:
    return record


@_as_it_is
def _report_short(path: tf.Tensor) -> tf.Tensor:
    cause = "is damaged, cut short or not readable. `shardmill verify` tells where and why"
    with tf.control_dependencies([tf.debugging.Assert(path == "", [path, cause])]):
        return tf.identity(path)


def _tensorflow_opens(path: str) -> bool:
    scheme = path.partition("://")[0]
    has_plugin = scheme != "gs" and scheme in tf.io.gfile.get_registered_schemes()
    return has_plugin or storage.is_for_tensorflow(path)
