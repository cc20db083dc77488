"""Tables of labels as data sets publish them, and the files that their rows name."""

import json
import shutil

import pyarrow.parquet
import pytest

from beam_jobs import Audio, JobError, Sentinel2, UsageError
from schemas.file_tables import FileTables, Row
from tests import inputs
from tests.inputs import write_files, write_tar
from tests.outputs import decoded
from tests.transforms.io.test_tables import TYPED, saved_as
from transforms.decode.placement import check_rows


def clips(*names):
    return dict.fromkeys(names, inputs.clip(inputs.tone(200, 0.1)))


def plain(value):
    if isinstance(value, bytes | str):
        return value.decode() if isinstance(value, bytes) else value
    return [plain(item) for item in value]


def fields(found, name):
    """Returns the split and one feature of each record, by the last part of the record's id."""
    assert found.rejects == []
    return {
        plain(record["id"]).rpartition("/")[2]: (split, plain(record[name]))
        for split, records in found.splits.items()
        for record in records
    }


def audio(folder, names, table, packed=False, **options):
    """Decodes clips with one table, which is `--metadata` unless `split_list` is given."""
    files = clips(*names)
    source = write_tar(folder / "in.tgz", files) if packed else write_files(folder / "in", files)
    write_files(folder, {"table": table})
    if "split_list" in options:
        options["split_list"] = f"{options['split_list']}={folder}/table"
    else:
        options["metadata"] = folder / "table"
    return decoded(Audio, source, duration=0.1, **options)


def codes(found):
    return [warning.code for warning in found.plan.warnings]


def test_fsd50k(tmp_path):
    table = 'fname,labels,mids,split\n64760,"Guitar,Music","/m/1,/m/2",train\n7,Bark,/m/3,val\n'
    found = audio(tmp_path, ["64760.wav", "7.wav"], table, columns="file=fname,labels=labels")
    assert fields(found, "labels") == {
        "64760.wav": ("train", ["Guitar", "Music"]),
        "7.wav": ("val", ["Bark"]),
    }


def test_desed(tmp_path):
    table = "filename\tevent_labels\nY-a_0.000_10.000.wav\tDog,Speech\nb.wav\t\n"
    columns = "file=filename,labels=event_labels"
    found = audio(tmp_path, ["Y-a_0.000_10.000.wav", "b.wav"], table, columns=columns)
    assert fields(found, "labels") == {
        "Y-a_0.000_10.000.wav": ("train", ["Dog", "Speech"]),
        "b.wav": ("train", []),
    }


def test_urbansound8k(tmp_path):
    table = "slice_file_name,fsID,fold,classID,class\na.wav,1,10,3,dog_bark\nb.wav,2,2,8,siren\n"
    options = {"columns": "file=slice_file_name,label=class,group=fold", "folds": "groups"}
    found = audio(tmp_path, ["audio/fold10/a.wav", "audio/fold2/b.wav"], table, **options)
    splits_of = found.plan.schema.splits_of
    assert {label: set(splits_of(part)) for part, label in fields(found, "label").values()} == {
        "siren": {"fold0/test", "fold1/train"},
        "dog_bark": {"fold1/test", "fold0/train"},
    }


def test_ljspeech(tmp_path):
    texts = ['"Printing, in 1450; the', 'only sense," he said', '"Yes."', '"No," he said']
    table = "".join(f"LJ001-{n}|{text}|{text}\n" for n, text in enumerate(texts))
    names = [f"LJ001-{n}.wav" for n in range(4)]
    options = {"columns": "file=1,text=3", "no_labels": True}
    found = audio(tmp_path, [f"wavs/{name}" for name in names], table, **options)
    assert fields(found, "text") == {name: ("train", text) for name, text in zip(names, texts)}
    assert "label" not in found.splits["train"][0]


