"""Groups scenes into locations by their grids, and into observations by their times."""

import dataclasses
import itertools
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from schemas import splits
from transforms.sentinel2 import reprojection
from transforms.sentinel2.rasters import Grid
from transforms.sentinel2.scenes.folders import Scene
from transforms.sentinel2.scenes.headers import Header, grid_mismatch_error

_MGRS_TILE = re.compile(r"(?<![A-Za-z\d])T?(\d\d[A-Z]{3})(?![A-Z\d])")  # An example is T32UPU.

_Scenes = list[tuple[Scene, Header]]
_Cell = tuple[str, int, int, int]  # The reference system, the log2 of the side, the column and row.


@dataclasses.dataclass(eq=False)
class Location:
    """An area on the ground, with all the scenes that share its pixel grid.

    Attributes:
        grid: The grid at 10 m.
        scenes: Each scene with its header, in date order.
        name: The value of the feature `location` in the records.
        is_known: Whether the run appends to a data set that already has this location.
    """

    grid: Grid
    scenes: _Scenes
    name: str = ""
    is_known: bool = False

    @property
    def split(self) -> str | None:
        """Returns the name of the split folder, such as `test`, if all the scenes lie in one."""
        above = (splits.from_the_split_down(scene.sources[0].lineage) for scene, _ in self.scenes)
        names = {folders[0].lower() if folders else None for folders in above}
        return names.pop() if len(names) == 1 else None

    @property
    def observations(self) -> list[_Scenes]:
        """Returns the scenes of each observation, in date order.

        One acquisition may be delivered as several products. Scenes of the same satellite, level,
        date and time are therefore the parts of one observation.
        """
        groups: dict[object, _Scenes] = {}
        for scene, header in self.scenes:
            satellite = re.match(r"S2[A-D]", scene.name)
            key = scene.date, scene.time, scene.level, satellite and satellite[0]
            groups.setdefault(key, []).append((scene, header))
        return list(groups.values())


def find_locations(scenes: _Scenes, known: Mapping[str, Grid]) -> list[Location]:
    """Groups scenes by their grids, and returns the locations in the order of their names.

    Args:
        scenes: Each scene with its header, in date order.
        known: The grid of each location that the data set already has, by name. These locations
            keep their names, and are returned even if they have no scenes now.

    Raises:
        JobError: Two different grids share more than half of the smaller grid's area.
    """
    locations = [Location(grid, [], name, is_known=True) for name, grid in known.items()]
    by_cell: dict[_Cell, list[Location]] = {}
    for location in locations:
        by_cell.setdefault(next(_lattice_cells(location.grid)), []).append(location)
    for scene, header in scenes:
        nearby = [other for cell in _lattice_cells(header.grid) for other in by_cell.get(cell, ())]
        match = next((other for other in nearby if other.grid.matches(header.grid)), None)
        if match is None:
            match = Location(header.grid, [])
            locations.append(match)
            by_cell.setdefault(next(_lattice_cells(match.grid)), []).append(match)
        match.scenes.append((scene, header))

    def credibility(location: Location) -> tuple[bool, int, int]:
        return location.is_known, len(location.scenes), -locations.index(location)

    for first, second, share in overlaps(locations):
        # Neighbouring UTM zones deliver the same ground twice, which is no mistake.
        if share > 0.5 and first.grid.crs == second.grid.crs:
            # The error blames the odd grid: the new one, or else the one with fewer scenes.
            odd, usual = sorted((first, second), key=credibility)
            raise grid_mismatch_error(
                _example_file(odd), odd.grid, _example_file(usual), usual.grid
            )
    _assign_names(locations)
    return sorted(locations, key=lambda location: location.name)


def overlaps(locations: Sequence[Location]) -> Iterator[tuple[Location, Location, float]]:
    """Yields each pair of overlapping locations, and the share of the smaller that is overlapped.

    A location without a reference system is compared only with others that have none.
    """
    systems = sorted({location.grid.crs for location in locations})
    for crs in systems:
        group = [location for location in locations if location.grid.crs == crs]
        for first, second in _meeting(group, [location.grid.bounds for location in group]):
            if share := _shared(first.grid, second.grid):
                yield first, second, share
    if sum(map(bool, systems)) > 1:
        placed = [location for location in locations if location.grid.crs]
        bounds = [reprojection.bounds_in_degrees(location.grid) for location in placed]
        for first, second in _meeting(placed, bounds):
            if first.grid.crs != second.grid.crs and (share := _shared(first.grid, second.grid)):
                yield first, second, share


