"""Planning for scenes."""

import dataclasses
from collections.abc import Sequence

from schemas import limits, sentinel2, splits
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, some
from schemas.sentinel2 import TileShape
from transforms.decode.plan import Plan
from transforms.io import listing
from transforms.io.sources import Source
from transforms.sentinel2 import rasters
from transforms.sentinel2.classes import class_file, declared_classes
from transforms.sentinel2.options import Options
from transforms.sentinel2.scenes import folders
from transforms.sentinel2.scenes import grid as grids


def plan_scenes(job: Options, scenes: Sequence[folders.Scene], files: Sequence[Source]) -> Plan:
    side_files = [_windowed(band) for scene in scenes for band in scene.bands.values()]
    side_files += [source for scene in scenes for source in scene.metadata]
    offsets, notices = folders.scene_offsets(scenes, folders.parse_offsets(job.offset))
    grid, height, width = grids.shared_grid(scenes)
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
        "splits": grids.block_splits(rows, columns, side, splits.parse_holdout(job.holdout)),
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
        **declared_classes(class_file(job, side_files)),
        details=details,
        true_colour=sentinel2.TRUE_COLOUR,
    )
    sources, start = [], 0
    for block in grids.blocks(rows, columns, shape.num_bytes, grid.striped):
        span = [start, start + block[2] * block[3] * shape.num_bytes]
        start = span[1]
        total = rows * columns * shape.num_bytes
        sources.append(Source("scenes", min(job.input), total, span=span, details={"block": block}))
    used = {source.path for source in side_files}
    unused = [source for source in files if source.path not in used]
    return Plan(sources, schema, side_files, unused, notices, rows * columns)


def _windowed(raster: Source) -> Source:
    return dataclasses.replace(raster, known_by="time")
