"""Reads STAC items, item collections and static catalogs, and finds the file of each band.

pystac is an optional dependency, so it is imported only when the input holds a STAC file.
"""

import contextlib
import datetime
import json
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from schemas import limits, sentinel2
from schemas.errors import JobError, UsageError, first_few
from schemas.warnings import DataWarning
from shardmill import storage
from transforms.io.sources import Source

ALL_BANDS = "*"  # This is the key in a scene's `files` of a file that holds all the bands.
DATE_SOURCE = "the STAC item"
_COMMON_NAMES = {
    **{"coastal": "B1", "blue": "B2", "green": "B3", "red": "B4", "nir": "B8", "nir08": "B8A"},
    **{"rededge1": "B5", "rededge2": "B6", "rededge3": "B7", "nir09": "B9", "cirrus": "B10"},
    **{"rededge071": "B5", "rededge075": "B6", "rededge078": "B7"},
    **{"swir16": "B11", "swir22": "B12"},
}
_PICTURE_ROLES = {"visual", "overview", "thumbnail"}
_OFFSET_PROPERTIES = ("processing_baseline", "processing:version", "boa_offset_applied")


class StatedBand(NamedTuple):
    """What an item says about one band of an asset. A field is None if the item does not say."""

    name: str | None
    scale: float | None
    offset: float | None
    nodata: float | None


class Item(NamedTuple):
    """A STAC item, reduced to what the job needs.

    Attributes:
        time: The time of the acquisition, in UTC.
        files: The asset of each band, or one asset under the key `ALL_BANDS`.
        stated: What the item says about the bands of each asset, by the same keys as `files`.
        asset_paths: The paths of all the item's assets, including those that hold no band.
        facts: A small JSON file in memory, which has everything in the item that affects a record.
            A rerun compares this file, because signatures and other items change with every search.
        documents: The paths of the STAC files that led to the item. The last one holds the item.
        matched: How many items the search found, if the file that holds the item says so.
        has_next: Whether that file links to a next page.
    """

    id: str
    time: datetime.datetime
    files: dict[str, Source]
    stated: dict[str, list[StatedBand]]
    asset_paths: set[str]
    facts: Source
    documents: Sequence[str]
    matched: int | None = None
    has_next: bool = False

    @property
    def offset(self) -> int | None:
        """Returns the offset in steps of 0.0001, if the spectral bands that state one agree."""
        offsets = {
            round(band.offset / band.scale)
            for bands in self.stated.values()
            for band in bands
            if band.scale == sentinel2.REFLECTANCE_SCALE and band.offset is not None
        }
        return offsets.pop() if len(offsets) == 1 else None


def is_stac(source: Source) -> bool:
    """Returns whether a file is a STAC item, an item collection or a catalog."""
    is_json = source.file_name.lower().endswith((".json", ".geojson"))
    return is_json and source.size <= limits.MEMBER and b'"stac_version"' in source.read()


def read_items(files: Sequence[Source], passed_over: set[str]) -> list[Item]:
    """Returns each item that the STAC files among `files` hold or lead to, only once.

    The files at the paths `passed_over` are not read. No asset is opened or looked up.
    """
    visited, items = set(passed_over), dict[object, Item]()
    # Catalogs lie above their items, and must come first to be counted among the items' documents.
    for source in sorted(files, key=lambda source: source.path.count("/")):
        if source.path not in visited and is_stac(source):
            for item in _items_at([source.path], source, visited):
                key = item.id, *(asset.path for asset in item.files.values())
                if key in items:
                    item = item._replace(documents=[*items[key].documents, *item.documents])
                items[key] = item
    return list(items.values())


def items_in(source: Source) -> list[Item]:
    """Returns the items that a file itself holds. A catalog's links are not followed."""
    if is_stac(source) and re.search(rb'"type"\s*:\s*"Feature"', source.read()):
        return list(_items_at([source.path], source, set()))
    return []


