"""The stages of a run, and the decoding of each kind of input.

The logic is in plain functions, and thin PTransforms wrap them. Start at `transforms.pipeline`.
"""

import importlib
import sys

# beam_jobs/own_packages.py explains why this package is imported under a second name.
if __name__ == "transforms":
    sys.modules[__name__] = importlib.import_module("beam_jobs._transforms")
