"""The base class of the jobs that pool frames into views, which are `yt8m` and `sequences`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from beam_jobs.job import Job
from schemas import limits
from schemas.errors import UsageError
from schemas.frames import POOLED_VIEWS, SHORT_VIDEO, VIEWS, Cuts, check_statistics
from schemas.options import added_option, option
from schemas.warnings import DataWarning
from transforms.frames.views import VIDEO_LENGTHS
from transforms.frames.vocabulary import read_vocabulary
from transforms.io import listing
from transforms.io.sources import Source
from transforms.io.tables import Table


class PoolingJob(Job):
    """Holds the options that say which views and statistics to make, and what the classes are."""

    default_normalize = "none"

    features: tuple[str, ...] = option(
        (), "the feature lists to keep (default: all)", metavar="NAME"
    )
    views: tuple[str, ...] = option(
        (),
        f"the views to write, among {', '.join(VIEWS)} (default: the first three)",
        metavar="VIEW",
        choices=VIEWS,
    )
    stats: tuple[str, ...] = option(
        ("mean", "std"),
        "the statistics over the frames, among mean, std, min, max, x3, std_all and topK, "
        "such as top5",
        metavar="STAT",
    )
    short_videos: str = option(
        "whole",
        "whether a video that is too short to cut goes whole into each half and part, or is "
        "skipped there",
        choices=("whole", "skip"),
    )
    vocabulary: str | None = option(None, "a table of class names", metavar="FILE", path=True)

    parts: int | None = added_option(
        None,
        "add the views part0, part1 and so on, which cut each video into this many equal parts",
        metavar="K",
        minimum=2,
        maximum=100,
    )
    short_video_frames: int = added_option(
        SHORT_VIDEO, "a video of this many frames or fewer is not halved", metavar="N", minimum=1
    )
    num_classes: int | None = added_option(
        None,
        "the number of classes, if the labels are indices and there is no vocabulary",
        metavar="N",
        minimum=1,
        maximum=limits.LABEL,
        serving=False,
    )

    def check(self) -> None:
        """Raises `ValueError` if an option has a value that the job cannot use."""
        super().check()
        check_statistics(self.stats)
        if not self.stats:
            raise ValueError("--stats needs the name of at least one statistic")

    def expected_splits(self) -> Sequence[str]:
        """Returns the splits, or patterns of splits, that the options ask to have records."""
        views = self._views if self.views or self._cuts.skip_short else ()
        return [*(f"*/{view}" for view in views), *super().expected_splits()]

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
        """Yields a warning if most videos are so short that their views are all the same."""
        lengths = seen.get(VIDEO_LENGTHS, Counter())
        copies = len({*self._views} & {*POOLED_VIEWS})
        if self.short_videos == "whole" and copies > 1 and lengths["short"] > lengths["long"]:
            message = (
                f"{lengths['short']:,} of {lengths.total():,} videos have "
                f"{self._cuts.short_frames} frames or fewer, so each half is the whole video, and "
                f"train/* has them {copies} times. Pass --views all, or --short-videos skip. To "
                "halve them, lower --short-video-frames."
            )
            yield DataWarning("identical_views", message, lengths["short"])

    @property
    def _cuts(self) -> Cuts:
        options = self._options
        return Cuts(options.short_video_frames, options.parts or 0, self.short_videos == "skip")

    @property
    def _views(self) -> Sequence[str]:
        return (*(self.views or POOLED_VIEWS), *self._cuts.part_views)

    def _read_vocabulary(self) -> tuple[list[str] | None, list[Source], list[DataWarning]]:
        """Returns the classes of `--vocabulary`, its file, and the warnings about that file."""
        if not self.vocabulary:
            return None, [], []
        source = listing.single_file(self.vocabulary, "--vocabulary")
        table = Table(source, self._options.encoding)
        classes = read_vocabulary(table)
        if self._options.num_classes not in (None, len(classes)):
            raise UsageError(
                f"--num-classes is {self._options.num_classes}, and {source} has "
                f"{len(classes):,} classes. Leave out --num-classes."
            )
        return classes, [source], list(table.warnings)
