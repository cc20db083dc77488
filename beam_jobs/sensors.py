"""Defines `shardmill sensors`, the job for raw logs of wearable sensors."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from beam_jobs.job import Job, Plan
from beam_jobs.presets import WithPresets
from schemas import limits, name_patterns, sensors, splits
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, first_few
from schemas.folds import parse_folds
from schemas.options import flag, option
from schemas.sensors import Sensor
from shardmill.format.features import Feature
from shardmill.format.file_kinds import advice_for
from shardmill.format.manifest import Manifest
from transforms.decode.decoder import Batch
from transforms.decode.regrouping import Regroup
from transforms.decode.stage import RejectLimit
from transforms.io import listing
from transforms.io.ledger import Ledger
from transforms.io.packed.archives import has_archive_name
from transforms.io.sources import Source
from transforms.io.units import unit_size
from transforms.sensors import logs, uci_har
from transforms.sensors.gathering import LogOptions
from transforms.sensors.placing import SeriesPlacer, series_of_file
from transforms.sensors.series import SeriesCutter
from transforms.sensors.stage import NOTICES, GatherSeries
from transforms.sensors.windows import Cutting
from transforms.staging.values import PendingFiles

if TYPE_CHECKING:
    from transforms.front_end import FrontEnd

_SMALLEST_PIECE_BYTES = 4 << 20


class Sensors(WithPresets, Job):
    """Turns raw sensor logs into windows in which all sensors share one grid of times.

    A record has float32 `[steps, channels]` for each sensor, `series`, and `start_ns`, the time of
    its first step. It has `label` and `group` if a column or the files' names give them. The job
    also takes the options that every job shares, such as `input` and `output`.

        summary = Sensors(
            input="logs", output="out/windows", sensor=["acc=ax,ay,az", "gyro=gx,gy,gz"],
            columns="time=t,label=activity,group=subject", time_unit="ms", rate=50, window=2,
        ).run()

    Args:
        preset: Takes the options for a public data set, such as `hhar`. Other options override it.
        layout: With `uci-har`, the input is the ready-made windows of that data set, and not logs.
        sensor: Each is `NAME=[FILES:]COLUMNS`. `FILES` is a glob for the ends of the paths, and the
            columns are titles, or numbers from 1.
        columns: The columns that hold the `time`, the `label`, the `group` and the `series`. A
            series is one continuous recording, and is identified by its group and its name.
        name_pattern: Takes the label, the group, the series, the split or further text features
            from the logs' paths. If nothing names the series, each log is one. Sensors in files of
            their own then belong together if their paths differ only in what `FILES` spells out.
        time_unit: The unit of numeric times.
        source_rate: The rate of the rows in Hz, for logs without times.
        rate: The rate of the windows in Hz.
        window: The length of a window in seconds.
        hop: The seconds from the start of a window to that of the next. The default is `window`.
        max_gap: No window spans a longer gap than this many seconds in any sensor.
        drop_labels: The labels whose rows are left out. Rows with an empty label always are.
        label_names: The class of each label, as in `1=walking`.
        window_label: With `pure`, no window spans two labels. With `majority`, a window has the
            label of most of its steps.
        holdout: The share of the groups, or else of the series, to move to each split.
        assign: Puts groups, or else series, into splits.
        folds: The number of folds to deal the groups or series into, or `groups` for one each.
        stratify: Without groups, deals the series class by class for `holdout` and `folds`.
    """

    name = "sensors"
    default_per_channel = True
    _keyed: ClassVar[Mapping[str, str]] = {
        "columns": "|".join(sensors.ROLES),
        "label_names": "[^=]+",
    }

    layout: str = option(
        "logs",
        "whether the input is logs, or the ready-made windows of the UCI HAR data set",
        choices=("logs", "uci-har"),
    )
    sensor: tuple[str, ...] = option(
        (),
        "each sensor's feature name, its files and its columns, which are titles or numbers from "
        "1, as in 'acc=*acc.csv:x,y,z'",
        metavar="NAME=[FILES:]COLUMNS",
        convert=sensors.checked_sensors,
    )
    columns: tuple[str, ...] = option(
        (),
        "the columns that hold the time, the label, the group (the subject) and the series (one "
        "continuous recording), as in time=timestamp label=activity",
        metavar="ROLE=COLUMN",
    )
    name_pattern: str | None = option(
        None,
        "take the label, the group or the series from the files' names, as in "
        "{label}_{series}/{group}.csv",
        metavar="PATTERN",
    )
    time_unit: str | None = option(
        None, "the unit of numeric times; ISO dates need none", choices=("s", "ms", "us", "ns")
    )
    source_rate: float | None = option(
        None,
        "the rate of the rows, for logs without times",
        metavar="HZ",
        minimum=1e-6,
        maximum=1e9,
    )
    rate: float | None = option(
        None, "the rate of the grid onto which each sensor is interpolated", metavar="HZ"
    )
    window: float | None = option(None, "the length of a window", metavar="SECONDS")
    hop: float | None = option(
        None, "the time from one window's start to the next (default: --window)", metavar="SECONDS"
    )
    max_gap: float = option(
        0.25, "the longest gap in any sensor that a window may span", metavar="SECONDS"
    )
    drop_labels: tuple[str, ...] = option(
        (), "leave out the rows with these labels", metavar="NAME"
    )
    label_names: tuple[str, ...] = option(
        (), "give labels the names of their classes, as in 1=walking", metavar="LABEL=NAME"
    )
    window_label: str = option(
        "pure",
        "pure never lets a window span two labels, and majority takes the label of most steps",
        choices=("pure", "majority"),
    )
    holdout: tuple[str, ...] = option(
        (),
        "move shares of the training groups, or else series, to other splits, as in test=0.2",
        metavar="NAME=SHARE",
        serving=False,
    )
    assign: tuple[str, ...] = option(
        (),
        "put groups, or else series, into splits, as in test=theo",
        metavar="SPLIT=GROUP",
        serving=False,
    )
    folds: int | str | None = option(
        None,
        "deal the training groups, or else the series, into this many folds for "
        "cross-validation; the word groups makes one fold for each",
        metavar="K|groups",
        convert=parse_folds,
        serving=False,
    )
    stratify: bool = option(
        False,
        "keep each class's share of the series in the splits of --holdout and --folds, if there "
        "are no groups",
        serving=False,
    )

    # Checking the options

    def check(self) -> None:
        """Raises `ValueError` if the options are incomplete or contradict each other."""
        needed = {"--sensor": self.sensor or None, "--rate": self.rate, "--window": self.window}
        if missing := [name for name, value in needed.items() if value is None]:
            raise ValueError(
                f"give {' and '.join(missing)}, as in --sensor acc=x,y,z --rate 50 --window 2"
            )
        channels = sum(len(sensor.columns) for sensor in self._sensors)
        if 4 * channels * self._cutting.steps > limits.RECORD:
            what = f"--rate and --window: a window of {self._cutting.steps:,} steps"
            raise ValueError(limits.over(what, limits.RECORD))
        self._check_fields()
        if self.layout == "uci-har":
            self._check_uci_har()
        else:
            self._check_times()
        self._check_splits()

    def _check_uci_har(self) -> None:
        if (self.rate, self.window, self.hop) != uci_har.RATE_WINDOW_AND_HOP:
            raise ValueError(
                "UCI HAR is already cut into windows, so it needs "
                "--rate {:g} --window {:g} --hop {:g}".format(*uci_har.RATE_WINDOW_AND_HOP)
            )
        for name in ("columns", "name_pattern", "time_unit", "source_rate"):
            if getattr(self, name):
                raise ValueError(f"{flag(name)} is for logs, and not for --layout uci-har")
        if any(sensor.files for sensor in self._sensors):
            raise ValueError("with --layout uci-har, --sensor takes no FILES, as in x=total_acc_x")

    def _check_fields(self) -> None:
        if "time" in self._pattern_fields:
            raise ValueError("--name-pattern cannot give the time. Use --columns time=COLUMN")
        if both := [name for name in self._pattern_fields if name in self._columns]:
            raise ValueError(f"--columns and --name-pattern both give the {both[0]}. Keep only one")
        taken = {"start_ns", *(sensor.name for sensor in self._sensors)}
        if twice := [name for name in self._pattern_fields if name in taken]:
            raise ValueError(f"--name-pattern: there is a feature {twice[0]}. Rename the field")
        sensors.parse_label_names(self.label_names)
        needing = [flag(name) for name in ("drop_labels", "label_names") if getattr(self, name)]
        needing += ["--stratify"] if self.stratify else []
        if needing and "label" not in self._given:
            raise ValueError(
                f"{needing[0]} needs labels. Give them with --columns label=COLUMN, or with "
                "{label} in --name-pattern"
            )

    def _check_times(self) -> None:
        if ("time" in self._columns) == bool(self.source_rate):
            raise ValueError(
                "give either the column of the times with --columns time=COLUMN, or the rate of "
                "logs without times with --source-rate HZ"
            )
        if self.source_rate and self.time_unit:
            raise ValueError("--time-unit is for a column of times, and --source-rate has none")
        if self.source_rate and self.source_rate * self.max_gap < 1:
            raise ValueError(
                f"at --source-rate {self.source_rate:g}, the rows are {1 / self.source_rate:.4g} s "
                f"apart, which is more than --max-gap {self.max_gap:g}. Raise --max-gap"
            )

    def _check_splits(self) -> None:
        for name, parse in (
            ("holdout", splits.parse_holdout),
            ("assign", splits.parse_assignments),
        ):
            try:
                parse(getattr(self, name))
            except ValueError as error:
                raise ValueError(f"{flag(name)}: {error}") from None
        if self.stratify and not (self.holdout or self.folds):
            raise ValueError("--stratify acts on --holdout and --folds, and neither is given")
        if self.stratify and "group" in self._given:
            raise ValueError(
                "--stratify is for series without groups. A group moves as a whole, so the shares "
                "of the classes cannot be chosen"
            )

    # Planning

    def takes(self, source: Source) -> bool:
        """Tells whether a file holds any of the sensors."""
        return any(sensor.is_in(source.path) for sensor in self._sensors)

    def plan(self) -> Plan:
        """Lists the logs, and divides the large ones into pieces."""
        named, found = listing.list_inputs(self.input, self.output)
        files = listing.in_order([*named, *found])
        if self.layout == "uci-har":
            deal = self.previous_schema.deal if self.append and self.previous_schema else None
            placer = SeriesPlacer(self.holdout, self.assign, self.folds, self.stratify, deal)
            return uci_har.plan(files, self._sensors, self._schema(), placer)
        described = [self._described(file) for file in files if self.takes(file)]
        for number, stream in enumerate(self._log_options.streams):
            if not any((log.details or {})["stream"] == number for log in described):
                raise _no_logs(stream[0], files)

        piece_bytes = max(unit_size(sum(log.size for log in described)), _SMALLEST_PIECE_BYTES)
        pieces = [piece for log in described for piece in self._pieces_of(log, piece_bytes)]
        unused = [file for file in files if not self.takes(file)]
        warnings = list(listing.split_out_of_reach(self.input, described))
        return Plan(pieces, self._schema(), unused=unused, warnings=warnings)

    def _schema(self) -> Schema:
        features = sensors.features(self._sensors, self._cutting.steps, self._given)
        return Schema.of(
            features,
            labels_are_names="label" in self._given,
            numbered_classes=True,
            group_feature="group" if "group" in self._given else None,
            # Serving gets the sensors' values, and nothing else.
            given_features=[f.name for f in features if not (f.analyzed or f.label)],
        )

    def _described(self, file: Source) -> Source:
        """Returns a log with the number of its stream, and with the series that its path gives."""
        streams = self._log_options.streams
        number, *others = (n for n, own in enumerate(streams) if own[0].is_in(file.path))
        if others:
            raise UsageError(
                f"{file} fits the FILES of both {streams[number][0].name} and "
                f"{streams[others[0]][0].name}. In --sensor, give sensors that share their files "
                "the same FILES, and give any others FILES that no file fits twice."
            )
        series = series_of_file(
            file, self.name_pattern, streams[number][0] if streams[1:] else None
        )
        return dataclasses.replace(file, details={"stream": number, "series": series})

    def _pieces_of(self, log: Source, piece_bytes: int) -> list[Source]:
        if log.size <= piece_bytes or self.is_too_young(log):
            return [log]
        spans = logs.pieces_of(log, self._log_options.layout_of(log), piece_bytes)
        return [dataclasses.replace(log, span=span) for span in spans]

    def expected_splits(self) -> Sequence[str]:
        assigned = splits.parse_assignments(self.assign).values()
        return list(dict.fromkeys([*splits.parse_holdout(self.holdout), *assigned]))

    # Reading the rows, and cutting them into windows

    def _regroup_stage(
        self, files: PendingFiles, reject_limit: RejectLimit, appended_to: Manifest | None
    ) -> Regroup | None:
        if self.layout == "uci-har":
            return None
        runs = appended_to.runs if appended_to else []
        earlier = [series for run in runs for series in run.get("series", ())]
        deal = Schema.from_json(appended_to["schema"]).deal if appended_to else None
        return GatherSeries(
            files.staging,
            reject_limit,
            self._log_options,
            self._cutting,
            SeriesPlacer(self.holdout, self.assign, self.folds, self.stratify, deal),
            files.add_value("earlier-series", earlier, list[dict[str, Any]]),
        )

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Returns the batches of `decode`. The stage before it has already applied `--sample`."""
        if self.layout == "uci-har":  # It has no such stage.
            options = self._log_options
            reader = uci_har.WindowReader(self._sensors, options.label_names, options.drop_labels)
            batches = (batch for source in sources for batch in reader.batches(source, ledger))
            return self._sampled(batches, ledger)
        return self.decode(sources, schema, ledger)

    def decode(self, sources: Sequence[Source], schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields the windows of the series that `GatherSeries` has staged."""
        options = self._log_options
        cutter = SeriesCutter(options.streams, self._cutting, options.drop_labels, self.source_rate)
        for source in sources:
            yield from cutter.batches(source, schema, ledger)

    def notices_of(self, seen: Mapping[str, Counter[str]], unused: Sequence[str]) -> list[str]:
        return list(seen.get(NOTICES, ()))

    # Serving

    def front_end(self, schema: Schema, split: str) -> "FrontEnd":
        """Returns the front end of `serving_module`, which takes windows of raw values."""
        from transforms.sensors.front_end import for_windows

        return for_windows(self._features_of_sensors(schema))

    def prepared_arrays(self, raw: Any, schema: Schema) -> Any:
        """Returns the windows that `load_transform` was given as a batch of each sensor."""
        from transforms.sensors.front_end import as_batch

        return as_batch(raw, self._features_of_sensors(schema))

    def _features_of_sensors(self, schema: Schema) -> dict[str, Feature]:
        return {sensor.name: schema.features("train")[sensor.name] for sensor in self._sensors}

    # The options, parsed

    @property
    def _sensors(self) -> list[Sensor]:
        return [Sensor.parse(text) for text in self.sensor]

    @property
    def _columns(self) -> dict[str, str]:
        return sensors.parse_columns(self.columns)

    @property
    def _pattern_fields(self) -> list[str]:
        try:
            return name_patterns.field_names(self.name_pattern) if self.name_pattern else []
        except ValueError as error:
            raise ValueError(f"--name-pattern: {error}") from None

    @property
    def _given(self) -> list[str]:
        """The names of all that the columns and the paths say about a row, such as `label`."""
        if self.layout == "uci-har":
            return ["label", "group"]
        return [*(role for role in sensors.ROLES if role in self._columns), *self._pattern_fields]

    @property
    def _cutting(self) -> Cutting:
        assert self.rate is not None and self.window is not None
        hop = self.window if self.hop is None else self.hop
        return Cutting(self.rate, self.window, hop, self.max_gap, self.window_label)

    @property
    def _log_options(self) -> LogOptions:
        streams: dict[str | None, list[Sensor]] = {}
        for sensor in self._sensors:
            streams.setdefault(sensor.files, []).append(sensor)
        return LogOptions(
            list(streams.values()),
            self._columns,
            self.time_unit,
            sensors.parse_label_names(self.label_names),
            frozenset(["", *self.drop_labels]),
            self.sample,
        )


def _no_logs(sensor: Sensor, files: Sequence[Source]) -> JobError:
    """Returns the error for a sensor that none of the input's files holds."""
    wanted = sensor.files or ", ".join(f"*{ending}" for ending in sensors.LOG_ENDINGS)
    advice = advice_for(file.path for file in files)
    if any(has_archive_name(file.name) for file in files):
        advice = " This job does not read archives, so unpack the logs first."
    return JobError(
        f"The sensor {sensor.name} is in files named {wanted}, and the input has none. There are: "
        f"{first_few(file.name for file in files)}. The FILES of --sensor NAME=FILES:COLUMNS "
        f"choose others.{advice}"
    )
