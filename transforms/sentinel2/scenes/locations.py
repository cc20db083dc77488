"""Scenes, grouped by their grids into locations, and by their times into observations."""

import dataclasses
import itertools
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from schemas import splits
from schemas.errors import UsageError
from transforms.sentinel2.rasters import Grid
from transforms.sentinel2.scenes.folders import Scene
from transforms.sentinel2.scenes.headers import Header, grid_mismatch_error

_Scenes = list[tuple[Scene, Header]]
_Cell = tuple[str, int, int, int]


@dataclasses.dataclass(eq=False)
class Location:
    """`is_known`: The data set that is appended to has it."""

    grid: Grid
    scenes: _Scenes
    name: str = ""
    is_known: bool = False

    @property
    def split(self) -> str | None:
        """That of the folder in which all its scenes lie."""
        above = (splits.from_the_split_down(scene.sources[0].lineage) for scene, _ in self.scenes)
        names = {folders[0].lower() if folders else None for folders in above}
        return names.pop() if len(names) == 1 else None

    @property
    def observations(self) -> list[_Scenes]:
        """The parts of one acquisition, as a product that was cut in two has them, are one."""
        groups: dict[object, _Scenes] = {}
        for scene, header in self.scenes:
            satellite = re.match(r"S2[A-D]", scene.name)
            key = scene.date, scene.time, scene.level, satellite and satellite[0]
            groups.setdefault(key, []).append((scene, header))
        return list(groups.values())


def find_locations(scenes: _Scenes, known: Mapping[str, Grid]) -> list[Location]:
    """By name. `known` keep their names, and may have no scenes."""
    locations = [Location(grid, [], name, is_known=True) for name, grid in known.items()]
    nearby: dict[_Cell, list[Location]] = {}
    for location in locations:
        nearby.setdefault(next(_lattice_cells(location.grid)), []).append(location)
    for scene, header in scenes:
        around = [other for cell in _lattice_cells(header.grid) for other in nearby.get(cell, ())]
        own = next((other for other in around if other.grid.matches(header.grid)), None)
        if own is None:
            own = Location(header.grid, [])
            locations.append(own)
            nearby.setdefault(next(_lattice_cells(own.grid)), []).append(own)
        own.scenes.append((scene, header))
    for *pair, _ in (found for found in overlaps(locations) if found[2] > 0.5):
        # The grid that most scenes have is the right one, so that the odd scene gets named.
        odd, model = sorted(
            pair,
            key=lambda location: (
                location.is_known,
                len(location.scenes),
                -locations.index(location),
            ),
        )
        raise grid_mismatch_error(_example_file(odd), odd.grid, _example_file(model), model.grid)
    _assign_names(locations)
    return sorted(locations, key=lambda location: location.name)


def overlaps(locations: Sequence[Location]) -> Iterator[tuple[Location, Location, float]]:
    """Pairs in one reference system that share pixels, with the share of the smaller one."""
    ordered = sorted(locations, key=lambda location: (location.grid.crs, location.grid.bounds))
    for _, group in itertools.groupby(ordered, key=lambda location: location.grid.crs):
        own = list(group)
        low, high = np.hsplit(np.array([location.grid.bounds for location in own]), 2)
        areas, stops = (high - low).prod(1), np.searchsorted(low[:, 0], high[:, 0])
        for index, location in enumerate(own):
            rest = slice(index + 1, stops[index])
            sides = np.minimum(high[index], high[rest]) - np.maximum(low[index], low[rest])
            for other in np.flatnonzero((sides > location.grid.pixel_size / 2).all(1)).tolist():
                smaller = min(areas[index], areas[rest][other])
                yield location, own[index + 1 + other], sides[other].prod() / smaller


def _example_file(location: Location) -> str:
    if not location.scenes:
        return f"the data set's location {location.name}"
    files = location.scenes[0][0].files
    return files.get("B2", next(iter(files.values()))).path


def _lattice_cells(grid: Grid) -> Iterator[_Cell]:
    """Its own cell of a lattice that fits its size, and then those around it."""
    west, south, east, north = grid.bounds
    power = math.ceil(math.log2(max(east - west, north - south)))
    for size, across, up in itertools.product((0, -1, 1), repeat=3):
        side = 2.0 ** (power + size)
        x, y = (west + east) / 2 // side, (south + north) / 2 // side
        yield grid.crs, power + size, int(x) + across, int(y) + up


def _assign_names(locations: Sequence[Location]) -> None:
    """By the first of its candidates that no other location has."""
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
    """The folder around its scenes, its MGRS tile, a name that is more than a date, its corner."""
    scenes = [scene for scene, _ in location.scenes]
    folders = set(map(_folder_of, scenes))
    tiles = {
        (re.findall(r"(?<![A-Za-z\d])T?(\d\d[A-Z]{3})(?![A-Z\d])", s.name) or [""])[0]
        for s in scenes
    }
    names = {scene.name if re.search("[A-SU-Za-z]", scene.name) else "" for scene in scenes}
    grid = location.grid
    corner = f"{grid.srid}_{grid.terms[0]:.10g}_{grid.terms[3]:.10g}_{grid.width}x{grid.height}"
    return [*(own.pop() if len(own) == 1 else None for own in (folders, tiles, names)), corner]


def _folder_of(scene: Scene) -> str:
    """The path of the folder around it within the input, or else that folder's name."""
    source, folder = scene.sources[0], posixpath.dirname(scene.path)
    root = source.path.removesuffix(source.name)
    return folder[len(root) :] if folder.startswith(root) else posixpath.basename(folder)


def tile_rows_and_columns(location: Location, side: int) -> tuple[int, int]:
    height, width = (min(header.covered[axis] for _, header in location.scenes) for axis in (0, 1))
    if min(height, width) < side:
        raise UsageError(
            f"--tile-size {side} is more than the scenes' {width} x {height} px in {location.name}"
        )
    return height // side, width // side
