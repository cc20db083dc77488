"""Labels from polygons, and tiles that are skipped by place."""

import json

import numpy as np
import pyogrio
import pytest
import rasterio.features
import shapely

import shardmill
from beam_jobs import JobError, Sentinel2
from tests.inputs import write_scene
from tests.outputs import decoded


def write_polygons(path, shapes, values, crs="EPSG:32632"):
    options = {"geometry_type": "Unknown" if path.suffix != ".shp" else "Polygon", "crs": crs}
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [np.array(values)], ["crop"], **options)
    return path


def box(left, top, right, bottom):
    """In pixels of `write_scene`."""
    return shapely.box(500000 + 10 * left, 5e6 - 10 * bottom, 500000 + 10 * right, 5e6 - 10 * top)


def test_polygons_over_the_real_dates_go_to_tiles_and_back_to_a_map(real_data, tmp_path):
    scenes, out = real_data / "sentinel2/scenes", tmp_path / "out"
    with rasterio.open(next(scenes.rglob("B2.tif"))) as raster:
        transform, random = raster.transform, np.random.default_rng(0)
        corners = random.uniform(0, 264, (40, 1, 2)) + random.uniform(-40, 40, (40, 3, 2))
    shapes = [shapely.Polygon([transform * tuple(point) for point in own]) for own in corners]
    ids = random.choice([7, 451, 33101], 40).tolist()
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"crop": crop}}
        for shape, crop in zip(shapes, ids)
    ]
    fields = tmp_path / "fields.geojson"
    fields.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    Sentinel2(input=scenes, output=out, label_polygons=fields, label_field="crop").run()
    shardmill.write_geotiff(out, shardmill.load(out, "train", batch_size=16), tmp_path / "map.tif")
    expected = rasterio.features.rasterize(
        zip(shapes, ids), (264, 264), fill=-1, transform=transform, dtype="int32"
    )
    with rasterio.open(tmp_path / "map.tif") as found:
        np.testing.assert_array_equal(found.read(1), expected)
        assert found.transform.almost_equals(transform, 1e-12)


@pytest.mark.parametrize("name", ["f.gpkg", "f.shp", "f.geojson"])
def test_each_format_in_another_system_with_names_for_classes(tmp_path, name):
    write_scene(tmp_path / "in/20200101", 0, size=24)
    shapes = shapely.transform(
        [box(0, 0, 10, 5), box(12, 3, 20, 30)],
        lambda xy: np.transpose(rasterio.warp.transform("EPSG:32632", "EPSG:3035", *xy.T)),
    )
    path = write_polygons(tmp_path / name, shapes, np.array(["rye", "höp"], object), "EPSG:3035")
    result = decoded(Sentinel2, tmp_path / "in", label_polygons=path, label_field="crop")
    expected = np.full((24, 24), -1)
    expected[:5, :10], expected[3:, 12:20] = 1, 0
    assert list(result.plan.schema.classes) == ["höp", "rye"]
    np.testing.assert_array_equal(result.splits["train"][0]["labels"], expected)
    with pytest.raises(JobError, match="has no field 'kind'. It has: crop"):
        decoded(Sentinel2, tmp_path / "in", label_polygons=path, label_field="kind")


def test_aoi_and_min_labelled_skip_tiles_and_count_them(tmp_path):
    write_scene(tmp_path / "in/20200101", 0)
    result = decoded(
        Sentinel2,
        tmp_path / "in",
        tile_size=12,
        label_polygons=write_polygons(tmp_path / "f.gpkg", [box(0, 0, 27, 48)], [3]),
        label_field="crop",
        aoi=write_polygons(tmp_path / "aoi.gpkg", [box(1, 1, 47, 13)], [0]),
        min_labelled=0.5,
    )
    assert [record["tile_id"] for record in result.splits["train"]] == [0, 1, 4, 5]
    assert result.ledger.skipped == {"outside --aoi": 8, "below --min-labelled": 4}


@pytest.mark.parametrize(
    ("trained", "mapped", "classes", "ids"),
    [
        ([10, 20, 40000], [20, 30, 40000], ["10", "20", "40000", "30"], [10, 20, 40000, 30]),
        (["a", "b", "d"], ["b", "c", "d"], ["a", "b", "d", "c"], [0, 1, 2, 3]),
    ],
)
def test_a_data_set_for_mapping_keeps_the_labels_that_the_model_has_learned(
    tmp_path, trained, mapped, classes, ids
):
    write_scene(tmp_path / "in/20200101", 0, size=24)
    shapes = [box(8 * column, 0, 8 * column + 8, 24) for column in range(3)]

    def run(name, values, **options):
        if values:
            path = tmp_path / f"{name}.gpkg"
            if not path.exists():
                write_polygons(
                    path, shapes, np.array(values, object if str in map(type, values) else int)
                )
            options |= {"label_polygons": path, "label_field": "crop"}
        Sentinel2(input=tmp_path / "in", output=tmp_path / name, workers=1, **options).run()
        return list(shardmill.iter_examples(tmp_path / name, "train"))

    run("trained", trained)
    [tile] = run("labelled", mapped, transform_from=tmp_path / "trained")
    assert tile["labels"][0, ::8].tolist() == [1, 3, 2]

    [bare] = run("bare", None, transform_from=tmp_path / "trained", strict=True, offset=["0"])
    predicted = {**bare, "probabilities": np.eye(3)[np.full((24, 24), 1)]}
    shardmill.write_geotiff(tmp_path / "bare", predicted, tmp_path / "map.tif")
    with rasterio.open(tmp_path / "map.tif") as found:
        assert np.unique(found.read(1)).tolist() == [ids[1]]

    write_scene(tmp_path / "in/elsewhere/20200101", 1, size=24, west=600000)
    assert len(run("labelled", mapped, append=True)) == 2
    manifest = shardmill.read_manifest(tmp_path / "labelled")
    assert (manifest["classes"], manifest["class_ids"]) == (classes, ids)


def test_other_labels_than_the_models_get_a_warning_and_no_labels_get_none(tmp_path):
    write_scene(tmp_path / "in/20200101", 0)
    shapes = [box(0, 0, 24, 48), box(24, 0, 48, 48)]
    fields = write_polygons(tmp_path / "f.gpkg", shapes, [0, 1])
    labelled = {"label_polygons": fields, "label_field": "crop"}
    options = {"input": tmp_path / "in", "offset": ["0"], "tile_size": 6, "workers": 1}
    Sentinel2(output=tmp_path / "trained", **labelled, **options).run()

    def codes(name, classes=None, **more):
        if classes:
            (tmp_path / "classes.txt").write_text(classes)
            more |= {"classes": tmp_path / "classes.txt", "dry_run": True, **labelled}
        job = Sentinel2(
            output=tmp_path / name, transform_from=tmp_path / "trained", **options, **more
        )
        return [warning["code"] for warning in job.run().warnings]

    assert codes("bare") == []
    assert codes("same", "0|rye\n1|oats\n") == []
    assert codes("swapped", "1|oats\n0|rye\n") == ["other_labels"]
