"""Scenes from STAC items, item collections and catalogs, on disk, on S3 and on a web server."""

import gzip
import http.server
import json
import shutil
import threading

import numpy as np
import pytest
import shapely

from beam_jobs import JobError, Sentinel2
from tests.beam_jobs.runners.conftest import s3  # noqa: F401
from tests.beam_jobs.sentinel2.test_fields import box, write_polygons
from tests.inputs import write_raster
from tests.outputs import decoded, stored, tree
from transforms.sentinel2 import reflectances

KEYS = "coastal blue green red rededge1 rededge2 rededge3 nir nir08 nir09 cirrus swir16 swir22"
NAMES = "B1 B2 B3 B4 B5 B6 B7 B8 B8A B9 B10 B11 B12"
BANDS = dict(zip(KEYS.split(), NAMES.split(), strict=True))
SIGNATURE = "?sig=SECRET%2Fa%3D&path=a/b"
RED = {"bands": ["B4"], "tile_size": 32}


def asset(href, band="B04", **raster):
    stated = {"scale": 0.0001, "offset": 0, "nodata": 0} | raster
    return {"href": str(href), "eo:bands": [{"name": band}], "raster:bands": [stated]}


def item(assets, name="S2A_32UPU_a", time="2023-06-04T10:20:31Z", **properties):
    return {
        **{"type": "Feature", "stac_version": "1.0.0", "id": name, "geometry": None},
        "links": [{"rel": "root", "href": "./not-to-be-read.json"}],
        "properties": {"datetime": time, **properties},
        "assets": assets,
    }


def save(path, content):
    if isinstance(content, list):
        content = {"type": "FeatureCollection", "features": content}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_red(path, size=64, west=500000, **profile):
    pixels = np.random.default_rng(0).integers(1200, 9000, (size, size))
    write_raster(path, pixels, (west, 10, 0, 5000000, 0, -10), **profile)
    return pixels


def first_tile(source, **options):
    return decoded(Sentinel2, source, **RED, **options).splits["train"][0]


