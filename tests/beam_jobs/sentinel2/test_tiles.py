"""MTLCC folders, and the reader's sampling and flips."""

import collections
import datetime

import numpy as np
import pytest

import shardmill
from beam_jobs import JobError, Sentinel2, UsageError, load_transform
from tests import inputs
from tests.inputs import CLASS_IDS, tile_arrays, write_mtlcc
from tests.outputs import decoded, manifest, stored

IMAGES = ("x10", "x20", "x60")
TILES = {tile: tile_arrays(tile, real=real) for tile, real in enumerate([46, 40, 3, 30, 44, 20])}
TILES[1]["x10"][0, 0, 0, 0] = 65535
TILES[5]["x20"][0] = 60_000  # in evaluation, so it must not show in the statistics


def small(seed, real=3):
    return tile_arrays(seed, nobs=4, size=6, real=real)


def small_folder(root, tiles, **lists):
    return write_mtlcc(root, {"2016": (4, tiles)}, **({"train": tiles} | lists), size=6)


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    write_mtlcc(folder / "in", {"2016": (46, TILES)}, [0, 1, 2, 3, 30], [4], [5, 31, 32])
    (folder / "in" / "data2016" / "Thumbs.db").write_text("")
    summary = Sentinel2(input=folder / "in", output=folder / "out").run()
    assert {
        "train: 4 of 5 listed tiles are present",
        "eval: 1 of 3 listed tiles are present",
    } < set(summary.notices)
    assert summary.notes == {"unused files": 1}
    return folder / "out"


def test_tiles_of_real_dimensions_match_numpy(tiles):
    examples = [
        *shardmill.load(tiles, "*").as_numpy_iterator(),
        *shardmill.iter_examples(tiles, "*"),
    ]
    assert sorted(example["tile_id"] for example in examples) == sorted([*TILES] * 2)
    for example in examples:
        raw = TILES[example["tile_id"]]
        real = raw["doy"] > 0
        for name in IMAGES:
            assert example[name].dtype == np.float32
            np.testing.assert_allclose(
                example[name], raw[name] * real[:, None, None, None] * 1e-4, rtol=2e-7
            )
        np.testing.assert_allclose(example["doy"], raw["doy"] * real / 365, rtol=2e-7)
        assert not example["year"].any()
        assert (example["num_observations"], example["srid"]) == (real.sum(), 32632)
        assert example["geotransform"].tolist() == inputs.geotransform(int(example["tile_id"]))
        rows = [
            [CLASS_IDS.index(i) if i in CLASS_IDS else -1 for i in row] for row in raw["labels"][0]
        ]
        assert example["labels"].tolist() == rows
        ids = shardmill.original_class_ids(tiles, example["labels"])
        np.testing.assert_array_equal(ids, np.where(raw["labels"][0] == 99, -1, raw["labels"][0]))


def test_storage_statistics_and_class_counts(tiles):
    [record] = (record for record in stored(tiles, "train") if record["tile_id"] == 1)
    np.testing.assert_array_equal(
        np.frombuffer(record["x10"][0], "<u2"), TILES[1]["x10"].clip(0).ravel()
    )
    content = manifest(tiles)
    for name in IMAGES:
        real = np.concatenate([TILES[t][name][TILES[t]["doy"] > 0] for t in range(4)]) * 1e-4
        for key in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(
                content["statistics"][name]["per_channel"][key],
                getattr(real, key)(axis=(0, 1, 2)),
                rtol=1e-9,
            )
            assert content["statistics"][name][key] == pytest.approx(getattr(real, key)(), rel=1e-9)
    pixels = collections.Counter(TILES[4]["labels"][0].ravel())
    assert content["splits"]["test"]["label_counts"] == {
        str(row): pixels[i] for row, i in enumerate([99, *CLASS_IDS], -1)
    }
    served = load_transform(tiles)(inputs.tile_example(TILES[5]))
    [example] = shardmill.iter_examples(tiles, "eval")
    for name in (*IMAGES, "doy"):
        np.testing.assert_array_equal(served[name][0], example[name])


