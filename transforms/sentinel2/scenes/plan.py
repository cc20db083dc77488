"""Plans a run on scenes: finds their locations, declares the features, and lists the windows."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from schemas import limits, sentinel2, splits
from schemas.dataset import Schema
from schemas.errors import REBUILD_CAUTION, JobError, UsageError, counted, first_few
from schemas.warnings import DataWarning, Findings
from shardmill import storage
from shardmill.format.features import Feature
from shardmill.format.split_patterns import is_training
from transforms.decode.decoder import Plan
from transforms.io.sources import Source
from transforms.sentinel2 import polygons, reflectances
from transforms.sentinel2.classes import unlisted_warning
from transforms.sentinel2.options import Bands, SceneOptions
from transforms.sentinel2.rasters import Grid
from transforms.sentinel2.scenes import cutting, dates, labelling
from transforms.sentinel2.scenes.cutting import Tiling, Window
from transforms.sentinel2.scenes.folders import ALL_BANDS, Scene, find_scenes
from transforms.sentinel2.scenes.headers import (
    Header,
    HeaderCache,
    NoBandsError,
    read_header,
    shift_warnings,
)
from transforms.sentinel2.scenes.locations import (
    Location,
    find_locations,
    overlaps,
)
from transforms.sentinel2.scenes.observations import SceneFiles
from transforms.staging.values import from_plain, to_plain

# The manifest keeps the grid of each location and the dates of its scenes, by the location's name.
_KnownLocations = dict[str, tuple[Grid, list[str]]]


def plan_scenes(
    job: SceneOptions,
    bands: Bands,
    files: Sequence[Source],
    earlier: Schema | None,
    reference_classes: Mapping[int, str],
) -> Plan | None:
    """Returns a plan with one source for each window, or None if the files hold no scenes.

    With `--append`, only the locations that the data set does not have yet get windows.

    Args:
        job: The job's options.
        bands: The bands to read.
        files: The input files.
        earlier: The schema of the data set that is already in the output folder, if there is one.
        reference_classes: The classes of the data set whose statistics the run takes, by their ids.
    """
    rasters = labelling.label_rasters(job)
    not_scenes = {job.label_polygons, job.aoi, *(raster.path for raster in rasters)}
    found = find_scenes([file for file in files if file.path not in not_scenes])
    if not found:
        return None
    paths = [scene.path for scene in found]
    given = reflectances.with_whole_names(reflectances.parse_offsets(job.offset), paths)
    settings = [dataclasses.asdict(bands), [*given.items()], job.label_field, job.label_layer]
    cache = HeaderCache(earlier.details.get("headers", {}) if earlier else {}, settings)
    if not job.append:  # The input of an append need not contain the scenes that `--offset` names.
        reflectances.check_named_scenes_exist(given, paths)
    scenes = _with_headers(found, bands, given, cache)
    labels = labelling.Labelling(job, rasters, cache, reference_classes)
    aoi = labelling.polygon_files(job.aoi, "--aoi")
    if aoi:
        cache.get(aoi, bool | None, functools.partial(polygons.check, aoi[0].path))
    unplaced = [scene.path for scene, header in scenes if not header.grid.crs]
    if unplaced and (labels.has_labels or aoi):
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
            f"--assign: no location is named {first_few(unknown)}. The locations are: "
            f"{first_few(names, limit=12)}"
        )
    new = [location for location in locations if not _is_already_written(location, known)]
    is_alone = len(all_locations) == 1
    features = _features(job, bands, new, labels.has_labels, continued)
    known |= {
        location.name: (location.grid, [str(scene.date) for scene, _ in location.scenes])
        for location in new
    }
    # Splits take whole locations, unless there is only one, which `--holdout` divides into blocks.
    is_by_location = bool(job.assign) or not is_alone
    location_splits = _splits_by_location(job, all_locations, is_by_location, continued)
    schema = Schema.of(
        features,
        **labels.classes,
        details={
            "locations": to_plain(known, _KnownLocations),
            "location_splits": location_splits,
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
        raise UsageError(
            "--holdout-block divides a single location, but with several locations or with "
            "--assign, whole locations are held out. Leave the option out."
        )
    sizes = [math.prod(_tiling(job, location).shape) for location in new]
    most = max(sizes, default=0)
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
    used |= {path for scene in found for path in scene.documents}
    return Plan(
        sources,
        schema,
        side_files,
        [source for source in files if source.path not in used],
        list(_notices(job, bands, locations, new)),
        sum(sizes),
        warnings=[
            *_warnings(new, labels),
            *_leak_warnings(all_locations, location_splits),
        ],
        parts=parts,
    )


def _with_headers(
    scenes: Sequence[Scene], bands: Bands, given: Mapping[str, int], cache: HeaderCache
) -> list[tuple[Scene, Header]]:
    """Returns each scene with its header, and leaves out rasters that do not name their bands."""

    def read(scene: Scene) -> Header | None:
        try:
            return read_header(scene, bands, given)
        except NoBandsError:
            return None

    def cached(scene: Scene) -> Header | None:
        return cache.get(scene.sources, Header | None, functools.partial(read, scene))

    with storage.InheritingThreadPool(8) as pool:
        found = [(s, header) for s, header in zip(scenes, pool.map(cached, scenes)) if header]
    # If no raster is a scene, reading the first raster again raises the error that explains why.
    return found or [(scenes[0], read_header(scenes[0], bands, given))]


def _files_read(scenes: Sequence[tuple[Scene, Header]]) -> list[Source]:
    """Returns the rasters and the metadata files on which the scenes' records depend."""
    files = {}
    for scene, header in scenes:
        for band, source in scene.files.items():
            if band == ALL_BANDS or band in header.bands:
                files[source.path] = dataclasses.replace(source, known_by="time")
        files |= {source.path: source for source in scene.metadata}
    return list(files.values())


