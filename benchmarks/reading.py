"""Compare how fast our readers and the peers' read the same spectrograms."""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measuring import output_of
from benchmarks.peers import Peers
from benchmarks.release import ROOT
from benchmarks.reporting import Report

_TIME = ("-m", "benchmarks.readers", "time")
_Commands = dict[str, Sequence[object]]  # by the name of a row


def our_readers(compressed: Path, uncompressed: Path) -> _Commands:
    return {
        f"{reader}, {kind}": [sys.executable, *_TIME, reader, data_set, 0]
        for kind, data_set in (("GZIP", compressed), ("uncompressed", uncompressed))
        for reader in ("iter_examples", "load")
    }


def peer_readers(peers: Peers, peer: str, data_set: Path) -> _Commands:
    """A peer that has a PyTorch loader reads both without and with worker processes."""
    workers = {peer: 0} if peer == "hf" else {peer: 0, f"{peer}, 2 workers": 2}
    return {
        name: [*peers.python(peer), *_TIME, peer, data_set, count]
        for name, count in workers.items()
    }


def compare_readers(readers: _Commands, records: int, runs: int, report: Report) -> None:
    """Runs the readers by turns, each in a new process, and reports their records a second."""
    print(f"{report.case}, reading {records:,} spectrograms", flush=True)
    rates: dict[str, list[float]] = {name: [] for name in readers}
    for _ in range(runs):
        for name, command in readers.items():
            count, seconds = json.loads(output_of(command, ROOT).splitlines()[-1])
            if count != records:
                raise SystemExit(f"an epoch of {name} gave {count:,} of {records:,} records")
            rates[name].append(rate := count / seconds)
            print(f"    {name}: {rate:,.0f} a second", flush=True)
    print(f"  {'records a second':30}{'median':>9}{'from':>9}{'to':>9}")
    for name, own in rates.items():
        median = statistics.median(own)
        report.log("reading", count=records, reader=name, median=median, records_a_second=own)
        print(f"  {name:30}{median:9,.0f}{min(own):9,.0f}{max(own):9,.0f}", flush=True)
