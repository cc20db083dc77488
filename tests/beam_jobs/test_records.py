"""The job `records`: existing Examples and tables, with an inferred schema."""

import datetime
import gzip
import shutil

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from pyarrow import parquet

import beam_jobs
import shardmill
from beam_jobs import JobError, Records, UsageError
from shardmill.format.records import framed
from tests import outputs
from tests.outputs import decoded
from transforms.io import tfrecord_input


def example(values):
    features = {}
    for name, value in values.items():
        items = list(value) if isinstance(value, list | np.ndarray) else [value]
        if not items:
            features[name] = {}
        elif isinstance(items[0], bytes):
            features[name] = {"bytes_list": {"value": items}}
        else:
            kind = "float_list" if isinstance(items[0], float) else "int64_list"
            features[name] = {kind: {"value": items}}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write_examples(path, records, compress=bytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compress(b"".join(part for r in records for part in framed(example(r)))))
    return path


def from_csv(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    return decoded(Records, tmp_path / "table.csv", **options)


def forms(result):
    return {n: (f.dtype, f.shape) for n, f in result.plan.schema.features("train").items()}


def column(result, name, split="train"):
    return [np.asarray(record[name]).tolist() for record in result.splits[split]]


def picture(number):
    return {
        "image/encoded": b"\xff\xd8\0" + bytes([number, 0]),
        "image/pixels": [number + step / 4 for step in range(6)],
        "Width (cm)": float(number),
        "width (cm)": float(-2 * number),
        "boxes": [float(number)] * (2 * (number % 3)),
        "tokens": list(range(number % 4)),
        "words": [b"a", b"b"],
        "key": 2**62 + number,
        "image/class": [b"dog", b"cat"][number % 2],
    }


PICTURES = {
    "columns": "label=image/class,id=key",
    "shape": ["image/pixels=2,3", "boxes=-1,2"],
    "normalize": "zscore",
    "quiet": True,
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    write_examples(folder / "train-00000-of-00001", map(picture, range(24)), gzip.compress)
    beam_jobs.run("records", input=f"{folder}/train-*", output=folder / "out", **PICTURES)
    return folder


def test_floats_are_scaled_and_the_rest_passes_through(pictures):
    out = pictures / "out"
    assert shardmill.read_manifest(out)["classes"] == ["cat", "dog"]
    records = list(shardmill.iter_examples(out, "train", one_hot=True))
    assert len(records) == 24
    for record in records:
        number = int(record["key"]) - 2**62
        assert record["image/encoded"] == picture(number)["image/encoded"]
        assert record["tokens"].tolist() == picture(number)["tokens"]
        assert record["image/class"].tolist() == [number % 2, 1 - number % 2]
        assert record["image/pixels"].shape == (2, 3)
        assert record["boxes"].shape == (number % 3, 2)
        scaled = (number - 11.5) / np.arange(24).std()
        assert record["Width (cm)"] == pytest.approx(scaled, abs=1e-5)
        assert record["width (cm)"] == pytest.approx(-scaled, abs=1e-5)
    batch = next(iter(shardmill.load(out, "train", batch_size=4, one_hot=True)))
    assert (batch["image/pixels"].shape, batch["image/class"].shape) == ((4, 2, 3), (4, 2))


def test_serving_takes_examples_with_or_without_the_label(pictures, tmp_path):
    import keras

    out = pictures / "out"
    [trained] = (r for r in shardmill.iter_examples(out, "train") if r["key"] == 2**62 + 5)
    bare = {name: v for name, v in picture(5).items() if name not in ("image/class", "key")}
    raw = [example(picture(5)), example(bare)]
    for served in (beam_jobs.serving_module(out)(raw), beam_jobs.load_transform(out)(raw)):
        assert "image/class" not in served
        for row in range(2):
            for name in ("image/pixels", "Width (cm)", "width (cm)", "boxes", "tokens"):
                np.testing.assert_allclose(np.array(served[name][row]), trained[name], atol=1e-6)
    model = keras.Sequential([keras.Input((2, 3)), keras.layers.Flatten()])
    beam_jobs.export(model, out, tmp_path, features=["image/pixels"])
    predicted = tf.saved_model.load(str(tmp_path)).serve(tf.constant(raw))
    np.testing.assert_allclose(predicted[1], trained["image/pixels"].ravel(), atol=1e-6)


def test_an_append_keeps_the_schema_of_the_data_set(pictures, tmp_path):
    shutil.copytree(pictures / "out", tmp_path / "out")
    # By themselves, these records would make `tokens` a single number.
    new = write_examples(tmp_path / "train-1", map(picture, (25, 29)))
    beam_jobs.run("records", input=new, output=tmp_path / "out", append=True, **PICTURES)
    records = {int(r["key"]): r for r in shardmill.iter_examples(tmp_path / "out", "train")}
    assert len(records) == 26
    assert records[2**62 + 29]["tokens"].tolist() == [0]
    assert records[2**62 + 29]["image/class"] == 0


def test_the_real_video_level_shards_keep_their_values(real_data, tmp_path):
    folder = real_data / "yt8m" / "video"
    options = {"columns": "labels=labels,id=id", "analyze": "validate", "quiet": True}
    beam_jobs.run("records", input=folder, output=tmp_path, **options)
    written = outputs.by_id(tmp_path, "validate")
    originals = outputs.serialized(sorted(folder.iterdir()))
    assert len(written) == len(originals) > 0
    for data in originals:
        original = outputs.values_of(tf.train.Example.FromString(data).features)
        record = written[original["id"][0].decode()]
        assert record.keys() == original.keys()
        for name, values in original.items():
            np.testing.assert_array_equal(record[name], values)


def test_a_later_record_that_does_not_fit_names_the_feature(tmp_path):
    good = {"x": [1.0, 2.0], "n": 1}
    later = [good | {"x": [1.0]}, good | {"n": 1.5}, {"n": 1}, good | {"y": 1}]
    path = write_examples(tmp_path / "a.tfrecord", [good] * 1000 + later)
    result = decoded(Records, path)
    assert result.counts == {"train": 1000}
    faults = ["'x' has 1 values, not 2", "'n' is float32, not int64", "no 'x'", "'y' is not in"]
    assert all(fault in reject for fault, reject in zip(faults, result.rejects, strict=True))
    assert decoded(Records, path, features="x", shape="x=-1").counts == {"train": 1004}


def test_a_dry_run_prints_the_schema(tmp_path):
    path = write_examples(tmp_path / "a.tfrecord", map(picture, range(4)))
    notices = decoded(Records, path, dry_run=True, shape="image/pixels=2,3,boxes=-1").plan.notices
    assert {"  image/pixels: float32 [2, 3], analyzed", "  tokens: int64 [-1]"} < {*notices}


def test_a_sequence_example_is_refused(tmp_path):
    lists = {"feature_list": {"x": {"feature": [{"float_list": {"value": [1]}}]}}}
    data = tf.train.SequenceExample(feature_lists=lists).SerializeToString()
    (tmp_path / "a.tfrecord").write_bytes(b"".join(framed(data)))
    with pytest.raises(UsageError, match=r"SequenceExample.*yt8m.*sequences"):
        decoded(Records, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "boxes=2,-1"}, "Only the first"),
        ({"shape": "words=2"}, "can only be -1"),
        ({"types": "key=long"}, "not one of float, int, string"),
        ({"features": "absent"}, "no feature 'absent'"),
        ({"columns": "label=tokens"}, "pass labels=tokens"),
        ({"columns": "label=boxes"}, "holds floats"),
        ({"assign": "test=a"}, "--columns group="),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, options, message):
    path = write_examples(tmp_path / "a.tfrecord", map(picture, range(4)))
    with pytest.raises(UsageError, match=message):
        decoded(Records, path, **options)


