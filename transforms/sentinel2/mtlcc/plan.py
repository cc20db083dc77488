"""Plans a run on an MTLCC folder: finds the tiles, and decides which split each tile goes to.

The folder has `dataset.ini`, with a section for each season that names a folder of tiles. Beside it
lie `classes.txt`, `geotransforms.csv`, and the folder `tileids`, which lists the tiles of each fold
and split. If the tiles are GeoTIFFs, these text files may be absent.
"""

import contextlib
import dataclasses
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from schemas import sentinel2, splits
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError, first_few
from schemas.folds import part_name
from schemas.sentinel2 import TileShape
from shardmill import storage
from transforms.decode.decoder import Plan
from transforms.io import listing
from transforms.io.sources import Source
from transforms.sentinel2 import reflectances, tables
from transforms.sentinel2.classes import class_file, declared_classes
from transforms.sentinel2.mtlcc.tiles import shape_of_raster_tiles
from transforms.sentinel2.options import Options

UNLISTED = "unlisted"  # This split takes the tiles that `--tile-ids` names and no list has.

_TFRECORD_NAME = re.compile(r"(\d{1,18})\.tfrecord(\.gz)?", re.IGNORECASE)
_FOLD_LIST = re.compile(r"tileids/(?:train|test)_fold(0|[1-9][0-9]*)\.tileids")
_DATED = r"(\d{8})_([126]0m)|([126]0m)/(\d{8})"
_RASTER_NAME = re.compile(rf"(\d{{1,18}})/(?:{_DATED}|y|labels)\.tiff?", re.IGNORECASE)


def plan_tiles(job: Options, files: Sequence[Source], earlier: Schema | None) -> Plan:
    """Returns a plan with one source for each tile that is both listed and present.

    Each source's `details` give the tile's `split` and `id`, its section's number of observations
    as `nobs`, and its geotransform and EPSG code as `place`.

    Args:
        job: The job's options.
        files: All the files in the MTLCC folder.
        earlier: The schema of the data set that is already in the output folder, if there is one.
    """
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
    if not job.classes and (has_ini or folder.has("classes.txt")):
        class_list: Source | None = folder.side_file("classes.txt")
    else:
        class_list = class_file(job, folder.side_files)
    has_places = folder.has("geotransforms.csv")
    places = tables.read_geotransforms(folder.side_file("geotransforms.csv")) if has_places else {}

    sources = []
    parts: dict[str, list[str]] = {}
    for name, (datadir, shape) in sections.items():
        present = folder.tiles_in(datadir)
        parent = name if len(sections) > 1 else ""
        part_of, own_parts = shared_parts(parent, lists or {})
        parts |= own_parts
        listed_tiles = folder.listed_tiles(parent, present, lists)
        stored = {tile: part_of.get(tile, split) for split, tile, _ in listed_tiles}
        for tile, split in stored.items():
            source = present[tile]
            if not source.details and not has_places:
                # A TFRecord does not say where its tile lies. This call reports the missing file.
                folder.side_file("geotransforms.csv")
            nobs = shape.observations if shape else None
            details = {"split": split, "id": tile, "nobs": nobs, "place": places.get(tile)}
            sources.append(
                dataclasses.replace(source, details={**(source.details or {}), **details})
            )
    if not sources:
        raise JobError("\n".join([f"{folder.root}: no listed tile is present.", *folder.notices]))
    try:
        shapes = [shape or shape_of_raster_tiles(sources) for _, shape in sections.values()]
    except (BadRecord, ValueError) as error:
        raise JobError(f"{sources[0]}: {error}") from None
    shape = max(shapes, key=lambda shape: shape.observations)
    labels = {"time": shape.observations} if job.labels_per_date else {}
    labels |= {"y": shape.size, "x": shape.size}
    dates = {date for source in sources for date in (source.details or {}).get("dates", ())}
    if job.offset and not dates:
        raise UsageError("--offset applies only to rasters, but these tiles are TFRecords.")
    if dates and not job.append:
        reflectances.check_named_scenes_exist(reflectances.parse_offsets(job.offset), sorted(dates))
    # An append must keep the data set's features, and tiles written in format 1 have no offset.
    has_offset = "offset" in earlier.transform_inputs if earlier and job.append else bool(dates)
    features = sentinel2.features(shape.images(), job.base_year, labels, has_offset)
    schema = Schema.of(
        features,
        **declared_classes(class_list, job.encoding),
        details={"shape": dataclasses.asdict(shape)},
        parts=parts,
    )
    return Plan(
        sources, schema, folder.side_files, folder.unused_files, folder.notices, len(sources)
    )


def has_tile_rasters(files: Sequence[Source]) -> bool:
    """Returns whether any file is named like a tile's GeoTIFF, such as `7/20160103_10m.tif`."""
    return any(_RASTER_NAME.fullmatch(source.name) for source in files)


