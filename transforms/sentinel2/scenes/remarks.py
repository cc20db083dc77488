"""The notices and warnings that follow from the scenes' plan."""

from collections.abc import Iterator, Sequence

from schemas import sentinel2, splits
from schemas.errors import counted, first_few
from schemas.warnings import DataWarning
from shardmill.format.split_patterns import is_training
from transforms.sentinel2.options import SceneOptions
from transforms.sentinel2.scenes.bands import Bands
from transforms.sentinel2.scenes.locations import Location, overlaps, tiles_of


def notices(
    job: SceneOptions, bands: Bands, locations: Sequence[Location], new: Sequence[Location]
) -> Iterator[str]:
    if len(locations) > 1:
        yield f"{counted(len(locations), 'location')}: {first_few(it.name for it in locations)}"
    if old := [location.name for location in locations if location.is_known]:
        yield f"{counted(len(old), 'location')} went in before: {first_few(old)}"
    edges: dict[tuple[int, int], list[str]] = {}
    for location in new:
        rows, columns = tiles_of(location, job.tile_size)
        edge = (
            location.grid.width - columns * job.tile_size,
            location.grid.height - rows * job.tile_size,
        )
        edges.setdefault(edge, []).append(location.name)
    for (right, bottom), names in [item for item in edges.items() if any(item[0])][:3]:
        where = f" of {first_few(names)}" if len(locations) > 1 else ""
        yield (
            f"edge pixels that fill no tile are left out: {right} columns on the right "
            f"and {bottom} rows at the bottom{where}"
        )
    optional = sentinel2.OPTIONAL_BAND
    lacking = [
        scene.name for it in new for scene, header in it.scenes if optional not in header.bands
    ]
    if lacking and optional in bands.spectral:
        yield f"B10 is no-data where a scene lacks it, as Level-2A does: {first_few(lacking)}"
    if joined := [" + ".join(s.name for s, _ in o) for it in new for o in it.observations if o[1:]]:
        yield f"parts of one acquisition, joined into one observation: {first_few(joined)}"


def warnings(locations: Sequence[Location], unlisted: Sequence[str]) -> Iterator[DataWarning]:
    mixed = []
    for location in locations:
        levels = {scene.level: scene.name for scene, _ in location.scenes}
        if "1C" in levels and "2A" in levels:
            mixed.append(f"{location.name} ({levels['1C']} and {levels['2A']})")
    if mixed:
        message = (
            f"Level-1C and Level-2A are in one series: {first_few(mixed)}. Their reflectances differ by "
            "the atmosphere. Keep to one level."
        )
        yield DataWarning("mixed_levels", message, len(mixed))
    if unlisted:
        message = f"the list of classes lacks {first_few(unlisted)}, which became -1. Add them to --classes."
        yield DataWarning("unlisted_labels", message, len(unlisted))


def leaks(job: SceneOptions, locations: Sequence[Location]) -> Iterator[DataWarning]:
    assigned = splits.parse_assignments(job.assign)

    def is_for_training(it: Location) -> bool:
        return is_training(splits.of_group(it.split or "train", it.name, assigned, job.holdout))

    pairs = [
        f"{a.name} and {b.name} ({share:.0%})"
        for a, b, share in overlaps(locations)
        if not (a.is_known and b.is_known) and is_for_training(a) != is_for_training(b)
    ]
    if pairs:
        message = (
            f"{first_few(pairs)}: locations that overlap are in a training and in an evaluation split. "
            "Put them into one with --assign."
        )
        yield DataWarning("leak", message, len(pairs))
