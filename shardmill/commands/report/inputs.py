"""The report's histograms of the input, as the job counted it."""

import re
from collections import Counter
from collections.abc import Iterator

from shardmill.commands.report import charts
from shardmill.commands.report.charts import table, text
from shardmill.format.manifest import Manifest


def histograms(manifest: Manifest) -> Iterator[str]:
    pooled: dict[str, Counter[str]] = {}
    counted = [run["histograms"] for run in manifest.runs if run.get("histograms")]
    for own in counted:
        for title, counts in own.items():
            pooled.setdefault(title, Counter()).update(counts)
    if not pooled:
        return
    yield "<h2>Input</h2>"
    if len(counted) < len(manifest.runs):
        yield f"<p>Of {len(counted):,} of the {len(manifest.runs):,} runs.</p>"
    yield '<div class="row">'
    for title, counts in pooled.items():
        largest = max(counts.values(), default=0) or 1
        # Runs have different bins, so the job's order holds only within one.
        names = sorted(counts, key=_numbers) if counted[1:] else list(counts)
        rows = ((text(name), _bar(counts[name], largest)) for name in names)
        yield table([title, "input records"], rows)
    yield "</div>"


def _numbers(name: str) -> list[float]:
    """The last comes first: `up to 1`, `1 to 2`, `over 2`."""
    numbers = [float(number) for number in re.findall(r"\d+(?:\.\d+)?", name)]
    return [*reversed(numbers), float("inf")]


def _bar(count: int, largest: int) -> str:
    style = f"width:{14 * count / largest:.2f}em;background:{charts.colour(0)}"
    return f'<i style="{style}"></i>{count:,}'
