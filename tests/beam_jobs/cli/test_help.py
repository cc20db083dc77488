"""`--help` teaches with examples that work, and a wrong kind of file is told where it fits."""

import re
import shlex

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from beam_jobs import cli, registry
from beam_jobs.cli.job_command import job_parser
from shardmill.format import file_kinds
from tests import inputs
from tests.conftest import ROOT


@pytest.mark.parametrize("name", [*registry.JOBS, *cli.COMMANDS])
def test_help_opens_with_two_examples(name, capsys):
    assert cli.main([name, "--help"]) == 0
    text = capsys.readouterr().out
    examples = re.findall(rf"^  shardmill {name}(.*)", text[: text.index("options:")], re.MULTILINE)
    assert len(examples) == 2
    if name in registry.JOBS:
        assert re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)[:2] == ["--input", "--output"]
        assert text.index("  --dry-run") < text.index("more options of this job")
        job = registry.job_class(name)
        for example in examples:
            assert job(**vars(job_parser(job).parse_args(shlex.split(example)))).output


def write(path):
    if path.suffix == ".npy":
        np.save(path, np.zeros((3, 4)))
    elif path.suffix == ".npz":
        np.savez(path, x=np.zeros(3))
    elif path.suffix == ".parquet":
        parquet.write_table(pa.table({"x": [1]}), path)
    else:
        path.write_bytes(inputs.clip(inputs.tone(200, 0.1)))


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    ("job", "name", "expected"),
    [
        ("yt8m", "a.npy", "a NumPy file"),
        ("yt8m", "a.npz", "a NumPy file"),
        ("yt8m", "a.parquet", "a Parquet table"),
        ("yt8m", "a.wav", "`shardmill audio`"),
        ("audio", "a.npy", "a NumPy file"),
        ("har", "a.parquet", "a Parquet table"),
        ("sentinel2", "a.wav", "`shardmill audio`"),
    ],
)
def test_a_wrong_kind_of_file_is_named(tmp_path, capsys, job, name, expected, is_named):
    (tmp_path / "in").mkdir()
    write(tmp_path / "in" / name)
    source = tmp_path / "in" / (name if is_named else "")
    assert cli.main([job, "--input", str(source), "--output", str(tmp_path / "out")]) == 1
    message = capsys.readouterr().err
    assert expected in message and "damaged at its start" not in message
    assert (ROOT / re.search(r"docs/\S+\.md", message)[0]).exists()


@pytest.mark.parametrize("name", ["log.csv", "train/log.csv"])
def test_har_points_to_sensors_for_a_raw_log(tmp_path, capsys, name):
    inputs.write_files(tmp_path / "in", {name: "time,x,y,z,user\n0.02,0.1,0.2,9.8,ann\n"})
    arguments = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "out"), "--dry-run"]
    assert cli.main(["har", *arguments]) == 1
    assert "`shardmill sensors`" in capsys.readouterr().err


def test_the_content_counts_before_the_name():
    assert file_kinds.describe("a.tfrecord", b"PAR1\x15\x04").startswith("a Parquet table")
    assert file_kinds.describe("notes", b"plain words.") is None
