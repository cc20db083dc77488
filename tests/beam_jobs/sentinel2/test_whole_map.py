"""Padded and overlapping tiles, and the way back to a map of the whole scene."""

import numpy as np
import pytest
import rasterio

import shardmill
from beam_jobs import JobError, Sentinel2
from tests.inputs import SCENE_BANDS, write_raster, write_scene
from tests.outputs import decoded
from transforms.sentinel2.scenes import cutting

TERMS = (500000, 10, 0, 5000000, 0, -10)


def corner(record):
    x, _, _, y, _, _ = record["geotransform"]
    return round((TERMS[3] - y) / 10), round((x - TERMS[0]) / 10)


@pytest.mark.parametrize("stride", [36, None])
def test_the_real_dates_go_back_to_a_map_of_the_whole_scene(real_data, tmp_path, stride):
    scenes, out = real_data / "sentinel2/scenes", tmp_path / "out"
    with rasterio.open(next(scenes.rglob("B2.tif"))) as raster:
        terms, crs = raster.transform.to_gdal(), raster.crs
    ids = np.random.default_rng(0).choice([3, 8, 40], (300, 300))  # It reaches past the scene.
    (tmp_path / "classes.txt").write_text("8|rye\n3|oats\n40|maize\n")
    Sentinel2(
        input=scenes,
        output=out,
        label_raster=write_raster(tmp_path / "ids.tif", ids, terms, crs=crs),
        classes=tmp_path / "classes.txt",
        tile_size=48,
        tile_stride=stride,
        pad_edges=True,
    ).run()
    tiles = list(shardmill.iter_examples(out, "train"))
    assert sorted(tile["tile_id"] for tile in tiles) == list(range(49 if stride else 36))
    batches = [
        {**batch, "probabilities": np.eye(3)[batch["labels"]]}
        for batch in shardmill.iter_examples(out, "train", batch_size=5)
    ]
    for given in (tiles, batches):
        shardmill.write_geotiff(out, given, tmp_path / "map.tif")
        with rasterio.open(tmp_path / "map.tif") as found:
            np.testing.assert_array_equal(found.read(1), ids[:264, :264])
            assert found.transform.almost_equals(rasterio.Affine.from_gdal(*terms), 1e-12)
    shardmill.write_geotiff(out, tiles[0], tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as found:
        assert found.shape == (264, 264)


@pytest.mark.parametrize(("size", "stride"), [(100, 18), (100, 24), (20, 6)])
def test_tiles_hold_the_scenes_pixels_and_then_padding(tmp_path, monkeypatch, size, stride):
    """The 60 m bands end before the others, and each window has few tiles."""
    monkeypatch.setattr(cutting, "BLOCK_BYTES", 40_000)
    monkeypatch.setattr(cutting, "BATCH_BYTES", 5_000)
    monkeypatch.setattr(cutting, "_MAX_WASTE", 100)
    arrays = write_scene(tmp_path / "in/20200101", 0, size)
    labels = write_raster(tmp_path / "ids.tif", np.full((200, 200), 2), TERMS)
    options = {"tile_stride": stride, "pad_edges": True, "min_labelled": 1, "label_raster": labels}
    records = decoded(Sentinel2, tmp_path / "in", **options).splits["train"]
    covered = np.zeros((size, size), bool)
    for record in records:
        y, x = corner(record)
        covered[y : y + 24, x : x + 24] = True
        for name, (factor, _) in SCENE_BANDS.items():
            padded = np.pad(arrays[name], ((0, 24), (0, 24), (0, 0)))
            expected = padded[y // factor :, x // factor :][: 24 // factor, : 24 // factor]
            np.testing.assert_array_equal(record[name][0], expected)
        expected = np.pad(np.full((size, size), 2), (0, 24), constant_values=-1)
        np.testing.assert_array_equal(record["labels"], expected[y : y + 24, x : x + 24])
    assert covered.all() and len({record["tile_id"] for record in records}) == len(records)


@pytest.mark.parametrize("stride", [6, 12, 18])
def test_no_pixel_is_in_two_splits(tmp_path, stride):
    write_scene(tmp_path / "20200101", 0, 156)

    def areas(**options):
        holdout = {"holdout": ["eval=0.2", "test=0.2"], "holdout_block": 2, "bands": ["B2"]}
        found = {}
        for split, records in decoded(Sentinel2, tmp_path, **holdout, **options).splits.items():
            found[split] = np.zeros((156, 156), bool)
            for y, x in map(corner, records):
                found[split][y : y + 24, x : x + 24] = True
        return found

    plain, overlapping = areas(), areas(tile_stride=stride, pad_edges=True)
    counts = sum(overlapping.values())
    assert overlapping.keys() == {"train", "eval", "test"} and counts.max() == 1
    assert counts.all() or 24 % stride
    for split, area in overlapping.items():
        assert not (area & ~plain[split])[:144, :144].any()


def test_a_stride_that_leaves_a_split_without_tiles_is_refused(tmp_path):
    write_scene(tmp_path / "20200101", 0, 48)
    holdout = ["a=0.25", "b=0.25"]
    with pytest.raises(JobError, match="no tile lies wholly in the blocks of"):
        decoded(Sentinel2, tmp_path, tile_stride=18, holdout=holdout, holdout_block=1)


def test_an_append_beside_a_divided_location_warns_and_maps_both_scenes(tmp_path):
    options = {"input": tmp_path / "in", "output": tmp_path / "out", "bands": ["B2"]}
    options |= {"tile_stride": 12, "pad_edges": True, "holdout": "eval=0.01", "tile_size": 12}
    write_scene(tmp_path / "in/a/20200101", 0, 66)
    Sentinel2(**options).run()
    write_scene(tmp_path / "in/b/20200101", 1, 30, west=500600)
    summary = Sentinel2(**options, append=True).run()
    assert "leak" in [warning["code"] for warning in summary.warnings]
    tiles = [
        {**tile, "labels": np.ones((12, 12), int)}
        for tile in shardmill.iter_examples(tmp_path / "out", "*")
    ]
    shardmill.write_geotiff(tmp_path / "out", tiles, tmp_path / "map.tif")
    expected = np.ones((66, 90))
    expected[30:, 66:] = -1
    with rasterio.open(tmp_path / "map.tif") as found:
        np.testing.assert_array_equal(found.read(1), expected)
    for wrong in ({"probabilities": np.ones((8, 8, 2))}, {"labels": np.ones((12, 6), int)}):
        with pytest.raises(ValueError, match=r"but the data set's tiles have \[12, 12\]"):
            shardmill.write_geotiff(tmp_path / "out", tiles[0] | wrong, tmp_path / "map.tif")
    unnamed = [{**tile, "location": None} for tile in tiles]
    with pytest.raises(ValueError, match="cannot be matched with one of the data set's scenes"):
        shardmill.write_geotiff(tmp_path / "out", unnamed, tmp_path / "map.tif")


def test_a_reference_system_without_a_code_reaches_the_map(tmp_path):
    out, path = tmp_path / "out", tmp_path / "map.tif"
    systems = {
        name: rasterio.CRS.from_proj4(f"+proj=laea +lat_0=47 +lon_0={longitude} +datum=WGS84")
        for name, longitude in (("alps", 11), ("steppe", 70))
    }
    for seed, (name, crs) in enumerate(systems.items()):
        write_scene(tmp_path / f"in/{name}/20200101", seed, size=24, crs=crs)
    Sentinel2(input=tmp_path / "in", output=out, workers=1).run()
    tiles = [t | {"labels": np.ones((24, 24), int)} for t in shardmill.iter_examples(out, "train")]
    assert len(tiles) == 2
    for tile in tiles:
        shardmill.write_geotiff(out, tile, path)
        with rasterio.open(path) as found:
            assert found.crs == systems[np.asarray(tile["location"]).astype(str).item()]
    with pytest.raises(ValueError, match="several reference systems without an EPSG code"):
        shardmill.write_geotiff(out, tiles, path)
