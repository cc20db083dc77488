"""Planning for scenes: their locations, the features, and the windows to cut."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from schemas import limits, sentinel2, splits
from schemas.dataset import Schema
from schemas.errors import REBUILD_CAUTION, JobError, UsageError, counted, first_few
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from shardmill.format.split_patterns import is_training
from transforms.decode.decoder import Plan
from transforms.io.sources import Source
from transforms.sentinel2 import polygons, reflectances
from transforms.sentinel2.options import Bands, SceneOptions
from transforms.sentinel2.rasters import Grid
from transforms.sentinel2.scenes import cutting, labelling
from transforms.sentinel2.scenes.cutting import Window
from transforms.sentinel2.scenes.folders import ALL_BANDS, Scene, find_scenes
from transforms.sentinel2.scenes.headers import Header, HeaderCache, NoBandsError, read_header
from transforms.sentinel2.scenes.locations import (
    Location,
    find_locations,
    overlaps,
    tile_rows_and_columns,
)
from transforms.sentinel2.scenes.observations import SceneFiles
from transforms.staging.values import from_plain, to_plain

_KnownLocations = dict[
    str, tuple[Grid, list[str]]
]  # a location's grid and its scenes' dates, by name


def plan_scenes(
    job: SceneOptions, bands: Bands, files: Sequence[Source], earlier: Schema | None
) -> Plan | None:
    """None if there are no scenes. `earlier` is the schema of the data set that is there."""
    rasters = labelling.label_rasters(job)
    not_scenes = {job.label_polygons, job.aoi, *(raster.path for raster in rasters)}
    found = find_scenes([file for file in files if file.path not in not_scenes])
    if not found:
        return None
    settings = [dataclasses.asdict(bands), job.offset, job.label_field]
    cache = HeaderCache(earlier.details.get("headers", {}) if earlier else {}, settings)
    given = reflectances.parse_offsets(job.offset)
    if not job.append:  # a later night need not have the scenes that the option names
        reflectances.check_named_scenes_exist(given, [scene.path for scene in found])
    scenes = _with_headers(found, bands, given, cache)
    labels = labelling.Labelling(job, rasters, cache)
    aoi = labelling.polygon_files(job.aoi, "--aoi")
    if aoi:
        cache.get(aoi, bool | None, functools.partial(polygons.check, aoi[0].path))
    if (labels.has_labels or aoi) and (unplaced := [s.path for s, h in scenes if not h.grid.crs]):
        raise JobError(
            f"{unplaced[0]} needs a reference system to be matched with labels or --aoi."
        )

    continued = earlier if job.append else None
    known = _known_locations(continued)
    grids = {name: grid for name, (grid, _) in known.items()}
    used_rasters = continued.details.get("label_rasters", labels.raster_names) if continued else []
    labels.check_no_new_raster(grids, set(used_rasters))
    all_locations = find_locations(scenes, grids)
    locations = [location for location in all_locations if location.scenes]
    names = [location.name for location in all_locations]
    assigned = splits.parse_assignments(job.assign)
    if not job.append and (unknown := sorted(assigned.keys() - {*names})):
        raise UsageError(
            f"--assign: no location is named {first_few(unknown)}, only {first_few(names, limit=12)}"
        )
    new = [location for location in locations if not _is_already_written(location, known)]
    is_alone = len(all_locations) == 1
    features = _features(job, bands, new, labels.has_labels, continued)
    known |= {
        location.name: (location.grid, [str(scene.date) for scene, _ in location.scenes])
        for location in new
    }
    is_by_location = bool(job.assign) or not is_alone
    schema = Schema.of(
        features,
        **labels.classes,
        details={
            "locations": to_plain(known, _KnownLocations),
            "label_rasters": sorted({*used_rasters, *labels.raster_names}),
            "headers": dict(sorted(cache.entries.items())),
        },
        true_colour=sentinel2.TRUE_COLOUR,
        group_feature="location" if is_by_location else None,
    )
    tile_bytes = sum(2 * feature.fixed_size for feature in schema.analyzed.values())
    if tile_bytes > limits.RECORD:
        raise UsageError(limits.over("--tile-size: a tile with all its dates", limits.RECORD))
    if job.holdout_block and is_by_location:
        raise UsageError("--holdout-block divides one location, and here whole ones are held out.")
    sizes = [tile_rows_and_columns(location, job.tile_size) for location in new]
    most = max((rows * columns for rows, columns in sizes), default=0)
    if outside := [tile for tile in job.tile_ids if new and not 0 <= tile < most]:
        raise UsageError(f"--tile-ids: {first_few(outside)} is not from 0 to {most - 1}")
    sources = [
        source
        for location in new
        for source in _window_sources(
            job, location, labels, tile_bytes, is_alone, not is_by_location
        )
    ]
    parts = [*rasters, *_files_read(scenes)]
    side_files = [*labels.side_files, *aoi]
    used = {source.path for source in (*parts, *side_files)}
    return Plan(
        sources,
        schema,
        side_files,
        [source for source in files if source.path not in used],
        list(_notices(job, bands, locations, new)),
        sum(rows * columns for rows, columns in sizes),
        warnings=[*_warnings(new, labels.unlisted), *_leak_warnings(job, all_locations)],
        parts=parts,
    )


def _with_headers(
    scenes: Sequence[Scene], bands: Bands, given: Mapping[str, int], cache: HeaderCache
) -> list[tuple[Scene, Header]]:
    """Without the rasters that turn out to be no scenes."""

    def read(scene: Scene) -> Header | None:
        try:
            return read_header(scene, bands, given)
        except NoBandsError:
            return None

    def cached(scene: Scene) -> Header | None:
        return cache.get(scene.sources, Header | None, functools.partial(read, scene))

    with ThreadPoolExecutor(8) as pool:
        found = [(s, header) for s, header in zip(scenes, pool.map(cached, scenes)) if header]
    return found or [(scenes[0], read_header(scenes[0], bands, given))]  # which says why not


def _files_read(scenes: Sequence[tuple[Scene, Header]]) -> list[Source]:
    files = {}
    for scene, header in scenes:
        for band, source in scene.files.items():
            if band == ALL_BANDS or band in header.bands:
                files[source.path] = dataclasses.replace(source, known_by="time")
        files |= {source.path: source for source in scene.metadata}
    return list(files.values())


def _known_locations(schema: Schema | None) -> _KnownLocations:
    details = schema.details if schema else {}
    if "grid" not in details:
        return from_plain(details.get("locations", {}), _KnownLocations)
    old = details["grid"]  # format 1 has one location
    crs = f"EPSG:{old['srid']}" if old["srid"] else old["crs"]
    grid = Grid(old["terms"], old["width"], old["height"], crs, old["srid"])
    return {"scenes": (grid, [scene["date"] for scene in details["scenes"]])}


def _is_already_written(location: Location, known: _KnownLocations) -> bool:
    if not location.is_known:
        return False
    dates = list(known[location.name][1])
    for scene, _ in location.scenes:
        if str(scene.date) not in dates:
            raise JobError(
                f"{scene.path} is new, and bears on the records of the location {location.name} "
                "that are already written. Rebuild the data set with --overwrite. "
                + REBUILD_CAUTION
            )
        dates.remove(str(scene.date))
    return True


def _features(
    job: SceneOptions,
    bands: Bands,
    new: Sequence[Location],
    has_labels: bool,
    earlier: Schema | None,
) -> list[Feature]:
    longest = max(new, key=lambda location: len(location.observations), default=None)
    length = len(longest.observations) if longest else 0
    if earlier:
        room = next(iter(earlier.analyzed.values())).fixed_shape[0]
        if longest and length > room:
            raise JobError(
                f"the location {longest.name} has {length} observations, and the data set's "
                f"records have room for {room}. Rebuild it with --overwrite. " + REBUILD_CAUTION
            )
        length = room
    side = job.tile_size
    images = {name: (length, *shape) for name, shape in bands.shapes(side, side).items()}
    labels = {"y": side, "x": side} if has_labels else None
    features = sentinel2.features(images, job.base_year, labels, True, bands.images)
    if earlier and "location" not in earlier.features("train"):
        if new:
            raise JobError(
                f"{new[0].scenes[0][0].path} is a new location, and the data set is of format 1, "
                "whose records name none. Rebuild it with --overwrite. " + REBUILD_CAUTION
            )
        return features
    return [*features, Feature("location", "string")]


def _window_sources(
    job: SceneOptions,
    location: Location,
    labels: labelling.Labelling,
    tile_bytes: int,
    is_alone: bool,
    is_divided: bool,
) -> Iterator[Source]:
    rows, columns = tile_rows_and_columns(location, job.tile_size)
    block = job.holdout_block or max(4, max(rows, columns) // 16)
    shares = splits.parse_holdout(job.holdout) if is_divided else {}
    observations = location.observations
    whole = Window(
        location.name,
        location.grid,
        columns,
        [],
        [str(parts[0][0].date) for parts in observations],
        [[SceneFiles.of(*part) for part in parts] for parts in observations],
        labels.maps_for(location.grid),
        block,
        cutting.block_splits(rows, columns, block, shares) if shares else None,
        "train" if is_alone else location.split or "train",
    )
    plain = to_plain(whole, Window)
    own = (band for _, header in location.scenes for band in header.bands.values())
    blocks = [(*band.block, band.factor**-2) for band in own]
    name, path = "scenes" if is_alone else location.name, location.scenes[0][0].path
    start = 0
    for tiles in cutting.choose_windows(rows, columns, job.tile_size, tile_bytes, blocks):
        span = [start, start + tiles[2] * tiles[3] * tile_bytes]
        start = span[1]
        details = {"window": plain | {"tiles": tiles}}
        yield Source(name, path, rows * columns * tile_bytes, span=span, details=details)


# The notices and warnings that follow from the scenes' plan.


def _notices(
    job: SceneOptions, bands: Bands, locations: Sequence[Location], new: Sequence[Location]
) -> Iterator[str]:
    if len(locations) > 1:
        yield f"{counted(len(locations), 'location')}: {first_few(location.name for location in locations)}"
    if old := [location.name for location in locations if location.is_known]:
        yield f"{counted(len(old), 'location')} went in before: {first_few(old)}"
    edges: dict[tuple[int, int], list[str]] = {}
    for location in new:
        rows, columns = tile_rows_and_columns(location, job.tile_size)
        edge = (
            location.grid.width - columns * job.tile_size,
            location.grid.height - rows * job.tile_size,
        )
        edges.setdefault(edge, []).append(location.name)
    for (right, bottom), names in [item for item in edges.items() if any(item[0])][:3]:
        where = f" of {first_few(names)}" if len(locations) > 1 else ""
        yield (
            f"edge pixels that fill no tile are left out: {right} columns on the right "
            f"and {bottom} rows at the bottom{where}"
        )
    optional = sentinel2.OPTIONAL_BAND
    lacking = [
        scene.name
        for location in new
        for scene, header in location.scenes
        if optional not in header.bands
    ]
    if lacking and optional in bands.spectral:
        yield f"B10 is no-data where a scene lacks it, as Level-2A does: {first_few(lacking)}"
    if joined := [
        " + ".join(s.name for s, _ in o) for location in new for o in location.observations if o[1:]
    ]:
        yield f"parts of one acquisition, joined into one observation: {first_few(joined)}"


def _warnings(locations: Sequence[Location], unlisted: Sequence[str]) -> Iterator[DataWarning]:
    mixed = []
    for location in locations:
        levels = {scene.level: scene.name for scene, _ in location.scenes}
        if "1C" in levels and "2A" in levels:
            mixed.append(f"{location.name} ({levels['1C']} and {levels['2A']})")
    if mixed:
        message = (
            f"Level-1C and Level-2A are in one series: {first_few(mixed)}. Their reflectances differ by "
            "the atmosphere. Keep to one level."
        )
        yield DataWarning("mixed_levels", message, len(mixed))
    if unlisted:
        message = f"the list of classes lacks {first_few(unlisted)}, which became -1. Add them to --classes."
        yield DataWarning("unlisted_labels", message, len(unlisted))


def _leak_warnings(job: SceneOptions, locations: Sequence[Location]) -> Iterator[DataWarning]:
    assigned = splits.parse_assignments(job.assign)

    def is_for_training(location: Location) -> bool:
        return is_training(
            splits.of_group(location.split or "train", location.name, assigned, job.holdout)
        )

    pairs = [
        f"{a.name} and {b.name} ({share:.0%})"
        for a, b, share in overlaps(locations)
        if not (a.is_known and b.is_known) and is_for_training(a) != is_for_training(b)
    ]
    if pairs:
        message = (
            f"{first_few(pairs)}: locations that overlap are in a training and in an evaluation split. "
            "Put them into one with --assign."
        )
        yield DataWarning("leak", message, len(pairs))