def test_splits_come_from_names_and_folders(tmp_path):
    for name in ("a/train-0-of-1", "a/validation-0-of-1", "test/part-0", "a/part-0"):
        write_examples(tmp_path / name, [{"x": 1.0}])
    assert decoded(Records, f"{tmp_path}/*/*").counts == {"train": 2, "validation": 1, "test": 1}
    assert decoded(Records, f"{tmp_path}/*/*", split="eval").counts == {"eval": 4}
    with pytest.raises(JobError, match="give a glob"):
        decoded(Records, tmp_path)


def test_records_are_placed_by_group_id_or_record(tmp_path):
    lines = [f"{n},g{n % 10},{n % 4 == 0},{'dev' if n < 3 else ''}" for n in range(200)]
    text, backwards = ("\n".join(["n,g,c,s", *own]) for own in (lines, lines[::-1]))

    def placed(text=text, **options):
        return from_csv(tmp_path, text, **options)

    assert 30 < placed(holdout="test=0.25").counts["test"] < 70
    by_id = [placed(own, holdout="test=0.25", columns="id=n") for own in (text, backwards)]
    assert column(by_id[0], "n", "test") == column(by_id[1], "n", "test")[::-1]
    grouped = placed(holdout="test=0.5", columns="group=g", assign="eval=g1")
    assert {*column(grouped, "g", "eval")} == {b"g1"}
    assert not {*column(grouped, "g", "test")} & {*column(grouped, "g")}
    even = placed(holdout="test=0.2", columns="label=c", stratify=True)
    assert sorted(column(even, "c", "test")) == [b"False"] * 30 + [b"True"] * 10
    assert list(placed(folds=4).counts.values()) == [50] * 4
    assert list(placed(folds="groups", columns="group=g").counts.values()) == [20] * 10
    assert placed(columns="split=s").counts == {"dev": 3, "train": 197}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("x,zip,n,name\n1.5,011,9007199254740993,Zoë\n2,12,-3,NA\n", "utf-8-sig"),
        ("x;zip;n;name\r\n1,5;011;9007199254740993;Zoë\r\n2;12;-3;NA\r\n;;;\r\n", "cp1252"),
        ("Sales\n\nx\tzip\tn\tname\n1.5\t011\t9007199254740993\tZoë\n2\t12\t-3\tNA", "utf-16"),
        (',x,zip,n,name\n0,1.5,"011",9007199254740993,Zoë\n1,2.0,12,-3,NA\n', "utf-8"),
    ],
)
def test_csv_as_people_save_it(tmp_path, text, encoding):
    result = from_csv(tmp_path, text, encoding)
    assert {name: column(result, name) for name in forms(result)} == {
        "x": [1.5, 2],
        "zip": [b"011", b"12"],
        "n": [2**53 + 1, -3],
        "name": ["Zoë".encode(), b"NA"],
    }


