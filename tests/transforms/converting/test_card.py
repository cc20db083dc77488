"""The card and croissant.json, made from changed manifests. tests/interop has the real tools."""

import copy
import dataclasses
import json

import markdown
import pytest
import yaml
from bs4 import BeautifulSoup

import shardmill
from shardmill.format.manifest import Manifest
from tests.release.cases import ALL_CASES, SECOND
from transforms.converting.card import card
from transforms.converting.class_names import distinct_names
from transforms.converting.croissant import croissant
from transforms.converting.formats import Conversion, ConvertedFile, ConvertedSplit

AWKWARD = [
    "\n---\nconfigs: []",
    "<script>alert(1)</script>",
    "```\n# title",
    "![x](y) | *z*",
    "1e3",
    "null",
    "\x1b[2J\u2028\udcff",
]


def conversion_of(case, features=None, **changed):
    original = shardmill.read_manifest(case.data)
    manifest = Manifest(original.folder, copy.deepcopy(original.json) | changed, original.splits)
    splits = []
    for source, split in manifest.splits.items():
        name = source.replace("/", "_")
        file = ConvertedFile(f"{name}/{name}-00000-of-00001.parquet", split.num_records, 2048, "")
        chosen = {n: f for n, f in split.features.items() if not features or n in features}
        splits.append(ConvertedSplit(name, source, chosen, (file,)))
    return Conversion(manifest, tuple(splits))


def parts_of(conversion):
    _, header, text = card(conversion).split("---\n", 2)
    return yaml.safe_load(header), text


def rows_of(text):
    return [line.split() for line in text.splitlines() if line.startswith("    ")]


def test_the_card_has_the_facts_of_the_manifest():
    _, text = parts_of(conversion_of(SECOND.cases["speakers"]))
    rows = rows_of(text)
    assert [
        "train",
        "train",
        "default",
        "8",
        "2.0",
        "KiB",
        "train/train-*-of-00001.parquet",
    ] in rows
    assert ["default", "mel", "float32", "[time=4,", "frequency=4]"] in rows
    assert ["1", "yes", "1", "1", "4"] in rows
    assert ["mel", "-9.91449", "5.85321", "-0.842545", "3.63275"] in rows
    assert ["percentiles", "[10.0,", "90.0]"] in rows
    assert ["metadata", '[".../clips.csv"]'] in rows
    assert "4 rows about no input file: 12.wav (.../clips.csv: line 14)" in text


def test_each_schema_has_a_config_and_the_first_is_the_default():
    header, _ = parts_of(conversion_of(SECOND.cases["yt8m"]))
    first, second = header["configs"]
    assert (first["config_name"], first["default"]) == ("train_all", True)
    assert [files["split"] for files in second["data_files"]] == ["train_frames", "validate_frames"]
    frames = {"name": "rgb", "list": {"list": {"dtype": "float32"}, "length": 8}}
    assert frames in header["dataset_info"][1]["features"]


def test_classes_get_distinct_names_because_hugging_face_refuses_others():
    header, _ = parts_of(conversion_of(SECOND.cases["nightly"], classes=["Rock", "", "Rock"]))
    label = next(f for f in header["dataset_info"][0]["features"] if f["name"] == "label")
    assert label["dtype"]["class_label"]["names"] == {"0": "Rock", "1": "(1)", "2": "Rock (2)"}


def test_a_name_that_is_put_on_one_line_does_not_take_another_class_s_name():
    assert distinct_names(["a\nb", "a b"]) == ["a b (0)", "a b"]


def test_the_header_changes_with_the_values_because_hugging_face_caches_by_it():
    conversion = conversion_of(SECOND.cases["nightly"])
    first, *others = conversion.splits
    first = dataclasses.replace(first, files=(dataclasses.replace(first.files[0], sha256="1"),))
    changed = dataclasses.replace(conversion, splits=(first, *others))
    assert parts_of(changed)[0]["configs"] != parts_of(conversion)[0]["configs"]


def test_a_partial_copy_has_only_the_codes_of_the_warnings():
    warnings = [{"code": "leak", "message": "ana is in two splits", "count": 1}]
    _, text = parts_of(conversion_of(SECOND.cases["nightly"], ["label"], warnings=warnings))
    assert ["leak"] in rows_of(text) and "ana is" not in text


def test_features_that_were_not_converted_are_not_described():
    conversion = conversion_of(SECOND.cases["yt8m"], features=["id"])
    header, text = parts_of(conversion)
    assert [config["config_name"] for config in header["configs"]] == ["default"]
    for description in (text, croissant(conversion)):
        assert "rgb" not in description
        assert "topic 0" not in description


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_no_folder_of_the_input_is_named(case):
    conversion = conversion_of(case)
    for text in (card(conversion), croissant(conversion)):
        assert case.neutral_path not in text
        assert str(case.folder) not in text


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("/home/ann lee/my data/labels.csv", ".../labels.csv"),
        ("/home/a=/b/reference/", ".../reference"),
        (["train/all=/home/ann/list.txt"], ["train/all=.../list.txt"]),
        ({"table": "s3://bucket/ann/t.csv"}, {"table": ".../t.csv"}),
        (["train/*", "acc=a/b.csv:x"], ["train/*", "acc=a/b.csv:x"]),
    ],
)
def test_an_option_keeps_only_the_last_name_of_a_path(value, shown):
    case = SECOND.cases["nightly"]
    options = shardmill.read_manifest(case.data)["options"] | {"own": value}
    _, text = parts_of(conversion_of(case, options=options))
    assert ["own", json.dumps(shown)] in [line.split(None, 1) for line in text.splitlines()]


def test_a_warning_keeps_only_the_last_name_of_a_path():
    message = (
        "train/all has /home/ann lee/my data/a.wav, '/home/ann lee/b.wav' and gs://ann/x/c.wav, "
        "which are 1 / 2 of it"
    )
    inputs = [{"path": "/home/ann lee/my data/a.wav"}]
    warnings = [{"code": "leak", "message": message, "count": 1}]
    _, text = parts_of(conversion_of(SECOND.cases["nightly"], inputs=inputs, warnings=warnings))
    assert "train/all has .../a.wav, '.../b.wav' and .../c.wav, which are 1 / 2 of it" in text


def test_text_from_users_stays_text():
    case = SECOND.cases["nightly"]
    conversion = conversion_of(
        case,
        classes=AWKWARD,
        job=AWKWARD[2],
        warnings=[{"code": text, "message": text, "count": 1} for text in AWKWARD],
        options=shardmill.read_manifest(case.data)["options"] | {text: text for text in AWKWARD},
    )
    header, text = parts_of(conversion)
    label = next(f for f in header["dataset_info"][0]["features"] if f["name"] == "label")
    on_one_line = ["--- configs: []", AWKWARD[1], "``` # title", *AWKWARD[3:6], "\x1b[2J \\udcff"]
    assert list(label["dtype"]["class_label"]["names"].values()) == on_one_line
    assert b'"1e3"' in card(conversion).encode()

    page = BeautifulSoup(markdown.markdown(text, extensions=["extra"]), "html.parser")
    assert {tag.name for tag in page.find_all()} == {"h1", "h2", "p", "pre", "code"}
    assert [title.text for title in page.find_all("h1")] == ["Data set card"]
    assert AWKWARD[1] in page.text

    names = json.loads(croissant(conversion))["recordSet"][-1]["data"]
    assert [row["class-names/name"] for row in names] == AWKWARD
