import runpy
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from beam_jobs import BadRecord, Feature, FileJob, JobError, Schema, load_transform
from tests import inputs
from tests.conftest import ROOT
from tests.outputs import command, manifest, python
from transforms.analyze.saved_transform import import_tft


def test_the_example_in_a_folder_with_modules_named_like_ours(tmp_path):
    shutil.copy(ROOT / "examples" / "accelerometer_job.py", tmp_path)
    log = [f"7,Walking,{n},{n},0,1;" for n in range(5)] + [
        "7,Jogging,5,oops,0,1;",
        "",
        "8,Jogging,6,8,4,3;",
    ]
    # Large enough for worker processes, which must not take the user's modules for ours either.
    files = {
        "logs/a.txt": "\r\n".join(log),
        "logs/big.txt": f"9,Walking,{'0' * 9_000_000},4,2,2\n" * 2,
    }
    files |= {
        "transforms.py": "MINE = 1",
        "schemas/__init__.py": "raise SystemExit('not to be run')",
    }
    inputs.write_files(tmp_path, files)
    arguments = [
        "--input",
        "logs",
        "--output",
        "out",
        "--window",
        4,
        "--max-bad-records",
        1,
        "--per-channel",
        "--workers",
        2,
    ]
    done = command(*arguments, program=(sys.executable, "accelerometer_job.py"), cwd=tmp_path)
    assert "a.txt: line 6: bad reading" in done.stderr
    assert manifest(tmp_path / "out")["classes"] == ["Jogging", "Walking"]
    examples = sorted(
        shardmill.iter_examples(tmp_path / "out", "train"), key=lambda e: (e["user"], -e["length"])
    )
    assert [(e["user"], e["activity"], e["length"]) for e in examples] == [
        (b"7", 1, 4),
        (b"7", 1, 1),
        (b"8", 0, 1),
        (b"9", 1, 2),
    ]
    assert examples[0]["xyz"].tolist() == [[x, -1, -1] for x in (-1, -0.75, -0.5, -0.25)]
    assert examples[2]["xyz"].tolist() == [[1, 1, 1], *[[0, 0, 0]] * 3]
    assert (
        "up to date"
        in command(
            *arguments, program=(sys.executable, "accelerometer_job.py"), cwd=tmp_path
        ).stdout
    )

    code = """
import transforms, beam_jobs, shardmill
from accelerometer_job import Accelerometer
served = beam_jobs.load_transform("out", Accelerometer)("8,Jogging,6,8,4,3")
print(served["xyz"][0, 0], len(shardmill.load("out", "train")))
import transforms as again
print(again.MINE, sorted(name for name in vars(again) if not name.startswith("_")))
"""
    assert python(code, cwd=tmp_path) == "[1. 1. 1.] 4\n1 ['MINE']\n"
    with (tmp_path / "accelerometer_job.py").open("a") as file:
        file.write("# edited\n")
    assert (
        "the job's code changed"
        in command(
            *arguments, program=(sys.executable, "accelerometer_job.py"), cwd=tmp_path, status=2
        ).stderr
    )


def test_the_example_starts_a_record_at_each_impact_and_reads_wisdms_lines(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "accelerometer_job.py"))["Accelerometer"]
    log = (
        "7,Walking,0,0,9,0;\n7,Walking,1,0,16,0;7,Walking,2,0,17,0;\n\n"
        "7,Walking,3,0,8,0,;\n7,Walking,4,0,9,;\n7,Walking,5,12,0,12;\n"
    )
    job = example(input=tmp_path, output=tmp_path / "out", window=4)
    first, bad, second, third = job.records(job.source_of(log.encode()))
    assert [record["length"] for record in (first, second, third)] == [1, 3, 1]
    assert second["xyz"][:, 1].tolist() == [16, 17, 8, 0]
    assert isinstance(bad, BadRecord) and "line 5" in str(bad)


class Numbers(FileJob):
    name = "numbers"

    def schema(self):
        return Schema.of([Feature("x"), Feature("n", "int64")])

    def records(self, source):
        for number, line in source.lines():
            if line == "raise":
                raise BadRecord("gave up")
            yield {"x": float(line), "n": number}


class Centred(Numbers):
    def preprocessing_fn(self, given):
        logarithm = tf.math.log(given["x"])
        return {"x": logarithm - import_tft().mean(logarithm)}


def test_a_jobs_own_preprocessing_comes_before_the_statistics(tmp_path):
    source = inputs.write_files(tmp_path / "in", {"a": "1\n10\n100\nnan\n"})
    summary = Centred(
        input=source, output=tmp_path / "out", normalize="none", max_bad_records=1
    ).run()
    assert "a: record 3: not finite: value 0 of x is nan" in summary.notices[0]
    values = {e["n"]: e["x"] for e in shardmill.iter_examples(tmp_path / "out", "train")}
    np.testing.assert_allclose([values[n] for n in (1, 2, 3)], np.log([0.1, 1, 10]), atol=1e-6)
    assert manifest(tmp_path / "out")["statistics"]["x"]["max"] == pytest.approx(np.log(10))
    assert load_transform(tmp_path / "out", Centred)({"x": [100.0]})["x"] == values[3]


@pytest.mark.parametrize("split", ["train", "eval"])
def test_preprocessing_that_gives_nan_fails_the_job(tmp_path, split):
    source = inputs.write_files(tmp_path / "in", {"train/a": "1\n2\n", f"{split}/b": "-1\n"})
    with pytest.raises(JobError, match="NaN"):
        Centred(input=source, output=tmp_path / "out").run()


def test_a_job_without_floats(tmp_path):
    class Words(FileJob):
        name = "words"

        def schema(self):
            return Schema.of(
                [
                    Feature("words", "string", (None,)),
                    Feature("tags", "int64", (None,), label=True),
                ],
                labels_are_names=True,
            )

        def records(self, source):
            return ({"words": line.split(), "tags": line.split()[:2]} for _, line in source.lines())

    Words(
        input=inputs.write_files(tmp_path / "in", {"a": "to be or\n\n"}), output=tmp_path / "out"
    ).run()
    [batch] = shardmill.load(tmp_path / "out", "train", batch_size=2)
    assert sorted(zip(batch["words"].to_list(), batch["tags"].to_list())) == [
        ([], []),
        ([b"to", b"be", b"or"], [1, 0]),
    ]


class Lossy(Numbers):
    def decode(self, sources, schema, ledger):
        ledger.read()
        return super().decode(sources, schema, ledger)


class Misshapen(Numbers):
    def records(self, source):
        yield {"x": [1, 2], "n": 1}


@pytest.mark.parametrize(
    ("job", "text", "message"),
    [
        (Lossy, "1\n", "2 records read, 1 written, 0 skipped and 0 rejected"),
        (Misshapen, "", r"in/a: x has the shape \[2\], not \[\]"),
        (Numbers, "1\nraise\n2\n", "(?s)after record 0: gave up.*hides the rest"),
        (
            Numbers,
            "1\nabc\n",
            r"in/a: record 1: Numbers.records raised ValueError.* at .*test_own_job.py:\d+",
        ),
    ],
)
def test_a_fault_in_a_job_loses_nothing_in_silence(tmp_path, job, text, message):
    with pytest.raises(JobError, match=message):
        job(
            input=inputs.write_files(tmp_path / "in", {"a": text}),
            output=tmp_path / "out",
            max_bad_records=9,
        ).run()
    assert not (tmp_path / "out" / "manifest.json").exists()
