"""`shardmill demo` makes small inputs, runs every job on them, and reads a batch back."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import shardmill
from beam_jobs import registry
from beam_jobs.runners import process_settings
from schemas.errors import JobError
from shardmill.commands.display import shape_text, table
from shardmill.commands.invocation import parser_for


def main(argv: Sequence[str]) -> int:
    description = "Make small inputs, run every job on them, and read a batch back."
    parser = parser_for("demo", description, ["", "--inputs-only --output try"], bare_files=False)
    parser.add_argument(
        "--output",
        default="out/demo",
        metavar="DIR",
        help="the folder for the inputs and the data sets (default: out/demo)",
    )
    parser.add_argument(
        "--inputs-only", action="store_true", help="make the inputs, and run no job on them"
    )
    arguments = parser.parse_args(argv)
    root = Path(arguments.output)
    demos = {name: job.demo for name, job in registry.JOBS.items() if job.demo}
    try:
        for demo in demos.values():
            _make_inputs(demo, root / "inputs")
        if arguments.inputs_only:
            print(f"The inputs are in {root / 'inputs'}.")
            return 0
        _run_jobs(demos, root)
    except (JobError, OSError) as error:
        print(f"shardmill demo: error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    print(f"Next: shardmill report {root}/sentinel2, or the tutorial in docs/tutorial.md")
    return 0


def _make_inputs(demo: registry.Demo, folder: Path) -> None:
    """Writes those of a job's inputs that are not there yet."""
    from beam_jobs.cli import synthetic

    folder.mkdir(parents=True, exist_ok=True)
    for name, writer in {demo.input_name: demo.writer, **demo.extras}.items():
        if not (folder / name).exists():
            # The input gets its name only when it is whole, in case the demo is interrupted.
            partial = folder / f".{name}"
            getattr(synthetic, writer)(partial)
            partial.rename(folder / name)


def _run_jobs(demos: Mapping[str, registry.Demo], root: Path) -> None:
    """Runs each job, and prints the command that would do the same."""
    for name, demo in demos.items():
        source, output = root / "inputs" / demo.input_name, root / name
        split, options = demo.split, demo.options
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
