"""The cluster's form of the pipeline, through Beam's job API, with workers that have only a wheel.

The job service is Beam's reference one. This says nothing about Flink, which has its own tests.
"""

import subprocess
import sys

import pytest

from beam_jobs import registry
from beam_jobs.runners import shipping
from tests import inputs
from tests.beam_jobs.runners import cluster_checks
from tests.beam_jobs.runners.servers import free_port, server
from tests.beam_jobs.test_preprocessing import STEP, check_step
from tests.conftest import ROOT
from tests.outputs import command, manifest


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("portable"), free_port()
    with (
        server(
            [sys.executable, "-m", "tests.beam_jobs.runners.job_service", port],
            port,
            folder / "service.log",
            cwd=ROOT,
        ),
        cluster_checks.worker_pool(shipping.build_wheel(str(folder)), folder) as environment,
    ):
        yield [
            "--runner=PortableRunner",
            f"--job_endpoint=localhost:{port}",
            "--direct_num_workers=2",
            *environment,
        ]


@pytest.mark.parametrize("name", registry.JOBS)
def test_each_job_gives_the_direct_runners_bytes(flags, job_inputs, tmp_path, name):
    cluster_checks.check_like_direct(name, job_inputs[name], tmp_path, flags)


def test_remove_and_compact_give_the_direct_runners_bytes(flags, job_inputs, tmp_path):
    registry.run("yt8m", input=job_inputs["yt8m"], output=tmp_path / "videos", num_shards=4)
    cluster_checks.check_edits_like_direct(tmp_path / "videos", tmp_path, flags)


def test_bad_data_is_reported_as_plainly_as_here(flags, job_inputs, tmp_path):
    done = command("audio", "--input", job_inputs["audio"], "--output", tmp_path, *flags, status=1)
    assert (
        "real/broken.wav: unreadable clip" in done.stderr and "Nothing was published" in done.stderr
    )


def test_a_job_of_ones_own_from_a_folder_with_a_transforms_module(flags, tmp_path):
    files = {
        "logs/a.txt": "7,Walking,0,1,2,3\n",
        "transforms.py": "raise SystemExit('not to be run')",
    }
    files["my_job.py"] = (ROOT / "examples" / "accelerometer_job.py").read_text()
    inputs.write_files(tmp_path, files)
    command(
        "--input=logs", "--output=out", *flags, program=(sys.executable, "my_job.py"), cwd=tmp_path
    )
    assert manifest(tmp_path / "out")["classes"] == ["Walking"]


def test_a_wheel_from_git_runs_the_demo_outside_the_checkout(tmp_path):
    project = cluster_checks.copy_of_the_project(tmp_path / "project")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        subprocess.run(["git", *arguments], cwd=project, check=True)
    cluster_checks.pip(
        "wheel",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "-w",
        tmp_path,
        f"git+file://{project}",
    )
    python = cluster_checks.environment_with(next(tmp_path.glob("*.whl")), tmp_path / "venv")
    folder = inputs.write_files(
        tmp_path / "elsewhere", {"schemas.py": "raise SystemExit('not to be run')"}
    )
    done = command("demo", program=(python.with_name("shardmill"),), cwd=folder)
    assert done.stdout.count("Wrote ") == len(registry.JOBS) and "[8, 46, 24, 24, 4]" in done.stdout
    assert done.stderr == ""
    assert (
        "OK"
        in command("verify", "out/demo/har", program=(python, "-m", "beam_jobs"), cwd=folder).stdout
    )


def test_a_preprocess_file_and_its_vocabulary_travel(flags, tmp_path):
    inputs.write_videos(tmp_path / "train0.tfrecord", 20)
    inputs.write_files(tmp_path, {"step.py": STEP})
    paths = ["--input=train0.tfrecord", "--output=out", "--preprocess=step.py"]
    command("yt8m", *paths, "--views=all", *flags, cwd=tmp_path)
    check_step(tmp_path / "out", 20)
