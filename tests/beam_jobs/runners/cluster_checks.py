"""What must hold on any runner, and the installed copy that outside workers run."""

import contextlib
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from beam_jobs import registry
from beam_jobs.cli import main
from schemas.options import flag
from tests.beam_jobs.runners.servers import free_port, server
from tests.conftest import ROOT
from tests.outputs import by_id, command, manifest, shard_hashes, tree


def needed_options(name):
    """The options without which a job cannot read its input from the fixture `job_inputs`."""
    return registry.JOBS[name].demo.options if name == "sensors" else {}


def check_like_direct(name, source, folder, flags):
    """Runs a job with Beam's `flags`, and compares it with the direct runner's output."""
    options = {"input": source, "max_bad_records": 1, **needed_options(name)}
    direct = registry.run(name, output=folder / "direct", **options)
    arguments = ["--output", folder / "cluster"]
    for option, value in options.items():
        arguments += [flag(option), *(value if isinstance(value, list) else [value])]
    if "--runner=PortableRunner" in flags:  # Its servers run already, so a new Python adds nothing.
        assert main([name, *map(str, arguments), *flags]) == 0
    else:
        command(name, *arguments, *flags)
    assert shard_hashes(folder / "cluster") == shard_hashes(folder / "direct")
    assert manifest(folder / "cluster")["rejected"]["count"] == direct.rejected == (name == "audio")
    assert manifest(folder / "cluster")["counts"] == manifest(folder / "direct")["counts"]


def check_edits_like_direct(videos, folder, flags):
    """Removes, compacts and converts with Beam's `flags`, and compares with the direct runner.

    `videos` is a data set of the job `yt8m` that has several small shards. It is changed.
    """
    copy, ids = shutil.copytree(videos, folder / "edited"), sorted(by_id(videos, "train/all"))
    for name, *arguments in (["remove", "--id", ids[0]], ["compact", "--shard-size=1GiB"]):
        before = shard_hashes(videos)
        assert main([name, str(videos), *arguments]) == 0
        assert main([name, str(copy), *arguments, *flags]) == 0
        assert shard_hashes(copy) == shard_hashes(videos) != before
    assert sorted(by_id(copy, "train/all")) == ids[1:]
    assert main(["verify", str(copy)]) == 0
    convert = ["convert", f"--input={videos}", "--format=parquet"]
    assert main([*convert, f"--output={folder / 'parquet'}"]) == 0
    assert main([*convert, f"--output={folder / 'parquet-cluster'}", *flags]) == 0
    assert tree(folder / "parquet-cluster") == tree(folder / "parquet")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def copy_of_the_project(folder):
    ignored = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=ignored)


def environment_with(package, folder):
    """A Python that has `package` and this one's libraries, and no sight of the checkout."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    libraries = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    pip("--python", python, "install", "--no-deps", "--no-index", package)
    # A folder that a .pth file names is searched, but its own .pth files are not read.
    (libraries / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return python


@contextlib.contextmanager
def worker_pool(wheel, folder):
    """Workers outside the launching process, with only `wheel` installed. Yields Beam's flags."""
    python, port = environment_with(wheel, folder / "workers"), free_port()
    code = (
        "import runpy, sys, threading; runpy.run_path(sys.argv[2])['keep_grpc_on_loopback'](); "
        "from apache_beam.runners.worker.worker_pool_main import "
        "BeamFnExternalWorkerPoolServicer as Pool; "
        "pool = Pool.start(port=int(sys.argv[1])); threading.Event().wait()"
    )
    with server(
        [python, "-c", code, port, ROOT / "benchmarks" / "loopback.py"],
        port,
        folder / "pool.log",
        cwd=folder,
    ):
        yield ["--environment_type=EXTERNAL", f"--environment_config=localhost:{port}"]
