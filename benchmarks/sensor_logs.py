"""Writes seeded logs in the form of HHAR's two phone files. 27 million rows are about 2.5 GB."""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

_USERS = "abcdefghi"
# Each model has two devices and a rate in Hz. As in HHAR, the slowest model has no gyroscope.
_RATES = {"nexus4": 200, "s3": 150, "s3mini": 100, "samsungold": 50}
_MODELS = {"accelerometer": list(_RATES), "gyroscope": list(_RATES)[:-1]}
_LABELS = ("stand", "sit", "walk", "stairsup", "stairsdown", "bike", "null")
_HEADER = b"Index,Arrival_Time,Creation_Time,x,y,z,User,Model,Device,gt\n"
_FIRST_NS = 1_424_696_631_913_248_572


def write_logs(folder: Path, rows: int) -> None:
    """Writes `Phones_accelerometer.csv` and `Phones_gyroscope.csv`, with about `rows` in all."""
    folder.mkdir(parents=True, exist_ok=True)
    rates = [_RATES[model] for models in _MODELS.values() for model in models]
    seconds = rows / (len(_USERS) * 2 * sum(rates))
    options = csv.WriteOptions(include_header=False, quoting_style="none")
    for sensor, models in _MODELS.items():
        with (folder / f"Phones_{sensor}.csv").open("wb") as file:
            file.write(_HEADER)
            for user, model, number in itertools.product(_USERS, models, (1, 2)):
                table = _series(sensor, user, model, f"{model}_{number}", seconds)
                csv.write_csv(table, file, options)


def _series(sensor: str, user: str, model: str, device: str, seconds: float) -> pa.Table:
    """Returns what one sensor of one device logged for one user.

    Each activity lasts up to two minutes, of which the last tenth has the label `null`. After every
    second activity, the log pauses for 5 s. The times are uneven, one row in 2,000 repeats the time
    before it, and one row in 16 is written up to 0.3 s late.
    """
    random = np.random.default_rng(list(f"{sensor} {user} {device}".encode()))
    rate = _RATES[model]
    count = int(seconds * rate)
    elapsed = (np.arange(count) + random.uniform(0, 0.5, count)) / rate
    repeats = np.flatnonzero(random.random(count - 1) < 1 / 2000)
    elapsed[repeats + 1] = elapsed[repeats]
    activities, progress = np.divmod(elapsed / min(seconds / 2, 120), 1)
    labels = np.where(progress < 0.9, (activities + _USERS.index(user)) % 6, 6).astype(np.int8)
    elapsed += 5 * (activities // 2)

    delays = np.where(random.random(count) < 1 / 16, random.uniform(0, 0.3, count), 0)
    order = np.argsort(elapsed + delays, kind="stable")
    elapsed, delays, labels = elapsed[order], delays[order], labels[order]
    times = _FIRST_NS + _USERS.index(user) * 10**13 + (elapsed * 1e9).astype(np.int64)
    columns = {
        "Index": np.arange(count),
        "Arrival_Time": times // 10**6 + (delays * 1000).astype(np.int64),
        "Creation_Time": times,
    }
    for phase, axis in enumerate("xyz"):
        wave = (1 + labels) / 2 * np.sin(elapsed * (3 + 2 * labels) + phase)
        columns[axis] = (wave + random.normal(0, 0.3, count)).astype(np.float32)
    for title, name in {"User": user, "Model": model, "Device": device}.items():
        columns[title] = pa.repeat(name, count)
    return pa.table(columns | {"gt": pa.array(_LABELS).take(labels)})