def test_common_voice(tmp_path):
    header = "client_id\tpath\tsentence\tage\n"
    tables = {
        "train.tsv": header + 'c1\ta.mp3\t"Hi, you\t\n',
        "dev.tsv": header + "c2\tb.mp3\tNo\t\n",
    }
    write_files(tmp_path, clips("clips/a.mp3", "clips/b.mp3") | tables)
    found = decoded(
        Audio,
        tmp_path / "clips",
        metadata=[f"{split}={tmp_path}/{split}.tsv" for split in ("train", "dev")],
        columns="file=path,text=sentence,group=client_id",
        no_labels=True,
    )
    assert fields(found, "text") == {"a.mp3": ("train", '"Hi, you'), "b.mp3": ("dev", "No")}


def test_librispeech(tmp_path):
    tables = {
        "dev-clean/1/2/1-2.trans.txt": "1-2-0000 IT'S  A, B; C\n",
        "dev-clean/3/4/3-4.trans.txt": "3-4-0000 YES\n",
        "dev-clean/5/6/5-6.trans.txt": "5-6-0000 NOT DOWNLOADED\n",
    }
    write_files(tmp_path, clips("dev-clean/1/2/1-2-0000.flac", "dev-clean/3/4/3-4-0000.flac"))
    write_files(tmp_path, tables)
    options = {"columns": ["file=1", "text=2-"], "no_labels": True}
    found = decoded(Audio, tmp_path, metadata=f"{tmp_path}/**/*.trans.txt", **options)
    texts = {name: text for name, (_, text) in fields(found, "text").items()}
    assert texts == {"1-2-0000.flac": "IT'S  A, B; C", "3-4-0000.flac": "YES"}
    assert not found.plan.unused
    assert [w.code for w in check_rows(found.plan.schema.tables, {})] == ["row_without_file"]
    with pytest.raises(JobError, match="matches nothing. Check --metadata"):
        decoded(Audio, tmp_path, metadata=f"{tmp_path}/*.csv", **options)
    with pytest.raises(UsageError, match="must be the last column"):
        decoded(Audio, tmp_path, metadata="table", columns=["file=3", "text=2-"])


def test_bigearthnet(real_data, tmp_path):
    table = real_data / "sentinel2/bigearthnet-extras/metadata.parquet"
    [patch] = (real_data / "sentinel2/bigearthnet").glob("*/*")
    rows = {row["split"]: row for row in pyarrow.parquet.read_table(table).to_pylist()}.values()
    for name in (row["patch_id"] for row in rows):
        (tmp_path / "tile" / name).mkdir(parents=True)
        for band in patch.iterdir():
            shutil.copyfile(band, tmp_path / "tile" / name / band.name.replace(patch.name, name))
    options = {"patches": True, "metadata": table, "columns": "file=patch_id,labels=labels"}
    found = decoded(Sentinel2, tmp_path, **options)
    assert len(rows) == 3
    assert fields(found, "labels") == {r["patch_id"]: (r["split"], r["labels"]) for r in rows}


def test_eurosats_lists_name_jpg_files(real_data, tmp_path):
    image = next((real_data / "sentinel2").glob("eurosat*/**/*.tif")).read_bytes()
    write_files(tmp_path, {f"in/Forest/Forest_{n}.tif": image for n in (1, 2)})
    write_files(tmp_path, {"test.txt": "Forest_2.jpg\n"})
    options = {"patches": True, "resample": 10, "split_list": f"test={tmp_path}/test.txt"}
    options["band_order"] = "B1,B2,B3,B4,B5,B6,B7,B8,B9,B10,B11,B12,B8A"
    assert fields(decoded(Sentinel2, tmp_path / "in", **options), "label") == {
        "Forest_1.tif": ("train", "Forest"),
        "Forest_2.tif": ("test", "Forest"),
    }


@pytest.mark.parametrize("form", TYPED)
def test_typed_tables(tmp_path, form):
    missing = "#N/A" if form == "xlsx" else float("nan")
    rows = [["Split", "File Name", "LABEL"], ["Test", "a.wav", 10.0], [None, "b.wav", missing]]
    found = audio(tmp_path, ["a.wav", "b.wav"], saved_as(form, rows))
    assert [record["label"] for record in found.splits["test"]] == [b"10"]
    assert "no label" in found.rejects[0]
    found = audio(tmp_path, [], saved_as(form, [["clip"], ["a.wav"]]), split_list="dev")
    assert found.counts == {"dev": 1, "train": 1}


