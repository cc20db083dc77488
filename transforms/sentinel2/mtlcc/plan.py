"""Planning for `shardmill sentinel2` on an MTLCC folder."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from schemas import sentinel2
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError
from transforms.decode.decoder import Plan
from transforms.io.sources import Source
from transforms.sentinel2 import offsets, tables
from transforms.sentinel2.classes import class_file, declared_classes
from transforms.sentinel2.mtlcc import folds, raster_tiles
from transforms.sentinel2.mtlcc.folder import MtlccFolder
from transforms.sentinel2.options import Options


def plan_tiles(job: Options, files: Sequence[Source], earlier: Schema | None) -> Plan:
    if len(job.input) > 1:
        raise UsageError("an MTLCC folder must be the only --input")
    folder = MtlccFolder(job.input[0], files, job.output)
    has_ini = folder.has("dataset.ini") or bool(job.section)
    sections: dict[str, tuple[str, Any]] = (
        folder.sections(job.section) if has_ini else {"": (".", None)}
    )
    if isinstance(job.fold, int):
        lists = folder.tile_lists(job.fold, job.tile_ids)
    else:
        lists = folder.lists_of_all_folds(job.tile_ids)
    own_list = not job.classes and (has_ini or folder.has("classes.txt"))
    listed = folder.side_file("classes.txt") if own_list else class_file(job, folder.side_files)
    has_places = folder.has("geotransforms.csv")
    places = tables.read_geotransforms(folder.side_file("geotransforms.csv")) if has_places else {}

    sources = []
    parts: dict[str, list[str]] = {}
    for name, (datadir, shape) in sections.items():
        present = folder.tiles_in(datadir)
        parent = name if len(sections) > 1 else ""
        part_of, own_parts = folds.shared_parts(parent, lists or {})
        parts |= own_parts
        listed_tiles = folder.listed_tiles(parent, present, lists)
        stored = {tile: part_of.get(tile, split) for split, tile, _ in listed_tiles}
        for tile, split in stored.items():
            source = present[tile]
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
        shapes = [
            shape or raster_tiles.shape_of_raster_tiles(sources) for _, shape in sections.values()
        ]
    except (BadRecord, ValueError) as error:
        raise JobError(f"{sources[0]}: {error}") from None
    shape = max(shapes, key=lambda shape: shape.observations)
    labels = {"time": shape.observations} if job.labels_per_date else {}
    labels |= {"y": shape.size, "x": shape.size}
    dates = {date for source in sources for date in (source.details or {}).get("dates", ())}
    if job.offset and not dates:
        raise UsageError("--offset is for rasters, and these tiles are TFRecords.")
    if dates and not job.append:
        offsets.check_given(offsets.parse_offsets(job.offset), sorted(dates))
    # An append keeps the data set's own features, and tiles of format 1 have no offset.
    has_offset = "offset" in earlier.transform_inputs if earlier and job.append else bool(dates)
    features = sentinel2.features(shape.images(), job.base_year, labels, has_offset)
    schema = Schema.of(
        features,
        **declared_classes(listed),
        details={"shape": dataclasses.asdict(shape)},
        parts=parts,
    )
    return Plan(sources, schema, folder.side_files, folder.strays, folder.notices, len(sources))
