"""The rules by which the rows of a series become windows."""

import numpy as np
import pytest

from schemas.errors import UsageError
from transforms.sensors.windows import FATES, Cutting, SensorRows, cut_series, times_of_rows

MS = 10**6
EPOCH = 1_424_696_631_913_248_572  # A float64 cannot hold this time in nanoseconds.
ONE_SECOND = {"rate": 10, "window": 1, "hop": 1}


def sensor(milliseconds, values=None, labels=None, file_starts=()):
    """Returns rows whose one channel is, by default, their time in seconds."""
    times = np.asarray(milliseconds, np.int64)
    values = times / 1000 if values is None else np.asarray(values, float)
    labels = None if labels is None else np.asarray(labels)
    return SensorRows(EPOCH + times * MS, values.reshape(len(times), -1), labels, file_starts)


def ticks(start, stop, step=100):
    return list(range(start, stop, step))


class Cut:
    """All windows of a series, with their starts in milliseconds."""

    def __init__(self, sensors, batch_values=2**19, **options):
        series = cut_series(sensors, Cutting(**ONE_SECOND | options))
        batches = list(series.batches(batch_values))
        self.accounts = series.accounts
        self.start_ns = [int(start) for batch in batches for start in batch.start_ns]
        self.starts = [(start - EPOCH) / MS for start in self.start_ns]
        self.values = {
            name: np.array([window for batch in batches for window in batch.values[name]])
            for name in sensors
        }
        self.labels = [
            label for batch in batches if batch.labels is not None for label in batch.labels
        ]
        assert len(self.starts) == series.window_count
        for name, account in self.accounts.items():
            assert sum(getattr(account, fate) for fate in FATES) == len(sensors[name].times)


def test_the_grid_starts_where_all_sensors_have_begun():
    cut = Cut({"a": sensor(ticks(0, 3000)), "b": sensor(ticks(230, 2500, 70))})
    assert cut.start_ns == [EPOCH + 230 * MS, EPOCH + 1230 * MS]
    expected = 0.23 + np.arange(20).reshape(2, 10, 1) / 10
    for values in cut.values.values():
        np.testing.assert_allclose(values, expected, atol=1e-6)


@pytest.mark.parametrize(("gap", "starts"), [(250, [0, 1000]), (251, [751])])
def test_a_window_spans_no_gap_above_the_limit(gap, starts):
    times = [*ticks(0, 600), *ticks(500 + gap, 2100)]
    assert Cut({"a": sensor(times)}).starts == starts


@pytest.mark.parametrize(("missing", "starts"), [([5], [0, 1000]), ([5, 6], [700])])
def test_a_short_dropout_of_one_channel_is_bridged(missing, starts):
    values = np.stack([np.arange(20) / 10] * 2, axis=1)
    values[missing, 1] = np.nan
    cut = Cut({"a": sensor(ticks(0, 2000), values)})
    assert cut.starts == starts
    np.testing.assert_allclose(cut.values["a"][..., 0], cut.values["a"][..., 1], atol=1e-6)


def test_rows_are_sorted_and_the_first_of_a_repeated_time_counts():
    times = [0, 100, 400, 200, 300, 300, *ticks(500, 1000)]
    cut = Cut({"a": sensor(times, [0, 1, 4, 2, 3, 99, 5, 6, 7, 8, 9])})
    assert cut.values["a"].ravel().tolist() == list(range(10))
    account = cut.accounts["a"]
    assert (account.out_of_order, account.repeated) == (3, 1)
    assert account.largest_step_back_ns == 200 * MS


def test_a_stray_time_does_not_end_a_stretch():
    cut = Cut({"a": sensor([*ticks(9000, 9500), 0, 0, *ticks(9500, 10_000)])})
    assert (cut.starts, cut.accounts["a"].stray_time) == ([9000], 2)


@pytest.mark.parametrize(("length", "file_starts"), [(20, ()), (10, (0, 10))])
def test_two_recordings_on_one_clock_are_never_interleaved(length, file_starts):
    times = [*ticks(0, 100 * length), *ticks(50, 100 * length)]
    rows = sensor(times, [1] * length + [2] * length, file_starts=file_starts)
    windows = Cut({"a": rows}).values["a"]
    count = length // 10
    assert [set(window.ravel()) for window in windows] == [{1}] * count + [{2}] * count