def _known_locations(schema: Schema | None) -> _KnownLocations:
    """Returns the locations of the data set with this schema, or none if there is no schema."""
    details = schema.details if schema else {}
    if "grid" not in details:
        return from_plain(details.get("locations", {}), _KnownLocations)
    old = details["grid"]  # A data set of format 1 has exactly one location.
    crs = f"EPSG:{old['srid']}" if old["srid"] else old["crs"]
    grid = Grid(old["terms"], old["width"], old["height"], crs, old["srid"])
    return {"scenes": (grid, [scene["date"] for scene in details["scenes"]])}


def _is_already_written(location: Location, known: _KnownLocations) -> bool:
    """Returns whether the data set has this location. If so, a new scene there is an error."""
    if not location.is_known:
        return False
    written = list(known[location.name][1])
    for scene, _ in location.scenes:
        if str(scene.date) not in written:
            raise JobError(
                f"{scene.path} is new, and would change the records of the location "
                f"{location.name} that are already written. Rebuild the data set with --overwrite. "
                + REBUILD_CAUTION
            )
        written.remove(str(scene.date))
    return True


def _features(
    job: SceneOptions,
    bands: Bands,
    new: Sequence[Location],
    has_labels: bool,
    earlier: Schema | None,
) -> list[Feature]:
    """Returns the features of the tiles, with a time axis that fits the longest new location.

    An append passes the data set's schema as `earlier`, and keeps the length of its time axis.
    """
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
                "whose records do not name their location. Rebuild it with --overwrite. "
                + REBUILD_CAUTION
            )
        return features
    return [*features, Feature("location", "string")]


def _tiling(job: SceneOptions, location: Location) -> Tiling:
    """Returns where the tiles of a location lie. Without padding, all bands must cover a tile."""
    side, height, width = job.tile_size, location.grid.height, location.grid.width
    if not job.pad_edges:
        height, width = map(min, zip(*(header.covered for _, header in location.scenes)))
        if min(height, width) < side:
            raise UsageError(
                f"--tile-size {side} is more than the scenes' {width} x {height} px in "
                f"{location.name}. Lower it, or pass --pad-edges."
            )
    return Tiling(side, job.tile_stride or side, height, width, job.pad_edges)


