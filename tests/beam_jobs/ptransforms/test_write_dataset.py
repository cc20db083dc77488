import shutil

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import shardmill
from beam_jobs import (
    Feature,
    JobError,
    ReadDataset,
    Schema,
    UsageError,
    WriteDataset,
    load_transform,
    ptransforms,
)
from beam_jobs.output import locking
from beam_jobs.output.publishing import Publisher
from shardmill.commands import verify
from tests import outputs
from tests.beam_jobs.ptransforms.pipelines import pipeline
from tests.inputs import write_files
from transforms.elements import staging
from transforms.elements.staging import fitted

SCHEMA = Schema.of(
    [
        Feature("id", "string"),
        Feature("x", shape=(3,)),
        Feature("steps", shape=(None, 2), encoding="raw", stored_dtype="uint8", scale=0.5),
        Feature("label", "int64", label=True),
    ],
    labels_are_names=True,
)


def element(n, **changed):
    random = np.random.default_rng(n)
    record = {
        "id": f"r{n}",
        "x": random.normal(size=3),
        "steps": random.integers(0, 256, (1 + n % 4, 2)),
        "label": ("cat", "dog")[n % 2],
    }
    return "train" if n % 5 else "eval", record | changed


ELEMENTS = [*map(element, range(40)), element(1)]
UNIT_BYTES = 5000  # so that the elements make several units


def write(folder, elements, *flags, **options):
    with pytest.MonkeyPatch.context() as patch, pipeline(*flags) as p:
        patch.setattr(staging, "UNIT_BYTES", UNIT_BYTES)
        _ = p | beam.Create(elements) | WriteDataset(folder, SCHEMA, num_shards=2, **options)
    return folder


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write(tmp_path_factory.mktemp("written"), ELEMENTS, normalize="zscore")


def test_an_explicit_schema_gives_a_full_data_set(written):
    assert verify.main([str(written)]) == 0
    assert outputs.manifest(written)["classes"] == ["cat", "dog"]
    assert not [path for path in written.iterdir() if path.name.startswith(".")]
    records = list(shardmill.iter_examples(written, "train"))
    given = np.array([record["x"] for split, record in ELEMENTS if split == "train"])
    assert len(records) == len(given)
    for record in records:
        n = int(record["id"][1:])
        expected = (element(n)[1]["x"] - given.mean()) / given.std()
        np.testing.assert_allclose(record["x"], expected, atol=1e-5)
        assert record["label"] == n % 2


def test_any_order_and_any_workers_give_the_same_bytes(written, tmp_path):
    flags = ("--runner=FnApiRunner", "--direct_num_workers=3")
    write(tmp_path, ELEMENTS[::-1], *flags, normalize="zscore")
    assert outputs.shard_hashes(tmp_path) == outputs.shard_hashes(written)


def test_an_output_that_exists_needs_overwrite(written):
    before = outputs.tree(written)
    with pytest.raises(UsageError, match="overwrite=True"):
        write(written, ELEMENTS)
    assert outputs.tree(written) == before


def built(folder, elements, **options):
    """Returns a pipeline that has not run yet."""
    unstarted = pipeline()
    _ = unstarted | beam.Create(elements) | WriteDataset(folder, SCHEMA, num_shards=2, **options)
    return unstarted


