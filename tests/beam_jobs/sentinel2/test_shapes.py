"""Reprojected polygons and rasters, the layers of GeoPackages, and the text of shapefiles."""

import functools

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.warp
import shapely

from beam_jobs import Sentinel2
from schemas.errors import JobError
from tests.inputs import write_scene
from tests.outputs import decoded
from transforms.sentinel2 import reprojection
from transforms.sentinel2.polygons import Polygons
from transforms.sentinel2.rasters import Grid, open_raster
from transforms.sentinel2.scenes.locations import Location, overlaps


def grid_at(longitude, latitude, srid, side=48):
    [x], [y] = rasterio.warp.transform("EPSG:4326", f"EPSG:{srid}", [longitude], [latitude])
    step = 1e-4 if srid == 4326 else 10
    terms = [x - step * (side / 2 + 0.2), step, 0, y + step * (side / 2 + 0.2), 0, -step]
    return Grid(terms, side, side, f"EPSG:{srid}", srid)


def centres(grid, crs="EPSG:4326"):
    """Returns the x and y of each pixel's centre, each moved into `crs` on its own."""
    rows, columns = np.mgrid[: grid.height, : grid.width].reshape(2, -1) + 0.5
    points = grid.terms[0] + columns * grid.terms[1], grid.terms[3] + rows * grid.terms[5]
    return np.reshape(rasterio.warp.transform(grid.crs, crs, *points), (2, grid.height, -1))


def write(path, shapes, values=None, crs="EPSG:4326", field="crop", **options):
    values = np.arange(len(shapes)) if values is None else np.array(values, object)
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), [values], [field], geometry_type="Unknown", crs=crs, **options
    )
    return Polygons(str(path), field)


@pytest.mark.parametrize("west, east", [(11, 12), (-170, 170), (-180, 180)])
def test_zones_meet_along_their_parallel_however_far_they_reach(tmp_path, west, east):
    grid = grid_at(11.5, 48.5, 32632)
    zones = [shapely.box(west, -80, east, 48.5), shapely.box(west, 48.5, east, 90)]
    found = write(tmp_path / "f.gpkg", zones).ids_on(grid, None)
    np.testing.assert_array_equal(found, centres(grid)[1] > 48.5)


@pytest.mark.parametrize("srid", [32660, 32601, 4326])
@pytest.mark.parametrize(
    "crs, edge, beyond", [(4326, 180, -180), (4326, 180, 180), (3857, *[20037508.342789244] * 2)]
)
def test_both_sides_of_the_date_line(tmp_path, srid, crs, edge, beyond):
    beyond = -beyond if crs == 3857 else beyond
    shapes = [
        shapely.box(edge * 0.9, 0, edge, edge / 2.1),
        shapely.box(beyond, 0, beyond + edge / 10, edge / 2.1),
    ]
    grid = grid_at(180, 52, srid)
    found = write(tmp_path / "f.gpkg", shapes, crs=f"EPSG:{crs}").ids_on(grid, None)
    np.testing.assert_array_equal(found, centres(grid)[0] % 360 > 180)


@pytest.mark.parametrize("longitude, srid", [(-81, 32617), (99, 32647), (-171, 32602)])
def test_polygons_of_a_distant_zone_label_nothing(tmp_path, longitude, srid):
    polygons = write(tmp_path / "f.gpkg", [shapely.box(4e5, 0, 6e5, 6e6)], crs="EPSG:32632")
    assert np.isnan(polygons.ids_on(grid_at(longitude, 1, srid), None)).all()


def test_crossed_and_holed_polygons_match_a_test_of_each_centre(tmp_path):
    grid = grid_at(11.5, 48.5, 32632)
    bow_tie = shapely.Polygon([(10.5, 47.5), (12.5, 49.5), (12.5, 47.5), (10.5, 49.5)])
    ring = shapely.box(11, 48, 12, 49) - shapely.Point(11.5, 48.5).buffer(0.002)
    x, y = centres(grid)
    expected = np.where(abs(x - 11.5) > abs(y - 48.5), 0, np.nan)
    expected[shapely.contains_xy(ring, x, y)] = 1
    found = write(tmp_path / "f.gpkg", [bow_tie, ring]).ids_on(grid, None)
    np.testing.assert_array_equal(found, expected)


