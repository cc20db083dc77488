"""Carries areas, polygons and rasters from one reference system into another.

A line that is straight in one reference system is curved in the next. Nothing here is therefore
moved by its corners alone.
"""

import math
from typing import Any

import numpy as np

from transforms.sentinel2.rasters import Grid, import_rasterio

Box = tuple[float, float, float, float]  # The west, south, east and north edges.

_DEGREES = "EPSG:4326"
_SEGMENT_PIXELS = 16  # An edge of 160 m bends by about a millimetre on its way into a UTM zone.
_WARP_ERROR_PIXELS = 1e-4
_CONTINENT_METRES = 2e6


def bounds_in_degrees(grid: Grid) -> list[float]:
    """Returns west, south, east and north edges in longitude and latitude that enclose a grid.

    A grid that crosses the date line gets the whole range of longitudes. A projected grid of the
    size of a continent gets the whole world, because its outline may run off the globe.
    """
    rasterio = import_rasterio()
    crs = rasterio.CRS.from_user_input(grid.crs)
    side = max(grid.width, grid.height) * grid.pixel_size
    if crs.is_projected and side * crs.linear_units_factor[1] > _CONTINENT_METRES:
        return [-180.0, -90.0, 180.0, 90.0]
    # GDAL samples each edge, and the margin takes in what bulges out between the samples.
    bounds = np.add(grid.bounds, np.array([-1, -1, 1, 1]) * side / 1000)
    west, south, east, north = rasterio.warp.transform_bounds(crs, _DEGREES, *bounds)
    return [west, south, east, north] if -180 <= west <= east <= 180 else [-180, south, 180, north]


def boxes_around(grid: Grid, crs: str) -> list[Box]:
    """Returns boxes in the reference system `crs` that together enclose a scene's grid.

    A grid across the date line gets a box on each side. Longitudes may be counted beyond 180
    degrees, so a box in degrees is repeated a full turn to the east and to the west. The list is
    empty if `crs` cannot express the place.
    """
    transform_bounds = import_rasterio().warp.transform_bounds
    around = grid.window(-2, -2, grid.height + 4, grid.width + 4).bounds
    boxes = [around]
    if crs != grid.crs:
        west, south, east, north = transform_bounds(grid.crs, _DEGREES, *around, densify_pts=100)
        west, east = (west + 180) % 360 - 180, 180 - (180 - east) % 360
        spans = [(west, east)] if west <= east else [(west, 180), (-180, east)]
        boxes = [
            transform_bounds(_DEGREES, crs, left, south, right, north) for left, right in spans
        ]
    if _is_in_degrees(crs):
        # A change of datum can push the edge of a box over the date line.
        boxes = [(w, s, e if w <= e else e + 360, n) for w, s, e, n in boxes]
        boxes = [(w + turn, s, e + turn, n) for w, s, e, n in boxes for turn in (0, -360, 360)]
    return [box for box in boxes if np.isfinite(box).all()]


def shapes_on(grid: Grid, shapes: np.ndarray, crs: str, box: Box) -> tuple[np.ndarray, np.ndarray]:
    """Cuts polygons to a box, and moves them into a grid's reference system along their true edges.

    The cut comes first, because a UTM zone distorts or refuses points that lie far outside it.

    Args:
        grid: The grid on which the polygons will be drawn.
        shapes: Shapely's polygons and multipolygons, which need not be valid.
        crs: The reference system of the shapes.
        box: One of the results of `boxes_around`.

    Returns:
        The polygons that have an area in the box, and for each the index of the shape it is from.
    """
    import shapely

    shapes = shapes.copy()
    invalid = ~shapely.is_valid(shapes)
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    frame = shapely.box(*box)
    shapely.prepare(frame)
    crossing = ~shapely.contains_properly(frame, shapes)
    shapes[crossing] = shapely.intersection(shapes[crossing], frame)
    parts, indices = shapely.get_parts(shapes, return_index=True)
    has_area = shapely.area(parts) > 0  # A shape that only borders on the box leaves a line.
    parts, indices = parts[has_area], indices[has_area]
    if crs != grid.crs:
        parts = shapely.segmentize(parts, _SEGMENT_PIXELS * _pixel_size_in(box, grid))
        parts = shapely.transform(parts, lambda points: _moved(points, crs, grid.crs))
    if _is_in_degrees(grid.crs):
        centre = np.mean(grid.bounds[::2])
        parts = shapely.transform(parts, lambda points: _within_half_a_turn(points, centre))
    return parts, indices


