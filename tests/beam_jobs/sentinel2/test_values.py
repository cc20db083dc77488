"""Tests the warnings about a scene's values, and values that are negative or end in .5."""

import numpy as np
import pytest
import rasterio

from beam_jobs import JobError, Sentinel2
from tests.inputs import write_raster
from tests.outputs import decoded
from transforms.sentinel2 import reflectances

TERMS = (500000, 10, 0, 5000000, 0, -10)
RAMP = np.arange(36).reshape(6, 6)
USUAL = ["B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B10", "B11", "B12"]
EUROSAT = ["B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B9", "B10", "B11", "B12", "B8A"]
# These are typical spectra in the usual order. Level-2A has no B10.
SPECTRA = {
    "lake, 1C": [1089, 792, 584, 331, 271, 228, 214, 174, 162, 67, 8, 42, 28],
    "lake, 2A": [90, 110, 150, 60, 40, 12, 15, 8, 3, 1, 0, 20, 16],
    "snow, 1C": [9300, 9200, 8700, 9100, 9100, 8900, 8600, 8200, 8000, 5500, 900, 500, 550],
    "snow, 2A": [13000, 13500, 13400, 13300, 13200, 12800, 12000, 12100, 11400, 11500, 0, 90, 120],
    "high cloud, 1C": [
        8000,
        7900,
        7500,
        8000,
        8000,
        8200,
        8300,
        8100,
        8400,
        7000,
        5500,
        2500,
        2900,
    ],
    "cloud, 2A": [9000, 9100, 8800, 8600, 9000, 8800, 8700, 9000, 8600, 16000, 0, 6000, 4500],
    "rainforest, 1C": [1150, 850, 700, 400, 700, 2200, 2900, 2800, 3300, 250, 5, 1400, 500],
    "burnt land, 2A": [300, 350, 420, 500, 560, 600, 680, 700, 740, 760, 0, 1500, 1900],
}


def warned(source, **options):
    seen = decoded(Sentinel2, source, **options).ledger.seen
    return {warning.code: warning.message for warning in reflectances.warnings(seen)}


def stack_warnings(folder, pixels, order, dtype="uint16", **options):
    write_raster(folder / "20200101.tif", pixels, TERMS, dtype)
    return warned(folder, band_order=order, resample=10, tile_size=6, **{"offset": 0} | options)


def values_of(record, name="x10"):
    stored = record[name][0].astype(int)
    return np.where(stored > 0, stored + record["offset"][0], 0)


@pytest.mark.parametrize("folder", ["", "AnnualCrop", "Pasture", "SeaLake"])
def test_eurosat_is_warned_of_only_in_the_wrong_order(real_data, folder):
    source, options = real_data / "sentinel2/eurosat" / folder, {"patches": True, "resample": 10}
    assert not warned(source, band_order=EUROSAT, **options)
    [(code, message)] = warned(source, band_order=USUAL, **options).items()
    assert code == "band_order" and "the patches (B9 has a mean of 0.001" in message


def test_real_scenes_have_plausible_values(real_data):
    assert not warned(real_data / "sentinel2/scenes")
    assert not warned(real_data / "sentinel2/bigearthnet", offset=0)


@pytest.mark.parametrize("ground", SPECTRA)
@pytest.mark.parametrize("added", [0, 1000])
def test_unusual_ground_is_no_reason_to_warn(tmp_path, ground, added):
    spectrum = np.array(SPECTRA[ground])
    pixels = np.tile(spectrum + added * (spectrum > 0), (6, 6, 1))
    assert not stack_warnings(tmp_path, pixels, USUAL, offset=-added)


@pytest.mark.parametrize(("actual", "claimed"), [(USUAL, EUROSAT), (sorted(USUAL), USUAL)])
def test_other_wrong_orders(tmp_path, actual, claimed):
    spectrum = [SPECTRA["rainforest, 1C"][USUAL.index(band)] for band in actual]
    assert list(stack_warnings(tmp_path, np.tile(spectrum, (6, 6, 1)), claimed)) == ["band_order"]


@pytest.mark.parametrize(
    ("pixels", "dtype", "cause"),
    [
        (RAMP + 50, "uint8", "8-bit values"),
        (RAMP + 220, "uint16", "end at 255"),
        (RAMP + 220, "float32", "end at 255"),
        (RAMP * 1800, "uint16", "69% are above 2"),
    ],
)
def test_pictures_are_not_reflectances(tmp_path, pixels, dtype, cause):
    bands = ["B4", "B3", "B2"]
    found = stack_warnings(tmp_path, np.dstack([pixels] * 3), bands, dtype, bands=bands)
    assert list(found) == ["not_reflectance"] and cause in found["not_reflectance"]


def test_an_assumed_offset_is_a_warning_until_it_is_given(tmp_path):
    for name in ("20200101", "20200202", "S2A_20200303T101031_N0214_R022"):
        write_raster(tmp_path / name / "B02.tif", RAMP + 1500, TERMS)
    options = {"bands": ["B2"], "tile_size": 6}
    assert "of 20200101, 20200202, so" in warned(tmp_path, **options)["assumed_offset"]
    assert "of 20200202, so" in warned(tmp_path, offset="0101=0", **options)["assumed_offset"]
    assert not warned(tmp_path, offset=0, **options)