def test_recordings_are_paired_in_order_or_not_at_all():
    twice = sensor(ticks(0, 2000) * 2, [1] * 20 + [2] * 20)
    paired = Cut({"a": twice, "b": twice})
    assert paired.values["a"][:, 0, 0].tolist() == paired.values["b"][:, 0, 0].tolist()
    assert len(paired.starts) == 4
    unsure = Cut({"a": twice, "b": sensor(ticks(0, 2000))})
    assert (unsure.starts, unsure.accounts["a"].no_partner) == ([], 40)


@pytest.mark.parametrize(
    ("options", "starts", "labels"),
    [
        ({}, [0, 1300], [0, 1]),
        ({"window_label": "majority"}, [0, 1000, 2000], [0, 1, 1]),
        ({"window_label": "majority", "dropped": (0,)}, [1300], [1]),
    ],
)
def test_the_label_of_a_window(options, starts, labels):
    cut = Cut({"a": sensor(ticks(0, 3000), labels=[0] * 13 + [1] * 17)}, **options)
    assert (cut.starts, cut.labels) == (starts, labels)


def test_sensors_must_agree_on_a_pure_label():
    times = ticks(0, 3000)
    cut = Cut({"a": sensor(times, labels=[0] * 30), "b": sensor(times, labels=[1] * 15 + [0] * 15)})
    assert (cut.starts, cut.accounts["b"].no_partner) == ([1500], 15)


def test_a_rate_that_is_no_whole_number_of_nanoseconds_does_not_drift():
    times = times_of_rows(np.arange(30 * 3600), 30)
    rows = SensorRows(EPOCH + times, np.arange(len(times), dtype=float)[:, None])
    cut = Cut({"a": rows}, rate=30, hop=600)
    assert cut.starts == ticks(0, 3_600_000, 600_000)
    assert cut.values["a"][-1].ravel().tolist() == list(range(90_000, 90_030))
    assert cut.accounts["a"].measured_rate == pytest.approx(30)


def test_rows_without_samples_do_not_count_for_the_rate():
    fast, slow = ticks(0, 3000, 20), ticks(5, 3000, 100)
    times = np.tile(sorted(fast + slow), 2)  # The clock goes back, so there are two recordings.
    own_times = {"fast": fast, "slow": slow, "dead": []}
    cut = Cut(
        {n: sensor(times, np.where(np.isin(times, t), 1, np.nan)) for n, t in own_times.items()}
    )
    rates = [account.measured_rate for account in cut.accounts.values()]
    assert rates == [pytest.approx(50), pytest.approx(10), None]


def test_a_window_must_have_whole_steps():
    with pytest.raises(UsageError, match=r"--window 0\.25 at --rate 10 is 2\.5 steps"):
        Cutting(10, 0.25, 1)


def spans_without_gaps(times):
    return [
        (part[0], part[-1]) for part in np.split(times, np.flatnonzero(np.diff(times) > 250) + 1)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_windows_equal_np_interp_on_irregular_rows_in_batches_of_any_size(seed):
    random = np.random.default_rng(seed)
    logs, sensors = {}, {}
    for name in "ab":
        steps = np.where(random.random(600) < 0.01, 400, random.integers(5, 90, 600))
        times, values = np.cumsum(steps), random.normal(size=600)
        logs[name] = times, values
        shuffled = np.argsort(times + random.integers(0, 100, 600), kind="stable")
        sensors[name] = sensor(times[shuffled], values[shuffled])

    cut = Cut(sensors, batch_values=int(random.integers(1, 200)), hop=0.3)

    expected = [
        start
        for first_a, last_a in spans_without_gaps(logs["a"][0])
        for first_b, last_b in spans_without_gaps(logs["b"][0])
        for start in range(max(first_a, first_b), min(last_a, last_b) - 899, 300)
    ]
    assert cut.starts == expected != []
    for name, log in logs.items():
        windows = [np.interp(start + 100 * np.arange(10), *log) for start in expected]
        np.testing.assert_allclose(cut.values[name][..., 0], windows, atol=1e-6)
