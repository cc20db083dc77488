"""Defines `shardmill yt8m`, the job for YouTube-8M and AudioSet."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from beam_jobs.job import Job, Plan
from schemas import splits, yt8m
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, first_few
from schemas.frames import (
    POOLED_VIEWS,
    SHORT_VIDEO,
    VIEWS,
    check_statistics,
    dequantization,
    frame_level_groups,
    pooled_list,
)
from schemas.options import added_option, option
from schemas.warnings import DataWarning
from shardmill.format.file_kinds import advice_for
from shardmill.format.records import framed
from shardmill.format.split_patterns import is_training
from transforms.decode.decoder import Batch
from transforms.frames.views import VIDEO_LENGTHS, ViewMaker
from transforms.frames.vocabulary import read_vocabulary
from transforms.io import listing, tfrecord_input
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.io.tables import Table
from transforms.yt8m.videos import Layout, learn_layout, parse_video

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd

# This matches a folder that is named for a date, such as 2026-03-01, 20260301, 01.03.2026 or
# 2026-03, and also the `01` of 2026/03/01.
_DATE = re.compile(r"(19|20)\d\d[-_.]?[01]\d|\d\d?[-_.]\d\d?[-_.](19|20)\d\d|^\d\d$")


class Yt8m(Job):
    """Turns frame-level YouTube-8M or AudioSet into video-level records.

    The job computes statistics over each video's frames, such as `mean_rgb`. Each view of the
    videos becomes a split of its own, such as `train/all` and `train/first_half`. The job also
    takes the options that every job shares, such as `input` and `output`.

        summary = Yt8m(input="frames", output="out/yt8m", stats=["mean", "top5"]).run()

    Args:
        split: The split of all input. Without it, the names of the files and folders decide.
        features: The feature lists to keep, such as `rgb`. Without it, all lists are kept.
        views: The views to write. The default is `all`, `first_half` and `second_half`. The view
            `frames` keeps the frames, and `segments` pools each rated segment.
        stats: The statistics to compute, among `mean`, `std`, `min`, `max`, `x3`, `std_all` and
            `topK`, such as `top5`.
        quantized_range: The low and high end of the values that the bytes 0 to 255 stand for.
        short_videos: With `whole`, each half of a video of 10 frames or fewer is the whole video.
            With `skip`, such a video is left out of the halves.
        vocabulary: The path of a table of class names, with the columns Index and Name.
        holdout: Shares of the training videos to move to other splits, such as `eval=0.1`. A hash
            of the id decides, so all views of a video stay together.
    """

    name = "yt8m"
    default_normalize = "none"

    split: str | None = option(
        None, "the split of all input (default: from file or folder names)", metavar="NAME"
    )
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
    quantized_range: tuple[float, float] = option(
        (-2.0, 2.0),
        "the range of values that the bytes 0 to 255 stand for",
        metavar=("LO", "HI"),
        minimum=-1e30,
        maximum=1e30,
    )
    short_videos: str = option(
        "whole",
        "whether a video of 10 frames or fewer goes whole into each half, or is skipped there",
        choices=("whole", "skip"),
    )
    vocabulary: str | None = option(None, "a table of class names", metavar="FILE", path=True)

    holdout: tuple[str, ...] = added_option(
        (),
        "move shares of the training videos, by id, to other splits, such as eval=0.1",
        metavar="NAME=SHARE",
        serving=False,
    )

    def check(self) -> None:
        """Raises `ValueError` if an option has a value that the job cannot use."""
        splits.parse_holdout(self._options.holdout)
        check_statistics(self.stats)
        if not self.stats:
            raise ValueError("--stats needs the name of at least one statistic")
        if not self.quantized_range[0] < self.quantized_range[1]:
            raise ValueError("--quantized-range: LO must be below HI")
        if self.split:
            splits.checked(self.split)

    def plan(self) -> Plan:
        """Lists the input files, and learns the schema from their first records."""
        named, found = listing.list_inputs(self.input, self.output)
        files = listing.in_order([*named, *filter(self.takes, found)])
        if not files:
            names = first_few(source.name for source in found)
            raise JobError(
                f"{first_few(self.input)}: no file is named *.tfrecord*. There are: {names}"
                + advice_for(source.path for source in found)
            )
        if not self.split:
            tfrecord_input.note_data_set_splits(files)
        for source in files:
            try:
                splits.checked(self._split_of(source))
            except ValueError as error:
                raise UsageError(f"{source}: {error}. Name the split with --split.") from None

        layout = learn_layout(
            [s for s in files if not self.is_too_young(s)] or files, self.features
        )
        if layout.frame_level:
            groups = frame_level_groups(
                layout.sizes,
                yt8m.context_features(layout.clip_times),
                self._views,
                self.stats,
                self.quantized_range,
            )
            lists = list(layout.sizes)
        else:
            self._check_video_level(files[0])
            groups = yt8m.video_level_groups(layout.sizes, layout.clip_times)
            lists = [pooled_list(name) or name for name in layout.sizes]
        side_files = (
            [listing.single_file(self.vocabulary, "--vocabulary")] if self.vocabulary else []
        )
        vocabulary = Table(side_files[0], self._options.encoding) if side_files else None
        schema = Schema(
            groups,
            classes=read_vocabulary(vocabulary) if vocabulary else None,
            num_classes=yt8m.known_class_count(layout.id_key, lists),
            details=layout.to_details(),
            id_feature="id",
        )
        unused = [source for source in found if not self.takes(source)]
        paths = {source.path for source in files}
        plain_copies = [source for source in files if f"{source.path}.gz" in paths]
        notices = (
            [f"both the plain file and its .gz are read: {first_few(plain_copies)}"]
            if plain_copies
            else []
        )
        parts, warnings = list(tfrecord_input.divided(files)), list(self._split_warnings(files))
        warnings += vocabulary.warnings if vocabulary else []
        return Plan(parts, schema, side_files, unused, notices, warnings=warnings)

    def expected_splits(self) -> Sequence[str]:
        """Returns the splits, or patterns of splits, that the options ask to have records."""
        halved = POOLED_VIEWS if self.short_videos == "skip" else ()
        held_out = splits.parse_holdout(self._options.holdout)
        return [*(f"*/{view}" for view in self.views or halved), *held_out]

    def takes(self, source: Source) -> bool:
        """Returns whether a file that was found in a folder has the name of a TFRecord file."""
        return tfrecord_input.has_tfrecord_name(source)

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields the batches of every view of the videos in `sources`."""
        layout = Layout.from_details(schema.details)
        maker = ViewMaker(
            layout.sizes,
            layout.frame_level,
            lambda data: parse_video(data, layout),
            schema.analyzed.keys(),
            self._views,
            self.stats,
            dequantization(*self.quantized_range),
            self.short_videos == "skip",
            ledger,
            self._options.holdout,
            self._options.sample,
        )
        for split in dict.fromkeys(map(self._split_of, sources)):
            own = (source for source in sources if self._split_of(source) == split)
            records = (r for source in own for r in tfrecord_input.read_source(source, ledger))
            yield from maker.batches(split, records)

    def _sampled(self, batches: Iterator[Batch], ledger: Ledger) -> Iterator[Batch]:
        """Returns all batches, because `ViewMaker` has sampled the videos before pooling them."""
        return batches  # videos are chosen by their ids, before they are pooled

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
        """Yields a warning if most videos are so short that their views are all the same."""
        lengths = seen.get(VIDEO_LENGTHS, Counter())
        copies = len({*self._views} & {*POOLED_VIEWS})
        if self.short_videos == "whole" and copies > 1 and lengths["short"] > lengths["long"]:
            message = (
                f"{lengths['short']:,} of {lengths.total():,} videos have {SHORT_VIDEO} "
                f"frames or fewer, so each half is the whole video, and train/* has them "
                f"{copies} times. Pass --views all, or --short-videos skip."
            )
            yield DataWarning("identical_views", message, lengths["short"])

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the TensorFlow decoding of records into the view that `split` ends in."""
        from transforms.front_end import STRINGS, FrontEnd
        from transforms.yt8m.front_end import ViewDecoder

        decoder = ViewDecoder(
            split.rpartition("/")[2],
            self.stats,
            dequantization(*self.quantized_range),
            self.short_videos == "skip",
            Layout.from_details(schema.details),
        )
        return FrontEnd([STRINGS], decoder, optional=decoder.layout.clip_times)

    def source_of(self, raw: bytes) -> Source:
        """Returns one serialized record as a TFRecord file in memory, for `load_transform`."""
        return super().source_of(b"".join(framed(raw)))

    @property
    def _views(self) -> Sequence[str]:
        return self.views or POOLED_VIEWS

    def _split_of(self, source: Source) -> str:
        """Returns a file's split, from `--split`, a manifest, its name or its folders, in order."""
        if self.split:
            return self.split
        if listed := tfrecord_input.split_in_data_set(source):
            split, _, view = listed.rpartition("/")
            if split and view in VIEWS and view != "all":
                raise UsageError(
                    f"{source} is in the split {listed} of a shardmill data set, and this job "
                    "would merge its records into the view all. Give only the whole videos, with "
                    "--input 'DIR/*/all', or name one split for all input with --split."
                )
            return listed.removesuffix("/all")
        if by_name := splits.from_file_name(source.file_name, source.folders[-1]):
            return by_name
        below_input = reversed(source.folders[1:])
        return next(filter(splits.names_a_split, below_input), source.folders[-1])

    def _split_warnings(self, files: Sequence[Source]) -> Iterator[DataWarning]:
        """Yields warnings about files whose split is probably not the one that the user meant."""
        if self.split:
            return
        yield from tfrecord_input.name_and_folder_disagree(files)
        names = sorted({self._split_of(source) for source in files})
        unusual = [n for n in names if not splits.names_a_split(n) and not splits.from_file_name(n)]
        holdout_moves_nothing = self._options.holdout and not any(map(is_training, names))
        if not holdout_moves_nothing:
            # The user may mean any name as that of a split, but hardly a date.
            unusual = [name for name in unusual if _DATE.search(name)]
        if unusual:
            message = (
                f"{first_few(unusual)}: each of these folders has become a split of its own. "
                "None is a training split, so --holdout moves nothing out of them. If they hold "
                "training data, pass --split train."
            )
            yield DataWarning("split_from_folder", message, len(unusual))

    def _check_video_level(self, source: Source) -> None:
        """Raises `UsageError` if an option needs frames, which the video-level `source` lacks."""
        needs_frames = {
            "--views": set(self.views) - {"all"},
            "--stats": self.stats != Yt8m.stats,
            "--quantized-range": self.quantized_range != Yt8m.quantized_range,
        }
        if flags := [flag for flag, given in needs_frames.items() if given]:
            raise UsageError(
                f"{source} is video-level, so it gives only the view all with the features that "
                f"it has. {flags[0]} needs frame-level input."
            )
