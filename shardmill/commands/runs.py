"""A manifest's runs and warnings, in the words that `info` and the report share."""

from collections.abc import Mapping
from typing import Any

from shardmill.format.manifest import Manifest

Run = Mapping[str, Any]


def warnings_of(manifest: Manifest) -> list[dict[str, Any]]:
    return list(manifest.current["warnings"] or ())


def num_records(run: Run) -> int:
    """As stored, in all splits together."""
    if "num_records" in run:  # the splits share records
        return int(run["num_records"])
    return sum(split["num_records"] for split in run["splits"].values())


def time_text(run: Run) -> str:
    if not run["time"]:
        return "unknown"
    return str(run["time"]).replace("T", " ").replace("+00:00", " UTC")


def drift_text(run: Run) -> str:
    """The highest score, and the feature that has it."""
    if not run["drift"]:
        return "-"
    name = max(run["drift"], key=run["drift"].get)
    return f"{run['drift'][name]:,.2f} ({name})"


def warning_codes(run: Run) -> str:
    return ", ".join(dict.fromkeys(warning["code"] for warning in run["warnings"]))


def analyzed_text(manifest: Manifest) -> str:
    """Which records `statistics` describes."""
    splits = manifest["transform"]["analyzed_splits"]
    if not splits:
        return f"the analyzed run of {manifest['options']['transform_from']}"
    more = f" and {len(splits) - 6:,} more" if len(splits) > 6 else ""
    return f"the analyzed run, from {', '.join(splits[:6])}{more}"


def has_own_step(manifest: Manifest) -> bool:
    """Whether a `preprocessing_fn` lies between the runs' statistics and the analyzed ones."""
    return (manifest.current["baseline"] or {}).get("statistics") is not None
