"""Defines `shardmill yt8m`, the job for YouTube-8M and AudioSet."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from beam_jobs.job import Plan
from beam_jobs.pooling_job import PoolingJob
from schemas import splits, yt8m
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError, first_few
from schemas.frames import (
    VIEWS,
    Dequantization,
    dequantization,
    frame_level_groups,
    pooled_list,
)
from schemas.options import added_option, option
from schemas.warnings import DataWarning
from shardmill.format.file_kinds import advice_for
from shardmill.format.records import framed
from shardmill.format.split_patterns import is_training
from transforms.decode import sampling
from transforms.decode.decoder import Batch
from transforms.frames.views import Video, ViewMaker
from transforms.io import listing, tfrecord_input
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.yt8m.videos import Layout, learn_layout, parse_video

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd

# This matches a folder that is named for a date, such as 2026-03-01, 20260301, 01.03.2026 or
# 2026-03, and also the `01` of 2026/03/01.
_DATE = re.compile(r"(19|20)\d\d[-_.]?[01]\d|\d\d?[-_.]\d\d?[-_.](19|20)\d\d|^\d\d$")


class Yt8m(PoolingJob):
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
        short_videos: With `whole`, a video that is too short to cut goes whole into each half and
            each part. With `skip`, it is left out of them.
        short_video_frames: A video of this many frames or fewer is not halved. The default is 10.
        parts: Adds the views `part0`, `part1` and so on, which cut a video into this many parts.
        vocabulary: The path of a table of class names, with the columns Index and Name.
        num_classes: The number of classes. The default is that of the public release.
        holdout: Shares of the training videos to move to other splits, such as `eval=0.1`. A hash
            of the id decides, so all views of a video stay together.
    """

    name = "yt8m"

    split: str | None = option(
        None, "the split of all input (default: from file or folder names)", metavar="NAME"
    )
    quantized_range: tuple[float, float] = option(
        (-2.0, 2.0),
        "the range of values that the bytes 0 to 255 stand for",
        metavar=("LO", "HI"),
        minimum=-1e30,
        maximum=1e30,
    )

    holdout: tuple[str, ...] = added_option(
        (),
        "move shares of the training videos, by id, to other splits, such as eval=0.1",
        metavar="NAME=SHARE",
        serving=False,
    )

    def check(self) -> None:
        """Raises `ValueError` if an option has a value that the job cannot use."""
        splits.parse_holdout(self._options.holdout)
        super().check()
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
                self._dequantizations(layout),
            )
            lists = list(layout.sizes)
        else:
            self._check_video_level(files[0])
            groups = yt8m.video_level_groups(layout.sizes, layout.clip_times)
            lists = [pooled_list(name) or name for name in layout.sizes]
        classes, side_files, vocabulary_warnings = self._read_vocabulary()
        schema = Schema(
            groups,
            classes=classes,
            num_classes=self._options.num_classes or yt8m.known_class_count(layout.id_key, lists),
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
        warnings += vocabulary_warnings
        return Plan(parts, schema, side_files, unused, notices, warnings=warnings)

    def expected_splits(self) -> Sequence[str]:
        """Returns the splits, or patterns of splits, that the options ask to have records."""
        return [*super().expected_splits(), *splits.parse_holdout(self._options.holdout)]

    def takes(self, source: Source) -> bool:
        """Returns whether a file that was found in a folder has the name of a TFRecord file."""
        return tfrecord_input.has_tfrecord_name(source)

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields the batches of every view of the videos in `sources`."""
        layout = Layout.from_details(schema.details)
        maker = ViewMaker(
            layout.sizes,
            self._dequantizations(layout),
            schema.analyzed.keys(),
            self._views,
            self.stats,
            self._cuts,
            ledger,
            self._options.num_classes,
            layout.frame_level,
        )
        for split in dict.fromkeys(map(self._split_of, sources)):
            own = [source for source in sources if self._split_of(source) == split]
            yield from maker.batches(self._placed_videos(own, split, layout, ledger))

    def _placed_videos(
        self, sources: Sequence[Source], split: str, layout: Layout, ledger: Ledger
    ) -> Iterator[tuple[str, Origin, Video]]:
        """Yields the videos of one split that `--sample` keeps, each with its final split."""
        options = self._options
        for source in sources:
            for origin, data in tfrecord_input.read_source(source, ledger):
                try:
                    video = parse_video(data, layout)
                except BadRecord as fault:
                    ledger.reject(origin, fault)
                    continue
                key = video.fields["id"].decode(errors="surrogateescape")
                if splits.is_sampled(key, options.sample):
                    yield splits.held_out(split, key, options.holdout), origin, video
                else:
                    ledger.skip(sampling.SKIPPED)

    def _sampled(self, batches: Iterator[Batch], ledger: Ledger) -> Iterator[Batch]:
        """Returns all batches, because `decode` has sampled the videos before pooling them."""
        return batches

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the TensorFlow decoding of records into the view that `split` ends in."""
        from transforms.frames.front_end import ViewPooler
        from transforms.front_end import STRINGS, FrontEnd
        from transforms.yt8m.front_end import ViewDecoder

        layout, view = Layout.from_details(schema.details), split.rpartition("/")[2]
        pooler = ViewPooler(view, self.stats, self._dequantizations(layout), self._cuts)
        return FrontEnd([STRINGS], ViewDecoder(layout, pooler), optional=layout.clip_times)

    def source_of(self, raw: bytes) -> Source:
        """Returns one serialized record as a TFRecord file in memory, for `load_transform`."""
        return super().source_of(b"".join(framed(raw)))

    def _dequantizations(self, layout: Layout) -> dict[str, Dequantization]:
        return dict.fromkeys(layout.sizes, dequantization(*self.quantized_range))

    def _split_of(self, source: Source) -> str:
        """Returns a file's split, from `--split`, a manifest, its name or its folders, in order."""
        if self.split:
            return self.split
        if listed := tfrecord_input.split_in_data_set(source):
            split, _, view = listed.rpartition("/")
            is_view = view in VIEWS or re.fullmatch(r"part\d+", view)
            if split and is_view and view != "all":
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
            "--parts": self._options.parts,
            "--stats": self.stats != Yt8m.stats,
            "--quantized-range": self.quantized_range != Yt8m.quantized_range,
        }
        if flags := [flag for flag, given in needs_frames.items() if given]:
            raise UsageError(
                f"{source} is video-level, so it gives only the view all with the features that "
                f"it has. {flags[0]} needs frame-level input."
            )
