"""`shardmill diff` compares the manifests of two data sets. It reads no shard."""

import argparse
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardmill.commands import invocation
from shardmill.commands.display import number_text, printable, table
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest, read_manifest

_ROWS_SHOWN = 20
_CELL_WIDTH = 48

# Each key that differs has an entry `{"a": its value in A, "b": its value in B}`.
_Changes = dict[str, dict[str, Any]]


def main(argv: Sequence[str]) -> int:
    description = "Compare the options, features, classes, counts and statistics of two data sets."
    examples = ["out/june gs://bucket/july --json", "out/videos --version 3 --version 5"]
    parser = invocation.parser_for("diff", description, examples, bare_files=False)
    parser.add_argument("a", metavar="A", help="a data set's folder or URL")
    parser.add_argument(
        "b", metavar="B", nargs="?", help="the data set to compare A with (default: A)"
    )
    parser.add_argument(
        "--version",
        type=int,
        action="append",
        default=[],
        metavar="N",
        help="take this version of A; given a second time, it names the version of B",
    )
    parser.add_argument("--json", action="store_true", help="print every difference, as JSON")
    return invocation.run(parser, argv, _diff)


def _diff(arguments: argparse.Namespace) -> int:
    if len(arguments.version) > 2:
        raise invocation.WrongUsageError("--version may be given once for A and once for B.")
    if arguments.b is None and not arguments.version:
        raise invocation.WrongUsageError("Give a second data set, or --version N.")
    versions: list[int | None] = [*arguments.version, None, None]
    of_a, of_b = versions[:2]
    a, b = read_manifest(arguments.a, of_a), read_manifest(arguments.b or arguments.a, of_b)
    found = differences(a, b)
    if arguments.version:
        found["versions"] = {"a": a.version, "b": b.version}
    print(json.dumps(found) if arguments.json else "\n\n".join(_sections(found)))
    return 0


def differences(a: Manifest, b: Manifest) -> dict[str, Any]:
    """Returns the differences between two data sets, as `diff --json` prints them.

    Each difference has the form `{"a": ..., "b": ...}`, with None on the side that lacks the item.
    """
    found = {
        "job": _changes({"job": a["job"]}, {"job": b["job"]}).get("job", {}),
        "options": _changes(a["options"], b["options"]),
        "features": _feature_changes(a, b),
        "classes": _class_changes(a["classes"] or [], b["classes"] or []),
        "splits": _changes(_record_counts(a), _record_counts(b)),
        "label_counts": _label_count_changes(a, b),
        "statistics": _nested_changes(_flat_statistics(a), _flat_statistics(b)),
    }
    return {"a": a.folder, "b": b.folder, "same": not any(found.values()), **found}


def _changes(a: Mapping[str, Any], b: Mapping[str, Any], absent: Any = None) -> _Changes:
    """Returns the keys whose values differ. A key that one side lacks has the value `absent`."""
    found = {}
    for key in {**a, **b}:
        in_a, in_b = a.get(key, absent), b.get(key, absent)
        if in_a != in_b:
            found[key] = {"a": in_a, "b": in_b}
    return found


def _nested_changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, _Changes]:
    """Compares two mappings of mappings, and leaves out the inner mappings that are equal."""
    found = {name: _changes(a.get(name, {}), b.get(name, {})) for name in {**a, **b}}
    return {name: changes for name, changes in found.items() if changes}


def _shared_splits(a: Manifest, b: Manifest) -> list[str]:
    return [split for split in a.splits if split in b.splits]


def _record_counts(manifest: Manifest) -> dict[str, int]:
    return {name: split.num_records for name, split in manifest.splits.items()}


def _feature_changes(a: Manifest, b: Manifest) -> dict[str, Any]:
    """Returns a list of changes for each feature that differs, each with the splits that have it.

    Features are compared split by split, because one name can have another shape in each split.
    A feature that is in none of the shared splits gets one change with an empty list of splits.
    """

    def compared(in_a: Mapping[str, Feature], in_b: Mapping[str, Feature]) -> _Changes:
        return _changes(
            {name: feature.to_json() for name, feature in in_a.items()},
            {name: feature.to_json() for name, feature in in_b.items()},
        )

    found: dict[str, list[dict[str, Any]]] = {}
    in_shared_splits: set[str] = set()
    for split in _shared_splits(a, b):
        in_shared_splits.update(a.splits[split].features)
        for name, change in compared(a.splits[split].features, b.splits[split].features).items():
            entries = found.setdefault(name, [])
            for entry in entries:
                if entry["a"] == change["a"] and entry["b"] == change["b"]:
                    entry["splits"].append(split)
                    break
            else:
                entries.append(change | {"splits": [split]})
    for name, change in compared(a.features, b.features).items():
        if name not in in_shared_splits and name not in found:
            found[name] = [change | {"splits": []}]
    return found