def _meeting(
    locations: Sequence[Location], bounds: Sequence[Sequence[float]]
) -> Iterator[tuple[Location, Location]]:
    """Yields each pair of locations whose west, south, east and north `bounds` overlap."""
    order = sorted(range(len(locations)), key=lambda index: tuple(bounds[index]))
    west, south, east, north = np.array(bounds)[order].T
    # A location is compared only with the following locations that start before its east edge.
    for index in range(len(order)):
        rest = np.arange(index + 1, np.searchsorted(west, east[index]))
        for other in rest[(south[rest] < north[index]) & (north[rest] > south[index])]:
            yield locations[order[index]], locations[order[other]]


def _shared(first: Grid, second: Grid) -> float:
    """Returns the share of the smaller grid that the other covers. Half a pixel does not count."""
    is_rotated = any(grid.terms[2] or grid.terms[4] for grid in (first, second))
    if is_rotated or first.crs != second.crs:
        smaller, larger = sorted((first, second), key=lambda grid: grid.width * grid.height)
        return reprojection.share_within(smaller, larger)
    # `low` has each grid's west and south edges, and `high` its east and north edges.
    low, high = np.hsplit(np.array([first.bounds, second.bounds]), 2)
    sides = high.min(0) - low.max(0)
    if sides.min() <= first.pixel_size / 2:
        return 0.0
    return float(sides.prod() / (high - low).prod(1).min())


def _example_file(location: Location) -> str:
    """Returns the path of a file that stands for a location in an error message."""
    if not location.scenes:
        return f"the data set's location {location.name}"
    files = location.scenes[0][0].files
    return files.get("B2", next(iter(files.values()))).path


def _lattice_cells(grid: Grid) -> Iterator[_Cell]:
    """Yields the lattice cell that holds a grid's centre, and then the neighbouring cells.

    The cells are squares of about the grid's size, and the neighbours include cells of half and of
    twice that side. A matching grid lies in one of these cells, so a scene need not be compared
    with every location.
    """
    west, south, east, north = grid.bounds
    power = math.ceil(math.log2(max(east - west, north - south)))
    for size, across, up in itertools.product((0, -1, 1), repeat=3):
        side = 2.0 ** (power + size)
        x, y = (west + east) / 2 // side, (south + north) / 2 // side
        yield grid.crs, power + size, int(x) + across, int(y) + up


def _assign_names(locations: Sequence[Location]) -> None:
    """Gives each unnamed location the first of its candidate names that is not ambiguous."""
    taken = {location.name for location in locations}
    candidates = {
        id(location): _candidate_names(location) for location in locations if not location.name
    }
    for rank in range(4):
        counts = Counter(names[rank] for names in candidates.values())
        for location in (location for location in locations if not location.name):
            name = candidates[id(location)][rank]
            if name and name not in taken and (counts[name] == 1 or rank == 3):
                location.name = name
                taken.add(name)


def _candidate_names(location: Location) -> list[str | None]:
    """Returns four possible names for a location, with the best first.

    They are the folder around its scenes, its MGRS tile, the scenes' name if that is more than a
    date, and the position of its corner. A candidate is None if the scenes disagree on it.
    """
    folders, mgrs_tiles, names = set(), set(), set()
    for scene, _ in location.scenes:
        folders.add(_folder_of(scene))
        mgrs_tile = _MGRS_TILE.search(scene.name)
        mgrs_tiles.add(mgrs_tile[1] if mgrs_tile else "")
        # The only letter in a date with a time is T.
        names.add(scene.name if re.search("[A-SU-Za-z]", scene.name) else "")
    agreed = [found.pop() if len(found) == 1 else None for found in (folders, mgrs_tiles, names)]
    grid = location.grid
    corner = f"{grid.srid}_{grid.terms[0]:.10g}_{grid.terms[3]:.10g}_{grid.width}x{grid.height}"
    return [*agreed, corner]


def _folder_of(scene: Scene) -> str:
    """Returns the folder around a scene, as a path within the input or else as a bare name."""
    source, folder = scene.sources[0], posixpath.dirname(scene.path)
    root = source.path.removesuffix(source.name)
    return folder[len(root) :] if folder.startswith(root) else posixpath.basename(folder)
