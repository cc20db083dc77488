"""Scenes: their values, offsets and labels, and how they are cut into tiles."""

import json

import numpy as np
import pytest
import rasterio

import shardmill
from beam_jobs import JobError, Sentinel2
from tests import inputs
from tests.inputs import SCENE_BANDS, write_scene
from tests.outputs import decoded, manifest
from transforms.sentinel2.scenes import cutting


def test_the_real_scenes_match_rasterio(real_data, tmp_path):
    scenes = real_data / "sentinel2/scenes"
    Sentinel2(input=scenes, output=tmp_path, tile_size=24).run()
    examples = {
        example["tile_id"]: example for example in shardmill.iter_examples(tmp_path, "train")
    }
    assert sorted(examples) == list(range(121))
    features = manifest(tmp_path)["splits"]["train"]["features"]
    for name, (factor, bands) in SCENE_BANDS.items():
        assert features[name]["channels"] == [band.replace("B0", "B") for band in bands]
        for date, folder in enumerate(sorted(scenes.iterdir())):
            for index, band in enumerate(features[name]["channels"]):
                with rasterio.open(folder / f"{band}.tif") as raster:
                    pixels = raster.read(1)
                    for tile, example in examples.items():
                        side = 24 // factor
                        window = rasterio.windows.Window(
                            tile % 11 * side, tile // 11 * side, side, side
                        )
                        np.testing.assert_array_equal(
                            np.rint(example[name][date, :, :, index] * 1e4),
                            pixels[window.toslices()],
                        )
                        if band == "B2":
                            assert (
                                tuple(example["geotransform"])
                                == raster.window_transform(window).to_gdal()
                            )
    np.testing.assert_allclose(examples[0]["doy"] * 365, [156, 236], rtol=1e-6)
    assert (examples[0]["year"].tolist(), examples[0]["srid"]) == ([4, 4], 4326)