@pytest.fixture
def web(tmp_path):
    """A server for the files in `tmp_path`, which wants a signature and counts what it sends."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.endswith(server.signature):
                self.send_error(403)
                return
            data = (tmp_path / self.path[1:].partition("?")[0]).read_bytes()
            wanted = server.has_ranges and self.headers["Range"]
            if wanted:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                data = data[first : last + 1]
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET":
                server.sent.append(len(data))
                self.wfile.write(data)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.signature, server.sent, server.has_ranges = SIGNATURE, [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("given", ["search.json", "catalog"])
def test_items_over_the_real_dates_give_what_the_folders_give(real_data, tmp_path, given):
    scenes, items, links = real_data / "sentinel2/scenes", [], []
    for index, folder in enumerate(sorted(scenes.iterdir())):
        own = tmp_path / f"catalog/download_2021-03-0{index + 1}"
        own.mkdir(parents=True)
        for key, band in BANDS.items():
            shutil.copy(folder / f"{band}.tif", own / f"{key}.tif")
        name, time = f"item{index}", f"2020-{folder.name[4:6]}-{folder.name[6:8]}T05:46:39Z"
        for base in (own, "."):
            assets = {key: asset(f"{base}/{key}.tif", band) for key, band in BANDS.items()}
            items.append(item(assets, name, time))
        save(own / "item.json", items.pop())
        links.append({"rel": "item", "href": f"./{own.name}/item.json"})
    links.append({"rel": "child", "href": "./catalog.json"})
    catalog = {"type": "Catalog", "stac_version": "1.0.0", "id": "c", "description": "c"}
    save(tmp_path / "catalog/catalog.json", catalog | {"links": links})
    save(tmp_path / "search.json", items[::-1])
    found, expected = decoded(Sentinel2, tmp_path / given), decoded(Sentinel2, scenes)
    assert found.counts == {"train": 121} and not found.plan.unused
    for ours, theirs in zip(found.splits["train"], expected.splits["train"], strict=True):
        for name in theirs.keys() - {"location"}:
            np.testing.assert_array_equal(ours[name], theirs[name], name)


def test_the_real_item_gives_each_band_at_its_own_resolution(real_data, tmp_path):
    content = json.loads((real_data / "sentinel2/stac/item.json").read_text())
    content["links"], values = [], {}
    for value, (key, own) in enumerate(content["assets"].items(), 2000):
        own["href"], meters, values[key] = f"{key}.tif", min(own.get("gsd") or 10, 60), value
        pixels = np.full((240 // meters,) * 2, 4 if key == "scl" else value)
        write_raster(tmp_path / own["href"], pixels, (500000, meters, 0, 5000000, 0, -meters))
    result = decoded(Sentinel2, save(tmp_path / "item.json", content), resample=10, mask_scl=[9])
    [tile] = result.splits["train"]
    assert tile["x"][0, 0, 0].tolist() == [values.get(key, 0) for key in BANDS]
    assert (tile["offset"][0], tile["year"][0], tile["doy"][0]) == (-1000, 2022, 91)
    assert tile["location"] == b"34LBP"


def test_scale_offset_no_data_and_time_come_from_the_item(tmp_path):
    pixels = write_red(tmp_path / "a.tif")[:32, :32]
    nodata = int(pixels[3, 3])
    old = asset("a.tif", "red", scale=0.0002, offset=-0.1, nodata=nodata)
    new = {"href": "a.tif", "raster:scale": 0.0002, "nodata": nodata}
    new["bands"] = [{"eo:common_name": "red", "raster:offset": -0.1}]
    for own in (old, new):
        tile = first_tile(
            save(tmp_path / "i.json", item({"x": own}, time="2023-01-02T01:00+02:00"))
        )
        np.testing.assert_array_equal(tile["x10"][0, ..., 0], 2 * pixels * (pixels != nodata))
        assert (tile["offset"][0], tile["doy"][0]) == (-1000, 1)


@pytest.mark.parametrize(
    "raster, properties, offset",
    [
        ({"offset": -0.1}, {"earthsearch:boa_offset_applied": True}, 0),
        ({"offset": 0}, {"s2:processing_baseline": "05.00"}, 0),
        ({"scale": None, "offset": None}, {"s2:processing_baseline": "05.00"}, -1000),
        ({"offset": None}, {"s2:processing_baseline": "05.09"}, -1000),
        ({"offset": None}, {"processing:version": "05.09"}, -1000),
        ({"offset": None}, {"processing:version": "05.09", "s2:processing_baseline": "03.01"}, 0),
    ],
)
def test_which_statement_gives_the_offset(tmp_path, raster, properties, offset):
    write_red(tmp_path / "a.tif")
    path = save(tmp_path / "i.json", item({"red": asset("a.tif", **raster)}, **properties))
    assert first_tile(path)["offset"][0] == offset


def test_an_asset_with_many_bands(tmp_path):
    pixels = np.random.default_rng(0).integers(1200, 9000, (2, 32, 32))
    profile = {"width": 32, "height": 32, "count": 2, "dtype": "uint16", "crs": "EPSG:32632"}
    rasterio = pytest.importorskip("rasterio")
    transform = rasterio.Affine(10, 0, 500000, 0, -10, 5000000)
    with rasterio.open(tmp_path / "a.tif", "w", transform=transform, **profile) as raster:
        raster.write(pixels)
    own = {"href": "a.tif", "eo:bands": [{"name": "B08"}, {"name": "B04"}]}
    tile = first_tile(save(tmp_path / "i.json", item({"data": own})), offset=["0"])
    np.testing.assert_array_equal(tile["x10"][0, ..., 0], pixels[1])


@pytest.mark.parametrize("folder", ["20230601", "download"])
@pytest.mark.parametrize("href", ["B04.tif", "/elsewhere/B04.tif"])
def test_an_item_beside_band_files_describes_them(tmp_path, folder, href):
    pixels = write_red(tmp_path / folder / "B04.tif")[:32, :32]
    own = asset(href, nodata=int(pixels[0, 0]))
    save(tmp_path / folder / "item.json", item({"red": own}, **{"s2:processing_baseline": "05.00"}))
    tile = first_tile(tmp_path)
    expected = pixels * (pixels != pixels[0, 0]) if href == "B04.tif" else pixels
    np.testing.assert_array_equal(tile["x10"][0, ..., 0], expected)
    assert (tile["offset"].tolist(), tile["doy"].tolist()) == ([0], [155])


def warning_codes(source):
    return [warning.code for warning in decoded(Sentinel2, source, **RED).plan.warnings]


def test_an_unreadable_item_beside_band_files_is_a_warning(tmp_path):
    write_red(tmp_path / "20200604/B04.tif")
    save(tmp_path / "20200604/item.json", item({"red": {}}))
    assert warning_codes(tmp_path) == ["unused_item"]


NEXT = {"links": [{"rel": "next", "href": "2.json"}]}


@pytest.mark.parametrize(
    "page, time, codes",
    [
        (NEXT, "12:00:31", ["partial_search"]),
        ({"numberMatched": 3}, "12:00:31", ["partial_search"]),
        (NEXT | {"numberMatched": 2}, "12:00:31", []),
        ({}, "10:20:33", ["repeated_acquisition"]),
    ],
)
def test_warnings_about_a_search(tmp_path, page, time, codes):
    write_red(tmp_path / "a.tif")
    assets = {"red": asset("a.tif")}
    items = [item(assets), item(assets, "S2A_32UPU_b", f"2023-06-04T{time}Z")]
    content = {"type": "FeatureCollection", "features": items} | page
    assert warning_codes(save(tmp_path / "i.json", content)) == codes


def test_an_offset_for_a_whole_name_spares_longer_names(tmp_path):
    write_red(tmp_path / "a.tif")
    assets = {"red": asset("a.tif", offset=-0.1)}
    path = save(tmp_path / "i.json", [item(assets, "s_1"), item(assets, "s_10", "2023-07-01")])
    assert first_tile(path, offset=["s_1=0"])["offset"].tolist() == [0, -1000]
    assert first_tile(path, offset=["s_=0"])["offset"].tolist() == [0, 0]


def test_bands_with_different_offsets_are_named(tmp_path):
    write_red(tmp_path / "a.tif")
    assets = {"red": asset("a.tif", offset=-0.1), "green": asset("a.tif", "B03")}
    with pytest.raises(JobError, match="(?=.*-1000 for B4)(?=.* 0 for B3)"):
        decoded(Sentinel2, save(tmp_path / "i.json", item(assets)), bands=["B4", "B3"])


def test_the_lowest_value_is_counted_and_the_advice_fits_the_offset(tmp_path):
    pixels = np.resize(np.int16([-1000, -999, 2000, 2000]), (32, 32))
    write_raster(tmp_path / "a.tif", pixels, (500000, 10, 0, 5000000, 0, -10), dtype="int16")
    path = save(tmp_path / "i.json", item({"red": asset("a.tif")}))
    ledger = decoded(Sentinel2, path, **RED).ledger
    assert ledger.notes["values at a reflectance of -0.1, stored as no-data"] == 256
    [warning] = reflectances.warnings(ledger.seen)
    assert "files themselves" in warning.message and "--offset" not in warning.message


@pytest.mark.parametrize(
    "content, message",
    [
        (item({"red": asset("a.tif")}, platform="landsat-8"), "S2A_32UPU_a is from landsat-8"),
        (item({"vv": {"href": "a.tif"}}), "no asset whose eo:bands name a band.*: vv"),
        (item({"red": {}}), "i.json is not valid STAC: it lacks 'href'"),
        (item({"red": asset("a.tif")}, time=None), "i.json is not valid STAC"),
        (item({"red": asset("a.tif", scale="big")}), "i.json is not valid STAC"),
        (item({"red": asset("a.tif")}, time="2023-13-45"), "in the item S2A_32UPU_a"),
        (item({"red": asset("a.tif", offset=-1000)}), "STAC item of S2A_32UPU_a declares"),
        (item({"nir": asset("a.tif", "B08")}), "lacks B4"),
    ],
)
def test_bad_items_are_refused(tmp_path, content, message):
    write_red(tmp_path / "a.tif")
    with pytest.raises(JobError, match=message):
        first_tile(save(tmp_path / "i.json", content))


def test_a_catalog_and_its_assets_on_s3(s3, tmp_path):  # noqa: F811
    pixels = write_red(tmp_path / "a.tif")
    s3.upload_file(str(tmp_path / "a.tif"), "stac/data/a.tif")
    content = item({"red": asset("../data/a.tif"), "nir": asset("s3://bucket/absent.tif", "B08")})
    s3.put_object(Key="stac/items/i.json", Body=json.dumps(content))
    tile = first_tile("s3://bucket/stac/items/i.json")
    np.testing.assert_array_equal(tile["x10"][0, ..., 0], pixels[:32, :32])


def test_an_aoi_fetches_only_the_blocks_that_it_touches(web, tmp_path):
    pixels = write_red(tmp_path / "a.tif", 1024, tiled=True, blockxsize=128, blockysize=128)
    path = save(tmp_path / "i.json", item({"red": asset(f"{web.url}/a.tif{SIGNATURE}")}))
    corners = shapely.MultiPolygon([box(2, 2, 30, 30), box(994, 994, 1020, 1020)])
    aoi = write_polygons(tmp_path / "aoi.gpkg", [corners], [1])
    first, last = decoded(Sentinel2, path, aoi=aoi, **RED).splits["train"]
    np.testing.assert_array_equal(first["x10"][0, ..., 0], pixels[:32, :32])
    np.testing.assert_array_equal(last["x10"][0, ..., 0], pixels[-32:, -32:])
    assert sum(web.sent) < 3 * 2 * 128 * 128  # These are two of 64 blocks, and the header.


def test_a_servers_refusals_are_explained_without_the_signature(web, tmp_path):
    write_red(tmp_path / "a.tif")
    path = save(tmp_path / "i.json", item({"red": asset(f"{web.url}/a.tif{SIGNATURE}")}))
    for web.has_ranges, web.signature, message in [
        (False, SIGNATURE, "does not send parts"),
        (True, "?other", "signature has expired"),
    ]:
        with pytest.raises((OSError, JobError), match=message) as caught:
            first_tile(path)
        assert "a.tif" in str(caught.value) and "SECRET" not in str(caught.value)


def test_reruns_and_appends_with_new_signatures(web, tmp_path):
    write_red(tmp_path / "a.tif")
    write_red(tmp_path / "b.tif", west=600000)
    out = tmp_path / "out"

    def run(tiles, signature, offset=0, **options):
        web.signature = signature
        items = [
            item({"red": asset(f"{web.url}/{file}.tif{signature}", offset=offset)}, f"S2A_{name}_0")
            for file, name in tiles.items()
        ]
        path = save(tmp_path / "search.json", items)
        return Sentinel2(input=path, output=out, **RED, **options).run().status

    assert run({"a": "32UPU"}, "?SECRET1") == "written"
    web.sent.clear()
    assert run({"a": "32UPU"}, "?SECRET2") == "unchanged" and not web.sent
    both = {"a": "32UPU", "b": "32UQU"}
    assert run(both, "?SECRET3", append=True) == "appended"
    assert len(stored(out, "train")) == 8
    with pytest.raises(JobError, match="the STAC item S2A_32UPU_0"):
        run(both, "?SECRET4", offset=-0.1, append=True)
    for name, data in tree(out).items():
        assert b"SECRET" not in (gzip.decompress(data) if name.endswith(".gz") else data), name
