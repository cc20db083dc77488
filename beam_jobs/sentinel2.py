"""Defines the job `shardmill sentinel2`, which converts Sentinel-2 imagery.

The job declares the options and recognizes the layout of the input. The package
`transforms.sentinel2` plans and decodes each layout.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from beam_jobs.job import Job, Plan
from beam_jobs.placing import Placing
from schemas import name_patterns, sentinel2
from schemas.dataset import Schema
from schemas.errors import REBUILD_CAUTION, BadRecord, JobError, UsageError, first_few
from schemas.file_tables import FileTables
from schemas.options import added_option, flag, option, parse_share
from schemas.sentinel2 import TileShape
from schemas.warnings import DataWarning
from shardmill.format.file_kinds import advice_for
from shardmill.format.records import framed
from transforms.decode import sampling
from transforms.decode.decoder import Batch
from transforms.decode.placement import CLASS_FOLDERS
from transforms.io import listing
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.sentinel2 import classes, rasters, reflectances
from transforms.sentinel2.mtlcc import tiles
from transforms.sentinel2.mtlcc.plan import fold_or_all, has_tile_rasters, plan_tiles
from transforms.sentinel2.options import Bands
from transforms.sentinel2.scenes import labelling, masks, patches
from transforms.sentinel2.scenes.cutting import TileCutter, Window
from transforms.sentinel2.scenes.folders import advice_on_copies, is_raster
from transforms.sentinel2.scenes.headers import shift_warnings
from transforms.sentinel2.scenes.plan import plan_scenes
from transforms.staging.values import from_plain

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd

_NO_RAW_INPUT = "a data set of {} takes no serialized tile. Give it arrays by feature."
_SCENE_AND_PATCH_OPTIONS = (
    "bands",
    "band_order",
    "resample",
    "mask_scl",
    "max_cloud",
    "holdout",
    "assign",
    "label_raster",
    "min_labelled",
)
_MAP_OPTIONS = ("label_polygons", "label_field", "label_layer", "aoi")
# An option that is listed here is refused for any layout of the input that does not list it.
_OPTIONS_BY_LAYOUT = {
    "an MTLCC folder": ("section", "fold", "labels_per_date", "tile_ids"),
    "a folder of scenes": (
        *_SCENE_AND_PATCH_OPTIONS,
        *_MAP_OPTIONS,
        "tile_size",
        "tile_stride",
        "pad_edges",
        "holdout_block",
        "tile_ids",
    ),
    "--patches": (
        *_SCENE_AND_PATCH_OPTIONS,
        "name_pattern",
        "metadata",
        "split_list",
        "no_labels",
        "folds",
        "stratify",
    ),
}


class Sentinel2(Placing, Job):
    """Converts an MTLCC folder, or GeoTIFF or JPEG 2000 scenes, to time-series tiles.

    This example cuts dated scenes into tiles of 48 by 48 pixels, and labels them from polygons:

        Sentinel2(
            input="scenes",
            output="out/tiles",
            tile_size=48,
            label_polygons="fields.gpkg",
            label_field="crop",
        ).run()

    The job also takes the options that all jobs share.

    Args:
        section: The sections of an MTLCC folder's `dataset.ini` to convert, if it has several.
        fold: The MTLCC fold whose lists of tiles give the splits, or "all" for every fold.
        tile_ids: The only tiles to convert.
        labels_per_date: Whether an MTLCC tile keeps a label map for each date.
        base_year: The year that the reader subtracts from each observation's year.
        classes: A file of `id|name` lines. An MTLCC folder's default is its `classes.txt`.
        tile_size: The side of the tiles that are cut from scenes, in 10 m pixels.
        label_raster: A raster of class ids on any grid, or a folder or a glob of several rasters.
            With `patches`, it gives each record a `mask`.
        holdout: The shares to move to other splits, such as "eval=0.1".
        holdout_block: The side, in tiles, of the blocks that are held out of a single location.
        offset: -1000 if the values carry the offset of processing baseline 04.00, and otherwise 0.
            "SCENE=N" applies to some scenes only. By default the metadata decides.
        bands: The only bands to read, in the order in which to store them.
        band_order: The names of the bands in a multi-band file that does not name them.
        resample: Pass 10 to get one feature `x` with all the bands at 10 m.
        patches: Whether each file or patch folder becomes one labelled record.
        mask_scl: The classes of the scene classification whose pixels become no-data.
        max_cloud: The largest share of cloud with which a tile's observation is kept.
        label_polygons: A GeoJSON file, a GeoPackage or a shapefile that labels the scenes.
        label_field: The field of `label_polygons` that holds each polygon's class.
        aoi: A file of polygons. A tile that touches none of the polygons is skipped.
        min_labelled: The smallest share of labelled pixels with which a tile or a patch is kept.
        label_layer: The layer of `label_polygons` to read, if several layers have shapes.
        pad_edges: Whether the tiles that reach past a scene's edge are kept, filled with no-data.
        tile_stride: The distance between tiles in 10 m pixels. Tiles overlap if it is less than
            `tile_size`, which is the default.
    """

    name = "sentinel2"
    default_normalize = "none"

    section: tuple[str, ...] = option(
        (), "convert these sections of dataset.ini, if it has several", metavar="NAME"
    )
    fold: int | str = option(
        0,
        "use this fold's lists of train and test tiles, or the lists of all folds",
        metavar="K|all",
        convert=fold_or_all,
    )
    tile_ids: tuple[int, ...] = option((), "convert only these tiles", metavar="ID")
    labels_per_date: bool = option(False, "keep a label map for each date")
    base_year: int = option(
        2016,
        "the reader subtracts this year from the year of each observation",
        metavar="YEAR",
        minimum=-9999,
        maximum=9999,
    )
    classes: str | None = option(
        None,
        "read the classes from this file of id|name lines (default: an MTLCC folder's classes.txt)",
        metavar="FILE",
        path=True,
    )
    tile_size: int = option(
        24, "cut scenes into tiles with a side of this many 10 m pixels", metavar="PX", minimum=1
    )
    label_raster: str | None = option(
        None,
        "label the pixels of scenes or patches from this raster of class ids, on any grid; a "
        "folder or a glob names several rasters",
        metavar="FILE",
        path=True,
    )
    holdout: tuple[str, ...] = option(
        (),
        "move shares of the locations or patches to other splits, as in eval=0.1; a single "
        "location is divided into square blocks",
        metavar="NAME=SHARE",
        serving=False,
    )
    holdout_block: int | None = option(
        None,
        "hold out blocks with a side of this many tiles (default: 1/16 of the scene, at least 4)",
        metavar="TILES",
        minimum=1,
    )
    offset: tuple[str, ...] = option(
        (),
        "give -1000 if the values carry the offset of processing baseline 04.00, and 0 if they "
        "do not (default: from the metadata)",
        metavar="[SCENE=]N",
    )

    bands: tuple[str, ...] = added_option(
        (), "read only these bands, in this order, as in B4 B3 B2", metavar="BAND"
    )
    band_order: tuple[str, ...] = added_option(
        (), "name the bands of a multi-band file that does not name them itself", metavar="BAND"
    )
    resample: int | None = added_option(
        None, "write one feature x with all bands at 10 m", metavar="10", minimum=10, maximum=10
    )
    patches: bool = added_option(False, "make one labelled record of each file or patch folder")
    mask_scl: tuple[int, ...] = added_option(
        (),
        "turn pixels of these classes in the SCL band into no-data, as in 3 8 9 10",
        metavar="N",
        minimum=0,
        maximum=11,
    )
    max_cloud: float | None = added_option(
        None,
        "drop a tile's observation if more than this share of it is cloud",
        metavar="SHARE",
        minimum=0,
        maximum=1,
    )
    label_polygons: str | None = added_option(
        None,
        "label scenes from the polygons in this GeoJSON file, GeoPackage or shapefile",
        metavar="FILE",
        path=True,
    )
    label_field: str | None = added_option(
        None, "take each polygon's class from this field", metavar="NAME"
    )
    aoi: str | None = added_option(
        None,
        "skip the tiles of scenes that lie outside the polygons in this file",
        metavar="FILE",
        path=True,
    )
    min_labelled: float | None = added_option(
        None,
        "skip the tiles or patches that have less than this share of labelled pixels",
        metavar="SHARE",
        convert=parse_share,
    )
    label_layer: str | None = added_option(
        None, "read this layer of --label-polygons, if several layers have shapes", metavar="NAME"
    )
    pad_edges: bool = added_option(
        False, "keep the tiles that reach past a scene's edge, and fill them with no-data"
    )
    tile_stride: int | None = added_option(
        None,
        "start a tile every this many 10 m pixels, so that tiles overlap (default: --tile-size)",
        metavar="PX",
        minimum=1,
    )

    def check(self) -> None:
        """Raises `ValueError` if an option is malformed or contradicts another option."""
        super().check()
        reflectances.parse_offsets(self.offset)
        options = self._options
        for band in options.bands:
            if sentinel2.band_name(band) in (None, sentinel2.SCL):
                raise ValueError(f"--bands: {band!r} is not one of {', '.join(sentinel2.FACTORS)}")
        bands = self.__bands
        if len(set(bands.asked)) < len(bands.asked):
            raise ValueError("--bands: a band is given twice")
        for name in ("tile_size", "tile_stride"):
            if (getattr(options, name) or 0) % bands.side_multiple:
                raise ValueError(
                    f"{flag(name)} must be a multiple of {bands.side_multiple}, to hold whole "
                    f"{10 * bands.side_multiple} m pixels. With --resample 10, any size is allowed."
                )
        if (options.tile_stride or 0) > self.tile_size:
            raise ValueError(
                f"--tile-stride may be at most the --tile-size of {self.tile_size}, because a "
                "larger stride would leave gaps between the tiles"
            )
        if options.label_layer and not options.label_polygons:
            raise ValueError("--label-layer needs --label-polygons")
        lacks_partner = bool(options.label_polygons) != bool(options.label_field)
        if lacks_partner or (options.label_polygons and self.label_raster):
            raise ValueError("give --label-polygons with --label-field, or else --label-raster")
        if options.min_labelled and not (options.label_polygons or self.label_raster):
            raise ValueError("--min-labelled needs --label-polygons or --label-raster")

    def plan(self) -> Plan:
        """Recognizes the layout of the input, and returns the sources to decode and their schema.

        A source is an MTLCC tile, a patch, or a window of scenes.

            plan = Sentinel2(input="scenes", output="out/tiles").plan()
            print(len(plan.sources), list(plan.schema.features("train")))
        """
        named, found = listing.list_inputs(self.input, self.output)
        tables, options, earlier = self.table_paths(), self._options, self.previous_schema
        files = [
            source for source in listing.in_order([*named, *found]) if source.path not in tables
        ]
        try:
            if options.patches:
                self._refuse_all_but("--patches")
                plan = patches.plan_patches(
                    options, self.__bands, files, earlier, self._is_split_by_patch()
                )
            elif any(source.name == "dataset.ini" for source in found) or has_tile_rasters(found):
                self._refuse_all_but("an MTLCC folder")
                plan = plan_tiles(options, found, earlier)
            else:
                self._refuse_all_but("a folder of scenes")
                plan = plan_scenes(options, self.__bands, files, earlier, self._reference_classes)
        except rasters.RasterError as error:
            raise JobError(str(error)) from None
        if plan is None:
            not_rasters = (source for source in files if not is_raster(source))
            raise JobError(
                f"{first_few(self.input)} has no dataset.ini, no folders of GeoTIFF tiles and no "
                "dated scenes. A scene has band files such as B02.tif, or many bands in one file. "
                "For images without dates, pass --patches. The files are: "
                f"{first_few(source.name for source in files)}"
                + (advice_on_copies(files) or advice_for(s.path for s in not_rasters))
            )
        warnings = [*plan.warnings, *classes.encoding_warnings(options, plan.side_files)]
        return dataclasses.replace(plan, warnings=warnings)

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields the records of some sources in batches, with the images as stored uint16 values.

            plan = job.plan()
            batches = list(job.decode(plan.sources, plan.schema, Ledger()))

        Args:
            sources: Some of the plan's sources.
            schema: The plan's schema.
            ledger: Receives the count of the tiles that were read or skipped, and every reject.
        """
        options = self._options
        aoi = labelling.polygon_files(options.aoi, "--aoi")
        area = labelling.polygons_of(aoi) if aoi else None
        cutter = TileCutter(self.__bands, self.tile_ids, area, options.min_labelled, options.sample)
        for source in sources:
            try:
                if source.details and "window" in source.details:
                    window = from_plain(source.details["window"], Window)
                    yield from cutter.cut(source, window, schema, ledger)
                elif sampling.is_passed_over(source, options.sample, ledger):
                    continue
                elif options.patches:
                    yield from self._patch(source, cutter.bands, schema, ledger)
                else:
                    yield from self._tile(source, schema, ledger)
            except rasters.RasterError as error:
                raise JobError(str(error)) from None

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
        """Yields warnings about grids, offsets and labels, from what decoding has counted."""
        yield from shift_warnings(seen.get(patches.SHIFTED, ()))
        yield from reflectances.warnings(seen)
        yield from classes.warnings(seen)

    def notices_of(self, seen: Mapping[str, Counter[str]], unused: Sequence[str]) -> Iterator[str]:
        """Yields remarks on the offsets that were used and, for patches, on unused tables."""
        yield from reflectances.notices(seen)
        yield from super().notices_of(seen, unused if self._options.patches else ())

    def _is_split_by_patch(self) -> bool:
        """Returns whether patches are held out, with no name or table that could group them."""
        options = self._options
        fields = name_patterns.field_names(options.name_pattern) if options.name_pattern else ()
        is_grouped = "group" in fields or options.metadata
        return bool(options.holdout or options.folds) and not is_grouped

    def _with_label(self, schema: Schema, tables: FileTables | None) -> Schema:
        """Makes the masks of patches the label, unless a table or a name gives another label."""
        options = self._options
        fields = {*(tables.columns if tables else ())}
        if options.name_pattern:
            fields.update(name_patterns.field_names(options.name_pattern))
        if masks.CLASSES not in schema.details or options.no_labels or fields & {"label", "labels"}:
            return schema
        return masks.with_mask_as_label(schema)

    def _patch(
        self, source: Source, bands: Bands, schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Yields a batch with the record of one patch, unless the patch is rejected or empty."""
        ledger.read()
        try:
            split, label = patches.split_and_class(source, schema)
            given = schema.details.get(patches.OFFSETS) or reflectances.parse_offsets(self.offset)
            record = patches.read_patch(source, bands, given, schema, ledger)
        except BadRecord as fault:
            ledger.reject(Origin(source), fault)
            return
        least = self._options.min_labelled
        if record is None:
            ledger.skip("without any observation")
        elif least and (record[masks.MASK] >= 0).mean() < least:
            ledger.skip("below --min-labelled")
        else:
            if label is not None:
                record["label"] = label
                if "label" not in (source.given or ()):
                    ledger.observe(CLASS_FOLDERS, label)
            yield Batch.of_records(self.held_out(split, source), [Origin(source)], [record])

    def _tile(self, source: Source, schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields a batch with the record of one MTLCC tile, unless the tile is rejected."""
        if "shape" not in schema.details:
            raise JobError(_NO_RAW_INPUT.format("scenes"))
        details = source.details or {}
        ledger.read()
        longest = TileShape(**schema.details["shape"])
        shape = dataclasses.replace(longest, observations=details["nobs"] or longest.observations)
        try:
            place = details["place"]
            if "dates" in details:
                tile = tiles.read_raster_tile(
                    source, shape, reflectances.parse_offsets(self.offset), ledger
                )
                place = place or tiles.georeference_of_raster_tile(source)
            else:
                tile = tiles.read_tile(source, shape)
            if not place:
                raise BadRecord("no geotransform", f"geotransforms.csv has no row {details['id']}")
            record = tiles.tile_record(
                tile, longest.observations, schema.class_ids, self.labels_per_date, ledger
            )
        except BadRecord as fault:
            ledger.reject(Origin(source), fault)
        except rasters.RasterError as error:
            ledger.reject(Origin(source), BadRecord("unreadable raster", str(error)))
        else:
            record |= {"tile_id": details["id"], "geotransform": place[0], "srid": place[1]}
            offset = record.pop("offset", np.zeros(longest.observations, np.int16))
            if "offset" in schema.transform_inputs:
                record["offset"] = offset
            elif offset.any():
                raise JobError(
                    f"{source} has an offset, and the data set's records have none. "
                    "Rebuild it with --overwrite. " + REBUILD_CAUTION
                )
            yield Batch.of_records(details["split"], [Origin(source)], [record])

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the TensorFlow operations that prepare the input of a served model.

        A data set of MTLCC tiles takes serialized tiles. Any other takes arrays of stored values.
        """
        from transforms.front_end import as_staged
        from transforms.sentinel2.mtlcc.front_end import for_tiles

        if "shape" in schema.details:
            return for_tiles(TileShape(**schema.details["shape"]))
        names = {*schema.transform_inputs, "doy", "year"}
        return as_staged(f for name, f in schema.features(split).items() if name in names)

    def source_of(self, raw: bytes) -> Source:
        """Wraps one serialized MTLCC tile as a source, so that serving can decode the tile.

        A serialized tile holds neither its id nor its position, so those features become zeros.

            source = job.source_of(example.SerializeToString())

        Args:
            raw: The bytes of the tile's `tf.train.Example`.
        """
        if self._options.patches:
            raise JobError(_NO_RAW_INPUT.format("patches"))
        details = {"split": "train", "id": 0, "nobs": None, "place": ([0.0] * 6, 0)}
        return dataclasses.replace(super().source_of(b"".join(framed(raw))), details=details)

    def _refuse_all_but(self, layout: str) -> None:
        """Raises `UsageError` if an option is set that applies only to other layouts of input."""
        options = self._options
        for other, names in _OPTIONS_BY_LAYOUT.items():
            for name in names:
                is_set = getattr(options, name) != getattr(Sentinel2, name)
                if is_set and name not in _OPTIONS_BY_LAYOUT[layout]:
                    raise UsageError(
                        f"{flag(name)} is for {other}, but {first_few(self.input)} is read as "
                        f"{layout}"
                    )

    @property
    def __bands(self) -> Bands:
        options = self._options
        asked = [str(sentinel2.band_name(band)) for band in options.bands]
        return Bands(
            asked, options.band_order, bool(options.resample), options.mask_scl, options.max_cloud
        )
