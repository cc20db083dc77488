"""The floor: only reading, inflating and checksumming the input, on all cores.

Usage: python -m benchmarks.floor INPUT
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import google_crc32c
from isal import igzip


def _read(path: Path) -> None:
    with igzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        while block := file.read(1 << 20):
            google_crc32c.value(block)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    files = [source] if source.is_file() else [p for p in source.rglob("*") if p.is_file()]
    with ProcessPoolExecutor() as pool:
        list(pool.map(_read, files, chunksize=max(1, len(files) // 64)))
