"""`write_geotiff`, which puts labelled or predicted tiles back together as a map.

The tiles may come in any order, and the map's extent is known only after the last tile. So
`TileGrid` tracks the extent while `TileSpool` keeps the tiles on disk, and the GeoTIFF is then
written block by block.
"""

import contextlib
import itertools
import math
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardmill import storage
from shardmill.format.manifest import Manifest, read_manifest
from shardmill.reading.inverse import ids_of
from shardmill.reading.output_files import explaining_failure, replacing

MAX_SIDE = 250_000  # The longest side of a map in pixels, which is 2,500 km at 10 m.
BLOCK = 256  # The side of a block of the GeoTIFF, in pixels.
# How far a tile may be off the grid. It is a share of a pixel, so it suits metres and degrees.
_TOLERANCE = 1e-3
_DTYPES = ("int16", "int32", "int64")
# A pixel of these features has a side of this many pixels of the geotransform.
_COARSE_FEATURES = {"x20": 2, "x60": 6}
_CACHE_BYTES = 16 << 20  # By default, GDAL's cache would take a share of the machine's memory.


class Georeference(NamedTuple):
    """Where a tile lies on the earth.

    Attributes:
        geotransform: The six terms in GDAL's order: x, the pixel's width, a rotation, y, a
            rotation, and the pixel's height.
        srid: The EPSG code of the reference system, or 0 if there is none.
    """

    geotransform: tuple[float, ...]
    srid: int


class Tile(NamedTuple):
    """A tile's place, its labels [y, x] or probabilities [y, x, classes], and its location."""

    place: Georeference
    pixels: np.ndarray
    location: str | None


class PaddedScenes:
    """The scenes of a data set that was written with `--pad-edges`, to cut the padding off again.

    Args:
        locations: The manifest's grid and dates of each location, by name.
        stride: The distance from one tile to the next, in pixels.
    """

    def __init__(self, locations: Mapping[str, Any], stride: int) -> None:
        grids = [grid for grid, _ in locations.values()]
        self._names, self._stride = np.array(list(locations)), stride
        self._terms = np.array([grid["terms"] for grid in grids], np.float64)
        self._srids = np.array([grid["srid"] for grid in grids])
        self._shapes = np.array([(grid["height"], grid["width"]) for grid in grids])

    def crop(self, tile: Tile, grid: "TileGrid") -> np.ndarray:
        """Returns a tile's pixels without their padding, and extends `grid` to the tile's scene."""
        terms = np.array(tile.place.geotransform)
        # These arrays have a row for each scene, with y and then x.
        steps = self._terms[:, [5, 1]]
        exact = (terms[[3, 0]] - self._terms[:, [3, 0]]) / steps
        starts = exact.round()
        fits = (abs(exact - starts) <= _TOLERANCE) & (starts >= 0) & (starts < self._shapes)
        fits &= abs(terms[[5, 1]] / steps - 1) <= _TOLERANCE
        found = np.flatnonzero(fits.all(1) & (self._srids == tile.place.srid))
        if len(found) > 1 and tile.location is not None:
            found = found[self._names[found] == tile.location]
        elif len(found) > 1:
            found = found[(starts[found] % self._stride == 0).all(1)]
        if len(found) != 1:
            raise ValueError(
                f"The tile at {tile.place.geotransform} cannot be matched with one of the data "
                "set's scenes, so its padding is not known. Keep each tile's geotransform, srid "
                "and location as they were read."
            )
        [scene] = found
        height, width = self._shapes[scene].tolist()
        grid.add(Georeference(tuple(self._terms[scene].tolist()), tile.place.srid), height, width)
        row, column = starts[scene].astype(int)
        return tile.pixels[: height - row, : width - column]


