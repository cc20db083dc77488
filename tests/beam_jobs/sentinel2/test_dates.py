"""Which of the dates in a scene's names and metadata is taken for its acquisition."""

import pytest

from transforms.io import listing
from transforms.sentinel2.scenes import dates
from transforms.sentinel2.scenes.folders import find_scenes

PRODUCT, METADATA = "the product's name", "the metadata"
OLD_PRODUCT = "S2A_OPER_PRD_MSIL1C_PDMC_20210301T050846_R022_V20200604T102031_20200604T102035"
START = "<PRODUCT_START_TIME>2020-06-04T10:20:31.024Z</PRODUCT_START_TIME>"


def scenes_in(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return find_scenes(listing.list_inputs([str(root)], "/nowhere")[1])


@pytest.mark.parametrize(
    ("path", "time", "source"),
    [
        ("download_2021-03-01/T32UPU_20200604T102031_B02.tif", "102031", PRODUCT),
        ("season_2020-01-01/T32UPU_20200604T102031_B02_10m.jp2", "102031", PRODUCT),
        ("2021-03-01_S2A_MSIL2A_20200604T102031_N0500_R065/B02.tif", "102031", PRODUCT),
        (f"{OLD_PRODUCT}/B02.tif", "102031", PRODUCT),
        ("2020-01-01/S2B_32UPU_20200604_0_L2A_B02.tif", "", PRODUCT),
        ("2020-01-01/20200604T102031_20200604T102547_T32UPU.tif", "102031", PRODUCT),
        ("download_2021-03-01/field_2020-06-04_B02.tif", "", "the file's name"),
        ("2020-06-04/export_20210301_B02.tif", "", "the folder's name"),
        ("20200604/B02.tif", "", "the folder's name"),
    ],
)
def test_the_acquisition_in_a_name_wins(tmp_path, path, time, source):
    [scene] = scenes_in(tmp_path, {path: "x"})
    assert (str(scene.date), scene.time, scene.date_source) == ("2020-06-04", time, source)


@pytest.mark.parametrize("folder", ["download_2021-03-01", "scene"])
def test_the_metadata_wins_over_a_folder(tmp_path, folder):
    [scene] = scenes_in(tmp_path, {f"{folder}/B02.tif": "x", f"{folder}/MTD_MSIL2A.xml": START})
    assert (str(scene.date), scene.time, scene.date_source) == ("2020-06-04", "102031", METADATA)


def test_the_metadata_of_a_folder_does_not_date_several_scenes(tmp_path):
    files = {"a_20200604_B02.tif": "x", "a_20200709_B02.tif": "x", "MTD_MSIL2A.xml": START}
    scenes = scenes_in(tmp_path / "2021-03-01", files)
    assert list(dates.notices((scene.name, scene.date, scene.date_source) for scene in scenes)) == [
        "the date came from the file's name for 2 scenes: 2020-06-04 for a_20200604, "
        "2020-07-09 for a_20200709"
    ]
