"""A launcher, a Dask scheduler, two workers and SeaweedFS, each on a host of its own."""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tests.conftest import ROOT
from tests.hosts.network import Network, Program

_BUCKET_TOOL = ("python", "-m", "tests.hosts.bucket")
_PATIENCE_SECONDS = 180


def new_network(folder: Path, weed: Path) -> Network:
    """Returns a network whose hosts can run this checkout and the program `weed`."""
    environment = {
        "PYTHONPATH": str(ROOT),
        # SeaweedFS reads these keys too, and makes them the keys of its administrator.
        "AWS_ACCESS_KEY_ID": "hosts",
        "AWS_SECRET_ACCESS_KEY": "only-for-this-test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": "http://10.0.0.1:8333",  # the store is the first host
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "GOOGLE_AUTH_DISABLE_GCE_CHECK": "true",
        "TF_CPP_MIN_LOG_LEVEL": "3",
        # Before it adds a second volume, a new SeaweedFS waits 15 s for more servers to join.
        "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1",
    }
    return Network(folder, [ROOT, sys.prefix, sys.base_prefix, weed.parents[1]], environment)


def wait_until(condition: Callable[[], bool], event: str, job: Program) -> None:
    """Waits for a condition, and fails if the job ends before the condition holds."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert job.is_running(), f"the job ended before {event}:\n{job.output()}"
        assert time.monotonic() < deadline, f"gave up waiting until {event}:\n{job.output()}"
        time.sleep(0.05)


class Cluster:
    """Adds the five hosts to a network, and starts their servers without waiting for them."""

    def __init__(self, network: Network, weed: Path) -> None:
        self.network = network
        self.store = network.add_host("store")
        self.scheduler = network.add_host("scheduler")
        self.launcher = network.add_host("launcher")
        self.workers = [network.add_host(name) for name in ("worker1", "worker2")]
        self._weed = weed
        self._scheduler_address = f"tcp://{self.scheduler.address}:8786"
        (self.store.files / "volumes").mkdir()
        self.start_store()
        self._start_dask()

    def start_store(self) -> None:
        """Starts SeaweedFS, which finds the objects that it had before it was killed."""
        self._store_server = self.store.start(
            *(self._weed, "server", f"-ip={self.store.address}", "-dir=/volumes"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=32", "-s3"),
        )

    def kill_store(self) -> None:
        self._store_server.kill()

    def _start_dask(self) -> None:
        dask = ("python", "-m", "dask")
        self.scheduler.start(
            *dask, "scheduler", f"--host={self.scheduler.address}", "--no-dashboard"
        )
        for worker in self.workers:
            worker.start(
                *(*dask, "worker", self._scheduler_address, f"--host={worker.address}"),
                *("--nthreads=1", "--memory-limit=0", "--no-dashboard"),
            )

    def wait_for_workers(self) -> None:
        code = "import distributed, sys; distributed.Client(sys.argv[1]).wait_for_workers(2)"
        self.scheduler.run("python", "-c", code, self._scheduler_address)

    def upload(self, folder: Path) -> None:
        """Makes the bucket, and stores the files of one of this machine's folders in it."""
        shutil.copytree(folder, self.store.files / "upload")
        self.store.run(*_BUCKET_TOOL, "create")
        self.store.run(*_BUCKET_TOOL, "upload", "/upload")

    def download(self, name: str) -> Path:
        """Returns a folder with every object that lies in the output folder of a job."""
        self.store.run(*_BUCKET_TOOL, "download", f"out/{name}/", f"/download/{name}")
        return self.store.files / "download" / name

    def start_job(self, name: str, *flags: str) -> Program:
        """Starts a job from the bucket to the bucket, and returns once it has decoded a unit."""
        watcher = self.store.start(*_BUCKET_TOOL, "wait_for", f"out/{name}/", r"/units/.*\.json$")
        job = self.launcher.start(
            *("shardmill", name, f"--input=s3://bucket/{name}", f"--output=s3://bucket/out/{name}"),
            *("--runner=DaskRunner", f"--dask_client_address={self._scheduler_address}", *flags),
        )
        wait_until(lambda: not watcher.is_running(), "a unit was decoded", job)
        assert watcher.wait() == 0, watcher.output()
        return job
