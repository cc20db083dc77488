"""Every job's output is converted, and the real tools must read what `iter_examples` gives."""

import functools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_jobs
import shardmill
from beam_jobs.cli import synthetic
from beam_jobs.output.converting import convert
from beam_jobs.registry import JOBS
from tests.interop.tools import TOOLS
from tests.release.cases import FIRST, SECOND
from transforms.tasks import run_here

HERE = Path(__file__).parent
PYTHON = HERE.parent.parent / ".interop" / "bin" / "python"

RELEASED = {
    "yt8m-frames-float16": SECOND.cases["yt8m"].data,
    "yt8m-without-class-names": SECOND.cases["preprocess"].data,
    "har-with-an-append": SECOND.cases["nightly"].data,
    "audio": SECOND.cases["speakers"].data,
    "sentinel2-folds": SECOND.cases["folds"].data,
    "sentinel2-format1-unlabelled-pixels": FIRST.cases["scenes"].data,
    "own-pipeline-with-bytes": SECOND.cases["blocks"].data,
}
CASES = [*RELEASED, "sequences", "sensors", "records"]

# Names that YAML, Markdown or JSON-LD would take for something else.
AWKWARD_CLASSES = ["1e3", "no", "a: b # c", "---", "<b>é|`", "@id", "{{ x }}"]


def write_awkward_table(path):
    rows = range(40)
    columns = {
        "id": [f"row {row}" for row in rows],
        "width (cm)": [row / 7 for row in rows],
        "index": [2**60 + row for row in rows],  # float64 cannot hold these
        "kind": [AWKWARD_CLASSES[row % len(AWKWARD_CLASSES)] for row in rows],
    }
    pq.write_table(pa.table(columns), path)


@pytest.fixture(scope="module")
def data_sets(tmp_path_factory):
    """The folder of each case. Only the jobs that no release had are run."""
    root = tmp_path_factory.mktemp("jobs")
    synthetic.demo_sequences(root / "sequences.parquet")
    synthetic.demo_sensors(root / "logs")
    write_awkward_table(root / "table.parquet")
    jobs = [
        (beam_jobs.Sequences, "sequences.parquet", {"views": ["all", "frames"]}),
        (beam_jobs.Sensors, "logs", JOBS["sensors"].demo.options),
        (beam_jobs.Records, "table.parquet", {"columns": "label=kind", "num_shards": 3}),
    ]
    folders = dict(RELEASED)
    for job, source, options in jobs:
        name = job.__name__.lower()
        folders[name] = root / name
        job(input=root / source, output=root / name, **options).run(quiet=True)
    return folders


def split_groups(data_set, format_name):
    """Returns the splits of each folder to write. Only Parquet holds several schemas in one."""
    groups = {}
    for name, split in shardmill.read_manifest(data_set).splits.items():
        schema = () if format_name == "parquet" else tuple(sorted(split.features))
        groups.setdefault(schema, []).append(name)
    return list(groups.values())


def without_beam(stage, state, kind):
    return run_here(stage, state)


@pytest.fixture(scope="module")
def conversions(data_sets, tmp_path_factory):
    """For each case and format, the folder that holds each split."""
    folders = {}
    for case, data_set in data_sets.items():
        for format_name in ("parquet", "tfds", "arrayrecord"):
            folders[case, format_name] = {}
            for splits in split_groups(data_set, format_name):
                output = str(tmp_path_factory.mktemp(f"{case}-{format_name}") / "out")
                convert(str(data_set), output, format_name, without_beam, splits=splits)
                folders[case, format_name] |= dict.fromkeys(splits, output)
    return folders


@pytest.fixture(scope="module")
def read_by(conversions, tmp_path_factory):
    """Runs the tools, and returns a function that gives what one read from a folder's split."""
    root = tmp_path_factory.mktemp("tools")
    request = [
        (tool, folder, split.replace("/", "_"))
        for tool, (format_name, _) in TOOLS.items()
        for case in CASES
        for split, folder in conversions[case, format_name].items()
    ]
    request.append(("tfds-percent", conversions["sequences", "tfds"]["train/all"], "train_all"))
    (root / "request").write_text(json.dumps(request))
    environment = os.environ | {
        "HF_HOME": str(root / "huggingface"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "CROISSANT_CACHE": str(root / "croissant"),
    }
    command = [PYTHON, "-P", HERE / "tools.py", "request", "result"]
    subprocess.run(command, cwd=root, env=environment, stdout=sys.stderr, check=True, timeout=600)
    results = pickle.loads((root / "result").read_bytes())

    def result_of(tool, folder, split):
        result = results[tool, folder, split.replace("/", "_")]
        if "error" in result:
            pytest.fail(f"{tool} could not read {split}:\n{result['error']}", pytrace=False)
        return result

    return result_of


def plain(records):
    """Returns records of Python values, which are equal only if they have lost no bit."""

    def plain_value(value):
        if isinstance(value, str):
            return value.encode()
        return value if isinstance(value, bytes) else np.asarray(value).tolist()

    return [{name: plain_value(record[name]) for name in sorted(record)} for record in records]


@functools.cache
def stored_records(data_set, split):
    """Returns the records of `iter_examples`, which interleaves shards, in their stored order."""
    source = shardmill.source(data_set, split)
    records = plain(source[index] for index in range(len(source)))
    examples = plain(shardmill.iter_examples(data_set, split))
    assert sorted(records, key=repr) == sorted(examples, key=repr)
    return records


def test_the_cases_cover_every_job(data_sets):
    assert {shardmill.read_manifest(folder)["job"] for folder in data_sets.values()} >= set(JOBS)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("case", CASES)
def test_a_tool_reads_our_values_and_class_names(case, tool, data_sets, conversions, read_by):
    manifest = shardmill.read_manifest(data_sets[case])
    folders = conversions[case, TOOLS[tool][0]]
    assert folders.keys() == manifest.splits.keys()
    for split, folder in folders.items():
        result = read_by(tool, folder, split)
        assert plain(result["records"]) == stored_records(data_sets[case], split)
        if "classes" in result and manifest["classes"]:
            assert result["classes"] == manifest["classes"]


def test_tfds_reads_a_percentage_of_a_split(data_sets, conversions, read_by):
    result = read_by("tfds-percent", conversions["sequences", "tfds"]["train/all"], "train/all")
    expected = stored_records(data_sets["sequences"], "train/all")
    assert len(expected) == 100
    assert plain(result["records"]) == expected[:10]
