"""`ReadVideos`: frame-level YouTube-8M or AudioSet as a source."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import apache_beam as beam

from beam_jobs.ptransforms.read_records import ReadRecords
from beam_jobs.yt8m import Yt8m
from schemas.errors import UsageError, first_few
from shardmill.locations import PathLike
from transforms.records.elements import schema_of, with_schema


class ReadVideos(ReadRecords):
    """Gives `(split, video)`: `id`, `labels`, `num_frames`, and uint8 [frames, size] for each list.

    Args:
        options: Of `shardmill yt8m`: `split`, `features`, `quantized_range`, `vocabulary`,
            `holdout` and `sample`.
    """

    def __init__(self, input: PathLike | Sequence[PathLike], **options: Any) -> None:
        if wrong := sorted({"views", "stats", "short_videos"} & {*options}):
            raise UsageError(f"ReadVideos gives whole videos. PoolFrames takes {first_few(wrong)}.")
        super().__init__(Yt8m, input=input, views="frames", **options)

    def expand(self, begin: Any) -> Any:
        frames, rejected = self._decoded(begin, checks_whole=False)  # yt8m only judges its views
        schema = schema_of(frames, None, "ReadVideos")
        schema = dataclasses.replace(schema, groups={"*": schema.groups["*/frames"]})
        return self.outputs(with_schema(frames | beam.Map(_without_view), schema), rejected)


def _without_view(element: Any) -> Any:
    return element[0].removesuffix("/frames"), element[1]
