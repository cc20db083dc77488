"""The command `shardmill convert`."""

import argparse
import json
from collections.abc import Sequence

from beam_jobs.cli.editing import run_edit
from beam_jobs.cli.stage_flags import add_stage_flags, runner_from_flags
from beam_jobs.output.converting import FORMATS, convert
from schemas import input_access
from schemas.errors import UsageError
from shardmill import storage
from shardmill.commands.display import printable, splits_table
from shardmill.commands.invocation import parser_for
from transforms.converting.formats import Conversion


def convert_command(argv: Sequence[str]) -> int:
    """Runs `shardmill convert`, and returns its exit status."""
    parser = _parser()
    arguments, beam_args = parser.parse_known_args(argv)
    path, output = storage.absolute(arguments.input), storage.absolute(arguments.output)

    def run() -> None:
        source = _with_options(path, arguments.input_storage_option)
        with runner_from_flags(parser, arguments, beam_args, path, output) as runner:
            conversion = convert(
                source,
                output,
                arguments.format,
                runner.run,
                splits=arguments.split,
                features=arguments.features,
                version=arguments.version,
                overwrite=arguments.overwrite,
            )
        print((_as_json if arguments.json else _as_text)(conversion, arguments.format, output))

    return run_edit(parser, output, arguments.json, run)


def _with_options(path: str, settings: Sequence[str]) -> str:
    """Returns the data set's path with the values of `--input-storage-option`."""
    try:
        access = input_access.InputAccess.for_paths(settings, [path])
        return storage.with_options(path, access.options)
    except ValueError as error:
        raise UsageError(f"{input_access.FLAG}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    description = (
        "Write a copy of a data set that other tools open without shardmill. It has the values "
        "that the readers give, already scaled. A split such as train/all becomes train_all, and "
        "empty splits are left out. Beam's own options, such as --runner, are passed on to Beam."
    )
    examples = [
        "--input out/videos --output out/videos-tfds --format tfds --split '*/all'",
        "--input out/videos --output out/labels --format parquet --features id labels",
    ]
    parser = parser_for("convert", description, examples, bare_files=False)
    add = parser.add_argument
    add("--input", required=True, metavar="DIR", help="a data set's folder or URL")
    add(
        input_access.FLAG,
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help=input_access.HELP,
    )
    add("--output", required=True, metavar="OUT", help="a folder or URL outside the data set")
    add(
        "--format",
        required=True,
        choices=list(FORMATS),
        help="parquet for Hugging Face datasets, DuckDB and Polars, tfds for TensorFlow Datasets, "
        "or arrayrecord for Grain",
    )
    add(
        "--split",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="convert only the splits that match a pattern (default: all)",
    )
    add(
        "--features",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="convert only these features (default: all)",
    )
    add(
        "--version",
        type=int,
        metavar="N",
        help="convert this version from `shardmill versions` (default: the current one)",
    )
    add("--overwrite", action="store_true", help="replace the conversion that is in the output")
    add("--json", action="store_true", help="print the result as JSON")
    add_stage_flags(parser)
    return parser


def _sizes(conversion: Conversion) -> dict[str, dict[str, int]]:
    return {
        split.name: {
            "num_records": split.num_records,
            "num_shards": len(split.files),
            "num_bytes": split.num_bytes,
        }
        for split in conversion.splits
    }


def _as_json(conversion: Conversion, format_name: str, output: str) -> str:
    return json.dumps(
        {
            "status": "converted",
            "format": format_name,
            "output": output,
            "dataset_version": conversion.manifest.version,
            "split_names": {split.source: split.name for split in conversion.splits},
            "splits": _sizes(conversion),
        }
    )


def _as_text(conversion: Conversion, format_name: str, output: str) -> str:
    manifest = conversion.manifest
    headline = (
        f"Converted version {manifest.version} of {manifest.folder} to {format_name} in {output}:"
    )
    return f"{printable(headline)}\n{splits_table(_sizes(conversion))}"
