import codecs
import os

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from beam_jobs import Har, JobError, load_transform
from tests import inputs
from tests.inputs import csv_line, har_values, write_files
from tests.outputs import by_id, decoded, manifest, stored
from tests.training import accuracy_after_training

VALUES = har_values(0, label=2, length=12)
LINE = csv_line(VALUES)


def test_the_real_sample(real_data, tmp_path):
    name = "sepHARData_a/eval/eval_0.csv"
    text = (real_data / "har" / name).read_text()
    line = np.array([float(cell) for cell in text.split(",")], np.float32)
    tarball = inputs.write_tar(tmp_path / "har.tar.gz", {name: text})

    summary = Har(input=tarball, output=tmp_path / "steps", holdout="test=0.9").run()
    assert "no record went to test" in summary.notices[1]
    [example] = shardmill.iter_examples(tmp_path / "steps", "eval")
    assert (example["length"], example["label"], example["id"]) == (10, 4, name.encode())
    assert manifest(tmp_path / "steps")["classes"][4] == "stairsup"
    for sensor, raw in zip(
        ("acc", "gyro"), np.hsplit(line[:2400].reshape(20, 120)[:10].astype(float), 2)
    ):
        np.testing.assert_allclose(
            example[sensor][:10], 2 * (raw - raw.min()) / np.ptp(raw) - 1, atol=1e-6
        )
        assert example[sensor].shape == (20, 60) and not example[sensor][10:].any()
        assert manifest(tmp_path / "steps")["statistics"][sensor]["mean"] == pytest.approx(
            raw.mean()
        )

    Har(input=tarball, output=tmp_path / "blocks", layout="blocks", normalize="none").run()
    [record] = stored(tmp_path / "blocks", "eval")
    np.testing.assert_array_equal(record["acc"], line[:1200])
    np.testing.assert_array_equal(record["gyro"], line[1200:2400])
    assert manifest(tmp_path / "blocks")["statistics"]["gyro"]["min"] is None  # it is all padding


