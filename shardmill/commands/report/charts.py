"""Makes the report's tables, charts and images as HTML.

Charts are inline SVG and images are inline PNG, so that the page needs no other file.
"""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np
from PIL import Image

from shardmill.commands.display import printable

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")

ALARM = "#d62728"  # This red marks warnings and values over a limit.

# The size of a chart and the edges of its plot area, in SVG units. The y axis points down.
WIDTH, _HEIGHT = 340, 150
_PLOT_LEFT, _PLOT_TOP, _PLOT_BOTTOM = 52, 8, 130

# A heat map blends between these RGB colours, from its lowest value to its highest.
_HEAT_COLOURS = np.array(
    [[20, 11, 52], [101, 21, 110], [188, 55, 84], [243, 120, 25], [252, 245, 160]]
)


def as_html(value: object) -> str:
    """Returns any value as text that is safe inside HTML."""
    return escape(printable(value))


def colour(index: int) -> str:
    """Returns a colour of the palette, which repeats after its last colour."""
    return PALETTE[index % len(PALETTE)]


def legend(colours: Mapping[str, str]) -> str:
    """Returns a legend, from the colour of each name."""
    keys = (
        f'<span><i style="background:{c}"></i>{as_html(name)}</span>' for name, c in colours.items()
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def figure(content: str, caption: str) -> str:
    """Returns the HTML `content` above a caption, which is plain text."""
    return f"<figure>{content}<figcaption>{as_html(caption)}</figcaption></figure>"


def table(titles: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """Returns a table. The titles are plain text, but the cells must already be HTML."""
    head = "".join(f"<th>{as_html(title)}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def line_chart(
    x: np.ndarray,
    lines: Sequence[tuple[str, np.ndarray]],
    bands: Sequence[tuple[str, np.ndarray, np.ndarray]] = (),
    y_format: str = ".3g",
) -> str:
    """Returns a chart of lines and shaded bands. A point whose value is NaN is left out.

    Args:
        x: The ascending x values, of shape [points].
        lines: Each line's colour, and its y values of shape [points].
        bands: Each band's colour, its lower y values and its upper y values.
        y_format: The format of the labels on the y axis, such as `.0%`.
    """
    curves = np.concatenate([*(y for _, y in lines), *(y for _, *ends in bands for y in ends)])
    low, high = (np.nanmin(curves), np.nanmax(curves)) if np.isfinite(curves).any() else (0, 1)
    across = _PLOT_LEFT + (x - x[0]) / ((x[-1] - x[0]) or 1) * (WIDTH - _PLOT_LEFT - 6)

    def points(y: np.ndarray) -> list[str]:
        up = _PLOT_BOTTOM - (y - low) / ((high - low) or 1) * (_PLOT_BOTTOM - _PLOT_TOP)
        return [f"{a:.1f},{b:.1f}" for a, b in zip(across, up, strict=True) if np.isfinite(b)]

    parts = [
        f'<polygon fill="{c}" opacity=".22" points="{" ".join(points(a) + points(b)[::-1])}"/>'
        for c, a, b in bands
    ]
    parts += [f'<polyline stroke="{c}" points="{" ".join(points(y))}"/>' for c, y in lines]
    y_ends = (format(low, y_format), format(high, y_format))
    return _with_axes(parts, (f"{x[0]:.4g}", f"{x[-1]:.4g}"), y_ends)


def _with_axes(marks: Sequence[str], x_ends: tuple[str, str], y_ends: tuple[str, str]) -> str:
    """Returns an SVG image of the elements `marks`, with two axes labelled at their ends."""
    parts = [*marks, f'<path class="axis" d="M{_PLOT_LEFT} 4V{_PLOT_BOTTOM}H{WIDTH - 4}"/>']
    labels = (
        (_PLOT_LEFT - 4, 12, "end", y_ends[1]),
        (_PLOT_LEFT - 4, _PLOT_BOTTOM, "end", y_ends[0]),
        (_PLOT_LEFT, _HEIGHT - 5, "start", x_ends[0]),
        (WIDTH - 4, _HEIGHT - 5, "end", x_ends[1]),
    )
    parts += [f'<text x="{a}" y="{b}" text-anchor="{side}">{s}</text>' for a, b, side, s in labels]
    return f'<svg role="img" viewBox="0 0 {WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'


def heat_map(values: np.ndarray, description: str) -> str:
    """Returns an image of a [rows, columns] matrix, dark for low values and bright for high.

    Of a large matrix, only as many rows and columns are drawn as a screen can show.
    """
    values = values[:: math.ceil(len(values) / 260), :: math.ceil(values.shape[1] / 340)]
    level = contrast_stretched(values) * (len(_HEAT_COLOURS) - 1)
    channels = [
        np.interp(level, np.arange(len(_HEAT_COLOURS)), _HEAT_COLOURS[:, i]) for i in range(3)
    ]
    return image(np.stack(channels, axis=-1), description, "wide")


def contrast_stretched(values: np.ndarray) -> np.ndarray:
    """Returns the values mapped onto 0 to 1, between their 1st and 99th percentiles.

    Values beyond those percentiles are clipped, so that outliers do not flatten the picture.
    """
    low, high = np.percentile(values, [1, 99])
    return np.asarray(np.clip((values - low) / ((high - low) or 1), 0, 1))


def image(pixels: np.ndarray, description: str, style: str) -> str:
    """Returns an `<img>` element that holds its own PNG data.

    Args:
        pixels: RGB values from 0 to 255, of shape [rows, columns, 3].
        description: The text for readers who cannot see the image.
        style: The CSS class, `wide` or `square`.
    """
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img class="{style}" alt="{as_html(description)}" src="{source}">'


# The charts below have one column for each run. Their argument `runs` maps each run's number to
# whether the run has warnings, and their arrays have one value for each run.


def run_bars(
    runs: Mapping[int, bool],
    layers: Sequence[tuple[str, np.ndarray]],
    high: float,
    y_format: str,
    limit: float | None = None,
) -> str:
    """Returns a chart with one stacked bar for each run.

    Args:
        runs: Whether each run has warnings, by the run's number.
        layers: Each layer's colour and heights, from the bottom layer up.
        high: The top of the y axis, which starts at 0.
        y_format: The format of the labels on the y axis.
        limit: The height of a dashed line, if the chart has one.
    """
    middles, step = _run_columns(len(runs))
    parts, base = [], np.zeros(len(runs))
    for colour, values in layers:
        ends = zip(
            middles, _y_positions(base, 0, high), _y_positions(base + values, 0, high), strict=True
        )
        path = "".join(f"M{x:.1f} {a:.1f}V{b:.1f}" for x, a, b in ends if b < a)
        parts.append(f'<path stroke="{colour}" stroke-width="{step * 0.7:.1f}" d="{path}"/>')
        base = base + values
    if limit is not None:
        [y] = _y_positions(np.array([limit]), 0, high)
        parts.append(
            f'<path class="axis" stroke-dasharray="4" d="M{_PLOT_LEFT} {y:.1f}H{WIDTH - 4}"/>'
        )
    return _with_run_axes(runs, parts, format(0, y_format), format(high, y_format))


def run_spreads(runs: Mapping[int, bool], mean: np.ndarray, std: np.ndarray) -> str:
    """Returns a chart of each run's mean, with a line of one standard deviation each way.

    A run with NaN is left out. A run whose values are all equal would get the faintest mark
    although it matters most, so it gets a red cross.
    """
    middles, step = _run_columns(len(runs))
    low, high = np.nanmin(mean - std), np.nanmax(mean + std)
    heights = (_y_positions(values, low, high) for values in (mean, mean - std, mean + std))
    parts, blue = [], colour(0)
    for x, spread, y, below, above in zip(middles, std, *heights, strict=True):
        if spread == 0:
            cross = f"M{x - 5:.1f} {y - 5:.1f}l10 10m0 -10l-10 10"
            parts.append(f'<path stroke="{ALARM}" stroke-width="2.5" d="{cross}"/>')
        elif spread > 0:
            parts.append(f'<path stroke="{blue}" d="M{x:.1f} {below:.1f}V{above:.1f}"/>')
            radius = min(3.5, step / 2)
            parts.append(f'<circle fill="{blue}" cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}"/>')
    return _with_run_axes(runs, parts, f"{low:.3g}", f"{high:.3g}")


def _run_columns(count: int) -> tuple[np.ndarray, float]:
    """Returns the x position of each column's middle, and the width of a column."""
    step = (WIDTH - _PLOT_LEFT - 6) / count
    return _PLOT_LEFT + step * (np.arange(count) + 0.5), step


def _y_positions(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Returns the SVG y positions of values, on an axis from `low` to `high`."""
    return np.asarray(
        _PLOT_BOTTOM - (values - low) / ((high - low) or 1) * (_PLOT_BOTTOM - _PLOT_TOP)
    )


def _with_run_axes(runs: Mapping[int, bool], marks: Iterable[str], low: str, high: str) -> str:
    """Returns the finished chart, with a red background behind each run that has warnings."""
    middles, step = _run_columns(len(runs))
    path = "".join(
        f"M{x:.1f} 2V{_PLOT_BOTTOM}" for x, warns in zip(middles, runs.values()) if warns
    )
    ground = f'<path stroke="{ALARM}" opacity=".16" stroke-width="{step:.1f}" d="{path}"/>'
    return _with_axes([ground, *marks], (f"run {min(runs)}", f"run {max(runs)}"), (low, high))
