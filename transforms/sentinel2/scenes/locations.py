"""Scenes, grouped by their grids into locations, and by their times into observations."""

import dataclasses
import itertools
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from transforms.sentinel2.grid import Grid
from transforms.sentinel2.scenes.folders import Scene
from transforms.sentinel2.scenes.headers import Header, another_grid

_Scenes = list[tuple[Scene, Header]]
_Cell = tuple[str, int, int, int]


@dataclasses.dataclass
class Location:
    """`is_known`: The data set that is appended to has it."""

    grid: Grid
    scenes: _Scenes
    name: str = ""
    is_known: bool = False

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
    """Those that have scenes, by name. `known` keep their names."""
    locations = [Location(grid, [], name, is_known=True) for name, grid in known.items()]
    nearby: dict[_Cell, list[Location]] = {}
    for location in locations:
        nearby.setdefault(next(_cells(location.grid)), []).append(location)
    clashes = []
    for scene, header in scenes:
        around = [other for cell in _cells(header.grid) for other in nearby.get(cell, ())]
        own = next((other for other in around if other.grid.is_like(header.grid)), None)
        if own is None:
            own = Location(header.grid, [])
            locations.append(own)
            nearby.setdefault(next(_cells(own.grid)), []).append(own)
            clashes += [(other, own) for other in around if other.grid.overlap(own.grid) > 0.5]
        own.scenes.append((scene, header))
    for pair in clashes:
        # The grid that most scenes have is the right one, so that the odd scene gets named.
        odd, model = sorted(pair, key=lambda it: (it.is_known, len(it.scenes), it is pair[0]))
        raise another_grid(_example(odd), odd.grid, _example(model), model.grid)
    _name(locations)
    return sorted((it for it in locations if it.scenes), key=lambda it: it.name)


def _example(location: Location) -> str:
    if not location.scenes:
        return f"the data set's location {location.name}"
    files = location.scenes[0][0].files
    return files.get("B2", next(iter(files.values()))).path


def _cells(grid: Grid) -> Iterator[_Cell]:
    """Its own cell of a lattice that fits its size, and then all in which a rival may lie."""
    west, south, east, north = grid.bounds
    power = math.ceil(math.log2(max(east - west, north - south)))
    for size, across, up in itertools.product((0, -1, 1), repeat=3):
        side = 2.0 ** (power + size)
        x, y = (west + east) / 2 // side, (south + north) / 2 // side
        yield grid.crs, power + size, int(x) + across, int(y) + up


def _name(locations: Sequence[Location]) -> None:
    """By the first of its candidates that no other location has."""
    taken = {location.name for location in locations}
    candidates = {id(it): _candidates(it) for it in locations if not it.name}
    for rank in range(4):
        counts = Counter(names[rank] for names in candidates.values())
        for location in (location for location in locations if not location.name):
            name = candidates[id(location)][rank]
            if name and name not in taken and (counts[name] == 1 or rank == 3):
                location.name = name
                taken.add(name)


def _candidates(location: Location) -> list[str | None]:
    """The folder around its scenes, its MGRS tile, its only scene's name, and its corner."""
    scenes = [scene for scene, _ in location.scenes]
    folders = {posixpath.basename(posixpath.dirname(scene.path)) for scene in scenes}
    tiles = {
        (re.findall(r"(?<![A-Za-z\d])T?(\d\d[A-Z]{3})(?![A-Z\d])", s.name) or [""])[0]
        for s in scenes
    }
    names = {scene.name for scene in scenes}
    grid = location.grid
    corner = f"{grid.srid}_{grid.terms[0]:.10g}_{grid.terms[3]:.10g}_{grid.width}x{grid.height}"
    return [*(own.pop() if len(own) == 1 else None for own in (folders, tiles, names)), corner]
