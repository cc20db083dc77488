import shutil

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import shardmill
from beam_jobs import (
    Feature,
    FileJob,
    Har,
    JobError,
    ReadDataset,
    Schema,
    UsageError,
    WriteDataset,
    load_transform,
    serving_module,
)
from schemas import float16
from schemas.options import option
from tests import inputs
from tests.beam_jobs.ptransforms.pipelines import pipeline
from tests.outputs import manifest, stored
from tests.release.cases import CASES, printed, printed_json
from transforms.write.half_precision import to_float16

FEATURES = [
    Feature("id", "int64"),
    Feature("wide", shape=(1000,)),
    Feature("image", shape=(2, 3), encoding="tensor"),
    Feature("ragged", shape=(None,)),
    Feature("pressure"),
    Feature("exact", analyzed=False),
]
HALVES = ("wide", "image", "ragged", "pressure")


def record(n):
    random = np.random.default_rng(n)
    shapes = {"wide": 1000, "image": (2, 3), "ragged": n % 3, "exact": ()}
    values = {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
    return values | {"id": n, "pressure": np.float32(1013 + random.normal())}


def rounded(values):
    return np.float32(np.float16(values))


class Numbers(FileJob):
    name = "numbers"
    patterns = ("*.txt",)

    def schema(self):
        return Schema.of(FEATURES)

    def records(self, source):
        return (record(int(line)) for _, line in source.lines())

    def preprocessing_fn(self, inputs):
        return {"twice": 2 * inputs["image"]}


def job(folder, **options):
    options |= {"normalize": "none", "shard_size": "100kB"}
    return Numbers(input=folder / "in", output=folder / "out", **options)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halves")
    inputs.write_files(folder, {"in/a.txt": "".join(f"{n}\n" for n in range(150))})
    plans = [job(folder, dtype=d, dry_run=True).run(quiet=True) for d in ("float32", "float16")]
    return folder, job(folder, dtype="float16").run(quiet=True), plans


@pytest.mark.parametrize("read", ["iter_examples", "load", "source"])
def test_readers_give_the_rounded_values_as_float32(first, read):
    examples = getattr(shardmill, read)(first[0] / "out", "train")
    examples = [examples[n] for n in range(150)] if read == "source" else list(examples)
    assert len(examples) == 150
    for example in examples:
        given = record(int(example["id"]))
        wanted = {name: rounded(given[name]) for name in HALVES}
        wanted |= {"exact": given["exact"], "twice": rounded(2 * given["image"])}
        for name, values in wanted.items():
            np.testing.assert_array_equal(np.asarray(example[name]), values, strict=True)


def test_what_is_stored_and_planned(first):
    folder, summary, plans = first
    features = manifest(folder / "out")["splits"]["train"]["features"]
    assert {n for n, f in features.items() if f["encoding"] == "float16"} == {*HALVES, "twice"}
    one = stored(folder / "out", "train")[0]
    assert one["wide"] == [record(one["id"][0])["wide"].astype("<f2").tobytes()]
    real, wide, narrow = (s.splits["train"] for s in (summary, *plans))
    assert (real["num_shards"], narrow["num_shards"], wide["num_shards"]) == (3, 3, 6)
    assert narrow["num_bytes"] == pytest.approx(real["num_bytes"], rel=0.05)
    [notice] = [notice for notice in summary.notices if "float16" in notice]
    assert "too coarse for pressure:" in notice


def test_an_append_keeps_the_dtype(first, tmp_path):
    folder = shutil.copytree(first[0], tmp_path / "copy")
    with pytest.raises(UsageError, match="--dtype was float16"):
        job(folder).run(quiet=True)
    inputs.write_files(folder, {"in/b.txt": "200\n"})
    with pytest.raises(UsageError, match="--dtype was float16"):
        job(folder, append=True, dtype="float32").run(quiet=True)
    job(folder, append=True).run(quiet=True)
    assert stored(folder / "out", "train")[-1]["wide"] == [
        np.float16(record(200)["wide"]).tobytes()
    ]
    assert manifest(folder / "out")["options"]["dtype"] == "float16"


def test_float32_is_what_older_data_sets_have(tmp_path):
    assert (
        CASES["har"].run(CASES["har"].copy(tmp_path / "c"), dtype="float32").status == "unchanged"
    )


def test_serving_and_the_commands(tmp_path):
    case, out = CASES["har"], tmp_path / "out"
    Har(input=case.folder / "in", output=out, dtype="float16", **case.options).run(quiet=True)
    ours, theirs = (
        {e["id"]: e for e in shardmill.iter_examples(data, "train")} for data in (out, case.data)
    )
    for key, example in theirs.items():
        back, exact = shardmill.unscale(out, ours[key]), shardmill.unscale(case.data, example)
        np.testing.assert_allclose(
            back["acc"], exact["acc"], atol=1e-3 * np.ptp(exact["acc"]) + 0.01
        )

    line = inputs.csv_line([*np.random.default_rng(0).normal(size=4 * 6), 1, 0, 0])
    exact = load_transform(case.data)(line)["acc"]
    assert (rounded(exact) != exact).any()
    for served in (load_transform(out)(line), serving_module(out)([line])):
        np.testing.assert_array_equal(np.asarray(served["acc"]), rounded(exact), strict=True)

    assert printed_json("verify", out)["ok"] and "float16" in printed("info", out)
    assert printed_json("diff", case.data, out)["options"]["dtype"] == {"a": None, "b": "float16"}
    assert repr(float(next(iter(ours.values()))["acc"].flat[0]))[:6] in printed(
        "head", out, "--split", "train", "--json"
    )
    printed("report", out)
    assert "gyro" in (out / "report.html").read_text()


def test_a_pipeline_writes_and_reads_halves_in_a_split_named_indexes(first, tmp_path):
    with pipeline() as p:
        records = p | ReadDataset(first[0] / "out")
        schema = Schema.of([*FEATURES, Feature("twice", shape=(2, 3))])
        both = records | beam.FlatMap(lambda pair: [pair, ("indexes", pair[1])])
        _ = both | WriteDataset(tmp_path, schema, dtype="float16", normalize="none")
        firsts = records | beam.Map(lambda pair: float(pair[1]["wide"][0]))
        assert_that(firsts, equal_to([float(rounded(record(n)["wide"][0])) for n in range(150)]))
    assert printed_json("verify", tmp_path)["faults"] == []
    assert printed_json("index", tmp_path)["status"] == "unchanged"
    for split in ("train", "indexes"):
        assert (
            shardmill.read_manifest(tmp_path).splits[split].features["wide"].encoding == "float16"
        )
        example = shardmill.source(tmp_path, split)[149]
        np.testing.assert_array_equal(example["wide"], rounded(record(example["id"])["wide"]))


def test_a_value_beyond_the_range():
    features = float16.as_stored({"x": Feature("x")}, "float16")
    assert to_float16(features, {"x": np.float32([-65504])})["x"] == -65504
    with pytest.raises(JobError, match="x has the value -70000 .* --normalize"):
        to_float16(features, {"x": np.float32([1, -70_000])})


def test_a_notice_where_nothing_gets_smaller():
    [notice] = float16.notices_of(shardmill.read_manifest(CASES["mtlcc"].data))
    assert "nothing smaller" in notice and "x10 (uint16)" in notice


def test_a_notice_of_tiny_values(first):
    found = shardmill.read_manifest(first[0] / "out")
    found["transform"]["normalization"]["image"]["scale"] = 1e-7
    assert "image" in next(float16.notices_of(found))


def test_a_job_cannot_declare_the_encoding():
    with pytest.raises(ValueError, match="'x'.*--dtype float16"):
        Schema.of([Feature("x", encoding="float16")])


def test_a_job_may_have_a_dtype_of_its_own(first, tmp_path):
    class Own(Numbers):
        dtype: str = option("float16")

    plan = Own(input=first[0] / "in", output=tmp_path, dry_run=True).run(quiet=True)
    assert plan.splits["train"]["num_bytes"] == first[2][0].splits["train"]["num_bytes"]