@pytest.fixture(scope="module")
def activities(tmp_path_factory):
    """Sorted by class. The sample `gap` has a step of padding between real ones."""
    folder = tmp_path_factory.mktemp("har")
    files = {f"train/{n:03d}.csv": csv_line(har_values(n, n // 60, 8 + n % 13)) for n in range(360)}
    gap = har_values(0, length=5)
    gap[120:240] = 0
    tarball = inputs.write_tar(folder / "har.tgz", files | {"test/gap.csv": csv_line(gap)})
    Har(input=tarball, output=folder / "out", num_shards=3, holdout="eval=0.2").run()
    return folder / "out"


def test_input_sorted_by_class_comes_out_mixed(activities):
    labels = np.array([record["label"][0] for record in stored(activities, "train")])
    assert all(len(set(part)) == 6 for part in np.array_split(labels, 6))
    assert (labels[1:] != labels[:-1]).mean() > 0.7
    assert 45 < len(stored(activities, "eval")) < 100


def test_a_model_learns_from_it(activities):
    assert accuracy_after_training(activities) > 0.9


def test_padding_between_real_steps_stays_zero_and_is_never_sampled(activities):
    [example] = shardmill.iter_examples(activities, "test")
    assert example["length"] == 4
    assert example["acc"].any(axis=1).tolist() == [True, False, True, True, True] + [False] * 15
    [sampled] = shardmill.load(activities, "test", temporal_samples=6, features=["gyro", "length"])
    np.testing.assert_array_equal(sampled["gyro"], example["gyro"][[0, 2, 3, 4, 5, 6]])
    assert sampled["length"] == 4
    assert not shardmill.unscale(activities, example)["acc"][1].any()


def test_serving_gives_what_training_saw_beside_keras_3(activities):
    name, record = next(iter(by_id(activities, "train").items()))
    number = int(name[6:9])
    values = har_values(number, number // 60, 8 + number % 13)
    serve = load_transform(activities)
    for line in (csv_line(values), csv_line(values[:2400]).encode()):
        served = serve(line)
        np.testing.assert_array_equal(served["gyro"].ravel(), record["gyro"].astype(np.float32))
        assert "label" not in served
    raw = values[:2400].reshape(1, 20, 120)[..., 60:]
    for given in (served, {name: tf.constant(served[name][..., None]) for name in ("gyro",)}):
        np.testing.assert_allclose(
            np.reshape(shardmill.unscale(activities, given)["gyro"], raw.shape), raw, atol=1e-5
        )
    with pytest.raises(ValueError, match="wrong count of values: 3 instead of 2,406"):
        serve("1,2,3")
    assert tf.keras.version().startswith("3.") and "TF_USE_LEGACY_KERAS" not in os.environ


NAMES = ",".join(f"x{n}" for n in range(2406)) + "\n"
SAVED = {
    "crlf": LINE.replace("\n", "\r\n"),
    "no newline": LINE.strip(),
    "bom": codecs.BOM_UTF8 + LINE.encode(),
    "utf-16": LINE.replace("\n", "\r\n").encode("utf-16"),
    "spaces": " " + LINE.replace(",", " , "),
    "trailing comma": LINE.replace("\n", ",\n"),
    "blank lines": f"\n{LINE}\n,,,\n",
    "quoted": '"' + LINE.strip().replace(",", '","') + '"\n',
    "semicolons": LINE.replace(",", ";"),
    "semicolons and decimal commas": LINE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": '"'
    + LINE.strip().replace(",", '";"').replace(".", ",").replace(";", ",")
    + '"',
    "tabs": LINE.replace(",", "\t"),
    "only spaces": LINE.replace(",", " "),
    "header": NAMES + LINE,
    "excel": "sep=;\n" + (NAMES + LINE).replace(",", ";"),
    "pandas": "," + ",".join(map(str, range(2406))) + f"\n0,{LINE}",
    "short numbers": ",".join(map(repr, VALUES.tolist())),
    "signs": ",".join(f"{value:+.17E}" for value in VALUES).replace("-", "\u2212"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, content):
    result = decoded(Har, write_files(tmp_path, {"train/a.csv": content, "train/b.csv": LINE}))
    assert (result.counts, result.rejects) == ({"train": 2}, [])
    for record in result.splits["train"]:
        steps = VALUES[:2400].reshape(20, 120).astype(np.float32)
        np.testing.assert_array_equal(np.hstack([record["acc"], record["gyro"]]), steps)
        assert (record["label"], record["length"]) == (2, 12)


def with_cell(column, text):
    cells = LINE.strip().split(",")
    cells[column - 1] = text
    return ",".join(cells) + "\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (csv_line(VALUES[1:]), "column 2406: wrong count of values: 2,405 instead of 2,406"),
        (with_cell(17, "abc"), "column 17: not a number: 'abc'"),
        (with_cell(17, ""), "column 17: not a number: the cell is empty"),
        (with_cell(17, "1.2.3"), "column 17: not a number: '1.2.3'"),
        (with_cell(17, "1_0"), "column 17: not a number: '1_0'"),
        (with_cell(17, '"1,234"'), "column 17: not a number: '1,234'"),
        (with_cell(1, "#DIV/0!"), "column 1: not a number: '#DIV/0!'"),
        ("1.234,5;" + ";".join(["0,5"] * 2405) + "\n", "column 1: not a number: '1.234,5'"),
        (with_cell(17, "NaN"), "column 17: not finite: NaN"),
        (with_cell(17, "-inf"), "column 17: not finite: infinity"),
        (with_cell(17, "1e60"), "column 17: not finite: infinity, or too large for float32"),
        (with_cell(2401, "1"), "columns 2401 to 2406: label is not one-hot: 1 0 1 0 0 0"),
        (with_cell(2403, "0.5"), "columns 2401 to 2406: label is not one-hot: 0 0 0.5 0 0 0"),
    ],
)
def test_a_bad_line_is_named_by_member_line_and_column(tmp_path, line, message):
    files = {
        "train/alone.csv": line,
        "train/good.csv": LINE,
        "train/several.csv": f"{LINE}\n{line}{LINE}",
    }
    result = decoded(Har, inputs.write_tar(tmp_path / "a.tgz", files))
    assert result.counts == {"train": 3}
    for reject, place in zip(
        sorted(result.rejects), ("alone.csv: line 1", "several.csv: line 3"), strict=True
    ):
        assert reject.startswith(f"{tmp_path}/a.tgz: train/{place}, {message}")


def test_a_file_without_samples_is_a_bad_record(tmp_path):
    result = decoded(Har, write_files(tmp_path, {"train/empty.csv": "", "train/text.csv": NAMES}))
    assert [reject["reason"] for reject in result.ledger.rejects] == ["no samples"] * 2


def test_other_data_sets_of_this_form(tmp_path):
    write_files(tmp_path, {"val/a.csv": "1,2,3,4,5,6,7,8,0,0,0,0,0,1\n"})
    [record] = decoded(Har, tmp_path, steps=3, step_size=4, classes="up,down").splits["val"]
    assert (record["gyro"].tolist(), record["label"], record["length"]) == (
        [[3, 4], [7, 8], [0, 0]],
        1,
        2,
    )


def test_files_outside_split_folders_are_explained(tmp_path):
    with pytest.raises(JobError, match="folders named train, eval.*There are: a.csv"):
        decoded(Har, write_files(tmp_path / "loose", {"a.csv": LINE}))


@pytest.mark.parametrize("given", ["in", "in.tar.gz", "in/train in/eval", "in/train/* in/eval/*"])
def test_samples_in_the_subfolders_of_a_split_are_read(tmp_path, given):
    files = {"train/a.csv": LINE, "train/u1/b.csv": LINE, "eval/u2/c.csv": LINE}
    files["about/subjects.csv"] = "subject,age\nu1,30\n"
    write_files(tmp_path / "in", files)
    inputs.write_tar(tmp_path / "in.tar.gz", files)
    splits = decoded(Har, [str(tmp_path / path) for path in given.split()]).splits
    names = {split: sorted(r["id"][-5:] for r in records) for split, records in splits.items()}
    assert names == {"train": [b"a.csv", b"b.csv"], "eval": [b"c.csv"]}
