"""Tables, charts as inline SVG, and images as PNG data, so that a page needs no other file."""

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

WIDTH, _HEIGHT, LEFT, FLOOR = 340, 150, 52, 130
_HEAT = np.array([[20, 11, 52], [101, 21, 110], [188, 55, 84], [243, 120, 25], [252, 245, 160]])


def text(value: object) -> str:
    """Anything, as HTML text."""
    return escape(printable(value))


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def legend(colours: Mapping[str, str]) -> str:
    keys = (
        f'<span><i style="background:{c}"></i>{text(name)}</span>' for name, c in colours.items()
    )
    return f'<p class="legend">{"".join(keys)}</p>'


def figure(content: str, caption: str) -> str:
    return f"<figure>{content}<figcaption>{text(caption)}</figcaption></figure>"


def table(titles: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{text(title)}</th>" for title in titles)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def plot(
    x: np.ndarray,
    lines: Sequence[tuple[str, np.ndarray]],
    bands: Sequence[tuple[str, np.ndarray, np.ndarray]] = (),
    y_format: str = ".3g",
) -> str:
    """Lines, and bands between two curves, each with its colour. NaN leaves a point out."""
    curves = np.concatenate([*(y for _, y in lines), *(y for _, *ends in bands for y in ends)])
    low, high = (np.nanmin(curves), np.nanmax(curves)) if np.isfinite(curves).any() else (0, 1)
    across = LEFT + (x - x[0]) / ((x[-1] - x[0]) or 1) * (WIDTH - LEFT - 6)

    def points(y: np.ndarray) -> list[str]:
        up = FLOOR - (y - low) / ((high - low) or 1) * (FLOOR - 8)
        return [f"{a:.1f},{b:.1f}" for a, b in zip(across, up, strict=True) if np.isfinite(b)]

    parts = [
        f'<polygon fill="{c}" opacity=".22" points="{" ".join(points(a) + points(b)[::-1])}"/>'
        for c, a, b in bands
    ]
    parts += [f'<polyline stroke="{c}" points="{" ".join(points(y))}"/>' for c, y in lines]
    y_ends = (format(low, y_format), format(high, y_format))
    return framed(parts, (f"{x[0]:.4g}", f"{x[-1]:.4g}"), y_ends)


def framed(marks: Sequence[str], x_ends: tuple[str, str], y_ends: tuple[str, str]) -> str:
    """SVG elements between two axes, which are labelled at their ends."""
    parts = [*marks, f'<path class="axis" d="M{LEFT} 4V{FLOOR}H{WIDTH - 4}"/>']
    labels = (
        (LEFT - 4, 12, "end", y_ends[1]),
        (LEFT - 4, FLOOR, "end", y_ends[0]),
        (LEFT, _HEIGHT - 5, "start", x_ends[0]),
        (WIDTH - 4, _HEIGHT - 5, "end", x_ends[1]),
    )
    parts += [f'<text x="{a}" y="{b}" text-anchor="{side}">{s}</text>' for a, b, side, s in labels]
    return f'<svg role="img" viewBox="0 0 {WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'


def heat_map(values: np.ndarray, description: str) -> str:
    """A matrix, thinned to what a screen can show, from dark for low to bright for high."""
    values = values[:: math.ceil(len(values) / 260), :: math.ceil(values.shape[1] / 340)]
    level = stretched(values) * (len(_HEAT) - 1)
    channels = [np.interp(level, np.arange(len(_HEAT)), _HEAT[:, i]) for i in range(3)]
    return image(np.stack(channels, axis=-1), description, "wide")


def stretched(values: np.ndarray) -> np.ndarray:
    """From 0 to 1 between the 1st and 99th percentile, so that outliers do not flatten the rest."""
    low, high = np.percentile(values, [1, 99])
    return np.asarray(np.clip((values - low) / ((high - low) or 1), 0, 1))


def image(pixels: np.ndarray, description: str, style: str) -> str:
    """[rows, columns, 3] from 0 to 255."""
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img class="{style}" alt="{text(description)}" src="{source}">'
