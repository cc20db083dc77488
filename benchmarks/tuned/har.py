"""One process inflates the tarball into shared memory, and the others parse it with Arrow."""

import itertools
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from isal import igzip

from benchmarks.tuned.passes import IN_FLIGHT, Batch, Job, convert, range_of
from shardmill.format.features import Feature

_FEATURES = [
    Feature("id", "string"),
    Feature("label", "int64"),
    Feature("length", "int64"),
    *(Feature(name, "float32", (20, 60)) for name in ("acc", "gyro")),
]
_WIDTH = 2406
_BATCH = 32
_SLOT_BYTES = 8 << 20
_SLOTS = mmap.mmap(-1, IN_FLIGHT * _SLOT_BYTES)  # the workers inherit it

_Member = tuple[bytes, int, int]  # its name, and where it starts and stops in `_SLOTS`


def main(source: Path, output: Path) -> None:
    convert(Job(_FEATURES, _decode, scaled=True), _members(source), output)


def _members(source: Path) -> Iterator[list[_Member]]:
    """A slot's worth at a time. `tarfile` would double the work of this, the one serial part."""
    view, rest = memoryview(_SLOTS), b""
    with igzip.open(source) as stream:  # which checks the CRC at its end
        for at in itertools.cycle(range(0, len(_SLOTS), _SLOT_BYTES)):
            view[at : at + len(rest)] = rest
            if not (fresh := stream.readinto(view[at + len(rest) : at + _SLOT_BYTES])):
                break
            end, members = at + len(rest) + fresh, []
            while at + 512 <= end:
                header = _SLOTS[at : at + 512]
                size = int(header[124:136].strip(b"\0 ") or b"0", 8)
                if (following := at + 512 + -(-size // 512) * 512) > end:
                    break
                if header[156] in b"Lx" or header[345]:
                    raise ValueError(f"{source} has a long name or an extended header")
                if (name := header[:100].rstrip(b"\0")).endswith(b".csv"):
                    members.append((name, at + 512, at + 512 + size))
                at = following
            rest = _SLOTS[at:end]
            yield members
    if rest:
        raise ValueError(f"{source} is cut, or has a member of over {_SLOT_BYTES:,} bytes")


def _decode(members: list[_Member]) -> Iterator[Batch]:
    splits: dict[str, list[_Member]] = {}
    for member in members:
        splits.setdefault(member[0].split(b"/")[-2].decode(), []).append(member)
    for split, own in splits.items():
        for start in range(0, len(own), _BATCH):
            batch = own[start : start + _BATCH]
            values = _numbers(batch)
            steps = values[:, :2400].reshape(-1, 20, 120)
            real = np.asarray(steps.any(axis=2))
            sensors = {"acc": steps[:, :, :60].copy(), "gyro": steps[:, :, 60:].copy()}
            columns = {
                "id": [name for name, _, _ in batch],
                "label": values[:, 2400:].argmax(axis=1),
                "length": real.sum(axis=1),
            }
            ranges = {n: range_of(v[real]) for n, v in sensors.items() if split == "train"}
            yield Batch(split, columns | sensors, ranges, real)


def _numbers(members: list[_Member]) -> np.ndarray:
    """Arrow casts the cells where they lie, with the commas masked as nulls."""
    view = memoryview(_SLOTS)
    lines = [view[start : stop - (view[stop - 1] == ord("\n"))] for _, start, stop in members]
    data = b",".join([*lines, b""])
    commas = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(","))
    offsets = np.zeros(2 * len(commas) + 1, np.int32)
    offsets[1::2], offsets[2::2] = commas, commas + 1
    buffers = [pa.py_buffer(part) for part in (b"\x55" * (len(commas) // 4 + 1), offsets, data)]
    cells = pc.cast(pa.Array.from_buffers(pa.binary(), 2 * len(commas), buffers), pa.float32())
    values = np.frombuffer(cells.buffers()[1], np.float32, 2 * len(commas))
    return np.ascontiguousarray(values[::2]).reshape(len(members), _WIDTH)