def test_an_area_of_interest_counts_by_its_area_alone(tmp_path):
    grid = Grid([5e5, 10, 0, 5e6, 0, -10], 48, 48, "EPSG:32632", 32632)
    pixels = [
        shapely.Polygon([(12, 12), (24, 12), (40, 12), (24, 12), (24, 24), (12, 24)]),  # A spike
        shapely.box(48, 0, 60, 48),
        shapely.box(2.1, 2.1, 2.3, 2.3),
    ]
    metres = shapely.transform(pixels, lambda points: points * [10, -10] + [5e5, 5e6])
    degrees = shapely.transform(
        metres, lambda points: np.transpose(rasterio.warp.transform(grid.crs, 4326, *points.T))
    )
    expected = np.zeros((48, 48), bool)
    expected[12:24, 12:24] = expected[2, 2] = True
    np.testing.assert_array_equal(write(tmp_path / "f.gpkg", degrees).covers(grid), expected)


@pytest.mark.parametrize(
    "longitude, srid, west",
    [
        (11, 32632, -180),
        (-100, 32614, 0),
        (180, 32660, -180),
        (0, 32631, 0),
        (180, 32601, 0),
        (180, 4326, -180),
    ],
)
@pytest.mark.parametrize("gap", ["nodata", "mask", None])
def test_a_coarse_raster_keeps_its_true_edges(tmp_path, longitude, srid, west, gap):
    grid = grid_at(longitude, 49, srid, side=300)
    values = np.arange(180 * 360, dtype="uint16").reshape(180, 360)
    x, y = centres(grid)
    expected = values[(90 - y).astype(int), ((x - west) % 360).astype(int)].astype(float)
    hidden = expected[0, 0]
    values[values == hidden] = 0
    expected[expected == hidden] = np.nan if gap else 0
    profile = {"crs": "EPSG:4326", "transform": rasterio.Affine(1, 0, west, 0, -1, 90)}
    profile |= {"dtype": "uint16", "nodata": 0 if gap == "nodata" else None}
    with rasterio.open(tmp_path / "y.tif", "w", "GTiff", 360, 180, 1, **profile) as raster:
        raster.write(values, 1)
        if gap == "mask":
            raster.write_mask(values > 0)
    with open_raster(str(tmp_path / "y.tif")) as raster:
        np.testing.assert_array_equal(reprojection.raster_on(grid, raster), expected)
        assert reprojection.bounds_in_degrees(Grid.of(raster))[::2] == [-180, 180]


def test_locations_in_two_zones_overlap_by_their_footprints():
    def shares(*grids):
        return [share for _, _, share in overlaps([Location(grid, []) for grid in grids])]

    large = grid_at(12, 60, 32632, side=10000)
    assert shares(large, grid_at(12, 60, 32633)) == [1]
    west, _, _, north = reprojection.bounds_in_degrees(large)
    assert shares(large, grid_at(west + 0.005, north - 0.005, 32633)) == []


def test_the_layer_with_shapes_is_taken_and_several_need_a_name(tmp_path):
    path, square = tmp_path / "f.gpkg", [shapely.box(0, 0, 1, 1)]
    pyogrio.raw.write(path, None, [np.array(["<qgis/>"], object)], ["qml"], layer="layer_styles")
    assert write(path, square, ["rye"], layer="fields").distinct_values() == ["rye"]
    with pytest.raises(JobError, match="fields, woods. Choose one with --label-layer"):
        write(path, square, ["oak"], layer="woods").distinct_values()
    assert Polygons(str(path), "crop", layer="woods").distinct_values() == ["oak"]
    with pytest.raises(JobError, match="no layer 'layer_styles' with shapes"):
        Polygons(str(path), "crop", layer="layer_styles").distinct_values()


