"""Tiles back to a GeoTIFF."""

import json

import numpy as np
import pytest
import rasterio

import shardmill
from tests.release.cases import FORMAT1
from tests.shardmill.reading.full_disk import room_for

UTM = (500000.0, 10.0, 0.0, 5300000.0, 0.0, -10.0)
DEGREES = (11.123456789, 8.983152841195e-8, 0.0, 48.987654321, 0.0, -8.983152841195e-8)


def data_set(folder, class_ids):
    content = json.loads((FORMAT1 / "mtlcc" / "data" / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(content | {"class_ids": class_ids}))
    return folder


def tile(labels, row=0, column=0, terms=UTM, srid=32632):
    x, dx, _, y, _, dy = terms
    place = np.array([x + column * dx, dx, 0, y + row * dy, 0, dy])
    return {"geotransform": place, "srid": srid, "labels": np.asarray(labels)}


@pytest.mark.parametrize(("terms", "srid"), [(UTM, 32632), (DEGREES, 4326)])
@pytest.mark.parametrize(
    ("ids", "dtype"),
    [(None, "int16"), ([0, 5, 70_000], "int32"), ([3, 2**53 + 1, -1], "int64")],
)
def test_shuffled_tiles_with_gaps_give_the_map(tmp_path, terms, srid, ids, dtype):
    random = np.random.default_rng(0)
    labels = random.integers(-1, 3, (624, 816))
    labels[240:528, 240:528] = -1  # a whole block has no tile
    corners = [(r, c) for r in range(0, 624, 48) for c in range(0, 816, 48)]
    tiles = [
        tile(labels[r : r + 48, c : c + 48], r, c, terms, srid)
        for r, c in random.permutation(corners)
    ]
    tiles = [own for own in tiles if own["labels"].max() >= 0]
    batch = {key: np.stack([own[key] for own in tiles[:9]]) for key in tiles[0]}
    shardmill.write_geotiff(data_set(tmp_path, ids), iter([batch, *tiles[9:]]), tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as file:
        assert (file.transform.to_gdal(), file.crs.to_epsg()) == (terms, srid)
        assert file.dtypes == (dtype,)
        pixels = file.read(1, masked=True)
    np.testing.assert_array_equal(pixels.mask, labels == -1)
    real = labels[labels >= 0]
    np.testing.assert_array_equal(pixels.compressed(), np.array(ids)[real] if ids else real)


def test_tensors_from_the_reader(tmp_path):
    folder = FORMAT1 / "scenes" / "data"
    shardmill.write_geotiff(folder, shardmill.load(folder, "*", batch_size=3), tmp_path / "a.tif")
    with rasterio.open(tmp_path / "a.tif") as file:
        for example in shardmill.iter_examples(folder, "*"):
            x, _, _, y, _, _ = example["geotransform"]
            row, column = file.index(x + 1, y - 1)
            ids = shardmill.original_class_ids(folder, example["labels"])
            np.testing.assert_array_equal(file.read(1)[row:, column:][: len(ids), : len(ids)], ids)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (tile([[0]], srid=32633), "several reference systems"),
        (tile([[0]], column=1.5), "not on one grid"),
        (tile([[0]], terms=(500000, 20, 0, 5300000, 0, -20)), "not on one grid"),
        (tile([[0]], row=10**6), "the limit is 250,000"),
        (tile([[0]], row=np.nan), "not the geotransform"),
        (tile([[0.5]]), "argmax"),
        (tile([[2]]), "from -1 to 1"),
        (tile([[[0]]]), "must have the shapes"),
        ({"labels": [[0]]}, "must be a dict with"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, second, message):
    (tmp_path / "a.tif").write_text("old")
    with pytest.raises(ValueError, match=message):
        shardmill.write_geotiff(
            data_set(tmp_path, [4, 7]), [tile([[0]]), second], tmp_path / "a.tif"
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "manifest.json"]
    assert (tmp_path / "a.tif").read_text() == "old"


def test_tiles_far_apart_take_little_room(tmp_path):
    tiles = [tile([[1]]), tile([[2**40]], 100_000, 100_000)]
    shardmill.write_geotiff(data_set(tmp_path, None), tiles, tmp_path / "a.tif")
    assert (tmp_path / "a.tif").stat().st_size < 4 << 20
    with rasterio.open(tmp_path / "a.tif") as file:
        assert file.read(1, window=((99_999, 100_001),) * 2).tolist() == [[-1, -1], [-1, 2**40]]


@pytest.mark.parametrize(
    ("room", "distance"),
    [(0, 1), (5_000, 1), (50_000, 100_000)],
    ids=["at once", "while the tiles wait", "while the map is written"],
)
def test_a_full_disk_is_named_and_leaves_the_old_file(tmp_path, room, distance):
    folder, target = data_set(tmp_path, None), tmp_path / "a.tif"
    target.write_text("old")
    tiles = [tile([[1]]), tile([[2]], distance, distance)]
    with pytest.raises(OSError) as caught, room_for(room):
        shardmill.write_geotiff(folder, tiles, target)
    assert str(caught.value).startswith(f"{target} cannot be written: ")
    assert "make room" in str(caught.value).lower()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tif", "manifest.json"]
    assert target.read_text() == "old"


def test_a_failure_to_read_the_tiles_is_not_blamed_on_the_output(tmp_path):
    def tiles():
        yield tile([[1]])
        raise FileNotFoundError("predictions.npy")

    with pytest.raises(FileNotFoundError, match=r"^predictions\.npy$"):
        shardmill.write_geotiff(data_set(tmp_path, None), tiles(), tmp_path / "a.tif")


@pytest.mark.parametrize("ids", [None, [9, 70_000, 4]])
def test_probabilities_are_averaged_where_tiles_overlap(tmp_path, ids):
    random, sums, tiles = np.random.default_rng(0), np.zeros((266, 266, 3)), []
    for row, column in [(0, 0), (260, 260), *random.integers(246, 260, (20, 2))]:
        shares = random.dirichlet([1, 1, 1], (6, 6)).astype(np.float32)
        sums[row : row + 6, column : column + 6] += shares
        tiles.append(tile(np.zeros((6, 6), int), row, column) | {"probabilities": shares})
    shardmill.write_geotiff(data_set(tmp_path, ids), tiles, tmp_path / "a.tif")
    expected = np.where(sums.any(-1), np.array(ids or [0, 1, 2])[sums.argmax(-1)], -1)
    with rasterio.open(tmp_path / "a.tif") as file:
        np.testing.assert_array_equal(file.read(1), expected)


@pytest.mark.parametrize(
    ("probabilities", "message"),
    [
        (np.ones((6, 6, 3)), "each of the 2 classes"),
        (np.full((6, 6, 2), np.nan), "must be finite"),
        ([[0.5, 0.5]], r"\[y, x, classes\]"),
        (np.ones((6, 6, 2)), "Either all tiles"),
        (np.ones((3, 3, 2)), r"\[3, 3\], but the data set's tiles have \[6, 6\]"),
        (np.ones((6, 7, 2)), r"height and width \[6, 7\]"),
    ],
)
def test_unusable_probabilities_are_refused(tmp_path, probabilities, message):
    tiles = [tile([[0]]) | {"probabilities": probabilities}, tile([[0]])]
    with pytest.raises(ValueError, match=message):
        shardmill.write_geotiff(data_set(tmp_path, [4, 7]), tiles, tmp_path / "a.tif")