def test_patches_without_a_date_may_have_the_offset(tmp_path):
    write_raster(tmp_path / "forest/a/B02.tif", RAMP + 1500, TERMS)
    assert "1 of the patches" in warned(tmp_path, patches=True, bands=["B2"])["assumed_offset"]


@pytest.mark.parametrize(("dtype", "scale"), [("int16", 1), ("int16", 1e-4), ("float32", 1)])
def test_negative_values_are_kept_beside_a_band_without_a_sign(tmp_path, dtype, scale):
    path = write_raster(tmp_path / "20200101/B02.tif", RAMP * 10 - 55, TERMS, dtype)
    with rasterio.open(path, "r+") as raster:
        raster.scales = [scale]
    write_raster(tmp_path / "20200101/B03.tif", RAMP, TERMS)
    result = decoded(Sentinel2, tmp_path, bands=["B2", "B3"], tile_size=6, offset=0)
    [record] = result.splits["train"]
    np.testing.assert_array_equal(values_of(record), np.dstack([RAMP * 10 - 55, RAMP]))
    assert list(result.ledger.notes.values()) == [6]
    assert not list(reflectances.warnings(result.ledger.seen))


@pytest.mark.parametrize(("start", "unit"), [(1500, 1), (1, 1), (1500, 1e-4)])
def test_a_median_is_rounded_and_counted(tmp_path, start, unit):
    median = start + RAMP / 2
    write_raster(tmp_path / "20200101/B02.tif", median * unit, TERMS, "float32")
    result = decoded(Sentinel2, tmp_path, bands=["B2"], tile_size=6)
    np.testing.assert_array_equal(values_of(result.splits["train"][0])[..., 0], np.rint(median))
    assert result.ledger.notes == {"values that ended in .5 and were rounded": 18}


def test_an_undeclared_no_data_value_is_refused(tmp_path):
    write_raster(tmp_path / "20200101/B02.tif", np.where(RAMP, RAMP, -9999), TERMS, "int16")
    with pytest.raises(JobError, match="B02.tif: the value -9999 .* no-data value"):
        decoded(Sentinel2, tmp_path, bands=["B2"], tile_size=6)


@pytest.mark.parametrize(("value", "offset"), [(-40, -1000), (40, 0)])
def test_a_tile_in_int16_gets_an_offset_only_if_it_needs_one(tmp_path, value, offset):
    for meters, bands in ((10, 4), (20, 6), (60, 3)):
        pixels = np.full((60 // meters, 60 // meters, bands), value)
        write_raster(tmp_path / f"7/20200101_{meters}m.tif", pixels, TERMS, "int16")
    write_raster(tmp_path / "7/y.tif", np.ones((6, 6)), TERMS)
    [[record]] = decoded(Sentinel2, tmp_path).splits.values()
    assert record["offset"].tolist() == [offset] and (values_of(record, "x20") == value).all()


@pytest.mark.parametrize("patches", [False, True])
@pytest.mark.parametrize(
    ("meters", "is_shifted"), [(0, False), (25, False), (30, True), (60, True)]
)
@pytest.mark.parametrize("axis", [0, 3])
def test_a_coarse_band_that_starts_elsewhere(tmp_path, patches, meters, is_shifted, axis):
    folder, terms = tmp_path / "in/forest/20200101", [500000, 60, 0, 5000000, 0, -60]
    terms[axis] -= meters
    write_raster(folder / "B04.tif", np.full((24, 24), 1500), TERMS)
    write_raster(folder / "B01.tif", np.full((4, 4), 1500), terms)
    options = {"bands": ["B4", "B1"], "offset": ["0"], "patches": patches}
    result = decoded(Sentinel2, tmp_path / "in", **options)
    job = Sentinel2(input=tmp_path / "in", output=tmp_path / "out", **options)
    found = [*result.plan.warnings, *job.check_decoded(result.ledger.seen)]
    assert [(w.code, str(folder) in w.message) for w in found] == [
        ("shifted_band", True)
    ] * is_shifted


@pytest.mark.parametrize("bands", [["B03", "B04"], ["B03", "B04", "B05"]])
def test_coarse_copies_of_bands_are_explained_and_the_advice_works(tmp_path, bands):
    terms = (500000, 20, 0, 5000000, 0, -20)
    paths = [
        write_raster(tmp_path / f"20200101/T32_{band}_20m.tif", np.full((12, 12), 1500), terms)
        for band in bands
    ]
    with pytest.raises(JobError, match=r"B03_20m.tif is not read.* take _20m out of its name"):
        decoded(Sentinel2, tmp_path, bands=bands, resample=10)
    for path in paths:
        path.rename(path.with_name(path.name.replace("_20m", "")))
    [tile] = decoded(Sentinel2, tmp_path, bands=bands, resample=10).splits["train"]
    np.testing.assert_array_equal(tile["x"], np.full((1, 24, 24, len(bands)), 1500))