def test_temporal_samples_are_real_ordered_and_shared(tiles):
    whole = {example["tile_id"]: example for example in shardmill.iter_examples(tiles, "train")}

    def draws(**options):
        found = []
        for example in shardmill.load(
            tiles, "train", temporal_samples=10, **options
        ).as_numpy_iterator():
            own, count = whole[example["tile_id"]], example["num_observations"]
            steps = [own["doy"].tolist().index(day) for day in example["doy"][:count]]
            assert count == min(10, own["num_observations"]) and steps == sorted(set(steps))
            assert max(steps) < own["num_observations"]
            for name in (*IMAGES, "doy", "year"):
                np.testing.assert_array_equal(example[name][:count], own[name][steps])
                assert len(example[name]) == 10 and not example[name][count:].any()
            found.append(steps)
        return found

    first = draws(seed=1, repeat=30)
    assert first[:4] != first[4:8]
    assert first == draws(seed=1, repeat=30) and first[:4] != draws(seed=2)
    assert {step for steps in first for step in steps} == set(range(46))
    longer = next(iter(shardmill.load(tiles, "eval", temporal_samples=50, batch_size=2)))
    assert longer["x60"].shape == [1, 50, 4, 4, 3] and longer["num_observations"] == 20


def test_flips_are_fair_and_alike_for_all_resolutions_and_the_labels(tiles):
    [plain] = shardmill.iter_examples(tiles, "test")
    ways = [(), (0,), (1,), (0, 1)]

    def flips(dataset):
        found = []
        for example in dataset.unbatch().as_numpy_iterator():
            [way] = (
                way
                for way in ways
                if np.array_equal(example["labels"], np.flip(plain["labels"], way))
            )
            for name in IMAGES:
                assert np.array_equal(
                    example[name], np.flip(plain[name], [axis + 1 for axis in way])
                )
            found.append(way)
        return found

    def load():
        return shardmill.load(tiles, "test", augment=True, seed=0, repeat=160, batch_size=16)

    dataset = load()
    first = flips(dataset)
    assert all(22 < first.count(way) < 58 for way in ways)
    assert first == flips(load()) and first != flips(dataset)


def test_two_sections_normalized_per_channel_with_labels_per_date(tmp_path):
    early, late = small(0), tile_arrays(1, nobs=2, size=6, real=2)
    early["labels"][1] = 8
    late["year"][:] = 2017
    write_mtlcc(tmp_path / "in", {"2016": (4, {0: early}), "2017": (2, {0: late})}, [0], size=6)
    with pytest.raises(UsageError, match="Choose with --section: 2016, 2017"):
        decoded(Sentinel2, tmp_path / "in")
    assert "--labels-per-date" in decoded(Sentinel2, tmp_path / "in", section="2016").rejects[0]
    options = {
        "labels_per_date": True,
        "normalize": "zscore",
        "per_channel": True,
        "base_year": 2015,
    }
    Sentinel2(input=tmp_path / "in", output=tmp_path / "out", section=[2016, 2017], **options).run()
    real = np.concatenate([early["x20"][:3], late["x20"]])
    for split, raw, count, year in (("2016/train", early, 3, 1), ("2017/train", late, 2, 2)):
        [example] = shardmill.load(tmp_path / "out", split).as_numpy_iterator()
        expected = (raw["x20"][:count] - real.mean(axis=(0, 1, 2))) / real.std(axis=(0, 1, 2))
        np.testing.assert_allclose(
            example["x20"], np.pad(expected, [(0, 4 - count), *[(0, 0)] * 3]), atol=1e-5
        )
        assert example["year"].tolist() == [year] * count + [0] * (4 - count)
        assert example["labels"].shape == (4, 6, 6) and (example["labels"][count:] == -1).all()
    [sampled] = shardmill.load(tmp_path / "out", "2016/train", temporal_samples=5, augment=True)
    assert (sampled["labels"].numpy()[1] == 5).all() and (sampled["labels"].numpy()[3:] == -1).all()


def test_real_observations_come_first_in_date_order(tmp_path):
    arrays = small(0, real=4)
    arrays["doy"][:] = [200, 0, 10, 100]
    [record] = decoded(Sentinel2, small_folder(tmp_path, {0: arrays})).splits["train"]
    assert (record["doy"].tolist(), record["num_observations"]) == ([10, 100, 200, 0], 3)
    np.testing.assert_array_equal(record["x10"][:3], arrays["x10"][[2, 3, 0]])


