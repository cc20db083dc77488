"""Keeps what `shardmill remove` has taken out of a data set from coming back with a later run.

The launcher leaves out whole files here. The workers leave out the members of archives, and the
records with a removed id or group, before anything is staged or analyzed.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from beam_jobs.launch.reruns.decision import Decision
from beam_jobs.launch.settings import Settings
from beam_jobs.output.input_lists import InputFile
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, first_few
from schemas.record_names import RecordNames
from shardmill import storage
from shardmill.format.manifest import Manifest
from transforms.decode.decoder import Plan
from transforms.decode.removed import Removed, content_keys, key, undigested_keys
from transforms.io import watching
from transforms.io.sources import Source

_DIGEST_THREADS = 8
_START_AFRESH = "take what was removed out of the input, and rebuild the data set with --force."


def keep_out(
    removed: Removed, previous: Manifest | None, plan: Plan, settings: Settings, decision: Decision
) -> tuple[Decision, int]:
    """Returns the decision without the sources that were removed, and the number of their files.

    Raises:
        JobError: This run would bring removed records back, or would have no input without them.
    """
    if not (previous and removed and decision.sources):
        return decision, 0
    _check_records_are_named(removed, Schema.from_json(previous["schema"]), decision.schema)
    _check_names_keep_their_source(removed, previous["options"], settings.recorded_options)
    return _without_removed_files(decision, plan, removed)


def _check_records_are_named(removed: Removed, earlier: Schema, schema: Schema) -> None:
    """Raises `UsageError` if the new records lack the ids or groups that have to stay out."""
    old = RecordNames.of(earlier, next(iter(earlier.groups)))
    for pattern in schema.groups:
        new = RecordNames.of(schema, pattern)
        for kind, before, now in (
            ("id", old.id_features, new.id_features),
            ("group", old.group_features, new.group_features),
        ):
            if removed.has_any(key(kind)) and len(now) != len(before):
                raise UsageError(
                    f"records were removed from this data set by their {kind} "
                    f"({'/'.join(before)}). This run's records have no such {kind}, so the removed "
                    f"ones would come back. Give the options that name the {kind}. Or "
                    + _START_AFRESH
                )


def _check_names_keep_their_source(
    removed: Removed, earlier: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    """Raises `UsageError` if the ids or groups that have to stay out come from elsewhere now."""
    for kind in ("id", "group"):
        before = _option_that_gives(kind, earlier)
        if removed.has_any(key(kind)) and _option_that_gives(kind, options) != before:
            remedy = f"Keep {before}" if before else f"Leave out the option that names the {kind}"
            raise UsageError(
                f"records were removed from this data set by their {kind}. This run takes the "
                f"{kind} from elsewhere, so the removed ones would come back. {remedy}. Or "
                + _START_AFRESH
            )


def _option_that_gives(kind: str, options: Mapping[str, Any]) -> str | None:
    """Returns the flag that says where the `id` or the `group` comes from, with its value."""
    for pair in options.get("columns") or ():
        if str(pair).startswith(f"{kind}="):
            return f"--columns {pair}"
    pattern = str(options.get("name_pattern"))
    return f"--name-pattern {pattern!r}" if "{" + kind in pattern else None


def _without_removed_files(
    decision: Decision, plan: Plan, removed: Removed
) -> tuple[Decision, int]:
    """Takes the removed files out of the decision's sources, and counts them.

    Those files stay among the inputs, as files that gave no record, so that a rerun knows them.

    Raises:
        JobError: A rebuild has no other input, or the job cannot leave such a file out.
    """
    if not removed.has_any(key("file")):
        return decision, 0
    files = plan.parts or decision.sources
    found = _removed_among(files, decision.inputs, removed)
    if not found:
        return decision, 0
    if plan.parts and decision.action == "write":
        _check_sources_name_their_parts(plan, found)
    sources, left_out = [], set[str]()
    for source in decision.sources:
        if own := found.keys() & _files_of(source):
            left_out |= own
        else:
            sources.append(source)
    if not sources and decision.action == "write":
        raise JobError(
            f"all of the input was removed from this data set before: {first_few(sorted(found))}. "
            "Nothing was published. To take it in again, rebuild the data set with --force."
        )
    inputs, waiting = list(decision.inputs), set(left_out)
    for index in reversed(range(len(inputs))):  # if a path is listed twice, the last is today's
        if (path := inputs[index].path) in waiting:
            waiting.remove(path)
            inputs[index] = dataclasses.replace(inputs[index], digest=found[path], records=0)
    action = decision.action if sources else "relist"
    decision = dataclasses.replace(decision, action=action, sources=sources, inputs=inputs)
    return decision, len(left_out)


def _removed_among(
    files: Sequence[Source], inputs: Iterable[InputFile], removed: Removed
) -> dict[str, str | None]:
    """Returns the digest of each removed file, by its path. It reads as few files as it can."""
    has_size = removed.has_each(key("size", file.size) for file in files)
    suspects = {file.path: file for file, fits in zip(files, has_size) if fits}
    digests = {file.path: file.digest for file in inputs if file.path in suspects}
    unread = [s for s in suspects.values() if not s.is_archive and not digests.get(s.path)]
    with storage.InheritingThreadPool(_DIGEST_THREADS) as pool:
        digests |= zip((file.path for file in unread), pool.map(watching.digest_of, unread))
    found = {}
    for path, file in suspects.items():
        keys = undigested_keys(path, file.size, file.modified)
        if digest := digests.get(path):
            keys += content_keys(path.rpartition("/")[2], digest)
        if removed.has_any(*keys):
            found[path] = digest
    return found


def _files_of(source: Source) -> Sequence[str]:
    """Returns the paths of the files that a source is, or is cut from."""
    paths: Sequence[str] = (source.details or {}).get("cut_from", [source.path])
    return paths


def _check_sources_name_their_parts(plan: Plan, found: Iterable[str]) -> None:
    parts = {part.path for part in plan.parts}
    if not all(parts.intersection(_files_of(source)) for source in plan.sources):
        raise JobError(
            f"{first_few(sorted(found))}: removed from this data set before, and the job does not "
            "say which records it cuts from which files. Take these files out of the input."
        )
