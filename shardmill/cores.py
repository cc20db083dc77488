"""Counts the cores that this process may use, for sizing pools of threads and of processes."""

import contextlib
import math
import os


def usable_cores() -> int:
    """Returns how many cores this process may use, within a container's CPU quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
