"""Planning for `shardmill sentinel2`: one function for MTLCC folders, and one for scenes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from schemas import limits, sentinel2, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError, some
from schemas.sentinel2 import TileShape
from transforms.decode.plan import Plan
from transforms.io import listing
from transforms.io.sources import Source
from transforms.sentinel2 import mtlcc_tables, rasters, scene_folders, scene_grid
from transforms.sentinel2.mtlcc_folder import MtlccFolder


class Options(Protocol):
    """Those of `shardmill sentinel2` that planning goes by."""

    @property
    def input(self) -> Sequence[str]: ...
    @property
    def output(self) -> str: ...
    @property
    def section(self) -> Sequence[str]: ...
    @property
    def fold(self) -> int: ...
    @property
    def tile_ids(self) -> Sequence[int]: ...
    @property
    def labels_per_date(self) -> bool: ...
    @property
    def base_year(self) -> int: ...
    @property
    def classes(self) -> str | None: ...
    @property
    def tile_size(self) -> int: ...
    @property
    def label_raster(self) -> str | None: ...
    @property
    def holdout(self) -> Sequence[str]: ...
    @property
    def holdout_block(self) -> int | None: ...
    @property
    def offset(self) -> Sequence[str]: ...


def plan_tiles(job: Options, files: Sequence[Source]) -> Plan:
    if len(job.input) > 1:
        raise UsageError("an MTLCC folder must be the only --input")
    folder = MtlccFolder(job.input[0], files, job.output)
    has_ini = folder.has("dataset.ini") or bool(job.section)
    sections: dict[str, tuple[str, Any]] = (
        folder.sections(job.section) if has_ini else {"": (".", None)}
    )
    lists = folder.tile_lists(job.fold, job.tile_ids)
    own_classes = not job.classes and (has_ini or folder.has("classes.txt"))
    class_file = (
        folder.side_file("classes.txt") if own_classes else _class_file(job, folder.side_files)
    )
    has_places = folder.has("geotransforms.csv")
    places = (
        mtlcc_tables.read_geotransforms(folder.side_file("geotransforms.csv")) if has_places else {}
    )

    sources = []
    for name, (datadir, shape) in sections.items():
        present = folder.tiles_in(datadir)
        parent = name if len(sections) > 1 else ""
        for split, tile, source in folder.listed_tiles(parent, present, lists):
            if not source.details and not has_places:
                folder.side_file("geotransforms.csv")  # raises, and names what there is
            nobs = shape.observations if shape else None
            details = {"split": split, "id": tile, "nobs": nobs, "place": places.get(tile)}
            sources.append(
                dataclasses.replace(source, details={**(source.details or {}), **details})
            )
    if not sources:
        raise JobError("\n".join([f"{folder.root}: no listed tile is present.", *folder.notices]))
    try:
        shapes = [shape or rasters.shape_of_raster_tiles(sources) for _, shape in sections.values()]
    except (BadRecord, ValueError) as error:
        raise JobError(f"{sources[0]}: {error}") from None
    shape = max(shapes, key=lambda shape: shape.observations)
    features = sentinel2.features(shape, job.base_year, "date" if job.labels_per_date else "tile")
    schema = Schema.of(
        features, **_classes(class_file), details={"shape": dataclasses.asdict(shape)}
    )
    return Plan(sources, schema, folder.side_files, folder.strays, folder.notices, len(sources))


def plan_scenes(
    job: Options, scenes: Sequence[scene_folders.Scene], files: Sequence[Source]
) -> Plan:
    side_files = [_windowed(band) for scene in scenes for band in scene.bands.values()]
    side_files += [source for scene in scenes for source in scene.metadata]
    offsets, notices = scene_folders.scene_offsets(scenes, scene_folders.parse_offsets(job.offset))
    grid, height, width = scene_grid.shared_grid(scenes)
    shape = TileShape(len(scenes), job.tile_size, [len(b) for b in sentinel2.BANDS.values()])
    rows, columns = height // job.tile_size, width // job.tile_size
    if not rows * columns:
        raise UsageError(
            f"--tile-size {job.tile_size} is more than the scenes' {width} x {height} px"
        )
    if shape.num_bytes > limits.RECORD:
        raise UsageError(limits.over("--tile-size: a tile with all its dates", limits.RECORD))
    if outside := [tile for tile in job.tile_ids if not 0 <= tile < rows * columns]:
        raise UsageError(f"--tile-ids: {some(outside)} is not from 0 to {rows * columns - 1}")
    right, bottom = grid.width - columns * job.tile_size, grid.height - rows * job.tile_size
    if right or bottom:
        notices.append(
            f"edge pixels that fill no tile are left out: {right} columns on the right "
            f"and {bottom} rows at the bottom"
        )
    if lacking := [scene.name for scene in scenes if sentinel2.OPTIONAL_BAND not in scene.bands]:
        notices.append(f"B10 is no-data where a scene lacks it, as Level-2A does: {some(lacking)}")
    if job.label_raster:
        side_files.append(_windowed(listing.single_file(job.label_raster, "--label-raster")))
        with rasters.open_raster(job.label_raster) as raster:
            if not raster.crs or not grid.crs:
                raise JobError(f"{job.label_raster} and the scenes each need a reference system.")
    elif job.classes:
        raise UsageError("--classes names the ids in a --label-raster, and none is given")

    side = job.holdout_block or max(4, max(rows, columns) // 16)
    details = {
        "grid": dataclasses.asdict(grid),
        "tile_size": job.tile_size,
        "columns": columns,
        "tile_ids": job.tile_ids,
        "label_raster": job.label_raster,
        "holdout_block": side,
        "splits": scene_grid.block_splits(rows, columns, side, splits.parse_holdout(job.holdout)),
        "scenes": [
            {
                "date": str(s.date),
                "offset": offset,
                "bands": {b: f.path for b, f in s.bands.items()},
            }
            for s, offset in zip(scenes, offsets, strict=True)
        ],
    }
    features = sentinel2.features(
        shape, job.base_year, job.label_raster and "tile", sentinel2.BANDS
    )
    schema = Schema.of(
        features,
        **_classes(_class_file(job, side_files)),
        details=details,
        true_colour=sentinel2.TRUE_COLOUR,
    )
    sources, start = [], 0
    for block in scene_grid.blocks(rows, columns, shape.num_bytes, grid.striped):
        span = [start, start + block[2] * block[3] * shape.num_bytes]
        start = span[1]
        total = rows * columns * shape.num_bytes
        sources.append(Source("scenes", min(job.input), total, span=span, details={"block": block}))
    used = {source.path for source in side_files}
    unused = [source for source in files if source.path not in used]
    return Plan(sources, schema, side_files, unused, notices, rows * columns)


def _windowed(raster: Source) -> Source:
    return dataclasses.replace(raster, known_by="time")


def _class_file(job: Options, side_files: list[Source]) -> Source | None:
    if job.classes:
        side_files.append(listing.single_file(job.classes, "--classes"))
    return side_files[-1] if job.classes else None


def _classes(source: Source | None) -> dict[str, Any]:
    classes = mtlcc_tables.read_classes(source) if source else {}
    return {"classes": list(classes.values()), "class_ids": list(classes)} if classes else {}