def test_tiles_picked_by_hand_keep_their_split(tmp_path):
    small_folder(tmp_path, {tile: small(tile) for tile in range(4)}, train=[0, 1], evaluation=[2])
    result = decoded(Sentinel2, tmp_path, tile_ids="1,2,3")
    assert {s: [r["tile_id"] for r in records] for s, records in result.splits.items()} == {
        "train": [1],
        "eval": [2],
        "unlisted": [3],
    }


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            inputs.tile_example(tile_arrays(0, nobs=5, size=6)),
            "x10 is [5, 6, 6, 4], and dataset.ini calls for [4, 6, 6, 4]",
        ),
        (
            inputs.tile_example(small(0), **{"x60/data": bytes(80)}),
            "bytes of [10] int64 values, and its shape [4, 1, 1, 3]",
        ),
        (
            inputs.tile_example(small(0) | {"x20": small(0)["x20"] + 65536}),
            "observation 0: value out of range: x20",
        ),
        (inputs.tile_example(small(0) | {"x20": -small(0)["x20"]}), "which is not from 0 to 65535"),
        (inputs.example({"other": 1}), "not a tile"),
    ],
    ids=range(5),
)
def test_a_bad_tile_is_one_bad_record(tmp_path, record, message):
    small_folder(tmp_path, {0: small(0), 1: small(1), 3: small(3)})
    inputs.write_records(tmp_path / "data2016" / "0.tfrecord", [record])
    cut = tmp_path / "data2016" / "3.tfrecord.gz"
    cut.write_bytes(cut.read_bytes()[:-20])
    result = decoded(Sentinel2, tmp_path)
    assert result.counts == {"train": 1}
    assert "0.tfrecord: " in result.rejects[0] and message in result.rejects[0]
    assert "3.tfrecord.gz: record 0 at offset 0: damaged tile" in result.rejects[1]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (
            {"tileids/eval.tileids": "0\n"},
            {},
            "train_fold0.tileids and tileids/eval.tileids both list the tile 0",
        ),
        ({}, {"section": "2018"}, "no section 2018. Its sections: 2016"),
        (
            {"dataset.ini": "[2016]\ndatadir=x\nnobs=4\n"},
            {},
            "no key pix10. Its keys: datadir, nobs",
        ),
        ({}, {"fold": 3}, "train_fold3.tileids is missing. There are: tileids/eval.tileids"),
        ({}, {"tile_size": 48}, "--tile-size is for a folder of scenes"),
    ],
)
def test_a_folder_that_does_not_add_up(tmp_path, files, options, message):
    inputs.write_files(small_folder(tmp_path, {0: small(0)}), files)
    with pytest.raises(JobError, match=message):
        decoded(Sentinel2, tmp_path, **options)


@pytest.mark.parametrize(
    ("layout", "labels"), [("{date}_{m}m.tif", "y.tif"), ("{m}m/{date}.tif", "labels.tif")]
)
def test_geotiff_tiles_give_the_same_records(tmp_path, layout, labels):
    arrays = small(0)
    expected = decoded(Sentinel2, small_folder(tmp_path, {2: arrays})).splits
    (tmp_path / "data2016" / "2.tfrecord").unlink()
    folder, terms = tmp_path / "data2016" / "2", np.array(inputs.geotransform(2))
    inputs.write_raster(folder / labels, arrays["labels"][0], terms, "int32")
    for step in range(3):
        date = datetime.date(2015, 12, 31) + datetime.timedelta(int(arrays["doy"][step]))
        for name in IMAGES:
            inputs.write_raster(
                folder / layout.format(date=f"{date:%Y%m%d}", m=name[1:]), arrays[name][step], terms
            )
    found = decoded(Sentinel2, tmp_path).splits
    assert not any(record.pop("offset").any() for own in found.values() for record in own)
    np.testing.assert_equal(found, expected)
    # With no text files, the rasters tell the shape and the place.
    [record] = decoded(Sentinel2, tmp_path / "data2016", classes=tmp_path / "classes.txt").splits[
        "train"
    ]
    for name, values in expected["train"][0].items():
        np.testing.assert_array_equal(
            record[name], values[:3] if name in (*IMAGES, "doy", "year") else values
        )
    (folder / layout.format(date="20160103", m=20)).write_bytes(b"broken")
    assert "not a readable raster" in decoded(Sentinel2, tmp_path).rejects[0]
