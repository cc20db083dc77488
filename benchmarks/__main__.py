"""Generate seeded inputs, run shardmill and its baselines by turns, and print what each cost."""

import argparse
import dataclasses
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import release
from benchmarks.agreement import check_agreement, check_identity, size_against_zlib
from benchmarks.cases import BASELINES, CASES, SLOW, Case
from benchmarks.measuring import Cost, measure
from benchmarks.reporting import Report, Runs

_AT_BOTH_SIZES = ("shardmill", "release", "tuned")


def main() -> None:
    arguments = _arguments()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    names = arguments.cases or [name for name, case in CASES.items() if case.by_default]
    cases = {name: CASES[name] for name in names}
    release.prepare(release.ROOT)
    release_tree = None
    if "release" in arguments.baselines and any("release" in c.baselines for c in cases.values()):
        release_tree = release.export(folder, arguments.release)
        release.prepare(release_tree)
    for name, case in cases.items():
        report = Report(folder / "results.jsonl", name, case.noun)
        baselines = [baseline for baseline in case.baselines if baseline in arguments.baselines]
        if release_tree and "release" in baselines:
            if release.has_job(release_tree, case.job):
                report.log("release", tree=release_tree.name)
            else:
                print(f"{name}: the release {arguments.release} lacks this job, and is skipped.")
                baselines.remove("release")
        runs = {
            program: (program in SLOW and arguments.slow_runs) or arguments.runs * case.run_factor
            for program in ("shardmill", *baselines)
        }
        with tempfile.TemporaryDirectory(prefix="outputs-", dir=folder) as outputs:
            _Contest(case, runs, folder, Path(outputs), report, release_tree).run(
                case.count if arguments.size == "full" else case.count // 10,
                epochs=case.epochs and "epochs" in arguments.baselines,
                check_both=arguments.check_both_sizes,
            )


def _arguments() -> argparse.Namespace:
    choices = (*BASELINES, "epochs")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"among {', '.join(CASES)}")
    add("--size", choices=("quick", "full"), default="quick")
    add("--folder", type=Path, default=Path("out/bench"), help="keeps inputs and results.jsonl")
    add("--runs", type=int, default=3, help="of each program; the median counts")
    add("--slow-runs", type=int, help=f"of {' and '.join(SLOW)} (default: as --runs)")
    add(
        "--baselines",
        type=lambda text: text.split(","),
        default=choices,
        metavar="A,B",
        help=f"among {', '.join(choices)} (default: all that a case has)",
    )
    add(
        "--release",
        default=release.DEFAULT_COMMIT,
        metavar="COMMIT",
        help="the commit that the release baseline runs (default: %(default)s)",
    )
    add("--no-baselines", dest="baselines", action="store_const", const=())
    add("--check-both-sizes", action="store_true", help="compare outputs on the larger input too")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if unknown := set(arguments.baselines) - set(choices):
        parser.error(f"no such baseline: {', '.join(unknown)}")
    if arguments.runs < 1 or (arguments.slow_runs is not None and arguments.slow_runs < 1):
        parser.error("--runs and --slow-runs must be 1 or more")
    return arguments