class TileGrid:
    """The grid of pixels that all tiles share, with an extent that grows to hold each new tile.

    Rows and columns count from the corner of the first tile, so they can be negative.

    Attributes:
        locations: The names of the locations from which the tiles come, as far as they say so.
    """

    def __init__(self, first: Georeference) -> None:
        self.srid = first.srid
        self.locations: set[str | None] = set()
        self.top = self.left = self._bottom = self._right = 0
        self._first = first.geotransform
        # The map's corner is copied from the outermost tiles, because computing it would round.
        self._x, self._y = first.geotransform[0], first.geotransform[3]

    @property
    def shape(self) -> tuple[int, int]:
        return self._bottom - self.top, self._right - self.left

    @property
    def geotransform(self) -> tuple[float, ...]:
        """The geotransform of the whole map."""
        return self._x, self._first[1], 0.0, self._y, 0.0, self._first[5]

    def add(self, place: Georeference, height: int, width: int) -> tuple[int, int]:
        """Extends the map to hold a tile, and returns the tile's first row and column.

        Raises:
            ValueError: The tile does not lie on this grid, or would make the map too large.
        """
        x, x_size, x_turn, y, y_turn, y_size = place.geotransform
        if (
            not all(map(math.isfinite, place.geotransform))
            or x_turn
            or y_turn
            or 0 in (x_size, y_size)
        ):
            raise ValueError(
                f"{place.geotransform} is not the geotransform of a grid without rotation."
            )
        if place.srid != self.srid:
            raise ValueError(
                f"The tiles have several reference systems: srid {self.srid} and {place.srid}. "
                "Write a file for each."
            )
        row = self._pixel_index(place, y - self._first[3], y_size, self._first[5], height)
        column = self._pixel_index(place, x - self._first[0], x_size, self._first[1], width)
        if row < self.top:
            self.top, self._y = row, y
        if column < self.left:
            self.left, self._x = column, x
        self._bottom = max(self._bottom, row + height)
        self._right = max(self._right, column + width)
        self._check_side(place, max(self.shape))
        return row, column

    def _pixel_index(
        self, place: Georeference, distance: float, size: float, step: float, length: int
    ) -> int:
        """Returns the row or the column at which a tile starts, and checks that it is on the grid.

        Args:
            place: The tile's georeference, for error messages.
            distance: How far the tile is from the first tile along this axis, in map units.
            size: The tile's pixel size along this axis.
            step: The grid's pixel size along this axis.
            length: The tile's number of pixels along this axis.
        """
        start = distance / step
        self._check_side(place, abs(start))
        if abs(start - round(start)) > _TOLERANCE or abs(size / step - 1) * length > _TOLERANCE:
            raise ValueError(
                f"The tiles are not on one grid: {place.geotransform} does not line up with "
                f"{self._first}. Write a file for each grid, and keep geotransforms float64."
            )
        return round(start)

    def _check_side(self, place: Georeference, side: float) -> None:
        if side > MAX_SIDE:
            raise ValueError(
                f"With the tile at {place.geotransform}, a side of the map would have {side:,.0f} "
                f"pixels or more, and the limit is {MAX_SIDE:,}. Write a file for each region."
            )


