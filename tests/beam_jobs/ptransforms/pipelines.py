import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing import test_pipeline

# The stock DirectRunner downloads Prism unless it is told where that is. Finding none there, it
# runs on Beam's Python engine, which most tests ask for directly.
STOCK = ["--runner=DirectRunner", "--prism_location=no-prism"]


def pipeline(*flags):
    """Returns an empty pipeline on Beam's Python engine, or a `TestPipeline` with these flags.

    A `TestPipeline` also checks that the graph survives being serialized and read back. That takes
    seconds, so only the few tests that choose their own flags pay for it.
    """
    if flags:
        return test_pipeline.TestPipeline(options=PipelineOptions(list(flags)))
    return beam.Pipeline(options=PipelineOptions(["--runner=FnApiRunner"]))
