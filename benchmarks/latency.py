"""Compare `audio` on clips in a distant S3 store with the same clips on the local disk.

It times the decode stage alone, in one process, and then the whole job. Staging and the output are
local in both cases, and the outputs must be the same.
"""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from beam_jobs import Audio
from beam_jobs.cli import synthetic
from benchmarks import release
from benchmarks.agreement import check_identity
from benchmarks.measuring import measure
from transforms.decode.unit_staging import stage_unit
from transforms.io.units import into_units
from transforms.staging.folder import Staging

# It takes the input and a new output folder, and returns wall seconds and CPU seconds.
Program = Callable[[str, Path], tuple[float, float]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latency", description=__doc__)
    add = parser.add_argument
    add("--clips", type=int, default=2000, help="of 2 s each (default: %(default)s)")
    add("--milliseconds", type=float, default=30, help="for each request (default: %(default)s)")
    add("--runs", type=int, default=3, help="of each program; the median counts")
    add("--only-decode", action="store_true", help="leave out the whole job")
    arguments = parser.parse_args()
    if arguments.clips < 2 or arguments.runs < 1:
        parser.error("--clips must be 2 or more, and --runs 1 or more")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        synthetic.write_clips(folder / "bucket" / "clips", arguments.clips)
        inputs = {"disk": str(folder / "bucket" / "clips"), "store": "s3://input/clips"}
        with _distant_store(folder / "bucket", arguments.milliseconds / 1000):
            for name, source in inputs.items():  # untimed, to load the libraries and the client
                _decode(source, folder / "first" / name)
            _compare("decoding", _decode, inputs, folder / "decode", arguments.runs)
            if not arguments.only_decode:
                _compare("the whole job", _whole_job, inputs, folder / "job", arguments.runs)
                check_identity(folder / "job" / "disk-0", folder / "job" / "store-0")
                print("The outputs agree.")


@contextlib.contextmanager
def _distant_store(folder: Path, delay: float) -> Iterator[None]:
    """Makes `s3://input` serve the folder, for this process and for those that it starts."""
    command = [sys.executable, "-m", "benchmarks.distant_store", str(folder), str(delay)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=release.ROOT) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().strip()
            if not address:
                raise SystemExit("The store did not start.")
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                del os.environ[name]
            os.environ.update(
                AWS_ENDPOINT_URL=address,
                AWS_ACCESS_KEY_ID="none",
                AWS_SECRET_ACCESS_KEY="none",
                AWS_EC2_METADATA_DISABLED="true",
                no_proxy="127.0.0.1",
            )
            yield
        finally:
            server.terminate()


def _decode(source: str, output: Path) -> tuple[float, float]:
    options: dict[str, Any] = {"input": source, "output": output}
    job = Audio(**options)
    plan = job.final_plan()
    units, staging = into_units(plan.sources, ""), Staging(str(output))
    wall, cpu = time.perf_counter(), time.process_time()
    tallies = [stage_unit(u, job.final_batches, plan.schema, staging, 0, math.inf) for u in units]
    cost = time.perf_counter() - wall, time.process_time() - cpu
    if sum(tally.accepted for tally in tallies) != len(plan.sources):
        raise SystemExit(f"Not every clip of {source} was decoded.")
    return cost


def _whole_job(source: str, output: Path) -> tuple[float, float]:
    job = ["beam_jobs", "audio", "--input", source, "--output", output]
    cost = measure([sys.executable, "-m", *job], release.ROOT)
    return cost.wall, cost.cpu


def _compare(
    title: str, program: Program, inputs: Mapping[str, str], folder: Path, runs: int
) -> None:
    """Runs the program on each input by turns, and prints the medians."""
    costs: dict[str, list[tuple[float, float]]] = {name: [] for name in inputs}
    for turn in range(runs):
        for name, source in inputs.items():
            costs[name].append(program(source, folder / f"{name}-{turn}"))
    walls = {}
    for name, own in costs.items():
        walls[name], cpu = map(statistics.median, zip(*own))
        print(f"{title}, from the {name}: {walls[name]:.2f} s, with {cpu:.2f} s of CPU")
    print(f"{title} takes {walls['store'] / walls['disk']:.2f} times as long", flush=True)


if __name__ == "__main__":
    main()
