"""Numbers, names and tables as text for a terminal."""

from collections.abc import Iterable, Mapping, Sequence

from shardmill.format.manifest import Manifest


def printable(text: object) -> str:
    """Escapes what a terminal would obey, since names come from other people's files."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def size_text(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:.{0 if unit == 'B' else 1}f} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:,.1f} TiB"


def number_text(value: float | None) -> str:
    return "none" if value is None else f"{value:.6g}"


def shape_text(shape: Sequence[int | None], axes: Sequence[str] = ()) -> str:
    sizes = ["?" if size is None else str(size) for size in shape]
    if axes:
        sizes = [f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True)]
    return f"[{', '.join(sizes)}]"


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns. A title that starts with `>` aligns its column to the right."""
    cells = [
        [title.lstrip(">") for title in titles],
        *([printable(c) for c in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if title.startswith(">") else "<" for title in titles]
    lines = (
        "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, aligns, widths, strict=True))
        for row in cells
    )
    return "\n".join(f"  {line}".rstrip() for line in lines)


def sharing_text(manifest: Manifest) -> str:
    """What is on disk, where the splits' sizes add up to more. Otherwise it is empty."""
    shards = manifest.shards
    if len(shards) == sum(len(split.shards) for split in manifest.splits.values()):
        return ""
    records, size = sum(s.num_records for s in shards), sum(s.num_bytes for s in shards)
    return (
        f"the splits share shards, and each record is stored once: {records:,} in all, "
        f"in {size_text(size)}"
    )


def splits_table(sizes: Mapping[str, Mapping[str, int]]) -> str:
    """`sizes` is as `Manifest.split_sizes` gives it."""
    rows = (
        (name, f"{s['num_records']:,}", s["num_shards"], size_text(s["num_bytes"]))
        for name, s in sizes.items()
    )
    return table(["split", ">records", ">shards", ">size"], rows)