@dataclasses.dataclass(frozen=True)
class _Contest:
    case: Case
    runs: dict[str, int]  # by program, shardmill first
    folder: Path
    outputs: Path
    report: Report
    release_tree: Path | None  # None if no case runs the release

    def run(self, count: int, epochs: bool, check_both: bool) -> None:
        programs = list(self.runs)
        tenth = count // 10 if self.case.two_sizes else 0
        # Untimed: it loads the libraries, which the baselines share, and fills any compile cache.
        self._measure("shardmill", self.case.source(self.folder, count // 10 or count))
        both = [program for program in programs if tenth and program in _AT_BOTH_SIZES]
        small = self._by_turns(tenth, both, checked=both) if tenth else {}
        large = self._by_turns(
            count, programs, [p for p in programs if check_both or p not in both]
        )
        if small:
            self.report.one_more(count - tenth, small, large)
        if set(programs) & set(SLOW):  # they write with zlib
            ratio = size_against_zlib(self.outputs / "shardmill")
            self.report.log("size against zlib", ratio=ratio)
            print(f"  a shard is {ratio:.3f} x zlib level 6")
        if self.case.appended:
            self._append(count)
        if epochs:
            self._epochs(self.case.source(self.folder, count))

    def _by_turns(self, count: int, programs: Sequence[str], checked: Sequence[str]) -> Runs:
        source = self.case.source(self.folder, count)
        self.report.heading(count)
        costs: dict[str, list[Cost]] = {program: [] for program in programs}
        for turn in range(max(self.runs[program] for program in programs)):
            for program in (p for p in programs if turn < self.runs[p]):
                costs[program].append(cost := self._measure(program, source))
                self.report.run(count, program, cost)
                if turn == 0 and program in checked:
                    self._check(program, count)
                if program != "shardmill":  # at once, so that the disk need not write it
                    shutil.rmtree(self.outputs / program, ignore_errors=True)
        self.report.medians(count, costs)
        return costs

    def _measure(self, program: str, source: Path) -> Cost:
        output, job = self.outputs / program, self.case.job
        command: list[object]
        if program in ("shardmill", "release", "default"):
            options = () if program == "default" else self.case.options
            command = ["beam_jobs", job, "--input", source, "--output", output, *options]
        elif program == "floor":
            command = ["benchmarks.floor", source]
        else:
            command = [f"benchmarks.{program}", job, source, output]
        tree = self.release_tree if program == "release" else release.ROOT
        shutil.rmtree(output, ignore_errors=True)
        _fill_page_cache(source)  # for each run: a virtual machine may drop what lies idle
        os.sync()  # or this run would wait for the last one's writes
        return measure([sys.executable, "-m", *command], cwd=tree)

    def _check(self, program: str, count: int) -> None:
        ours, theirs = self.outputs / "shardmill", self.outputs / program
        if program == "release":
            check_identity(ours, theirs)
        elif program in ("tuned", "pandas"):
            check_agreement(ours, theirs, "alike")
        elif program in SLOW:
            check_agreement(ours, theirs, "own" if program == "textbook" else "none")
        else:
            return
        self.report.log("agreement", count=count, program=program)
        print(f"    {program}: the outputs agree", flush=True)

    def _append(self, count: int) -> None:
        """Measures an append of a few files to the last output, beside only listing the input."""
        source, output = self.case.source(self.folder, count), self.outputs / "shardmill"
        new = self.outputs / "new"
        new.mkdir()
        for path in itertools.islice(filter(Path.is_file, source.rglob("*")), self.case.appended):
            shutil.copy(path, new / f"new-{path.name}")
        job = ["beam_jobs", self.case.job, "--input", source, new, "--output", output]
        commands = {
            "shardmill": [*job, *self.case.options, "--append"],
            "listing": ["benchmarks.listing", source, output],
        }
        costs = {
            program: [measure([sys.executable, "-m", *command], release.ROOT)]
            for program, command in commands.items()
        }
        report = dataclasses.replace(self.report, case=f"{self.report.case}, an append")
        report.heading(self.case.appended)
        report.medians(self.case.appended, costs)
        size = (output / "manifest.json").stat().st_size
        report.log("manifest", num_bytes=size)
        print(f"  manifest.json has {size:,} bytes")

    def _epochs(self, source: Path) -> None:
        command = ["benchmarks.epochs", self.case.job, source, self.outputs / "shardmill"]
        epochs, rate = json.loads(measure([sys.executable, "-m", *command], release.ROOT).stdout)
        self.report.log("epochs", seconds=epochs, random_records_a_second=rate)
        for name, seconds in epochs.items():
            speed = epochs["hand-tuned tf.data"] / seconds
            print(f"  an epoch of {name}: {seconds:.2f} s, {speed:.2f} x")
        print(f"  source: {rate:,.0f} random records a second")


def _fill_page_cache(source: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, (source, *source.rglob("*"))):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


if __name__ == "__main__":
    main()
