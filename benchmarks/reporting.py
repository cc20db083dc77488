"""Results as they come: a table on the screen, and JSON lines in a file."""

import dataclasses
import datetime
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measuring import Cost

Runs = Mapping[str, Sequence[Cost]]  # by program
_FIGURES = ("wall", "cpu", "largest", "total")


@dataclasses.dataclass(frozen=True)
class Report:
    path: Path
    case: str
    noun: str

    def log(self, kind: str, **values: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        with self.path.open("a") as file:
            print(json.dumps({"time": now, "case": self.case, "kind": kind, **values}), file=file)

    def heading(self, count: int) -> None:
        print(f"{self.case}, {count:,} {self.noun}", flush=True)

    def run(self, count: int, program: str, cost: Cost) -> None:
        figures = {name: getattr(cost, name) for name in (*_FIGURES, "sampling")}
        self.log("run", count=count, program=program, **figures)
        print(f"    {program}: {cost.wall:.2f} s", flush=True)

    def medians(self, count: int, runs: Runs) -> None:
        print(
            f"  {'median':12}{'runs':>5}{'wall s':>9}{'from':>8}{'to':>8}{'CPU s':>9}"
            f"{'largest GB':>12}{'all GB':>8}{'x shardmill':>13}"
        )
        own = _medians(runs["shardmill"])
        for program, costs in runs.items():
            mid, walls = _medians(costs), [cost.wall for cost in costs]
            self.log("median", count=count, program=program, runs=len(costs), **mid)
            print(
                f"  {program:12}{len(costs):5}{mid['wall']:9.2f}{min(walls):8.2f}{max(walls):8.2f}"
                f"{mid['cpu']:9.2f}{mid['largest'] / 1e9:12.2f}{mid['total'] / 1e9:8.2f}"
                f"{mid['wall'] / own['wall']:13.2f}",
                flush=True,
            )

    def one_more(self, records: int, small: Runs, large: Runs) -> None:
        """From two inputs that are so many `records` apart, which takes start-up off."""
        print(
            f"{self.case}, one more record\n  {'':12}{'wall ms':>9}{'x shardmill':>13}{'CPU ms':>9}"
            f"{'x shardmill':>13}{'largest grew':>14}{'all grew':>10}"
        )
        own: dict[str, float] = {}
        for program in small:
            a, b = _medians(small[program]), _medians(large[program])
            more = {name: (b[name] - a[name]) / records for name in ("wall", "cpu")}
            grew = {f"{name}_growth": b[name] / (a[name] or 1) - 1 for name in ("largest", "total")}
            own = own or more
            self.log("one more record", program=program, **more, **grew)
            times = "".join(f"{more[n] * 1e3:9.3f}{more[n] / own[n]:13.2f}" for n in more)
            print(
                f"  {program:12}{times}{grew['largest_growth']:14.0%}{grew['total_growth']:10.0%}",
                flush=True,
            )


def _medians(costs: Sequence[Cost]) -> dict[str, float]:
    return {name: statistics.median(getattr(cost, name) for cost in costs) for name in _FIGURES}