def _window_sources(
    job: SceneOptions,
    location: Location,
    labels: labelling.Labelling,
    tile_bytes: int,
    is_alone: bool,
    is_divided: bool,
) -> Iterator[Source]:
    """Yields a source for each window of a location, with the `Window` in the source's details.

    A source's span says which bytes of the location's decoded tiles its window accounts for.

    Args:
        job: The job's options.
        location: The location to divide into windows.
        labels: The labels of the run.
        tile_bytes: The size of a tile with all its dates and bands.
        is_alone: Whether this is the only location in the data set.
        is_divided: Whether `--holdout` divides this location into blocks.
    """
    tiling = _tiling(job, location)
    block = job.holdout_block or max(4, max(tiling.whole_tiles) // 16)
    shares = splits.parse_holdout(job.holdout) if is_divided else {}
    observations = location.observations
    whole = Window(
        location.name,
        location.grid,
        tiling,
        [],
        [str(parts[0][0].date) for parts in observations],
        [[SceneFiles.of(*part) for part in parts] for parts in observations],
        labels.maps_for(location.grid),
        block,
        cutting.block_splits(tiling, block, shares) if shares else None,
        "train" if is_alone else location.split or "train",
    )
    plain = to_plain(whole, Window)
    all_bands = (band for _, header in location.scenes for band in header.bands.values())
    # A coarse band has fewer pixels to decode, so its blocks weigh less.
    blocks = [(*band.block, band.factor**-2) for band in all_bands]
    name, path = "scenes" if is_alone else location.name, location.scenes[0][0].path
    rasters = [file.path for scene, _ in location.scenes for file in scene.files.values()]
    start, size = 0, math.prod(tiling.shape) * tile_bytes
    for tiles in cutting.choose_windows(tiling, tile_bytes, blocks):
        span = [start, start + tiles[2] * tiles[3] * tile_bytes]
        start = span[1]
        details = {"window": plain | {"tiles": tiles}, "cut_from": rasters}
        yield Source(name, path, size, span=span, details=details)


def _notices(
    job: SceneOptions, bands: Bands, locations: Sequence[Location], new: Sequence[Location]
) -> Iterator[str]:
    """Yields remarks on the locations, the dates, unused edges, a missing B10 and joined scenes."""
    if len(locations) > 1:
        names = [location.name for location in locations]
        yield f"{counted(len(locations), 'location')}: {first_few(names)}"
    if old := [location.name for location in locations if location.is_known]:
        yield f"the data set already has {counted(len(old), 'location')}: {first_few(old)}"
    yield from dates.notices(
        (scene.name, scene.date, scene.date_source) for own in new for scene, _ in own.scenes
    )

    names_by_edge: dict[tuple[int, int], list[str]] = {}
    for location in new:
        tiling = _tiling(job, location)
        height, width = map(tiling.span, tiling.shape)
        right, bottom = location.grid.width - width, location.grid.height - height
        if right > 0 or bottom > 0:
            names_by_edge.setdefault((right, bottom), []).append(location.name)
    for (right, bottom), names in list(names_by_edge.items())[:3]:
        where = f" of {first_few(names)}" if len(locations) > 1 else ""
        yield (
            f"edge pixels that fill no tile are left out: {right} columns on the right "
            f"and {bottom} rows at the bottom{where}"
        )

    lacking, joined = [], []
    for location in new:
        for scene, header in location.scenes:
            if sentinel2.OPTIONAL_BAND not in header.bands:
                lacking.append(scene.name)
        for parts in location.observations:
            if len(parts) > 1:
                joined.append(" + ".join(scene.name for scene, _ in parts))
    if lacking and sentinel2.OPTIONAL_BAND in bands.spectral:
        yield f"B10 is no-data where a scene lacks it, as Level-2A does: {first_few(lacking)}"
    if joined:
        yield f"the parts of an acquisition are joined into one observation: {first_few(joined)}"


def _warnings(locations: Sequence[Location], labels: labelling.Labelling) -> Iterator[DataWarning]:
    """Yields warnings about STAC files, shifted bands, levels, acquisitions and the labels."""
    findings = Findings()
    for warning in {w for own in locations for scene, _ in own.scenes for w in scene.warnings}:
        findings.add(warning)
    yield from findings.warnings()
    scenes = [pair for own in locations for pair in own.scenes]
    yield from shift_warnings([scene.path for scene, header in scenes if header.has_shifted_band])
    mixed, repeated = [], list[str]()
    for location in locations:
        firsts = [parts[0][0] for parts in location.observations]
        for level in dict.fromkeys(scene.level for scene in firsts):
            times = [(s.name, s.date, s.time) for s in firsts if s.level == level]
            repeated += map(" and ".join, dates.repeated(times))
        levels = {scene.level: scene.name for scene, _ in location.scenes}
        if "1C" in levels and "2A" in levels:
            mixed.append(f"{location.name} ({levels['1C']} and {levels['2A']})")
    if mixed:
        message = (
            f"Level-1C and Level-2A are in one series: {first_few(mixed)}. Their reflectances "
            "differ by the atmosphere. Keep to one level."
        )
        yield DataWarning("mixed_levels", message, len(mixed))
    if repeated:
        message = (
            f"{first_few(repeated)}: these scenes are at most minutes apart, but count as separate "
            "observations. They may be one acquisition that was processed twice. If so, keep only "
            "one of them in the input."
        )
        yield DataWarning("repeated_acquisition", message, len(repeated))
    if labels.unlisted:
        yield unlisted_warning(labels.unlisted)
    if labels.text_warning:
        yield DataWarning("text_encoding", labels.text_warning, 1)


def _splits_by_location(
    job: SceneOptions, locations: Sequence[Location], is_by_location: bool, earlier: Schema | None
) -> dict[str, list[str]]:
    """Returns the splits that have tiles of each location, by the location's name.

    The manifest keeps the result, because an append cannot tell it from its own input.
    """
    if not is_by_location:
        found = {locations[0].name: ["train", *sorted(splits.parse_holdout(job.holdout))]}
    else:
        assigned = splits.parse_assignments(job.assign)
        found = {
            own.name: [splits.of_group(own.split or "train", own.name, assigned, job.holdout)]
            for own in locations
        }
    return found | (earlier.details.get("location_splits", {}) if earlier else {})


def _leak_warnings(
    locations: Sequence[Location], location_splits: Mapping[str, Sequence[str]]
) -> Iterator[DataWarning]:
    """Yields a warning if a location for training overlaps a location for evaluation."""
    uses = {name: set(map(is_training, own)) for name, own in location_splits.items()}
    pairs = [
        f"{a.name} and {b.name} ({share:.0%})"
        for a, b, share in overlaps(locations)
        if not (a.is_known and b.is_known) and len(uses[a.name] | uses[b.name]) > 1
    ]
    if pairs:
        message = (
            f"{first_few(pairs)}: locations that overlap are in a training and in an evaluation "
            "split. Put them into the same split with --assign."
        )
        yield DataWarning("leak", message, len(pairs))
