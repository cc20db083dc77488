"""`shardmill sentinel2`"""

import dataclasses
from collections.abc import Iterator, Sequence

from beam_jobs.job import Job, Plan
from beam_jobs.options import flag, option, shared
from schemas import splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError, some
from schemas.sentinel2 import TileShape
from shardmill.format.records import framed
from transforms.decode import sampling
from transforms.decode.batches import Batch
from transforms.io import listing
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.sentinel2 import rasters
from transforms.sentinel2.mtlcc import raster_tiles, tiles
from transforms.sentinel2.mtlcc.folder import has_tile_rasters
from transforms.sentinel2.mtlcc.folds import fold_or_all
from transforms.sentinel2.mtlcc.plan import plan_tiles
from transforms.sentinel2.scenes import folders
from transforms.sentinel2.scenes.cutting import cut_block
from transforms.sentinel2.scenes.plan import plan_scenes

_FOR_TILES = ("section", "fold", "labels_per_date")
_FOR_SCENES = ("tile_size", "label_raster", "holdout", "holdout_block", "offset")


class Sentinel2(Job):
    """An MTLCC folder, or a folder of GeoTIFF or JPEG 2000 scenes, to time-series tiles."""

    name = "sentinel2"
    default_normalize = "none"

    section: tuple[str, ...] = option((), "of dataset.ini, if it has several", metavar="NAME")
    fold: int | str = option(
        0, "chooses the lists of train and test tiles", metavar="K|all", convert=fold_or_all
    )
    tile_ids: tuple[int, ...] = option((), "only these tiles", metavar="ID")
    labels_per_date: bool = option(False, "keep a label map for each date")
    base_year: int = option(
        2016, "the reader gives year minus this", metavar="YEAR", minimum=-9999, maximum=9999
    )
    classes: str | None = option(
        None, "id|name lines (default: an MTLCC folder's classes.txt)", metavar="FILE", path=True
    )
    tile_size: int = option(24, "scenes: a tile's side in 10 m pixels", metavar="PX", minimum=6)
    label_raster: str | None = option(
        None, "scenes: class ids, on any grid", metavar="FILE", path=True
    )
    holdout: tuple[str, ...] = option(
        (),
        "scenes: shares of spatial blocks for other splits: eval=0.1",
        metavar="NAME=SHARE",
        serving=False,
    )
    holdout_block: int | None = option(
        None,
        "scenes: a block's side (default: 1/16 of the scene, at least 4)",
        metavar="TILES",
        minimum=1,
    )
    offset: tuple[str, ...] = option(
        (),
        "scenes: -1000 if values carry baseline 04.00's offset, or 0 (default: from the metadata)",
        metavar="[SCENE=]N",
    )

    def check(self) -> None:
        if self.tile_size % 6:
            raise ValueError("--tile-size must be a multiple of 6, to hold whole 60 m pixels")
        splits.parse_holdout(self.holdout)
        folders.parse_offsets(self.offset)

    def plan(self) -> Plan:
        named, found = listing.list_inputs(self.input, self.output)
        files = listing.in_order([*named, *found])
        try:
            if any(source.name == "dataset.ini" for source in found) or has_tile_rasters(found):
                self._refuse(_FOR_SCENES, "a folder of scenes")
                return plan_tiles(self, found)
            if scenes := folders.find_scenes(files):
                self._refuse(_FOR_TILES, "an MTLCC folder")
                return plan_scenes(self, scenes, files)
        except rasters.RasterError as error:
            raise JobError(str(error)) from None
        raise JobError(
            f"{some(self.input)} has no dataset.ini, no folders of GeoTIFF tiles and no "
            f"scenes with band files such as B02.tif. There are: {some(s.name for s in files)}"
        )

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        for source in sources:
            assert source.details
            try:
                if "block" in source.details:
                    yield from cut_block(source, schema, ledger)
                elif not sampling.is_passed_over(source, shared(self, "sample"), ledger):
                    yield from self._tile(source, schema, ledger)
            except rasters.RasterError as error:
                raise JobError(str(error)) from None

    def _tile(self, source: Source, schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        details = source.details or {}
        ledger.read()
        longest = TileShape(**schema.details["shape"])
        shape = dataclasses.replace(longest, observations=details["nobs"] or longest.observations)
        try:
            place = details["place"]
            if "dates" in details:
                tile = raster_tiles.read_raster_tile(source, shape)
                place = place or raster_tiles.place_of_raster_tile(source)
            else:
                tile = tiles.read_tile(source, shape)
            if not place:
                raise BadRecord("no geotransform", f"geotransforms.csv has no row {details['id']}")
            record = tiles.tile_record(
                tile, longest.observations, schema.class_ids, self.labels_per_date
            )
        except BadRecord as fault:
            ledger.reject(Origin(source), fault)
        except rasters.RasterError as error:
            ledger.reject(Origin(source), BadRecord("unreadable raster", str(error)))
        else:
            record |= {"tile_id": details["id"], "geotransform": place[0], "srid": place[1]}
            yield Batch.of_records(details["split"], [Origin(source)], [record])

    def source_of(self, raw: bytes) -> Source:
        """A tile's Example says nothing of its id or its place, so those come back as zeros."""
        details = {"split": "train", "id": 0, "nobs": None, "place": ([0.0] * 6, 0)}
        return dataclasses.replace(super().source_of(b"".join(framed(raw))), details=details)

    def _refuse(self, names: Sequence[str], what: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(Sentinel2, name):
                raise UsageError(f"{flag(name)} is for {what}, and {some(self.input)} is none")
