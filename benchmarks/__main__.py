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

from benchmarks import reading, release
from benchmarks.agreement import check_agreement, check_identity, check_peer, size_against_zlib
from benchmarks.cases import BASELINES, CASES, SLOW, Case
from benchmarks.measuring import Cost, measure, output_of
from benchmarks.peers import DEFAULT_FOLDER, PEERS, NotInstalledError, Peers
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
        peers = None
        if set(baselines) & set(PEERS):
            try:
                peers = Peers.find(arguments.peers)
            except NotInstalledError as error:
                print(f"{name}: the peers are not installed, and are skipped. {error}")
                baselines = [baseline for baseline in baselines if baseline not in PEERS]
        case = dataclasses.replace(
            case,
            two_sizes=case.two_sizes and not arguments.one_size,
            epochs=case.epochs and "epochs" in arguments.baselines,
            reading=case.reading and "reading" in arguments.baselines,
        )
        runs = {
            program: (program in SLOW and arguments.slow_runs) or arguments.runs * case.run_factor
            for program in ("shardmill", *baselines)
        }
        with tempfile.TemporaryDirectory(prefix="outputs-", dir=folder) as outputs:
            _Contest(case, runs, folder, Path(outputs), report, release_tree, peers).run(
                case.count if arguments.size == "full" else case.count // 10,
                check_both=arguments.check_both_sizes,
            )


def _arguments() -> argparse.Namespace:
    choices = (*BASELINES, "epochs", "reading")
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
    add(
        "--peers",
        type=Path,
        default=DEFAULT_FOLDER,
        metavar="FOLDER",
        help="the peers' programs, installed in $PEERS_HOME (default: ../shared/peers)",
    )
    add("--one-size", action="store_true", help="leave out the runs on a tenth of the input")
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
    peers: Peers | None  # None if this case runs no peer

    def run(self, count: int, check_both: bool) -> None:
        programs = list(self.runs)
        tenth = count // 10 if self.case.two_sizes else 0
        # Untimed, to load the libraries and to fill any compile cache. Only peers have their own.
        for program in (p for p in programs if p in ("shardmill", *PEERS)):
            self._measure(program, self.case.source(self.folder, count // 10 or count))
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
        if self.case.epochs:
            self._epochs(self.case.source(self.folder, count))
        if self.case.reading:
            self._reading(count)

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
                is_last = turn == self.runs[program] - 1
                is_read = program == "shardmill" or (
                    self.case.reading and program in PEERS and is_last
                )
                if not is_read:  # It goes at once, so that the disk need not write it.
                    shutil.rmtree(self.outputs / program, ignore_errors=True)
        self.report.medians(count, costs)
        return costs

    def _measure(self, program: str, source: Path) -> Cost:
        output = self.outputs / program
        tree = self.release_tree if program == "release" else release.ROOT
        shutil.rmtree(output, ignore_errors=True)
        _fill_page_cache(source)  # for each run: a virtual machine may drop what lies idle
        os.sync()  # or this run would wait for the last one's writes
        return measure(self._command(program, source, output), cwd=tree)

    def _command(self, program: str, source: Path, output: Path) -> list[object]:
        job = self.case.job
        if self.peers and program in PEERS:
            return self.peers.writing(program, job, source, output)
        command: list[object]
        if program in ("shardmill", "release", "default"):
            options = () if program == "default" else self.case.options
            command = ["beam_jobs", job, "--input", source, "--output", output, *options]
        elif program == "floor":
            command = ["benchmarks.floor", source]
        else:
            command = [f"benchmarks.{program}", job, source, output]
        return [sys.executable, "-m", *command]

    def _check(self, program: str, count: int) -> None:
        ours, theirs = self.outputs / "shardmill", self.outputs / program
        if program == "release":
            check_identity(ours, theirs)
        elif program in ("tuned", "pandas"):
            check_agreement(ours, theirs, "alike")
        elif program in SLOW:
            check_agreement(ours, theirs, "own" if program == "textbook" else "none")
        elif self.peers and program in PEERS:  # They scale spectrograms, but not videos.
            scaled = self.case.job == "audio"
            check_peer(ours, theirs, self.peers, program, "alike" if scaled else "none")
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

    def _reading(self, count: int) -> None:
        source, plain = self.case.source(self.folder, count), self.outputs / "uncompressed"
        writing = [*self._command("shardmill", source, plain), "--compression", "none"]
        output_of(writing, release.ROOT)
        os.sync()
        readers = reading.our_readers(self.outputs / "shardmill", plain)
        for program in self.runs:
            if self.peers and program in PEERS:
                readers |= reading.peer_readers(self.peers, program, self.outputs / program)
        reading.compare_readers(readers, count, self.runs["shardmill"], self.report)


def _fill_page_cache(source: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, (source, *source.rglob("*"))):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


if __name__ == "__main__":
    main()
