"""`shardmill convert` writes the readers' values, and never leaves an output that looks whole."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs import Feature, FileJob, Schema
from beam_jobs.cli import main, synthetic
from beam_jobs.output import converting, locking
from beam_jobs.output.conversion_folder import RECORD_NAME
from beam_jobs.registry import run
from schemas.errors import JobError, UsageError
from shardmill.reading.examples import shard_examples
from tests.beam_jobs.output.disk_changes import intercepted
from tests.conftest import ROOT
from tests.inputs import write_files
from tests.outputs import tree
from tests.release.cases import ALL_CASES
from transforms.converting import parquet, stage
from transforms.tasks import run_here

VIDEOS = ROOT / "tests/release/format2/yt8m/data"
NIGHTLY = ROOT / "tests/release/format2/nightly/data"


def convert(source, output, format_name="parquet", **options):
    def here(step, state, kind):
        return run_here(step, state)

    return converting.convert(str(source), str(output), format_name, here, **options)


def assert_has_the_readers_values(conversion, output):
    manifest = conversion.manifest
    for split in conversion.splits:
        source = manifest.splits[split.source]
        expected = [
            example
            for shard in source.shards
            if shard.num_records
            for example in shard_examples(manifest, source, shard, shard.num_records)
        ]
        rows = pq.read_table(output / split.name).to_pylist()
        assert len(rows) == source.num_records
        for row, example in zip(rows, expected, strict=True):
            assert list(row) == list(split.features)
            for name, value in row.items():
                if split.features[name].dtype == "string" and name not in split.binary:
                    value = np.char.encode(np.array(value, str)).tolist()
                assert value == np.asarray(example[name], object).tolist(), name


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_every_released_data_set_keeps_its_values_and_their_order(case, tmp_path):
    conversion = convert(case.data, tmp_path)
    assert [split.source for split in conversion.splits] == list(conversion.manifest.splits)
    assert_has_the_readers_values(conversion, tmp_path)


def test_the_command_gives_the_same_bytes_as_any_other_run(tmp_path, capsys):
    flags = ["--input", str(VIDEOS), "--output", str(tmp_path / "a"), "--format", "parquet"]
    flags += ["--split", "*/all", "--features", "labels", "id"]
    assert main(["convert", *flags, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["split_names"] == {"train/all": "train_all", "validate/all": "validate_all"}
    assert printed["splits"]["train_all"]["num_records"] == 6
    copy = shutil.copytree(VIDEOS, tmp_path / "elsewhere" / "data")
    convert(copy, tmp_path / "b", splits=["*/all"], features=["labels", "id"])
    assert tree(tmp_path / "a") == tree(tmp_path / "b")
    assert tree(copy) == tree(VIDEOS)
    columns = pq.read_table(tmp_path / "a" / "train_all").schema
    assert columns == pa.schema({"labels": pa.list_(pa.int64()), "id": pa.string()})
    assert main(["convert", *flags]) == 2
    assert "Pass --overwrite" in capsys.readouterr().err


def test_floats_are_split_into_byte_streams_and_float16_is_widened(tmp_path):
    [split] = convert(VIDEOS, tmp_path, splits=["train/all"], features=["top2_rgb"]).splits
    path = tmp_path / split.files[0].path
    column = pq.read_metadata(path).row_group(0).column(0)
    assert "BYTE_STREAM_SPLIT" in column.encodings
    assert (column.physical_type, column.compression) == ("FLOAT", "ZSTD")
    assert pq.read_schema(path).field(0).type == pa.list_(pa.list_(pa.float32(), 8), 2)


def test_quantized_frames_take_about_a_byte_for_each_value():
    feature = Feature("rgb", shape=(None, 1024), encoding="raw", stored_dtype="uint8")
    frames = np.random.default_rng(0).integers(256, size=(200, 1024)).astype(np.float32) / 63.75
    file = io.BytesIO()
    parquet.ParquetFormat().write(file, {"rgb": feature}, [{"rgb": [frames]}])
    assert file.tell() < 1.03 * frames.size


@pytest.mark.parametrize("job", ["yt8m", "audio"])
def test_parquet_is_no_larger_than_the_shards(job, tmp_path):
    if job == "yt8m":
        synthetic.write_videos(tmp_path / "in", 1, 60, frames=(20, 30))
    else:
        synthetic.write_clips(tmp_path / "in", 8)
    run(job, input=tmp_path / "in", output=tmp_path / "data", workers=1)
    conversion = convert(tmp_path / "data", tmp_path / "out")
    for split in conversion.splits:
        assert split.num_bytes <= conversion.manifest.splits[split.source].num_bytes


def test_a_shard_is_written_in_row_groups_of_a_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "_BATCH_RECORDS", 5)
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 1)
    conversion = convert(ROOT / "tests/release/format2/blocks/data", tmp_path)
    assert pq.read_metadata(tmp_path / conversion.splits[0].files[0].path).num_row_groups == 10
    assert_has_the_readers_values(conversion, tmp_path)


class Odd(FileJob):
    """One record's `raw` is not UTF-8, and the lists of some records are empty."""

    name = "odd"
    patterns = ("*.txt",)

    def schema(self):
        features = [
            Feature("id", "string"),
            Feature("raw", "string"),
            Feature("tags", "string", (None,)),
            Feature("steps", shape=(None, 2)),
        ]
        return Schema.of(features, id_feature="id")

    def records(self, source):
        for _, line in source.lines():
            count = int(line) % 3
            yield {
                "id": f"é{line}",
                "raw": b"\xff\0" if line == "7" else b"plain",
                "tags": ["ü"] * count,
                "steps": np.full((count, 2), int(line), np.float32),
            }


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Returns a data set of two shards from which the record `é4` was removed in version 2."""
    root = tmp_path_factory.mktemp("odd")
    source = write_files(root / "in", {"train/a.txt": "".join(f"{n}\n" for n in range(12))})
    Odd(input=source, output=root / "data", num_shards=2).run(quiet=True)
    assert main(["remove", str(root / "data"), "--id", "é4"]) == 0
    return root / "data"


def test_one_value_that_is_not_text_makes_its_column_binary_in_every_file(odd, tmp_path):
    conversion = convert(odd, tmp_path)
    [split] = conversion.splits
    assert (split.binary, split.num_records, len(split.files)) == ({"raw"}, 11, 2)
    for file in split.files:
        schema = pq.read_schema(tmp_path / file.path)
        assert (schema.field("id").type, schema.field("raw").type) == (pa.string(), pa.binary())
    assert_has_the_readers_values(conversion, tmp_path)


def test_a_removed_record_cannot_be_converted_from_an_earlier_version(odd, tmp_path):
    with pytest.raises(UsageError, match="version 1 of .* is gone"):
        convert(odd, tmp_path, version=1)


def test_names_are_made_acceptable_and_never_merge():
    names = converting.converted_names(["train/all", "fold-1/test", "All"])
    assert list(names.values()) == ["train_all", "fold_1_test", "All_records"]
    for clash in (["a/b", "a_b"], ["Train", "train"], ["all", "all/records"]):
        with pytest.raises(UsageError, match=f"{clash[0]} and {clash[1]} would both .*--split"):
            converting.converted_names(clash)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": ["train", "tset"]}, "--split tset matches no split"),
        ({"features": ["rgb"]}, "train/all has no feature 'rgb'.*--split"),
        ({"format_name": "tfds"}, "train/all and train/frames differ in audio.*--split"),
        ({"version": 9}, "has no version 9"),
    ],
)
def test_a_wrong_choice_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        convert(VIDEOS, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("output", ["data", "data/new/parquet", "link/new"])
def test_an_output_in_a_data_set_is_refused(output, tmp_path):
    data = shutil.copytree(NIGHTLY, tmp_path / "data")
    (tmp_path / "link").symlink_to(data / "train")
    with pytest.raises(UsageError, match="would write into the data set"):
        convert(VIDEOS, tmp_path / output, overwrite=True)
    assert tree(data) == tree(NIGHTLY)


def test_files_that_no_conversion_wrote_are_never_touched(tmp_path):
    write_files(tmp_path / "mine", {"README.md": "mine"})
    with pytest.raises(UsageError, match="has other content, such as README.md"):
        convert(NIGHTLY, tmp_path / "mine", overwrite=True)

    out = tmp_path / "out"
    convert(NIGHTLY, out)
    write_files(out, {"train/notes.txt": "mine", "features.json": "mine"})
    before = tree(out)
    with pytest.raises(UsageError, match="features.json is in the way"):
        convert(NIGHTLY, out, "tfds", overwrite=True)
    assert tree(out) == before
    convert(NIGHTLY, out, splits=["test"], overwrite=True)
    assert [path.name for path in (out / "train").iterdir()] == ["notes.txt"]
    assert not (out / "eval").exists()

    record = {"is_finished": True, "files": ["../mine/README.md"], "key_files": []}
    (out / RECORD_NAME).write_text(json.dumps(record))
    with pytest.raises(UsageError, match="names a file outside the folder"):
        convert(NIGHTLY, out, overwrite=True)
    assert (tmp_path / "mine/README.md").read_text() == "mine"


def test_a_damaged_shard_or_a_second_run_leaves_the_old_conversion(tmp_path):
    data, out = shutil.copytree(NIGHTLY, tmp_path / "data"), tmp_path / "out"
    shard = data / convert(data, out).manifest.shards[-1].path
    before = tree(out)
    with locking.locked(str(out)), pytest.raises(JobError, match="another run is writing"):
        convert(data, out, overwrite=True)
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(JobError, match=shard.name):
        convert(data, out, overwrite=True)
    assert tree(out) == before


def rows_found_by(pattern, folder):
    """Returns the rows that a tool gets from the files of a pattern, or None if it fails."""
    try:
        tables = [pq.read_table(path) for path in sorted(folder.glob(pattern))]
    except pa.ArrowInvalid:
        return None
    return [row for table in tables for row in table.to_pylist()] or None


@pytest.mark.parametrize("overwrites", [False, True])
def test_no_moment_of_a_conversion_looks_finished_unless_it_is(overwrites, tmp_path):
    old, new, out = tmp_path / "old", tmp_path / "new", tmp_path / "out"
    options = {"splits": ["train", "test"], "features": ["id"]}
    convert(NIGHTLY, old, splits=["train", "eval"], features=["id", "label"])
    convert(NIGHTLY, new, **options)
    if overwrites:
        shutil.copytree(old, out)
    moments = []

    def copy_what_a_kill_leaves(do_it, step, paths):
        do_it()
        moments.append(shutil.copytree(out, tmp_path / f"moment{len(moments)}"))

    with intercepted(copy_what_a_kill_leaves):
        convert(NIGHTLY, out, overwrite=overwrites, **options)
    assert len(moments) > 15
    for left in moments:
        for pattern in ("**/*.parquet", "train/*", "eval/*", "test/*"):
            whole = (None, rows_found_by(pattern, old), rows_found_by(pattern, new))
            assert rows_found_by(pattern, left) in whole
        card = left / "README.md"
        for finished in (old, new):
            if card.exists() and card.read_bytes() == (finished / "README.md").read_bytes():
                assert rows_found_by("*/*.parquet", left) == rows_found_by("*/*.parquet", finished)
    for left in moments[3:-2:6]:  # an unfinished conversion is replaced without --overwrite
        convert(NIGHTLY, left, **options)
        assert tree(left) == tree(new)