@pytest.mark.parametrize("packed", [False, True])
def test_a_value_is_what_was_typed(tmp_path, packed):
    labels = {"#1 bell.wav": "011", " b.wav": "11", "c.wav": "NA", "d.wav": "None"}
    table = "file_name,label\n# a remark, of two cells\n"
    table += "".join(f"{name},{label}\n" for name, label in labels.items())
    found = audio(tmp_path, labels, table, packed)
    assert fields(found, "label") == {name: ("train", label) for name, label in labels.items()}
    assert not list(check_rows(found.plan.schema.tables, found.ledger.seen))
    listed = "#1 bell.wav\n#c.wav\n b.wav\n"
    found = audio(tmp_path, labels, listed, packed, split_list="test", no_labels=True)
    assert sorted(record["id"] for record in found.splits["test"]) == [b" b.wav", b"#1 bell.wav"]


@pytest.mark.parametrize("packed", [False, True])
def test_paths_from_another_machine(tmp_path, packed):
    table = "file_name,label\n/mnt/old/clips/a.wav,x\nD:\\clips\\b.wav,y\n"
    found = audio(tmp_path, ["clips/a.wav", "clips/b.wav"], table, packed)
    assert fields(found, "label") == {"a.wav": ("train", "x"), "b.wav": ("train", "y")}


def matches(named, files):
    tables = FileTables([Row(file, {}, "table") for file in named], [], True)
    tables.match_files([(f"/in/{name}", name) for name in files], has_archives=False)
    return {f: named[index] for f in files for index in tables.rows_of(f"/in/{f}", f)}


def test_a_near_match_counts_only_where_nothing_is_better():
    assert matches(["a.wav"], ["a.wav", "a.flac"]) == {"a.wav": "a.wav"}
    assert matches(["a.jpg", "a.tif"], ["a.tif"]) == {"a.tif": "a.tif"}
    assert matches(["/o/cat/1.wav"], ["cat/1.wav", "dog/1.wav"]) == {"cat/1.wav": "/o/cat/1.wav"}
    assert matches(["/o/test/1.wav"], ["train/1.wav"]) == {}
    assert list(matches(["/o/a/1.wav", "/o/b/2.wav"], ["a/1.wav", "c/2.wav"])) == ["a/1.wav"]
    for named, files in (
        (["a.jpg"], ["a.tif", "a.jp2"]),
        (["/o/1.wav"], ["a/1.wav", "b/1.wav"]),
        (["/o/1.wav", "/p/1.wav"], ["1.wav"]),
    ):
        with pytest.raises(JobError, match="matches .* and|may be the file of"):
            matches(named, files)


def test_a_list_that_matches_nothing_is_an_error_on_a_first_run(tmp_path):
    with pytest.raises(JobError, match="table matches no input file. It names 'z.wav'"):
        audio(tmp_path, ["cat/a.wav"], "z.wav", split_list="test", append=True)
    found = audio(tmp_path, ["cat/a.wav"], "z.wav", True, split_list="test")
    with pytest.raises(JobError, match="table matches no input file"):
        list(check_rows(found.plan.schema.tables, found.ledger.seen))
    found = audio(tmp_path, ["cat/a.wav"], "z.wav", True, split_list="test", dry_run=True)
    assert [w.code for w in check_rows(found.plan.schema.tables, {})] == ["row_without_file"]
    found = audio(tmp_path, ["cat/a.wav"], "a.wav", True, split_list="test", sample=1e-9)
    assert not list(check_rows(found.plan.schema.tables, found.ledger.seen))


def test_a_table_in_another_encoding(tmp_path):
    table = "file_name;label\na.wav;кошка\n".encode("cp1251")
    [warning] = audio(tmp_path, ["a.wav"], table).plan.warnings
    assert warning.code == "encoding" and "--encoding" in warning.message
    found = audio(tmp_path, ["a.wav"], table, encoding="windows-1251")
    assert (fields(found, "label"), codes(found)) == ({"a.wav": ("train", "кошка")}, [])
    with pytest.raises(UsageError, match="is not an encoding"):
        audio(tmp_path, ["a.wav"], table, encoding="base64")