def shapefile(folder, text, encoding, cpg, code_page, field="crop"):
    polygons = write(
        folder / "f.shp", [shapely.box(0, 0, 1, 1)], [text], field=field, encoding=encoding
    )
    (folder / "f.cpg").unlink(missing_ok=True)
    if cpg is not None:
        (folder / "f.cpg").write_text(cpg)
    table = bytearray((folder / "f.dbf").read_bytes())
    table[29] = code_page
    (folder / "f.dbf").write_bytes(table)
    return polygons


@pytest.mark.parametrize(
    "text, encoding, cpg, code_page, warns",
    [
        ("Grünland", "UTF-8", None, 0, False),
        ("пшеница", "UTF-8", None, 87, False),
        ("水稻", "UTF-8", "UTF-8", 0, False),
        ("水稻", "UTF-8", "nonsense", 0, False),
        ("水稻", "UTF-8", "", 87, False),
        ("水稻", "CP936", "936", 0, False),
        ("пшеница", "CP1251", "1251", 0, False),
        ("пшеница", "CP1251", None, 201, False),
        ("Œillet", "CP1252", None, 0, True),
        ("Œillet", "CP1252", None, 87, True),
        ("rye", "CP1252", None, 0, False),
    ],
)
@pytest.mark.parametrize("is_field_name", [False, True])
def test_text_comes_out_as_typed(tmp_path, text, encoding, cpg, code_page, warns, is_field_name):
    field = text[:4] if is_field_name else "crop"
    polygons = shapefile(tmp_path, text, encoding, cpg, code_page, field)
    assert polygons.distinct_values() == [text]
    assert polygons.ids_on(grid_at(0.5, 0.5, 32631), {text: 7}).min() == 7
    assert bool(polygons.text_warning()) == warns


def test_a_wrong_or_missing_encoding_is_reported(tmp_path):
    assert ".cpg" in shapefile(tmp_path, "пшеница", "CP1251", None, 0).text_warning()
    assert "'Grün'" in shapefile(tmp_path, "Grün", "UTF-8", "1252", 0).text_warning()
    with pytest.raises(JobError, match="f.shp: its text is not UTF-8"):
        shapefile(tmp_path, "Grün", "CP1252", "UTF-8", 0).distinct_values()


def test_the_job_takes_the_layer_and_reports_the_doubt_about_text(tmp_path):
    write_scene(tmp_path / "in/20200101", 0, size=24)
    path, world = tmp_path / "f.gpkg", [shapely.box(-180, -90, 180, 90)]
    write(path, world, ["rye"], layer="fields")
    write(path, world, ["oak"], layer="woods")
    run = functools.partial(decoded, Sentinel2, tmp_path / "in", label_field="crop")
    result = run(label_polygons=path, label_layer="woods")
    assert list(result.plan.schema.classes) == ["oak"]
    assert (result.splits["train"][0]["labels"] == 0).all()
    result = run(label_polygons=shapefile(tmp_path, "Grün", "CP1252", None, 0).path)
    assert "text_encoding" in [warning.code for warning in result.plan.warnings]


@pytest.mark.parametrize("ending", ["shp", "shx", "dbf"])
@pytest.mark.parametrize("kept", [0, 20, -8])
def test_a_shapefile_that_is_cut_short_is_refused(tmp_path, ending, kept):
    polygons = write(tmp_path / "f.shp", [shapely.box(0, 0, 1, 1)] * 3)
    part = tmp_path / f"f.{ending}"
    part.write_bytes(part.read_bytes()[:kept])
    with pytest.raises(JobError, match=f"{part} is cut short"):
        polygons.distinct_values()


@pytest.mark.parametrize("ending", ["shx", "dbf"])
def test_a_missing_or_foreign_part_of_a_shapefile_is_refused(tmp_path, ending):
    polygons = write(tmp_path / "f.shp", [shapely.box(0, 0, 1, 1)] * 3)
    write(tmp_path / "other.shp", [shapely.box(0, 0, 1, 1)] * 2)
    (tmp_path / f"f.{ending}").unlink()
    with pytest.raises(JobError, match=f"{tmp_path}/f.{ending} is missing"):
        polygons.distinct_values()
    (tmp_path / f"other.{ending}").rename(tmp_path / f"f.{ending}")
    with pytest.raises(JobError, match=r"shapes, but its \.dbf file lists"):
        polygons.distinct_values()
