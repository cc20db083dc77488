"""`shardmill demo` makes small inputs, runs every job on them, and reads a batch back."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import shardmill
from beam_jobs import registry
from beam_jobs.runners import process_settings
from schemas.errors import JobError
from shardmill.commands.display import shape_text, table


def main(argv: Sequence[str]) -> int:
    description = "Make small inputs, run every job on them, and read a batch back."
    parser = argparse.ArgumentParser(prog="shardmill demo", description=description)
    parser.add_argument(
        "--output",
        default="out/demo",
        metavar="DIR",
        help="the folder for the inputs and the data sets (default: out/demo)",
    )
    root = Path(parser.parse_args(argv).output)
    try:
        _demo(root)
    except (JobError, OSError) as error:
        print(f"shardmill demo: error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    print(f"Next: shardmill info {root}/har, or shardmill report {root}/sentinel2")
    return 0


def _demo(root: Path) -> None:
    """Runs each job that has a demo, and prints the command that would do the same."""
    from beam_jobs.cli import synthetic

    for name, job in registry.JOBS.items():
        if job.demo is None:
            continue
        input_name, writer, split, options = job.demo
        source, output = root / "inputs" / input_name, root / name
        if not source.exists():
            # The input gets its name only when it is whole, in case the demo is interrupted.
            partial = source.with_name(f".{input_name}")
            getattr(synthetic, writer)(partial)
            partial.rename(source)
        flags = "".join(f" --{key} {value}" for key, value in options.items())
        print(f"$ shardmill {name} --input {source} --output {output}{flags}", flush=True)
        print(
            registry.run(name, input=source, output=output, overwrite=True, quiet=True, **options)
        )
        with process_settings.native_noise_muted():
            batch = next(iter(shardmill.load(output, split, batch_size=8, shuffle=True, seed=0)))
        print(f">>> shardmill.load({str(output)!r}, {split!r}, batch_size=8, shuffle=True)")
        rows = [(key, value.dtype.name, shape_text(value.shape)) for key, value in batch.items()]
        print(table(["feature", "dtype", "batch shape"], rows), end="\n\n", flush=True)