def _class_changes(a: Sequence[str], b: Sequence[str]) -> _Changes:
    """Returns both labels of each class that was added, removed or moved to another label."""
    labels_in_a = {name: label for label, name in enumerate(a)}
    labels_in_b = {name: label for label, name in enumerate(b)}
    return _changes(labels_in_a, labels_in_b)


def _label_count_changes(a: Manifest, b: Manifest) -> dict[str, _Changes]:
    """Returns the label counts that differ, for each split that both data sets have.

    If both data sets name their classes, the counts are compared by name. A new order of the
    classes then does not look like new counts.
    """
    has_names = bool(a["classes"] and b["classes"])

    def counts(manifest: Manifest, split: str) -> dict[str, int]:
        named: dict[str, int] = {}
        for label, count in manifest.splits[split].label_counts.items():
            name = manifest["classes"][int(label)] if has_names and label != "-1" else label
            named[name] = named.get(name, 0) + count
        return named

    found = {}
    for split in _shared_splits(a, b):
        if changes := _changes(counts(a, split), counts(b, split), absent=0):
            found[split] = changes
    return found


def _flat_statistics(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Returns each feature's statistics in one level, with keys such as `per_channel.mean`."""
    return {
        name: {key: value for key, value in statistics.items() if key != "per_channel"}
        | {f"per_channel.{key}": row for key, row in statistics["per_channel"].items()}
        for name, statistics in manifest["statistics"].items()
    }


def _sections(found: Mapping[str, Any]) -> Iterator[str]:
    """Yields the paragraphs that are printed for the result of `differences`."""
    names = {side: printable(found[side]) for side in "ab"}
    for side, version in found.get("versions", {}).items():
        names[side] += f", version {version}"
    yield f"A: {names['a']}\nB: {names['b']}"
    if found["same"]:
        yield "No differences in job, options, features, classes, counts or statistics."
        return
    if found["job"]:
        yield printable(f"Job: {found['job']['a']} in A, {found['job']['b']} in B")
    yield from _section("Options:", ["option", "A", "B"], _rows(found["options"]))
    titles = ["feature", "splits", "field", "A", "B"]
    yield from _section("Features:", titles, _feature_rows(found["features"]))

    classes = found["classes"]
    only_a = sum(change["b"] is None for change in classes.values())
    only_b = sum(change["a"] is None for change in classes.values())
    heading = (
        f"Classes: {only_a:,} only in A, {only_b:,} only in B, "
        f"{len(classes) - only_a - only_b:,} with another label:"
    )
    # A new class changes the labels of all classes after it. Added and removed classes are listed
    # first, so that the cause is not lost among its effects.
    causes_first = sorted(classes.items(), key=lambda item: None not in item[1].values())
    yield from _section(heading, ["class", ">A", ">B"], _rows(dict(causes_first)))
    yield from _section("Records:", ["split", ">A", ">B"], _rows(found["splits"]))

    counts = _nested_rows(found["label_counts"])
    counts.sort(key=lambda row: -abs(row[3] - row[2]))
    heading = "Label counts, the largest change first:"
    yield from _section(heading, ["split", "class", ">A", ">B"], counts)
    heading = "Statistics of the analyzed runs, before normalization:"
    titles = ["feature", "statistic", ">A", ">B"]
    yield from _section(heading, titles, _statistic_rows(found["statistics"]))


def _rows(changes: _Changes) -> list[tuple[Any, ...]]:
    return [(key, change["a"], change["b"]) for key, change in changes.items()]


def _nested_rows(changes: Mapping[str, _Changes]) -> list[tuple[Any, ...]]:
    return [(name, *row) for name, own in changes.items() for row in _rows(own)]


def _feature_rows(features: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    for name, entries in features.items():
        for entry in entries:
            a, b, splits = entry["a"], entry["b"], ", ".join(entry["splits"]) or None
            if a and b:
                yield from ((name, splits, *row) for row in _rows(_changes(a, b)))
            else:
                sides = (f and f"{f['dtype']} {json.dumps(f['shape'])}" for f in (a, b))
                yield (name, splits, "(all)", *sides)


def _statistic_rows(statistics: Mapping[str, _Changes]) -> Iterator[tuple[Any, ...]]:
    for name, changes in statistics.items():
        overall = [row for row in _rows(changes) if not row[0].startswith("per_channel")]
        # The statistics by channel are shown only if the overall ones are equal, as they are when
        # two channels have changed places.
        yield from ((name, *row) for row in overall or _rows(changes))


def _section(heading: str, titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Yields a heading with a table of the first rows, or nothing if there are no rows."""
    rows = list(rows)
    if not rows:
        return
    lines = [heading, table(titles, ([_cell(v) for v in row] for row in rows[:_ROWS_SHOWN]))]
    if len(rows) > _ROWS_SHOWN:
        lines.append(f"  and {len(rows) - _ROWS_SHOWN:,} more, which --json lists")
    yield "\n".join(lines)


def _cell(value: Any) -> str:
    """Returns a value as text for a table. A long list or mapping is cut short."""
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return number_text(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _CELL_WIDTH else f"{text[: _CELL_WIDTH - 3]}..."
