"""`shardmill diff`: Compare two data sets' options, features, classes, counts and statistics."""

import argparse
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardmill.commands import invocation
from shardmill.commands.display import number_text, printable, table
from shardmill.format.manifest import Manifest, read_manifest

_ROWS_SHOWN, _CELL_WIDTH = 20, 48

_Changes = dict[str, dict[str, Any]]


def main(argv: Sequence[str]) -> int:
    parser = invocation.parser_for("diff", __doc__, bare_files=False)
    parser.add_argument("a", metavar="A", help="a data set's folder or URL")
    parser.add_argument("b", metavar="B", help="the one to compare it with")
    parser.add_argument("--json", action="store_true", help="print JSON, with every difference")
    return invocation.run(parser, argv, _diff)


def _diff(arguments: argparse.Namespace) -> int:
    found = differences(read_manifest(arguments.a), read_manifest(arguments.b))
    print(json.dumps(found) if arguments.json else "\n\n".join(_sections(found)))
    return 0


def differences(a: Manifest, b: Manifest) -> dict[str, Any]:
    """Only what differs, as `{"a": ..., "b": ...}`. None stands for what one side lacks."""
    found = {
        "job": _changes({"job": a["job"]}, {"job": b["job"]}).get("job", {}),
        "options": _changes(a["options"], b["options"]),
        "features": _feature_changes(a, b),
        "classes": _class_changes(a["classes"] or [], b["classes"] or []),
        "splits": _changes(*({n: s.num_records for n, s in m.splits.items()} for m in (a, b))),
        "label_counts": _label_count_changes(a, b),
        "statistics": _nested_changes(_flat_statistics(a), _flat_statistics(b)),
    }
    return {"a": a.folder, "b": b.folder, "same": not any(found.values()), **found}


def _changes(a: Mapping[str, Any], b: Mapping[str, Any], absent: Any = None) -> _Changes:
    pairs = ((key, a.get(key, absent), b.get(key, absent)) for key in {**a, **b})
    return {key: {"a": x, "b": y} for key, x, y in pairs if x != y}


def _nested_changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, _Changes]:
    return {n: found for n in {**a, **b} if (found := _changes(a.get(n, {}), b.get(n, {})))}


def _feature_changes(a: Manifest, b: Manifest) -> dict[str, Any]:
    """By split, because one name can have another shape in each. Alike changes are one entry."""
    everywhere = [{name: f.to_json() for name, f in m.features.items()} for m in (a, b)]
    in_a, in_b = everywhere
    found: dict[str, list[dict[str, Any]]] = {}
    for split in (name for name in a.splits if name in b.splits):
        own = ({n: f.to_json() for n, f in m.splits[split].features.items()} for m in (a, b))
        for name, change in _changes(*own).items():
            entries = found.setdefault(name, [])
            alike = (e for e in entries if (e["a"], e["b"]) == (change["a"], change["b"]))
            if entry := next(alike, None):
                entry["splits"].append(split)
            else:
                entries.append(change | {"splits": [split]})
    shared = {n for split in a.splits if split in b.splits for n in a.splits[split].features}
    for name, change in _changes(in_a, in_b).items():
        if name not in shared and name not in found:
            found[name] = [change | {"splits": []}]
    return found


def _class_changes(a: Sequence[str], b: Sequence[str]) -> _Changes:
    """Each class's label. A class that has moved makes the labels mean something else."""
    return _changes(*({name: label for label, name in enumerate(names)} for names in (a, b)))


def _label_count_changes(a: Manifest, b: Manifest) -> dict[str, _Changes]:
    """By name where both have names, so that a new order is not taken for new counts."""
    has_names = bool(a["classes"] and b["classes"])

    def counts(manifest: Manifest, split: str) -> dict[str, int]:
        named: dict[str, int] = {}
        for label, count in manifest.splits[split].label_counts.items():
            name = manifest["classes"][int(label)] if has_names and label != "-1" else label
            named[name] = named.get(name, 0) + count
        return named

    shared = (split for split in a.splits if split in b.splits)
    return {s: found for s in shared if (found := _changes(counts(a, s), counts(b, s), 0))}


def _flat_statistics(manifest: Manifest) -> dict[str, dict[str, Any]]:
    return {
        name: {key: value for key, value in statistics.items() if key != "per_channel"}
        | {f"per_channel.{key}": row for key, row in statistics["per_channel"].items()}
        for name, statistics in manifest["statistics"].items()
    }


def _sections(found: Mapping[str, Any]) -> Iterator[str]:
    yield f"A: {printable(found['a'])}\nB: {printable(found['b'])}"
    if found["same"]:
        yield "No differences in job, options, features, classes, counts or statistics."
        return
    if found["job"]:
        yield printable(f"Job: {found['job']['a']} in A, {found['job']['b']} in B")
    yield from _section("Options:", ["option", "A", "B"], _rows(found["options"]))
    titles = ["feature", "splits", "field", "A", "B"]
    yield from _section("Features:", titles, _feature_rows(found["features"]))

    classes = found["classes"]
    only_a, only_b = (sum(c[other] is None for c in classes.values()) for other in "ba")
    heading = (
        f"Classes: {only_a:,} only in A, {only_b:,} only in B, "
        f"{len(classes) - only_a - only_b:,} with another label:"
    )
    # One new class moves all that follow it, and must not be lost among them.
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
        # Channels that have changed places leave the whole feature's statistics as they were.
        yield from ((name, *row) for row in overall or _rows(changes))


def _section(heading: str, titles: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    rows = list(rows)
    if not rows:
        return
    lines = [heading, table(titles, ([_cell(v) for v in row] for row in rows[:_ROWS_SHOWN]))]
    if len(rows) > _ROWS_SHOWN:
        lines.append(f"  and {len(rows) - _ROWS_SHOWN:,} more, which --json lists")
    yield "\n".join(lines)


def _cell(value: Any) -> str:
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
