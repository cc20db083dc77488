"""Generate seeded inputs, run shardmill and each baseline in turn, and print what each cost."""

import argparse
import dataclasses
import json
import math
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from beam_jobs.cli import synthetic
from benchmarks.agreement import check_agreement, size_against_zlib
from benchmarks.measuring import Cost, measure
from benchmarks.scenes import write_scenes


@dataclasses.dataclass(frozen=True)
class Case:
    job: str
    count: int  # at the full size; the quick one is a tenth
    noun: str
    write: Callable[[Path, int], None]
    baselines: tuple[str, ...] = ()
    epochs: bool = False


def _videos(folder: Path, count: int) -> None:
    synthetic.write_videos(folder, -(-count // 1000), min(count, 1000))


def _tiny_files(folder: Path, count: int) -> None:
    synthetic.write_videos(folder, count, 1, frames=(11, 21))


def _scenes(folder: Path, count: int) -> None:
    write_scenes(folder, dates=12, side=24 * math.isqrt(count))


CASES = {
    "tiny": Case("yt8m", 10, "videos", _videos),
    "yt8m": Case("yt8m", 30_000, "videos", _videos, ("script", "textbook", "floor"), epochs=True),
    "yt8m-tenth": Case("yt8m", 3000, "videos", _videos),
    "har": Case("har", 120_000, "samples", synthetic.write_har, ("script", "floor")),
    "har-sixth": Case("har", 20_000, "samples", synthetic.write_har, ("script", "textbook")),
    "har-tenth": Case("har", 12_000, "samples", synthetic.write_har),
    "audio": Case("audio", 20_000, "clips", synthetic.write_clips, ("script", "floor")),
    "audio-tenth": Case("audio", 2000, "clips", synthetic.write_clips),
    "sentinel2": Case(
        "sentinel2", 5000, "tiles", synthetic.write_tiles, ("script", "floor"), epochs=True
    ),
    "sentinel2-tenth": Case("sentinel2", 500, "tiles", synthetic.write_tiles),
    "scenes": Case("sentinel2", 16_384, "tiles of scenes", _scenes),
    "files": Case("yt8m", 12_000, "files", _tiny_files),
    "files-tenth": Case("yt8m", 1200, "files", _tiny_files),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"among {', '.join(CASES)}")
    parser.add_argument("--size", choices=("quick", "full"), default="quick")
    parser.add_argument(
        "--folder", type=Path, default=Path("out/bench"), help="inputs are kept here"
    )
    parser.add_argument("--runs", type=int, default=3, help="of shardmill; the median counts")
    parser.add_argument("--no-baselines", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    print(f"{'':24}{'wall s':>8}{'CPU s':>8}{'largest GB':>12}{'all GB':>8}{'x shardmill':>13}")
    for name in arguments.cases or CASES:
        case = CASES[name]
        if arguments.no_baselines:
            case = dataclasses.replace(case, baselines=(), epochs=False)
        count = case.count if arguments.size == "full" else case.count // 10
        _run(case, count, arguments.folder, arguments.runs)


def _run(case: Case, count: int, folder: Path, runs: int) -> None:
    source = folder / "inputs" / f"{case.noun}-{count}{'.tar.gz' if case.job == 'har' else ''}"
    if not source.exists():
        case.write(partial := source.with_name(f".{source.name}"), count)
        partial.rename(source)
    print(f"{case.job}, {count:,} {case.noun}", flush=True)
    ours, theirs = folder / "shardmill", folder / "baseline"

    def timed(output: Path, *command: object) -> Cost:
        shutil.rmtree(output, ignore_errors=True)
        os.sync()  # or this run would wait for the last one's writes
        return measure([sys.executable, "-m", *command])

    timed(theirs, "benchmarks.floor", source)  # warms the page cache
    costs = [
        timed(ours, "beam_jobs", case.job, "--input", source, "--output", ours) for _ in range(runs)
    ]
    own = sorted(costs, key=lambda cost: cost.wall)[runs // 2]
    _print("shardmill", own, own)
    for baseline in case.baselines:
        if baseline == "floor":
            _print(baseline, timed(theirs, "benchmarks.floor", source), own)
            continue
        _print(baseline, timed(theirs, f"benchmarks.{baseline}", case.job, source, theirs), own)
        check_agreement(ours, theirs, scaled=baseline == "textbook")
    if case.baselines:
        print(f"  the outputs agree; a shard is {size_against_zlib(ours):.3f} x zlib level 6")
    if case.epochs:
        command = [sys.executable, "-m", "benchmarks.epochs", case.job, source, ours]
        epochs, rate = json.loads(measure(command).stdout)
        for name, seconds in epochs.items():
            speed = epochs["hand-tuned tf.data"] / seconds
            print(f"  an epoch of {name}: {seconds:.2f} s, {speed:.2f} x")
        print(f"  source: {rate:,.0f} random records a second")


def _print(name: str, cost: Cost, own: Cost) -> None:
    memory = f"{cost.largest / 1e9:12.2f}{cost.total / 1e9:8.2f}"
    print(
        f"  {name:22}{cost.wall:8.1f}{cost.cpu:8.1f}{memory}{cost.wall / own.wall:13.2f}",
        flush=True,
    )


main()