def json_lines(cells):
    return "\n".join(json.dumps({"file_name": f"{n}.wav", "x": c}) for n, c in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        ([["a", "b", None, "a"], '["a", "b"]', "['a', 'b']", "['a'\n 'b']", "a, b,a"], ["a", "b"]),
        (["('a', 'b')", "[np.str_('a'), np.str_('b')]", "[a, b]", "['a', nan, 'b']"], ["a", "b"]),
        ([[1.0, 2], "[1 2]", "[1. 2.]", "1.0,2", "1E+00,2"], ["1", "2"]),
        (["a, b;c", "['a, b' 'c']"], ["a, b", "c"]),
        (["", None, [], "[]", float("nan")], []),
    ],
)
def test_the_forms_of_a_list_of_labels(tmp_path, cells, names):
    files = [f"{n}.wav" for n in range(len(cells))]
    found = audio(tmp_path, files, json_lines(cells), columns="labels=x")
    assert fields(found, "labels") == dict.fromkeys(files, ("train", names))


@pytest.mark.parametrize("cell", ["['a', 'b'", "['a' ... 'z']", [["a"]], {"a": 1}])
def test_a_broken_list_is_an_error(tmp_path, cell):
    with pytest.raises(JobError, match="line 1: the labels .* are not a plain, whole list"):
        audio(tmp_path, ["0.wav"], json_lines([cell]), columns="labels=x")


@pytest.mark.parametrize(
    ("cells", "warns"),
    [
        (["dog,rain", "dog", "rain,dog"], True),
        (["dog, rain", "rain, dog"], True),
        (["dog; rain", "rain"], True),
        ([["dog"]], True),
        (["['dog' 'rain']"], True),
        (["Male speech, man speaking", "Speech", "[noise]", "0,5"], False),
    ],
)
def test_one_label_that_looks_like_a_list(tmp_path, cells, warns):
    found = audio(tmp_path, ["0.wav"], json_lines(cells), columns="label=x")
    assert codes(found) == ["label_lists"] * warns


def test_a_row_means_what_release_0_2_0_recorded(tmp_path):
    table = '{"file_name": "a.wav", "label": 1.0, "x": 3.0, "y": NaN, "z": ["a"]}'
    found = audio(tmp_path, ["a.wav"], table, columns="x=x,y=y,z=z")
    recorded = json.dumps({"label": "1", "x": "3.0", "y": "NaN", "z": '["a"]'})
    assert found.plan.schema.tables.meaning(f"{tmp_path}/in/a.wav", "a.wav") == (recorded, None)
    assert fields(found, "y") == {"a.wav": ("train", "")}


def test_labels_between_bars(tmp_path):
    table = "file_name,tags\na.wav,dog|rain\nb.wav,rain\n"
    found = audio(tmp_path / "1", ["a.wav", "b.wav"], table, columns="labels=tags")
    assert fields(found, "labels")["a.wav"] == ("train", ["dog", "rain"])
    single = audio(tmp_path / "2", ["a.wav", "b.wav"], table, columns="label=tags")
    assert [warning.code for warning in single.plan.warnings] == ["label_lists"]


def test_a_multi_hot_vector_is_no_list_of_classes(tmp_path):
    with pytest.raises(JobError, match="line 2: .* look like a multi-hot vector"):
        audio(tmp_path, ["a.wav"], 'file_name,tags\na.wav,"[0, 1, 0]"\n', columns="labels=tags")


def test_an_unquoted_table_between_tabs_keeps_all_its_quotes(tmp_path):
    table = 'file_name\ttext\na.wav\t"Whole"\nb.wav\t"Open\n'
    found = audio(tmp_path, ["a.wav", "b.wav"], table, columns="text=text", no_labels=True)
    assert [text for _, text in fields(found, "text").values()] == ['"Whole"', '"Open']
    tables = found.plan.schema.tables  # an append compares this with what release 0.2.0 stored
    assert tables.meaning(found.plan.sources[0].path, "a.wav")[0] == '{"text": "Whole"}'
