from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing import test_pipeline

# The stock DirectRunner downloads Prism unless it is told where that is. Finding none there, it
# runs on Beam's Python engine, which most tests ask for directly.
STOCK = ["--runner=DirectRunner", "--prism_location=no-prism"]


def pipeline(*flags):
    return test_pipeline.TestPipeline(
        options=PipelineOptions(list(flags or ["--runner=FnApiRunner"]))
    )
