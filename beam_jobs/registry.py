"""The one list of built-in jobs.

An entry here gives a job its command, its name in `beam_jobs`, its place in the demo and its import
contract. No job is imported until it is used, so that the commands start quickly.
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from beam_jobs.definition import JobDefinition
    from beam_jobs.summary import Summary


class Demo(NamedTuple):
    """How `shardmill demo` shows a job.

    Attributes:
        input_name: The name of the file or folder to make.
        writer: The function in `beam_jobs.cli.synthetic` that makes it, given its path.
        split: The splits from which a batch is read back.
        options: The job's options, besides the input and the output.
        extras: The writer of each further input that the manual uses, by the input's name.
    """

    input_name: str
    writer: str
    split: str = "train"
    options: Mapping[str, Any] = {}
    extras: Mapping[str, str] = {}


class BuiltInJob(NamedTuple):
    """A job whose class lies in the module `beam_jobs.<name of the job>`.

    Attributes:
        class_name: The name of the job's class.
        help: The job's line in `shardmill --help`.
        examples: The arguments of the examples with which the job's own `--help` opens.
        common_options: Those of the job's own options that its `--help` lists first.
        demo: How `shardmill demo` shows the job.
    """

    class_name: str
    help: str
    examples: Sequence[str] = ()
    common_options: Sequence[str] = ()
    demo: Demo | None = None


JOBS = {
    "yt8m": BuiltInJob(
        "Yt8m",
        "frame-level YouTube-8M or AudioSet to video-level records",
        (
            "--input frames --output out/videos --normalize zscore",
            "--input frames --output out/frames --views frames",
        ),
        ("views", "stats", "vocabulary"),
        Demo(
            "frames",
            "demo_videos",
            split="train/*",
            extras={"new-frames": "demo_new_videos", "vocabulary.csv": "demo_vocabulary"},
        ),
    ),
    "sequences": BuiltInJob(
        "Sequences",
        "your own features of each frame to pooled records",
        (
            "--input features --output out/clips --metadata labels.csv --columns file=video",
            "--input features.h5 --output out/frames --views frames --holdout test=0.1",
        ),
        ("views", "stats", "parts", "feature_name"),
        Demo("features.parquet", "demo_sequences", split="train/*"),
    ),
    "har": BuiltInJob(
        "Har",
        "the HAR tarball to accelerometer and gyroscope records",
        (
            "--input sepHARData_a.tar.gz --output out/har",
            "--input samples --output out/har --steps 10 --classes sit walk",
        ),
        ("classes",),
        Demo("har.tar.gz", "demo_har"),
    ),
    "sensors": BuiltInJob(
        "Sensors",
        "raw logs of wearable sensors to aligned windows",
        (
            "--input logs --output out/windows --sensor acc=ax,ay,az gyro=gx,gy,gz "
            "--columns time=t label=activity group=subject --time-unit ms --rate 50 --window 2",
            "--input logs --output out/windows --sensor acc=1,2,3 --source-rate 50 "
            "--name-pattern '{group}_{label}.txt' --rate 50 --window 2 --hop 1 --folds groups",
        ),
        ("sensor", "columns", "time_unit", "rate", "window", "hop"),
        Demo(
            "logs",
            "demo_sensors",
            options={
                "sensor": ["acc=accelerometer.csv:x,y,z", "gyro=gyroscope.csv:x,y,z"],
                "columns": ["time=time", "label=activity", "group=subject"],
                "time_unit": "ms",
                "drop_labels": "null",
                "rate": 25,
                "window": 2,
            },
            extras={"new-logs": "demo_new_sensors"},
        ),
    ),
    "audio": BuiltInJob(
        "Audio",
        "folders of clips to spectrograms or waveforms",
        (
            "--input clips --output out/clips --holdout test=0.1",
            "--input clips --output out/mel --representation mel --duration 5",
        ),
        ("representation", "duration", "sample_rate"),
        Demo("clips", "demo_clips", options={"holdout": "eval=0.2"}),
    ),
    "sentinel2": BuiltInJob(
        "Sentinel2",
        "MTLCC tiles or GeoTIFF scenes to time-series tiles",
        (
            "--input scenes --output out/tiles --label-raster crops.tif",
            "--input patches --output out/patches --patches --resample 10",
        ),
        ("tile_size", "label_raster", "patches", "bands"),
        Demo("mtlcc", "demo_tiles"),
    ),
    "records": BuiltInJob(
        "Records",
        "existing tf.Example records, or Parquet or CSV tables, to a data set",
        (
            "--input 'old/train-*' --output out/new --columns label=class",
            "--input table.csv --output out/table --normalize zscore --dry-run",
        ),
        ("columns", "features", "shape", "types"),
        Demo("flowers.csv", "demo_flowers", options={"columns": "label=species"}),
    ),
}


def job_class(name: str) -> "type[JobDefinition]":
    """Imports and returns the class of a built-in job, such as `Har` for `har`."""
    if name not in JOBS:
        raise ValueError(f"there is no job {name!r}. The jobs: {', '.join(JOBS)}")
    module = importlib.import_module(f"beam_jobs.{name}")
    found: type[JobDefinition] = getattr(module, JOBS[name].class_name)
    return found


def run(
    job: str, *, beam_args: Sequence[str] = (), quiet: bool = False, **options: Any
) -> "Summary":
    """Runs a built-in job and returns its summary.

        summary = beam_jobs.run("har", input="har.tar.gz", output="out/har", normalize="zscore")

    Args:
        job: The job's name, as on the command line.
        beam_args: Beam's own options, such as `["--runner=DaskRunner"]`.
        quiet: Print no progress and no notices.
        options: The job's flags, with underscores in place of hyphens.

    Raises:
        JobError: The data is bad, or the run failed. `UsageError` is for wrong options.
    """
    from beam_jobs.launch.run import run_job

    return run_job(job_class(job)(**options), beam_args, quiet)