def raster_on(grid: Grid, raster: Any) -> np.ndarray:
    """Returns an open raster's first band at each pixel's centre as float64 `[y, x]`, or NaN."""
    rasterio = import_rasterio()
    own = Grid.of(raster)
    ids = np.full((grid.height, grid.width), np.nan)
    west, _, east, _ = own.bounds
    for box in boxes_around(grid, own.crs):
        if box[2] <= west or box[0] >= east:
            continue
        # GDAL gives the grid's pixels longitudes from -180 to 180, or else leaves them as they are.
        # A raster that counts them differently, such as from 0 to 360, is moved to meet them.
        centre = np.mean(grid.bounds[::2]) if own.crs == grid.crs else 0
        turns = round((np.mean(box[::2]) - centre) / 360) if _is_in_degrees(own.crs) else 0
        # By default GDAL may err by an eighth of the raster's pixel, which may be a large one.
        tolerance = _WARP_ERROR_PIXELS * _pixel_size_in(box, grid) / own.pixel_size
        with rasterio.vrt.WarpedVRT(
            raster,
            src_transform=rasterio.Affine.from_gdal(own.terms[0] - 360 * turns, *own.terms[1:]),
            crs=grid.crs,
            transform=rasterio.Affine.from_gdal(*grid.terms),
            width=grid.width,
            height=grid.height,
            dtype="float64",
            nodata=np.nan,
            tolerance=tolerance,
        ) as warped:
            np.copyto(ids, warped.read(1), where=np.isnan(ids))
    return ids


def share_within(grid: Grid, other: Grid) -> float:
    """Returns the share of a grid that lies within another, from a lattice of its pixels' centres.

    The lattice includes the outermost pixels, so that a narrow overlap is noticed too.
    """
    columns, rows = np.meshgrid(
        *(np.linspace(0.5, side - 0.5, min(side, 128)) for side in (grid.width, grid.height))
    )
    # Each matrix has a row for x and a row for y, with the origin and then the two steps.
    ours, theirs = np.reshape(grid.terms, (2, 3)), np.reshape(other.terms, (2, 3))
    points = ours[:, 0] + np.column_stack([columns.ravel(), rows.ravel()]) @ ours[:, 1:].T
    x, y = np.linalg.solve(theirs[:, 1:], (_moved(points, grid.crs, other.crs) - theirs[:, 0]).T)
    return float(np.mean((x > 0) & (x < other.width) & (y > 0) & (y < other.height)))


def _is_in_degrees(crs: str) -> bool:
    return bool(import_rasterio().CRS.from_user_input(crs).is_geographic)


def _moved(points: np.ndarray, source: str, target: str) -> np.ndarray:
    """Returns points `[n, 2]` of the reference system `source` in the system `target`."""
    if source == target or not len(points):
        return points
    return np.transpose(import_rasterio().warp.transform(source, target, *points.T))


def _within_half_a_turn(points: np.ndarray, centre: float) -> np.ndarray:
    """Adds or removes full turns, so that the longitudes of points `[n, 2]` lie near `centre`."""
    return np.asarray(points - np.round((points[:, :1] - centre) / 360) * [360, 0])


def _pixel_size_in(box: Box, grid: Grid) -> float:
    """Returns roughly the size of a grid's pixel, in the units of a box around that grid."""
    return (box[3] - box[1]) / math.hypot(grid.width, grid.height)