@dataclasses.dataclass
class MtlccFolder:
    """Reads the text files of an MTLCC folder as they are needed, and finds its tiles.

    Attributes:
        root: The path of the folder.
        files: All the files in the folder.
        output: The output folder, which is left out when another folder has to be listed.
        side_files: The text files that have been read so far.
        notices: The remarks for the user that have come up so far.
        unused_files: The files in the folders of tiles that no tile uses.
    """

    root: str
    files: Sequence[Source]
    output: str
    side_files: list[Source] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)
    unused_files: list[Source] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._by_name = {source.name: source for source in self.files}

    def has(self, name: str) -> bool:
        """Returns whether the folder has a file at this relative path."""
        return name in self._by_name

    def side_file(self, name: str) -> Source:
        """Returns a file and adds it to `side_files`, or raises `JobError` if it is missing."""
        if name not in self._by_name:
            folder = posixpath.dirname(name)
            beside = (n for n in self._by_name if posixpath.dirname(n) == folder)
            raise JobError(
                f"{self.root}/{name} is missing. There are: {first_few(beside, limit=12)}"
            )
        self.side_files.append(self._by_name[name])
        return self._by_name[name]

    def sections(self, chosen: Sequence[str]) -> dict[str, tuple[str, TileShape]]:
        """Returns the folder of tiles and the tiles' shape for each section that `--section` names.

        If `dataset.ini` has only one section, `chosen` may be empty.
        """
        ini = self.side_file("dataset.ini")
        sections = tables.read_sections(ini)
        if not chosen and len(sections) > 1:
            raise UsageError(
                f"{ini} has several sections. Choose with --section: {', '.join(sections)}"
            )
        for name in chosen:
            if name not in sections:
                raise UsageError(
                    f"{ini} has no section {name}. Its sections: {', '.join(sections)}"
                )
        layouts = {n: tables.section_layout(ini, n, sections[n]) for n in chosen or sections}
        forms = {name: [shape.size, *shape.bands] for name, (_, shape) in layouts.items()}
        if len({tuple(form) for form in forms.values()}) > 1:
            raise JobError(f"{ini}: the sections differ in pix10 or their bands: {forms}")
        return layouts

    def tile_lists(self, fold: int, picked: Sequence[int]) -> dict[str, list[int]] | None:
        """Returns the tile ids of each split of one fold.

        The result is None for a bare folder of tiles, which has neither lists nor `dataset.ini`,
        unless some tiles are picked.

        Args:
            fold: The number of the fold.
            picked: The tiles that `--tile-ids` names. If there are any, only these are returned,
                and each keeps the split that lists it.
        """
        names = {
            "train": f"tileids/train_fold{fold}.tileids",
            "test": f"tileids/test_fold{fold}.tileids",
            "eval": "tileids/eval.tileids",
        }
        if not any(name.startswith("tileids/") for name in self._by_name):
            if not self.has("dataset.ini") and not picked:
                return None
        elif absent := [name for name in names.values() if not self.has(name)]:
            self.notices.append(f"these lists of tiles do not exist: {', '.join(absent)}")
        lists = {
            split: tables.read_tile_ids(self.side_file(name))
            for split, name in names.items()
            if self.has(name) or (split == "train" and not picked)
        }
        owners: dict[int, str] = {}
        for split, tiles in lists.items():
            if twice := [tile for tile in tiles if owners.setdefault(tile, split) != split]:
                raise JobError(
                    f"{self.root}: {names[owners[twice[0]]]} and {names[split]} both list the tile "
                    f"{first_few(twice)}. A tile in two splits would leak from one into the other."
                )
        if picked:
            lists = {}
            for tile in dict.fromkeys(picked):
                lists.setdefault(owners.get(tile, UNLISTED), []).append(tile)
        return lists

    def lists_of_all_folds(self, picked: Sequence[int]) -> dict[str, list[int]]:
        """Returns the tile ids of `fold0/train`, `fold0/test` and so on, and of `eval`."""
        folds = {int(found[1]) for found in map(_FOLD_LIST.fullmatch, self._by_name) if found}
        if not folds:
            raise JobError(
                f"--fold all needs lists such as tileids/train_fold0.tileids, and {self.root} "
                "has none."
            )
        lists = {}
        for fold in sorted(folds):
            for name, tiles in (self.tile_lists(fold, picked) or {}).items():
                if name != UNLISTED:
                    lists[name if name == "eval" else f"fold{fold}/{name}"] = tiles
        listed = {tile for tiles in lists.values() for tile in tiles}
        if unlisted := [tile for tile in dict.fromkeys(picked) if tile not in listed]:
            lists[UNLISTED] = unlisted
        # Every fold has read the list of evaluation tiles or noted its absence. Drop the repeats.
        self.side_files[:] = {source.path: source for source in self.side_files}.values()
        self.notices[:] = dict.fromkeys(self.notices)
        return lists

    def tiles_in(self, datadir: str) -> dict[int, Source]:
        """Returns a source for each tile id: the TFRecord file, or else the folder of GeoTIFFs."""
        folder = _normalized(storage.relative_to(self.root, datadir))
        inside = folder == self.root or folder.startswith(f"{self.root}/")
        files = self.files if inside else list(listing.files_in(folder, self.output))
        tiles: dict[int, Source] = {}
        rasters: dict[int, list[Source]] = {}
        for source in (source for source in files if source.path.startswith(f"{folder}/")):
            name = source.path[len(folder) + 1 :]
            if (found := _TFRECORD_NAME.fullmatch(name)) and int(found[1]) not in tiles:
                tiles[int(found[1])] = source
            elif found := _RASTER_NAME.fullmatch(name):
                rasters.setdefault(int(found[1]), []).append(source)
            elif source not in self.side_files:
                self.unused_files.append(source)
        for tile, parts in rasters.items():
            if tile in tiles:
                self.unused_files += parts
            else:
                tiles[tile] = _raster_tile(folder, parts)
        return tiles

    def listed_tiles(
        self, section: str, tiles: dict[int, Source], lists: dict[str, list[int]] | None
    ) -> Iterator[tuple[str, int, Source]]:
        """Yields the split, the id and the source of each listed tile that is present.

        Args:
            section: The name to put before each split, as in `2016/train`. It may be empty.
            tiles: The tiles that are present, by id.
            lists: The tile ids of each split. If this is None, all tiles go to `train`.
        """
        lists = {"train": sorted(tiles)} if lists is None else lists
        for name, listed in lists.items():
            try:
                split = splits.checked(f"{section}/{name}" if section else name)
            except ValueError as error:
                raise UsageError(str(error)) from None
            present = [tile for tile in listed if tile in tiles]
            self.notices.append(
                f"{split}: {len(present):,} of {len(listed):,} listed tiles are present"
            )
            yield from ((split, tile, tiles[tile]) for tile in present)
        if others := sorted(tiles.keys() - {tile for listed in lists.values() for tile in listed}):
            self.notices.append(
                f"tiles that are present but not asked for ({len(others):,}): {first_few(others)}"
            )


