"""The script that a competent pandas user would write for HHAR's two phone files.

    python -m benchmarks.pandas sensors INPUT OUTPUT

It parses with pandas' fastest engine, which uses every core, and holds all rows in memory. It then
sorts, aligns, resamples, cuts, scales and shuffles, and writes GZIP TFRecords with TensorFlow. It
knows this one layout, expects no bad rows, NaN or jumps of the clock, and counts nothing.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

_FILES = {"acc": "Phones_accelerometer.csv", "gyro": "Phones_gyroscope.csv"}
_AXES = ["x", "y", "z"]
_TYPES = {
    "Creation_Time": "int64",
    **dict.fromkeys(_AXES, "float32"),
    **dict.fromkeys(("User", "Device", "gt"), "category"),
}
_STEP_NS, _MAX_GAP_NS = 20_000_000, 250_000_000
_STEPS, _HOP = 100, 50
_SHARDS = 4


def main(job: str, source: str, output: str) -> None:
    assert job == "sensors"
    acc, gyro = (_stretches_by_series(Path(source) / name) for name in _FILES.values())
    rows, parts = [], []
    for user, device in sorted(acc.keys() & gyro.keys()):
        for label, starts, windows in _cut(acc[user, device], gyro[user, device]):
            rows += [(label, user, device, start) for start in starts]
            parts.append(windows)
    table = pd.DataFrame(rows, columns=["label", "group", "series", "start_ns"])
    table["label"] = pd.factorize(table["label"], sort=True)[0]
    values = np.concatenate(parts)
    values -= values.mean(axis=(0, 1), dtype=np.float64)
    values /= values.std(axis=(0, 1), dtype=np.float64)
    _write(table.sample(frac=1, random_state=0), values, Path(output))


def _stretches_by_series(path: Path) -> dict[tuple[str, str], list[pd.DataFrame]]:
    """Returns the runs of rows that have one label and no gap, by user and device."""
    table = pd.read_csv(
        path, engine="pyarrow", usecols=list(_TYPES), dtype=_TYPES, keep_default_na=False
    )
    found = {}
    for series, rows in table.groupby(["User", "Device"], observed=True):
        rows = rows.sort_values("Creation_Time", kind="stable")
        steps = np.diff(rows["Creation_Time"], prepend=0)
        rows, steps = rows[steps > 0], steps[steps > 0]
        begins = (steps > _MAX_GAP_NS) | (rows["gt"] != rows["gt"].shift())
        runs = (run for _, run in rows.groupby(begins.cumsum()))
        found[series] = [run for run in runs if run["gt"].iloc[0] != "null"]
    return found


def _cut(
    acc: list[pd.DataFrame], gyro: list[pd.DataFrame]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields each shared stretch's label, its windows' starts, and float32 [windows, steps, 6]."""
    gyro_spans = [(_span(other), other) for other in gyro]
    for one in acc:
        label, first, last = _span(one)
        for (other_label, other_first, other_last), other in gyro_spans:
            start, end = max(first, other_first), min(last, other_last)
            if label != other_label or end - start < (_STEPS - 1) * _STEP_NS:
                continue
            grid = np.arange(0, end - start + 1, _STEP_NS)
            channels = [
                np.interp(grid, run["Creation_Time"].to_numpy() - start, run[axis].to_numpy())
                for run in (one, other)
                for axis in _AXES
            ]
            steps = np.arange(0, len(grid) - _STEPS + 1, _HOP)[:, None] + np.arange(_STEPS)
            yield label, start + grid[steps[:, 0]], np.stack(channels, 1, dtype=np.float32)[steps]


def _span(run: pd.DataFrame) -> tuple[str, int, int]:
    return run["gt"].iloc[0], run["Creation_Time"].iloc[0], run["Creation_Time"].iloc[-1]


def _write(shuffled: pd.DataFrame, values: np.ndarray, output: Path) -> None:
    """Writes a record for each row of the table, whose index gives the window in `values`."""
    output.mkdir(parents=True)
    options = tf.io.TFRecordOptions("GZIP", compression_level=1)
    for shard in range(_SHARDS):
        with tf.io.TFRecordWriter(str(output / f"train-{shard:05}.tfrecord.gz"), options) as writer:
            for number, label, group, series, start in shuffled.iloc[shard::_SHARDS].itertuples():
                example = tf.train.Example()
                features = example.features.feature
                features["acc"].float_list.value.extend(values[number, :, :3].ravel().tolist())
                features["gyro"].float_list.value.extend(values[number, :, 3:].ravel().tolist())
                features["label"].int64_list.value.append(label)
                features["group"].bytes_list.value.append(group.encode())
                features["series"].bytes_list.value.append(series.encode())
                features["start_ns"].int64_list.value.append(start)
                writer.write(example.SerializeToString())


if __name__ == "__main__":
    main(*sys.argv[1:])
