"""The options that every job has.

To add one, declare it here with `added_option`, and read it from `settings` in the place where it
acts. The launcher and every stage are given that frozen object.
"""

import codecs

from schemas import input_access, options
from schemas.errors import UsageError
from schemas.options import DeclaresOptions, added_option, option


def _parse_encoding(value: object) -> str:
    """Returns Python's own name for a text encoding, so that two spellings are one value."""
    try:
        "a".encode(str(value))
    except (LookupError, ValueError):
        raise ValueError(f"{value!r} is not an encoding, such as cp1251 or shift_jis") from None
    return codecs.lookup(str(value)).name


class SharedOptions(DeclaresOptions):
    """The options that every job has. A job inherits them, and so do a run's settings."""

    input: tuple[str, ...] = option(
        help="the files, folders or globs to read; may be repeated",
        metavar="PATH",
        path=True,
        effect="none",
    )
    output: str = option(
        help="the folder to write the data set to", metavar="DIR", path=True, effect="none"
    )
    input_storage_option: tuple[str, ...] = added_option(
        (),
        input_access.HELP,
        metavar="KEY=VALUE",
        convert=input_access.checked_settings,
        effect="none",
        serving=False,
    )
    normalize: str | None = option(
        None,
        "how to scale the analyzed features",
        choices=("minmax", "zscore", "percentile", "none"),
        effect="transform",
    )
    range: tuple[float, float] | None = option(
        None,
        "the range that minmax and percentile scale onto (default: -1 1)",
        metavar=("LO", "HI"),
        minimum=-1e30,
        maximum=1e30,
        effect="transform",
    )
    per_channel: bool | None = option(
        None, "scale each channel (the last axis) by its own statistics", effect="transform"
    )
    percentiles: tuple[float, float] | None = added_option(
        None,
        "the percentiles that --normalize percentile maps onto --range (default: 2 98), "
        "or that --clip cuts at",
        metavar=("LO", "HI"),
        minimum=0,
        maximum=100,
        effect="transform",
    )
    clip: bool | None = added_option(
        None,
        "clip values to the analyzed minimum and maximum, or to --percentiles",
        effect="transform",
    )
    preprocess: str | None = added_option(
        None,
        "apply the tf.Transform preprocessing_fn that this Python file defines",
        metavar="FILE.py",
        path=True,
        effect="transform",
        serving=False,
    )
    analyze: str | None = option(
        None,
        "the splits that statistics come from (default: *train*, or all if there is none)",
        metavar="PATTERN",
        effect="transform",
    )
    transform_from: str | None = option(
        None,
        "scale by the statistics of another data set",
        metavar="DIR",
        path=True,
        effect="transform",
    )
    compression: str = option(
        "gzip", "how to compress the shards", choices=("gzip", "none"), effect="shards"
    )
    dtype: str | None = added_option(
        None,
        "how analyzed floats are stored; readers give float32 (default: float32)",
        choices=("float32", "float16"),
        effect="shards",
        serving=False,
    )
    shard_size: int | None = option(
        None,
        "the approximate size of a shard on disk (default: 128MiB)",
        metavar="SIZE",
        convert=options.parse_size,
        effect="shards",
    )
    num_shards: int | None = option(
        None,
        "the number of shards in each split, in place of --shard-size",
        metavar="N",
        minimum=1,
        maximum=99_999,
        effect="shards",
    )
    seed: int = option(0, "the seed that fixes the order of the records", metavar="N")
    sample: float | None = added_option(
        None,
        "keep only this share of the input records, the same ones in every run",
        metavar="P%",
        convert=options.parse_share,
        serving=False,
    )
    encoding: str | None = added_option(
        None,
        "the encoding of the tables and lists that are not Unicode, such as cp1251 or shift_jis",
        metavar="NAME",
        convert=_parse_encoding,
        serving=False,
    )
    max_bad_records: int | str = option(
        0,
        "skip and list bad records, up to this number or this share of the input",
        metavar="N|P%",
        convert=options.parse_count_or_percentage,
        effect="shards",
    )
    workers: int | None = option(
        None,
        "how many workers to run on this machine (default: all usable cores)",
        metavar="N",
        minimum=1,
        maximum=1024,
        effect="none",
    )
    runner_option: tuple[str, ...] = option(
        (),
        "pass on an option that only the runner's job server knows",
        metavar="NAME=VALUE",
        effect="none",
    )
    overwrite: bool = option(False, "replace the data set if anything changed", effect="none")
    force: bool = option(False, "replace the data set even if nothing changed", effect="none")
    append: bool = option(False, "add the new input files to the data set", effect="none")
    keep_versions: int | None = added_option(
        None,
        "keep the files of the last N versions; the data set remembers it (default: 1)",
        metavar="N",
        minimum=1,
        effect="none",
    )
    dry_run: bool = option(False, "check a sample of the input and print the plan", effect="none")
    strict: bool = added_option(False, "publish nothing if there is a warning", effect="none")
    allow: tuple[str, ...] = added_option(
        (), "the codes of the warnings that --strict accepts", metavar="CODE", effect="none"
    )
    max_drift: float | None = added_option(
        None,
        "publish nothing if a feature's drift score is above this number",
        metavar="X",
        minimum=0,
        effect="none",
    )
    min_age: float | None = added_option(
        None,
        "leave files that were modified within this time, such as 10m, for the next run",
        metavar="TIME",
        convert=options.parse_seconds,
        effect="none",
    )


def check_together(given: SharedOptions) -> None:
    """Raises `UsageError` for options that are each valid, and that contradict each other."""
    if not given.input:
        raise UsageError("--input is empty. Give at least one file, folder or glob.")
    if given.append and (given.overwrite or given.force):
        raise UsageError("--append does not go with --overwrite or --force. Give only one.")
    if given.shard_size and given.num_shards:
        raise UsageError("Give --shard-size or --num-shards, not both.")
    if given.range and not given.range[0] < given.range[1]:
        raise UsageError("--range: LO must be below HI")
    if given.percentiles and not given.percentiles[0] < given.percentiles[1]:
        raise UsageError("--percentiles: LO must be below HI")
    if given.analyze and given.transform_from:
        raise UsageError("--analyze has no use with --transform-from, which analyzes nothing")