def test_between_commas_a_quoted_comma_is_no_decimal_mark(tmp_path):
    with pytest.raises(UsageError, match="'1,2' is no plain number"):
        from_csv(tmp_path, 'x,y\n"1,2",a\n3,b\n')


def test_a_missing_number_is_a_bad_record_that_names_the_column(tmp_path):
    result = from_csv(tmp_path, "x,y\n1.5,a\n,b\nNaN,c\n2.5\n")
    faults = ["line 3: missing value: 'x' is empty", "'x' is 'NaN'", "line 5: wrong number"]
    assert all(fault in reject for fault, reject in zip(faults, result.rejects, strict=True))


@pytest.mark.parametrize(
    ("cell", "kind", "value"),
    [("2.5", "float", 2.5), ("011", "string", b"011"), ("9" * 19, "string", b"9" * 19)],
)
def test_a_wrong_guess_says_how_to_correct_it(tmp_path, cell, kind, value):
    text = "x\n" + "1\n" * 1000 + cell
    with pytest.raises(JobError, match=f"line 1002: 'x' is {cell}.*--types x={kind}"):
        from_csv(tmp_path, text)
    assert column(from_csv(tmp_path, text, types=f"x={kind}"), "x")[-1] == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('x,y\n"1,234",a\n5,b\n', "'1,234' is no plain number"),
        ("5.1,3.5,a\n4.9,3.0,b\n", "must have the columns' titles"),
        ("x,x\n1,2\n", "two columns"),
        ('x,y\n1,"a\n2,b\n', "line 2: the row is not valid CSV"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, message):
    with pytest.raises(JobError, match=message):
        from_csv(tmp_path, text)