class TileSpool:
    """Keeps tiles in a SQLite file, and gives them back as whole blocks of the map.

    SQLite sorts on disk, so the memory that is needed does not grow with the number of tiles.

    Args:
        path: The file to create.
        class_ids: The data set's class ids, or None if its labels are the ids.

    Attributes:
        nodata: The map's value for a pixel without a class.
        dtype: The map's dtype. It holds all of the class ids, including those that no tile has.
    """

    def __init__(self, path: str, class_ids: Sequence[int] | None) -> None:
        self.nodata = min(class_ids) - 1 if class_ids and -1 in class_ids else -1
        self.dtype = _dtype_for([self.nodata, *(class_ids or ())])
        self._class_ids = class_ids
        self._depth: tuple[int, ...] | None = None  # It is () for labels, or else (classes,).
        self._db = sqlite3.connect(path)
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            PRAGMA synchronous = OFF;
            CREATE TABLE tiles (id INTEGER PRIMARY KEY, y, x, height, width, dtype, pixels);
            CREATE TABLE blocks (top, start, tile, PRIMARY KEY (top, start, tile)) WITHOUT ROWID;
            """
        )

    def close(self) -> None:
        self._db.close()

    def add(self, row: int, column: int, pixels: np.ndarray) -> None:
        """Checks and stores the labels or probabilities of a tile at this row and column."""
        if self._depth not in (None, pixels.shape[2:]):
            raise ValueError(
                "Either all tiles must have labels, or all must have probabilities of the same "
                "number of classes."
            )
        self._depth = pixels.shape[2:]
        pixels = self._checked_probabilities(pixels) if self._depth else self._ids(pixels)
        values = (row, column, *pixels.shape[:2], pixels.dtype.str, pixels.tobytes())
        self._db.execute("INSERT INTO tiles VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)

    def _checked_probabilities(self, pixels: np.ndarray) -> np.ndarray:
        classes = pixels.shape[2]
        if classes != len(self._class_ids) if self._class_ids else classes < 2:
            raise ValueError(
                f"The last axis of probabilities has the length {classes}, but it must have an "
                f"entry for each of the {len(self._class_ids or ()) or 'two or more'} classes."
            )
        pixels = pixels.astype(np.float32)
        if not np.isfinite(pixels).all():
            raise ValueError("The probabilities must be finite, but some are NaN or infinite.")
        self.dtype = max(self.dtype, _dtype_for([classes - 1]), key=_DTYPES.index)
        return pixels

    def _ids(self, labels: np.ndarray) -> np.ndarray:
        """Returns the class ids of labels, and widens `dtype` if that is needed to hold them."""
        if self._class_ids is not None:
            return ids_of(self._class_ids, labels, self.nodata).astype(self.dtype)
        if labels.dtype.kind not in "iu" or not -1 <= labels.min() <= int(labels.max()) < 2**63:
            raise ValueError(
                "The labels must be whole numbers from -1 up. If you have class scores, take the "
                "argmax first, or pass them as probabilities."
            )
        self.dtype = max(self.dtype, _dtype_for([int(labels.max())]), key=_DTYPES.index)
        return labels.astype(self.dtype)

    def blocks(self, grid: TileGrid) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yields the first row, the first column and the ids of each block that a tile touches.

        Where tiles overlap, a pixel gets the class with the highest mean probability, or else the
        label of the last tile that has one.
        """
        depth = self._depth or ()
        self._db.executemany(
            "INSERT OR IGNORE INTO blocks VALUES (?, ?, ?)", self._touched_blocks(grid)
        )
        found = self._db.execute(
            "SELECT top, start, y, x, height, width, dtype, pixels "
            "FROM blocks CROSS JOIN tiles ON id = tile ORDER BY top, start, tile"
        )
        for (top, left), tiles in itertools.groupby(found, key=lambda entry: entry[:2]):
            shape = min(BLOCK, grid.shape[0] - top), min(BLOCK, grid.shape[1] - left)
            block = np.full(shape, self.nodata, self.dtype)
            sums, is_covered = np.zeros((*shape, *depth)), np.zeros(shape, bool)
            for _, _, y, x, height, width, stored, data in tiles:
                row, column = y - grid.top - top, x - grid.left - left
                area = np.s_[max(row, 0) : row + height, max(column, 0) : column + width]
                pixels = np.frombuffer(data, stored).reshape(height, width, *depth)
                pixels = pixels[max(-row, 0) : shape[0] - row, max(-column, 0) : shape[1] - column]
                if depth:
                    sums[area] += pixels
                    is_covered[area] = True
                else:
                    np.copyto(block[area], pixels, where=pixels != self.nodata)
            if depth:  # The class with the highest sum also has the highest mean.
                np.copyto(block, self._ids(sums.argmax(-1)), where=is_covered)
            yield top, left, block

    def _touched_blocks(self, grid: TileGrid) -> Iterator[tuple[int, int, int]]:
        """Yields a block's first row and column, and a tile's id, wherever the two overlap."""
        for tile, y, x, height, width in self._db.execute(
            "SELECT id, y, x, height, width FROM tiles"
        ):
            row, column = y - grid.top, x - grid.left
            for top in range(row - row % BLOCK, row + height, BLOCK):
                for left in range(column - column % BLOCK, column + width, BLOCK):
                    yield top, left, tile