def page_warning(item: Item, num_items: int) -> DataWarning | None:
    """Returns a warning if an item is from a search that found more than the input's items."""
    # Some services link to a next page even from the last one, so their count is trusted first.
    if item.matched is None and item.has_next:
        evidence = "links to a next page"
    elif item.matched is not None and item.matched > num_items:
        evidence = f"found {item.matched:,} items, of which the input has {num_items:,}"
    else:
        return None
    message = (
        f"{item.documents[-1]} is one page of a search that {evidence}. The job fetches no other "
        "pages. Save the whole search, as item_collection() of pystac-client does."
    )
    return DataWarning("partial_search", message)


def look_up_assets(items: Sequence[Item]) -> None:
    """Gives each asset its size and time. A missing asset is an error only once it is opened."""

    def look_up(asset: Source) -> None:
        with contextlib.suppress(PermissionError), storage.signatures_hidden(asset.address):
            if entry := storage.entry(asset.address):
                asset.size, asset.modified = entry.size, entry.modified

    with storage.InheritingThreadPool(16) as pool:
        list(pool.map(look_up, (asset for item in items for asset in item.files.values())))


def _items_at(addresses: list[str], given: Source, visited: set[str]) -> Iterator[Item]:
    """Yields the items in or below the last of `addresses`, which lead there from the file `given`.

    Only links to children and items are followed. pystac's own walk would also fetch the root
    catalog, which for a saved search is the live service.
    """
    address = addresses[-1]
    path = storage.without_signatures(address)
    if path in visited:
        return
    visited.add(path)
    try:
        import pystac
    except ImportError:
        raise UsageError(
            "STAC input needs pystac. Install shardmill with its extra: "
            "pip install '.[geotiff]' in a checkout, or pip install pystac."
        ) from None
    with storage.signatures_hidden(address):
        text = storage.read(address)
    links, where = [], ""
    try:
        content = json.loads(text)
        if content["type"] in ("Feature", "FeatureCollection"):
            matched = content.get("numberMatched", (content.get("context") or {}).get("matched"))
            matched = None if matched is None else int(matched)
            rels = [link.get("rel") for link in content.get("links") or ()]
            has_next = "features" in content and "next" in rels
            for number, feature in enumerate(content.get("features", [content]), 1):
                where = f", in the item {feature.get('id', number)}"
                item = _reduced(pystac.Item.from_dict(feature), addresses, given)
                yield item._replace(matched=matched, has_next=has_next)
        else:
            kind = pystac.Collection if content["type"] == "Collection" else pystac.Catalog
            links = [
                link for link in kind.from_dict(content).links if link.rel in ("child", "item")
            ]
    except (ValueError, KeyError, TypeError, AttributeError, pystac.STACError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise JobError(f"{path} is not valid STAC: {cause.rstrip('.')}{where}.") from None
    except pystac.STACTypeError:
        raise JobError(f"{path} is not a STAC item, item collection or catalog.") from None
    for link in links:
        yield from _items_at([*addresses, _resolved(str(link.target), address)], given, visited)


def _resolved(href: str, document: str) -> str:
    """Returns the whole path or URL for a link in the STAC file at `document`."""
    href = storage.plain_path(href)
    if not storage.is_local(href):
        return href
    if storage.is_local(document):
        return posixpath.normpath(posixpath.join(posixpath.dirname(document), href))
    from pystac.utils import make_absolute_href

    relative, mark, query = href.partition("?")
    return make_absolute_href(relative, storage.without_signatures(document)) + mark + query


def _reduced(item: Any, addresses: Sequence[str], given: Source) -> Item:
    """Returns the `Item` for a `pystac.Item`, which is in the file at the last of `addresses`."""
    documents = [storage.without_signatures(address) for address in addresses]
    where = f"{documents[-1]}: the item {item.id}"
    platform = item.properties.get("platform") or item.properties.get("constellation")
    if platform and not re.search(r"sentinel.?2|^s2", platform, re.IGNORECASE):
        raise JobError(f"{where} is from {platform}, and this job reads only Sentinel-2.")
    chosen = _assets_by_band(item)
    if not chosen.keys() - {sentinel2.SCL}:
        raise JobError(
            f"{where} has no asset whose eo:bands name a band of Sentinel-2, such as B04. Its "
            f"assets are: {first_few(item.assets)}"
        )
    time = item.datetime or item.common_metadata.start_datetime
    time = time.astimezone(datetime.UTC) if time.tzinfo else time
    hrefs = {key: _resolved(asset.href, addresses[-1]) for key, asset in item.assets.items()}
    files = {}
    for band, key in chosen.items():
        path = storage.without_signatures(hrefs[key])
        details = None if path == hrefs[key] else {"signed_url": hrefs[key]}
        files[band] = Source(f"{item.id}/{key}", path, 0, details=details, above=given.lineage)
    stated = {band: _stated_bands(item, key) for band, key in chosen.items()}
    facts = {
        key: value for key, value in item.properties.items() if key.endswith(_OFFSET_PROPERTIES)
    }
    data = json.dumps(facts | {"time": time.isoformat(), "bands": stated}, sort_keys=True).encode()
    # A rerun knows a file without a digest by its size and time, so a checksum stands for the time.
    source = Source(DATE_SOURCE, f"{DATE_SOURCE} {item.id}", len(data), zlib.crc32(data), data=data)
    paths = {storage.without_signatures(href) for href in hrefs.values()}
    return Item(item.id, time, files, stated, paths, source, documents)


def _assets_by_band(item: Any) -> dict[str, str]:
    """Returns the key of the asset to read for each band, or of one asset with many bands.

    An item may offer a band several times. The copy with the band's own resolution is best, and a
    GeoTIFF is better than a JPEG 2000 file.
    """
    ranked = []
    for key, asset in item.assets.items():
        names = [band.name for band in _stated_bands(item, key)]
        if not any(names) or _PICTURE_ROLES.intersection(asset.roles or ()):
            continue
        band = str(names[0]) if len(names) == 1 else ALL_BANDS
        meters = 10 * sentinel2.FACTORS.get(band, 2)
        misfit = abs((asset.extra_fields.get("gsd") or meters) - meters)
        is_jp2 = storage.without_signatures(asset.href).lower().endswith(".jp2")
        ranked.append((-len(names), misfit, is_jp2, len(key), key, band))
    best = {band: key for *_, key, band in sorted(ranked, reverse=True)}
    if best.keys() - {ALL_BANDS, sentinel2.SCL}:
        return {band: best[band] for band in (*sentinel2.FACTORS, sentinel2.SCL) if band in best}
    return {ALL_BANDS: best[ALL_BANDS]} if ALL_BANDS in best else {}


def _stated_bands(item: Any, key: str) -> list[StatedBand]:
    """Returns the bands of an asset, from `eo:bands` and `raster:bands` or STAC 1.1's `bands`."""
    asset = item.assets[key]
    fields = asset.to_dict()
    lists = [fields.get(name) or [] for name in ("eo:bands", "raster:bands", "bands")]
    # Earth Search has taken the offset off such GeoTIFFs, but still states it in `raster:bands`.
    is_applied = ".jp2" not in asset.href.lower() and any(
        value is True for name, value in item.properties.items() if name.endswith("offset_applied")
    )
    bands = []
    for index in range(max(1, *map(len, lists))):
        layers = [fields, *(entries[index] for entries in lists if index < len(entries))]
        band = {name.rpartition(":")[2]: value for own in layers for name, value in own.items()}
        scale, offset, nodata = (_number(band, name) for name in ("scale", "offset", "nodata"))
        words = [band[name] for name in ("name", "common_name") if band.get(name)]
        # The scene classification is no spectral band, so usually only its key names it.
        if not words:
            words = [re.sub(r"[_-](\d0m|jp2)$", "", key)]
        names = (sentinel2.band_name(word) or _COMMON_NAMES.get(word.lower()) for word in words)
        name = next(filter(None, names), None)
        bands.append(StatedBand(name, scale, 0.0 if is_applied else offset, nodata))
    return bands


def _number(band: Mapping[str, Any], name: str) -> float | None:
    return None if band.get(name) is None else float(band[name])
