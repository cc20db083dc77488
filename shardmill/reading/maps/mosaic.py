"""`write_geotiff`: labelled or predicted tiles, back on a map."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.format.manifest import read_manifest
from shardmill.reading.inverse import ids_of
from shardmill.reading.maps.tile_grid import Place, TileGrid
from shardmill.reading.maps.tile_spool import BLOCK, TileSpool
from shardmill.reading.output_files import explaining_failure, replacing

_KEYS = ("geotransform", "srid", "labels")
_DTYPES = ("int16", "int32", "int64")
_CACHE_BYTES = 16 << 20  # GDAL's own default is a share of the machine's memory


def write_geotiff(
    data_set: storage.PathLike,
    batches: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    path: storage.PathLike,
) -> None:
    """Writes tiles as one GeoTIFF of the data set's original class ids, or of the labels
    themselves if it has none. The label -1 and pixels without a tile are no-data.

    Args:
        data_set: The data set's folder or URL.
        batches: Examples or batches of them, as arrays or tensors: `geotransform` [6], `srid` and
            whole-number `labels` [y, x]. They are read once, and may come in any order. Where
            tiles overlap, the last one with a label counts.
        path: A local file. It is replaced only once the new one is whole. The tiles wait in a
            temporary folder beside it.

    Raises:
        ValueError: The tiles have several reference systems, are not on one grid, or span more
            than 250,000 pixels.
        OSError: The file cannot be written, for example because the disk is full.
    """
    rasterio = _import_rasterio()
    path = storage.plain_path(path)
    if not storage.is_local(path):
        raise ValueError(f"{path} is a URL. Write a local file, and copy it there.")
    target = Path(path).absolute()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{target.parent} is no folder, so {target.name} has no place")
    class_ids = read_manifest(data_set).json.get("class_ids")
    nodata = min(class_ids) - 1 if class_ids and -1 in class_ids else -1
    tiles = _tiles([batches] if isinstance(batches, Mapping) else batches)
    with (
        replacing(target) as draft,
        explaining_failure(target, sqlite3.OperationalError),
        contextlib.closing(TileSpool(str(draft.with_name("tiles")))) as spool,
    ):
        # An OSError in this step comes from the caller's batches, so it passes unchanged.
        grid, dtype = _fill(spool, tiles, class_ids, nodata)
        with explaining_failure(target), rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
            _write(rasterio, draft, spool, grid, dtype, nodata)


def _import_rasterio() -> Any:
    try:
        import rasterio
    except ImportError:
        raise ImportError(
            "write_geotiff needs rasterio. Install shardmill with its extra: pip install rasterio."
        ) from None
    return rasterio


def _tiles(batches: Iterable[Mapping[str, Any]]) -> Iterator[tuple[Place, np.ndarray]]:
    for batch in batches:
        if not isinstance(batch, Mapping) or any(key not in batch for key in _KEYS):
            raise ValueError(f"each batch must be a dict with {', '.join(_KEYS)}")
        terms, srids, labels = (np.asarray(batch[key]) for key in _KEYS)
        shapes = f"{list(terms.shape)}, {list(srids.shape)} and {list(labels.shape)}"
        if terms.ndim == 1:
            terms, labels = terms[None], labels[None]
        fits = labels.ndim == 3 and terms.shape == (len(labels), 6) and all(labels.shape[1:])
        if not fits or srids.shape not in ((), (len(labels),)):
            raise ValueError(
                "geotransform, srid and labels must have the shapes [6], [] and [y, x], with or "
                f"without a batch axis, not {shapes}. Take the argmax of class scores, and one "
                "date of labels per date."
            )
        for own, srid, tile in zip(terms, np.broadcast_to(srids, len(labels)), labels, strict=True):
            yield Place(tuple(map(float, own)), int(srid)), tile


def _fill(
    spool: TileSpool,
    tiles: Iterable[tuple[Place, np.ndarray]],
    class_ids: Sequence[int] | None,
    nodata: int,
) -> tuple[TileGrid, str]:
    """Gives the tiles' grid, and a dtype that holds all class ids, whichever of them occur."""
    grid = None
    dtype = _dtype_for([nodata, *(class_ids or ())])
    for place, labels in tiles:
        if class_ids is not None:
            ids = ids_of(class_ids, labels, nodata)
        elif labels.dtype.kind not in "iu" or not -1 <= labels.min() <= int(labels.max()) < 2**63:
            raise ValueError(
                "labels must be whole numbers from -1 up; take the argmax of class scores first"
            )
        else:
            ids = labels
            dtype = max(dtype, _dtype_for([int(ids.max())]), key=_DTYPES.index)
        grid = grid or TileGrid(place)
        spool.add(*grid.add(place, *ids.shape), ids.astype(dtype))
    if grid is None:
        raise ValueError("there are no tiles to write")
    return grid, dtype


def _dtype_for(values: Sequence[int]) -> str:
    low, high = min(values), max(values)
    return next(name for name in _DTYPES if np.iinfo(name).min <= low <= high <= np.iinfo(name).max)


def _write(
    rasterio: Any, path: Path, spool: TileSpool, grid: TileGrid, dtype: str, nodata: int
) -> None:
    def blocks() -> Iterator[tuple[Any, np.ndarray]]:
        for row, column, block in spool.blocks(grid, dtype, nodata):
            yield rasterio.windows.Window(column, row, block.shape[1], block.shape[0]), block

    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        height=grid.shape[0],
        width=grid.shape[1],
        count=1,
        dtype=dtype,
        nodata=nodata,
        crs=rasterio.CRS.from_epsg(grid.srid) if grid.srid else None,
        transform=rasterio.Affine.from_gdal(*grid.terms),
        tiled=True,
        blockxsize=BLOCK,
        blockysize=BLOCK,
        compress="deflate",
        sparse_ok=True,  # blocks without a tile take neither time nor room
        bigtiff="if_safer",
    ) as file:
        for window, block in blocks():
            file.write(block, 1, window=window)
    # GDAL writes the last blocks as it closes the file, and a full disk raises nothing then.
    try:
        with rasterio.open(path, driver="GTiff") as file:
            is_whole = all(np.array_equal(file.read(1, window=w), block) for w, block in blocks())
    except rasterio.RasterioIOError:
        is_whole = False
    if not is_whole:
        raise OSError("the GeoTIFF does not read back as it was written")
