"""A bucket is all that the launcher and the workers share, and a refusal leaves nothing in it."""

import gc
import tempfile

import apache_beam as beam
import pytest
import tensorflow as tf
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardmill
from beam_jobs import DaskRunner, Feature, Schema, WriteDataset, Yt8m
from beam_jobs.cli import main
from beam_jobs.output.folder import OutputFolder
from schemas.errors import UsageError
from shardmill import storage
from tests import inputs
from tests.outputs import tree
from transforms.analyze.tft_files import TftFiles
from transforms.staging.folder import DamagedStagingError, Staging

# The statistics of `half` need a second pass over the records, which reads the first vocabulary.
STEP = """
import tensorflow as tf
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    rank = tft.compute_and_apply_vocabulary(inputs["word"], vocab_filename="words")
    packed = tft.compute_and_apply_vocabulary(
        inputs["word"], file_format="tfrecord_gzip", reserved_tokens=["<pad>"]
    )
    return dict(inputs, rank=rank, packed=packed, half=tf.cast(rank, tf.float32) / 2)
"""


def test_vocabularies_need_neither_the_launchers_disk_nor_a_temp_location(
    s3, tmp_path, monkeypatch
):
    launcher, worker, location = (tmp_path / name for name in ("launcher", "worker", "location"))
    for folder in (launcher, worker, location):
        folder.mkdir()
    step, out = inputs.write_files(tmp_path, {"step.py": STEP}) / "step.py", "s3://bucket/no-disk"
    records = [("train", {"word": word}) for word in ["or", "be", "to", "be", "to", "to"]]

    monkeypatch.setattr(tempfile, "tempdir", str(launcher))
    pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions([f"--temp_location={location}"]))
    write = WriteDataset(
        out, Schema.of([Feature("word", "string")]), preprocess=step, normalize="none"
    )
    _ = pipeline | beam.Create(records) | write
    assert not storage.files_under(out) and not list(launcher.glob("shardmill-*"))

    launcher.rename(tmp_path / "elsewhere")
    launcher.touch()  # nothing can be read or written below a file
    monkeypatch.setattr(tempfile, "tempdir", str(worker))
    pipeline.run()

    found = {
        record["word"]: (record["rank"], record["packed"], record["half"])
        for record in shardmill.iter_examples(out, "train")
    }
    ranks = {b"to": 0, b"be": 1, b"or": 2}
    assert found == {word: (n, n + 1, n / 2) for word, n in ranks.items()}
    assert storage.read(f"{out}/transform_fn/assets/words") == b"to\nbe\nor\n"
    assert not storage.files_under(f"{out}/.shardmill-staging") and not list(location.iterdir())
    del pipeline
    gc.collect()
    assert not tf.io.gfile.glob("ram://shardmill-*")


def test_a_damaged_model_is_noticed(tmp_path):
    files = TftFiles(Staging(str(tmp_path / "staging")))
    name = files.put_model(str(inputs.write_files(tmp_path / "model", {"saved_model.pb": "graph"})))
    staged = tmp_path / "staging" / name
    staged.write_bytes(staged.read_bytes().replace(b"graph", b"grape"))
    with pytest.raises(DamagedStagingError, match=name):
        files.get_model(name, str(tmp_path / "copy"))


@pytest.fixture
def refusing_dask(monkeypatch):
    """Beam's flags for a Dask cluster whose worker leaves its marker, and is then refused."""

    def refuse(runner, settings):
        assert runner.files.refusal_reason() is None
        raise UsageError("the Dask worker is refused")

    monkeypatch.setattr(DaskRunner, "_client", refuse)
    return ["--runner=DaskRunner"]


def test_a_refused_write_dataset_leaves_nothing(s3, tmp_path, refusing_dask):
    for out in ("s3://bucket/refused", str(tmp_path)):
        pipeline = beam.Pipeline(DaskRunner(), PipelineOptions([]))
        write = WriteDataset(out, Schema.of([Feature("word", "string")]))
        _ = pipeline | beam.Create([("train", {"word": "a"})]) | write
        with pytest.raises(UsageError, match="worker is refused"):
            pipeline.run()
        assert not storage.files_under(out)
    assert not list(tmp_path.iterdir())


def test_a_refusal_leaves_the_output_as_it_was(tmp_path, refusing_dask, capsys):
    source, out = inputs.write_videos(tmp_path / "train0.tfrecord", 4), tmp_path / "out"
    job = Yt8m(input=source, output=out, views="all", num_shards=2, workers=1)
    earlier_work = {".shardmill-staging/README": "ours", ".shardmill-staging/units/a.json": "{}"}

    def left_by_a_refused_job():
        with pytest.raises(UsageError, match="worker is refused"):
            job.run(refusing_dask)
        return storage.files_under(str(out))

    assert left_by_a_refused_job() == []
    with pytest.MonkeyPatch.context() as patch:
        # Opening staging would delete the made-up unit, because this run cannot reuse it.
        patch.setattr(OutputFolder, "open_staging", lambda *arguments, **options: None)
        inputs.write_files(out, earlier_work)
        assert left_by_a_refused_job() == sorted(earlier_work)

    job.run()
    before = tree(tmp_path)
    for command in (
        ["remove", str(out), "--id=v0"],
        ["compact", str(out), "--shard-size=1GiB"],
        ["convert", f"--input={out}", f"--output={tmp_path}/parquet", "--format=parquet"],
    ):
        assert main([*command, *refusing_dask]) == 2
        assert "worker is refused" in capsys.readouterr().err
        assert tree(tmp_path) == before