def test_offsets_no_data_and_level_2a(tmp_path):
    source = tmp_path / "in"
    old = write_scene(source / "2021-06-01", 0, size=54, without=["B10"])
    safe = source / "S2A_MSIL2A_20230601T100031_N0509_R122_T32TQM_20230602T000000.SAFE"
    images = safe / "GRANULE" / "L2A_T32TQM_A041_20230601T100502" / "IMG_DATA"
    lossless = {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}
    new = write_scene(
        images, 1, size=54, without=["B10"], name="R{meters}m/T32_{band}_{meters}m.jp2", **lossless
    )
    inputs.write_files(
        images,
        {"R20m/T32_B02_20m.jp2": "a coarser copy", "../QI_DATA/MSK_DETFOO_B02.jp2": "a mask"},
    )
    inputs.write_files(
        safe, {"MTD_MSIL2A.xml": '<BOA_ADD_OFFSET band_id="0">-1000</BOA_ADD_OFFSET>'}
    )
    summary = Sentinel2(input=source, output=tmp_path / "out").run()
    assert (
        "edge pixels that fill no tile are left out: 6 columns on the right "
        "and 6 rows at the bottom" in summary.notices
    )
    [corner] = (
        e
        for e in shardmill.load(tmp_path / "out", "train").as_numpy_iterator()
        if e["tile_id"] == 0
    )
    assert corner["offset"].tolist() == [0, -1000]
    statistics = manifest(tmp_path / "out")["statistics"]
    for name, (factor, _) in SCENE_BANDS.items():
        raw = np.stack([old[name], new[name]])[:, : 48 // factor, : 48 // factor]
        reflectance = np.where(
            raw > 0, (raw + np.array([0, -1000])[:, None, None, None]) * 1e-4, np.nan
        )
        np.testing.assert_allclose(
            corner[name], np.nan_to_num(reflectance[:, : 24 // factor, : 24 // factor]), rtol=1e-6
        )
        assert statistics[name]["min"] == pytest.approx(np.nanmin(reflectance))
        assert statistics[name]["std"] == pytest.approx(np.nanstd(reflectance))
    assert statistics["x60"]["per_channel"]["mean"][2] is None


@pytest.mark.parametrize(
    ("folder", "metadata", "options", "offset"),
    [
        ("20230601", {"PROCESSING_BASELINE": "05.09"}, {}, -1000),
        ("20190601", {"properties": {"s2:processing_baseline": "05.00"}}, {}, -1000),
        (
            "20230601",
            {"PROCESSING_BASELINE": "05.09", "system:id": "COPERNICUS/S2_SR_HARMONIZED/x"},
            {},
            0,
        ),
        (
            "20230601",
            {"s2:processing_baseline": "05.09", "earthsearch:boa_offset_applied": True},
            {},
            0,
        ),
        ("S2A_20230601T100031_N0400_R122", {}, {}, -1000),
        ("20230601", {}, {"offset": 1000}, -1000),
        ("20230601", {}, {"offset": "-1000,20230601=0"}, 0),
        ("20230601", {}, {}, None),
    ],
)
def test_where_the_offset_comes_from(tmp_path, folder, metadata, options, offset):
    write_scene(tmp_path / folder, 0, size=24)
    (tmp_path / folder / "metadata.json").write_text(json.dumps(metadata))
    if offset is None:
        with pytest.raises(JobError, match="20230601 has no metadata that says.*--offset"):
            decoded(Sentinel2, tmp_path)
    else:
        assert decoded(Sentinel2, tmp_path, **options).splits["train"][0]["offset"].tolist() == [
            offset
        ]


def test_labels_go_onto_the_grid_by_nearest_neighbour_in_any_block(tmp_path, monkeypatch):
    arrays = write_scene(tmp_path / "in" / "20200101", 0)
    ids = np.random.default_rng(0).choice([5, 8, 77, 255], (12, 20))
    labels = inputs.write_raster(
        tmp_path / "labels.tif", ids, (499_970, 30, 0, 5_000_000, 0, -30), "uint8", nodata=255
    )
    (tmp_path / "classes.txt").write_text("8|hop\n5|rape\n255|not a class\n")
    on_grid = np.pad(ids.repeat(3, 0).repeat(3, 1)[:, 3:51], [(0, 12), (0, 0)], constant_values=255)
    monkeypatch.setattr(cutting, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(cutting, "_MAX_WASTE", 100)
    result = decoded(
        Sentinel2,
        tmp_path / "in",
        tile_size=12,
        label_raster=labels,
        classes=tmp_path / "classes.txt",
    )
    assert len(result.plan.sources) > 4 and result.counts == {"train": 16}
    for record in result.splits["train"]:
        window = np.s_[record["tile_id"] // 4 * 12 :, record["tile_id"] % 4 * 12 :]
        np.testing.assert_array_equal(
            record["labels"], np.select([on_grid == 8, on_grid == 5], [0, 1], -1)[window][:12, :12]
        )
        np.testing.assert_array_equal(record["x10"][0], arrays["x10"][window][:12, :12])
    [plain] = decoded(Sentinel2, tmp_path / "in", tile_size=48, label_raster=labels).splits["train"]
    np.testing.assert_array_equal(plain["labels"], np.where(on_grid == 255, -1, on_grid))


def test_holdout_goes_by_spatial_blocks(tmp_path):
    write_scene(tmp_path / "20200101", 0, size=120)
    result = decoded(Sentinel2, tmp_path, tile_size=6, holdout="eval=0.2,test=0.12")
    assert result.counts == {"train": 271, "eval": 80, "test": 48}  # the corner is empty
    owners = {
        (r["tile_id"] // 80, r["tile_id"] % 20 // 4, s)
        for s, records in result.splits.items()
        for r in records
    }
    assert len(owners) == 25  # each block of 4 by 4 has one split


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"west": 500_005}, r"20200101/T32_B02.tif is on another grid than .*20200202/T32_B02.tif"),
        ({"size": 54}, "20200101/T32_B02.tif is on another grid"),
        ({"without": ["B11"]}, "20200101 lacks B11"),
    ],
)
def test_the_odd_scene_is_refused_by_name(tmp_path, odd, message):
    for name in ("20200202", "20200303"):
        write_scene(tmp_path / name, 0)
    write_scene(tmp_path / "20200101", 0, **odd)
    with pytest.raises(JobError, match=message):
        decoded(Sentinel2, tmp_path)
