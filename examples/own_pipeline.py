"""A Beam pipeline of one's own: the YouTube-8M videos of one class, pooled and scaled.

    python own_pipeline.py "frames/*.tfrecord" out/cars

Beam's own options may follow.
"""

import sys

import apache_beam as beam

from beam_jobs import PoolFrames, ReadVideos, WriteDataset

LABEL = 11


def main(frames: str, output: str, *beam_args: str) -> None:
    with beam.Pipeline(argv=list(beam_args)) as pipeline:
        _ = (
            pipeline
            | ReadVideos(frames)
            | beam.Filter(lambda element: LABEL in element[1]["labels"])
            | PoolFrames(stats=["mean", "std"])
            | WriteDataset(output, normalize="minmax")
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
