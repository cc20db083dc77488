"""The report's warnings, and its runs over time."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from shardmill.commands import runs
from shardmill.commands.display import number_text
from shardmill.commands.info import class_name
from shardmill.commands.report import charts, run_charts
from shardmill.commands.report.charts import table, text
from shardmill.commands.runs import Run
from shardmill.format.manifest import Manifest

_CHARTED, _LISTED, _LABELS, _FEATURES_LISTED = 90, 12, 7, 4
_DRIFT_LIMIT, _DRIFT_TOP = 1.0, 4.0


def warnings(manifest: Manifest) -> Iterator[str]:
    found = runs.warnings_of(manifest)
    if found:
        title = "1 warning" if len(found) == 1 else f"{len(found):,} warnings"
        items = (f"<li><code>{text(w['code'])}</code> {text(w['message'])}</li>" for w in found)
        yield f'<section class="warnings"><h2>{title}</h2>'
        yield f'<ul class="scroll">{"".join(items)}</ul></section>'
    elif manifest.current["warnings"] is not None:
        yield "<p>No warnings.</p>"
    else:
        yield "<p>Not checked for warnings: the data set is in format 1.</p>"


def over_time(manifest: Manifest) -> Iterator[str]:
    numbered = list(enumerate(manifest.runs, start=1))
    step = "the job's preprocessing_fn and " if runs.has_own_step(manifest) else ""
    yield f"<h2>Runs</h2><p>Each run's own records, before {step}normalization."
    if len(numbered) > 1:
        yield "A run with warnings has a red ground."
        if len(numbered) > _CHARTED:
            yield f"The charts have the first run and the latest {_CHARTED - 1}."
        yield '</p><div class="row">'
        yield from _charts(manifest, dict(numbered[:1] + numbered[1:][1 - _CHARTED :]))
        yield "</div><p>"
    if len(numbered) > _LISTED:
        yield f"The latest {_LISTED} of {len(numbered):,} runs:"
    yield "</p>"
    names = list(manifest["statistics"])[:_FEATURES_LISTED]
    rows = (
        (
            str(number),
            runs.time_text(run),
            f"{runs.num_records(run):,}",
            *(_mean_text(run, name) for name in names),
            runs.drift_text(run),
            runs.warning_codes(run),
        )
        for number, run in numbered[-_LISTED:]
    )
    titles = ["run", "time", "records", *names, "drift", "warnings"]
    yield f'<div class="runs">{table(titles, (map(text, row) for row in rows))}</div>'


def _mean_text(run: Run, name: str) -> str:
    own = run["statistics"].get(name)
    return f"{own['mean']:.4g} ± {own['std']:.4g}" if own else "-"


def _charts(manifest: Manifest, shown: Mapping[int, Run]) -> Iterator[str]:
    axis = {number: bool(run["warnings"]) for number, run in shown.items()}
    own, blue = list(shown.values()), charts.colour(0)
    records = np.array([runs.num_records(run) for run in own], float)
    chart = run_charts.bars(axis, [(blue, records)], max(records.max(), 1), ",.0f")
    yield charts.figure(chart, "records")
    yield from _label_shares(manifest, axis, own)

    drift = np.array([max(run["drift"].values(), default=0) for run in own], float)
    above = drift > _DRIFT_LIMIT
    # A dead feature scores in the hundreds, which would flatten every other bar and the limit.
    cut = drift.clip(max=_DRIFT_TOP)
    layers = [(blue, cut * ~above), (run_charts.ALARM, cut * above)]
    chart = run_charts.bars(axis, layers, _DRIFT_TOP, "g", _DRIFT_LIMIT)
    yield charts.figure(chart, f"drift, cut at {number_text(_DRIFT_TOP)}; dashes mark the limit")

    for name in dict.fromkeys(name for run in own for name in run["statistics"]):
        mean, std = (
            np.array([run["statistics"].get(name, {}).get(key) for run in own], float)
            for key in ("mean", "std")
        )
        caption = f"{name}: mean ± std"
        if (std == 0).any():
            caption += "; a cross is a run with one value"
        yield charts.figure(run_charts.spreads(axis, mean, std), caption)


def _label_shares(manifest: Manifest, axis: Mapping[int, bool], own: list[Run]) -> Iterator[str]:
    # Ranked by shares and not by counts, so that a label that fills one small run has a colour.
    shares: list[dict[str, float]] = []
    ranks: Counter[str] = Counter()
    for run in own:
        total = sum(run["label_counts"].values())
        shares.append({label: count / total for label, count in run["label_counts"].items()})
        for label, share in shares[-1].items():
            ranks[label] = max(ranks[label], round(share * 1e6))
    if not ranks:
        return
    labels = sorted((label for label, _ in ranks.most_common(_LABELS)), key=int)
    layers = {
        f"{label} {class_name(manifest, label)}": np.array([s.get(label, 0) for s in shares])
        for label in labels
    }
    if len(ranks) > _LABELS:
        layers["others"] = np.array([sum(s.values()) for s in shares]) - sum(layers.values())
    colours = {name: charts.colour(index) for index, name in enumerate(layers)}
    chart = run_charts.bars(axis, [(colours[name], y) for name, y in layers.items()], 1, ".0%")
    yield charts.figure(chart + charts.legend(colours), "label shares")
