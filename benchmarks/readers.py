"""Read a data set with one tool, to time it or to hand over its values.

Usage: python -m benchmarks.readers time READER DATA_SET WORKERS
       python -m benchmarks.readers sample PEER DATA_SET EVERY OUTPUT

Each tool has an environment of its own, so it is imported only where it is used. For a peer, start
this module with `Peers.python`, which keeps the tool off the network.
"""

import json
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

_BATCH_SIZE = 256
_Epochs = Callable[[int], Iterable[Any]]  # from an epoch's number to its shuffled batches


def _iter_examples(folder: str, _: int) -> _Epochs:
    import shardmill

    return lambda epoch: shardmill.iter_examples(
        folder, "train", batch_size=_BATCH_SIZE, shuffle=True, seed=0, epoch=epoch
    )


def _load(folder: str, _: int) -> _Epochs:
    import shardmill

    dataset = shardmill.load(folder, "train", batch_size=_BATCH_SIZE, shuffle=True, seed=0)
    return lambda _: dataset


def _hf(folder: str, _: int) -> _Epochs:
    dataset = _open("hf", folder)
    return lambda epoch: dataset.shuffle(seed=epoch, keep_in_memory=True).iter(_BATCH_SIZE)


def _litdata(folder: str, workers: int) -> _Epochs:
    import litdata

    dataset = litdata.StreamingDataset(folder, shuffle=True)
    loader = litdata.StreamingDataLoader(
        dataset, batch_size=_BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda _: loader


def _mosaic(folder: str, workers: int) -> _Epochs:
    import streaming

    dataset = streaming.StreamingDataset(local=folder, shuffle=True, batch_size=_BATCH_SIZE)
    loader = streaming.StreamingDataLoader(
        dataset, batch_size=_BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda _: loader


_READERS = {
    "iter_examples": _iter_examples,
    "load": _load,
    "hf": _hf,
    "litdata": _litdata,
    "mosaic": _mosaic,
}


def _open(peer: str, folder: str) -> Any:
    """Returns a peer's data set as a sequence of records."""
    if peer == "hf":
        import datasets

        return datasets.load_from_disk(folder).with_format("numpy")
    if peer == "litdata":
        import litdata

        return litdata.StreamingDataset(folder)
    import streaming

    return streaming.LocalDataset(folder)


def print_second_epoch(reader: str, folder: str, workers: str) -> None:
    """Prints as JSON how many spectrograms the second epoch has, and its seconds."""
    batches_of = _READERS[reader](folder, int(workers))
    for epoch in range(2):
        began = time.perf_counter()
        count = sum(len(batch["stft"]) for batch in batches_of(epoch))
        seconds = time.perf_counter() - began
    print(json.dumps([count, seconds]))


def save_sample(peer: str, folder: str, every: str, output: str) -> None:
    """Pickles, for each view, the ids of all records and the values of one record in `every`."""
    views: dict[str, tuple[list[bytes], dict[bytes, dict[str, Any]]]] = {}
    for record in _open(peer, folder):
        ids, sample = views.setdefault(str(record.get("view", "train")), ([], {}))
        ids.append(name := str(record["id"]).encode())
        if zlib.crc32(name) % int(every) == 0:
            sample[name] = {key: np.array(value) for key, value in record.items()} | {"id": name}
    Path(output).write_bytes(pickle.dumps(views))


if __name__ == "__main__":
    actions: dict[str, Callable[..., None]] = {"time": print_second_epoch, "sample": save_sample}
    actions[sys.argv[1]](*sys.argv[2:])
