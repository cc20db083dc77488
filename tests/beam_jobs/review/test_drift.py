"""Seeded trials of the drift score. `pytest -s` prints the rates."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from beam_jobs import Audio, Feature, Yt8m
from beam_jobs.review import drift
from schemas import har
from tests.outputs import decoded
from transforms.analyze.measurement import measurement_of
from transforms.decode import totals

TRIALS = 100  # for each size of a night


@dataclasses.dataclass
class Pool:
    features: dict
    columns: dict
    labels: list

    def sample(self, rows, spoil=None):
        features, columns = self.features, {n: column[rows] for n, column in self.columns.items()}
        if spoil:
            features, columns = spoil(features, columns)
        counts = Counter(str(label) for row in rows for label in self.labels[row])
        split = {"num_records": len(rows), "label_counts": counts}
        found = measurement_of(totals.of_records(features, columns), features)
        return drift.sample_of([split], len(rows), found)

    def worst_scores(self, size, spoil=None, trials=TRIALS, as_format_1=False):
        """The night and the analyzed records are disjoint draws."""
        for trial in range(trials):
            order = np.random.default_rng([size, trial]).permutation(len(self.labels))
            old, new = self.sample(order[size:][:200]), self.sample(order[:size], spoil)
            if as_format_1:
                old.measurement.records.clear()
            scores = [score.value for score in drift.feature_scores(old, new).values()]
            yield max(*scores, drift.label_score(old, new)[0])


def pool_of(found, label):
    records = [record for split in found.splits.values() for record in split]
    features = found.plan.schema.analyzed
    columns = {name: np.stack([record[name] for record in records]) for name in features}
    return Pool(features, columns, [np.ravel(record[label]) for record in records])


@pytest.fixture(scope="module")
def audioset(real_data):
    return pool_of(decoded(Yt8m, real_data / "audioset", views="all"), "labels")


@pytest.fixture(scope="module")
def digits(real_data):
    options = {"sample_rate": 8000, "duration": 0.3, "frame_length": 64, "frame_step": 256}
    return pool_of(decoded(Audio, real_data / "audio" / "digits", **options), "label")


@pytest.fixture(scope="module")
def sensors():
    """Activities differ a hundredfold in how much the phone moves. It lies any way up."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 6, 300)
    motion = (np.array([1, 0.02, 0.03, 2, 2, 2.5])[labels] * random.lognormal(0, 0.4, 300))[
        :, None, None
    ]
    gravity = np.tile(random.normal([0, 3, 7], 3, (300, 1, 3)), 4)
    masks = (np.arange(20) < random.integers(10, 21, (300, 1))).astype(np.int64)
    columns = {
        "acc": np.float32(gravity + motion * random.normal(size=(300, 20, 12))),
        "gyro": np.float32(0.3 * motion * random.normal(size=(300, 20, 12))),
        "acc_mask": masks,
        "gyro_mask": masks,
    }
    features = {f.name: f for f in har.features(20, 24, "steps") if f.analyzed}
    return Pool(features, columns, labels[:, None])


@pytest.fixture(scope="module")
def scalars():
    random = np.random.default_rng(0)
    columns = {
        "x": np.float32(random.normal(5, 1, 400)),
        "y": np.float32(random.exponential(1, 400)),
    }
    return Pool({n: Feature(n) for n in columns}, columns, random.zipf(1.5, (400, 1)))


@pytest.mark.parametrize(
    ("name", "sizes", "as_format_1"),
    [
        ("audioset", (1, 3, 10, 30, 100), False),
        ("audioset", (1, 10, 100), True),
        ("digits", (1, 5, 15), False),
        ("sensors", (1, 3, 10, 30, 100), False),
        ("scalars", (1, 3, 10, 30, 100), False),
    ],
)
def test_under_one_percent_of_healthy_nights_warn(request, name, sizes, as_format_1):
    pool = request.getfixturevalue(name)
    scores = np.array([list(pool.worst_scores(n, as_format_1=as_format_1)) for n in sizes])
    print(name, dict(zip(sizes, (scores > drift.LIMIT).sum(1).tolist())), scores.max(1).round(2))
    assert (scores > drift.LIMIT).mean() < 0.01


def dead(features, columns):
    return features, columns | {name: 0 * columns[name] for name in features}


def stuck(features, columns):
    return features, columns | {n: columns[n][[0] * len(columns[n])] for n in features}


def one_dead_channel(features, columns):
    return features, columns | {"acc": columns["acc"] * (np.arange(12) != 1)}


def with_range(factor):
    def spoil(features, columns):
        scaled = {
            name: dataclasses.replace(f, scale=f.scale * factor, offset=f.offset * factor)
            for name, f in features.items()
        }
        return scaled, columns

    return spoil


def swapped(features, columns):
    return features, columns | {"acc": columns["gyro"], "gyro": columns["acc"]}


@pytest.mark.parametrize(
    ("name", "spoil", "sizes"),
    [
        ("audioset", dead, (1, 3, 10, 100)),
        ("audioset", stuck, (5, 10, 100)),
        ("audioset", with_range(2), (3, 10, 100)),
        ("audioset", with_range(0.5), (10, 100)),
        ("sensors", dead, (1, 10, 100)),
        ("sensors", one_dead_channel, (30, 100)),
        ("sensors", swapped, (1, 10, 100)),
    ],
)
def test_a_faulty_night_always_warns(request, name, spoil, sizes):
    pool = request.getfixturevalue(name)
    lowest = [min(pool.worst_scores(size, spoil, trials=50)) for size in sizes]
    print(name, spoil.__name__, dict(zip(sizes, np.round(lowest, 2).tolist())))
    assert min(lowest) > drift.LIMIT


def test_a_rare_channel_may_be_zero_all_night():
    classes = np.random.default_rng(0).integers(0, 40, 400)
    features = {"x": Feature("x", shape=(40,), axes=("channel",))}
    pool = Pool(features, {"x": np.eye(40, dtype=np.float32)[classes]}, classes[:, None] % 2)
    assert max(max(pool.worst_scores(size, trials=30)) for size in (10, 100)) < drift.LIMIT
