"""Describes a manifest's runs and warnings, so that `info` and the report use the same words."""

from collections.abc import Mapping
from typing import Any

from shardmill.format.manifest import Manifest

Run = Mapping[str, Any]


def warnings_of(manifest: Manifest) -> list[dict[str, Any]]:
    """Returns the data set's warnings, each with a `code`, a `message` and a `count`."""
    return list(manifest.current["warnings"] or ())


def num_records(run: Run) -> int:
    """Returns how many records the run stored. A record that several splits share counts once."""
    if "num_records" in run:  # Only a run whose splits share records has this total.
        return int(run["num_records"])
    return sum(split["num_records"] for split in run["splits"].values())


def is_emptied(run: Run) -> bool:
    """Tells whether `shardmill remove` has taken all of the run's records."""
    return bool(run.get("removed")) and not num_records(run)


def time_text(run: Run) -> str:
    """Returns the run's time, such as `2026-01-01 02:00:00 UTC`, or `unknown`."""
    if not run["time"]:
        return "unknown"
    return str(run["time"]).replace("T", " ").replace("+00:00", " UTC")


def drift_text(run: Run) -> str:
    """Returns the run's highest drift score with the name of its feature, or `-` without one."""
    if not run["drift"]:
        return "-"
    name = max(run["drift"], key=run["drift"].get)
    return f"{run['drift'][name]:,.2f} ({name})"


def warning_codes(run: Run) -> str:
    """Returns the distinct codes of the run's warnings, separated by commas."""
    return ", ".join(dict.fromkeys(warning["code"] for warning in run["warnings"]))


def analyzed_text(manifest: Manifest) -> str:
    """Returns a phrase that says which records the manifest's `statistics` describe."""
    splits = manifest["transform"]["analyzed_splits"]
    if not splits:
        return f"the analyzed run of {manifest['options']['transform_from']}"
    more = f" and {len(splits) - 6:,} more" if len(splits) > 6 else ""
    return f"the analyzed run, from {', '.join(splits[:6])}{more}"


def has_own_step(manifest: Manifest) -> bool:
    """Tells whether the data set was written with a user's `preprocessing_fn`.

    If so, each run's statistics were measured before that function and the analyzed statistics
    after it, so the two cannot be compared.
    """
    return (manifest.current["baseline"] or {}).get("statistics") is not None
