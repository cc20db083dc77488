import json
import pickle
import shutil
from collections.abc import Mapping

import pytest

from shardmill import read_manifest
from tests.conftest import ROOT

DATA = ROOT / "tests" / "release" / "format1" / "har" / "data"
CONTENT = json.loads((DATA / "manifest.json").read_text())


def test_it_is_a_mapping_of_the_json():
    manifest = read_manifest(DATA)
    assert isinstance(manifest, Mapping) and manifest
    assert dict(manifest) == {**manifest} == CONTENT
    assert list(manifest) == list(CONTENT) and len(manifest) == len(CONTENT)
    assert "splits" in manifest and "folder" not in manifest and 0 not in manifest
    assert (manifest.get("job"), manifest.get("absent", 7)) == ("har", 7)
    assert manifest.splits["train"].num_records == manifest["splits"]["train"]["num_records"]
    with pytest.raises(KeyError, match="absent"):
        manifest["absent"]


def test_it_is_read_only_and_like_a_dict_has_no_hash():
    manifest = read_manifest(DATA)
    with pytest.raises(TypeError):
        manifest["job"] = "other"
    with pytest.raises(AttributeError):
        manifest.json = {}
    with pytest.raises(TypeError, match="unhashable type: 'Manifest'"):
        hash(manifest)


def test_it_equals_its_json_and_its_pickle_but_not_that_of_another_folder(tmp_path):
    manifest = read_manifest(DATA)
    copy = pickle.loads(pickle.dumps(manifest))
    assert manifest == CONTENT == copy == manifest and copy.splits == manifest.splits
    assert manifest != CONTENT | {"job": "other"} and manifest != list(CONTENT)
    shutil.copy(DATA / "manifest.json", tmp_path)
    assert read_manifest(tmp_path) != manifest


def test_a_manifest_without_counts_opens_because_reading_does_not_need_them(tmp_path):
    content = {key: value for key, value in CONTENT.items() if key != "counts"}
    (tmp_path / "manifest.json").write_text(json.dumps(content))
    manifest = read_manifest(tmp_path)
    assert manifest.splits["train"].num_records == 12
    assert [run["counts"] for run in manifest.runs] == [None]