def everything_in(folder):
    """Returns the bytes of each file and None for each folder, with each file's time."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize("output", ["absent/deep/out", "empty"])
def test_building_a_pipeline_makes_no_file_and_removes_no_folder(tmp_path, output):
    (tmp_path / "empty").mkdir()
    built(tmp_path / output, ELEMENTS, normalize="zscore")
    assert everything_in(tmp_path) == {tmp_path / "empty": None}


def test_building_a_pipeline_does_not_lock_repair_or_clear_a_data_set(written, tmp_path):
    out = shutil.copytree(written, tmp_path / "out")
    shutil.rmtree(out / "transform_fn")  # a run would put this copy back
    write_files(out / ".shardmill-staging", {"README": "", "units/left.json": "{}"})
    before = everything_in(tmp_path)
    with locking.locked(str(out)):
        built(out, ELEMENTS, normalize="zscore", overwrite=True)
    assert everything_in(tmp_path) == before


RUN_TWICE = "already been run .* Build the pipeline again"


def check_is_refused(refused_pipeline, folder, message):
    before = outputs.tree(folder)
    with pytest.raises(Exception, match=message):
        refused_pipeline.run()
    assert outputs.tree(folder) == before
    assert verify.main([str(folder)]) == 0


def test_building_a_second_pipeline_does_not_break_the_first(written, tmp_path, monkeypatch):
    def build_another_and_publish(publisher, state):
        built(tmp_path, ELEMENTS[:3])
        calls.append(publisher)
        return publish(publisher, state)

    publish, calls = Publisher.publish, []
    monkeypatch.setattr(Publisher, "publish", build_another_and_publish)
    monkeypatch.setattr(staging, "UNIT_BYTES", UNIT_BYTES)
    first = built(tmp_path, ELEMENTS, normalize="zscore")
    second = built(tmp_path, ELEMENTS[:3])
    first.run()
    assert len(calls) == 1
    assert outputs.shard_hashes(tmp_path) == outputs.shard_hashes(written)
    assert verify.main([str(tmp_path)]) == 0

    check_is_refused(second, tmp_path, "holds a data set. Pass overwrite=True")
    check_is_refused(first, tmp_path, RUN_TWICE)


def test_a_pipeline_that_may_overwrite_is_refused_too_when_it_is_run_twice(tmp_path):
    once = built(tmp_path, ELEMENTS, overwrite=True)
    once.run()
    check_is_refused(once, tmp_path, RUN_TWICE)
    assert outputs.manifest(tmp_path)["counts"]["written"] == len(ELEMENTS)


VOCABULARY_STEP = """
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    return dict(inputs, rank=tft.compute_and_apply_vocabulary(inputs["word"]))
"""


def test_a_preprocessing_fn_may_compute_a_vocabulary(tmp_path):
    words = {"train": ["or", "be", "to", "be", "to", "to"], "eval": ["be", "not", "not"]}
    elements = [(split, {"word": word}) for split in words for word in words[split]]
    step, out = write_files(tmp_path, {"step.py": VOCABULARY_STEP}) / "step.py", tmp_path / "out"
    with pipeline() as p:
        schema = Schema.of([Feature("word", "string")])
        _ = p | beam.Create(elements) | WriteDataset(out, schema, preprocess=step)

    ranks = {b"to": 0, b"be": 1, b"or": 2, b"not": -1}  # by their frequency in train alone
    for split, given in words.items():
        found = sorted((r["word"], r["rank"]) for r in shardmill.iter_examples(out, split))
        assert found == sorted((word.encode(), ranks[word.encode()]) for word in given)
    assert verify.main([str(out)]) == 0 and not list(out.glob(".*"))
    # Staging is gone, so this also shows that the vocabulary was published with the transform.
    assert load_transform(out)({"word": list(ranks)})["rank"].tolist() == list(ranks.values())


def with_a_bad_twin(element):
    yield element
    if element[1]["id"] == b"r2":
        yield element[0], element[1] | {"x": [0, np.nan, 0]}


def test_round_trip_over_an_old_data_set_with_a_reject(written, tmp_path):
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    with pipeline() as p:
        step = WriteDataset(tmp_path, normalize="none", overwrite=True).with_rejected()
        folder, rejected = p | ReadDataset(written) | beam.FlatMap(with_a_bad_twin) | step
        assert_that(folder, equal_to([str(tmp_path)]), label="folder")
        assert_that(rejected | beam.Map(lambda entry: entry["reason"]), equal_to(["not finite"]))
    manifest = outputs.manifest(tmp_path)
    assert manifest["counts"] == {"read": 42, "written": 41, "skipped": 0, "rejected": 1}
    assert manifest["classes"] == ["cat", "dog"]
    assert verify.main([str(tmp_path)]) == 0
    for split in ("train", "eval"):
        found, expected = (
            sorted(shardmill.iter_examples(folder, split), key=lambda record: record["id"])
            for folder in (tmp_path, written)
        )
        np.testing.assert_equal(found, expected)


def test_read_dataset_names_a_split_that_is_absent(written):
    with pytest.raises(ValueError, match="has no split 'test'"):
        _ = pipeline() | ReadDataset(written, "test")


def test_records_from_elsewhere_need_a_schema(tmp_path):
    with pytest.raises(UsageError, match="needs schema="):
        _ = pipeline() | beam.Create(ELEMENTS) | WriteDataset(tmp_path)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([1.0, 2.0], "the record r1 of train does not fit the schema: x has the shape"),
        ([0, np.nan, 0], "the record r1 of train: not finite"),
    ],
)
def test_a_misfit_or_a_bad_record_fails_the_pipeline(tmp_path, monkeypatch, x, message):
    # The failure comes before the analysis, which takes longest to build.
    monkeypatch.setattr(ptransforms, "AnalyzeAndWrite", lambda *_: beam.Map(lambda state: state))
    monkeypatch.setattr(ptransforms, "_publish", lambda *_: pytest.fail("published"))
    with pytest.raises(Exception, match=message):
        write(tmp_path, [element(0), element(1, x=x)])
    assert not (tmp_path / "manifest.json").exists()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (element(1, y=1), "it has y, and the schema has not"),
        (("train", {"id": "a"}), "it has no x, steps, label"),
        (element(1, x=["a", "b", "c"]), "x holds .* not numbers"),
        (element(1, steps=[[1, 256]]), "uint8 cannot hold"),
        (element(1, steps=3), "steps is one value"),
        (element(1, label=3), "label must be text"),
        (("../up", element(1)[1]), "does not fit"),
        (element(1)[1], r"must be \(split, dict of values\)"),
    ],
)
def test_what_does_not_fit_is_named(wrong, message):
    with pytest.raises(JobError, match=message):
        fitted(wrong, SCHEMA)


def test_it_serves_arrays_and_refuses_raw_input(written):
    transform = load_transform(written)
    mean = outputs.manifest(written)["statistics"]["x"]["mean"]
    values = np.full((1, *SCHEMA.analyzed["x"].shape), mean)
    np.testing.assert_allclose(transform({"x": values})["x"], 0, atol=1e-6)
    with pytest.raises(ValueError, match="pass arrays by feature"):
        transform(b"raw")


def test_percentiles_are_those_of_the_training_records(tmp_path):
    folder = write(tmp_path, ELEMENTS, normalize="percentile")
    given = {record["id"].encode(): np.float32(record["x"]) for _, record in ELEMENTS}
    low, high = np.percentile([r["x"] for split, r in ELEMENTS if split == "train"], (2, 98))
    records = list(shardmill.iter_examples(folder, "eval"))
    assert len(records) == 8
    for record in records:
        expected = 2 * (given[record["id"]] - low) / (high - low) - 1
        np.testing.assert_allclose(record["x"], expected, atol=1e-5)
