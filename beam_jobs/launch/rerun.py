"""What a run does, given the data set that is there, the plan and the options. No I/O."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from beam_jobs.launch.provenance import Provenance
from beam_jobs.options import flag
from beam_jobs.recipe import Recipe
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, counted, some
from shardmill.format.manifest import Manifest
from transforms.decode.plan import Plan
from transforms.io.sources import Source

# An appended series of shards may be cut and guarded in its own way.
_FREE_ON_APPEND = ("shard_size", "num_shards", "max_bad_records")


@dataclasses.dataclass(frozen=True)
class Decision:
    """
    Attributes:
        sources: What to decode.
        provenance: What the data set is made from afterwards.
    """

    action: Literal["keep", "write", "append"]
    sources: Sequence[Source]
    schema: Schema
    provenance: Provenance


def decide(
    previous: Manifest | None,
    plan: Plan,
    job: Recipe,
    code: str | None = None,
    damage: Sequence[str] = (),
) -> Decision:
    """Raises `JobError` where the run is refused.

    Args:
        code: A hash of the file that defines a job of one's own.
        damage: What is wrong with the files of `previous`.
    """
    now = Provenance.of(job, plan, code)
    if previous is None or job.force:
        return Decision("write", plan.sources, plan.schema, now)
    if job.append:
        if damage:
            raise JobError(f"{job.output}: {damage[0]}. Rebuild the data set with --overwrite.")
        return _append(previous, plan, now)
    changes = [*damage, *_changes(previous, now)]
    if not changes:
        return Decision("keep", (), plan.schema, now)
    if not job.overwrite:
        raise UsageError(
            f"{job.output} holds a data set that is not what this run would write:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Pass --overwrite to replace it, or --append to add new input files to it."
        )
    return Decision("write", plan.sources, plan.schema, now)


def _changes(previous: Manifest, now: Provenance) -> list[str]:
    if now.job != previous["job"]:
        return [f"it was made by the job {previous['job']}"]
    before = {entry["path"]: entry for entry in previous["inputs"]}
    found = {entry["path"]: entry for entry in now.inputs}
    files = {
        "new": [path for path in found if path not in before],
        "changed": [p for p in found if p in before and _state(found[p]) != _state(before[p])],
        "missing": [path for path in before if path not in found],
    }
    return [
        *(["the job's code changed"] if now.code != previous.json.get("job_code") else []),
        *_option_changes(previous, now),
        *(f"{counted(len(p), f'{kind} input')}: {some(p)}" for kind, p in files.items() if p),
    ]


def _append(previous: Manifest, plan: Plan, now: Provenance) -> Decision:
    if now.job != previous["job"]:
        raise UsageError(f"{previous.folder} was made by the job {previous['job']}.")
    schema = _appended_schema(plan.schema, previous)
    if changes := _option_changes(previous, now, _FREE_ON_APPEND):
        raise UsageError(
            f"--append needs the data set's own options, but {'; '.join(changes)}. "
            "Pass the same ones, or rebuild it with --overwrite."
        )
    new = _new_inputs(previous, now)
    paths = {entry["path"] for entry in new}
    sources = [source for source in plan.sources if source.path in paths]
    provenance = dataclasses.replace(now, inputs=previous["inputs"] + new)
    return Decision("append" if sources else "keep", sources, schema, provenance)


def _new_inputs(previous: Manifest, now: Provenance) -> list[dict[str, Any]]:
    before = {entry["path"]: entry for entry in previous["inputs"]}
    paths = {entry["path"] for entry in now.inputs}
    # A file that was only moved must not be added a second time.
    gone = {(e["name"], *_state(e)) for e in previous["inputs"] if e["path"] not in paths}
    new, changed = [], []
    for entry in now.inputs:
        if entry["path"] in before:
            if _state(entry) != _state(before[entry["path"]]):
                changed.append(entry["path"])
        elif (entry["name"], *_state(entry)) not in gone:
            if entry["role"] == "side":
                raise JobError(
                    f"{entry['path']} is new, and bears on the records that are already "
                    "written. Rebuild the data set with --overwrite."
                )
            new.append(entry)
    if changed:
        raise JobError(
            f"{some(changed)}: changed since it went into the data set, so its records would "
            "be there twice or out of date. Rebuild the data set with --overwrite."
        )
    return new


def _appended_schema(schema: Schema, previous: Manifest) -> Schema:
    """The schema with the data set's class order. Raises if the features are not the same."""
    for pattern, theirs in Schema.from_json(previous["schema"]).groups.items():
        ours = schema.groups.get(pattern, {})
        if unlike := sorted(n for n in {*ours, *theirs} if ours.get(n) != theirs.get(n)):
            raise JobError(f"the new input differs from {previous.folder} in {', '.join(unlike)}.")
    return dataclasses.replace(schema, classes=previous["classes"])


def _option_changes(previous: Manifest, now: Provenance, ignored: Iterable[str] = ()) -> list[str]:
    before = previous["options"]
    return [
        f"{flag(name)} was {_shown(before[name])} and is now {_shown(value)}"
        for name, value in now.options.items()
        if name not in ignored and before.get(name, value) != value
    ]


def _state(entry: dict[str, Any]) -> tuple[int, float]:
    return entry["size"], entry["modified"]


def _shown(value: Any) -> str:
    if value in (None, []):
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
