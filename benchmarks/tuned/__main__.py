"""Usage: python -m benchmarks.tuned JOB INPUT OUTPUT"""

import contextlib
import ctypes
import importlib
import os
import sys
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def main(job: str, source: str, output: str) -> None:
    # Before NumPy loads: each process has one core.
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    with contextlib.suppress(OSError, AttributeError):  # or each batch faults its buffers in anew
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    importlib.import_module(f"benchmarks.tuned.{job}").main(Path(source), Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
