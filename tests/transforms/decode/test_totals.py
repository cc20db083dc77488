import numpy as np
import pytest

from beam_jobs import Feature
from transforms import columns as cols
from transforms.analyze.measurement import measurement_of
from transforms.decode import totals

RAW = {"encoding": "raw", "stored_dtype": "uint8", "scale": (0.5, -2.0), "offset": (1e6, 3.0)}
VALUES = np.random.default_rng(0).integers(0, 9, (40, 6, 2))
LENGTHS = np.arange(40) % 7


@pytest.mark.parametrize("varies", [False, True])
def test_channels_and_records_agree_with_masked_float64(varies, monkeypatch):
    monkeypatch.setattr(totals, "_SLICE_VALUES", 50)
    feature = Feature("x", shape=(None if varies else 6, 2), length="n", nodata=4, **RAW)
    given = [record[:n] for record, n in zip(VALUES, LENGTHS)] if varies else VALUES
    columns = {"x": cols.as_column(feature, given), "n": LENGTHS}
    halves = (totals.of_records({"x": feature}, cols.take(columns, s)) for s in np.s_[:9, 9:])
    found = measurement_of(totals.merge(*halves), {"x": feature})

    hidden = (VALUES == 4) | (np.arange(6) >= LENGTHS[:, None])[..., None]
    real = np.ma.array(VALUES * RAW["scale"] + RAW["offset"], mask=hidden)
    for key in ("count", "min", "max", "mean", "std"):
        assert found.statistics["x"][key] == pytest.approx(getattr(real, key)(), rel=1e-9)
        by_channel = getattr(real.reshape(-1, 2), key)(axis=0).tolist()
        assert found.statistics["x"]["per_channel"][key] == pytest.approx(by_channel, rel=1e-9)
    means, spreads = real.mean((1, 2)).compressed(), real.std((1, 2)).compressed() ** 0.5
    assert found.records["x"]["count"] == len(means) < 40
    assert found.records["x"]["mean"] == pytest.approx([means.mean(), means.std()])
    assert found.records["x"]["spread"] == pytest.approx([spreads.mean(), spreads.std()], rel=1e-4)