def _normalized(path: str) -> str:
    """Resolves `.` and `..` in a path, and keeps the double slash of a URL."""
    scheme, mark, rest = path.rpartition("://")
    return scheme + mark + posixpath.normpath(rest)


def _raster_tile(datadir: str, parts: Sequence[Source]) -> Source:
    """Returns one source for all the GeoTIFFs of a tile.

    The source's `details` name the files within the tile's folder: `labels` is the label raster,
    and `dates` has a file for each date and resolution.
    """
    dates: dict[str, dict[str, str]] = {}
    labels = None
    for part in parts:
        found = _RASTER_NAME.fullmatch(part.path[len(datadir) + 1 :])
        assert found
        name, inner = found[1], found[0].partition("/")[2]
        if date := found[2] or found[5]:
            dates.setdefault(date, {})[f"x{(found[3] or found[4])[:2]}"] = inner
        else:
            labels = inner
    return Source(
        name=parts[-1].name.removesuffix(f"/{inner}"),
        path=f"{datadir}/{name}",
        size=sum(part.size for part in parts),
        modified=max(part.modified for part in parts),
        details={"dates": dates, "labels": labels},
        known_by="content",
        parts=parts,
    )


def fold_or_all(value: Any) -> int | str:
    """Converts the value of `--fold`, from a flag, TOML or Python, to a number or to "all"."""
    if value == "all":
        return "all"
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = int(value)
        is_whole = isinstance(value, str) or number == value
        if is_whole and number >= 0 and not isinstance(value, bool):
            return number
    raise ValueError(f"{value!r} is neither a whole number of 0 or more nor all")


def shared_parts(
    section: str, lists: Mapping[str, Sequence[int]]
) -> tuple[dict[int, str], dict[str, list[str]]]:
    """Groups the tiles that several splits list, so that `--fold all` stores each tile once.

    The tiles that exactly the same splits list form a part, and those splits share the part's
    shards. Parts depend on the lists alone, so tiles that are downloaded later join the same parts.

    Args:
        section: The name to put before each split and part. It may be empty.
        lists: The tile ids of each split.

    Returns:
        The part of each shared tile, and the splits of each part.
    """
    prefix = f"{section}/" if section else ""
    splits_of: dict[int, list[str]] = {}
    for split, tiles in lists.items():
        for tile in dict.fromkeys(tiles):
            splits_of.setdefault(tile, []).append(split)
    part_of, parts = {}, {}
    for tile, listed_in in splits_of.items():
        if len(listed_in) > 1:
            part_of[tile] = prefix + part_name(listed_in)
            parts[part_of[tile]] = [prefix + split for split in listed_in]
    return part_of, dict(sorted(parts.items()))
