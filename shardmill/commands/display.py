"""Formats numbers, names and tables as text for a terminal."""

from collections.abc import Iterable, Mapping, Sequence

from shardmill.format.manifest import Manifest


def printable(text: object) -> str:
    """Returns `text` with its control characters escaped.

    Names come from other people's files, and a terminal would obey an escape sequence in a name.
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def size_text(num_bytes: float) -> str:
    """Returns a size in the largest unit that fits, such as `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:.{0 if unit == 'B' else 1}f} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:,.1f} TiB"


def number_text(value: float | None) -> str:
    """Returns a number with six significant digits, or `none` for None."""
    return "none" if value is None else f"{value:.6g}"


def shape_text(shape: Sequence[int | None], axes: Sequence[str] = ()) -> str:
    """Returns a shape such as `[time=?, channel=3]`, where `?` is a length that varies."""
    sizes = ["?" if size is None else str(size) for size in shape]
    if axes:
        sizes = [f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True)]
    return f"[{', '.join(sizes)}]"


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns the rows as indented, aligned columns under their titles.

    A title that starts with `>` aligns its column to the right. The `>` is not printed.
    """
    cells = [[title.lstrip(">") for title in titles]]
    cells += [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [
            cell.rjust(width) if title.startswith(">") else cell.ljust(width)
            for cell, title, width in zip(row, titles, widths, strict=True)
        ]
        lines.append(("  " + "  ".join(padded)).rstrip())
    return "\n".join(lines)


def sharing_text(manifest: Manifest) -> str:
    """Returns a note on the real size of a data set whose splits share shards.

    The sizes of such splits add up to more than is on disk. Without shared shards, the note is
    empty.
    """
    shards = manifest.shards
    if len(shards) == sum(len(split.shards) for split in manifest.splits.values()):
        return ""
    records, size = sum(s.num_records for s in shards), sum(s.num_bytes for s in shards)
    return (
        f"the splits share shards, and each record is stored once: {records:,} in all, "
        f"in {size_text(size)}"
    )


def splits_table(sizes: Mapping[str, Mapping[str, int]]) -> str:
    """Returns a table of the splits, from the result of `Manifest.split_sizes`."""
    rows = (
        (name, f"{s['num_records']:,}", s["num_shards"], size_text(s["num_bytes"]))
        for name, s in sizes.items()
    )
    return table(["split", ">records", ">shards", ">size"], rows)
