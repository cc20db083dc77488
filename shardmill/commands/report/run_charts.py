"""Charts with a column for each run. `runs` maps a run's number to whether it has warnings."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from shardmill.commands.report import charts
from shardmill.commands.report.charts import FLOOR, LEFT, WIDTH

ALARM = "#d62728"
_TOP = 8


def bars(
    runs: Mapping[int, bool],
    layers: Sequence[tuple[str, np.ndarray]],
    high: float,
    y_format: str,
    limit: float | None = None,
) -> str:
    """The layers, each with its colour, are stacked from 0."""
    middles, step = _columns(len(runs))
    parts, base = [], np.zeros(len(runs))
    for colour, values in layers:
        ends = zip(middles, _y(base, 0, high), _y(base + values, 0, high), strict=True)
        path = "".join(f"M{x:.1f} {a:.1f}V{b:.1f}" for x, a, b in ends if b < a)
        parts.append(f'<path stroke="{colour}" stroke-width="{step * 0.7:.1f}" d="{path}"/>')
        base = base + values
    if limit is not None:
        [y] = _y(np.array([limit]), 0, high)
        parts.append(f'<path class="axis" stroke-dasharray="4" d="M{LEFT} {y:.1f}H{WIDTH - 4}"/>')
    return _framed(runs, parts, format(0, y_format), format(high, y_format))


def spreads(runs: Mapping[int, bool], mean: np.ndarray, std: np.ndarray) -> str:
    """NaN leaves a run out. One without spread would be the faintest mark, so it gets a cross."""
    middles, step = _columns(len(runs))
    low, high = np.nanmin(mean - std), np.nanmax(mean + std)
    heights = (_y(values, low, high) for values in (mean, mean - std, mean + std))
    parts, blue = [], charts.colour(0)
    for x, spread, y, below, above in zip(middles, std, *heights, strict=True):
        if spread == 0:
            cross = f"M{x - 5:.1f} {y - 5:.1f}l10 10m0 -10l-10 10"
            parts.append(f'<path stroke="{ALARM}" stroke-width="2.5" d="{cross}"/>')
        elif spread > 0:
            parts.append(f'<path stroke="{blue}" d="M{x:.1f} {below:.1f}V{above:.1f}"/>')
            radius = min(3.5, step / 2)
            parts.append(f'<circle fill="{blue}" cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}"/>')
    return _framed(runs, parts, f"{low:.3g}", f"{high:.3g}")


def _columns(count: int) -> tuple[np.ndarray, float]:
    step = (WIDTH - LEFT - 6) / count
    return LEFT + step * (np.arange(count) + 0.5), step


def _y(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.asarray(FLOOR - (values - low) / ((high - low) or 1) * (FLOOR - _TOP))


def _framed(runs: Mapping[int, bool], marks: Iterable[str], low: str, high: str) -> str:
    middles, step = _columns(len(runs))
    path = "".join(f"M{x:.1f} 2V{FLOOR}" for x, warns in zip(middles, runs.values()) if warns)
    ground = f'<path stroke="{ALARM}" opacity=".16" stroke-width="{step:.1f}" d="{path}"/>'
    return charts.framed([ground, *marks], (f"run {min(runs)}", f"run {max(runs)}"), (low, high))
