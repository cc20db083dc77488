"""Run a command and measure the whole of it, child processes included."""

import contextlib
import dataclasses
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

_INTERVAL = 0.5  # seconds
_PSS_SHARE = 0.015  # of one core, at most


@dataclasses.dataclass(frozen=True)
class Cost:
    wall: float  # seconds
    cpu: float
    largest: int  # the peak resident bytes of the largest process
    total: int  # the peak over all processes, with shared pages counted once
    sampling: float  # the CPU seconds that watching the memory took, which are not in `cpu`
    stdout: str


def measure(command: Sequence[object], cwd: Path | None = None) -> Cost:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors, cwd=cwd)
        sampler = _Sampler(psutil.Process(process.pid))
        sampler.start()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        sampler.ended.set()
        sampler.join()
        out.seek(0)
        errors.seek(0)
        name = " ".join(map(str, command))
        if process.returncode:
            raise SystemExit(f"{name} failed:\n{errors.read()[-3000:]}")
        # This counts a descendant, killed or not, only if its parent waited for it.
        cpu = usage.ru_utime + usage.ru_stime
        if (seen := sum(sampler.cpu.values())) > cpu + 0.1:
            raise SystemExit(
                f"{name} did not wait for its processes: "
                f"they took {seen:.1f} s of CPU, of which {cpu:.1f} s were counted"
            )
        return Cost(wall, cpu, sampler.largest, sampler.total, sampler.spent, out.read())


def output_of(command: Sequence[object], cwd: Path | None = None) -> str:
    """Runs a command without measuring it, and returns what it printed."""
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


class _Sampler(threading.Thread):
    """Reads the kernel's counters often, and PSS, which walks page tables, only when it is due."""

    def __init__(self, root: psutil.Process) -> None:
        super().__init__(daemon=True)
        self._root = root
        self.ended = threading.Event()
        self.cpu: dict[int, float] = {}
        self.largest = self.total = 0
        self.spent = 0.0

    def run(self) -> None:
        due = 0.0
        while not self.ended.wait(_INTERVAL):
            with contextlib.suppress(psutil.Error, OSError):
                family = [self._root, *self._root.children(recursive=True)]
                self.largest = max(self.largest, *map(_high_water_mark, family))
                self.cpu |= {process.pid: sum(process.cpu_times()[:2]) for process in family}
                if time.monotonic() >= due:
                    began = time.thread_time()
                    self.total = max(self.total, sum(p.memory_full_info().pss for p in family))
                    due = time.monotonic() + (time.thread_time() - began) / _PSS_SHARE
        self.spent = time.thread_time()


def _high_water_mark(process: psutil.Process) -> int:
    """`ru_maxrss` would not do: a child starts with the mark of the process that forked it."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
