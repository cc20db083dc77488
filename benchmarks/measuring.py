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


@dataclasses.dataclass(frozen=True)
class Cost:
    wall: float  # seconds
    cpu: float
    largest: int  # the peak resident bytes of the largest process
    total: int  # the peak over all processes, with shared pages counted once
    stdout: str


def measure(command: Sequence[object]) -> Cost:
    ended = threading.Event()
    peak = {"largest": 0, "total": 0}

    def sample(root: psutil.Process) -> None:
        while not ended.wait(0.5):
            with contextlib.suppress(psutil.Error, OSError):
                family = [root, *root.children(recursive=True)]
                peak["largest"] = max(peak["largest"], *map(_high_water_mark, family))
                peak["total"] = max(peak["total"], sum(p.memory_full_info().pss for p in family))

    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors)
        threading.Thread(target=sample, args=[psutil.Process(process.pid)], daemon=True).start()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        ended.set()
        out.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        cpu = usage.ru_utime + usage.ru_stime
        return Cost(wall, cpu, peak["largest"], peak["total"], out.read())


def _high_water_mark(process: psutil.Process) -> int:
    """`ru_maxrss` would not do: a child starts with the mark of the process that forked it."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
