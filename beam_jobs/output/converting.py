"""`shardmill convert`: writes a data set's values into another folder, in another tool's format."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence

from beam_jobs.output import locking
from beam_jobs.output.conversion_folder import ConversionFolder
from schemas.errors import JobError, UsageError, first_few
from shardmill.errors import VersionError
from shardmill.format import split_patterns
from shardmill.format.manifest import Manifest, read_manifest
from transforms.converting.array_record import ArrayRecordFormat
from transforms.converting.formats import Conversion, ConvertedFile, ConvertedSplit, Format
from transforms.converting.parquet import ParquetFormat
from transforms.converting.stage import Converted, ConvertShards, Plan, PlannedShard
from transforms.converting.tfds import TfdsFormat
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import stage_value
from transforms.tasks import RunsStage

FORMATS: dict[str, Format] = {
    each.name: each for each in (ParquetFormat(), TfdsFormat(), ArrayRecordFormat())
}


def convert(
    path: str,
    output: str,
    format_name: str,
    run_stage: RunsStage,
    *,
    splits: Sequence[str] = (),
    features: Sequence[str] = (),
    version: int | None = None,
    overwrite: bool = False,
) -> Conversion:
    """Converts the data set at `path`, which is only read, into the folder `output`.

    Args:
        format_name: A key of `FORMATS`.
        splits: Patterns of the splits to convert. By default all splits are converted.
        features: The names of the features to convert. By default all are converted.
        version: The number of the data set's version. By default it is the current one.
        overwrite: Whether a finished conversion in `output` may be replaced.
    """
    target, folder = FORMATS[format_name], ConversionFolder(output)
    manifest = _read(path, version)
    names = converted_names(_chosen_splits(manifest, splits))
    plan = _plan(manifest, list(names), features)
    _check_schemas(plan, target)
    folder.check_place()
    with _working_in(folder, overwrite) as lease:

        def run(chosen: Format) -> Converted:
            staging = Staging(folder.staging)
            RunControl(staging).claim()
            planned = stage_value(staging, "plan", plan, Plan)
            return run_stage(ConvertShards(staging, path, chosen), planned, Converted)

        result = run(target)
        # Only now is it known which strings are text, and all files must agree on that.
        if (for_bytes := target.with_binary(result.binary)) != target:
            folder.clear_staging()
            result = run(for_bytes)
        conversion, staged = _named(manifest, names, plan, result, target)
        described = target.describe(conversion)
        if lease:
            lease.check()
        folder.publish(conversion, staged, described)
    return conversion


def converted_names(splits: Sequence[str]) -> dict[str, str]:
    """Returns a name that other tools accept for each split, as `train_all` for `train/all`.

    Raises:
        UsageError: Two splits would get the same name. Names that differ only in case count as the
            same, because some file systems and tools do not tell them apart.
    """
    names: dict[str, str] = {}
    owners: dict[str, str] = {}
    for split in splits:
        name = re.sub("[^A-Za-z0-9_]", "_", split)
        if name.lower() == "all":  # TFDS and Hugging Face keep this name for all splits together
            name += "_records"
        if (owner := owners.setdefault(name.lower(), split)) != split:
            raise UsageError(
                f"the splits {owner} and {split} would both be named {name}. Convert them into "
                "two folders, and choose the splits of each with --split."
            )
        names[split] = name
    return names


def _read(path: str, version: int | None) -> Manifest:
    try:
        manifest = read_manifest(path)
        if fault := next(manifest.faults(), None):
            raise JobError(fault)
        return manifest if version is None else manifest.at_version(version)
    except (FileNotFoundError, VersionError) as error:
        raise UsageError(str(error)) from None


def _chosen_splits(manifest: Manifest, patterns: Sequence[str]) -> list[str]:
    """Returns the splits that match a pattern. Other tools refuse an empty split, so it is left."""
    matched = set() if patterns else set(manifest.splits)
    for pattern in patterns:
        found = split_patterns.matching(pattern, manifest.splits)
        if not found:
            raise UsageError(
                f"--split {pattern} matches no split of {manifest.folder}. Its splits are: "
                f"{first_few(manifest.splits, limit=20)}."
            )
        matched.update(found)
    chosen = [name for name, s in manifest.splits.items() if name in matched and s.num_records]
    if not chosen:
        raise UsageError(f"{manifest.folder} has no records in {first_few(sorted(matched))}.")
    return chosen


def _plan(manifest: Manifest, splits: Sequence[str], wanted: Sequence[str]) -> Plan:
    features = {split: manifest.splits[split].features for split in splits}
    shards: dict[str, PlannedShard] = {}
    for split in splits:
        if missing := [name for name in wanted if name not in features[split]]:
            is_elsewhere = any(missing[0] in others for others in features.values())
            advice = " Choose the splits that have it with --split." if is_elsewhere else ""
            raise UsageError(
                f"--features: the split {split} has no feature {missing[0]!r}. Its features are: "
                f"{', '.join(features[split])}.{advice}"
            )
        for entry in manifest["splits"][split]["shards"]:
            if entry["num_records"]:
                shards.setdefault(entry["path"], PlannedShard(entry, [])).splits.append(split)
    return Plan(list(shards.values()), features, list(dict.fromkeys(wanted)))


def _check_schemas(plan: Plan, target: Format) -> None:
    """Raises `UsageError` unless the format can hold the features of all splits in one folder."""
    schemas = {}
    for split in plan.features:
        features = plan.features_of(split)
        target.check(features)
        schemas[split] = {name: (f.dtype, f.shape, f.label) for name, f in features.items()}
    if target.holds_several_schemas:
        return
    (first, expected), *others = schemas.items()
    for split, found in others:
        if unlike := sorted(n for n in {*expected, *found} if expected.get(n) != found.get(n)):
            raise UsageError(
                f"--format {target.name} holds one set of features in a folder, and the splits "
                f"{first} and {split} differ in {first_few(unlike)}. Choose splits that are alike "
                "with --split, and convert the others into another folder."
            )


@contextlib.contextmanager
def _working_in(folder: ConversionFolder, overwrite: bool) -> Iterator[locking.Lease | None]:
    """Locks and checks the output, and clears its staging before and after the block."""
    with locking.locked(folder.path) as lease:
        folder.check_content(overwrite)
        folder.clear_staging()
        try:
            yield lease
        finally:
            with contextlib.suppress(OSError, JobError):
                if lease:  # if the lease is lost, the staging folder is another run's
                    lease.check()
                folder.clear_staging()


def _named(
    manifest: Manifest, names: Mapping[str, str], plan: Plan, result: Converted, target: Format
) -> tuple[Conversion, dict[str, str]]:
    """Names the staged files, in the order in which each split lists its shards.

    Returns:
        The description of the conversion, and each file's staged path by its final name.
    """
    by_source = {shard.entry["path"]: done for shard, done in zip(plan.shards, result.shards)}
    splits, staged, binary = [], {}, result.binary
    for source, name in names.items():
        shards = [shard for shard in manifest.splits[source].shards if shard.num_records]
        files = []
        for index, shard in enumerate(shards):
            done, path = by_source[shard.path], target.file_name(name, index, len(shards))
            files.append(ConvertedFile(path, shard.num_records, done.num_bytes, done.sha256))
            staged[path] = done.paths[source]
        features = plan.features_of(source)
        own_binary = binary.intersection(features)
        splits.append(ConvertedSplit(name, source, features, tuple(files), own_binary))
    return Conversion(manifest, tuple(splits)), staged