def write_geotiff(
    data_set: storage.PathLike,
    batches: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    path: storage.PathLike,
    *,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes tiles of labels or of probabilities as one GeoTIFF.

    The pixels are the data set's original class ids, or the labels themselves if it has no such
    ids. The label -1, and pixels that no tile covers, become no-data. If the data set was written
    with `--pad-edges`, the padding is cut off, and the map covers exactly the tiles' scenes.

    Args:
        data_set: The data set's folder or URL.
        batches: Examples or batches, as dicts of arrays or tensors. An example has `geotransform`
            [6], `srid` and whole-number `labels` [y, x]. The tiles are read once, and may come in
            any order. Where they overlap, a pixel comes from the last tile that has a label there.
            If an example has `probabilities` [y, x, classes], they are used in place of `labels`.
            They are averaged where tiles overlap, and the most probable class is written.
        path: The local file to write. An existing file is replaced only once the new one is
            complete. Meanwhile the tiles are kept in a temporary folder beside it.
        version: The number of the data set's version. By default it is the newest.
        storage_options: The arguments of the client of the data set's store, as in
            `shardmill.load`.

    Raises:
        ValueError: The tiles have several reference systems, are not on one grid, or span more than
            250,000 pixels along a side. Or probabilities do not have the height and width of the
            data set's tiles. With `--pad-edges`, labels must have that size too.
        OSError: The file cannot be written, for example because the disk is full.

    Example:
        tiles = shardmill.iter_examples("out/tiles", "eval")
        shardmill.write_geotiff("out/tiles", tiles, "labels.tif")
    """
    rasterio = _import_rasterio()
    path = storage.plain_path(path)
    if not storage.is_local(path):
        raise ValueError(f"{path} is a URL. Write a local file, and copy it there.")
    target = Path(path).absolute()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"{target} cannot be written, because {target.parent} is not a folder."
        )
    manifest = read_manifest(data_set, version, storage_options=storage_options)
    options, scenes = manifest.json.get("options", {}), None
    if options.get("pad_edges"):
        stride = options.get("tile_stride") or options["tile_size"]
        scenes = PaddedScenes(manifest.json["schema"]["details"]["locations"], stride)
    tiles = _unbatched_tiles([batches] if isinstance(batches, Mapping) else batches)
    with (
        replacing(target) as draft,
        explaining_failure(target, sqlite3.OperationalError),
        contextlib.closing(
            TileSpool(str(draft.with_name("tiles")), manifest.json.get("class_ids"))
        ) as spool,
    ):
        # An OSError in this step comes from the caller's batches, so it passes unchanged.
        grid = _spool_tiles(spool, tiles, scenes, _tile_sizes(manifest))
        crs = _reference_system(manifest, grid)
        with explaining_failure(target), rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
            _write_blocks(rasterio, draft, spool, grid, crs)


def _import_rasterio() -> Any:
    try:
        import rasterio
    except ImportError:
        raise ImportError(
            "write_geotiff needs rasterio. Install it with: pip install rasterio"
        ) from None
    return rasterio


def _unbatched_tiles(batches: Iterable[Mapping[str, Any]]) -> Iterator[Tile]:
    """Checks the shapes in each example or batch, and yields its tiles."""
    for batch in batches:
        is_dict = isinstance(batch, Mapping)
        name, rank = ("probabilities", 4) if is_dict and "probabilities" in batch else ("labels", 3)
        keys = "geotransform", "srid", name
        if not is_dict or any(key not in batch for key in keys):
            raise ValueError(
                "Each batch must be a dict with the keys geotransform, srid, and either labels or "
                "probabilities."
            )
        geotransform, srids, pixels = (np.asarray(batch[key]) for key in keys)
        shapes = f"{list(geotransform.shape)}, {list(srids.shape)} and {list(pixels.shape)}"
        if geotransform.ndim == 1:
            geotransform, pixels = geotransform[None], pixels[None]
        fits = pixels.ndim == rank and geotransform.shape == (len(pixels), 6)
        if not fits or not all(pixels.shape[1:]) or srids.shape not in ((), (len(pixels),)):
            raise ValueError(
                f"geotransform, srid and {name} must have the shapes [6], [] and "
                f"{'[y, x]' if rank == 3 else '[y, x, classes]'}, with or without a batch axis, "
                f"not {shapes}. Pass class scores as probabilities, and labels of a single date."
            )
        srids = np.broadcast_to(srids, len(pixels))
        locations = np.broadcast_to(np.asarray(batch.get("location"), object), len(pixels))
        for terms, srid, own, location in zip(geotransform, srids, pixels, locations, strict=True):
            place = Georeference(tuple(map(float, terms)), int(srid))
            yield Tile(place, own, location.decode() if isinstance(location, bytes) else location)


def _tile_sizes(manifest: Manifest) -> set[tuple[int, ...]]:
    """Returns the heights and widths that the data set's tiles have, as far as it says so."""
    sizes: set[tuple[int, ...]] = set()
    for split in manifest.splits.values():
        for name, feature in split.features.items() if "geotransform" in split.features else ():
            lengths = dict(zip(feature.axes or (), feature.shape))
            if (height := lengths.get("y")) and (width := lengths.get("x")):
                factor = _COARSE_FEATURES.get(name, 1)
                sizes.add((height * factor, width * factor))
    return sizes


def _spool_tiles(
    spool: TileSpool,
    tiles: Iterable[Tile],
    scenes: PaddedScenes | None,
    sizes: set[tuple[int, ...]],
) -> TileGrid:
    """Adds the tiles to `spool` without their padding, and returns their grid."""
    grid = None
    for tile in tiles:
        size, has_classes = tile.pixels.shape[:2], tile.pixels.ndim == 3
        # Plain labels may have any size, since a caller may have cut them and moved their corner.
        if (has_classes or scenes) and sizes and size not in sizes:
            raise ValueError(
                f"The {'probabilities' if has_classes else 'labels'} have the height and width "
                f"{list(size)}, but the data set's tiles have {list(max(sizes))}, so the pixels "
                "would be drawn in the wrong places. Pad or resize them to the size of a tile."
            )
        grid = grid or TileGrid(tile.place)
        grid.locations.add(tile.location)
        pixels = scenes.crop(tile, grid) if scenes else tile.pixels
        spool.add(*grid.add(tile.place, *pixels.shape[:2]), pixels)
    if grid is None:
        raise ValueError("There are no tiles to write, because the batches are empty.")
    return grid


def _reference_system(manifest: Manifest, grid: TileGrid) -> str:
    """Returns the map's reference system as text, which is empty if the scenes had none.

    The tiles of a system without an EPSG code have the srid 0, and the manifest has its definition.
    """
    if grid.srid:
        return f"EPSG:{grid.srid}"
    locations = manifest.json.get("schema", {}).get("details", {}).get("locations", {})
    systems = {name: own["crs"] for name, (own, _) in locations.items() if not own["srid"]}
    if grid.locations <= systems.keys():
        systems = {name: systems[name] for name in grid.locations}
    if len(set(systems.values())) > 1:
        raise ValueError(
            "The data set has several reference systems without an EPSG code. Write a file for "
            "each of them, and keep each tile's location as it was read."
        )
    return next(iter(systems.values()), "")


def _dtype_for(values: Sequence[int]) -> str:
    """Returns the smallest of int16, int32 and int64 that holds all `values`."""
    low, high = min(values), max(values)
    return next(name for name in _DTYPES if np.iinfo(name).min <= low <= high <= np.iinfo(name).max)


def _write_blocks(rasterio: Any, path: Path, spool: TileSpool, grid: TileGrid, crs: str) -> None:
    """Writes the spooled tiles to a GeoTIFF, and checks that the file reads back the same."""

    def blocks() -> Iterator[tuple[Any, np.ndarray]]:
        for row, column, block in spool.blocks(grid):
            yield rasterio.windows.Window(column, row, block.shape[1], block.shape[0]), block

    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        height=grid.shape[0],
        width=grid.shape[1],
        count=1,
        dtype=spool.dtype,
        nodata=spool.nodata,
        crs=rasterio.CRS.from_user_input(crs) if crs else None,
        transform=rasterio.Affine.from_gdal(*grid.geotransform),
        tiled=True,
        blockxsize=BLOCK,
        blockysize=BLOCK,
        compress="deflate",
        sparse_ok=True,  # Blocks without a tile then take neither time nor room.
        bigtiff="if_safer",
    ) as file:
        for window, block in blocks():
            file.write(block, 1, window=window)
    # GDAL writes the last blocks as it closes the file, and raises nothing if the disk is full by
    # then. So the file is read back and compared.
    try:
        with rasterio.open(path, driver="GTiff") as file:
            is_whole = all(np.array_equal(file.read(1, window=w), block) for w, block in blocks())
    except rasterio.RasterioIOError:
        is_whole = False
    if not is_whole:
        raise OSError("the GeoTIFF does not read back as it was written")
