"""What can be shown of Dataflow without reaching it."""

import importlib.metadata
import io
import json
import re
import sys
import zipfile

import pytest

from beam_jobs import Yt8m, registry
from beam_jobs.cli import main
from beam_jobs.runners import beam_options
from shardmill import storage
from tests import inputs
from tests.beam_jobs.runners.cluster_checks import needed_options
from tests.conftest import ROOT
from tests.outputs import by_id, command


def cloud_flags(folder):
    return [
        *("--runner=DataflowRunner", "--project=project", "--region=europe-west1", "--no_auth"),
        *(f"--temp_location={folder}/temp", f"--staging_location={folder}/staging"),
        f"--template_location={folder}/job.json",
    ]


def upload(path, target):
    for file in [path] if path.is_file() else filter(lambda p: p.is_file(), path.rglob("*")):
        storage.write(f"{target}/{file.relative_to(path.parent)}", file.read_bytes())
    return f"{target}/{path.name}"


def staged(folder, ending):
    [found] = (entry for entry in storage.walk(f"{folder}/staging") if entry.path.endswith(ending))
    return storage.read(found.path)


@pytest.mark.parametrize("name", registry.JOBS)
def test_each_jobs_description(gcs, job_inputs, name):
    from apache_beam.portability.api import beam_runner_api_pb2

    folder = f"gs://bucket/dataflow-{name}"
    summary = registry.run(
        name,
        input=upload(job_inputs[name], folder),
        output=f"{folder}/out",
        beam_args=cloud_flags(folder),
        **needed_options(name),
    )
    assert summary.status == "submitted"
    job = json.loads(storage.read(f"{folder}/job.json"))
    assert job["type"] == "JOB_TYPE_BATCH"
    [pool] = job["environment"]["workerPools"]
    assert any(package["name"].endswith(".whl") for package in pool["packages"])
    assert pool["sdkHarnessContainerImages"][0]["containerImage"].endswith(
        f"beam_python3.11_sdk:{importlib.metadata.version('apache-beam')}"
    )

    wheel = zipfile.ZipFile(io.BytesIO(staged(folder, ".whl")))
    assert {
        "beam_jobs/yt8m.py",
        "transforms/analyze/graph.py",
        "schemas/har.py",
        "shardmill/format/records.py",
    } < set(wheel.namelist())
    [metadata] = (
        wheel.read(entry).decode() for entry in wheel.namelist() if entry.endswith("METADATA")
    )
    for library in ("tensorflow", "tensorflow-transform", "isal", "numpy"):
        assert f"Requires-Dist: {library}=={importlib.metadata.version(library)}\n" in metadata

    graph = beam_runner_api_pb2.Pipeline.FromString(staged(folder, "pipeline.pb"))
    steps = {step.unique_name for step in graph.components.transforms.values()}
    assert {
        "Decode/Units/Spread",
        "Decode/FanOut" if name == "har" else "Decode/Stage",  # only an archive fans out
        "AnalyzeAndWrite/Analyze/AnalyzeDataset",
        "AnalyzeAndWrite/WriteShards/Tasks/Spread",
        "Deliver",
    } < steps


def test_the_graph_does_not_grow_with_the_input_and_the_template_entry_builds_it(gcs, tmp_path):
    sizes = []
    for count in (100, 900):
        folder = f"gs://bucket/files{count}"
        data = inputs.write_videos(tmp_path / "one", 1).read_bytes()
        paths = [f"{folder}/in/train{number}.tfrecord" for number in range(count)]
        storage.map_in_parallel(lambda path, data=data: storage.write(path, data), paths, folder)
        arguments = [
            "--job=yt8m",
            f"--input={folder}/in",
            f"--output={folder}/out",
            "--options=--stats mean,max",
            *cloud_flags(folder),
        ]
        command(*arguments, program=(sys.executable, ROOT / "deploy" / "flex_main.py"))
        sizes.append(len(staged(folder, "pipeline.pb")))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)
    parameters = json.loads((ROOT / "deploy" / "metadata.json").read_text())["parameters"]
    assert [parameter["name"] for parameter in parameters] == ["job", "input", "output", "options"]
    assert all(re.fullmatch(parameters[0]["regexes"][0], name) for name in registry.JOBS)


def test_a_templates_pipeline_publishes_by_itself(tmp_path, monkeypatch):
    """The graph that a template holds, run here: no launcher is there to publish for it."""
    monkeypatch.setattr(beam_options, "is_template", lambda options: True)
    source = inputs.write_videos(tmp_path / "train0.tfrecord", 5)
    summary = Yt8m(input=source, output=tmp_path / "out").run(
        ["--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"]
    )
    assert summary.status == "submitted"
    assert (
        len(by_id(tmp_path / "out", "train/all")) == 5
        and main(["verify", str(tmp_path / "out")]) == 0
    )
    assert not list((tmp_path / "out").glob(".*"))