def test_long_numbers_that_float32_rounds_give_a_warning(tmp_path):
    result = from_csv(tmp_path, "user\n123456789.0\n")
    assert [warning.code for warning in result.ledger.findings.warnings()] == ["rounded"]
    assert column(from_csv(tmp_path, "user\n123456789.0\n", types="user=int"), "user") == [
        123456789
    ]


def test_a_last_row_of_totals_is_a_bad_record(tmp_path):
    result = from_csv(tmp_path, "word,n\ntotal,1\nb,2\nTotal,3\n")
    assert column(result, "n") == [1, 2]
    assert "line 4: row of totals" in result.rejects[0]


def test_numbers_as_labels(tmp_path):
    indices = from_csv(tmp_path, "x,c\n1,2.0\n1,NaN\n1,0\n", columns="label=c")
    assert (column(indices, "c"), len(indices.rejects)) == ([2, 0], 1)
    assert column(from_csv(tmp_path, "c\n-1\n1\n", columns="label=c"), "c") == [b"-1", b"1"]
    with pytest.raises(UsageError, match="holds floats"):
        from_csv(tmp_path, "c\n2.5\n1\n", columns="label=c")


def test_a_cell_may_list_labels(tmp_path):
    result = from_csv(tmp_path, 'x,tags\n1,"a,b"\n2,\n', columns="labels=tags")
    assert column(result, "tags") == [[b"a", b"b"], []]


def test_parquet_columns_keep_their_values(tmp_path):
    table = {
        "x": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "grid": [[[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]], []],
        "n": [2**53 + 1, 2, None],
        "image": [{"bytes": b"a\0"}] * 3,
        "kind": pa.array(["011", "b", "b"]).dictionary_encode(),
        "flag": [True, False, True],
        "day": [datetime.date(2024, 1, 2)] * 3,
        "__index_level_0__": [7, 8, 9],
    }
    parquet.write_table(pa.table(table), tmp_path / "a.parquet")
    result = decoded(Records, tmp_path)
    assert result.splits["train"][0].pop("image.bytes") == b"a\0"
    assert {name: column(result, name) for name in result.splits["train"][0]} == {
        "x": [[1, 2], [3, 4]],
        "grid": table["grid"][:2],
        "n": [2**53 + 1, 2],
        "kind": [b"011", b"b"],
        "flag": [1, 0],
        "day": [b"2024-01-02"] * 2,
    }
    assert result.rejects == [f"{tmp_path}/a.parquet: row 3: missing value: 'n' is null"]


@pytest.mark.parametrize("name", ["a.parquet", "a.tfrecord"])
def test_a_large_file_is_divided(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tfrecord_input, "SPAN_BYTES", 1000)
    if name == "a.parquet":
        parquet.write_table(pa.table({"n": range(500)}), tmp_path / name, row_group_size=70)
    else:
        write_examples(tmp_path / name, ({"n": n} for n in range(500)))
    result = decoded(Records, tmp_path)
    assert len(result.plan.sources) > 2
    assert column(result, "n") == list(range(500))


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ([0, 1, 0], {"columns": "labels=y"}, "look like a multi-hot vector"),
        ([[1.0, 2, 3], [4, 5, 6]], {"shape": "y=3,2"}, "'y' has the shape [2, 3]"),
    ],
)
def test_a_list_is_not_given_another_meaning(tmp_path, cell, options, message):
    parquet.write_table(pa.table({"x": [1.0], "y": [cell]}), tmp_path / "a.parquet")
    assert message in decoded(Records, tmp_path, **options).rejects[0]


def test_a_column_of_only_bad_cells_names_the_first(tmp_path):
    parquet.write_table(pa.table({"y": [[[1, 2], [3]]]}), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="the lists within 'y' differ in length"):
        decoded(Records, tmp_path)
