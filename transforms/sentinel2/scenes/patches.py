"""Plans and decodes `--patches`, where each small image becomes one record with one label.

A patch is either a multi-band file or a folder with a file for each band. With `--label-raster`, a
record also has a mask.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schemas import limits, sentinel2
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from transforms.decode.decoder import Plan
from transforms.io import listing, source_splits
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2 import reflectances
from transforms.sentinel2.classes import class_file, declared_classes
from transforms.sentinel2.options import Bands, SceneOptions
from transforms.sentinel2.rasters import RasterError
from transforms.sentinel2.scenes import dates, labelling, masks, observations
from transforms.sentinel2.scenes.folders import ALL_BANDS, Scene, find_scenes
from transforms.sentinel2.scenes.headers import HeaderCache, read_header

# The schema's details have `--offset` under this key if it gives the whole name of a patch.
OFFSETS = "offsets"
# The ledger keeps the paths of the patches that have a shifted band under this key. It keeps only
# the first `_MAX_SHIFTED` of them, so that it does not grow with the input.
SHIFTED = "patches with a shifted band"
_MAX_SHIFTED = 100
_SAMPLE_SIZE = 9  # Planning opens this many patches to find the size that most patches have.


def plan_patches(
    job: SceneOptions,
    bands: Bands,
    files: Sequence[Source],
    earlier: Schema | None,
    is_split_by_patch: bool = False,
) -> Plan | None:
    """Returns a plan with one source for each patch, or None if the files hold no patches.

    Args:
        job: The job's options.
        bands: The bands to read.
        files: The input files. Only a few of them are opened.
        earlier: The schema of the data set that is already in the output folder, if there is one.
        is_split_by_patch: Whether each patch is held out on its own, so that an overlap leaks.
    """
    rasters = labelling.label_rasters(job)
    raster_paths = {raster.path for raster in rasters}
    files = [file for file in files if file.path not in raster_paths]
    scenes = find_scenes(files, needs_date=False)
    if not scenes:
        return None
    given = reflectances.parse_offsets(job.offset)
    cache = HeaderCache(
        earlier.details.get("headers", {}) if earlier else {}, dataclasses.asdict(bands)
    )
    if earlier and job.append and "size" in earlier.details:
        height, width = earlier.details["size"]
        offsets = earlier.details.get(OFFSETS, given)
    else:
        paths = [scene.path for scene in scenes]
        reflectances.check_named_scenes_exist(given, paths)
        offsets = reflectances.with_whole_names(given, paths)
        sample = scenes[:: max(1, len(scenes) // _SAMPLE_SIZE)][:_SAMPLE_SIZE]
        own = [source for scene in sample for source in scene.sources]
        height, width = cache.get(own, tuple[int, int], lambda: _commonest_size(sample, bands))
    if height % bands.side_multiple or width % bands.side_multiple:
        raise UsageError(
            f"patches of {width} x {height} px do not hold a whole number of "
            f"{10 * bands.side_multiple} m pixels. Pass --resample 10."
        )
    images = bands.shapes(height, width)
    if 2 * sum(np.prod(shape) for shape in images.values()) > limits.RECORD:
        raise UsageError(
            limits.over(f"--patches: a patch of {width:,} x {height:,} px", limits.RECORD)
        )
    side_files = list(rasters)
    classes = declared_classes(class_file(job, side_files), job.encoding)
    details: dict[str, Any] = {"size": [height, width], "headers": cache.entries}
    if offsets != given:
        details[OFFSETS] = offsets
    if rasters:  # `--classes` then lists the ids in the masks, and not the patches' own classes.
        details[masks.CLASSES], classes = classes, {}
    schema = Schema.of(
        [
            *sentinel2.features(images, job.base_year, None, True, bands.images),
            Feature("label", "int64", label=True),
            Feature("id", "string"),
            *([masks.feature(height, width)] if rasters else []),
        ],
        **classes,
        labels_are_names=True,
        details=details,
        true_colour=sentinel2.TRUE_COLOUR,
    )
    used = {source.path for scene in scenes for source in scene.sources}
    unused = [source for source in files if source.path not in used]
    sources = [_as_source(scene) for scene in scenes]
    if rasters:
        masks.attach(sources, [masks.finest_file(scene.files) for scene in scenes], rasters)
    notices = list(dates.notices((scene.name, scene.date, scene.date_source) for scene in scenes))
    warnings = list(_leak_warnings(scenes)) if is_split_by_patch else []
    return Plan(
        listing.in_order(sources),
        schema,
        side_files,
        unused,
        notices,
        len(sources),
        warnings=warnings,
    )


def read_patch(
    source: Source, bands: Bands, given: Mapping[str, int], schema: Schema, ledger: Ledger
) -> dict[str, Any] | None:
    """Returns a patch's record without its own label, or None if it is all no-data or cloud.

    The images are uint16 `[y, x, bands]`. `given` holds the parsed values of `--offset`.

    Raises:
        BadRecord: The patch cannot be read, or does not have the size that the schema gives.
    """
    [scene] = find_scenes(source.parts or [source], needs_date=False)
    height, width = schema.details["size"]
    try:
        header = read_header(scene, bands, given, needs_georeference=False)
        if header.covered != (height, width):
            found = f"{header.covered[1]} x {header.covered[0]} px"
            raise BadRecord(
                "wrong shape", f"the patch has {found}, but most patches have {width} x {height}"
            )
        # All patches are counted under one name, or the ledger would grow with every patch.
        parts = [dataclasses.replace(observations.SceneFiles.of(scene, header), name="the patches")]
        planes = dict(observations.read_planes(parts, bands, (0, 0, height, width), ledger))
    except (RasterError, JobError) as error:
        raise BadRecord("unreadable patch", str(error)) from None
    reflectances.note_offset("", header.offset, ledger)
    if header.has_shifted_band and len(ledger.seen.get(SHIFTED, ())) < _MAX_SHIFTED:
        ledger.observe(SHIFTED, scene.path)
    images = {
        name: np.stack([planes[b] for b in own], -1)[None] for name, own in bands.images.items()
    }
    if bands.needs_scl:
        observations.mask_clouds(images, planes[sentinel2.SCL][None], bands, ledger)
    if not any(image.any() for image in images.values()):
        return None
    date = scene.date
    # A patch without a date stores the base year, so that the reader gives 0 for its year.
    base_year = -int(np.ravel(schema.features("train")["year"].offset)[0])
    record = {name: image[0] for name, image in images.items()}
    if masks.CLASSES in schema.details:
        grid = header.grid.window(0, 0, height, width)
        record[masks.MASK] = masks.read_mask(
            source, masks.finest_file(scene.files), grid, schema, ledger
        )
    return record | {
        "doy": date.timetuple().tm_yday if date else 0,
        "year": date.year if date else base_year,
        "offset": observations.final_offset(parts, list(images.values())),
        "geotransform": header.grid.terms,
        "srid": header.grid.srid,
        "id": source.name,
    }


def split_and_class(source: Source, schema: Schema) -> tuple[str, str | None]:
    """Returns a patch's split and class name, from its folders unless an option gave its label.

    The class is None if the mask is the patch's only label.
    """
    if (label := schema.label("train")) and label.name == masks.MASK:
        return source_splits.folder_split(source, schema), None
    if source.given and "label" in source.given:
        return source_splits.folder_split(source, schema), source.given["label"]
    return source_splits.split_and_class(source, schema, "patch")


def _leak_warnings(scenes: Sequence[Scene]) -> Iterator[DataWarning]:
    """Yields a warning if one of a few patches overlaps the patch that comes next by name."""
    for index in range(0, len(scenes) - 1, max(1, len(scenes) // _SAMPLE_SIZE))[:_SAMPLE_SIZE]:
        first, second = scenes[index : index + 2]
        if masks.overlap(masks.finest_file(first.files), masks.finest_file(second.files)):
            message = (
                f"some patches overlap, such as {first.name} and {second.name}, so the same ground "
                "may be in training and in evaluation. Give the patches of each area a group with "
                "--name-pattern or --metadata, or choose the splits with --split-list."
            )
            yield DataWarning("leak", message, 1)
            return


def _commonest_size(scenes: Sequence[Scene], bands: Bands) -> tuple[int, int]:
    """Returns the commonest height and width among the patches that can be read, in 10 m pixels."""
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    faults: list[Exception] = []
    for scene in scenes:
        try:
            sizes[read_header(scene, bands, {"": 0}, needs_georeference=False).covered] += 1
        except (RasterError, JobError) as error:
            faults.append(error)
    if not sizes:
        raise faults[0]
    return sizes.most_common(1)[0][0]


def _as_source(scene: Scene) -> Source:
    """Returns a patch as one source: its only file, or a source that has its files as parts."""
    first = scene.sources[0]
    if len(scene.sources) == 1 and ALL_BANDS in scene.files:
        return first
    path = first.path if ALL_BANDS in scene.files else scene.path
    # The new source is `below` levels above the first file, so its name and folders are the first
    # file's without those levels.
    below = first.path.count("/") - path.count("/")
    folders = [*first.lineage, first.file_name][: -1 - below]
    inner = first.name.split("/")[: -1 - below]
    *above, root = folders[: len(folders) - len(inner)] or path.split("/")[-2:-1]
    return Source(
        "/".join([*inner, path.rpartition("/")[2]]),
        path,
        sum(source.size for source in scene.sources),
        max(source.modified for source in scene.sources),
        root,
        above=above,
        known_by="content",
        parts=scene.sources,
        root_is_one_of_several=first.root_is_one_of_several,
    )
