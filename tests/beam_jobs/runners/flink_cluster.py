"""Fetch Flink and Beam's job server, and run a standalone cluster on loopback.

Running this module fetches; the tests themselves reach nothing but loopback.
"""

import contextlib
import importlib.metadata
import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.beam_jobs.runners.servers import free_port, server

FLINK = "2.2"
LIBRARIES = "apache-flink-libraries==2.2.1"
BEAM = importlib.metadata.version("apache-beam")
JOB_SERVER = f"beam-runners-flink-{FLINK}-job-server"
CACHE = Path(__file__).parents[3] / ".flink"
JOB_SERVER_JAR = CACHE / f"{JOB_SERVER}-{BEAM}.jar"

_OPENED = ("lang", "net", "io", "nio", "util", "time", "util.concurrent", "util.concurrent.atomic")


def fetch():
    if not (CACHE / "pyflink" / "lib").is_dir():
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-deps",
                "--target",
                CACHE,
                LIBRARIES,
            ],
            check=True,
        )
    if not JOB_SERVER_JAR.exists():
        artifact = f"org.apache.beam:{JOB_SERVER}:{BEAM}"
        copy = [
            "mvn",
            "-q",
            "-B",
            "dependency:copy",
            f"-Dartifact={artifact}",
            f"-DoutputDirectory={CACHE}",
        ]
        if subprocess.run(copy, cwd=CACHE).returncode:
            sys.exit(
                f"Maven could not fetch {artifact}. If you have it, put it at {JOB_SERVER_JAR}."
            )


def rest(port, path):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", timeout=30) as response:
        return json.load(response)


def busy_managers(port):
    """The names of the TaskManagers that have a slot in use."""
    managers = rest(port, "taskmanagers")["taskmanagers"]
    return [found["id"] for found in managers if found["freeSlots"] < found["slotsNumber"]]


@contextlib.contextmanager
def cluster(folder):
    """A JobManager and two TaskManagers of two slots. Yields the REST port, and those by name."""
    port = free_port()
    hosts = (
        "jobmanager.rpc.address",
        "jobmanager.bind-host",
        "taskmanager.host",
        "taskmanager.bind-host",
        "rest.address",
        "rest.bind-address",
    )
    # Flink's start scripts would work the memory sizes out, and the package on PyPI has none.
    memory = {
        "task.heap.size": "512m",
        "task.off-heap.size": "64m",
        "framework.heap.size": "128m",
        "framework.off-heap.size": "128m",
        "managed.size": "256m",
        "network.min": "128m",
        "network.max": "128m",
        "jvm-metaspace.size": "256m",
        "jvm-overhead.min": "192m",
        "jvm-overhead.max": "192m",
    }
    settings = dict.fromkeys(hosts, "127.0.0.1") | {
        f"taskmanager.memory.{k}": v for k, v in memory.items()
    }
    settings |= {
        "rest.port": port,
        "jobmanager.rpc.port": free_port(),
        "taskmanager.numberOfTaskSlots": 2,
        "taskmanager.cpu.cores": 1,
        "heartbeat.interval": 1000,
        "heartbeat.timeout": 20_000,
        "io.tmp.dirs": folder,
    }
    (folder / "config.yaml").write_text(
        "".join(f"{key}: {value}\n" for key, value in settings.items())
    )

    def start(main_class, listening, log, *own):
        opens = [f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in _OPENED]
        java = ["java", "-Xmx768m", *opens, "-cp", f"{CACHE}/pyflink/lib/*"]
        return server(
            [*java, f"org.apache.flink.runtime.{main_class}", "--configDir", folder, *own],
            listening,
            folder / log,
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            start("entrypoint.StandaloneSessionClusterEntrypoint", port, "jobmanager.log")
        )
        managers = {}
        for name in ("taskmanager0", "taskmanager1"):
            naming = ("-D", f"taskmanager.resource-id={name}")
            managers[name] = stack.enter_context(
                start("taskexecutor.TaskManagerRunner", None, f"{name}.log", *naming)
            )
        deadline = time.monotonic() + 120
        while rest(port, "overview")["taskmanagers"] < 2:
            assert time.monotonic() < deadline, (folder / "taskmanager0.log").read_text()[-3000:]
            time.sleep(0.5)
        yield port, managers


if __name__ == "__main__":
    fetch()
